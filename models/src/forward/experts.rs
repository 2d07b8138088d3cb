//! A mixture of experts: each token takes a weighted sum of the few feed-forward networks that a
//! router picks for it.

use whipcrack_core::Error;
use whipcrack_core::expr::Prim;
use whipcrack_core::graph::{Element, MAX_EXPERTS, MAX_SLOTS, PAGE, Shape, Value};

use super::{Keys, Layer, state};

/// The sizes of a model's mixtures.
#[derive(Clone, Copy, Debug)]
pub struct Experts {
    /// The experts in a layer.
    pub count: usize,
    /// Those that a token uses.
    pub used: usize,
    /// The width of each one's feed-forward network.
    pub ffn: usize,
}

impl Experts {
    /// What a file states, if it has experts.
    pub(super) fn read(keys: Keys) -> Result<Option<Self>, Error> {
        if keys.optional_size("expert_count")?.is_none() {
            return Ok(None);
        }
        let count = keys.size_up_to("expert_count", MAX_EXPERTS)?;
        let used = keys.size_up_to("expert_used_count", count.min(MAX_SLOTS))?;
        let own = keys.optional_size("expert_feed_forward_length")?;
        let ffn = own.map_or_else(|| keys.size("feed_forward_length", None), Ok)?;
        Ok(Some(Self { count, used, ffn }))
    }
}

/// A router's choice for each token.
#[derive(Clone, Copy)]
pub struct Route<'g> {
    /// `[tokens, used]`: the experts, from the highest score down.
    pub ids: Value<'g>,
    /// `[tokens, used]`: what each counts for.
    pub weights: Value<'g>,
}

impl<'g> Layer<'_, 'g> {
    /// The layer's experts. Its family's equations need some.
    pub(crate) fn experts(&self) -> Result<Experts, Error> {
        let missing = || self.model.keys.malformed("expert_count", "missing or zero");
        self.model.config.experts.ok_or_else(missing)
    }

    /// The router's score for each expert.
    pub(crate) fn scores(&self, x: Value<'g>) -> Result<Value<'g>, Error> {
        self.linear("ffn_gate_inp", x, self.experts()?.count)
    }

    /// The experts with the highest scores.
    pub(crate) fn pick(&self, scores: Value<'g>) -> Result<Value<'g>, Error> {
        let picks = scores.top_k(self.experts()?.used);
        Ok(if self.model.layout.traces_routes { self.trace(scores, picks) } else { picks })
    }

    /// Those experts, weighted by the softmax of their scores.
    pub(crate) fn route(&self, scores: Value<'g>) -> Result<Route<'g>, Error> {
        let ids = self.pick(scores)?;
        Ok(Route { ids, weights: scores.take_along(ids).softmax() })
    }

    /// The usual mixture: SwiGLU experts, routed by their own input.
    pub(crate) fn moe(&self, x: Value<'g>) -> Result<Value<'g>, Error> {
        self.mixture(x, self.route(self.scores(x)?)?, |gate, up| gate.silu() * up)
    }

    /// `Σ weight * down(glu(gate x, up x))` over a route's experts, with the scales and biases that the
    /// file has. The weights are applied before `down`, so that its matmul can sum the experts.
    pub(crate) fn mixture(
        &self,
        x: Value<'g>,
        Route { ids, weights }: Route<'g>,
        glu: fn(Value<'g>, Value<'g>) -> Value<'g>,
    ) -> Result<Value<'g>, Error> {
        let (Experts { count, used, ffn }, width) = (self.experts()?, x.width());
        let scales = |name: &str| -> Result<Option<Value<'g>>, Error> {
            Ok(self.optional(&format!("{name}.scale"), &[count])?.map(|all| all.gather(ids)))
        };
        let scaled = scales("ffn_down_exps")?.map_or(weights, |scales| weights * scales);
        let project = |name: &str, rows: usize, first: usize| -> Result<Value<'g>, Error> {
            let (matrices, bias) = self.stack(name, [rows, width])?;
            let projected = x.indexed_linear(matrices, ids, first..first + ffn);
            let projected =
                scales(name)?.map_or(projected, |it| projected * it.reshape_rows(&[used, 1]));
            let bias = bias.map(|bias| bias.gather(ids).slice(2, first..first + ffn));
            Ok(bias.map_or(projected, |bias| projected + bias))
        };
        let [gate, up] = match self.has("ffn_gate_up_exps") {
            true => [0, ffn].map(|first| project("ffn_gate_up_exps", 2 * ffn, first)),
            false => ["ffn_gate_exps", "ffn_up_exps"].map(|name| project(name, ffn, 0)),
        };
        let [weights, scaled] = [weights, scaled].map(|it| it.reshape_rows(&[used, 1]));
        let (down, bias) = self.stack("ffn_down_exps", [width, ffn])?;
        let sum = (glu(gate?, up?) * scaled).summed_linear(down, ids);
        let Some(biases) = bias.map(|bias| bias.gather(ids) * weights) else { return Ok(sum) };
        let of_slot = |slot: usize| biases.slice(1, slot..slot + 1).reshape_rows(&[width]);
        Ok(sum + (1..used).fold(of_slot(0), |all, slot| all + of_slot(slot)))
    }

    /// The SwiGLU expert that every token uses, if the file has one.
    pub(crate) fn shared_expert(&self, x: Value<'g>) -> Result<Option<Value<'g>>, Error> {
        let (keys, each) = (self.model.keys, self.experts()?.ffn);
        let joined = keys.optional_size("expert_shared_count")?.map(|count| count * each);
        let ffn = keys.optional_size("expert_shared_feed_forward_length")?.or(joined);
        ffn.map(|ffn| self.named_glu("_shexp", ffn, x, Value::silu)).transpose()
    }

    /// Records a router's choice, and gives the one that the host has imposed, if it has.
    fn trace(&self, scores: Value<'g>, picks: Value<'g>) -> Value<'g> {
        let (positions, context) =
            (self.model.rows.positions, self.model.layout.paged.pages * PAGE);
        let table = |name: &str, like: Value| {
            let shape = Shape::fixed(&[context, like.width()]);
            self.model.g.state(self.name(name), Element::Word(like.ty()), shape)
        };
        let [of_scores, of_picks, imposed] = state::ROUTE;
        table(of_scores, scores).scatter(positions, scores);
        table(of_picks, picks).scatter(positions, picks);
        let imposed = table(imposed, picks).gather(positions);
        imposed.zip(Prim::Equal, 0_u32).select(picks, imposed - 1_u32)
    }

    /// Each expert's matrix of this shape, and its bias if the file has those.
    fn stack(
        &self,
        name: &str,
        [rows, width]: [usize; 2],
    ) -> Result<(Value<'g>, Option<Value<'g>>), Error> {
        let count = self.experts()?.count;
        let matrices = self.parameter(&format!("{name}.weight"), &[count, rows, width])?;
        Ok((matrices, self.optional(&format!("{name}.bias"), &[count, rows])?))
    }
}
