//! Clients that stall or send too much, and what the log and the metrics say of requests.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::thread;

use libtest_mimic::Trial;
use serde_json::json;

use super::ask;
use crate::support::process::{PATIENCE, wait_until};
use crate::support::server::{CHAT, MESSAGES, Server, TEXT, rest_of};
use crate::support::{always, assert_has, chat_file};

pub fn trials() -> Vec<Trial> {
    vec![
        always("serve::readers_that_stall_keep_no_place", readers_that_stall),
        always("serve::uploads_that_stall_make_way", uploads_that_stall),
        always("serve::idle_connections_are_closed", idle_connections),
        always("serve::large_requests", large_requests),
        always("serve::a_line_and_times_for_each_request", a_line_and_times),
        always("serve::a_log_that_nobody_reads", a_log_that_nobody_reads),
    ]
}

fn readers_that_stall() {
    let server = Server::tiny("-np 1 --max-queue 0 -c 4096");
    // Far more than a socket holds.
    let fields = json!({"stream": true, "max_tokens": 2000, "ignore_eos": true, "logprobs": true, "top_logprobs": 100});
    let mut stalled = server.open(CHAT, &ask(fields));
    wait_until(|| server.metric("generated_tokens_total") == 2000);
    server.post(CHAT, &ask(json!({})));
    let mut text = String::new();
    stalled.read_to_string(&mut text).unwrap();
    assert!(text.len() > 10 << 20 && text.contains("[DONE]"));
}

fn uploads_that_stall() {
    let server = &Server::tiny("");
    let head = format!("POST /tokenize HTTP/1.1\r\nContent-Length: {}", 16 << 20);
    // These take all the room for large bodies.
    let stalled = [(); 8].map(|()| server.send(&head, &" ".repeat(1 << 20)));
    server.post(CHAT, &ask(json!({})));
    let large = json!({"content": "a", "padding": " ".repeat(15 << 20)});
    assert_eq!(server.post("/tokenize", &large)["tokens"].as_array().unwrap().len(), 4);
    let is_refused = |mut connection: &TcpStream| {
        let mut start = [0; 12];
        connection.set_nonblocking(true).unwrap();
        connection.read_exact(&mut start).is_ok() && start.ends_with(b"408")
    };
    wait_until(|| stalled.iter().any(is_refused));
}

fn idle_connections() {
    let connect = |server: &Server| {
        let connection = TcpStream::connect(&server.address).unwrap();
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        connection
    };
    let impatient = Server::tiny("--timeout 1");
    let upload = impatient.send("POST /tokenize HTTP/1.1\r\nContent-Length: 9", "{");
    let mut half = connect(&impatient);
    half.write_all(b"GET /hea").unwrap();
    for mut idle in [connect(&impatient), half] {
        let read = idle.read(&mut [0; 9]).map_err(|error| error.kind());
        assert!(matches!(read, Ok(0) | Err(ErrorKind::ConnectionReset)), "{read:?}");
    }
    assert_has(&rest_of(upload), "408");

    let (model, mut limited) = (chat_file(), Command::new("sh"));
    limited.args([
        "-c",
        r#"ulimit -Sn 40; ulimit -Hn 200; exec "$@""#,
        "sh",
        env!("CARGO_BIN_EXE_whip"),
    ]);
    let server =
        Server::spawn(limited.args("serve --port 0 --backend cpu -m".split(' ')).arg(model.path()));
    let _idle = Vec::from_iter((0..220).map(|_| connect(&server)));
    server.post(CHAT, &ask(json!({})));
    assert_has(&server.later_log(), "all 100 connections are in use");
}

fn large_requests() {
    let server = Server::tiny("-c 8192");
    let text = json!({"content": "x".repeat(3000), "with_pieces": true});
    let tokens = server.post("/tokenize", &text)["tokens"].take();
    assert_eq!(
        (tokens.as_array().unwrap().len(), &tokens[3002]),
        (3003, &json!({"id": 123, "piece": "x"}))
    );
    assert_eq!(server.post("/tokenize", &json!({"content": ""})), json!({"tokens": []}));

    let (status, _) = server.try_post("/tokenize", &json!({"content": ",".repeat(3 << 20)}));
    assert_eq!(status, 413);
    let scored =
        json!({"prompt": vec![5; 1400], "n": 4, "echo": true, "logprobs": 100, "max_tokens": 1});
    let (status, refusal) = server.try_post(TEXT, &scored);
    assert_eq!(status, 400);
    assert_has(&refusal.to_string(), "only a stream can list");
}

fn a_line_and_times() {
    let server = Server::tiny("-a tiny -c 512 -ub 64");
    let long = json!([{"role": "user", "content": "secret".repeat(30)}]);
    let chunks = server
        .stream(CHAT, &ask(json!({"messages": long, "max_tokens": 2, "return_progress": true})));
    let read = chunks.iter().filter_map(|chunk| chunk["prompt_progress"]["processed"].as_u64());
    assert_eq!(Vec::from_iter(read), [0, 64, 128, 189]);
    server.try_post(MESSAGES, &json!({"messages": "secret"}));
    server.call("GET /nothing?key=secret", &[("authorization", "Bearer secret")], "");

    for histogram in ["queue_seconds", "first_token_seconds"] {
        let counts =
            ["count", "bucket{le=\"120\"}"].map(|it| server.metric(&format!("{histogram}_{it}")));
        assert_eq!(counts, [1, 1]);
    }
    let log = server.later_log();
    let parts = [
        "POST /v1/chat/completions 200 in ",
        " s, tiny: 189 prompt tokens (0 cached) at ",
        " tok/s, 2 generated at ",
        "POST /v1/messages 400 in ",
        " s: messages: invalid type: string\n",
        "GET /nothing 404",
    ];
    parts.into_iter().for_each(|part| assert_has(&log, part));
    assert!(log.lines().count() == 3 && !log.contains("secret"), "{log}");

    let quiet = Server::tiny("--log-disable");
    quiet.post(CHAT, &ask(json!({})));
    assert_eq!(quiet.later_log(), "");
}

fn a_log_that_nobody_reads() {
    let server = &Server::tiny("");
    let route = format!("GET /{}", "a".repeat(80));
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                (0..500).for_each(|_| assert_eq!(server.call(&route, &[], "").status(), 404))
            });
        }
    });
    server.post(CHAT, &ask(json!({"mirostat": 2})));
}
