//! Log-probabilities, of which only a few numbers for each row reach the host.

use whipcrack_core::expr::{Prim, Type};
use whipcrack_core::graph::{Dim, Element, Reduction, Shape, Value};

use super::filters::bounds;
use super::reduce_wide;
use super::settings::{Settings, Stage, Word};
use crate::LogProbabilities;
use crate::sampling::RULED_OUT;

/// The most of a row's likeliest tokens that the device lists.
pub(super) const MOST_RATED: usize = 20;

/// The floats in a row of [ratings](rate).
pub(crate) fn ratings_width(vocabulary: usize) -> usize {
    1 + 2 * MOST_RATED.min(vocabulary)
}

/// The state with each rated row's words: the log-probability of its pick, those of its likeliest
/// tokens, and then those tokens. The logits are all outputs', and the scores and picks the sampled rows'.
pub(super) fn rate<'g>(logits: Value<'g>, scores: Value<'g>, picks: Value<'g>) -> Value<'g> {
    let (g, count) = (logits.builder, MOST_RATED.min(logits.width()));
    let settings = Settings::of(g, Stage::Rate);
    let scores = || scores.gather(settings.ids(Word::Sampled));
    let bound = |n: usize| bounds(g).slice(1, n..n + 1).gather(settings.ids(Word::Sampled));
    let is_out =
        scores().zip(Prim::Less, bound(0)).zip(Prim::Or, bound(1).zip(Prim::Less, scores()));
    let tempered = ((scores() - bound(1)) * settings.float(Word::InverseTemperature))
        .zip(Prim::Max, -RULED_OUT);
    let x = settings
        .flag(Word::PostSampling)
        .select(is_out.select(-RULED_OUT, tempered), logits.gather(settings.ids(Word::Output)));

    let sorted = x.largest(count);
    let best = || sorted.slice(1, 0..1);
    let total = reduce_wide((x - best()).map(Prim::Exp), Reduction::Sum);
    let chosen = x.take_along(settings.column(Word::Sampled, picks));
    let logarithms = chosen.concat(sorted, 1) - best() - total.map(Prim::Log);

    // Each rank looks for the first token that has its value.
    let ranks = Dim::RATED.times(count);
    let matches =
        x.gather(g.iota(ranks) / count).zip(Prim::Equal, sorted.reshape(Shape::new(ranks, &[1])));
    let tokens = matches.cast(Type::F32).argmax().reshape(sorted.shape()).cast(Type::F32);
    let row = logarithms.concat(tokens, 1);
    g.state("ratings", Element::F32, row.shape()).assign(row)
}

impl LogProbabilities {
    /// From a row of [ratings](rate), unless some of the tokens tie, which the device cannot tell apart.
    pub(crate) fn of_ratings(row: &[f32], count: usize, post_sampling: bool) -> Option<Self> {
        let (logarithms, tokens) = row[1..].split_at(row.len() / 2);
        let all = tokens.iter().map(|&token| token as u32).zip(logarithms.iter().copied());
        let is_possible = |(_, logarithm): &(u32, f32)| !post_sampling || logarithm.exp() > 0.0;
        let likeliest = Vec::from_iter(all.take(count).filter(is_possible));
        likeliest
            .windows(2)
            .all(|pair| pair[0].0 != pair[1].0)
            .then_some(Self { chosen: row[0], likeliest })
    }
}
