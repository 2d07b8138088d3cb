//! The sampler on the host, for what needs a whole row of logits there: a grammar's second draw, and
//! the log-probabilities that the device leaves out.

use super::log_probabilities::{LogProbabilities, likelier};
use super::{BELOW_ONE, MIXING, STRIDES, Sampling, XTC_TOKEN};

/// An upper bound on ln 2 that leaves room for rounding.
const ABOVE_LN_2: f32 = 0.7;
/// Top-p adds up scores in bands, by how far they lie below the best. The last takes all that is left.
const BANDS: usize = 2048;
const BANDS_PER_UNIT: f32 = 64.0;

impl Sampling {
    /// Draws the token to follow `tokens` from their last logits, as the device does.
    #[doc(hidden)]
    pub fn draw(&self, logits: &[f32], tokens: &[u32]) -> u32 {
        let mut best: Option<(u32, f32)> = None;
        for (token, score) in self.kept(logits, tokens) {
            let bits = self.hash(tokens, token);
            // The noise is below -ln(uniform), which spares most tokens its two logarithms.
            let most = (bits.leading_zeros() + 1) as f32 * ABOVE_LN_2;
            if best.is_none_or(|(_, noisy)| score + self.temperature * most >= noisy) {
                let drawn = (token, score + self.temperature * gumbel(uniform(bits)));
                best = best.into_iter().chain([drawn]).min_by(likelier);
            }
        }
        best.map_or(0, |(token, _)| token)
    }

    /// The log-probabilities of the token that follows `tokens`, and of the `count` likeliest.
    pub(crate) fn rate(
        &self,
        logits: &[f32],
        tokens: &[u32],
        (chosen, count): (u32, usize),
    ) -> LogProbabilities {
        if !self.post_sampling {
            return LogProbabilities::new(logits, chosen, count);
        }
        let kept = Vec::from_iter(self.kept(logits, tokens));
        let best = kept.iter().map(|&(_, score)| score).fold(f32::MIN, f32::max);
        let mut tempered = vec![f32::NEG_INFINITY; logits.len()];
        for (token, score) in kept {
            tempered[token as usize] = (score - best) / self.temperature.max(f32::MIN_POSITIVE);
        }
        let mut rated = LogProbabilities::new(&tempered, chosen, count);
        rated.likeliest.retain(|(_, logarithm)| logarithm.exp() > 0.0);
        rated
    }

    /// The tokens that the filters keep, with their scores.
    fn kept(&self, logits: &[f32], tokens: &[u32]) -> impl Iterator<Item = (u32, f32)> {
        let scores = self.scores(logits, tokens);
        let floor = self.floor(&scores);
        let excludes =
            self.uses_xtc() && uniform(self.hash(tokens, XTC_TOKEN)) < self.xtc_probability;
        let ceiling = if excludes { self.ceiling(&scores, floor) } else { f32::INFINITY };
        (0..).zip(scores).filter(move |(_, score)| (floor..=ceiling).contains(score))
    }

    /// A token's random bits at the position after `tokens`.
    fn hash(&self, tokens: &[u32], token: u32) -> u32 {
        let parts = [self.seed, tokens.len() as u32, token].into_iter().zip(STRIDES);
        let key =
            parts.fold(0_u32, |key, (part, stride)| key.wrapping_add(part.wrapping_mul(stride)));
        MIXING.into_iter().fold(key, |x, (shift, factor)| (x ^ x >> shift).wrapping_mul(factor))
    }

    fn scores(&self, logits: &[f32], tokens: &[u32]) -> Vec<f32> {
        let mut scores = self.biases(logits.len());
        scores.iter_mut().zip(logits).for_each(|(score, logit)| *score += logit);
        let mut recent = tokens[tokens.len().saturating_sub(self.penalty_window)..].to_vec();
        recent.retain(|&token| (token as usize) < logits.len());
        recent.sort_unstable();
        for same in recent.chunk_by(u32::eq) {
            let (x, repetition) = (&mut scores[same[0] as usize], self.repetition_penalty);
            let penalty = same.len() as f32 * self.frequency_penalty + self.presence_penalty;
            *x = if *x < 0.0 { *x * repetition } else { *x / repetition } - penalty;
        }
        for (token, penalty) in self.dry_penalties(tokens, logits.len()) {
            scores[token] -= penalty;
        }
        scores
    }

    /// The lowest score that the filters keep.
    fn floor(&self, scores: &[f32]) -> f32 {
        let best = scores.iter().copied().fold(f32::MIN, f32::max);
        if self.top_k == 0 && self.top_p == 1.0 {
            return if self.takes_the_best() { best } else { best - self.min_p_gap() };
        }
        let mut top = scores.to_vec();
        if self.top_k > 0 {
            top.select_nth_unstable_by(self.top_k - 1, |a, b| b.total_cmp(a));
            top.truncate(self.top_k);
        }
        let weight = |score: f32| f64::from((score - best).exp());
        // Only the band of scores in which top-p's share is reached needs sorting.
        let band =
            |score: f32| usize::from(((best - score) * BANDS_PER_UNIT) as u16).min(BANDS - 1);
        let mut masses = vec![0.0; BANDS];
        top.iter().for_each(|&score| masses[band(score)] += weight(score));
        let share = f64::from(self.top_p) * masses.iter().sum::<f64>();
        let (mut lowest, mut before, mut last) = (best, 0.0, 0);
        while last + 1 < BANDS && before + masses[last] < share {
            (before, last) = (before + masses[last], last + 1);
        }
        top.retain(|&score| band(score) == last);
        top.sort_unstable_by(|a, b| b.total_cmp(a));
        for score in top {
            if before >= share {
                break;
            }
            (lowest, before) = (score, before + weight(score));
        }
        lowest.max(best - self.min_p_gap())
    }

    /// The highest score that XTC keeps: the lowest of those whose probability reaches its
    /// threshold. A banned token never does, even at a threshold of zero.
    fn ceiling(&self, scores: &[f32], floor: f32) -> f32 {
        let kept = || scores.iter().copied().filter(|&score| score >= floor);
        let best = kept().fold(f32::MIN, f32::max);
        let weight = |score: f32| f64::from((score - best).exp());
        let least = f64::from(self.xtc_threshold) * kept().map(weight).sum::<f64>();
        kept().filter(|&score| weight(score) >= least.max(f64::MIN_POSITIVE)).fold(best, f32::min)
    }
}

/// Random bits as a number between zero and one.
fn uniform(bits: u32) -> f32 {
    ((bits as f32 + 0.5) * 0.5_f32.powi(32)).min(BELOW_ONE)
}

fn gumbel(uniform: f32) -> f32 {
    -(-(-uniform).ln_1p()).ln()
}

#[cfg(test)]
mod tests {
    use super::*;

    const GREEDY: Sampling = Sampling::GREEDY;

    #[test]
    fn each_filter_sets_its_floor() {
        let scores = [0.1_f32, 0.4, 0.05, 0.3, 0.15].map(f32::ln);
        let kept = |top_k: usize, top_p: f32, min_p: f32| {
            let floor = Sampling { temperature: 1.0, top_k, top_p, min_p, ..GREEDY }.floor(&scores);
            scores.iter().filter(|&&score| score >= floor).count()
        };
        assert_eq!([kept(0, 1.0, 0.0), kept(2, 1.0, 0.0), kept(0, 1.0, 0.3)], [5, 2, 3]);
        assert_eq!([0.0, 0.39, 0.41, 0.8, 0.96].map(|p| kept(0, p, 0.0)), [1, 1, 2, 3, 5]);
        // Top-p takes its share of what top-k leaves.
        assert_eq!(kept(3, 0.8, 0.0), 2);
    }

    #[test]
    fn a_draw_is_that_of_a_full_sort_and_every_token_s_noise() {
        let mut rng = fastrand::Rng::with_seed(0);
        for seed in 0..300 {
            let spread = [0.1, 3.0, 60.0][seed as usize % 3];
            let logits = Vec::from_iter((0..3000).map(|_| (rng.f32() + rng.f32()) * spread));
            let (top_p, temperature) = (rng.f32(), 0.1 + 2.0 * rng.f32());
            let sampling = Sampling { seed, top_p, temperature, ..GREEDY };
            let mut sorted = Vec::from_iter((0..).zip(logits.iter().copied()));
            sorted.sort_by(likelier);
            let weight = |it: &(u32, f32)| f64::from((it.1 - sorted[0].1).exp());
            let mut left = f64::from(top_p) * sorted.iter().map(weight).sum::<f64>();
            let floor = sorted.iter().find(|it| (left -= weight(it), left).1 <= 0.0).unwrap().1;
            let noise = |token| gumbel(uniform(sampling.hash(&[0], token)));
            let kept = sorted.iter().filter(|it| it.1 >= floor);
            let noisy = kept.map(|&(token, score)| (token, score + temperature * noise(token)));
            assert_eq!(sampling.draw(&logits, &[0]), noisy.min_by(likelier).unwrap().0);
        }
    }

    #[test]
    fn xtc_leaves_the_last_token_that_reaches_its_threshold_as_often_as_asked() {
        let logits = [0.4_f32, 0.3, 0.15, 0.1, 0.05].map(f32::ln);
        let pick = |xtc_threshold: f32, top_k: usize| {
            let logit_bias = vec![(4, f32::NEG_INFINITY)];
            let sampling =
                Sampling { xtc_probability: 1.0, xtc_threshold, top_k, logit_bias, ..GREEDY };
            sampling.checked(5).unwrap().draw(&logits, &[0])
        };
        assert_eq!(
            [0.6, 0.45, 0.35, 0.17, 0.12, 0.0].map(|least| pick(least, 0)),
            [0, 0, 0, 1, 2, 3]
        );
        // The probabilities are those among what top-k leaves.
        assert_eq!([pick(0.35, 2), pick(0.17, 3)], [1, 2]);

        let mut seen = [0.0_f32; 5];
        for seed in 0..20_000 {
            let (xtc_probability, xtc_threshold) = (0.3, 0.12);
            let sampling =
                Sampling { temperature: 1.0, seed, xtc_probability, xtc_threshold, ..GREEDY };
            seen[sampling.draw(&logits, &[0]) as usize] += 1.0 / 20_000.0;
        }
        let expected = [0.28, 0.21, 0.255, 0.17, 0.085];
        assert!(seen.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.012), "{seen:?}");
    }

    #[test]
    fn penalties_count_the_recent_tokens() {
        let sampling = Sampling {
            repetition_penalty: 2.0,
            presence_penalty: 0.5,
            frequency_penalty: 0.25,
            penalty_window: 3,
            logit_bias: vec![(3, 1.0), (3, 2.0)],
            ..GREEDY
        };
        let scores = sampling.scores(&[4.0, 4.0, -4.0, 0.0], &[0, 1, 2, 1]);
        assert_eq!(scores, [4.0, 1.0, -8.75, 3.0]);
    }

    #[test]
    fn a_draw_is_rated_among_what_the_filters_keep() {
        let logits = [0.1_f32, 0.6, 0.3].map(f32::ln);
        let shares = |temperature: f32| {
            let sampling = Sampling { temperature, top_k: 2, post_sampling: true, ..GREEDY };
            let likeliest = sampling.rate(&logits, &[0], (1, 3)).likeliest.into_iter();
            Vec::from_iter(likeliest.map(|(token, it)| (token, (100.0 * it.exp()).round())))
        };
        assert_eq!(shares(0.5), [(1, 80.0), (2, 20.0)]);
        assert_eq!(shares(0.0), [(1, 100.0)]);
    }
}
