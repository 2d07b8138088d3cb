//! Every command's flags, and the names that they take.

use super::sections;
use crate::support::{Outcome, Run, Skipped, assert_has, tiny_file, whip};

/// clap parses arguments in order, so a final `--help` is reached only if all before it are valid.
pub fn spellings() -> Outcome {
    if !cfg!(feature = "vulkan") {
        return Err(Skipped("the profiles need the feature vulkan".into()));
    }
    for (command, lines) in sections(include_str!("frozen/flags.txt")) {
        let help = whip(&format!("{command} --help")).succeed().stdout;
        let flags = Vec::from_iter(lines.iter().map(|line| {
            Vec::from_iter(line.split(' ').map(|choices| Vec::from_iter(choices.split('|'))))
        }));
        for flag in &flags {
            if let [short, long, ..] = flag[0][..]
                && short.len() == 2
            {
                assert_has(&help, &format!("{short}, {long}"));
            }
        }
        let words = Vec::from_iter(flags.iter().flatten());
        for round in 0..words.iter().map(|choices| choices.len()).max().unwrap() {
            let chosen = words.iter().map(|choices| choices[round % choices.len()]);
            assert_eq!(whip(command).args(chosen).arg("--help").succeed().stdout, help);
        }
    }
    for flag in ["-V", "--version"] {
        assert!(whip(flag).succeed().stdout.starts_with("whip "));
    }
    Ok(())
}

/// These names are checked only once a command runs.
pub fn switches() -> Outcome {
    if !cfg!(all(feature = "cuda", feature = "vulkan")) {
        return Err(Skipped("a backend's switches need its feature; use --all-features".into()));
    }
    let (model, file) = (tiny_file("llama"), include_str!("frozen/switches.txt"));
    for (words, names) in sections(file) {
        let run = |names: &str| whip(words).args([names, "-m"]).arg(model.path()).finish();
        let accepted = run(&names.join(","));
        assert_eq!(accepted.status, Some(0), "{words}: {}", accepted.stderr);
        assert_eq!(run("unheard-of").status, Some(1));
    }
    Ok(())
}
