//! Bad requests, bad flags, and callers that are not let in.

use libtest_mimic::Trial;
use serde_json::{Map, Value, json};

use super::ask;
use crate::support::server::{CHAT, Server, TEXT, rest_of};
use crate::support::{Run, always, assert_has, file_of, tiny_file, whip};

pub fn trials() -> Vec<Trial> {
    vec![
        always("serve::bad_requests", bad_requests),
        always("serve::large_schemas", large_schemas),
        always("serve::bad_flags", bad_flags),
        always("serve::keys", keys),
        always("serve::origins", origins),
    ]
}

fn bad_requests() {
    let server = Server::tiny("-c 128");
    let says = |content: Value| json!({"messages": [{"role": "user", "content": content}]});
    let nested = |depth: usize| (0..depth).fold(json!({}), |inner, _| json!({"items": inner}));
    for (path, fields, message) in [
        (
            CHAT,
            says("a".repeat(200).into()),
            "has 209 tokens, which exceeds the context size of 128",
        ),
        (CHAT, says(json!([{"type": "input_audio"}])), "messages[0].content: only text and images"),
        (CHAT, json!({"messages": [{"role": "king"}]}), "messages[0].role: unknown variant `king`"),
        (CHAT, json!({"messages": []}), "messages: there must be at least one"),
        (CHAT, json!({"temperature": "hot"}), "temperature: invalid type"),
        (CHAT, json!({"temperature": 1e300}), "the temperature must be from 0"),
        (CHAT, json!({"top_p": 2, "stream": true}), "top-p must be from 0 to 1"),
        (CHAT, json!({"logit_bias": {"300": 1}}), "token 300"),
        (CHAT, json!({"n": 0}), "from 1 to 64 choices"),
        (CHAT, json!({"stop": "a".repeat(2000)}), "stop: there may be"),
        (CHAT, json!({"tool_choice": "required"}), "there are no tools"),
        (CHAT, json!({"tool_choice": "any"}), "tool_choice: expected"),
        (CHAT, json!({"response_format": {"type": "xml"}}), "unknown variant `xml`"),
        (CHAT, json!({"json_schema": {"type": "thing"}}), "schema cannot be enforced"),
        (CHAT, json!({"json_schema": nested(200)}), "recursion limit"),
        (CHAT, json!({"grammar": "root ::= ("}), "the grammar cannot be used"),
        (TEXT, json!({}), "missing field `prompt`"),
        (TEXT, json!({"prompt": []}), "there are no tokens"),
        (TEXT, json!({"prompt": [300]}), "token 300 is not among"),
        (TEXT, json!({"prompt": [-1]}), "prompt: expected a string"),
        ("/detokenize", json!({"tokens": [300]}), "token 300 is not among"),
    ] {
        let (status, Value::Object(body)) = server.try_post(path, &ask(fields)) else {
            panic!("{message}")
        };
        assert_has(body["error"]["message"].as_str().unwrap(), message);
        assert!(status == 400 && body["error"]["type"] == "invalid_request_error");
    }
    for (route, body, status) in [
        ("POST /tokenize", "{", 400),
        ("POST /tokenize", "[\"a\"]", 400),
        ("GET /tokenize", "", 405),
        ("GET /nothing", "", 404),
    ] {
        let response = server.call(route, &[], body);
        assert!(
            response.status() == status && response.body().starts_with(r#"{"error":"#),
            "{route}"
        );
    }
    let huge = server.send("POST /tokenize HTTP/1.1\r\nContent-Length: 20000000", "");
    assert_has(&rest_of(huge), "413 Payload Too Large");
    server.post(CHAT, &ask(json!({"json_schema": nested(120), "max_tokens": 2})));
}

fn large_schemas() {
    let object = |properties: Map<String, Value>| {
        let required = Vec::from_iter(properties.keys());
        json!({"type": "object", "properties": properties, "required": required})
    };
    let wide = |len: usize| object((0..len).map(|n| (format!("a{n}"), json!({}))).collect());
    let chain = |len: usize| {
        let link = |n: usize| {
            object(Map::from_iter([("a0".into(), json!({"$ref": format!("#/$defs/d{n}")}))]))
        };
        let mut schema = link(0);
        schema["$defs"] = (0..len).map(|n| (format!("d{n}"), link(n + 1))).collect();
        schema["$defs"][format!("d{len}")] = json!({});
        schema
    };
    // Without `<`, the model cannot begin to think.
    let server = Server::tiny("-c 128 -l 63-inf");
    let answer = |schema: &Value| {
        let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
        server.try_post(CHAT, &ask(json!({"response_format": format, "max_tokens": 1})))
    };
    for schema in [chain(250), wide(7000)] {
        let (status, body) = answer(&schema);
        assert!(status == 200 && body["choices"][0]["message"]["content"] == "{", "{body}");
    }
    let model = tiny_file("llama");
    for (schema, limit) in [(chain(4000), "over 16384"), (wide(17_000), "over 8192")] {
        let (status, body) = answer(&schema);
        assert_eq!(status, 400);
        assert_has(body["error"]["message"].as_str().unwrap(), limit);

        let (file, mut run) =
            (file_of(schema.to_string()), whip("run --backend cpu --raw -p a -m"));
        let refused = run.arg(model.path()).arg("-jf").arg(file.path()).finish();
        assert_eq!(refused.status, Some(1));
        assert_has(&refused.stderr, limit);
    }
}

fn bad_flags() {
    let (server, empty) = (Server::tiny(""), file_of("\n"));
    let comments = file_of("# team keys\n  #one\n");
    for (flags, message) in [
        (
            format!("--port {}", server.address.rsplit(':').next().unwrap()),
            "choose another --host or --port",
        ),
        ("--port 0 --api-key=".into(), "--api-key is empty"),
        (format!("--port 0 --api-key-file {}", empty.path().display()), "holds no key"),
        (format!("--port 0 --api-key-file {}", comments.path().display()), "holds no key"),
        ("--port 0 -np 0".into(), "must be from 1 to 256"),
        ("--port 0 --top-p 2".into(), "top-p must be"),
    ] {
        let refused = whip(&format!("serve --backend cpu {flags} -m"))
            .arg(tiny_file("llama").path())
            .finish();
        assert_has(&refused.stderr, message);
        assert_eq!(refused.status, Some(1));
    }
}

fn keys() {
    let file = file_of("# team keys\n\nthree\r\n #four\nfi#ve");
    let server =
        Server::tiny(&format!("--api-key one,two --api-key-file {}", file.path().display()));
    let status =
        |route: &str, headers: &[(&str, &str)]| server.call(route, headers, "").status().as_u16();
    let shown =
        ["Bearer one", "bearer three", "Bearer on", "Bearer one,two", "Bearer", "Basic  one"];
    let statuses = shown.map(|key| status("GET /props", &[("Authorization", key)]));
    assert_eq!(statuses, [200, 200, 401, 401, 401, 401]);
    let shown = ["two", "fi#ve", "# team keys", "#four", "four", "fi"];
    let statuses = shown.map(|key| status("GET /props", &[("X-Api-Key", key)]));
    assert_eq!(statuses, [200, 200, 401, 401, 401, 401]);
    let routes = ["GET /health", "GET /", "GET /metrics", "GET /v1/models", "POST /v1/completions"];
    assert_eq!(routes.map(|route| status(route, &[])), [200, 200, 401, 401, 401]);

    // The warning comes before the model is opened, so this server never serves.
    let exposed = whip("serve --host 0.0.0.0 --port 0 -m missing.gguf").finish();
    assert_has(&exposed.stderr, "anyone who can reach");
    assert!(!server.log.contains("anyone"));
}

fn origins() {
    let server = Server::tiny("--cors-origins https://friend.example/");
    let answer = |method: &str, origin: &str, host: &str| {
        let headers =
            [("Origin", origin), ("Host", host), ("Access-Control-Request-Headers", "x-a")];
        let response = server.call(&format!("{method} /tokenize"), &headers, r#"{"content": ""}"#);
        let allows =
            |what: &str| response.headers().contains_key(format!("access-control-allow-{what}"));
        (response.status().as_u16(), allows("origin"), allows("headers"))
    };
    let own = server.address.as_str();
    assert_eq!(answer("POST", &format!("http://{own}"), own), (200, false, false));
    assert_eq!(answer("POST", "http://localhost:1", "localhost:1"), (200, false, false));
    assert_eq!(answer("POST", "https://friend.example", own), (200, true, false));
    assert_eq!(answer("OPTIONS", "https://friend.example", own), (204, true, true));
    for (origin, host) in
        [("https://foe.example", own), ("null", own), ("http://foe.example", "foe.example")]
    {
        assert_eq!(
            ["POST", "OPTIONS"].map(|it| answer(it, origin, host)),
            [(403, false, false); 2]
        );
    }
}
