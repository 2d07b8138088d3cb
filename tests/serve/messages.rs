//! Anthropic's Messages API.

use libtest_mimic::Trial;
use serde_json::{Value, json};

use super::script::scripted;
use super::{ask, joined, kinds, only_x, weather, with};
use crate::support::server::{CHAT, MESSAGES, Server};
use crate::support::{always, assert_has};

pub fn trials() -> Vec<Trial> {
    vec![
        always("serve::messages::a_turn_with_a_tool", a_turn_with_a_tool),
        always("serve::messages::settings", settings),
        always("serve::messages::errors", errors),
    ]
}

fn a_turn_with_a_tool() {
    let server = scripted("");
    let tool = json!({"name": "weather", "input_schema": weather()["function"]["parameters"]});
    let hosted = json!({"type": "web_search_20250305", "name": "web_search"});
    let question = json!({"role": "user", "content": "Rain?"});
    let mut body = json!({"messages": [question], "tools": [tool, hosted], "max_tokens": 99});
    let (whole, events) = (server.post(MESSAGES, &body), server.events(MESSAGES, &body));
    let id = &whole["content"][2]["id"];
    let content = json!([
        {"type": "thinking", "thinking": "Let me look.", "signature": "unsigned"},
        {"type": "text", "text": "One moment."},
        {"type": "tool_use", "id": id, "name": "weather", "input": {"city": "Paris"}},
    ]);
    assert_eq!((&whole["content"], &whole["stop_reason"]), (&content, &json!("tool_use")));

    let block = "content_block_start content_block_delta content_block_stop";
    assert_eq!(
        kinds(&events),
        format!("message_start {block} {block} {block} message_delta message_stop")
    );
    assert_eq!(
        ["thinking", "signature", "text", "partial_json", "stop_reason"]
            .map(|field| joined(&events, &format!("/delta/{field}"))),
        ["Let me look.", "unsigned", "One moment.", r#"{"city": "Paris"}"#, "tool_use"]
    );
    let stops = events.iter().filter(|event| event["type"] == "content_block_stop");
    assert!(stops.map(|event| event["index"].as_u64().unwrap()).eq(0..3));
    let prompt = whole["usage"]["input_tokens"].as_u64().unwrap();
    let usage = &events[0]["message"]["usage"];
    assert!(usage["input_tokens"] == 1 && usage["cache_read_input_tokens"] == prompt - 1);
    assert_eq!(server.post("/v1/messages/count_tokens", &body)["input_tokens"], prompt);

    // The next turn has the prompt that chat completions give it.
    let parts = json!([{"type": "text", "text": "Dry"}, {"type": "image"}]);
    let result = json!({"type": "tool_result", "tool_use_id": id, "content": parts});
    body["messages"] = json!([
        question,
        {"role": "assistant", "content": content},
        {"role": "user", "content": [result]},
    ]);
    let call = json!({"id": id, "function": {"name": "weather", "arguments": {"city": "Paris"}}});
    let note = "Dry\n[A part of this result is not text, and cannot be shown.]";
    let messages = json!([
        question,
        {"role": "assistant", "reasoning_content": "Let me look.", "content": "One moment.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": id, "content": note},
    ]);
    let function = json!({"name": "weather", "parameters": tool["input_schema"]});
    let chat = server.post(CHAT, &json!({"messages": messages, "tools": [{"function": function}]}));
    let answer = server.post(MESSAGES, &body);
    assert_eq!(answer["content"], json!([{"type": "text", "text": "It is sunny today."}]));
    assert_eq!(answer["stop_reason"], "end_turn");
    let prompt = chat["usage"]["prompt_tokens"].as_u64().unwrap();
    let usage = &answer["usage"];
    assert!(usage["input_tokens"] == 1 && usage["cache_read_input_tokens"] == prompt - 1);

    let stopped = server.post(MESSAGES, &with(&body, json!({"stop_sequences": ["z", "nny"]})));
    assert_eq!(
        json!([stopped["content"][0]["text"], stopped["stop_reason"], stopped["stop_sequence"]]),
        json!(["It is su", "stop_sequence", "nny"])
    );
    assert_eq!(server.later_log().matches("web_search_20250305").count(), 1);
}

fn settings() {
    let server = Server::tiny("-c 256");
    let post = |fields: Value| server.post(MESSAGES, &ask(fields));
    let computed = |header: &str| {
        let header = format!("x-anthropic-billing-header: cc_version=2.1.{header};");
        let system = json!([{"type": "text", "text": header}, {"type": "text", "text": "a=b; c"}]);
        post(json!({"system": system, "max_tokens": 1}))["usage"]["input_tokens"].take()
    };
    assert_eq!([computed("1; cch=a5145"), computed("2; cch=0b1c2")], [22, 1]);

    let thinking = json!({"type": "enabled", "budget_tokens": 5.0});
    let answer = post(json!({"thinking": thinking, "logit_bias": only_x()}));
    assert_eq!(answer["content"][0]["thinking"], "xxxxx");
    assert!(answer["content"][1]["type"] == "text" && answer["stop_reason"] == "max_tokens");
    let full = post(json!({"max_tokens": 999, "logit_bias": only_x()}));
    assert_eq!(full["stop_reason"], "model_context_window_exceeded");

    // A last message of the assistant is continued, even inside a schema.
    let messages =
        json!([{"role": "user", "content": "hi"}, {"role": "assistant", "content": "\"Tr"}]);
    let format = json!({"type": "json_schema", "schema": {"enum": ["Paris", "Tromsø"]}});
    let answer = post(json!({"messages": messages, "output_config": {"format": format}}));
    assert_eq!(answer["content"], json!([{"type": "text", "text": "omsø\""}]));
}

fn errors() {
    let server = Server::tiny("-c 128");
    let says = |content: Value| json!({"messages": [{"role": "user", "content": content}]});
    for (fields, message) in [
        (says("a".repeat(200).into()), "prompt is too long: 209 tokens > 128 maximum"),
        (
            says(json!([{"type": "image"}])),
            "messages[0].content[0]: an image must be sent as base64",
        ),
        (says(json!([{"type": "tool_result"}])), "content[0]: missing field `tool_use_id`"),
        (json!({"messages": []}), "there must be at least one"),
        (json!({"tools": [{}]}), "tools[0]: missing field `name`"),
        (json!({"tool_choice": {"type": "any"}}), "there are no tools"),
    ] {
        let (status, body) = server.try_post(MESSAGES, &ask(fields));
        assert_has(body["error"]["message"].as_str().unwrap(), message);
        assert!(status == 400 && body["type"] == "error");
        assert_eq!(body["error"]["type"], "invalid_request_error");
    }
    let (status, body) = Server::tiny("--api-key k").try_post(MESSAGES, &ask(json!({})));
    assert_eq!(
        json!([status, body["type"], body["error"]["type"]]),
        json!([401, "error", "authentication_error"])
    );
}
