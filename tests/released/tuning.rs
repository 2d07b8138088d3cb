//! A tuning result that 0.1.0 stored is still found, and applied to every step that it had.

use std::fs;

use sha2::{Digest, Sha256};

use super::sections;
use crate::support::{Outcome, Run, Skipped, tiny_file, whip};

/// A profile's name, driver and kernel path are fixed, and so its file's name is too.
pub fn is_applied() -> Outcome {
    if !cfg!(feature = "vulkan") {
        return Err(Skipped("the profiles need the feature vulkan".into()));
    }
    let (model, caches) = (tiny_file("llama"), tempfile::tempdir().unwrap());
    let folder = caches.path().join("whipcrack/tuning");
    fs::create_dir_all(&folder).unwrap();
    for (heading, lines) in sections(include_str!("frozen/tuning.txt")) {
        let ((profile, name), json) = (heading.split_once(' ').unwrap(), lines.concat());
        fs::write(folder.join(name), [&Sha256::digest(&json)[..], json.as_bytes()].concat())
            .unwrap();
        for role in ["", "--prefill"] {
            let mut command = whip(&format!("plan --profile {profile} -ub 8 {role} -m"));
            let plan =
                command.arg(model.path()).env("XDG_CACHE_HOME", caches.path()).succeed().stdout;
            let lines = Vec::from_iter(plan.lines());
            let steps =
                lines.windows(2).filter(|it| it[0].starts_with(|c: char| c.is_ascii_digit()));
            let (tuned, mut untuned): (Vec<_>, Vec<_>) =
                steps.partition(|step| step[0].contains("(schedule 1)"));
            // That release lacked two stages of the sampler, and the words that they share with its draw.
            untuned.retain(|step| !step[0].contains(" filtered:") && !step[0].contains(" rated:"));
            untuned.retain(|step| role.is_empty() || step[1] != "  for col in 1");
            assert!(!tuned.is_empty() && untuned.is_empty(), "{profile} {role}: {untuned:#?}");
        }
    }
    Ok(())
}
