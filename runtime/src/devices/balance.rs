//! How much of a plan's work the host takes, by what runs have measured. No choice changes a bit.

use std::time::Duration;

use whipcrack_core::plan::Handover;

/// A trial times so many runs with the host and as many without, in turns. The slowest of each are
/// left out, as the first record their commands.
const TRIAL_RUNS: usize = 8;
const LEFT_OUT: usize = 2;
/// The runs between trials: at least so many, and so many times what the slower runs lost.
const SHORTEST_REST: usize = 256;
const REST_PER_LOSS: f64 = 100.0;
/// The share stays within these, or one side would get no work by which to judge it. A cache of
/// experts also needs some misses to follow the text.
const SHARES: (f64, f64) = (1.0 / 16.0, 7.0 / 8.0);
/// The most that a run moves the share. It starts large and decays, so that the share settles.
const FIRST_STRIDE: f64 = 1.0 / 8.0;
const STRIDE_DECAY: f64 = 0.75;
const LAST_STRIDE: f64 = 1.0 / 128.0;

/// How the next run goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Turn {
    /// The host's, of [`Handover::WHOLE`]. With none, the plan runs whole.
    pub share: usize,
    /// Whether its time is wanted.
    pub is_trial: bool,
}

pub(super) struct Balance {
    share: f64,
    is_fixed: bool,
    stride: f64,
    /// The times of the present trial, without the host and with it.
    times: [Vec<Duration>; 2],
    /// The outcome of the last, and the runs until the next.
    host_helps: bool,
    rest: usize,
}

impl Balance {
    /// With a share that is fixed, or else is measured.
    pub fn new(fixed: Option<f32>) -> Self {
        let (share, is_fixed) = (fixed.map_or(0.5, f64::from), fixed.is_some());
        Self {
            share,
            is_fixed,
            stride: FIRST_STRIDE,
            times: Default::default(),
            host_helps: true,
            rest: 0,
        }
    }

    pub fn turn(&mut self) -> Turn {
        let is_trial = !self.is_fixed && self.rest == 0;
        self.rest = self.rest.saturating_sub(1);
        let uses_host =
            if is_trial { self.times[1].len() == self.times[0].len() } else { self.host_helps };
        let share = (self.share * Handover::WHOLE as f64).round() as usize;
        Turn { share: if uses_host { share } else { 0 }, is_trial }
    }

    /// Takes the number of a run's handovers in which the host ended first, and in which the bus did.
    pub fn weigh(&mut self, host_first: usize, bus_first: usize) {
        if !self.is_fixed && host_first + bus_first > 0 {
            let lead = (host_first as f64 - bus_first as f64) / (host_first + bus_first) as f64;
            self.share = (self.share + self.stride * lead).clamp(SHARES.0, SHARES.1);
            self.stride = (self.stride * STRIDE_DECAY).max(LAST_STRIDE);
        }
    }

    /// Takes the time of a trial's run.
    pub fn record(&mut self, turn: Turn, time: Duration) {
        self.times[usize::from(turn.share > 0)].push(time);
        if self.times[0].len() == TRIAL_RUNS {
            let [alone, helped] = std::mem::take(&mut self.times).map(|mut times| {
                times.sort();
                times[..TRIAL_RUNS - LEFT_OUT].iter().sum::<Duration>().as_secs_f64()
            });
            let loss = TRIAL_RUNS as f64 * (alone.max(helped) / alone.min(helped) - 1.0);
            (self.host_helps, self.rest) =
                (helped < alone, SHORTEST_REST.max((REST_PER_LOSS * loss) as usize));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The last share and the mean time of a thousand runs of one byte, at these speeds.
    fn simulate(host: f64, bus: f64, round_trips: f64) -> (usize, f64) {
        let (mut balance, mut total) = (Balance::new(None), 0.0);
        for _ in 0..1000 {
            let turn = balance.turn();
            let share = turn.share as f64 / Handover::WHOLE as f64;
            let (of_host, of_bus) = (share / host, (1.0 - share) / bus);
            let time = of_host.max(of_bus) + if turn.share > 0 { round_trips } else { 0.0 };
            if turn.share > 0 {
                balance.weigh((of_host < of_bus).into(), (of_host >= of_bus).into());
            }
            if turn.is_trial {
                balance.record(turn, Duration::from_secs_f64(time));
            }
            total += time;
        }
        (balance.turn().share, total / 1000.0)
    }

    #[test]
    fn the_share_follows_the_speeds() {
        let (share, time) = simulate(3.0, 1.0, 0.0);
        assert!(share.abs_diff(192) <= 3 && time < 0.27, "{share}, {time}");
    }

    #[test]
    fn the_host_is_left_out_where_round_trips_cost_more_than_it_saves() {
        let (share, time) = simulate(1.0, 1.0, 1.0);
        assert!(share == 0 && time < 1.02, "{share}, {time}");
    }
}
