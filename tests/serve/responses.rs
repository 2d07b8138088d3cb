//! OpenAI's Responses API.

use libtest_mimic::Trial;
use serde_json::{Value, json};

use super::script::scripted;
use super::{joined, kinds, only_x, weather, with};
use crate::support::server::{RESPONSES, Server};
use crate::support::{always, assert_has};

pub fn trials() -> Vec<Trial> {
    vec![
        always("serve::responses::a_turn_with_a_tool", a_turn_with_a_tool),
        always("serve::responses::a_custom_tool_in_a_namespace", a_custom_tool_in_a_namespace),
        always("serve::responses::limits_and_errors", limits_and_errors),
    ]
}

fn a_turn_with_a_tool() {
    let server = scripted("");
    let tools =
        json!([with(&weather()["function"], json!({"type": "function"})), {"type": "web_search"}]);
    let body = json!({"input": "Rain?", "tools": tools, "instructions": "Be brief."});
    let events = server.events(RESPONSES, &body);
    let item = |within: &str| format!("output_item.added {within} output_item.done");
    let text = |kind: &str| {
        item(&format!("content_part.added {kind}.delta {kind}.done content_part.done"))
    };
    let call = item("function_call_arguments.delta function_call_arguments.done");
    assert_eq!(
        kinds(&events).replace("response.", ""),
        format!(
            "created in_progress {} {} {call} completed",
            text("reasoning_text"),
            text("output_text")
        )
    );
    assert!(events.iter().zip(0..).all(|(event, number)| event["sequence_number"] == number));
    assert_eq!(joined(&events, "/delta"), r#"Let me look.One moment.{"city": "Paris"}"#);
    let response = &events.last().unwrap()["response"];
    let output = response["output"].as_array().unwrap();
    let done = events.iter().filter(|event| event["type"] == "response.output_item.done");
    assert!(done.map(|event| &event["item"]).eq(output));
    assert_eq!(joined(output, "/content/0/text"), "Let me look.One moment.");
    assert_eq!(response["usage"]["output_tokens_details"]["reasoning_tokens"], 3);
    let count = server.post("/v1/responses/input_tokens", &body);
    assert_eq!(count["input_tokens"], response["usage"]["input_tokens"]);

    // The three ways to go on give one prompt, so the later two find all of it in the cache.
    let question = json!({"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]});
    let result =
        json!({"type": "function_call_output", "call_id": output[2]["call_id"], "output": "Dry"});
    let references = Vec::from_iter(output.iter().map(|item| json!({"id": item["id"]})));
    let history =
        |items: &[Value]| json!({"input": [question, items[0], items[1], items[2], result]});
    let following = json!({"input": [result], "previous_response_id": response["id"]});
    let answers = [history(output), history(&references), following.clone()]
        .map(|fields| server.post(RESPONSES, &with(&body, fields)));
    let prompt = answers[0]["usage"]["input_tokens"].as_u64().unwrap();
    for answer in &answers[1..] {
        assert_eq!(answer["usage"]["input_tokens"], prompt);
        assert_eq!(answer["usage"]["input_tokens_details"]["cached_tokens"], prompt - 1);
    }
    assert_eq!(joined(&answers, "/output/0/content/0/text"), "It is sunny today.".repeat(3));

    let path = format!("{RESPONSES}/{}", response["id"].as_str().unwrap());
    assert_eq!(&server.get(&path), response);
    assert_eq!(
        [(); 2].map(|()| server.call(&format!("DELETE {path}"), &[], "").status()),
        [200, 404]
    );
    let (status, refusal) = server.try_post(RESPONSES, &following);
    assert!(status == 400 && refusal["error"]["code"] == "previous_response_not_found");
    let unkept = server.post(RESPONSES, &with(&body, json!({"store": false})));
    let path = format!("GET {RESPONSES}/{}", unkept["id"].as_str().unwrap());
    assert_eq!(server.call(&path, &[], "").status(), 404);
    assert_eq!(server.later_log().matches("web_search").count(), 1);
}

fn a_custom_tool_in_a_namespace() {
    let server = scripted("");
    let patch = json!({"type": "custom", "name": "patch", "format": {"type": "text"}});
    let files = json!({"type": "namespace", "name": "files", "description": "", "tools": [patch]});
    let body = json!({"input": "Edit!", "tools": [files]});
    let events = server.events(RESPONSES, &body);
    assert_has(
        &kinds(&events),
        "custom_tool_call_input.delta response.custom_tool_call_input.done",
    );
    assert_eq!(joined(&events, "/delta"), "+a\n-b");
    let call = server.post(RESPONSES, &body)["output"][0].take();
    assert_eq!(
        json!([call["type"], call["namespace"], call["name"], call["input"]]),
        json!(["custom_tool_call", "files", "patch", "+a\n-b"])
    );
    let result =
        json!({"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Done"});
    let input = json!([{"role": "user", "content": "Edit!"}, call, result]);
    let answer = server.post(RESPONSES, &with(&body, json!({"input": input})));
    assert_eq!(answer["output"][0]["content"][0]["text"], "It is sunny today.");
}

fn limits_and_errors() {
    let server = Server::tiny("-c 128 -l 63-inf");
    let body = json!({"input": "hi", "max_output_tokens": 3, "logit_bias": only_x()});
    let cut = server.events(RESPONSES, &body).pop().unwrap();
    let response = &cut["response"];
    assert_eq!(
        json!([
            cut["type"],
            response["incomplete_details"]["reason"],
            response["output"][0]["status"]
        ]),
        json!(["response.incomplete", "max_output_tokens", "incomplete"])
    );
    let format = json!({"type": "json_schema", "name": "n", "schema": {"const": 7}});
    let answer = server.post(RESPONSES, &with(&body, json!({"text": {"format": format}})));
    assert_eq!(answer["output"][0]["content"][0]["text"], "7");

    let long = json!({"input": "a".repeat(200)});
    let events = server.events(RESPONSES, &long);
    assert_eq!(kinds(&events), "response.created error response.failed");
    assert_eq!(events[2]["response"]["error"]["code"], "context_length_exceeded");
    let twice = json!({"id": answer["output"][0]["id"]});
    for (body, message) in [
        (long, "exceeds the context size"),
        (json!({"input": []}), "there must be at least one message"),
        (json!({"input": [1]}), "input: expected a string or an array of items"),
        (json!({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}), "only text"),
        (json!({"input": [twice, twice]}), "input[1]: it must name a stored item, and only once"),
        (json!({"input": "hi", "background": true}), "background: it is not supported"),
        (json!({"input": "hi", "tool_choice": {"type": "web_search"}}), "tool_choice: expected"),
    ] {
        let (status, refusal) = server.try_post(RESPONSES, &body);
        assert_has(refusal["error"]["message"].as_str().unwrap(), message);
        assert_eq!(status, 400);
    }
}
