//! Jinja as transformers sets it up for chat templates, with a bound on the work of a rendering.

use minijinja::{
    AutoEscape, Environment, Error, ErrorKind, Value, syntax::SyntaxConfig, value::ValueKind,
};
use regex_automata::meta::Regex;

use super::{TextError, json::tojson};

/// A rendering may run this many instructions, or make 64 times as many bytes. Templates come
/// from downloaded files, and a usual one fits a megabyte of conversation in it.
const FUEL: u64 = 20_000_000;

const NAME: &str = "template";

/// A compiled template.
#[derive(Clone, Debug)]
pub struct Jinja(Environment<'static>);

impl Jinja {
    pub fn compile(source: &str) -> Result<Self, TextError> {
        let mut jinja = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        jinja.set_syntax(syntax.map_err(explain)?);
        jinja.set_auto_escape_callback(|_| AutoEscape::None);
        jinja.set_fuel(Some(FUEL));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_filter("tojson", tojson);
        jinja.add_test("iterable", is_collection);
        jinja.add_test("sequence", is_collection);
        jinja.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
        jinja.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
        });
        jinja.add_template_owned(NAME, normalize(source)).map_err(explain)?;
        Ok(Self(jinja))
    }

    pub fn render(&self, context: Value) -> Result<String, TextError> {
        self.0.get_template(NAME).and_then(|template| template.render(context)).map_err(explain)
    }
}

/// Gives every line the same ending, as Jinja does, and turns `generation` blocks, which only
/// label text for training, into plain scopes.
fn normalize(source: &str) -> String {
    let tag =
        Regex::new(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}").expect("the pattern is valid");
    let mut normal = String::new();
    let mut done = 0;
    for found in tag.find_iter(source) {
        normal += &source[done..found.start()];
        normal += &source[found.range()].replace("generation", "with");
        done = found.end();
    }
    (normal + &source[done..]).replace("\r\n", "\n").replace('\r', "\n")
}

/// What Python can both iterate and index: text and maps too, but not `None`.
fn is_collection(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), Iterable | Map | Seq | String | Undefined)
}

/// An error for a filter or a function to return.
pub fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn explain(error: Error) -> TextError {
    let cause = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => "it takes too much time or memory".into(),
        (ErrorKind::InvalidOperation, Some(detail)) => detail.into(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    let line = error.line().map(|line| format!(" (line {line})")).unwrap_or_default();
    TextError::Template(cause + &line)
}
