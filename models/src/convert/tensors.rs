//! A checkpoint's tensors, and the weights that they become.

use std::collections::BTreeMap;

use whipcrack_core::formats::U8;
use whipcrack_core::tensor::Tensor;

use super::config::Config;
use super::dialect::Dialect;
use super::experts::Experts;
use super::source::Source;
use super::weight::Interleave;
use super::{Error, Weight};
use crate::families::Family;

/// The tensors of the language model that are not yet used, by the names that they have in a
/// checkpoint of it alone.
pub struct Tensors(BTreeMap<String, Source>);

impl Tensors {
    pub fn new(tensors: Vec<Tensor>) -> Result<Self, Error> {
        const NESTED: &str = "language_model.";
        let is_nested = tensors.iter().any(|tensor| tensor.name.contains(NESTED));
        let named = |tensor: Tensor| {
            let name = match tensor.name.split_once(NESTED) {
                Some((outer, inner)) => format!("{outer}{inner}"),
                None if tensor.name.starts_with("model.mtp.") => {
                    tensor.name.replacen("model.", "", 1)
                }
                None if tensor.name.starts_with("mtp.") => tensor.name.clone(),
                None if is_nested && !tensor.name.starts_with("lm_head.") => return None,
                None => tensor.name.clone(),
            };
            Some((name, tensor))
        };
        let mut tensors = BTreeMap::from_iter(tensors.into_iter().filter_map(named));
        // A checkpoint of the model without its head leaves out the prefix.
        let prefix = if tensors.contains_key("embed_tokens.weight") { "model." } else { "" };
        let mut sources = BTreeMap::new();
        while let Some((name, tensor)) = tensors.pop_first() {
            let source = match tensors.remove(&format!("{name}_scale_inv")) {
                Some(scales) => Source::scaled(tensor, scales)?,
                None => tensor.into(),
            };
            let is_outside = name.starts_with("lm_head.") || name.starts_with("mtp.");
            sources.insert(if is_outside { name } else { format!("{prefix}{name}") }, source);
        }
        Ok(Self(sources))
    }

    /// Whether [`Self::take`] would find something.
    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(&format!("{name}.weight")) || self.0.contains_key(name)
    }

    /// A module's weights, or the parameter of this name.
    fn take(&mut self, name: &str) -> Option<Source> {
        self.0.remove(&format!("{name}.weight")).or_else(|| self.0.remove(name))
    }

    /// The same, which must be there and have this shape.
    pub fn require(&mut self, name: &str, shape: &[usize]) -> Result<Source, Error> {
        match self.take(name) {
            Some(tensor) if tensor.shape == shape => Ok(tensor),
            Some(tensor) => Err(Error::Inconsistent(format!(
                "has {tensor:?}, where its config.json calls for {shape:?}"
            ))),
            None => Err(Error::Inconsistent(format!("lacks {name}"))),
        }
    }

    /// Fails if any is left that matters. Some checkpoints also store a copy of a tied head,
    /// RoPE's frequencies, or the scales of activations in FP8.
    fn finish(self) -> Result<(), Error> {
        let needless = ["lm_head.weight", ".inv_freq", ".activation_scale", ".input_scale"];
        match self.0.keys().find(|name| !needless.iter().any(|end| name.ends_with(end))) {
            Some(name) => Err(Error::Unsupported(format!("the tensor {name}"))),
            None => Ok(()),
        }
    }
}

/// Turns a checkpoint's tensors into weights.
pub struct Renamer<'a> {
    pub family: &'a Family,
    pub dialect: &'a Dialect,
    pub config: &'a Config,
    pub experts: Option<&'a Experts>,
    pub unused: Tensors,
}

impl Renamer<'_> {
    /// All weights, in the order of use: the embedding table is the first.
    pub fn weights(mut self) -> Result<Vec<Weight>, Error> {
        let Self { dialect, config, .. } = self;
        let has_mtp =
            !dialect.mtp.is_empty() && self.unused.0.keys().any(|name| name.starts_with("mtp."));
        let mut weights = self.module("model.embed_tokens", "", "token_embd", true)?;
        for (source, module) in dialect.extras {
            weights.extend(self.module(&format!("model.{source}"), "", module, false)?);
        }
        let count = config.num_hidden_layers.max(1);
        for index in 0..count {
            weights
                .extend(self.layer(&format!("model.layers.{index}."), &format!("blk.{index}."))?);
        }
        // The block for multi-token prediction becomes one more layer.
        if has_mtp {
            let layer = &format!("blk.{count}.");
            weights.extend(self.layer("mtp.layers.0.", layer)?);
            for (source, module) in dialect.mtp {
                weights.extend(self.module(&format!("mtp.{source}"), layer, module, true)?);
            }
        }
        // Other families keep theirs as one more layer, for which we have no equations.
        if config.others["num_nextn_predict_layers"].as_u64() > Some(0) {
            self.unused.0.retain(|name, _| !name.starts_with(&format!("model.layers.{count}.")));
        }
        weights.extend(self.module(dialect.last_norm.0, "", dialect.last_norm.1, true)?);
        if !config.tie_word_embeddings {
            weights.extend(self.module("lm_head", "", "output", true)?);
        }
        self.unused.finish()?;
        match weights.iter().find(|weight| weight.format == &U8) {
            Some(weight) => Err(Error::Unsupported(format!("the quantized tensor {weight:?}"))),
            None => Ok(weights),
        }
    }

    /// The weights of the layer whose names start with `source`, and in GGUF with `layer`.
    fn layer(&mut self, source: &str, layer: &str) -> Result<Vec<Weight>, Error> {
        let mut weights = Vec::new();
        let is_dense =
            self.dialect.has_dense_layers && self.unused.has(&format!("{source}mlp.up_proj"));
        let experts = self.experts.filter(|_| !is_dense);
        for (name, module) in self.family.layer.concat() {
            if !experts.is_some_and(|experts| experts.replace(module)) {
                let is_needed = !self.dialect.optional.contains(&module);
                weights.extend(self.module(
                    &format!("{source}{name}"),
                    layer,
                    module,
                    is_needed,
                )?);
            }
        }
        if let Some(experts) = experts {
            weights.extend(experts.weights(&mut self.unused, source, layer)?);
        }
        Ok(weights)
    }

    /// A module's weights and its bias.
    fn module(
        &mut self,
        source: &str,
        layer: &str,
        module: &str,
        is_needed: bool,
    ) -> Result<Vec<Weight>, Error> {
        let weight = self.unused.take(source);
        if weight.is_none() && is_needed {
            return Err(Error::Inconsistent(format!("lacks {source}.weight")));
        }
        let bias = self.unused.take(&format!("{source}.bias"));
        let head = self.config.head_size();
        let outputs = self.config.outputs(module).filter(|_| self.dialect.optional.is_empty());
        let most_axes = if module.ends_with("conv1d") || module.ends_with(".conv") { 3 } else { 2 };
        let rename = |(tensor, part): (Source, &str)| {
            let agrees = |n| tensor.shape.first() == Some(&n) && head.is_multiple_of(2);
            if tensor.shape.len() > most_axes || !outputs.is_none_or(agrees) {
                let fault = format!("has {tensor:?}, against its config.json");
                return Err(Error::Inconsistent(fault));
            }
            let mut weight = Weight::named(format!("{layer}{module}.{part}"), tensor);
            if self.family.interleaved.contains(&module) {
                weight.interleave = Some(Interleave::rows(2, head / 2));
            }
            Ok(weight)
        };
        weight.zip(Some("weight")).into_iter().chain(bias.zip(Some("bias"))).map(rename).collect()
    }
}
