//! `whip bench` and `whip tune`. What they count is checked, and never how long anything took.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use libtest_mimic::Trial;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::{
    Outcome, Run, always, assert_has, devices_of, file_of, tiny_file, trial, whip,
};

pub fn trials() -> Vec<Trial> {
    vec![
        always("bench::every_kind_of_test", every_kind_of_test),
        always("bench::markdown", markdown),
        always("bench::lists_of_settings_as_rows", lists_of_settings_as_rows),
        always("bench::profile_and_trace", profile_and_trace),
        always("bench::a_peer", a_peer),
        always("bench::matrices_need_no_model", matrices),
        always("bench::a_report_needs_no_model", stand_ins),
        always("bench::bad_flags", bad_flags),
        trial("bench::tuning", tuning),
    ]
}

fn run(architecture: &str, flags: &str, more: impl FnOnce(&mut Command)) -> String {
    let model = tiny_file(architecture);
    let mut command = whip(&format!("bench --backend cpu -t 1 -r 2 {flags} -m"));
    more(command.arg(model.path()));
    command.succeed().stdout
}

fn parsed(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

fn column(rows: &Value, field: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

/// The model has sliding layers, whose windows each repetition must find again.
fn every_kind_of_test() {
    let flags =
        "-p 8 -n 4 -d 0,200 -np 1,3 --temp 0.8 --reuse 100+9 --ablate glu,plan-cache --json";
    let report = parsed(&run("gemma4", flags, |_| ()));
    let names = column(&report["speeds"], "name");
    let at_first = ["pp8", "tg4", "tg4 sampled", "tg4 x3", "tg4 x3 sampled"];
    assert_eq!(names.as_array().unwrap()[..5], at_first);
    assert_eq!(names[9], "tg4 x3 @ d200 sampled");
    assert_eq!(report["memory"]["context"], 3 * 256);
    assert_eq!(column(&report["first_tokens"], "added"), json!([9]));
    assert_eq!(column(&report["ablations"], "without"), json!(["glu", "plan-cache"]));
    let [measured, refused] = [0, 1].map(|row| &report["ablations"][row]);
    assert_eq!(measured["relative_speeds"].as_array().unwrap().len(), 10);
    assert!(refused["relative_speeds"] == json!([]) && refused["error"].is_string());
}

fn markdown() {
    let text = run("llama", "-p 8 -n 4 --reuse 70+3 --profile --ablate rope", |_| ());
    let parts =
        ["reads memory at", "| pp8 ", "| 70+3 ", "| rope ", "one run of tg4", "Host memory"];
    parts.iter().for_each(|part| assert_has(&text, part));
}

fn lists_of_settings_as_rows() {
    let flags = "-p 4-8*2 -n 0 -pg 5,3 -ub 4,8 -ctk f16 -ctk q8_0 -fa 0,1 -o json";
    let rows = parsed(&run("llama", flags, |_| ()));
    assert_eq!(column(&rows, "test"), json!(["pp4", "pp8", "pp5+tg3"].repeat(4)));
    assert_eq!(column(&rows, "n_ubatch"), json!([[4; 6], [8; 6]].concat()));
    assert_eq!(column(&rows, "type_k"), json!([["f16"; 3], ["q8_0"; 3]].concat().repeat(2)));
    let both = &rows[2];
    assert_eq!([&both["n_prompt"], &both["n_gen"]], [5, 3]);
    let [rate, time] = ["samples_ts", "samples_ns"].map(|field| both[field][1].as_f64().unwrap());
    assert!((rate * time / 1e9 - 8.0).abs() < 0.01, "{both}");

    let csv = run("llama", "-p 4 -n 2 -o csv", |_| ());
    let lines = Vec::from_iter(csv.lines());
    assert!(lines.len() == 3 && lines[0].ends_with(",avg_ts,stddev_ts"), "{csv}");
    assert_has(lines[2], r#","0","2","0","1","tg2","#);
    assert_eq!(parsed(&run("llama", "-p 4 -n 0 -o jsonl", |_| ()))["n_prompt"], 4);
    assert_has(&run("llama", "-p 4 -n 0 -t 2", |_| ()), "\n## --threads 2\n");
}

fn profile_and_trace() {
    let trace = file_of("");
    let flags = "-p 0 -n 2 -d 9,99 -np 1,2 --json";
    let report =
        parsed(&run("llama", flags, |command| _ = command.arg("--trace").arg(trace.path())));
    let profiles = report["profiles"].as_array().unwrap();
    let attention = Vec::from_iter(profiles.iter().map(|profile| {
        let mut steps = profile["steps"].as_array().unwrap().iter();
        steps.find(|step| step["label"] == "tokens attention").unwrap()["flop"].as_u64().unwrap()
    }));
    // The middle token sees the depth, the token before it and itself.
    assert!(attention[0] > 0);
    assert_eq!(attention, [11, 2 * 11, 101, 2 * 101].map(|seen| seen * attention[0] / 11));

    let steps: usize = profiles.iter().map(|one| one["steps"].as_array().unwrap().len()).sum();
    let events = &parsed(&fs::read_to_string(trace.path()).unwrap())["traceEvents"];
    assert_eq!(events.as_array().unwrap().len(), steps + profiles.len());
}

fn script(folder: &Path, body: &str) -> PathBuf {
    let path = folder.join("llama-bench");
    // A file that this process had open for writing could be busy when another thread forks.
    let source = file_of(format!("#!/bin/sh\n{body}\n"));
    Command::new("cp").arg(source.path()).arg(&path).succeed();
    fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
    path
}

fn a_peer() {
    let folder = tempfile::tempdir().unwrap();
    let row = |samples: [u32; 3]| {
        json!({ "build_commit": "abc", "backends": "CPU", "n_prompt": 8, "n_gen": 0, "n_depth": 5,
            "samples_ts": samples })
    };
    let rows = json!([row([1, 2, 90]), row([30, 10, 20])]);
    let peer = script(folder.path(), &format!("echo \"$MARK $*\" > \"$0.log\"; echo '{rows}'"));
    let report = parsed(&run("llama", "-p 8 -n 0 -d 5 --json", |command| {
        command.env("MARK", "passed").arg("--peer").arg(&peer).args(["--", "-ub", "4,8"]);
    }));
    let speed = &report["speeds"][0];
    assert_eq!(speed["peer"], json!({ "median": 20.0, "least": 10.0, "most": 30.0 }));
    let ours = speed["tokens_per_second"]["median"].as_f64().unwrap();
    assert!((speed["ratio_to_peer"].as_f64().unwrap() * 20.0 / ours - 1.0).abs() < 1e-9);
    let log = fs::read_to_string(peer.with_extension("log")).unwrap();
    assert_has(
        &log,
        "-ngl 0 -fa 1 -b 2048 -ctk f16 -ctv f16 -t 1 -r 2 -ub 4,8 -p 8 -n 0 -d 5 -o json",
    );
    assert!(log.starts_with("passed -m "));

    let model = tiny_file("llama");
    for (body, cause) in [
        ("echo no memory >&2; exit 3", "no memory"),
        ("echo hello", "as llama-bench does"),
        ("echo []", "no result for pp8"),
    ] {
        let mut command = whip("bench --backend cpu -p 8 -n 0 -r 1 --peer");
        command.arg(script(folder.path(), body)).arg("-m").arg(model.path()).fail(cause);
    }
}

fn bad_flags() {
    let model = tiny_file("llama");
    for (flags, status, cause) in [
        ("bench -p 0 -n 0", 1, "no test"),
        ("bench -p 4000000000", 1, "must be from 1 to"),
        ("bench -c 100", 1, "do not fit"),
        ("bench -np 0", 2, "--parallel"),
        ("bench -np 999", 1, "number of sequences"),
        ("bench --reuse 512+0", 2, "as in 512+64"),
        ("bench --ablate nothing", 1, "cannot ablate"),
        ("bench --peer absent", 1, "no such program"),
        ("bench --trace absent/trace.json", 1, "absent/trace.json"),
        ("tune -np 0", 1, "number of sequences"),
        ("tune -d 4000000000", 1, "must be from 1 to"),
    ] {
        let run = whip(&format!("{flags} --backend cpu -m")).arg(model.path()).finish();
        assert_eq!(run.status, Some(status), "{flags}");
        assert_has(&run.stderr, cause);
    }
}

/// Which schedules win is the clock's to say, so one is planted in the entry that tuning leaves.
fn tuning() -> Outcome {
    devices_of("vulkan")?;
    let (model, caches) = (tiny_file("llama"), tempfile::tempdir().unwrap());
    let output = |words: &str| {
        let mut command = whip(&format!("{words} --backend vulkan -ub 8 -m"));
        command.arg(model.path()).env("XDG_CACHE_HOME", caches.path()).succeed().stdout
    };
    let table = output("tune -d 3");
    assert!(!table.contains("refused"), "{table}");
    let shape = table.lines().find(|line| line.starts_with("| decode 1: ")).unwrap();
    let shape = shape.split('|').nth(1).unwrap().trim();

    let entry = fs::read_dir(caches.path().join("whipcrack/tuning")).unwrap().next().unwrap();
    let contents = json!({ shape: 1 }).to_string().into_bytes();
    fs::write(entry.unwrap().path(), [&Sha256::digest(&contents)[..], &contents].concat()).unwrap();
    assert_has(&output("plan --emit plan"), "(schedule 1)");
    assert!(!output("plan --emit plan --disable tuning").contains("(schedule"));
    Ok(())
}

fn matrices() {
    let line = "bench --backend cpu -t 1 -ub 4 --matrix-mib 1 --matrices q4_k,F16 --widths 96,256";
    let cells: Vec<Value> =
        serde_json::from_str(&whip(line).arg("--json").succeed().stdout).unwrap();
    let shapes = cells.iter().map(|cell| format!("{} {}", cell["format"], cell["width"]));
    assert_eq!(Vec::from_iter(shapes), [r#""Q4_K" 256"#, r#""F16" 96"#, r#""F16" 256"#]);
    assert_eq!((&cells[2]["rows"], &cells[0]["bits_per_weight"]), (&json!(2048), &json!(4.5)));
    let tables = whip(line).succeed().stdout;
    assert_has(&tables, "| Matmul of 4 rows, TFLOP/s | 96 | 256 |");
    assert_has(&tables, "The worst of 4 bits or more");
    assert_has(
        &whip("bench --matrices q4_k --widths 96").finish().stderr,
        "no width is a multiple",
    );
    let tensors = whip("bench --backend cpu -t 1 --tensors 40 --json").succeed().stdout;
    assert!(serde_json::from_str::<Value>(&tensors).unwrap()["teraflops"].as_f64().unwrap() > 0.0);
    assert_has(&whip("bench --matrices q9").finish().stderr, "the formats are");
}

fn stand_ins() {
    let line = "bench --backend cpu -t 1 -p 4 -n 2 -r 1";
    let reports = parsed(&whip(line).args(["--report", "--json"]).succeed().stdout);
    assert_eq!(column(&reports, "model"), json!(["random-llama-24m", "random-qwen3moe-35m"]));
    assert_eq!(reports[0]["provenance"]["cases_failed"], json!([]));
    assert_eq!(column(&reports[1]["speeds"], "name"), json!(["pp4", "tg2"]));
    for rest in [&[][..], &["--report", "--peer", "llama-bench"]] {
        assert_has(&whip(line).args(rest).finish().stderr, "--model");
    }
}
