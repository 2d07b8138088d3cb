//! The chat page, in headless Chromium.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::process::{ChildStdout, Command, Stdio};

use libtest_mimic::Trial;
use serde_json::{Value, json};
use whipcrack_core::gguf::{self, Gguf};

use crate::server::{Process, Server, call, wait_until};
use crate::support::{Outcome, Skipped, assert_has, file_of, trial};

pub fn trials() -> Vec<Trial> {
    vec![trial("page::a_conversation", a_conversation)]
}

const MARKUP: &str = "<img src=x onerror=document.title=1>";

fn a_conversation() -> Outcome {
    let browser = Browser::start()?;
    // This model's token 299 is markup, and a bias has it write nothing else.
    let mut model = Gguf::open(crate::chat::model().path()).unwrap();
    let mut tokens = model.metadata.get::<&[String]>("tokenizer.ggml.tokens").unwrap().to_vec();
    tokens[299] = MARKUP.into();
    model.metadata.insert("tokenizer.ggml.tokens", tokens);
    let mut bytes = Vec::new();
    gguf::write(&mut bytes, &model.metadata, model.tensors()).unwrap();
    let file = file_of(bytes);
    let serve = |flags: &str| {
        let model = file.path().display();
        let server =
            Server::start(&format!("--backend cpu -t 1 -a tiny -l 299+1000 {flags} -m {model}"));
        browser.command("url", json!({"url": format!("http://{}/", server.address)}));
        server
    };

    let _server = serve("-n 3 -c 128 --api-key secret");
    browser.wait_for("#problem", "API key");
    browser.enter("#key", "secret");
    browser.wait_for("#model", "tiny");
    browser.enter("#message", MARKUP);
    browser.wait_for("#regenerate:not([hidden])", "Regenerate");
    assert_eq!([browser.text(".user"), browser.text(".answer")], [MARKUP.into(), MARKUP.repeat(3)]);
    assert_has(&browser.text(".speed"), "3 tokens");
    assert_eq!((browser.text("title"), browser.count("img")), ("Whipcrack".into(), 0));
    // A message that is refused is handed back.
    browser.enter("#message", "more");
    browser.wait_for("#problem", "exceeds the context");
    assert_eq!(
        (browser.script("return message.value"), browser.count("article")),
        (json!("more"), 2)
    );

    let server = serve("-c 262144 -l 123+2000");
    browser.enter("#message", "hi");
    for replies in 1..=2 {
        browser.wait_for(".speed", "tok/s");
        browser.click("#stop");
        wait_until(|| server.metric("requests_running") == 0);
        assert_eq!((server.metric("requests_total"), browser.count("article")), (replies, 2));
        assert_has(&browser.text(".answer"), "xx");
        browser.click("#regenerate");
    }
    browser.click("#clear");
    wait_until(|| server.metric("requests_running") == 0);
    assert_eq!((browser.count("article"), browser.text("#problem")), (0, String::new()));
    Ok(())
}

/// A window of Chromium, through WebDriver.
struct Browser {
    session: String,
    _driver: (Process, BufReader<ChildStdout>),
}

impl Browser {
    fn start() -> Result<Self, Skipped> {
        let driver = Command::new("chromedriver").arg("--port=0").stdout(Stdio::piped()).spawn();
        let mut driver = Process(driver.map_err(|_| Skipped("there is no chromedriver".into()))?);
        let mut stdout = BufReader::new(driver.0.stdout.take().unwrap());
        let port = stdout.by_ref().lines().find_map(|line| {
            Some(line.ok()?.split_once("successfully on port ")?.1.replace('.', ""))
        });
        let url = format!("http://127.0.0.1:{}/session", port.unwrap());
        let mut args = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-dev-shm-usage",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        // As root, Chromium starts only without its sandbox.
        args.extend(
            (std::fs::metadata("/proc/self").unwrap().uid() == 0).then_some("--no-sandbox"),
        );
        let wanted =
            json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": args}}}});
        let session = format!("{url}/{}", post(&url, wanted)["sessionId"].as_str().unwrap());
        Ok(Self { session, _driver: (driver, stdout) })
    }

    fn command(&self, path: &str, body: Value) -> Value {
        post(&format!("{}/{path}", self.session), body)
    }

    fn script(&self, script: &str) -> Value {
        self.command("execute/sync", json!({"script": script, "args": []}))
    }

    fn text(&self, selector: &str) -> String {
        let script = format!("return document.querySelector({selector:?})?.textContent");
        self.script(&script).as_str().unwrap_or_default().into()
    }

    fn count(&self, selector: &str) -> u64 {
        self.script(&format!("return document.querySelectorAll({selector:?}).length"))
            .as_u64()
            .unwrap()
    }

    #[track_caller]
    fn wait_for(&self, selector: &str, text: &str) {
        wait_until(|| self.text(selector).contains(text));
    }

    fn act(&self, selector: &str, action: &str, body: Value) {
        let found = self.command("element", json!({"using": "css selector", "value": selector}));
        let element = found.as_object().unwrap().values().find_map(Value::as_str).unwrap();
        self.command(&format!("element/{element}/{action}"), body);
    }

    fn click(&self, selector: &str) {
        self.act(selector, "click", json!({}));
    }

    /// Types a text, and then the Enter key.
    fn enter(&self, selector: &str, text: &str) {
        self.act(selector, "value", json!({"text": format!("{text}\u{E007}")}));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        call("DELETE", &self.session, &[], "");
    }
}

fn post(url: &str, body: Value) -> Value {
    let response = call("POST", url, &[], &body.to_string());
    assert_eq!(response.status(), 200, "{url}: {}", response.body());
    response.body().parse::<Value>().unwrap()["value"].take()
}
