//! From a conversation to the prompt for the assistant's next turn.
//!
//! Only the template may yield control tokens, yet its output is one string in which its own
//! text and the messages' look alike. So before rendering, a *tag* (a private-use character that
//! the conversation does not hold) is put after the first character of each control token that a
//! message quotes. The tags come out again before tokenizing, and tell where a spelling is text.

use std::collections::BTreeSet;

use minijinja::{Value, context};
use whipcrack_core::gguf::Metadata;

use super::{TextError, Tokenizer, jinja::Jinja};

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant`, or another role that the template knows.
    pub role: String,
    /// What is said.
    pub content: String,
}

impl Message {
    /// Instructions for the assistant.
    pub fn system(content: impl Into<String>) -> Self {
        Self { role: "system".into(), content: content.into() }
    }

    /// A turn of the user.
    pub fn user(content: impl Into<String>) -> Self {
        Self { role: "user".into(), content: content.into() }
    }

    /// An earlier turn of the assistant.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self { role: "assistant".into(), content: content.into() }
    }
}

/// The Jinja template with which a model's conversations were formatted in training.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    jinja: Jinja,
    source: String,
    thinking: Option<bool>,
}

impl ChatTemplate {
    /// Compiles the template that a model carries. A base model has none.
    pub fn from_metadata(metadata: &Metadata) -> Result<Option<Self>, TextError> {
        let source = metadata.optional::<&str>("tokenizer.chat_template")?;
        let compile = |source: &str| {
            Ok(Self { jinja: Jinja::compile(source)?, source: source.into(), thinking: None })
        };
        source.filter(|source| !source.trim().is_empty()).map(compile).transpose()
    }

    /// Asks the model to think before it answers, or not to, if its template offers the choice.
    pub fn set_thinking(&mut self, enabled: bool) {
        self.thinking = Some(enabled);
    }

    /// The prompt for the assistant's next turn, as text.
    pub fn render(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<String, TextError> {
        self.render_with(tokenizer, messages, str::to_owned)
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
        let tag = self.unused_character(messages)?;
        let render = |tagged: &dyn Fn(&str) -> Vec<usize>| {
            let insert = |text: &str| insert_tags(text, &tagged(text), tag);
            self.render_with(tokenizer, messages, insert).map(|text| Prompt::new(&text, tag))
        };
        let mut prompt = render(&|text| tokenizer.find_controls(text, |_| true).collect())?;

        // A template that cuts or joins messages can assemble a spelling that none of them holds
        // whole. Tagging every character that could open one rules that out, but also hides
        // markup such as `</think>` from the template, so it is kept for when it is needed.
        let openers = Vec::from_iter(BTreeSet::from_iter(tokenizer.control_openers()));
        let strict = render(&|text| text.match_indices(&*openers).map(|(at, _)| at).collect())?;
        if strict.controls(tokenizer) < prompt.controls(tokenizer) {
            prompt = strict;
        }

        let mut tokens = tokenizer.tokens(&prompt.text, |at| prompt.trusts(at));
        if tokenizer.adds_bos() && tokens.first().copied() != tokenizer.bos() {
            tokens.splice(..0, tokenizer.bos());
        }
        Ok(tokens)
    }

    fn render_with(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        prepare: impl Fn(&str) -> String,
    ) -> Result<String, TextError> {
        let message = |Message { role, content }: &Message| {
            Value::from_pairs([("role", prepare(role)), ("content", prepare(content))])
        };
        let spelling = |token: Option<u32>| token.map_or("", |t| tokenizer.vocabulary.spelling(t));
        self.jinja.render(context! {
            messages => messages.iter().map(message).collect::<Vec<_>>(),
            add_generation_prompt => true,
            bos_token => spelling(tokenizer.bos()),
            eos_token => spelling(tokenizer.eos),
            enable_thinking => self.thinking.map_or(Value::UNDEFINED, Value::from),
            tools => (),
            documents => (),
        })
    }

    fn unused_character(&self, messages: &[Message]) -> Result<char, TextError> {
        let mut private = '\u{F0000}'..=char::MAX;
        let texts = messages.iter().flat_map(|m| [&m.role, &m.content]).chain([&self.source]);
        let used: BTreeSet<char> =
            texts.flat_map(|text| text.chars()).filter(|c| private.contains(c)).collect();
        private.find(|c| !used.contains(c)).ok_or_else(|| {
            TextError::Template("the messages hold every private-use character".into())
        })
    }
}

/// Puts `tag` after the character at each of the rising `offsets`.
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
    /// The rising offsets of the characters that were tagged.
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
