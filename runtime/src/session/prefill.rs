//! Running a prompt, a chunk at a time.

use std::ops::Range;

use whipcrack_core::graph::Counts;
use whipcrack_models::forward::state;
use whipcrack_text::FIRST_IMAGE;

use super::Session;
use super::decode::Place;
use crate::blueprint::mtp;
use crate::state::{Prompt, Run, Writes};
use crate::{Error, Role, Sequence};

/// What a prompt is run for.
pub(crate) enum Wanted<'a> {
    /// The layers' state alone.
    State,
    /// The token to follow it.
    Pick,
    /// The logits that follow each token from a position on.
    Logits(usize, &'a mut dyn FnMut(&[f32])),
}

impl Session {
    /// Appends tokens by prefill, and returns the pick if that is wanted.
    pub(crate) fn append(
        &mut self,
        sequence: &Sequence,
        tokens: &[u32],
        mut wanted: Wanted,
    ) -> Result<Option<u32>, Error> {
        self.check(tokens)?;
        let state = self.sequences.get(sequence)?;
        state.next(tokens.len())?;
        let (prompt, mut pick) = ([&state.tokens, tokens].concat(), None);
        while self.tokens(sequence)?.len() < prompt.len() {
            let outcome = self.prefill_chunk(sequence, &prompt, &mut wanted);
            if outcome.is_err() {
                // The run may have started from a checkpoint before the tokens of earlier calls.
                let held = &mut self.sequences.get(sequence)?.tokens;
                held.extend(prompt[..prompt.len() - tokens.len()].iter().skip(held.len()));
            }
            (_, pick) = outcome?;
        }
        Ok(pick)
    }

    /// Runs the next chunk of a prompt that begins with the sequence's tokens. Returns how many
    /// tokens it computed, and after the last chunk the pick, if that is wanted.
    pub(crate) fn prefill_chunk(
        &mut self,
        sequence: &Sequence,
        tokens: &[u32],
        wanted: &mut Wanted,
    ) -> Result<(usize, Option<u32>), Error> {
        let capacity = self.blueprint.plans[0].capacity;
        let state = self.sequences.get(sequence)?;
        let (done, start) = (state.tokens.len(), state.reach(state.tokens.len()));
        if start < done {
            state.rewind(start);
        }
        let first_output = match wanted {
            Wanted::State => tokens.len(),
            Wanted::Pick => tokens.len() - 1,
            Wanted::Logits(from, _) => *from,
        };
        let prompt = state.prompt(tokens, &self.blueprint.turn_ends);
        let end = tokens.len().min(start + capacity.tokens);
        let end = state.cut(&prompt, start..end.min(first_output.saturating_add(capacity.outputs)));
        let end = self.cut_at_image(sequence.slot, start..end);
        let outputs = Vec::from_iter((first_output..end).map(|at| (at - start) as u32));
        self.write_prompt(sequence, &prompt, start..end, &tokens[start..], &outputs)?;

        let (is_last, place) = (end == tokens.len(), [(sequence, end - 1)]);
        let ends_prompt = is_last && !matches!(wanted, Wanted::State);
        self.sequences.get(sequence)?.add_prefilled(&tokens[start..end], ends_prompt);
        let picked = if is_last && matches!(wanted, Wanted::Pick) { &place[..] } else { &[] };
        let counts = Counts::greedy(end - start, outputs.len());
        let picks = self.write_sampling(picked).and_then(|()| {
            self.submit(Role::Prompt, counts, picked)?;
            self.wait()
        });
        if picks.is_err() {
            self.rewind(sequence, start)?;
        }
        let pick = picks?.pop().filter(|_| !picked.is_empty());
        if let Wanted::Logits(from, each) = wanted {
            self.logits()?.chunks(self.blueprint.vocabulary).for_each(each);
            *from = end.max(*from);
        }
        Ok((end - start, pick))
    }

    /// Writes the inputs of a prefill run. `tokens` start at its first position, and may go on past
    /// its last.
    pub(super) fn write_prompt(
        &mut self,
        sequence: &Sequence,
        prompt: &Prompt,
        positions: Range<usize>,
        tokens: &[u32],
        outputs: &[u32],
    ) -> Result<(), Error> {
        self.write_images(sequence.slot, positions.clone())?;
        // Where an image's rows need a token, they have the padding token.
        let known = |&id: &u32| if id < FIRST_IMAGE { id } else { 0 };
        let tokens = Vec::from_iter(tokens.iter().take(positions.len() + 1).map(known));
        let places: Vec<Place> = positions.clone().map(|at| (sequence, at)).collect();
        self.write_rows(&places, &tokens[..places.len()])?;
        if self.blueprint.mtp > 0 {
            self.executor.write(mtp::NEXT_TOKENS, 0, &tokens[1..])?;
        }
        let run =
            Run { slot: sequence.slot, role: Role::Prompt, positions, row: 0, prompt, lag: 0 };
        let mut writes = Writes::default();
        self.sequences.extend(&run, &mut writes);
        self.write(writes)?;
        Ok(self.executor.write(state::OUTPUTS, 0, outputs)?)
    }
}
