//! Images in a chat: on the command line, in each protocol, and on the page.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use libtest_mimic::Trial;
use serde_json::{Value, json};
use whipcrack_engine::conform::tiny_projector;

use crate::support::browser::Browser;
use crate::support::process::wait_until;
use crate::support::server::{CHAT, MESSAGES, RESPONSES, Server};
use crate::support::{
    ONLY_X, Outcome, Run, always, assert_has, chat_file_of, devices_of, file_of, trial, whip,
};

/// Two PNG files of 3 by 2 pixels, and one that claims 30,000 by 30,000.
const DARK: &str = "iVBORw0KGgoAAAANSUhEUgAAAAMAAAACCAAAAAC4HznGAAAAEElEQVR4nGNgEFBgMGBlAAABogBmU5+tDQAAAABJRU5ErkJggg==";
const LIGHT: &str = "iVBORw0KGgoAAAANSUhEUgAAAAMAAAACCAAAAAC4HznGAAAAEElEQVR4nGP48OA/w4KvBwAVXQUlqldgdwAAAABJRU5ErkJggg==";
const HUGE: &str =
    "iVBORw0KGgoAAAANSUhEUgAAdTAAAHUwCAAAAABDTKdmAAAACUlEQVR4nGMAAAABAAFe/335AAAAAElFTkSuQmCC";

pub fn trials() -> Vec<Trial> {
    vec![
        always("images::every_protocol_has_the_same_prompt", protocols),
        always("images::a_follow_up_encodes_nothing", follow_up),
        always("images::a_tool_s_image_is_shown_if_the_model_can_see", from_a_tool),
        always("images::refusals", refusals),
        always("images::commands", commands),
        always("images::a_folder_s_projector_is_found", in_a_folder),
        trial("images::a_projector_is_streamed_before_the_model", streamed),
        trial("images::dropped_on_the_page", on_the_page),
    ]
}

/// A small image takes 6 tokens in Qwen3.5, and 36 in Gemma 3.
fn serve(family: &str, flags: &str) -> Server {
    let (model, projector) = (chat_file_of(family), file_of(tiny_projector(family)));
    let files = format!("-m {} --mmproj {}", model.path().display(), projector.path().display());
    Server::start(&format!("--backend cpu -t 1 --image-min-tokens 6 {flags} {files}"))
}

fn url(data: &str) -> String {
    format!("data:image/png;base64,{data}")
}

fn image(data: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url(data)}})
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn ask(parts: &[Value]) -> Value {
    let messages = json!([{"role": "user", "content": parts}]);
    json!({"messages": messages, "max_tokens": 6, "temperature": 0, "logprobs": true})
}

fn protocols() {
    let server = serve("qwen35", "");
    assert_eq!(server.get("/props")["modalities"]["vision"], true);
    let body = ask(&[text("a"), image(DARK), text("b"), text("c")]);
    let prompt = &server.post("/apply-template", &body)["prompt"];
    assert_has(prompt.as_str().unwrap(), "u:a<|vision_start|>");
    assert_has(prompt.as_str().unwrap(), "<|vision_end|>b\nc;");
    let chat = server.post(CHAT, &body);
    let other = server.post(CHAT, &ask(&[text("a"), image(LIGHT), text("b"), text("c")]));
    assert_ne!(chat["choices"][0]["logprobs"], other["choices"][0]["logprobs"]);

    let source = json!({"type": "base64", "media_type": "image/png", "data": DARK});
    let message = server.post(
        MESSAGES,
        &ask(&[text("a"), json!({"type": "image", "source": source}), text("b"), text("c")]),
    );
    let parts =
        json!([text("a"), {"type": "input_image", "image_url": url(DARK)}, text("b"), text("c")]);
    let input = json!([{"role": "user", "content": parts}]);
    let response =
        server.post(RESPONSES, &json!({"input": input, "max_output_tokens": 6, "temperature": 0}));
    let answer = &chat["choices"][0]["message"]["content"];
    assert_eq!(
        [&message["content"][0]["text"], &response["output"][0]["content"][0]["text"]],
        [answer; 2]
    );
    assert_eq!(response["usage"]["input_tokens"], chat["usage"]["prompt_tokens"]);
    assert_eq!(server.metric("encoded_images_total"), 2);
}

fn follow_up() {
    let server = serve("gemma3", "--spec-type ngram-simple");
    let mut body = ask(&[image(DARK), text("What is it?")]);
    (body["repeat_penalty"], body["dry_multiplier"]) = (1.2.into(), 1.into());
    let first = server.post(CHAT, &body)["usage"]["prompt_tokens"].as_u64().unwrap();
    let more = [
        json!({"role": "assistant", "content": "Dark."}),
        json!({"role": "user", "content": "Why?"}),
    ];
    body["messages"].as_array_mut().unwrap().extend(more);
    let second = server.post(CHAT, &body);
    assert_eq!(second["usage"]["prompt_tokens_details"]["cached_tokens"], first);
    assert_eq!(server.metric("encoded_images_total"), 1);
    assert_eq!(second["choices"], serve("gemma3", "").post(CHAT, &body)["choices"]);
}

fn from_a_tool() {
    let call = json!({"id": "1", "function": {"name": "look", "arguments": "{}"}});
    let messages = json!([
        {"role": "user", "content": "Look."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [image(DARK)]},
    ]);
    for (flags, shown) in [("", "<start_of_image>"), ("--no-mmproj", "shown.]")] {
        let answer = serve("gemma3", flags).post("/apply-template", &json!({"messages": messages}));
        assert_has(answer["prompt"].as_str().unwrap(), shown);
    }
}

fn refusals() {
    let server = serve("qwen35", "");
    let link = |url: &str| json!({"type": "image_url", "image_url": url});
    for (parts, cause) in [
        (vec![image("")], "not a PNG, JPEG or WebP"),
        (vec![image(&DARK[..60])], "damaged"),
        (vec![image("?")], "not base64"),
        (vec![image(HUGE)], "30000 by 30000 pixels"),
        (vec![image(DARK); 257], "at most 256 images"),
        (vec![image(DARK); 40], "exceeds the context"),
        (vec![link(&format!("http://{}/a.png", server.address))], "no URL or file is fetched"),
        (vec![link("file:///a.png")], "no URL or file is fetched"),
    ] {
        let (status, answer) = server.try_post(CHAT, &ask(&parts));
        assert_eq!(status, 400, "{answer}");
        assert_has(answer["error"]["message"].as_str().unwrap(), cause);
    }
    // An image's id is no token that a client can send.
    server.post(CHAT, &ask(&[image(DARK)]));
    assert_eq!(server.try_post("/completion", &json!({"prompt": [1, (1 << 30) + 1, 1]})).0, 400);
    let (_, answer) = Server::tiny("").try_post(CHAT, &ask(&[image(DARK)]));
    assert_has(answer["error"]["message"].as_str().unwrap(), "--mmproj");
}

fn commands() {
    let [dark, light] = [DARK, LIGHT].map(|data| file_of(BASE64_STANDARD.decode(data).unwrap()));
    let [own, other] = ["gemma3", "qwen35"].map(|family| file_of(tiny_projector(family)));
    let model = chat_file_of("gemma3");
    let [model, dark, light, own, other] =
        [&model, &dark, &light, &own, &other].map(|it| it.path().display());
    let run = |words: String| {
        whip(&format!("{words} --backend cpu --temp 0 -n 2 --n-probs 0 -p Hi -m {model}")).finish()
    };
    let seen = run(format!("run --mmproj {own} --image {dark} --image {light}"));
    assert_eq!(seen.stdout.lines().count(), 2, "{}", seen.stderr);
    assert_eq!(run(format!("chat -st -mm {own} --image {dark},{light}")).stdout, seen.stdout);
    let swapped = run(format!("run --mmproj {own} --image {light},{dark}")).stdout;
    assert!(swapped.lines().count() == 2 && swapped != seen.stdout, "{swapped}");
    for (words, cause) in [
        (format!("run --image {dark}"), "give it with --mmproj"),
        (format!("run --image {dark} --mmproj {other}"), "it is for a qwen35"),
        (format!("run --image {dark} --mmproj {model}"), "no vision projector"),
        (format!("run --image {own} --mmproj {own}"), "not a PNG"),
        (format!("run --image missing.png --mmproj {own}"), "cannot read missing.png"),
    ] {
        let run = run(words);
        assert_eq!(run.status, Some(1));
        assert_has(&run.stderr, cause);
    }
}

fn in_a_folder() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("own")).unwrap();
    for (model, projector) in [("a.gguf", "mmproj-a.gguf"), ("own/b.gguf", "own/mmproj-F16.gguf")] {
        fs::copy(chat_file_of("gemma3"), folder.path().join(model)).unwrap();
        fs::write(folder.path().join(projector), tiny_projector("gemma3")).unwrap();
    }
    let server =
        Server::start(&format!("--backend cpu -t 1 --models-dir {}", folder.path().display()));
    let sees =
        |name: &str| server.get(&format!("/props?model={name}"))["modalities"]["vision"] == true;
    assert_eq!(["a", "b"].map(sees), [false, true]);
}

fn streamed() -> Outcome {
    devices_of("vulkan")?;
    let (model, projector) = (chat_file_of("gemma3"), file_of(tiny_projector("gemma3")));
    let placement = |flags: &str| {
        let mut command = whip(&format!("inspect --backend vulkan {flags} -m"));
        command.arg(model.path()).arg("--mmproj").arg(projector.path()).succeed().stdout
    };
    assert!(!placement("").contains("host memory"));
    assert_has(&placement("-ngl 1"), "the projector:");
    Ok(())
}

fn on_the_page() -> Outcome {
    let (browser, server) = (Browser::start()?, serve("gemma3", &format!("-a tiny -n 3 {ONLY_X}")));
    browser.command("url", json!({"url": format!("http://{}/", server.address)}));
    wait_until(|| browser.text("#device").contains("cpu"));
    let drop = |data: &str| {
        browser.script(&format!(
            "const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([Uint8Array.from(atob({data:?}), (c) => c.charCodeAt(0))], 'a.png'));
            document.dispatchEvent(new DragEvent('drop', {{ dataTransfer }}));"
        ))
    };
    drop("AAAA");
    browser.wait_for("#problem", "a.png is not an image");
    for (count, data) in [(1, DARK), (2, LIGHT)] {
        drop(data);
        wait_until(|| browser.count("#attached img") == count);
    }
    browser.click("#attached button");
    browser.enter("#message", "What is it?");
    browser.wait_for(".speed", "3 tokens");
    browser.wait_for(".answer", "xxx");
    assert_eq!((browser.count("#attached img"), server.metric("encoded_images_total")), (0, 1));
    browser.command("refresh", json!({}));
    wait_until(|| browser.count(".user img") == 1);
    Ok(())
}
