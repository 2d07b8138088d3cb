//! A running `whip serve`, and a client for it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{ChildStderr, Command, Stdio};

use serde_json::Value;
use ureq::http::{Request, Response};

use super::process::{self, PATIENCE, Process};
use super::{chat_file, whip};

pub const CHAT: &str = "/v1/chat/completions";
pub const TEXT: &str = "/v1/completions";
pub const MESSAGES: &str = "/v1/messages";
pub const RESPONSES: &str = "/v1/responses";

pub struct Server {
    /// The host and the port.
    pub address: String,
    /// What it said while starting.
    pub log: String,
    process: Process,
    stderr: BufReader<ChildStderr>,
}

impl Server {
    /// Serves the [tiny chat model](chat_file).
    pub fn tiny(flags: &str) -> Self {
        Self::on(chat_file().path(), flags)
    }

    /// Serves a model on one thread of the CPU.
    pub fn on(model: &Path, flags: &str) -> Self {
        Self::start(&format!("--backend cpu -t 1 {flags} -m {}", model.display()))
    }

    pub fn start(flags: &str) -> Self {
        Self::spawn(&mut whip(&format!("serve --port 0 {flags}")))
    }

    pub fn spawn(command: &mut Command) -> Self {
        let mut process = Process(command.stderr(Stdio::piped()).spawn().unwrap());
        let (mut stderr, mut log) =
            (BufReader::new(process.0.stderr.take().unwrap()), String::new());
        loop {
            assert!(stderr.read_line(&mut log).unwrap() > 0, "{log}");
            if let Some((_, address)) = log.split_once("listening on http://") {
                let address = address.trim().into();
                return Self { address, log, process, stderr };
            }
        }
    }

    pub fn call(&self, route: &str, headers: &[(&str, &str)], body: &str) -> Response<String> {
        let (method, path) = route.split_once(' ').unwrap();
        call(method, &format!("http://{}{path}", self.address), headers, body)
    }

    pub fn get(&self, path: &str) -> Value {
        self.call(&format!("GET {path}"), &[], "").body().parse().unwrap()
    }

    /// The status, and the JSON.
    pub fn try_post(&self, path: &str, body: &Value) -> (u16, Value) {
        let response = self.call(&format!("POST {path}"), &[], &body.to_string());
        (response.status().as_u16(), response.body().parse().unwrap())
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: &Value) -> Value {
        let (status, answer) = self.try_post(path, body);
        assert_eq!(status, 200, "{answer}");
        answer
    }

    /// The chunks of a stream that ends with `[DONE]`.
    pub fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        data_of(
            self.streamed(path, body).strip_suffix("data: [DONE]\n\n").expect("the stream ends"),
        )
    }

    /// The events of a stream that has no such mark.
    pub fn events(&self, path: &str, body: &Value) -> Vec<Value> {
        data_of(&self.streamed(path, body))
    }

    fn streamed(&self, path: &str, body: &Value) -> String {
        let mut body = body.clone();
        body["stream"] = true.into();
        let response = self.call(&format!("POST {path}"), &[], &body.to_string());
        assert_eq!(response.headers()["content-type"], "text/event-stream", "{}", response.body());
        response.into_body()
    }

    /// Sends a request, and leaves the connection to the caller.
    pub fn open(&self, path: &str, body: &Value) -> TcpStream {
        let body = body.to_string();
        self.send(&format!("POST {path} HTTP/1.1\r\nContent-Length: {}", body.len()), &body)
    }

    pub fn send(&self, head: &str, body: &str) -> TcpStream {
        let mut connection = TcpStream::connect(&self.address).unwrap();
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        let request =
            format!("{head}\r\nHost: {}\r\nConnection: close\r\n\r\n{body}", self.address);
        connection.write_all(request.as_bytes()).unwrap();
        connection
    }

    pub fn metric(&self, name: &str) -> u64 {
        let metrics = self.call("GET /metrics", &[], "").into_body();
        let value =
            metrics.lines().find_map(|line| line.strip_prefix(&format!("whipcrack_{name} ")));
        value.unwrap().parse().unwrap()
    }

    /// Its resident memory, in KiB.
    pub fn memory(&self) -> usize {
        process::memory(&self.process.0, "VmRSS")
    }

    /// Ends it, and returns what it has said since it started.
    pub fn later_log(self) -> String {
        process::signal(&self.process.0, "TERM");
        std::io::read_to_string(self.stderr).unwrap()
    }

    /// Sends it SIGTERM, and returns its exit status.
    pub fn terminate(mut self) -> Option<i32> {
        process::signal(&self.process.0, "TERM");
        self.process.0.wait().unwrap().code()
    }
}

/// An event must be named after its data's `type`, if that has one.
fn data_of(stream: &str) -> Vec<Value> {
    let data = |event: &str| {
        let field = |name: &str| event.lines().find_map(|line| line.strip_prefix(name));
        let data: Value = field("data: ")?.parse().unwrap();
        assert_eq!(field("event: "), data["type"].as_str());
        Some(data)
    };
    stream.split_terminator("\n\n").filter_map(data).collect()
}

pub fn call(method: &str, url: &str, headers: &[(&str, &str)], body: &str) -> Response<String> {
    let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
    let agent = agent.timeout_global(Some(PATIENCE)).build().new_agent();
    let request = Request::builder().method(method).uri(url);
    let request =
        headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
    agent.run(request.body(body).unwrap()).unwrap().map(|mut body| body.read_to_string().unwrap())
}

pub fn rest_of(mut connection: TcpStream) -> String {
    let mut text = String::new();
    connection.read_to_string(&mut text).unwrap();
    text
}
