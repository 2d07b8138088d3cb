//! A model: a file, and the equations that go with it.

use std::path::Path;
use std::sync::Arc;

use whipcrack_core::gguf::{Gguf, Metadata};
use whipcrack_models::families::{self, Family};
use whipcrack_models::forward::{CLASSIFIER, Config, Keys, Pattern, Pooling, Sight, StateKind};
use whipcrack_models::lora::Adapter;
use whipcrack_models::vision;

use crate::tensor::{Definition, Tensor, Weights};
use crate::{ChatTemplate, Error, Projector, TextError, Tokenizer};

/// A mapped GGUF file. Opening one reads no weights and touches no device.
pub struct Model {
    pub(crate) gguf: Arc<Gguf>,
    pub(crate) equations: Equations,
    pub(crate) config: Config,
    pub(crate) adapters: Vec<Adapter>,
    pub(crate) projector: Option<(Projector, Sight)>,
    /// Whether an embedder gives the last layer's result as it is, before any norm.
    pub(crate) is_tapped: bool,
}

pub(crate) enum Equations {
    Family(&'static Family),
    Defined(Definition),
}

impl Model {
    /// Opens a file, and checks its family and the types of its tensors.
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::new(Gguf::open(path)?)
    }

    #[doc(hidden)]
    pub fn new(gguf: Gguf) -> Result<Self, Error> {
        let family = families::find(gguf.metadata.get("general.architecture")?)?;
        gguf.require_supported()?;
        let config = Config::read(&gguf, family.pattern)?;
        Ok(Self {
            gguf: Arc::new(gguf),
            equations: Equations::Family(family),
            config,
            adapters: Vec::new(),
            projector: None,
            is_tapped: false,
        })
    }

    /// A model with equations of the caller's own, which sessions plan and run as they do any other.
    ///
    /// `logits` is `[tokens, vocabulary]`, computed from [`Tensor::tokens`] and
    /// [`Tensor::positions`]. The file, of any family, gives the tokenizer, the chat template and
    /// the trained context.
    pub fn define(weights: &Weights, logits: &Tensor) -> Result<Self, Error> {
        let (gguf, definition) = (weights.gguf.clone(), Definition::new(logits)?);
        let config = Config::bare(&gguf, definition.vocabulary, definition.rope())?;
        Ok(Self {
            gguf,
            equations: Equations::Defined(definition),
            config,
            adapters: Vec::new(),
            projector: None,
            is_tapped: false,
        })
    }

    /// The model with a LoRA adapter, from a GGUF file as llama.cpp has them. `scale` multiplies its
    /// effect, and is usually one. The effects of several adapters add up.
    pub fn with_lora(mut self, path: &Path, scale: f32) -> Result<Self, Error> {
        let adapter = Adapter::read(&Gguf::open(path)?, &self.gguf, self.adapters.len(), scale);
        let fault = |cause| Error::Invalid(format!("cannot apply {}: {cause}", path.display()));
        self.adapters.push(adapter.map_err(fault)?);
        Ok(self)
    }

    /// The model with the projector that lets it see the [images](crate::Image) in a
    /// [completion](crate::completion::Completion::projector).
    pub fn with_projector(mut self, projector: Projector) -> Result<Self, Error> {
        let sight = projector.vision.sight(&self.gguf, self.config.width)?;
        self.projector = Some((projector, sight));
        Ok(self)
    }

    /// Refuses a projector that was made for another model.
    #[doc(hidden)]
    pub fn check_projector(&self, projector: &Projector) -> Result<(), Error> {
        projector.vision.sight(&self.gguf, self.config.width).map(drop)
    }

    /// That projector, if it has one.
    pub fn projector(&self) -> Option<&Projector> {
        self.projector.as_ref().map(|(projector, _)| projector)
    }

    /// Whether its family has projectors.
    #[doc(hidden)]
    pub fn can_see(&self) -> bool {
        matches!(self.equations, Equations::Family(family) if vision::can_see(family.architecture))
    }

    #[doc(hidden)]
    pub fn metadata(&self) -> &Metadata {
        &self.gguf.metadata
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

    /// Whether the file has a block for multi-token prediction; see [`Options::mtp`](crate::Options::mtp).
    pub fn has_mtp(&self) -> bool {
        let has_equations =
            matches!(self.equations, Equations::Family(family) if family.mtp.is_some());
        has_equations && self.config.mtp.is_some()
    }

    /// Whether it sees a whole text at once, as BERT does, and so can embed but not generate.
    pub fn is_encoder(&self) -> bool {
        matches!(self.equations, Equations::Family(Family { pattern: Pattern::Encoder, .. }))
    }

    /// Whether its file is meant for an [`Embedder`](crate::Embedder): it is an encoder, or states a pooling.
    pub fn is_for_embeddings(&self) -> bool {
        self.is_encoder()
            || Keys::of(&self.gguf).and_then(Pooling::stated).is_ok_and(|it| it.is_some())
    }

    /// The pooling that is wanted, or else the default, if the model can do it.
    pub(crate) fn pooling(&self, wanted: Option<Pooling>) -> Result<Pooling, Error> {
        let ranks = self.is_encoder() && self.gguf.tensor(CLASSIFIER).is_some();
        let usual = match (ranks, self.is_encoder()) {
            (true, _) => Pooling::Rank,
            (false, true) => Pooling::Mean,
            (false, false) => Pooling::Last,
        };
        let pooling = wanted.or(Pooling::stated(Keys::of(&self.gguf)?)?).unwrap_or(usual);
        let is_recurrent = self.config.layers.iter().any(|it| it.state == StateKind::Recurrent);
        let fault = match self.equations {
            Equations::Defined(_) => "a model with equations of its own cannot embed",
            _ if is_recurrent => "a model with recurrent layers cannot embed",
            _ if pooling == Pooling::Rank && !ranks => "only a BERT with a classifier can rerank",
            _ => return Ok(pooling),
        };
        Err(Error::Unsupported(format!("{fault}; use another model")))
    }

    /// The longest sequence that the model was trained on.
    pub fn trained_context(&self) -> usize {
        self.config.trained_context
    }
}
