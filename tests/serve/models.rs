//! Several models, and models that must be loaded again.

use std::fs;
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use libtest_mimic::Trial;
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};
use whipcrack_backend_vulkan::{self as vulkan, Vulkan};
use whipcrack_engine::conform::session_on;
use whipcrack_engine::{Model, Sampling, Scheduler};
use whipcrack_server::Settings;
use whipcrack_server::hosting::{self, Catalog, Engine, Fault, Options, Policy};

use super::ask;
use crate::support::process::wait_until;
use crate::support::server::{CHAT, Server, TEXT, call, rest_of};
use crate::support::{Outcome, always, assert_has, chat_file, devices_of, tiny_file, trial};

pub fn trials() -> Vec<Trial> {
    vec![
        always("serve::a_request_names_its_model", a_request_names_its_model),
        always("serve::a_swap_cuts_no_request", a_swap_cuts_no_request),
        always("serve::the_least_recently_used_gives_way", the_least_recently_used_gives_way),
        always("serve::conversations_come_back_from_host_memory", host_memory),
        always("serve::a_file_that_changes", a_file_that_changes),
        trial("serve::a_lost_device_is_loaded_again", a_lost_device),
    ]
}

/// It has `a`, `b` and `c`, and files that are no models.
fn serve_folder(flags: &str) -> (Server, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("deeper")).unwrap();
    for name in ["a.gguf", "b.gguf", "deeper/c.gguf", "mmproj-a.gguf"] {
        fs::copy(chat_file(), folder.path().join(name)).unwrap();
    }
    fs::write(folder.path().join("broken.gguf"), "GGUF").unwrap();
    let flags = format!("--backend cpu -t 1 {flags} --models-dir {}", folder.path().display());
    (Server::start(&flags), folder)
}

fn loaded(server: &Server) -> String {
    let models = server.get("/v1/models")["data"].as_array().unwrap().clone();
    let loaded = models.iter().filter(|model| model["status"]["value"] == "loaded");
    loaded.map(|model| model["id"].as_str().unwrap()).collect()
}

fn of(model: &str) -> Value {
    ask(json!({"model": model, "max_tokens": 2}))
}

fn a_request_names_its_model() {
    let (server, folder) = serve_folder("");
    let names = server.get("/v1/models")["data"].as_array().unwrap().clone();
    assert_eq!(Vec::from_iter(names.iter().map(|it| &it["id"])), ["a", "b", "broken", "c"]);
    server.post("/tokenize", &json!({"model": "b", "content": "a"}));
    assert_eq!((server.try_post(CHAT, &ask(json!({}))).0, loaded(&server)), (400, String::new()));

    assert_eq!(server.post(CHAT, &of("c"))["model"], "c");
    assert_eq!(server.post(CHAT, &ask(json!({})))["model"], "c");
    let path = folder.path().join("a.gguf").display().to_string();
    let refusals =
        ["broken", &path, "../a", "owner/name"].map(|it| server.try_post(CHAT, &of(it)).0);
    assert_eq!((refusals, loaded(&server)), ([422, 404, 404, 404], "c".into()));
    assert_eq!(server.get("/props?model=a")["is_sleeping"], true);

    fs::rename(path, folder.path().join("d.gguf")).unwrap();
    assert_eq!(["a", "d"].map(|it| server.try_post(CHAT, &of(it)).0), [404, 200]);
    assert_eq!((loaded(&server), server.metric("requests_total")), ("d".into(), 3));
}

fn a_swap_cuts_no_request() {
    let (server, _folder) = serve_folder("-c 4096");
    let long = json!({"model": "a", "max_tokens": 3000, "ignore_eos": true});
    let running = server.open(CHAT, &ask(long));
    wait_until(|| server.metric("generated_tokens_total") > 0);
    assert_eq!(server.post(CHAT, &of("b"))["model"], "b");
    assert_eq!(server.metric("generated_tokens_total"), 3002);
    assert_has(&rest_of(running), r#""completion_tokens":3000"#);
}

fn the_least_recently_used_gives_way() {
    let (server, _folder) = serve_folder("--models-max 2");
    let after = |name: &str| (server.post(CHAT, &of(name)), loaded(&server)).1;
    assert_eq!(["a", "b", "a", "c", "b"].map(after), ["a", "ab", "ab", "ac", "bc"]);

    let model = chat_file();
    let sleepy = Server::on(model.path(), "--sleep-idle-seconds 1");
    let answer = || sleepy.post(CHAT, &of("any name"))["choices"].take();
    let first = answer();
    wait_until(|| sleepy.get("/props")["is_sleeping"] == true);
    assert_eq!(answer(), first);
}

fn host_memory() {
    let turns = |flags: &str| {
        let server = Server::tiny(&format!("-c 512 {flags}"));
        [5, 6, 5].map(|token| {
            let mut reply =
                server.post(TEXT, &json!({"prompt": vec![token; 500], "seed": 1, "max_tokens": 8}));
            (reply["timings"]["cache_n"].take(), reply["choices"].take())
        })
    };
    let [[first, _, back], [.., cold]] = ["", "--cache-ram 0"].map(turns);
    assert_eq!((back, cold), ((json!(499), first.1.clone()), first));
}

/// On the CPU, Gemma 4 reads a table from its file for every token.
fn a_file_that_changes() {
    let model = tiny_file("gemma4");
    let (server, bytes) = (Server::on(model.path(), ""), fs::read(&model).unwrap());
    let answer = || server.try_post(TEXT, &json!({"prompt": "hi", "seed": 1, "max_tokens": 5}));
    let (_, first) = answer();
    model.as_file().set_len(100).unwrap();
    let (status, refusal) = answer();
    assert_eq!((status, answer().0), (503, 422));
    assert_has(&refusal.to_string(), "the model's file was changed");
    fs::write(&model, bytes).unwrap();
    assert_eq!(answer().1["choices"], first["choices"]);
}

/// Its device is lost after some submissions, sooner at the second load, and it has no third.
struct Flaky {
    device: usize,
    file: NamedTempFile,
    loads: AtomicUsize,
}

impl Catalog for Flaky {
    fn names(&self) -> Vec<String> {
        vec!["flaky".into()]
    }

    fn open(&self, name: &str) -> Result<(Settings, Options), Fault> {
        let model = Model::open(self.file.path())?;
        let settings = Settings {
            name: name.into(),
            tokenizer: model.tokenizer()?,
            template: None,
            vocabulary: model.vocabulary(),
            sampling: Sampling::GREEDY,
            seed: None,
            max_tokens: None,
            parallel: 1,
            queue: 1,
            api_keys: Vec::new(),
            origins: Vec::new(),
        };
        Ok((settings, Options::default()))
    }

    fn load(&self, _: &Settings, _: &Options) -> Result<Engine, Fault> {
        let lost_after = [150, 100].get(self.loads.fetch_add(1, Ordering::Relaxed));
        let faults = vulkan::Options {
            lost_after: Some(*lost_after.ok_or("it is gone")?),
            ..Default::default()
        };
        let mut options = whipcrack_engine::Options::default();
        (options.context, options.chunk) = (Some(512), 64);
        let backend = Arc::new(Vulkan::open(self.device, &faults)?);
        Ok(Scheduler::new(session_on(backend, &Model::open(self.file.path())?, &options)?).into())
    }
}

fn a_lost_device() -> Outcome {
    let flaky =
        Flaky { device: devices_of("vulkan")?[0].index, file: tiny_file("llama"), loads: 0.into() };
    let (listener, mut policy) = (TcpListener::bind("127.0.0.1:0").unwrap(), Policy::default());
    let url = format!("http://{}{TEXT}", listener.local_addr().unwrap());
    policy.takes_signals = false;
    let server = thread::spawn(|| hosting::serve(listener, flaky, policy, None));
    let answer = |tokens: usize| {
        let body = json!({"prompt": "hi", "max_tokens": tokens, "ignore_eos": true});
        call("POST", &url, &[], &body.to_string()).into_body().parse::<Value>().unwrap()
    };
    let first = answer(3)["choices"].take();
    assert_has(&answer(400).to_string(), "the device failed");
    assert!(first.is_array() && answer(3)["choices"] == first);
    assert_has(&answer(400).to_string(), "the device failed");
    assert_has(&server.join().unwrap().unwrap_err().to_string(), "the device was lost");
    Ok(())
}
