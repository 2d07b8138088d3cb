//! The chat page, in headless Chromium.

use libtest_mimic::Trial;
use serde_json::json;

use crate::support::browser::Browser;
use crate::support::process::wait_until;
use crate::support::proxy::{Mode, Proxy};
use crate::support::server::Server;
use crate::support::{Outcome, assert_has, reciting_file, trial};

pub fn trials() -> Vec<Trial> {
    vec![
        trial("page::answers_and_their_markdown", answers_and_their_markdown),
        trial("page::conversations_are_kept", conversations_are_kept),
        trial("page::failures_lose_nothing", failures_lose_nothing),
        trial("page::stopping", stopping),
    ]
}

const MARKUP: &str = "<img src=x onerror=document.title=1>";
const ESCAPE: &str = "\u{E00C}";

/// Its answer follows from the last character of a message: `?`, `!`, or `.` for one without end.
fn serve(flags: &str) -> Server {
    let markdown = "1. one\n   ```sh\n   ls\n   ```\n\n| a | b |\n|---|--:|\n| **c** | ![d](https://example.org/d.png) |\n\n";
    let model = reciting_file(&[
        &["<0x3F>", "<think>", "Let me see.", "</think>", markdown, MARKUP],
        &["<0x21>", "Fine", " then"],
        &["<0x2E>", "on and ", "on, ", "on and "],
    ]);
    Server::on(model.path(), &format!("-a tiny {flags}"))
}

impl Browser {
    fn visit(&self, address: &str) {
        self.command("url", json!({"url": format!("http://{address}/")}));
    }

    /// Waits until there are so many messages, and the last is a finished answer.
    fn wait_for_turns(&self, count: u64) {
        let is_done = "article.assistant:last-child [data-action=regenerate]:not([hidden])";
        wait_until(|| self.count("article") == count && self.count(is_done) == 1);
    }

    fn focus(&self) -> String {
        self.script("return document.activeElement.id").as_str().unwrap().into()
    }
}

fn answers_and_their_markdown() -> Outcome {
    let (browser, server) = (Browser::start()?, serve("--api-key secret"));
    browser.visit(&server.address);
    browser.wait_for("#problem", "needs an API key");
    browser.enter("#key", "wrong");
    browser.wait_for("#problem", "not accepted");
    browser.enter("#key", "secret");
    browser.wait_for("#model", "tiny");

    browser.enter("#message", &format!("{MARKUP}?"));
    browser.wait_for(".answer", MARKUP);
    browser.wait_for_turns(2);
    let parts = [".text", "details:not([open]) .thought", "ol pre", "td strong", "td.right a"];
    assert_eq!(
        parts.map(|it| browser.text(it)),
        [&format!("{MARKUP}?"), "Let me see.", "ls\n", "c", "d"]
    );
    assert_eq!((browser.text("title"), browser.count("img")), ("Whipcrack".into(), 0));
    assert_has(&browser.text(".speed"), "6 tokens");
    browser.wait_for("#used", "of 1,024 tokens");
    browser.click(".copy");
    wait_until(|| browser.text(".copy") != "Copy");

    browser.click("#open-settings");
    browser.type_in("[name=system]", &"long ".repeat(40));
    browser.enter("[name=max_tokens]", "1");
    browser.enter("#message", "Yes!");
    browser.wait_for("article:nth-child(4) .ending", "Cut at the limit");
    assert_eq!(browser.script("return fullness.value * 1024 > 350"), true);

    browser.command(
        "goog/cdp/execute",
        json!({
            "cmd": "Emulation.setDeviceMetricsOverride",
            "params": {"width": 320, "height": 600, "deviceScaleFactor": 1, "mobile": false},
        }),
    );
    let is_roomy =
        "return message.offsetWidth > 200 && document.documentElement.scrollWidth == 320";
    assert_eq!(browser.script(is_roomy), true);
    Ok(())
}

fn conversations_are_kept() -> Outcome {
    let (browser, server) = (Browser::start()?, serve("-c 131072"));
    browser.visit(&server.address);
    for (turns, text) in [(2, "First!"), (4, "Second!")] {
        browser.enter("#message", text);
        browser.wait_for_turns(turns);
    }
    browser.type_in("#message", "A draft");
    browser.script(r#"localStorage["whipcrack.conversation.later"] = '{"version": 2}'"#);
    browser.command("refresh", json!({}));
    browser.wait_for("article:nth-child(4)", "Fine then");
    assert_eq!(
        (browser.script("return message.value"), browser.count("nav li")),
        (json!("A draft"), 1)
    );

    // An edit of an earlier message goes on in a copy.
    browser.click("[data-action=edit]");
    browser.enter(".editor textarea", " Again!");
    browser.wait_for_turns(2);
    assert_eq!(
        [".text", ".title"].map(|it| browser.text(it)),
        ["First! Again!", "First! (edited)"]
    );
    browser.click("[data-action=rename]");
    browser.command("alert/text", json!({"text": "Named"}));
    browser.command("alert/accept", json!({}));
    browser.wait_for(".title", "Named");
    browser.script(
        "URL.createObjectURL = (blob) => void blob.text().then((it) => document.title = it)",
    );
    browser.script("HTMLAnchorElement.prototype.click = () => {}");
    browser.click("[data-action=export]");
    browser.wait_for("title", r#""content": "First! Again!""#);
    browser.click("[data-action=delete]");
    browser.command("alert/accept", json!({}));
    wait_until(|| (browser.count("nav li"), browser.count("article")) == (1, 0));
    browser.click(".title");
    browser.wait_for_turns(4);

    // While this tab writes, another adds to the same conversation.
    let url = browser.script("return location.href");
    browser.enter("#message", ".");
    browser.wait_for("article:nth-child(6)", "on and on");
    let other = browser.command("window/new", json!({}));
    browser.command("window", other);
    browser.command("url", json!({"url": url}));
    browser.enter("#message", "Elsewhere!");
    browser.wait_for("nav", "(other tab)");
    let kept = browser.script("return Object.values(localStorage).join()").to_string();
    ["Elsewhere!", "on and on", r#"\"version\": 2"#]
        .into_iter()
        .for_each(|it| assert_has(&kept, it));
    Ok(())
}

fn failures_lose_nothing() -> Outcome {
    let (browser, server) = (Browser::start()?, serve("-c 64"));
    let proxy = Proxy::to(&server.address);
    browser.visit(&proxy.address);
    browser.enter("#message", "Hello!");
    browser.wait_for_turns(2);
    browser.wait_for(".answer", "Fine then");

    for (mode, words) in
        [(Mode::Down, "cannot be reached"), (Mode::BadGateway, "proxy (status 502)")]
    {
        proxy.set(mode);
        browser.click("article:last-child [data-action=regenerate]");
        browser.wait_for("#problem", words);
        assert_eq!((browser.count("article"), browser.text(".answer")), (2, "Fine then".into()));
    }
    browser.enter("#message", "Unsent!");
    wait_until(|| browser.count("article") == 3 && browser.count("#stop[hidden]") == 1);
    assert_eq!(browser.count(".assistant [data-action=regenerate]:not([hidden])"), 0);
    proxy.set(Mode::Up);
    browser.click("#retry");
    browser.wait_for_turns(4);
    assert_eq!([".answer", "#problem"].map(|it| browser.text(it)), ["Fine then", ""]);

    browser.enter("#message", "Too long now!");
    browser.wait_for("#problem", "Start a new chat");
    Ok(())
}

fn stopping() -> Outcome {
    let (browser, server) = (Browser::start()?, serve("-c 262144 -ub 16"));
    let wait_until_idle = || wait_until(|| server.metric("requests_running") == 0);
    browser.visit(&server.address);
    browser.type_in("#message", "Go.");
    browser.double_click("#send");
    browser.wait_for(".speed", "tok/s");
    browser.wait_for(".answer p", "on and on, on");
    browser.script("const text = document.querySelector('.answer p').firstChild; getSelection().setBaseAndExtent(text, 3, text, 9)");
    let len = browser.text(".answer").len();
    wait_until(|| browser.text(".answer").len() > len + 50);
    assert_eq!(browser.script("return getSelection().toString()"), "and on");
    browser.click("#stop");
    wait_until_idle();
    assert_eq!([browser.text(".ending"), browser.focus()], ["Stopped", "message"]);

    // One that is stopped in its prompt leaves no empty answer.
    browser.click("#clear");
    browser.script("message.value = 'x'.repeat(200000)");
    browser.enter("#message", "!");
    browser.wait_for("#stage", "Reading the prompt");
    browser.type_in("#message", ESCAPE);
    wait_until_idle();
    assert_eq!((browser.count("article"), browser.count("#waiting[hidden]")), (1, 1));
    Ok(())
}
