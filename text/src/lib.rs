//! Text in and out of a model: prompt files, chat templates, tokens, and text again.
//!
//! A [`Tokenizer`] splits text at the vocabulary's special tokens, and passes the text between them
//! to byte-level BPE, SentencePiece or WordPiece. The first two run the same merge loop, and differ
//! in their initial symbols and in which pair they merge first.
//!
//! This crate is internal, and has no stable API. Programs use `whipcrack-engine`.

#![forbid(unsafe_code)]

mod adapt;
mod bpe;
mod budget;
mod chat;
mod constraint;
mod decoder;
mod file;
mod gbnf;
mod grammar;
mod image;
mod infill;
mod jinja;
mod json;
mod merge;
mod message;
mod named;
mod nesting;
mod reply;
mod scanner;
mod schema;
mod sentencepiece;
mod split;
#[cfg(test)]
mod tests;
mod thinking;
mod tokenizer;
mod tools;
mod turn;
mod vocabulary;
mod wordpiece;

use std::{io, path::PathBuf};

use whipcrack_core::gguf;

pub use self::{
    chat::ChatTemplate,
    decoder::Decoder,
    file::{read_standard_input, read_text},
    grammar::Grammar,
    image::{FIRST_IMAGE, Image},
    infill::Infill,
    message::Message,
    reply::{Delta, Piece, Reply, TurnReader},
    tokenizer::Tokenizer,
    tools::{Call, CallReader, Part, Tool, ToolChoice, ToolFormat},
    turn::{Chat, Turn},
};

/// Why a vocabulary, a chat template, a tool, a schema or a prompt file could not be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TextError {
    /// A tokenizer key is missing or has the wrong type.
    #[error(transparent)]
    Metadata(#[from] gguf::Error),
    /// The file asks for a tokenizer or a pre-tokenizer that is not implemented.
    #[error("the {what} {name:?} is not supported; use a model with one of: {supported}")]
    Unsupported {
        /// "tokenizer" or "pre-tokenizer".
        what: &'static str,
        /// Its name in the file.
        name: String,
        /// The names that would have been accepted.
        supported: String,
    },
    /// The vocabulary contradicts itself.
    #[error("the model's vocabulary is damaged: {0}; download or convert the model again")]
    Vocabulary(String),
    /// The chat template does not compile, fails, or refuses the conversation.
    #[error("the chat template failed: {0}; change the messages or use a raw prompt")]
    Template(String),
    /// The chat template is only a name, which is not one of the built-in ones.
    #[error("the chat template cannot be used: {0}; give another with --chat-template-file")]
    TemplateName(String),
    /// A tool cannot be offered to the model.
    #[error("the tool {name:?} cannot be called: {fault}")]
    Tool {
        /// Its name.
        name: String,
        /// What is wrong with it.
        fault: &'static str,
    },
    /// A JSON schema is malformed, is past a limit, or has a keyword that a grammar cannot enforce.
    #[error("the JSON schema cannot be enforced: {0}")]
    Schema(String),
    /// A GBNF grammar is malformed or past a limit.
    #[error("the grammar cannot be used: {0}")]
    Grammar(String),
    /// The last message cannot be [continued](Chat::continues).
    #[error("the last message cannot be continued: {0}")]
    Continuation(&'static str),
    /// The vocabulary has no tokens for an [`Infill`].
    #[error("the model has no fill-in-the-middle tokens; use a code model that was trained for it")]
    Infill,
    /// An image is damaged or past a limit, or the model cannot see.
    #[error("the image cannot be used: {0}")]
    Image(String),
    /// A prompt file could not be read.
    #[error("cannot read {}: {cause}", path.display())]
    Read {
        /// The file.
        path: PathBuf,
        /// What the system reported.
        cause: io::Error,
    },
    /// A prompt file is not in a Unicode encoding.
    #[error("{} is neither UTF-8 nor UTF-16 with a byte-order mark; save it as UTF-8", .0.display())]
    Encoding(PathBuf),
}
