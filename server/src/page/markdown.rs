//! Markdown for the chat page, as a flat list of nodes. No HTML is ever made, so none can slip through.
//!
//! A string is text, `[tag, attributes]` opens an element, and `null` closes the latest.

use axum::body::Body;
use axum::extract::State as Shared;
use axum::response::{IntoResponse, Response};
use pulldown_cmark::{Alignment, Event, Options, Parser, Tag, TagEnd};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::body::fields;
use crate::error::{ApiError, Json};
use crate::server::State;

/// The page shows a longer text as it is.
const MAX_TEXT_BYTES: usize = 512 << 10;
const LINK_SCHEMES: [&str; 3] = ["http://", "https://", "mailto:"];

#[derive(Deserialize)]
struct Text<'a> {
    text: &'a str,
}

pub(crate) async fn markdown(Shared(server): State, body: Body) -> Result<Response, ApiError> {
    let answer = |body: &Value| match fields(body)? {
        Text { text } if text.len() > MAX_TEXT_BYTES => {
            Err(ApiError::in_field("text", format!("it may have {} KiB", MAX_TEXT_BYTES >> 10)))
        }
        Text { text } => Ok(Json(json!({"nodes": nodes(text)})).into_response()),
    };
    let upload = server.intake.read(body).await?;
    server.threads.run(move || upload.parse()?.read(answer)).await
}

fn nodes(text: &str) -> Vec<Value> {
    let options =
        Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS;
    let (mut nodes, mut table) = (Vec::new(), Table::default());
    for event in Parser::new_ext(text, options) {
        match event {
            Event::Start(tag) => nodes.push(element(tag, &mut table)),
            Event::End(end) => {
                table.is_head &= end != TagEnd::TableHead;
                nodes.push(Value::Null);
            }
            Event::Code(code) => nodes.extend([json!(["code"]), json!(*code), Value::Null]),
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => {
                nodes.push(json!(*text))
            }
            // In a chat, a new line is meant as one.
            Event::SoftBreak | Event::HardBreak => nodes.extend([json!(["br"]), Value::Null]),
            Event::Rule => nodes.extend([json!(["hr"]), Value::Null]),
            Event::TaskListMarker(is_done) => {
                nodes.push(json!(if is_done { "☑ " } else { "☐ " }))
            }
            Event::InlineMath(_) | Event::DisplayMath(_) | Event::FootnoteReference(_) => {}
        }
    }
    nodes
}

/// The table that is being read.
#[derive(Default)]
struct Table {
    alignments: Vec<Alignment>,
    column: usize,
    is_head: bool,
}

fn element(tag: Tag, table: &mut Table) -> Value {
    let name = match tag {
        Tag::Paragraph => "p",
        Tag::Heading { level, .. } => return json!([level.to_string()]),
        Tag::BlockQuote(_) => "blockquote",
        Tag::CodeBlock(_) | Tag::HtmlBlock => "pre",
        Tag::List(Some(start)) => return json!(["ol", {"start": start.to_string()}]),
        Tag::List(None) => "ul",
        Tag::Item => "li",
        Tag::Emphasis => "em",
        Tag::Strong => "strong",
        Tag::Strikethrough => "s",
        // An image becomes a link to it, and so is not loaded.
        Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }
            if LINK_SCHEMES.iter().any(|scheme| dest_url.starts_with(scheme)) =>
        {
            return json!(["a", {"href": *dest_url, "target": "_blank", "rel": "noreferrer"}]);
        }
        Tag::Table(alignments) => {
            *table = Table { alignments, column: 0, is_head: true };
            "table"
        }
        Tag::TableHead | Tag::TableRow => {
            table.column = 0;
            "tr"
        }
        Tag::TableCell => {
            table.column += 1;
            let class = match table.alignments.get(table.column - 1) {
                Some(Alignment::Right) => "right",
                Some(Alignment::Center) => "center",
                _ => "left",
            };
            return json!([if table.is_head { "th" } else { "td" }, {"class": class}]);
        }
        _ => "span",
    };
    json!([name])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outline(text: &str) -> String {
        let word = |node: &Value| match node {
            Value::Null => ")".into(),
            Value::String(text) => text.clone(),
            open => format!("{}(", open[0].as_str().unwrap()),
        };
        nodes(text).iter().map(word).collect()
    }

    #[test]
    fn fences_nest_and_may_be_indented() {
        assert_eq!(outline("````md\n```\na\n```\n````"), "pre(```\na\n```\n)");
        assert_eq!(outline("1. a\n   ```sh\n   b\n   ```"), "ol(li(apre(b\n)))");
        assert_eq!(outline("| a |\n|--:|\n| `b` |"), "table(tr(th(a))tr(td(code(b))))");
    }

    #[test]
    fn nothing_runs_or_loads() {
        let text = "[a](javascript:alert(1)) ![b](https://example.org/b.png) <i>c</i> [d](/props)";
        assert_eq!(outline(text), "p(span(a) a(b) <i>c</i> span(d))");
    }
}
