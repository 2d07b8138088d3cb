//! Fields that shape a reply, and the flags that set their defaults.

use libtest_mimic::Trial;
use serde_json::{Value, json};
use whipcrack_core::gguf::Gguf;

use super::script::scripted;
use super::{ask, joined, only_x, weather, with};
use crate::support::server::{CHAT, MESSAGES, RESPONSES, Server, TEXT};
use crate::support::{always, assert_has, file_of, gguf_file, tiny_file};

pub fn trials() -> Vec<Trial> {
    vec![
        always("serve::every_protocol_gives_the_same_tokens", every_protocol_gives_the_same_tokens),
        always("serve::an_echo_scores_the_prompt", an_echo_scores_the_prompt),
        always("serve::continuing_and_thinking", continuing_and_thinking),
        always("serve::older_tool_fields", older_tool_fields),
        always("serve::grammars_and_samplers", grammars_and_samplers),
        always("serve::a_broken_template_fails_only_chat", a_broken_template_fails_only_chat),
    ]
}

/// Only letters can be drawn, and each is a token, so the same text is the same tokens.
fn every_protocol_gives_the_same_tokens() {
    let server = Server::tiny("");
    let letters = Value::from_iter((b'a'..=b'z').map(|letter| json!([letter + 3, 100])));
    let (system, user) =
        (json!({"role": "system", "content": "S"}), json!({"role": "user", "content": "hi"}));
    let texts = |seed: u32| {
        let sampling =
            json!({"seed": seed, "temperature": 2, "max_tokens": 64, "logit_bias": letters});
        [
            (CHAT, json!({"messages": [system, user]}), "/choices/0/message/content"),
            (MESSAGES, json!({"system": "S", "messages": [user]}), "/content/0/text"),
            (RESPONSES, json!({"instructions": "S", "input": "hi"}), "/output/0/content/0/text"),
            (TEXT, json!({"prompt": "s:S;u:hi;a:"}), "/choices/0/text"),
            ("/completion", json!({"prompt": "s:S;u:hi;a:"}), "/content"),
        ]
        .map(|(path, body, text)| joined(&[server.post(path, &with(&sampling, body))], text))
    };
    let [first, second] = [1, 2].map(texts);
    for texts in [&first, &second] {
        assert!(texts.iter().all(|text| text.len() == 64 && *text == texts[0]), "{texts:?}");
    }
    assert_ne!(first, second);
}

/// Each score must be the one that the token has when it is generated from the tokens before it.
fn an_echo_scores_the_prompt() {
    for (family, flags) in
        [("llama", ""), ("llama", "--all-logits"), ("qwen35", ""), ("gemma4", "--all-logits")]
    {
        let model = tiny_file(family);
        let server = Server::on(model.path(), &format!("-ub 64 {flags}"));
        let prompt = Vec::from_iter((0..70).map(|n| 100 + n * 7 % 26));
        let body = json!({"prompt": prompt, "echo": true, "logprobs": 1, "max_tokens": 1, "temperature": 0});
        let [first, again] = [(); 2].map(|()| server.post(TEXT, &body)["choices"][0].take());
        let scores = &first["logprobs"]["token_logprobs"];
        assert!(first == again && scores[0].is_null() && scores.as_array().unwrap().len() == 71);
        assert!(first["text"].as_str().unwrap().starts_with("ahovc"));
        assert_eq!(first["logprobs"]["text_offset"], Value::from_iter(0..=70));
        for at in [1, 63, 64, 69] {
            let forced =
                json!({"prompt": prompt[..at], "echo": false, "logit_bias": [[prompt[at], 999]]});
            let alone = server.post(TEXT, &with(&body, forced))["choices"][0]["logprobs"].take();
            let [alone, echoed] =
                [&alone["token_logprobs"][0], &scores[at]].map(|it| it.as_f64().unwrap());
            assert!((alone - echoed).abs() < 1e-3, "{family} at {at}: {alone} and {echoed}");
        }
    }
}

fn continuing_and_thinking() {
    let template = file_of(
        "{% for m in messages %}{{ m.content }};{% endfor %}{{ reasoning_effort }}{{ x }}>\
         {% if enable_thinking is not false %}<think>{% endif %}",
    );
    let template = format!("--chat-template-file {}", template.path().display());
    let flags = r#"--prefill-assistant --reasoning-effort low --chat-template-kwargs {"x":1}"#;
    let plain = Server::tiny(&template);
    let flagged =
        Server::tiny(&format!("{template} {flags} --reasoning-budget 3 --reasoning-format none"));
    let messages =
        json!([{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Su"}]);
    let unthinking = json!({"messages": messages, "reasoning_effort": "none"});
    for (server, fields, prompt) in [
        (&plain, json!({"reasoning_effort": "high"}), "hi;high><think>"),
        (&plain, unthinking.clone(), "hi;Su;>"),
        (&plain, with(&unthinking, json!({"continue_final_message": true})), "hi;>Su"),
        (&flagged, json!({}), "hi;low1><think>"),
        (&flagged, unthinking.clone(), "hi;1>Su"),
        (&flagged, with(&unthinking, json!({"continue_final_message": false})), "hi;Su;1>"),
    ] {
        assert_eq!(server.post("/apply-template", &ask(fields))["prompt"], prompt);
    }

    let body = ask(json!({"logit_bias": only_x(), "max_tokens": 13}));
    for (fields, thought, content) in [
        (json!({}), "", "<think>xxx</think>xx"),
        (json!({"reasoning_format": "deepseek", "thinking_budget_tokens": 4}), "xxxx", "x"),
        (json!({"reasoning_format": "deepseek-legacy"}), "xxx", "<think>xxx</think>xx"),
    ] {
        let chunks = flagged.stream(CHAT, &with(&body, fields));
        let part = |field: &str| joined(&chunks, &format!("/choices/0/delta/{field}"));
        assert_eq!([part("reasoning_content"), part("content")], [thought, content]);
    }
}

fn older_tool_fields() {
    let server = scripted("");
    let question = json!({"role": "user", "content": "Rain?"});
    let mut body = json!({"messages": [question], "functions": [weather()["function"]]});
    let choice = server.post(CHAT, &body)["choices"][0].take();
    assert_eq!(choice["finish_reason"], "function_call");
    assert_eq!(choice["message"]["function_call"]["arguments"], r#"{"city": "Paris"}"#);
    let result = json!({"role": "function", "name": "weather", "content": "Dry"});
    body["messages"] = json!([question, choice["message"], result]);
    assert_eq!(server.post(CHAT, &body)["choices"][0]["message"]["content"], "It is sunny today.");

    let other = json!({"type": "function", "function": {"name": "other"}});
    let allowed =
        json!({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [weather()]}});
    let body = json!({"messages": [question], "tools": [other, weather()], "tool_choice": allowed});
    assert_eq!(server.post(CHAT, &body)["choices"][0]["finish_reason"], "tool_calls");
    assert!(!server.post("/apply-template", &body).to_string().contains("other"));
}

fn grammars_and_samplers() {
    let server = Server::tiny("--temp 0 --grammar root::=[a-c]{3}");
    let text = |fields: Value| {
        let body =
            json!({"prompt": "hi", "max_tokens": 12, "logit_bias": [[100, 200], [101, 100]]});
        server.post(TEXT, &with(&body, fields))["choices"][0]["text"].take()
    };
    let free = |fields: Value| text(with(&fields, json!({"grammar": "root ::= [a-z]+"})));
    assert_eq!(text(json!({})), "aaa");
    assert_eq!(
        text(json!({"response_format": {"type": "json_schema", "schema": {"const": 7}}})),
        "7"
    );
    assert_eq!(free(json!({"top_k": 40.0, "mirostat": 2, "typical_p": 1})), "a".repeat(12));
    let dry =
        json!({"dry_multiplier": 150, "dry_allowed_length": 3, "max_tokens": 5, "mirostat": 1});
    assert_eq!(free(dry), "aaaab");
    let xtc =
        json!({"xtc_probability": 1, "xtc_threshold": 1e-9, "top_k": 2, "top_p": 1, "min_p": 0});
    let close = json!({"logit_bias": [[100, 100], [101, 100]]});
    let [best, excluded] = [close.clone(), with(&close, xtc)].map(free);
    assert_ne!(best.as_str().unwrap()[..1], excluded.as_str().unwrap()[..1]);

    let log = server.later_log();
    assert_eq!(["mirostat", "typical_p"].map(|field| log.matches(field).count()), [1, 0]);
}

fn a_broken_template_fails_only_chat() {
    let mut model = Gguf::open(tiny_file("llama").path()).unwrap();
    model.metadata.insert("tokenizer.chat_template", "{% if %}");
    let file = gguf_file(&model.metadata, model.tensors());
    let server = Server::on(file.path(), "");
    assert_has(&server.log, "--chat-template-file");
    assert_has(&server.try_post(CHAT, &ask(json!({}))).1.to_string(), "does not compile");
    server.post(TEXT, &ask(json!({"prompt": "hi"})));
}
