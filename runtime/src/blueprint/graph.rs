//! The graph of one run: a model's equations, and the choice of the next tokens.

use whipcrack_core::expr::Prim;
use whipcrack_core::graph::{Builder, Dim, Element, Graph, Shape, Value};
use whipcrack_core::tensor::Tensor;
use whipcrack_models::forward::{Forward, Layout, Rows, state};

use super::Packing;
use super::mtp::Mtp;
use crate::model::Equations;
use crate::sampling::RULED_OUT;
use crate::sampling::device::Sampler;
use crate::{Error, Model, Pooling, Role};

/// The graph that takes a batch of tokens to the next ones. A decode step feeds its picks back, so
/// that it can be replayed with no word from the host.
pub(super) fn step(
    model: &Model,
    layout: &Layout,
    role: Role,
    mtp: Option<Mtp>,
) -> Result<Graph, Error> {
    let g = &Builder::default();
    let written @ Rows { positions, .. } = Rows::from_host(g);
    let tokens = mtp
        .filter(|_| role == Role::Decode)
        .map_or(written.tokens, |mtp| mtp.resolve(written.tokens));
    let forward =
        Forward::new((&model.gguf, &model.config), layout, role, Rows { tokens, ..written })?;
    let logits = without_suppressed(model, equations(model, &forward)?)?;
    let logits = g.state(state::LOGITS, Element::F32, logits.shape()).assign(logits);

    let advance = || positions.assign(positions + 1_u32);
    let (picks, next_positions) = match role {
        Role::Prompt => {
            let picks = g.state("picks", Element::U32, Shape::new(Dim::OUTPUTS, &[]));
            (picks, forward.output_rows(positions) + 1_u32)
        }
        // The block still needs the rows' own positions.
        Role::Decode if mtp.is_some() => (written.tokens, positions + 1_u32),
        Role::Decode => (written.tokens, advance()),
    };
    let sampler = Sampler::new(g, layout.sequences);
    let scores = sampler.adjust(logits, forward.output_rows(tokens));
    let greedy = picks.assign(logits.argmax());
    let drawn = sampler.draw(scores, next_positions);
    let result = greedy.scatter(sampler.rows(), drawn);
    let ratings = sampler.rate(logits, scores, drawn);
    if let Some(mtp) = mtp {
        mtp.follow(&forward, result)?;
        (role == Role::Decode).then(advance);
    }
    adapted(model, g.finish([result, ratings])?)
}

/// The graph that takes the tokens of some texts to sums of their vectors, or of a reranker's scores.
pub(super) fn embedding(model: &Model, layout: &Layout, packing: Packing) -> Result<Graph, Error> {
    let g = &Builder::default();
    let file = (&*model.gguf, &model.config);
    let forward = Forward::new(file, layout, Role::Prompt, Rows::from_host(g))?;
    let result = equations(model, &forward)?;
    let hidden =
        if model.is_tapped { forward.last_layer() } else { forward.head_input() }.unwrap_or(result);
    let rows = if packing.pooling == Pooling::Rank { forward.classify(hidden)? } else { hidden };
    let rows = g.state(state::HIDDEN, Element::F32, rows.shape()).assign(rows);

    let spans = g.state(Packing::SPANS, Element::U32, Shape::new(Dim::OUTPUTS, &[2]));
    let [first, len] = [0, 1].map(|word| move || spans.slice(1, word..word + 1));
    let row =
        |n: usize| rows.gather((first() + (len() - 1_u32).zip(Prim::Min, n)).reshape_rows(&[]));
    let term = |n: usize| len().zip(Prim::Less, n + 1).select(0.0, row(n));
    let sums = (1..packing.pooled_rows()).fold(row(0), |sum, n| sum + term(n));
    adapted(model, g.finish(Some(g.state("pooled", Element::F32, sums.shape()).assign(sums)))?)
}

fn equations<'g>(model: &Model, forward: &Forward<'g>) -> Result<Value<'g>, Error> {
    match &model.equations {
        Equations::Family(family) => (family.forward)(forward),
        Equations::Defined(definition) => definition.logits(forward),
    }
}

fn adapted(model: &Model, graph: Graph) -> Result<Graph, Error> {
    model.adapters.iter().try_fold(graph, |graph, adapter| adapter.apply(&graph))
}

/// Rules out the tokens that the file says must never be picked, such as those that stand for images.
fn without_suppressed<'g>(model: &Model, logits: Value<'g>) -> Result<Value<'g>, Error> {
    let listed = model.metadata().optional::<&[i32]>("tokenizer.ggml.suppress_tokens")?;
    let Some(tokens @ [_, ..]) = listed else { return Ok(logits) };
    let mut bias = vec![0.0; logits.width()];
    for &token in tokens {
        if let Some(bias) = bias.get_mut(token as usize) {
            *bias = -RULED_OUT;
        }
    }
    Ok(logits + logits.builder.constant(&Tensor::from_f32("suppressed", &[bias.len()], &bias)))
}
