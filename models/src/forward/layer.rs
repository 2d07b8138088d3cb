//! The terms of one layer's equations.

use std::ops::Deref;

use whipcrack_core::graph::{Dim, MAX_SLOTS, Pairing, Shape, Value};

use super::keys::unsupported;
use super::{Cache, DeltaInputs, Forward, LayerConfig, Paging, Side, StateKind, state};
use whipcrack_core::Error;

/// One layer of a [`Forward`]. Its tensors go by their names within the layer.
pub struct Layer<'f, 'g> {
    /// The whole.
    pub model: &'f Forward<'g>,
    /// Its place among the layers.
    pub index: usize,
    pub(super) config: LayerConfig,
}

impl Deref for Layer<'_, '_> {
    type Target = LayerConfig;

    fn deref(&self) -> &LayerConfig {
        &self.config
    }
}

impl<'g> Layer<'_, 'g> {
    /// Whether the file has weights of this name.
    pub(crate) fn has(&self, name: &str) -> bool {
        self.model.has(&format!("{}.weight", self.name(name)))
    }

    /// A tensor whose name is given whole, with its suffix if it has one.
    pub(crate) fn parameter(&self, name: &str, shape: &[usize]) -> Result<Value<'g>, Error> {
        self.model.constant(&self.name(name), shape)
    }

    /// The same, if the file has it.
    pub(crate) fn optional(&self, name: &str, shape: &[usize]) -> Result<Option<Value<'g>>, Error> {
        self.model.optional(&self.name(name), shape)
    }

    /// See [`Forward::gain`].
    pub(crate) fn gain(&self, name: &str, width: usize) -> Result<Value<'g>, Error> {
        self.model.gain(&self.name(name), width)
    }

    /// See [`Forward::norm`].
    pub(crate) fn norm(&self, name: &str, x: Value<'g>) -> Result<Value<'g>, Error> {
        self.model.norm(&self.name(name), x)
    }

    /// See [`Forward::layer_norm`].
    pub(crate) fn layer_norm(&self, name: &str, x: Value<'g>) -> Result<Value<'g>, Error> {
        self.model.layer_norm(&self.name(name), x)
    }

    /// See [`Forward::linear`].
    pub(crate) fn linear(
        &self,
        name: &str,
        x: Value<'g>,
        width: usize,
    ) -> Result<Value<'g>, Error> {
        self.model.linear(&self.name(name), x, width)
    }

    /// Projections of one input, each with its name and width, which a file may hold as the rows of
    /// one `fused` matrix instead.
    pub(crate) fn linears<const N: usize>(
        &self,
        fused: &str,
        x: Value<'g>,
        parts: [(&str, usize); N],
    ) -> Result<[Value<'g>; N], Error> {
        let mut projections = [x; N];
        for (n, projection) in projections.iter_mut().enumerate() {
            *projection = self.one_of(fused, x, &parts, n)?;
        }
        Ok(projections)
    }

    /// Just the n-th of those.
    fn one_of(
        &self,
        fused: &str,
        x: Value<'g>,
        parts: &[(&str, usize)],
        n: usize,
    ) -> Result<Value<'g>, Error> {
        let rows = |parts: &[(&str, usize)]| parts.iter().map(|(_, width)| width).sum::<usize>();
        let own = rows(&parts[..n])..rows(&parts[..=n]);
        match self.has(fused) {
            true => self.model.part_of_linear(&self.name(fused), x, own, rows(parts)),
            false => self.linear(parts[n].0, x, own.len()),
        }
    }

    /// The projection to `[tokens, heads, size]` queries.
    pub(crate) fn queries(&self, x: Value<'g>) -> Result<Value<'g>, Error> {
        self.heads(x, 0)
    }

    /// The projection to `[tokens, kv_heads, size]` keys.
    pub(crate) fn keys(&self, x: Value<'g>) -> Result<Value<'g>, Error> {
        self.heads(x, 1)
    }

    /// The projection to `[tokens, kv_heads, size]` values.
    pub(crate) fn values(&self, x: Value<'g>) -> Result<Value<'g>, Error> {
        self.heads(x, 2)
    }

    /// Projects each head of `[tokens, heads, _]` to `size`, by a matrix of its own.
    pub(crate) fn by_head(
        &self,
        name: &str,
        x: Value<'g>,
        size: usize,
    ) -> Result<Value<'g>, Error> {
        let heads = self.model.config.heads;
        if heads > MAX_SLOTS {
            return Err(unsupported(&format!("latent attention with over {MAX_SLOTS} heads")));
        }
        let matrices = self.parameter(&format!("{name}.weight"), &[heads, size, x.width()])?;
        let ids = self.model.g.iota(Dim::Fixed(heads)).expand(Shape::new(x.rows(), &[heads]));
        Ok(x.indexed_linear(matrices, ids, 0..size))
    }

    /// The projection from attention's heads back to the model's width.
    pub(crate) fn output(&self, heads: Value<'g>) -> Result<Value<'g>, Error> {
        let joined = heads.reshape_rows(&[heads.shape().as_matrix().1]);
        self.linear("attn_output", joined, self.model.config.width)
    }

    /// The feed-forward network `down(activation(gate x) * up x)`.
    pub(crate) fn glu(
        &self,
        x: Value<'g>,
        activation: fn(Value<'g>) -> Value<'g>,
    ) -> Result<Value<'g>, Error> {
        self.named_glu("", self.ffn, x, activation)
    }

    /// The same with a width of its own, from the tensors whose names end in `suffix`.
    pub(super) fn named_glu(
        &self,
        suffix: &str,
        ffn: usize,
        x: Value<'g>,
        activation: fn(Value<'g>) -> Value<'g>,
    ) -> Result<Value<'g>, Error> {
        let [gate, up] = ["gate", "up"].map(|name| format!("ffn_{name}{suffix}"));
        // A file with no gate matrix has the gate's rows first in the up projection.
        let fused = if self.has(&gate) { "" } else { &up };
        let [gate, up] = self.linears(fused, x, [(&gate, ffn), (&up, ffn)])?;
        self.linear(&format!("ffn_down{suffix}"), activation(gate) * up, self.model.config.width)
    }

    /// `[tokens, 1]`: each token's dot product with a vector, which a file may hold as one row.
    pub(crate) fn dot(&self, name: &str, x: Value<'g>) -> Result<Value<'g>, Error> {
        let name = format!("{}.weight", self.name(name));
        let vector = self
            .model
            .tensor(&name, &[1, x.width()])
            .or_else(|_| self.model.tensor(&name, &[x.width()]))?;
        Ok(x.linear(self.model.g.constant(&vector.shard(0..1))))
    }

    /// Rotates heads by their tokens' positions.
    pub(crate) fn rope(&self, heads: Value<'g>, pairing: Pairing) -> Value<'g> {
        heads.rope(self.paging().rope, pairing)
    }

    /// Adds the batch's keys and values to this layer's cache.
    pub(crate) fn cache(&self, keys: Value<'g>, values: Value<'g>) -> Cache<'g> {
        let (paging, layout) = (self.paging(), self.model.layout);
        Cache {
            keys: paging.store(self.name("keys"), Side::Keys, layout.key_type, self.kv_heads, keys),
            values: paging.store(
                self.name("values"),
                Side::Values,
                layout.value_type,
                self.kv_heads,
                values,
            ),
            paging,
            sinks: None,
            cap: None,
        }
    }

    /// The same for keys that are their own values, and so are stored once.
    pub(crate) fn latent_cache(&self, keys: Value<'g>) -> Cache<'g> {
        let (paging, layout) = (self.paging(), self.model.layout);
        let keys =
            paging.store(self.name("keys"), Side::Keys, layout.key_type, self.kv_heads, keys);
        Cache { paging, keys, values: keys, sinks: None, cap: None }
    }

    /// A causal convolution of each channel, over this layer's latest inputs.
    pub(crate) fn convolve(
        &self,
        name: &str,
        x: Value<'g>,
        taps: usize,
    ) -> Result<Value<'g>, Error> {
        let weights = self.parameter(&format!("{name}.weight"), &[x.width(), taps])?;
        Ok(self.model.recurrent.convolve(&self.name(""), x, weights))
    }

    /// The gated delta rule, on this layer's recurrent state.
    pub(crate) fn delta_rule(&self, inputs: DeltaInputs<'g>) -> Value<'g> {
        self.model.recurrent.delta_rule(&self.name(""), inputs)
    }

    /// The n-th of the queries, the keys and the values.
    fn heads(&self, x: Value<'g>, n: usize) -> Result<Value<'g>, Error> {
        let (heads, size) = (self.model.config.heads, self.head_size);
        let parts = [("attn_q", heads), ("attn_k", self.kv_heads), ("attn_v", self.kv_heads)];
        let widths = parts.map(|(name, heads)| (name, heads * size));
        Ok(self.one_of("attn_qkv", x, &widths, n)?.reshape_rows(&[parts[n].1, size]))
    }

    fn paging(&self) -> Paging<'g> {
        self.model
            .windowed
            .filter(|_| self.state == StateKind::Windowed)
            .unwrap_or(self.model.paged)
    }

    pub(super) fn name(&self, name: &str) -> String {
        format!("{}{}.{name}", state::OF_LAYER, self.index)
    }
}
