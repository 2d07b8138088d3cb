//! The terms that a family writes its equations in: tensors by name, the layers that families
//! share, and the state that those layers declare.

mod config;
mod experts;
mod hadamard;
mod keys;
mod layer;
mod layout;
mod mtp;
mod paged;
mod pooling;
mod recurrent;
mod rope;
mod sight;
mod whole;

use std::cell::Cell;
use std::ops::Range;

pub use config::{Config, LayerConfig, Pattern, Sliding, StateKind};
pub use experts::{Experts, Route};
pub use hadamard::Side;
pub use keys::{Keys, unsupported};
pub use layer::Layer;
pub use layout::{Layout, PageLayout, state};
pub use mtp::Block;
pub use paged::{Cache, Paging};
pub use pooling::{CLASSIFIER, Pooling};
pub use recurrent::{DeltaInputs, Recurrent, RecurrentLayout, TAPS};
pub use rope::Rope;
pub use sight::Sight;
use whipcrack_core::Error;
use whipcrack_core::gguf::Gguf;
use whipcrack_core::graph::{Builder, Dim, Element, NodeId, Reduction, Shape, Value};
use whipcrack_core::plan::Role;
use whipcrack_core::tensor::Tensor;
pub use whole::Visible;

/// The rows of a batch.
#[derive(Clone, Copy)]
pub struct Rows<'g> {
    /// Each one's token.
    pub tokens: Value<'g>,
    /// Its place in its sequence.
    pub positions: Value<'g>,
    /// Its sequence.
    pub sequences: Value<'g>,
}

impl<'g> Rows<'g> {
    /// The rows that the host writes.
    pub fn from_host(g: &'g Builder) -> Self {
        let [tokens, positions, sequences] = [state::TOKENS, state::POSITIONS, state::SEQUENCES]
            .map(|name| g.state(name, Element::U32, Shape::new(Dim::TOKENS, &[])));
        Self { tokens, positions, sequences }
    }

    /// Another integer that the host writes for each.
    pub fn input(self, name: &str) -> Value<'g> {
        self.tokens.builder.state(name, Element::U32, self.tokens.shape())
    }
}

/// What a family's equations are written in terms of. Every tensor is checked against the shape
/// that the equations expect.
pub struct Forward<'g> {
    /// The sizes that all families have.
    pub config: &'g Config,
    /// For what only some families state.
    pub keys: Keys<'g>,
    /// The session's memory.
    pub layout: &'g Layout,
    /// The batch.
    pub rows: Rows<'g>,
    /// The KV cache of the layers that see every position.
    pub paged: Paging<'g>,
    /// The state of recurrent layers.
    pub recurrent: Recurrent<'g>,
    /// The rows whose logits are wanted, if not all.
    pub outputs: Option<Value<'g>>,
    windowed: Option<Paging<'g>>,
    role: Role,
    g: &'g Builder,
    gguf: &'g Gguf,
    /// The result of the last layer, once the head has been given it.
    last_layer: Cell<Option<NodeId>>,
    /// The same after its norm.
    head_input: Cell<Option<NodeId>>,
}

impl<'g> Forward<'g> {
    /// For a file's model on some rows.
    pub fn new(
        (gguf, config): (&'g Gguf, &'g Config),
        layout: &'g Layout,
        role: Role,
        rows: Rows<'g>,
    ) -> Result<Self, Error> {
        let g = rows.tokens.builder;
        let outputs = || g.state(state::OUTPUTS, Element::U32, Shape::new(Dim::OUTPUTS, &[]));
        Ok(Self {
            g,
            gguf,
            config,
            keys: Keys::of(gguf)?,
            layout,
            rows,
            role,
            outputs: (role == Role::Prompt && !layout.packs_texts).then(outputs),
            paged: Paging::new(layout, &layout.paged, rows, role),
            windowed: layout.windowed.as_ref().map(|pages| Paging::new(layout, pages, rows, role)),
            recurrent: Recurrent::new(g, layout.recurrent, role),
            last_layer: Cell::new(None),
            head_input: Cell::new(None),
        })
    }

    /// The layers, in order.
    pub(crate) fn layers(&self) -> impl Iterator<Item = Layer<'_, 'g>> {
        let layers = self.config.layers.iter().enumerate();
        layers.map(|(index, &config)| Layer { model: self, index, config })
    }

    /// Each token's row of the embedding table.
    pub fn embeddings(&self) -> Result<Value<'g>, Error> {
        self.embeddings_with(|rows| rows)
    }

    /// The same after a change, which does not apply to the rows of images.
    pub(crate) fn embeddings_with(
        &self,
        change: impl Fn(Value<'g>) -> Value<'g>,
    ) -> Result<Value<'g>, Error> {
        let shape = [self.config.vocabulary, self.config.width];
        let text = change(self.constant("token_embd.weight", &shape)?.gather(self.rows.tokens));
        let has_images = self.layout.sight.is_some() && self.role == Role::Prompt;
        Ok(if has_images { self.rows.with_images(text) } else { text })
    }

    /// Each token's row of a table that nothing else reads, and so need not be on the device.
    pub fn lookup(&self, name: &str, width: usize) -> Result<Value<'g>, Error> {
        let table = self.tensor(&format!("{name}.weight"), &[self.config.vocabulary, width])?;
        Ok(match self.layout.tables_in_file {
            true => self.g.state(&table.name, Element::F32, Shape::new(Dim::TOKENS, &[width])),
            false => self.g.constant(table).gather(self.rows.tokens),
        })
    }

    /// The rows whose logits are wanted.
    pub fn output_rows(&self, x: Value<'g>) -> Value<'g> {
        self.outputs.map_or(x, |outputs| x.gather(outputs))
    }

    /// A vector of weights.
    pub fn gain(&self, name: &str, width: usize) -> Result<Value<'g>, Error> {
        self.constant(&format!("{name}.weight"), &[width])
    }

    /// RMS norm of the last axis, with a gain.
    pub fn norm(&self, name: &str, x: Value<'g>) -> Result<Value<'g>, Error> {
        Ok(x.rms_norm(self.config.epsilon) * self.gain(name, x.width())?)
    }

    /// Layer norm of the last axis, with a gain and a bias.
    pub fn layer_norm(&self, name: &str, x: Value<'g>) -> Result<Value<'g>, Error> {
        let centered = x - x.reduce(Reduction::Sum) / x.width() as f32;
        Ok(self.norm(name, centered)? + self.constant(&format!("{name}.bias"), &[x.width()])?)
    }

    /// A matrix of any height, which a file may hold as a vector if it has one row.
    pub fn matrix(&self, name: &str, width: usize) -> Result<Value<'g>, Error> {
        let name = format!("{name}.weight");
        let rows = self.gguf.tensor(&name).map_or(1, Tensor::rows);
        let tensor =
            self.tensor(&name, &[width]).or_else(|_| self.tensor(&name, &[rows, width]))?;
        Ok(self.g.constant(&tensor.shard(0..rows)))
    }

    /// A projection to `width`, with its scale and its bias if the file has those.
    pub fn linear(&self, name: &str, x: Value<'g>, width: usize) -> Result<Value<'g>, Error> {
        self.part_of_linear(name, x, 0..width, width)
    }

    /// The projection by some rows of a matrix that has `total`.
    fn part_of_linear(
        &self,
        name: &str,
        x: Value<'g>,
        rows: Range<usize>,
        total: usize,
    ) -> Result<Value<'g>, Error> {
        let is_whole = rows.len() == total;
        let weights = self.tensor(&format!("{name}.weight"), &[total, x.width()])?;
        let part = if is_whole { weights } else { &weights.shard(rows.clone()) };
        let mut projected = x.linear(self.g.constant(part));
        // NVFP4 has a scale for the whole matrix. One for each input is a gain, and the family's to apply.
        let scale = format!("{name}.scale");
        if self.gguf.tensor(&scale).is_some_and(|scale| scale.shape != [x.width()]) {
            projected = projected * self.g.constant(self.tensor(&scale, &[1])?);
        }
        Ok(match self.optional(&format!("{name}.bias"), &[total])? {
            Some(bias) if is_whole => projected + bias,
            Some(bias) => projected + bias.slice(0, rows),
            None => projected,
        })
    }

    /// The logits of the output rows: a norm, and a projection by the embedding table unless the
    /// file has another for it.
    pub fn head(&self, x: Value<'g>) -> Result<Value<'g>, Error> {
        self.head_after("output_norm", x)
    }

    /// The same, for a family whose last norm has another name.
    pub(crate) fn head_after(&self, norm: &str, x: Value<'g>) -> Result<Value<'g>, Error> {
        self.last_layer.set(Some(x.id));
        let hidden = self.norm(norm, self.output_rows(x))?;
        self.head_input.set(Some(hidden.id));
        self.linear(self.head_name(), hidden, self.config.vocabulary)
    }

    /// The result of the last layer, if the equations have come so far.
    pub fn last_layer(&self) -> Option<Value<'g>> {
        self.last_layer.get().map(|id| Value { builder: self.g, id })
    }

    /// What the head has projected, if the equations have come so far.
    pub fn head_input(&self) -> Option<Value<'g>> {
        self.head_input.get().map(|id| Value { builder: self.g, id })
    }

    fn head_name(&self) -> &'static str {
        if self.has("output.weight") { "output" } else { "token_embd" }
    }

    /// Whether the file has a tensor of this whole name.
    pub fn has(&self, name: &str) -> bool {
        self.gguf.tensor(name).is_some()
    }

    fn constant(&self, name: &str, shape: &[usize]) -> Result<Value<'g>, Error> {
        Ok(self.g.constant(self.tensor(name, shape)?))
    }

    /// A tensor, by its whole name, if the file has it.
    pub fn optional(&self, name: &str, shape: &[usize]) -> Result<Option<Value<'g>>, Error> {
        self.has(name).then(|| self.constant(name, shape)).transpose()
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<&'g Tensor, Error> {
        // After a mistake in the graph, the shapes asked for mean nothing.
        self.g.check()?;
        match self.gguf.tensor(name) {
            Some(tensor) if tensor.shape == shape => Ok(tensor),
            Some(tensor) => Err(Error::Malformed(format!(
                "{name} is {:?} and should be {shape:?}",
                tensor.shape
            ))),
            None => Err(Error::Malformed(format!("{name} is missing"))),
        }
    }
}
