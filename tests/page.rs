//! The chat page, in headless Chromium.

use libtest_mimic::Trial;
use serde_json::json;
use whipcrack_core::gguf::Gguf;

use crate::support::browser::Browser;
use crate::support::process::wait_until;
use crate::support::server::Server;
use crate::support::{Outcome, assert_has, chat_file, gguf_file, trial};

pub fn trials() -> Vec<Trial> {
    vec![trial("page::a_conversation", a_conversation)]
}

const MARKUP: &str = "<img src=x onerror=document.title=1>";

fn a_conversation() -> Outcome {
    let browser = Browser::start()?;
    // This model's token 299 is markup, and a bias has it write nothing else.
    let mut model = Gguf::open(chat_file().path()).unwrap();
    let mut tokens = model.metadata.get::<&[String]>("tokenizer.ggml.tokens").unwrap().to_vec();
    tokens[299] = MARKUP.into();
    model.metadata.insert("tokenizer.ggml.tokens", tokens);
    let file = gguf_file(&model.metadata, model.tensors());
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
