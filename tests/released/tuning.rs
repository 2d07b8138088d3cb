//! A tuning result that 0.1.0 stored is still found, and applied to every step.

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
            // That release had no steps for these stages of the sampler.
            let is_new = |line: &str| [" filtered:", " rated:"].iter().any(|it| line.contains(it));
            let is_step =
                |line: &&str| line.starts_with(|c: char| c.is_ascii_digit()) && !is_new(line);
            let (tuned, untuned): (Vec<_>, Vec<_>) =
                plan.lines().filter(is_step).partition(|step| step.contains("(schedule 1)"));
            assert!(!tuned.is_empty() && untuned.is_empty(), "{profile} {role}: {untuned:#?}");
        }
    }
    Ok(())
}
