//! What a session writes for the device's sampler, and reads of it.

use std::collections::{BTreeMap, VecDeque};

use bytemuck::cast_slice;
use whipcrack_core::graph::Counts;

use super::tally::Tally;
use super::{Place, Session};
use crate::sampling::device::{self, Stage, ratings_width};
use crate::{Error, LogProbabilities, Sampling};

/// With more of DRY's penalties to change than this, one write of them all is faster.
const MOST_SINGLE_WRITES: usize = 16;

/// How a sequence's tokens are picked, and what the device holds for that.
pub(super) struct Sampler {
    pub sampling: Sampling,
    /// The counts for the penalties, if they are known.
    pub tally: Option<Tally>,
    /// DRY's penalties, by token.
    repeats: Vec<(usize, f32)>,
}

impl Sampler {
    pub const GREEDY: Self = Self { sampling: Sampling::GREEDY, tally: None, repeats: Vec::new() };
}

/// The log-probabilities that follow the picks in a run's result.
pub(super) struct Ratings {
    /// The words for a row.
    width: usize,
    /// The output rows that have some, for each run in flight.
    awaited: VecDeque<Vec<usize>>,
    /// Those of the last run that was waited for, and their words.
    latest: (Vec<usize>, Vec<u32>),
}

impl Ratings {
    pub fn new(vocabulary: usize) -> Self {
        Self {
            width: ratings_width(vocabulary),
            awaited: VecDeque::new(),
            latest: Default::default(),
        }
    }

    /// Notes the rated rows of a run that has started.
    pub fn expect(&mut self, rows: Vec<usize>) {
        self.awaited.push_back(rows);
    }

    /// Takes those of the oldest run from its result.
    pub fn take(&mut self, result: &mut Vec<u32>) {
        let rows = self.awaited.pop_front().expect("a run is in flight");
        let words = result.split_off(result.len() - rows.len() * self.width);
        self.latest = (rows, words);
    }
}

impl Session {
    /// The output rows, of the first few, that a stage serves.
    pub(super) fn rows_of(&self, stage: Stage, places: &[Place]) -> Vec<usize> {
        let serves = |&row: &usize| stage.serves(&self.samplers[places[row].0.slot].sampling);
        (0..places.len()).filter(serves).collect()
    }

    /// A run's counts, with those of the sampler's stages.
    pub(super) fn with_sampled(&self, counts: Counts, places: &[Place]) -> Counts {
        let [sampled, filtered, rated] = Stage::ALL.map(|stage| self.rows_of(stage, places).len());
        Counts { sampled, filtered, rated, ..counts }
    }

    /// Tells the device how to sample the first output rows.
    pub(super) fn write_sampling(&mut self, places: &[Place]) -> Result<(), Error> {
        let sampled = self.rows_of(Stage::Draw, places);
        for stage in Stage::ALL {
            let rows = sampled.iter().enumerate().filter_map(|(index, &row)| {
                let slot = places[row].0.slot;
                let sampling = &self.samplers[slot].sampling;
                stage.serves(sampling).then(|| device::settings([row, index], slot, sampling))
            });
            if let words @ [_, ..] = Vec::from_iter(rows).as_flattened() {
                self.executor.write(stage.state(), 0, words)?;
            }
        }
        Ok(())
    }

    /// Writes what the sampled rows' penalties need to know of their sequences' tokens.
    pub(super) fn write_history(&mut self, places: &[Place]) -> Result<(), Error> {
        for row in self.rows_of(Stage::Draw, places) {
            self.write_tally(places[row])?;
            self.write_repeats(places[row])?;
        }
        Ok(())
    }

    /// Has the device's tally count the recent tokens before a row's own.
    fn write_tally(&mut self, (sequence, position): Place) -> Result<(), Error> {
        let (sampler, vocabulary) = (&mut self.samplers[sequence.slot], self.blueprint.vocabulary);
        let tokens = &self.sequences.get(sequence)?.tokens;
        if !sampler.sampling.penalizes() {
            return Ok(());
        }
        let recent = (position + 1).saturating_sub(sampler.sampling.penalty_window)..position;
        let mut write = |token: usize, counts: &[f32]| {
            self.executor.write(
                device::TALLIES,
                sequence.slot * vocabulary + token,
                cast_slice(counts),
            )
        };
        if let Some(tally) = &mut sampler.tally
            && let Some(changed) = tally.advance(tokens, recent.clone())
        {
            return Ok(changed
                .into_iter()
                .try_for_each(|at| write(at, &tally.counts()[at..=at]))?);
        }
        Ok(write(0, sampler.tally.insert(Tally::new(vocabulary, tokens, recent)).counts())?)
    }

    /// Under DRY the host knows a row's own token, as the device does not run ahead.
    fn write_repeats(&mut self, (sequence, _): Place) -> Result<(), Error> {
        let (sampler, vocabulary) = (&mut self.samplers[sequence.slot], self.blueprint.vocabulary);
        let tokens = &self.sequences.get(sequence)?.tokens;
        let new = sampler.sampling.dry_penalties(tokens, vocabulary);
        let old = std::mem::replace(&mut sampler.repeats, new).into_iter();
        let mut changes = BTreeMap::from_iter(old.map(|(token, _)| (token, 0.0)));
        changes.extend(sampler.repeats.iter().copied());
        let mut write = |token: usize, penalties: &[f32]| {
            let offset = sequence.slot * vocabulary + token;
            self.executor.write(device::REPEATS, offset, cast_slice(penalties))
        };
        if changes.len() <= MOST_SINGLE_WRITES {
            return Ok(changes.into_iter().try_for_each(|(token, it)| write(token, &[it]))?);
        }
        let mut all = vec![0.0; vocabulary];
        changes.into_iter().for_each(|(token, penalty)| all[token] = penalty);
        Ok(write(0, &all)?)
    }

    /// The log-probabilities of an output row's pick in the last result, if the device gave them.
    pub(crate) fn rating(&self, row: usize, sampling: &Sampling) -> Option<LogProbabilities> {
        let Ratings { width, latest: (rows, words), .. } = &self.ratings;
        let words = &words[rows.iter().position(|&rated| rated == row)? * width..][..*width];
        LogProbabilities::of_ratings(
            cast_slice(words),
            sampling.log_probabilities?,
            sampling.post_sampling,
        )
    }
}
