//! `whip serve`, over HTTP.

mod load;
mod refusals;
mod replies;

use libtest_mimic::Trial;
use serde_json::{Value, json};

pub fn trials() -> Vec<Trial> {
    [replies::trials(), refusals::trials(), load::trials()].into_iter().flatten().collect()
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

fn weather() -> Value {
    let city = json!({"enum": ["Paris", "Tromsø"]});
    let parameters = json!({"type": "object", "properties": {"city": city}, "required": ["city"]});
    let function =
        json!({"name": "weather", "description": "A city's weather", "parameters": parameters});
    json!({"type": "function", "function": function})
}

fn joined(chunks: &[Value], pointer: &str) -> String {
    chunks.iter().filter_map(|chunk| chunk.pointer(pointer)?.as_str()).collect()
}
