//! `whip serve`, over HTTP.

use std::io::{BufRead, BufReader, Read};
use std::thread;

use libtest_mimic::Trial;
use serde_json::{Value, json};

use crate::server::{CHAT, Server, TEXT, rest_of, wait_until};
use crate::support::{
    FETCHED, Outcome, REAL_MODEL, Run, always, assert_has, devices_of, file_of, tiny_file, trial,
    whip,
};

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        always("serve::a_stream_adds_up_to_the_whole", a_stream_adds_up_to_the_whole),
        always("serve::limits_and_counts", limits_and_counts),
        always("serve::choices_and_log_probabilities", choices_and_log_probabilities),
        always("serve::tools_and_schemas", tools_and_schemas),
        always("serve::about_the_model", about_the_model),
        always("serve::bad_requests", bad_requests),
        always("serve::bad_flags", bad_flags),
        always("serve::keys", keys),
        always("serve::origins", origins),
        always("serve::a_full_queue_and_clients_that_leave", a_full_queue_and_clients_that_leave),
        always("serve::a_signal_ends_it_cleanly", a_signal_ends_it_cleanly),
        always("serve::a_thousand_mixed_requests", a_thousand_mixed_requests),
        trial("serve::a_real_model_calls_a_tool", a_real_model_calls_a_tool),
    ];
    trials.extend(["cpu", "vulkan", "cuda"].map(|backend| {
        trial(format!("serve::sixteen_clients_on_{backend}"), move || sixteen_clients(backend))
    }));
    trials
}

/// A request of the tiny model, with one message and these fields.
fn ask(fields: Value) -> Value {
    let mut body =
        json!({"messages": [{"role": "user", "content": "hi"}], "seed": 1, "max_tokens": 40});
    fields.as_object().unwrap().iter().for_each(|(key, value)| body[key] = value.clone());
    body
}

/// Makes every token the letter `x`. A byte's token is three past its value.
fn only_x() -> Value {
    json!({"123": 1000})
}

/// A request that goes on for far longer than any test waits.
fn endless(server: &Server) -> std::net::TcpStream {
    server.open(CHAT, &ask(json!({"max_tokens": -1, "ignore_eos": true, "stream": true})))
}

fn joined(chunks: &[Value], pointer: &str) -> String {
    chunks.iter().filter_map(|chunk| chunk.pointer(pointer)?.as_str()).collect()
}

/// Random bytes make characters of several tokens, cut ones and stray ones.
fn a_stream_adds_up_to_the_whole() {
    let server = Server::tiny("");
    for (thinks, field) in [(false, "content"), (true, "reasoning_content")] {
        let body = ask(json!({
            "max_tokens": 300,
            "ignore_eos": true,
            "chat_template_kwargs": {"enable_thinking": thinks},
            "stream_options": {"include_usage": true},
        }));
        let (whole, chunks) = (server.post(CHAT, &body), server.stream(CHAT, &body));
        let text = joined(&chunks, &format!("/choices/0/delta/{field}"));
        assert!(text.len() > 100 && whole["choices"][0]["message"][field] == text, "{whole}");
        assert_eq!(joined(&chunks, "/choices/0/delta/role"), "assistant");
        assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "length");
        let last = chunks.last().unwrap();
        assert_eq!(
            (&last["choices"], &last["usage"]["completion_tokens"]),
            (&json!([]), &json!(300))
        );
        assert!(
            chunks
                .iter()
                .all(|it| it["id"] == last["id"] && it["object"] == "chat.completion.chunk")
        );
    }
    let body = json!({"prompt": "hi", "seed": 1, "max_tokens": 40});
    let text = joined(&server.stream(TEXT, &body), "/choices/0/text");
    assert_eq!(server.post(TEXT, &body)["choices"][0]["text"], text);
}

fn limits_and_counts() {
    let server = Server::tiny("-c 128 -n 5");
    let reply = |mut fields: Value| {
        fields["logit_bias"] = fields.get("logit_bias").cloned().unwrap_or_else(only_x);
        let answer = server.post(CHAT, &ask(fields));
        let (choice, usage) = (&answer["choices"][0], &answer["usage"]);
        let cached = &usage["prompt_tokens_details"]["cached_tokens"];
        let length = choice["message"]["content"].as_str().unwrap().len();
        json!([
            length,
            choice["finish_reason"],
            usage["prompt_tokens"],
            cached,
            usage["completion_tokens"]
        ])
    };
    let parts = json!([{"type": "text", "text": "hi"}, {"type": "text", "text": "you"}]);
    let messages =
        json!([{"role": "developer", "content": "S"}, {"role": "user", "content": parts}]);
    for (fields, expected) in [
        (
            json!({"max_tokens": null, "unheard_of": [1], "stop": null}),
            json!([5, "length", 11, 0, 5]),
        ),
        (json!({"max_completion_tokens": 2}), json!([2, "length", 11, 10, 2])),
        (json!({"max_tokens": 0}), json!([0, "length", 11, 10, 0])),
        (json!({"max_tokens": 1_000_000}), json!([118, "length", 11, 10, 118])),
        (json!({"stop": "xxx"}), json!([0, "stop", 11, 10, 3])),
        (json!({"logit_bias": [[2, 100], [123, false]]}), json!([0, "stop", 11, 10, 1])),
        (json!({"messages": messages}), json!([40, "length", 19, 4, 40])),
    ] {
        assert_eq!(reply(fields.clone()), expected, "{fields}");
    }
}

fn choices_and_log_probabilities() {
    let server = Server::tiny("");
    let texts = |prompt: Value, n: usize, seed: u32| {
        let body =
            json!({"prompt": prompt, "n": n, "seed": seed, "max_tokens": 12, "temperature": 2});
        let choices = server.post(TEXT, &body)["choices"].take();
        Vec::from_iter(choices.as_array().unwrap().iter().map(|choice| choice["text"].clone()))
    };
    let alone = [(json!("a"), 1), (json!("a"), 2), (json!([5, 6]), 1), (json!([5, 6]), 2)];
    let alone = alone.map(|(prompt, seed)| texts(prompt, 1, seed)).concat();
    assert!(texts(json!(["a", [5, 6]]), 2, 1) == alone && alone[0] != alone[1]);

    let body = ask(json!({"temperature": 0, "max_tokens": 3, "logprobs": true, "top_logprobs": 2}));
    let chat = server.post(CHAT, &body)["choices"][0]["logprobs"]["content"].take();
    let body = json!({"prompt": "u:hi;a:", "temperature": 0, "max_tokens": 3, "logprobs": 1});
    let text = server.post(TEXT, &body)["choices"][0]["logprobs"].take();
    for (index, token) in [0, 1, 2].map(|index| (index, &chat[index])) {
        let top = &token["top_logprobs"];
        assert!(
            ["token", "bytes", "logprob"].iter().all(|&key| token[key] == top[0][key]),
            "{token}"
        );
        assert!(top[1]["logprob"].as_f64().unwrap() < top[0]["logprob"].as_f64().unwrap());
        assert_eq!(text["token_logprobs"][index], token["logprob"]);
        assert_eq!(text["top_logprobs"][index][token["token"].as_str().unwrap()], token["logprob"]);
    }
}

fn weather() -> Value {
    let city = json!({"enum": ["Paris", "Tromsø"]});
    let parameters = json!({"type": "object", "properties": {"city": city}, "required": ["city"]});
    let function =
        json!({"name": "weather", "description": "A city's weather", "parameters": parameters});
    json!({"type": "function", "function": function})
}

fn tools_and_schemas() {
    // The model has a taste for `o`, so that `<t` does not become `<think>`.
    let server = Server::tiny("-l 114+50");
    let named = json!({"type": "function", "function": {"name": "weather"}});
    let mut body = ask(json!({"tools": [weather()], "tool_choice": named, "max_tokens": 400}));
    let (choice, chunks) =
        (server.post(CHAT, &body)["choices"][0].take(), server.stream(CHAT, &body));
    let call = &choice["message"]["tool_calls"][0];
    assert_eq!(
        (&choice["finish_reason"], &choice["message"]["content"]),
        (&json!("tool_calls"), &Value::Null)
    );
    for field in ["/type", "/function/name", "/function/arguments"] {
        let streamed = joined(&chunks, &format!("/choices/0/delta/tool_calls/0{field}"));
        assert_eq!(call.pointer(field).unwrap(), &streamed);
    }
    let arguments: Value = call["function"]["arguments"].as_str().unwrap().parse().unwrap();
    assert!(arguments["city"] == "Paris" || arguments["city"] == "Tromsø", "{arguments}");

    // A call that was cut short is still a string, and can be sent back.
    body["max_tokens"] = 50.into();
    let cut = server.post(CHAT, &body)["choices"][0].take();
    let arguments = cut["message"]["tool_calls"][0]["function"]["arguments"].as_str().unwrap();
    assert!(cut["finish_reason"] == "length" && arguments.parse::<Value>().is_err(), "{cut}");
    let result = json!({"role": "tool", "tool_call_id": call["id"], "content": "?"});
    body["messages"].as_array_mut().unwrap().extend([cut["message"].clone(), result]);
    (body["tool_choice"], body["logit_bias"]) = (json!("auto"), only_x());
    assert_eq!(server.post(CHAT, &body)["choices"][0]["message"]["content"], "x".repeat(50));

    let schema = json!({"name": "n", "schema": {"type": "integer", "minimum": 70, "maximum": 79}});
    let body = ask(
        json!({"response_format": {"type": "json_schema", "json_schema": schema}, "prompt": "hi", "logit_bias": [[63, false]]}),
    );
    for (path, pointer) in [(CHAT, "/choices/0/message/content"), (TEXT, "/choices/0/text")] {
        let number: u8 = joined(&[server.post(path, &body)], pointer).parse().unwrap();
        assert_eq!(number / 10, 7);
    }
}

fn about_the_model() {
    let server = Server::tiny("-a tiny -np 3 -c 256 --temp 0.5");
    for path in ["/health", "/v1/health"] {
        assert_eq!(server.get(path), json!({"status": "ok"}));
    }
    assert_eq!(server.get("/v1/models")["data"][0]["id"], "tiny");
    assert_eq!(server.get("/v1/models/owner/name")["id"], "tiny");
    let props = server.get("/props");
    let settings = &props["default_generation_settings"];
    assert_eq!(
        json!([props["total_slots"], settings["n_ctx"], settings["params"]["temperature"]]),
        json!([3, 256, 0.5])
    );

    let tokenize = |body: Value| server.post("/tokenize", &body)["tokens"].take();
    assert_eq!(tokenize(json!({"content": "</s>"})), json!([2]));
    assert_eq!(tokenize(json!({"content": "</s>", "add_special": true})), json!([1, 2]));
    assert_eq!(tokenize(json!({"content": "</s>", "parse_special": false}))[3], 3 + b'<');
    let pieces = tokenize(json!({"content": "aé", "with_pieces": true}));
    assert_eq!(
        json!([pieces[3], pieces[4]]),
        json!([{"id": 100, "piece": "a"}, {"id": 198, "piece": [195]}])
    );
    assert_eq!(server.post("/detokenize", &json!({"tokens": [198, 172, 2]}))["content"], "é</s>");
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
        (CHAT, says(json!([{"type": "image_url"}])), "messages[0].content: expected a string or"),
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
        (CHAT, json!({"grammar": "root ::= \"a\""}), "GBNF is not supported"),
        (TEXT, json!({}), "missing field `prompt`"),
        (TEXT, json!({"prompt": []}), "there are no tokens"),
        (TEXT, json!({"prompt": [300]}), "token 300 is not among"),
        (TEXT, json!({"prompt": [-1]}), "prompt: expected a string"),
        (TEXT, json!({"prompt": "a", "echo": true}), "echo: it is not supported"),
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

fn bad_flags() {
    let (server, empty) = (Server::tiny(""), file_of("\n"));
    for (flags, message) in [
        (
            format!("--port {}", server.address.rsplit(':').next().unwrap()),
            "choose another --host or --port",
        ),
        ("--port 0 --api-key=".into(), "--api-key is empty"),
        (format!("--port 0 --api-key-file {}", empty.path().display()), "holds no key"),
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
    let file = file_of("\nthree\r\n");
    let server =
        Server::tiny(&format!("--api-key one,two --api-key-file {}", file.path().display()));
    let status =
        |route: &str, headers: &[(&str, &str)]| server.call(route, headers, "").status().as_u16();
    let shown =
        ["Bearer one", "bearer three", "Bearer on", "Bearer one,two", "Bearer", "Basic  one"];
    let statuses = shown.map(|key| status("GET /props", &[("Authorization", key)]));
    assert_eq!(statuses, [200, 200, 401, 401, 401, 401]);
    assert_eq!(status("GET /props", &[("X-Api-Key", "two")]), 200);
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

fn a_full_queue_and_clients_that_leave() {
    let server = Server::tiny("-np 1 --max-queue 1 -c 262144 -ub 64");
    let load = || ["requests_running", "requests_waiting"].map(|name| server.metric(name));
    let clients = [[1, 0], [1, 1]].map(|expected: [u64; 2]| {
        let client = endless(&server);
        wait_until(|| load() == expected);
        client
    });
    let (status, refusal) = server.try_post(CHAT, &ask(json!({})));
    assert!(status == 503 && refusal["error"]["type"] == "unavailable_error", "{refusal}");
    // The one that waits is sent comments, so that no proxy takes it for dead.
    let mut lines = BufReader::new(&clients[1]).lines();
    assert!(lines.any(|line| line.unwrap().starts_with(':')));
    drop(clients);
    wait_until(|| load() == [0, 0]);

    // What was read of a long prompt before its client left is there for the next.
    let prompt = |len: usize| json!({"prompt": vec![5; len], "max_tokens": 1});
    let reading = server.open(TEXT, &prompt(200_000));
    wait_until(|| server.metric("prompt_tokens_total") > 300);
    drop(reading);
    wait_until(|| load() == [0, 0]);
    assert!(server.metric("prompt_tokens_total") < 200_000);
    assert_eq!(
        server.post(TEXT, &prompt(257))["usage"]["prompt_tokens_details"]["cached_tokens"],
        256
    );
}

fn a_signal_ends_it_cleanly() {
    let server = Server::tiny("-c 262144");
    let (brief, long) =
        (server.open(CHAT, &ask(json!({"logit_bias": only_x()}))), endless(&server));
    wait_until(|| server.metric("requests_total") == 2);
    let long = thread::spawn(|| rest_of(long));
    assert_eq!(server.terminate(), Some(0));
    assert_has(&rest_of(brief), &"x".repeat(40));
    assert_has(&long.join().unwrap(), "the server is stopping");
}

fn sixteen_clients(backend: &str) -> Outcome {
    devices_of(backend)?;
    let model = tiny_file("gemma3");
    let flags = format!(
        "--backend {backend} -t 1 -np 16 -c 4096 --spec-type ngram -m {}",
        model.path().display()
    );
    let server = &Server::start(&flags);
    let text = |client: usize| {
        let body = json!({
            "prompt": format!("{} {client}", "shared ".repeat(client)),
            "temperature": client % 3,
            "seed": client,
            "max_tokens": 24,
            "ignore_eos": true,
        });
        joined(&server.stream(TEXT, &body), "/choices/0/text")
    };
    // One request holds every seat until all the clients wait, so that they do run together.
    let crowd = server.open(TEXT, &json!({"prompt": "a", "n": 16, "ignore_eos": true}));
    wait_until(|| server.metric("requests_total") == 16);
    let together = thread::scope(|scope| {
        let clients = Vec::from_iter((0..16).map(|client| scope.spawn(move || text(client))));
        wait_until(|| server.metric("requests_total") == 32);
        drop(crowd);
        Vec::from_iter(clients.into_iter().map(|client| client.join().unwrap()))
    });
    assert_eq!(together, Vec::from_iter((0..16).map(text)));
    Ok(())
}

fn a_thousand_mixed_requests() {
    let server = &Server::tiny("-np 8 -c 1024 --spec-type ngram");
    let request = |n: usize| {
        let content = format!("{}{n}", "abcdefg"[n % 7..].repeat(n % 23));
        let messages = json!([{"role": "user", "content": content}]);
        let mut body = ask(
            json!({"messages": messages, "seed": n, "max_tokens": n % 31, "stream": n.is_multiple_of(3)}),
        );
        match n % 11 {
            0 => body["response_format"] = json!({"type": "json_object"}),
            1 => (body["tools"], body["tool_choice"]) = (json!([weather()]), json!("required")),
            2 => (body["logprobs"], body["presence_penalty"]) = (json!(true), json!(1)),
            3 => (body["n"], body["stop"]) = (json!(2), json!(["a", "e"])),
            4 => body["top_p"] = json!(7),
            _ => {}
        }
        let mut connection = server.open(CHAT, &body);
        match n % 5 {
            0 => {}
            1 => _ = connection.read(&mut [0; 300]),
            _ => assert_has(
                &rest_of(connection),
                if n % 11 == 4 { "400 Bad" } else { "\"timings\"" },
            ),
        }
    };
    let hundreds = |range: std::ops::Range<usize>| {
        thread::scope(|scope| {
            for client in 0..10 {
                let numbers = (100 * range.start..100 * range.end).skip(client).step_by(10);
                scope.spawn(move || numbers.for_each(request));
            }
        });
        wait_until(|| server.metric("requests_running") + server.metric("requests_waiting") == 0);
        server.memory()
    };
    let answer = || server.post(CHAT, &ask(json!({})))["choices"].take();
    let (first, warm, last) = (answer(), hundreds(0..3), hundreds(3..10));
    assert!(last < warm + 4096, "memory grew from {warm} to {last} KiB");
    assert_eq!(answer(), first);
}

fn a_real_model_calls_a_tool() -> Outcome {
    FETCHED.clone()?;
    let server = Server::start(&format!("--backend cpu -t 1 --temp 0 -n 60 -hf {REAL_MODEL}"));
    let messages = json!([{"role": "user", "content": "What is the weather in Paris?"}]);
    let body = json!({"messages": messages, "tools": [weather()], "tool_choice": "required", "parallel_tool_calls": false});
    let function =
        server.post(CHAT, &body)["choices"][0]["message"]["tool_calls"][0]["function"].take();
    assert_eq!(
        function["arguments"].as_str().unwrap().parse::<Value>().unwrap(),
        json!({"city": "Paris"})
    );
    Ok(())
}
