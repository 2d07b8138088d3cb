//! `whip chat`, and the flags for replies that it shares with `whip run`.

use std::io::{Read, Write};
use std::path::Path;
use std::process::{Child, Stdio};

use libtest_mimic::Trial;
use serde_json::Value;
use whipcrack_engine::conform::tiny_model;

use crate::support::process::signal;
use crate::support::{
    Finished, ONLY_X, Run, always, assert_has, chat_file, file_of, tiny_file, whip,
};

pub fn trials() -> Vec<Trial> {
    vec![
        always("chat::turns_reuse_what_came_before", turns_reuse_what_came_before),
        always("chat::a_full_context_is_said_and_survived", a_full_context_is_said_and_survived),
        always("chat::an_interrupt_keeps_the_conversation", an_interrupt_keeps_the_conversation),
        always("chat::thinking_is_not_the_answer", thinking_is_not_the_answer),
        always("chat::stop_strings", stop_strings),
        always("chat::sampling_flags", sampling_flags),
        always("chat::log_probabilities", log_probabilities),
        always("chat::a_json_schema_is_kept", a_json_schema_is_kept),
        always("chat::speculation_changes_no_token", speculation_changes_no_token),
        always("chat::a_model_drafts_for_itself", a_model_drafts_for_itself),
    ]
}

fn chat(flags: &str, input: impl AsRef<[u8]>) -> Finished {
    let mut command = whip(&format!("chat --backend cpu {flags} -m"));
    command.stdin(file_of(input).reopen().unwrap()).arg(chat_file().path()).succeed()
}

fn run(flags: &str) -> Finished {
    whip(&format!("run --backend cpu -p hi {flags} -m")).arg(chat_file().path()).succeed()
}

/// The length of each turn's prompt, and how much of it was reused.
fn prompts(log: &str) -> Vec<(usize, usize)> {
    let counts = |line: &str| {
        let (prompt, rest) = line.split_once(" prompt tokens (")?;
        prompt.parse().ok().zip(rest.split_once(' ')?.0.parse().ok())
    };
    log.lines().filter_map(counts).collect()
}

fn turns_reuse_what_came_before() {
    let input = b"one\n\xff\n\ntwo\\\nlines\n/undo\nsix\n/regen\n/clear\nten\n/exit\nunread\n";
    let talk = chat(&format!("-sys S -n 3 {ONLY_X}"), input);
    assert_eq!(talk.stdout, "xxx\n".repeat(5));
    assert_eq!(prompts(&talk.stderr), [(16, 0), (34, 16), (28, 22), (28, 27), (16, 10)]);

    let answers = chat("--temp 2 --seed 1 -n 8 -l 2-inf -l 13-inf", "hi\n/regen\n").stdout;
    let alone =
        [1, 2].map(|seed| run(&format!("--temp 2 -s {seed} -n 8 -l 2-inf -l 13-inf")).stdout);
    assert!(answers == alone.concat() && alone[0] != alone[1], "{answers:?} for {alone:?}");
}

fn a_full_context_is_said_and_survived() {
    let talk = chat(&format!("-c 64 {ONLY_X}"), "one\ntwo\n/clear\nsix\n");
    assert_has(&talk.stderr, "the context is full: the answer was cut at 64 tokens");
    assert_has(&talk.stderr, "the context is full: this turn needs 74 tokens of 64");
    assert_eq!(prompts(&talk.stderr), [(12, 0), (12, 6)]);
}

/// The answer would fill the pipe many times over, so it cannot end before the interrupt arrives.
fn an_interrupt_keeps_the_conversation() {
    let (model, mut command) =
        (chat_file(), whip(&format!("chat --backend cpu -t 1 --n-probs 300 -n 200 {ONLY_X} -m")));
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child: Child = piped.arg(model.path()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"one\ntwo\n").unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    signal(&child, "INT");

    let output = child.wait_with_output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{log}");
    let first = String::from_utf8(output.stdout).unwrap().lines().count() - 200;
    assert!((1..200).contains(&first), "{log}");
    assert_eq!(prompts(&log), [(12, 0), (21 + first, 12)]);
}

fn thinking_is_not_the_answer() {
    let talk = chat(&format!("--reasoning on -n 3 {ONLY_X}"), "one\ntwo\n");
    assert_eq!(talk.stdout, "\n\n");
    assert_has(&talk.stderr, "xxx");
    assert_eq!(prompts(&talk.stderr), [(19, 0), (28, 12)]);
}

fn stop_strings() {
    let stopped = run(&format!("-n 9 --stop xy -r xxx {ONLY_X}"));
    assert_eq!(stopped.stdout, "\n");
    assert_has(&stopped.stderr, " 3 generated");
    assert_eq!(run(&format!("-n 3 --stop xxxx {ONLY_X}")).stdout, "xxx\n");
}

fn sampling_flags() {
    let greedy = run("-n 12").stdout;
    for filter in ["--top-k 1", "--top-p 0.0001", "--min-p 1"] {
        assert_eq!(run(&format!("-n 12 --temp 5 {filter}")).stdout, greedy, "{filter}");
    }
    let two = "-n 4 -l 123+200 -l 124+100";
    assert_eq!(run(&format!("{two} --presence-penalty 150")).stdout[..2], *"xy");
    assert_eq!(run(&format!("{two} --frequency-penalty 70")).stdout, "xxyx\n");
    assert_eq!(run(&format!("{two} --repeat-penalty 4 --repeat-last-n 1")).stdout, "xyxy\n");
}

fn log_probabilities() {
    let lines = run("-n 3 --n-probs 300").stdout;
    assert_eq!(lines.lines().count(), 3);
    for line in lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let top = line["top"].as_array().unwrap();
        assert!(["id", "text", "logprob"].iter().all(|&key| line[key] == top[0][key]), "{line}");
        let total: f64 = top.iter().map(|entry| entry["logprob"].as_f64().unwrap().exp()).sum();
        assert!((total - 1.0).abs() < 1e-4, "{total}");
    }
}

fn a_json_schema_is_kept() {
    // Without `<`, the model cannot begin to think.
    let schema = r#"-l 63-inf --json-schema {"enum":[{"a":"ü"},[null]]}"#;
    for answer in [run(schema), run(&format!("--raw {schema}")), chat(schema, "hi\n")] {
        let value: Value = answer.stdout.parse().unwrap();
        assert!(value["a"] == "ü" || value == Value::from([()]), "{value}");
    }
    let mut refused = whip(r#"run -p hi --json-schema {"type":"thing"} -m"#);
    assert_has(&refused.arg(chat_file().path()).finish().stderr, "schema cannot be enforced");
}

fn speculation_changes_no_token() {
    let (flags, draft) = ("-n 80 --temp 1 -s 1 -l 123+14 -l 124+12", tiny_file("qwen2"));
    let replies = |flags: &str| [run(flags), chat(flags, "one\ntwo\n")];
    let plain = replies(flags);
    let lookup = "--spec-type ngram-simple --spec-draft-n-max 3";
    for drafter in [lookup.into(), format!("-md {}", draft.path().display())] {
        for (reply, plain) in replies(&format!("{flags} {drafter}")).iter().zip(&plain) {
            assert_eq!(reply.stdout, plain.stdout);
            assert_has(&reply.stderr, "draft tokens accepted");
        }
    }
    let (model, stranger) = (chat_file(), file_of(tiny_model("llama", 260)));
    let mut refused = whip(&format!("run -p hi -md {} -m", stranger.path().display()));
    assert_has(&refused.arg(model.path()).finish().stderr, "has a different vocabulary");
}

fn a_model_drafts_for_itself() {
    let (hybrid, dense) = (tiny_file("qwen35"), tiny_file("llama"));
    let run = |flags: &str, model: &Path| {
        whip(&format!("run --backend cpu --raw -p hi -n 30 -l 2-inf {flags} -m"))
            .arg(model)
            .finish()
    };
    let plain = run("--spec-type none", hybrid.path());
    assert!(plain.status == Some(0) && !plain.stderr.contains("draft"), "{}", plain.stderr);
    for (flags, tokens) in [("", 3), ("--spec-type draft-mtp,ngram --draft-max 2", 2)] {
        let reply = run(flags, hybrid.path());
        assert_eq!(reply.stdout, plain.stdout);
        assert_has(&reply.stderr, &format!("drafting {tokens} tokens at a time"));
        assert_has(&reply.stderr, "draft tokens accepted");
    }
    assert_has(&run("--spec-type draft-mtp", dense.path()).stderr, "has no block");
}
