//! `whip models`, in a home folder where other programs have left theirs.

use std::fs;
use std::path::Path;
use std::process::Command;

use libtest_mimic::Trial;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::server::{CHAT, Server};
use crate::support::{Run, always, assert_has, chat_file, file_of, whip};

pub fn trials() -> Vec<Trial> {
    vec![
        always("local::models_are_listed_and_named", listed_and_named),
        always("local::only_our_own_are_removed", only_our_own_are_removed),
    ]
}

const CONVERTED: &str = ".cache/whipcrack/models/models--own--m/abc/m-Q8_0.gguf";

fn home() -> TempDir {
    let (home, model) = (tempfile::tempdir().unwrap(), fs::read(chat_file()).unwrap());
    let layers = json!({"layers": [
        {"mediaType": "application/vnd.ollama.image.template", "digest": "sha256:01"},
        {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:02"},
    ]});
    let files: [(&str, &[u8]); 8] = [
        (CONVERTED, &model),
        (".cache/huggingface/hub/models--hub--m-GGUF/snapshots/abc/m-Q4_K_M.gguf", &model),
        (".cache/llama.cpp/old_m.gguf", &model),
        (".cache/llama.cpp/old_mmproj.gguf", &model),
        (".ollama/models/blobs/sha256-02", &model),
        (
            ".ollama/models/manifests/registry.ollama.ai/library/tiny/1b",
            &layers.to_string().into_bytes(),
        ),
        (".lmstudio/models/someone/m/studio.gguf", &model),
        (".lmstudio/models/other/m/studio.gguf", b"<html>"),
    ];
    for (name, bytes) in files {
        let path = home.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    home
}

fn whip_in(home: &Path, words: &str) -> Command {
    let mut command = whip(words);
    command.env("HOME", home).env("OLLAMA_MODELS", home.join(".ollama/models"));
    for name in ["XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "LLAMA_CACHE"] {
        command.env_remove(name);
    }
    command
}

fn listed_and_named() {
    let home = home();
    let whip = |words: &str| whip_in(home.path(), words);
    let rows: Vec<Value> =
        serde_json::from_str(&whip("models list --backend cpu --json").succeed().stdout).unwrap();
    let summary =
        |row: &Value| json!([row["name"], row["origin"], row["family"], row["error"].is_null()]);
    let expected = json!([
        ["hub/m-GGUF:Q4_K_M", "Hub cache", "llama", true],
        ["old_m", "llama.cpp", "llama", true],
        ["own/m:Q8_0", "converted", "llama", true],
        ["studio", "LM Studio", null, false],
        ["studio~2", "LM Studio", "llama", true],
        ["tiny:1b", "Ollama", "llama", true],
    ]);
    assert_eq!(Value::from_iter(rows.iter().map(summary)), expected);
    let table = whip("models list --backend cpu --memory-limit 1").succeed().stdout;
    assert_has(&table, "under --memory-limit has 1 MiB");

    whip("run --backend cpu -p hi -n 1 -m tiny:1b").succeed();
    whip("run -p hi -m tiny:2b").fail("no such file");
    let server = Server::spawn(&mut whip("serve --port 0 --backend cpu -n 1"));
    let body = json!({"model": "own/m:Q8_0", "messages": [{"role": "user", "content": "hi"}]});
    assert_eq!(server.post(CHAT, &body)["model"], "own/m:Q8_0");
    whip_in(&home.path().join("empty"), "serve --port 0").fail("no model");
}

fn only_our_own_are_removed() {
    let home = home();
    let remove = |words: &str, answer: &str| {
        let mut command = whip_in(home.path(), &format!("models rm {words}"));
        command.stdin(file_of(answer).reopen().unwrap()).finish()
    };
    let listed = || whip_in(home.path(), "models list --backend cpu").succeed().stdout;
    let before = listed();
    for name in ["tiny:1b", "hub/m-GGUF:Q4_K_M", "old_m", "studio"] {
        assert_has(&remove(&format!("--yes {name}"), "").stderr, "is not Whipcrack's to remove");
    }
    assert_eq!(listed(), before);
    let is_there =
        |answer: &str| (remove("own/m:Q8_0", answer), home.path().join(CONVERTED).exists()).1;
    assert_eq!(["", "n\n", "y\n"].map(is_there), [true, true, false]);
}
