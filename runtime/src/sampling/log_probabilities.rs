//! A token's log-probability, and those of the likeliest.

/// Orders tokens from the highest value down, and equal ones by number.
pub(super) fn likelier(a: &(u32, f32), b: &(u32, f32)) -> std::cmp::Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// Natural logarithms of the model's own probabilities, before any sampling setting unless
/// [`post_sampling`](super::Sampling::post_sampling) is set.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LogProbabilities {
    /// That of the token that was picked.
    pub chosen: f32,
    /// The likeliest tokens with theirs, from the likeliest down.
    pub likeliest: Vec<(u32, f32)>,
}

impl LogProbabilities {
    pub(crate) fn new(logits: &[f32], chosen: u32, count: usize) -> Self {
        let best = logits.iter().copied().fold(f32::MIN, f32::max);
        let total: f64 = logits.iter().map(|logit| f64::from((logit - best).exp())).sum();
        let logarithm = |logit: &f32| logit - best - total.ln() as f32;
        let mut likeliest: Vec<(u32, f32)> = (0..).zip(logits.iter().map(logarithm)).collect();
        if count < likeliest.len() {
            likeliest = likeliest.select_nth_unstable_by(count, likelier).0.to_vec();
        }
        likeliest.sort_unstable_by(likelier);
        Self { chosen: logarithm(&logits[chosen as usize]), likeliest }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn log_probabilities_are_those_of_the_softmax() {
        let logits = [0.25_f32, 0.5, 0.125, 0.125].map(|p| p.ln() + 100.0);
        let found = LogProbabilities::new(&logits, 3, 2);
        let shares = [found.chosen, found.likeliest[0].1, found.likeliest[1].1].map(f32::exp);
        assert_eq!(shares.map(|share| (share * 1000.0).round()), [125.0, 500.0, 250.0]);
        let order = LogProbabilities::new(&logits, 0, 9).likeliest;
        assert!(order.into_iter().map(|(token, _)| token).eq([1, 0, 2, 3]));
    }
}
