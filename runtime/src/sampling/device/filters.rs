//! The floor and the ceiling that a row's filters set on its scores.

use whipcrack_core::expr::{Prim, Type};
use whipcrack_core::graph::{Builder, Dim, Element, Reduction, Shape, Value};

use super::noise::uniform;
use super::reduce_wide;
use super::settings::{Settings, Stage, Word};
use crate::sampling::XTC_TOKEN;

/// Top-p counts probabilities in integers, whose sum is about this.
const CERTAINTY: f32 = (1_u32 << 31) as f32;

/// The floor of a sampled row, from its largest scores in order, if the filters keep no more than
/// those or min-p is the only one.
pub(super) fn near_floor<'g>(settings: Settings<'g>, sorted: Value<'g>) -> Value<'g> {
    let count = sorted.width();
    let (best, rank) = (|| sorted.slice(1, 0..1), || sorted.builder.iota(Dim::Fixed(count)));
    let in_top_k = || rank().zip(Prim::Less, settings.word(Word::TopK));

    // Top-p keeps a rank if the weights before it fall short of their share of all.
    let weights = in_top_k().select((sorted - best()).map(Prim::Exp), 0.0);
    let before = rank().zip(Prim::Less, rank().reshape(Shape::fixed(&[count, 1])));
    let part = before.map(Prim::Cast(Type::F32)) - settings.float(Word::TopP).reshape_rows(&[1, 1]);
    let excess = (weights.reshape_rows(&[1, count]) * part).reduce(Reduction::Sum);
    let kept = in_top_k().zip(Prim::And, excess.reshape_rows(&[count]).zip(Prim::Less, 0.0));

    let lowest = kept.select(sorted, best()).map(Prim::Neg).reduce(Reduction::Max).map(Prim::Neg);
    let by_rank = settings.word(Word::TopK).zip(Prim::Equal, 0_u32).select(f32::MIN, lowest);
    by_rank.zip(Prim::Max, best() - settings.float(Word::MinPGap))
}

/// The floor and the ceiling of each sampled row that has been [filtered](filter).
pub(super) fn bounds(g: &Builder) -> Value<'_> {
    g.state("bounds", Element::F32, Shape::new(Dim::SAMPLED, &[2]))
}

/// Sets the [`bounds`] of the rows of [`Stage::Filter`]. The scores, the largest of them in
/// order, and their [`near_floor`] are those of all sampled rows.
pub(super) fn filter<'g>(
    scores: Value<'g>,
    sorted: Value<'g>,
    near_floor: Value<'g>,
    positions: Value<'g>,
) {
    let settings = Settings::of(scores.builder, Stage::Filter);
    let scores = scores.gather(settings.ids(Word::Sampled));
    let best = || sorted.slice(1, 0..1).gather(settings.ids(Word::Sampled));
    let weights = |floor: Value<'g>| {
        scores.zip(Prim::Less, floor).select(0.0, (scores - best()).map(Prim::Exp))
    };

    // A cutoff whose goal is zero reads nothing.
    let if_far = |goal: Value<'g>| settings.flag(Word::ReachesFar).select(goal, 0_u32);
    let by_rank = scores.cutoff(1_u32, if_far(settings.word(Word::TopK)));
    let total = reduce_wide(weights(by_rank), Reduction::Sum);
    let shares = (weights(by_rank) / total * CERTAINTY + 0.5).cast(Type::U32);
    let goal = (settings.float(Word::TopP) * CERTAINTY).cast(Type::U32).zip(Prim::Max, 1_u32);
    let goal = settings.float(Word::TopP).zip(Prim::Less, 1.0).select(goal, 0_u32);
    let by_share = scores.cutoff(shares, if_far(goal));
    let far_floor =
        by_rank.zip(Prim::Max, by_share).zip(Prim::Max, best() - settings.float(Word::MinPGap));
    let near_floor = near_floor.gather(settings.ids(Word::Sampled));
    let floor = settings.flag(Word::ReachesFar).select(far_floor, near_floor);

    // A banned token never reaches XTC's threshold, even one of zero.
    let least = settings.float(Word::XtcThreshold) * reduce_wide(weights(floor), Reduction::Sum);
    let is_short = weights(floor).zip(Prim::Less, least.zip(Prim::Max, f32::MIN_POSITIVE));
    let lowest = -reduce_wide(-is_short.select(best(), scores), Reduction::Max);
    let coin =
        uniform(settings.word(Word::Seed), settings.column(Word::Output, positions), XTC_TOKEN);
    let ceiling = coin.zip(Prim::Less, settings.float(Word::XtcProbability)).select(lowest, best());
    bounds(scores.builder).scatter(settings.ids(Word::Sampled), floor.concat(ceiling, 1));
}
