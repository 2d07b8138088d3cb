//! A model file that is known to be of a supported family.

use std::path::Path;

use whipcrack_core::gguf::Gguf;

use crate::forward::Config;
use crate::models::{self, Family};
use crate::{ChatTemplate, Error, TextError, Tokenizer};

/// A mapped GGUF file. Opening one reads no weights and touches no device.
pub struct Model {
    pub(crate) gguf: Gguf,
    pub(crate) family: &'static Family,
    pub(crate) config: Config,
}

impl Model {
    /// Opens a file, and checks its family and the types of its tensors.
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::new(Gguf::open(path)?)
    }

    pub(crate) fn new(gguf: Gguf) -> Result<Self, Error> {
        let family = models::find(gguf.metadata.get("general.architecture")?)?;
        gguf.require_supported()?;
        Ok(Self { config: Config::read(&gguf, family)?, family, gguf })
    }

    /// Builds the file's tokenizer.
    pub fn tokenizer(&self) -> Result<Tokenizer, TextError> {
        Tokenizer::from_metadata(&self.gguf.metadata)
    }

    /// Compiles the file's chat template, if it has one.
    pub fn chat_template(&self) -> Result<Option<ChatTemplate>, TextError> {
        ChatTemplate::from_metadata(&self.gguf.metadata)
    }

    /// The number of tokens, which is the length of a row of logits.
    pub fn vocabulary(&self) -> usize {
        self.config.vocabulary
    }

    /// The longest sequence that the model was trained on.
    pub fn trained_context(&self) -> usize {
        self.config.trained_context
    }
}
