//! The graph of one step: what families build on, and what surrounds their equations.

mod config;
mod rope;
mod sampler;

pub(crate) use config::Config;
pub(crate) use rope::RopeTable;
use whipcrack_core::graph::{Attention, Builder, Dim, Element, Graph, Op, PAGE, Shape, Value};
use whipcrack_core::plan::Role;

use crate::{Error, Model};

/// The names of the state that the host writes and reads.
pub(crate) mod state {
    /// Each row's token. A decode step leaves its picks here.
    pub const TOKENS: &str = "tokens";
    /// Each row's position. A decode step advances them.
    pub const POSITIONS: &str = "positions";
    /// Each row's sequence.
    pub const SEQUENCES: &str = "sequences";
    /// The rows of a prompt whose logits are wanted, in order.
    pub const OUTPUTS: &str = "outputs";
    /// Each sequence's pages.
    pub const PAGES: &str = "pages";
    /// Each sequence's temperature.
    pub const TEMPERATURES: &str = "temperatures";
    /// Each sequence's seed.
    pub const SEEDS: &str = "seeds";
    /// The logits of the output rows.
    pub const LOGITS: &str = "logits";
}

/// The size of a KV cache, and the rotations for its positions.
pub(crate) struct Cache {
    pub pages: usize,
    pub sequences: usize,
    pub rope: RopeTable,
}

/// The graph that takes a batch of tokens to the next ones. A decode step feeds its picks back, so
/// that it can be replayed with no word from the host.
pub(crate) fn graph(model: &Model, cache: &Cache, role: Role) -> Result<Graph, Error> {
    let g = &Builder::default();
    let ids = |name: &str, rows: Dim| g.state(name, Element::U32, Shape::new(rows, &[]));
    let [tokens, positions, sequences] =
        [state::TOKENS, state::POSITIONS, state::SEQUENCES].map(|name| ids(name, Dim::Tokens));
    let outputs = (role == Role::Prompt).then(|| ids(state::OUTPUTS, Dim::Outputs));
    let pages = g.state(state::PAGES, Element::U32, Shape::fixed(&[cache.sequences, cache.pages]));
    let page = pages
        .reshape(Shape::fixed(&[cache.sequences * cache.pages]))
        .gather(sequences * cache.pages + positions / PAGE);
    let cells = page * PAGE + positions % PAGE;
    let forward = Forward { g, model, cache, tokens, positions, sequences, outputs, pages, cells };

    let logits = (model.family.forward)(&forward)?;
    let logits = g.state(state::LOGITS, Element::F32, logits.shape()).assign(logits);
    let setting = |name: &str, element: Element| {
        g.state(name, element, Shape::fixed(&[cache.sequences]))
            .gather(forward.output_rows(sequences))
    };
    let (temperatures, seeds) =
        (setting(state::TEMPERATURES, Element::F32), setting(state::SEEDS, Element::U32));
    let picks = sampler::pick(g, logits, temperatures, seeds, forward.output_rows(positions));
    let result = match role {
        Role::Prompt => ids("picks", Dim::Outputs).assign(picks),
        Role::Decode => {
            let result = tokens.assign(picks);
            positions.assign(positions + 1_u32);
            result
        }
    };
    Ok(g.finish(Some(result))?)
}

/// What a family's equations are written in terms of. Every tensor is checked against the shape
/// that the equations expect.
pub(crate) struct Forward<'g> {
    g: &'g Builder,
    model: &'g Model,
    cache: &'g Cache,
    tokens: Value<'g>,
    positions: Value<'g>,
    sequences: Value<'g>,
    outputs: Option<Value<'g>>,
    pages: Value<'g>,
    /// Where each row's keys and values go.
    cells: Value<'g>,
}

/// One layer of a [`Forward`].
pub(crate) struct Layer<'f, 'g> {
    model: &'f Forward<'g>,
    index: usize,
}

/// A layer's keys and values, the batch's own included.
#[derive(Clone, Copy)]
pub(crate) struct KeysAndValues<'g>([Value<'g>; 2]);

impl<'g> Forward<'g> {
    pub fn layers(&self) -> impl Iterator<Item = Layer<'_, 'g>> {
        (0..self.model.config.layers).map(|index| Layer { model: self, index })
    }

    pub fn embeddings(&self) -> Result<Value<'g>, Error> {
        let config = &self.model.config;
        Ok(self
            .tensor("token_embd.weight", &[config.vocabulary, config.width])?
            .gather(self.tokens))
    }

    /// Each row's cosines and sines, for [`Value::rope`].
    pub fn rope_turns(&self) -> Value<'g> {
        self.g.constant(self.cache.rope.tensor()).gather(self.positions)
    }

    /// The rows whose logits are wanted.
    pub fn output_rows(&self, x: Value<'g>) -> Value<'g> {
        self.outputs.map_or(x, |outputs| x.gather(outputs))
    }

    /// RMS norm with a gain.
    pub fn norm(&self, name: &str, x: Value<'g>) -> Result<Value<'g>, Error> {
        Ok(x.rms_norm(self.model.config.epsilon)
            * self.tensor(&format!("{name}.weight"), &[x.width()])?)
    }

    /// A projection to `width`, with its bias if the file has one.
    pub fn linear(&self, name: &str, x: Value<'g>, width: usize) -> Result<Value<'g>, Error> {
        let product = x.linear(self.tensor(&format!("{name}.weight"), &[width, x.width()])?);
        let bias = format!("{name}.bias");
        Ok(if self.has(&bias) { product + self.tensor(&bias, &[width])? } else { product })
    }

    /// The projection to logits, which is the embedding table unless the file has its own.
    pub fn head(&self, x: Value<'g>) -> Result<Value<'g>, Error> {
        let name = if self.has("output.weight") { "output" } else { "token_embd" };
        self.linear(name, x, self.model.config.vocabulary)
    }

    fn has(&self, name: &str) -> bool {
        self.model.gguf.tensor(name).is_some()
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Value<'g>, Error> {
        // After a mistake in the graph, the shapes asked for mean nothing.
        self.g.check()?;
        match self.model.gguf.tensor(name) {
            Some(tensor) if tensor.shape == shape => Ok(self.g.constant(tensor)),
            Some(tensor) => Err(Error::Malformed(format!(
                "{name} is {:?} and should be {shape:?}",
                tensor.shape
            ))),
            None => Err(Error::Malformed(format!("{name} is missing"))),
        }
    }
}

impl<'g> Layer<'_, 'g> {
    pub fn config(&self) -> &'g Config {
        &self.model.model.config
    }

    /// See [`Forward::norm`].
    pub fn norm(&self, name: &str, x: Value<'g>) -> Result<Value<'g>, Error> {
        self.model.norm(&self.name(name), x)
    }

    /// See [`Forward::linear`].
    pub fn linear(&self, name: &str, x: Value<'g>, width: usize) -> Result<Value<'g>, Error> {
        self.model.linear(&self.name(name), x, width)
    }

    /// Adds the batch's `[tokens, heads, size]` keys and values to this layer's cache.
    pub fn cache(&self, keys: Value<'g>, values: Value<'g>) -> KeysAndValues<'g> {
        let Forward { g, cache, cells, .. } = *self.model;
        KeysAndValues([("keys", keys), ("values", values)].map(|(name, new)| {
            let shape =
                Shape::new(Dim::Fixed(cache.pages * PAGE), &[self.config().kv_heads, new.width()]);
            g.state(self.name(name), Element::F16, shape).scatter(cells, new)
        }))
    }

    pub fn attend(&self, queries: Value<'g>, cache: KeysAndValues<'g>, scale: f32) -> Value<'g> {
        let Forward { g, pages, sequences, positions, .. } = *self.model;
        let [keys, values] = cache.0.map(|state| state.id);
        let [queries, pages, sequences, positions] =
            [queries, pages, sequences, positions].map(|value| value.id);
        g.push(Op::Attention(Attention {
            queries,
            keys,
            values,
            pages,
            sequences,
            positions,
            scale,
            window: None,
        }))
    }

    fn name(&self, name: &str) -> String {
        format!("blk.{}.{name}", self.index)
    }
}
