//! Command lines that were written for llama.cpp. How they are respelled is tested in the program.

use std::io::Write;
use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};

use libtest_mimic::Trial;

use crate::support::server::Server;
use crate::support::{Finished, ONLY_X, Run, always, assert_has, chat_file, file_of, whip};

pub fn trials() -> Vec<Trial> {
    vec![
        always("llama_cpp::pasted_lines_start", pasted_lines_start),
        always("llama_cpp::a_link_and_variables", a_link_and_variables),
        always("llama_cpp::standard_input", standard_input),
        always("llama_cpp::samplers_and_grammars", samplers_and_grammars),
        always("llama_cpp::overrides", overrides),
        always("llama_cpp::the_page_is_current", || {
            let is_current = whip("flags").succeed().stdout == include_str!("../docs/llama-cpp.md");
            assert!(is_current, "docs/llama-cpp.md is out of date; run scripts/generate");
        }),
    ]
}

fn on_tiny(words: &str) -> Finished {
    whip(&format!("{words} -ngl 0 -m")).arg(chat_file().path()).succeed()
}

fn pasted_lines_start() {
    let flags = "--jinja --color -fa -sm row -b 64 --no-mmap -mg 0 --seed -1 -t -1 --temperature 1 \
        --repeat_penalty 1.1 -ot exps=CPU -n 9 -n 3";
    let chat = on_tiny(&format!("chat -p hi {flags} {ONLY_X}"));
    assert_eq!(chat.stdout, "xxx\n");
    let summary = "nothing here: --jinja, --color, -fa, -sm row, -b 64, --no-mmap, -mg 0\n";
    for part in [summary, "-ot is not applied", "\nseed ", "\ncpu 0: "] {
        assert_has(&chat.stderr, part);
    }
    assert_has(&Server::tiny(&format!("{flags} -cb -ngl 99 -np -1")).log, "up to 4 requests");

    let planned = |flags| whip(flags).arg("-m").arg(chat_file().path()).finish().stderr;
    assert_has(&planned("chat --chat-template vicuna"), "--chat-template-file");
    let refused = whip("serve -m a --control-vector b").finish();
    assert_eq!(refused.status, Some(2));
    assert_has(&refused.stderr, "--control-vector is not supported");
}

fn a_link_and_variables() {
    let (folder, model) = (tempfile::tempdir().unwrap(), chat_file());
    let link = folder.path().join("llama-cli");
    symlink(env!("CARGO_BIN_EXE_whip"), &link).unwrap();
    let run = Command::new(link)
        .args(format!(r"-st -p a\tb -ngl 0 {ONLY_X}").split(' '))
        .envs([("LLAMA_ARG_MODEL", model.path().to_str().unwrap()), ("LLAMA_ARG_N_PREDICT", "2")])
        .stdin(file_of("unread\n").reopen().unwrap())
        .succeed();
    assert_eq!(run.stdout, "xx\n");
    assert_has(&run.stderr, "from the environment: LLAMA_ARG_MODEL, LLAMA_ARG_N_PREDICT\n");
    assert_has(&run.stderr, "\n12 prompt tokens");
}

fn standard_input() {
    let model = chat_file();
    let piped = |flags: &str| {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(b"notes").unwrap();
        drop(writer);
        whip(flags).arg("-m").arg(model.path()).stdin(Stdio::from(reader)).succeed()
    };
    assert_eq!(piped("tokenize -f -").stdout, piped("tokenize -p notes").stdout);
    assert_eq!(piped("tokenize -p a -f -").stdout, piped(r"tokenize -e -p a\n\nnotes").stdout);
    assert_has(&piped("run -ngl 0 -n 1 -p a").stderr, "add `-f -`");
    for quiet in [piped("run -ngl 0 -n 1 -p a -f -"), on_tiny("run -n 1 -p a")] {
        assert!(!quiet.stderr.contains("standard input"), "{}", quiet.stderr);
    }
}

fn samplers_and_grammars() {
    // Only `x` and `y` can come, and `x` is far likelier.
    let text =
        |flags: &str| on_tiny(&format!("run -p hi -n 6 -l 123+1000 -l 124+950 {flags}")).stdout;
    assert_eq!(text(""), "xxxxxx\n");
    assert!(text("--dry-multiplier 100").starts_with("xxxy"));
    for off in ["--dry-allowed-length 9", "--dry-sequence-breaker x", "--dry-penalty-last-n 0"] {
        assert_eq!(text(&format!("--dry-multiplier 100 {off}")), "xxxxxx\n", "{off}");
    }
    let without_top =
        text("--xtc-probability 1 --xtc-threshold 1e-30 --min-p 0 --top-p 1 --top-k 2 -l 124+30");
    assert_eq!(without_top, "yyyyyy\n");

    assert_eq!(text(r#"--grammar root::="ab""#), "ab\n");
    let grammar = file_of(r#"root ::= "c" "d""#);
    // Without `<`, the model cannot think.
    let flags = format!("chat -p hi -l 63-inf --grammar-file {}", grammar.path().display());
    assert_eq!(on_tiny(&flags).stdout, "cd\n");
    assert_has(&on_tiny("run -p hi -n 3 -l 2+1000 --ignore-eos").stderr, " 3 generated");

    let thinking = r#"--chat-template-kwargs {"enable_thinking":true}"#;
    assert_eq!(text(thinking), "\n");
    assert_has(&on_tiny("run -p hi -n 1 --chat-template {{1}}").stderr, "\n5 prompt tokens");
}

fn overrides() {
    let first =
        |flags: &str| on_tiny(&format!("run --raw -p hello -n 1 --n-probs 3 {flags}")).stdout;
    let scaled = first("--rope-scaling linear --rope-scale 4");
    assert_ne!(scaled, first(""));
    assert_eq!(scaled, first("--rope-freq-scale 0.25"));
    assert_eq!(scaled, first("--override-kv llama.rope.scaling.factor=float:4"));
    assert_has(&on_tiny("inspect --override-kv .context_length=int:512").stdout, "context of 512");
}
