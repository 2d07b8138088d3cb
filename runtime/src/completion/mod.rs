//! One request, and one ordered stream of what answers it: thinking, text and tool calls, and then
//! the usage. Every HTTP protocol, the terminal, C and Scheme go through these.
//!
//! A [`Completion`] is [prepared](Completion::prepare) into a [`Request`] for a
//! [`Scheduler`](crate::Scheduler), and a [`Stream`] that turns the scheduler's events into
//! [`Delta`]s. The two may live on different threads.
//!
//! ```no_run
//! use whipcrack_engine::completion::{Completion, Delta, Prompt};
//! use whipcrack_engine::{Chat, Message, Model, Options, Scheduler, Session};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let model = Model::open("model.gguf".as_ref())?;
//! let (tokenizer, template) = (model.tokenizer()?, model.chat_template()?);
//! let mut scheduler = Scheduler::new(Session::new(&model, &Options::default())?);
//!
//! let chat = Chat::new(vec![Message::user("What is the capital of France?")]);
//! let completion = Completion::new(Prompt::Chat(chat));
//! let (request, mut stream) = completion.prepare(&tokenizer, template.as_ref())?;
//! scheduler.submit(request, ())?;
//! while !stream.is_finished() {
//!     let mut events = Vec::new();
//!     scheduler.step(|(), event| events.push(event))?;
//!     for event in events {
//!         for delta in stream.push(event)? {
//!             if let Delta::Text(text) = delta {
//!                 print!("{text}");
//!             }
//!         }
//!     }
//! }
//! // The scheduler knows nothing of stop strings, so the request may still be running.
//! scheduler.retain(|()| false);
//! # Ok(())
//! # }
//! ```

mod delta;
mod stream;

use serde_json::Value;
use whipcrack_text::{Chat, Infill, TurnReader};

pub use self::delta::{Delta, StopReason, Usage};
pub use self::stream::Stream;
use crate::{ChatTemplate, Grammar, Projector, Request, Sampling, TextError, Tokenizer, vision};

/// What a model is to continue.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "a request has one")]
pub enum Prompt {
    /// A conversation, which the chat template renders. The reply may have thinking and calls.
    Chat(Chat),
    /// Text as it is, in which control tokens are parsed. All of the reply is text.
    Text(String),
    /// The same, as ids.
    Tokens(Vec<u32>),
    /// A gap in a file. The reply is the text that fills it.
    Infill(Infill),
}

/// A request, in no protocol's terms. Start from [`Completion::new`] and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// What to continue.
    pub prompt: Prompt,
    /// How tokens are picked.
    pub sampling: Sampling,
    /// The most tokens to generate; by default, as many as the context holds.
    pub max_tokens: Option<usize>,
    /// The reply ends just before the first of these.
    pub stops: Vec<String>,
    /// Whether to generate past end-of-generation tokens.
    pub ignore_eos: bool,
    /// The JSON schema that the answer must fit, in place of a [chat's](Chat::schema).
    pub schema: Option<Value>,
    /// Whether a part of `schema` that cannot be enforced is an error. Otherwise it is relaxed.
    pub strict_schema: bool,
    /// The grammar in GBNF that the answer must fit, in place of a [chat's](Chat::gbnf).
    pub gbnf: Option<String>,
    /// Whether the prompt's tokens are [reported](Delta::PromptToken) too; see [`Request::echo`].
    pub echo: bool,
    /// Whether the prompt may come from the cache, as by default. It changes no token.
    pub cache_prompt: bool,
    /// The [model's](crate::Model::projector), which a chat with images needs.
    pub projector: Option<Projector>,
}

impl Completion {
    /// Greedy, until the model ends its reply.
    pub fn new(prompt: Prompt) -> Self {
        Self {
            prompt,
            sampling: Sampling::GREEDY,
            max_tokens: None,
            stops: Vec::new(),
            ignore_eos: false,
            schema: None,
            strict_schema: false,
            gbnf: None,
            echo: false,
            cache_prompt: true,
            projector: None,
        }
    }

    /// Renders and tokenizes the prompt, decodes its images, and compiles any grammar. Only a chat
    /// needs the template.
    pub fn prepare<'t>(
        self,
        tokenizer: &'t Tokenizer,
        template: Option<&ChatTemplate>,
    ) -> Result<(Request, Stream<'t>), TextError> {
        let Self { schema, strict_schema, gbnf, stops, .. } = self;
        let raw = |tokens: Vec<u32>| {
            let grammar = match (&schema, &gbnf) {
                (None, None) => None,
                (Some(schema), None) if strict_schema => {
                    Some(Grammar::strict_json(tokenizer, schema)?)
                }
                (Some(schema), None) => Some(Grammar::json(tokenizer, schema)?),
                (None, Some(source)) => Some(Grammar::gbnf(tokenizer, source)?),
                (Some(_), Some(_)) => {
                    return Err(TextError::Grammar("there is a schema too".into()));
                }
            };
            Ok((tokens, grammar, TurnReader::raw(tokenizer, &stops)))
        };
        let (ends, mut pictures) = (tokenizer.ends().to_vec(), Vec::new());
        let (prompt, grammar, reader) = match self.prompt {
            Prompt::Text(text) => raw(tokenizer.encode(&text))?,
            Prompt::Tokens(tokens) => raw(tokens)?,
            Prompt::Infill(infill) => raw(infill.encode(tokenizer)?)?,
            Prompt::Chat(mut chat) => {
                let missing = || TextError::Template("the model has none".into());
                (chat.schema, chat.gbnf) = (schema.or(chat.schema), gbnf.or(chat.gbnf));
                chat.strict_schema |= strict_schema;
                if let Some(projector) = &self.projector {
                    let images = chat.messages.iter().flat_map(|message| &message.images);
                    pictures = projector
                        .pictures(&Vec::from_iter(images.map(|(_, image)| image.clone())))?;
                    chat.image_frame = Some(projector.vision.encoder.frame);
                }
                let turn = template.ok_or_else(missing)?.turn(tokenizer, &chat)?;
                let reader = turn.reader(tokenizer, &stops);
                (vision::expand(turn.prompt, &pictures), turn.grammar, reader)
            }
        };
        let request = Request {
            prompt,
            grammar,
            max_tokens: self.max_tokens,
            sampling: self.sampling,
            ends: if self.ignore_eos { Vec::new() } else { ends.clone() },
            echo: self.echo,
            cache_prompt: self.cache_prompt,
            pictures,
        };
        let stream = Stream::new(&request, reader, ends);
        Ok((request, stream))
    }
}
