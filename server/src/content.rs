//! The content of a message, which every protocol writes as a string or as an array of parts.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::Value;
use whipcrack_engine::{Image, Message};

use crate::model::Model;

const NOTE: &str = "[A part of this result is not text, and cannot be shown.]";

/// Content that must all be text.
#[derive(Default, Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct Text(pub String);

/// Text and images.
#[derive(Default, Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct Content(pub Vec<Part>);

/// A tool's result. A part that the model cannot take becomes a note: an agent cannot take it out of
/// its history, so a refusal would end the session.
#[derive(Default, Deserialize)]
#[serde(from = "Value")]
pub(crate) struct ToolOutput(Vec<Part>);

pub(crate) enum Part {
    Text(String),
    Image(Image),
}

impl TryFrom<Value> for Text {
    type Error = &'static str;

    fn try_from(content: Value) -> Result<Self, Self::Error> {
        let text = joined(&content).map(Self);
        text.ok_or("expected a string or an array of text parts; only text is supported")
    }
}

impl TryFrom<Value> for Content {
    type Error = &'static str;

    fn try_from(content: Value) -> Result<Self, Self::Error> {
        match content {
            Value::String(text) => Ok(Self(vec![Part::Text(text)])),
            Value::Array(parts) => parts.iter().map(Part::read).collect::<Result<_, _>>().map(Self),
            _ => Err("expected a string or an array of parts"),
        }
    }
}

impl From<Value> for ToolOutput {
    fn from(content: Value) -> Self {
        let part = |part: &Value| Part::read(part).unwrap_or(Part::Text(NOTE.into()));
        Self(match content {
            Value::Null => Vec::new(),
            Value::String(text) => vec![Part::Text(text)],
            Value::Array(parts) => parts.iter().map(part).collect(),
            other => vec![Part::Text(other.to_string())],
        })
    }
}

impl Content {
    /// Neighbouring texts get a line each.
    pub fn into_message(self, role: &str) -> Message {
        let (mut message, mut follows_text) = (Message::new(role, ""), false);
        for part in self.0 {
            let is_text = matches!(part, Part::Text(_));
            match part {
                Part::Text(text) => {
                    message.content.extend([if follows_text { "\n" } else { "" }, &text])
                }
                Part::Image(image) => message.push_image(image),
            }
            follows_text = is_text;
        }
        message
    }
}

impl From<Content> for ToolOutput {
    fn from(Content(parts): Content) -> Self {
        Self(parts)
    }
}

impl ToolOutput {
    /// Puts a label, such as `Error: `, before its text.
    pub fn label(&mut self, label: &str) {
        match self.0.first_mut() {
            Some(Part::Text(text)) => text.insert_str(0, label),
            _ => self.0.insert(0, Part::Text(label.into())),
        }
    }

    /// The message that answers a call.
    pub fn into_message(mut self, model: &Model, call_id: Option<String>) -> Message {
        let unseen =
            |part: &&mut Part| matches!(part, Part::Image(_)) && model.options.projector.is_none();
        self.0.iter_mut().filter(unseen).for_each(|part| *part = Part::Text(NOTE.into()));
        let mut message = Content(self.0).into_message("tool");
        message.call_id = call_id;
        message
    }
}

impl Part {
    /// An image comes as data alone. The server fetches no URL, and reads no path.
    pub fn read(part: &Value) -> Result<Self, &'static str> {
        let data = match part["type"].as_str().unwrap_or_default() {
            "image" => part["source"]["data"].as_str(),
            "image_url" | "input_image" => {
                let url = part["image_url"].as_str().or(part["image_url"]["url"].as_str());
                url.and_then(|url| Some(url.strip_prefix("data:")?.split_once(";base64,")?.1))
            }
            _ => return text_of(part).map(Self::Text).ok_or("only text and images are supported"),
        };
        let data = data.ok_or("an image must be sent as base64 data; no URL or file is fetched")?;
        // Encoders for mail break their lines.
        let bytes = BASE64_STANDARD.decode(String::from_iter(data.split_ascii_whitespace()));
        bytes
            .map(|bytes| Self::Image(Image::new(bytes)))
            .map_err(|_| "an image's data is not base64")
    }
}

/// The text of one part, if it has any.
fn text_of(part: &Value) -> Option<String> {
    let source = &part["source"];
    match part["type"].as_str().unwrap_or_default() {
        "refusal" => part["refusal"].as_str().map(String::from),
        "tool_reference" => part["tool_name"].as_str().map(String::from),
        "search_result" => joined(&part["content"]),
        "document" if source["type"] == "text" => joined(&source["data"]),
        "document" => joined(&source["content"]),
        _ => part["text"].as_str().map(String::from),
    }
}

fn joined(content: &Value) -> Option<String> {
    match content {
        Value::String(text) => Some(text.clone()),
        Value::Array(parts) => {
            Some(parts.iter().map(text_of).collect::<Option<Vec<_>>>()?.join("\n"))
        }
        _ => None,
    }
}
