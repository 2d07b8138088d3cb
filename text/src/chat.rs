//! From a conversation to the prompt for the assistant's next turn.
//!
//! Only the template may produce control tokens, but its output is one string, in which its own
//! text cannot be told from the messages'. So before rendering, a *tag* (a private-use character
//! that is not in the conversation) is inserted after the first character of each control token
//! that a message quotes. The tags are removed before tokenizing, and mark the occurrences that
//! must stay plain text.

use std::collections::BTreeSet;
use std::sync::OnceLock;

use minijinja::Value;
use serde_json::{Map, Value as Json};
use whipcrack_core::gguf::Metadata;

use super::image::{self, Marks, Stretch};
use super::tools::Support;
use super::{Message, TextError, Tokenizer, jinja::Jinja, jinja::Size, named};

/// The variables of a rendering that come from the conversation.
type Context = Map<String, Json>;

/// The Jinja template with which a model's conversations were formatted in training.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    jinja: Jinja,
    source: String,
    thinking: Option<bool>,
    support: OnceLock<Support>,
}

impl ChatTemplate {
    /// Compiles the template that a model carries. A base model has none.
    pub fn from_metadata(metadata: &Metadata) -> Result<Option<Self>, TextError> {
        let source = metadata.optional::<&str>("tokenizer.chat_template")?;
        source.filter(|source| !source.trim().is_empty()).map(Self::compile).transpose()
    }

    /// Compiles a template of the caller's own, or the one that has a name such as `chatml`.
    pub fn compile(source: &str) -> Result<Self, TextError> {
        let source = named::expand(source)?.unwrap_or_else(|| source.into());
        let jinja = Jinja::compile(&source)?;
        Ok(Self { jinja, source, thinking: None, support: OnceLock::new() })
    }

    pub(super) fn support(&self) -> Support {
        *self.support.get_or_init(|| Support::of(self))
    }

    /// Asks the model to think before it answers, or not to, if its template offers the choice.
    pub fn set_thinking(&mut self, enabled: bool) {
        self.thinking = Some(enabled);
    }

    /// The template, in Jinja.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// The prompt for the assistant's next turn, as text.
    pub fn render(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<String, TextError> {
        self.render_context(tokenizer, &context_of(messages))
    }

    /// The prompt for the assistant's next turn, as ids.
    ///
    /// They are the ids of the [rendered](Self::render) text, except that a control token spelled
    /// by a message stays text, and that BOS is added only if the template has not put it first.
    pub fn encode(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
    ) -> Result<Vec<u32>, TextError> {
        if messages.iter().any(|message| !message.images.is_empty()) {
            return Err(image::no_projector());
        }
        self.encode_context(tokenizer, &context_of(messages), None)
    }

    pub(super) fn render_context(
        &self,
        tokenizer: &Tokenizer,
        context: &Context,
    ) -> Result<String, TextError> {
        self.render_with(tokenizer, context, &str::to_owned)
    }

    pub(super) fn encode_context(
        &self,
        tokenizer: &Tokenizer,
        context: &Context,
        marks: Option<Marks>,
    ) -> Result<Vec<u32>, TextError> {
        let tag = self.unused_character(context.values())?;
        let render = |tagged: &dyn Fn(&str) -> Vec<usize>| {
            let insert = |text: &str| insert_tags(text, &tagged(text), tag);
            let text = self.render_with(tokenizer, context, &insert)?;
            Ok::<_, TextError>(Prompt::new(
                marks.map(|it| it.framed(&text)).as_ref().unwrap_or(&text),
                tag,
            ))
        };
        let mut prompt = render(&|text| tokenizer.find_controls(text, |_| true).collect())?;

        // A template that slices or concatenates messages can assemble a control token that no
        // message contains whole. Tagging every character that could start one prevents that, but
        // also hides markup such as `</think>` from the template, so it is only a fallback.
        let openers = Vec::from_iter(BTreeSet::from_iter(tokenizer.control_openers()));
        let strict = render(&|text| text.match_indices(&*openers).map(|(at, _)| at).collect())?;
        if strict.controls(tokenizer) < prompt.controls(tokenizer) {
            prompt = strict;
        }

        let mut tokens = Vec::new();
        for stretch in image::stretches(&prompt.text, marks)? {
            match stretch {
                Stretch::Text(start, text) => {
                    tokens.extend(tokenizer.tokens(text, |at| prompt.trusts(start + at)))
                }
                Stretch::Image(id) => tokens.push(id),
            }
        }
        if tokenizer.adds_bos() && tokens.first().copied() != tokenizer.bos() {
            tokens.splice(..0, tokenizer.bos());
        }
        Ok(tokens)
    }

    fn render_with(
        &self,
        tokenizer: &Tokenizer,
        context: &Context,
        prepare: &dyn Fn(&str) -> String,
    ) -> Result<String, TextError> {
        let spelling = |token: Option<u32>| token.map_or("", |t| tokenizer.vocabulary.spelling(t));
        self.render_spelled([tokenizer.bos(), tokenizer.eos].map(spelling), context, prepare)
    }

    /// Renders for no vocabulary in particular.
    pub(super) fn render_probe(&self, context: &Context) -> Result<String, TextError> {
        self.render_spelled(["<s>", "</s>"], context, &str::to_owned)
    }

    fn render_spelled(
        &self,
        [bos, eos]: [&str; 2],
        context: &Context,
        prepare: &dyn Fn(&str) -> String,
    ) -> Result<String, TextError> {
        let defaults = [
            ("add_generation_prompt", true.into()),
            ("bos_token", bos.into()),
            ("eos_token", eos.into()),
            ("enable_thinking", self.thinking.map_or(Value::UNDEFINED, Value::from)),
            ("tools", ().into()),
            ("documents", ().into()),
        ];
        let given = context.iter().map(|(name, json)| (name.as_str(), to_jinja(json, prepare)));
        let size = Size {
            messages: context.get("messages").and_then(Json::as_array).map_or(0, Vec::len),
            bytes: context.values().map(|json| json.to_string().len()).sum(),
        };
        self.jinja.render(Value::from_pairs(defaults.into_iter().chain(given)), size)
    }

    /// A private-use character that is neither in the template nor in these variables.
    pub(super) fn unused_character<'a>(
        &self,
        variables: impl Iterator<Item = &'a Json>,
    ) -> Result<char, TextError> {
        let mut private = '\u{F0000}'..=char::MAX;
        let texts = variables.map(Json::to_string).chain([self.source.clone()]);
        let used: BTreeSet<char> =
            String::from_iter(texts).chars().filter(|c| private.contains(c)).collect();
        private.find(|c| !used.contains(c)).ok_or_else(|| {
            TextError::Template("the messages hold every private-use character".into())
        })
    }
}

fn context_of(messages: &[Message]) -> Context {
    Context::from_iter([("messages".into(), messages.iter().map(Message::to_json).collect())])
}

/// Converts JSON to a Jinja value, with every string prepared for rendering.
fn to_jinja(json: &Json, prepare: &dyn Fn(&str) -> String) -> Value {
    match json {
        Json::Null => ().into(),
        Json::Bool(truth) => (*truth).into(),
        Json::Number(number) => match (number.as_i128(), number.as_f64()) {
            (Some(whole), _) => whole.into(),
            (None, real) => real.into(),
        },
        Json::String(text) => prepare(text).into(),
        Json::Array(items) => items.iter().map(|item| to_jinja(item, prepare)).collect(),
        Json::Object(fields) => Value::from_pairs(
            fields.iter().map(|(key, value)| (prepare(key), to_jinja(value, prepare))),
        ),
    }
}

/// Puts `tag` after the character at each of the ascending `offsets`.
fn insert_tags(text: &str, offsets: &[usize], tag: char) -> String {
    let mut tagged = String::new();
    let mut done = 0;
    for &offset in offsets {
        let end = text.ceil_char_boundary(offset + 1);
        tagged += &text[done..end];
        tagged.push(tag);
        done = end;
    }
    tagged + &text[done..]
}

/// A rendering with its tags taken out.
struct Prompt {
    text: String,
    /// The ascending offsets of the characters that were tagged.
    quoted: Vec<usize>,
}

impl Prompt {
    fn new(tagged: &str, tag: char) -> Self {
        let mut parts = tagged.split(tag);
        let mut text = parts.next().unwrap_or_default().to_owned();
        let mut quoted = Vec::new();
        for part in parts {
            quoted.extend(text.char_indices().next_back().map(|(at, _)| at));
            text += part;
        }
        Self { text, quoted }
    }

    /// Whether a control token may start at this offset.
    fn trusts(&self, offset: usize) -> bool {
        self.quoted.binary_search(&offset).is_err()
    }

    fn controls(&self, tokenizer: &Tokenizer) -> usize {
        tokenizer.find_controls(&self.text, |at| self.trusts(at)).count()
    }
}
