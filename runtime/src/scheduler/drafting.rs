//! Where a job's draft tokens come from, and how many of them are worth their rows.

use super::batch::Slot;
use super::job::Job;
use super::lookup::Lookup;
use crate::blueprint::mtp;
use crate::session::{Wanted, check_tokens};
use crate::state::{MOST_LAG, common_prefix};
use crate::{Blueprint, Error, Sampling, Sequence, Session};

/// The length of a job's first draft.
const FIRST_DRAFT: usize = 3;
/// The tokens that go by with no draft, after each of a series of drafts that were wholly rejected.
const PAUSES: &[usize] = &[0, 1, 3, 7, 15, 31, 63, 127];
/// The same for multi-token prediction, which misses now and then even where it pays.
const MTP_PAUSES: &[usize] = &[0, 0, 0, 8, 32, 128];

/// The source of drafts beside the model's own block.
pub(super) enum Drafter {
    Lookup,
    Model(Box<Session>),
}

/// What one job's drafts have to go on.
pub(super) struct Drafts {
    /// Where its drafts start among those of the latest draft run, if it has any there.
    pub prediction: Option<usize>,
    /// Whether its latest draft was those.
    was_predicted: bool,
    lookup: Lookup,
    /// The job's sequence in the draft model.
    sequence: Option<Sequence>,
    /// The longest draft that the drafter's last ones have earned.
    length: usize,
    backoff: Backoff,
    mtp_backoff: Backoff,
}

#[derive(Default)]
struct Backoff {
    /// Rises with each draft that was wholly rejected, and falls with the others.
    misses: usize,
    /// No draft is made until the job has this many tokens.
    paused_until: usize,
}

impl Backoff {
    fn judge(&mut self, pauses: &[usize], accepted: usize, tokens: usize) {
        if accepted == 0 {
            self.paused_until = tokens + pauses[self.misses];
            self.misses = (pauses.len() - 1).min(self.misses + 1);
        } else {
            self.misses = self.misses.saturating_sub(accepted);
        }
    }
}

impl Default for Drafts {
    fn default() -> Self {
        Self {
            prediction: None,
            was_predicted: false,
            lookup: Lookup::default(),
            sequence: None,
            length: FIRST_DRAFT,
            backoff: Backoff::default(),
            mtp_backoff: Backoff::default(),
        }
    }
}

impl Drafts {
    /// Learns from the latest draft, after which the job has `tokens`.
    pub fn judge(&mut self, drafted: usize, accepted: usize, tokens: usize) {
        if self.was_predicted {
            return self.mtp_backoff.judge(MTP_PAUSES, accepted, tokens);
        }
        self.length = match accepted == drafted {
            true => self.length.max(2 * drafted + 1),
            false => (accepted + 1).max(drafted / 2),
        };
        self.backoff.judge(PAUSES, accepted, tokens);
    }

    /// Whether the model's block should draft for the job's next step. A long match in the text is a
    /// better draft, and costs nothing.
    pub fn wants_prediction<C>(&mut self, job: &Job<C>, model: &Blueprint) -> bool {
        job.takes_drafts()
            && job.tokens.len() >= self.mtp_backoff.paused_until
            && Drafter::Lookup.own_offer(self, &job.tokens, model.draft) <= model.mtp
    }
}

impl Drafter {
    /// How many draft tokens are worth verifying for a job. It settles on their source.
    pub fn offer<C>(&self, drafts: &mut Drafts, job: &Job<C>, model: &Blueprint) -> usize {
        let room = if job.takes_drafts() { job.positions() - job.tokens.len() } else { 0 };
        let own = self.own_offer(drafts, &job.tokens, model.draft.min(room));
        let is_paused = job.tokens.len() < drafts.mtp_backoff.paused_until;
        drafts.prediction.take_if(|_| is_paused || own > model.mtp);
        if drafts.prediction.is_some() { model.mtp.min(room) } else { own }
    }

    fn own_offer(&self, drafts: &mut Drafts, tokens: &[u32], most: usize) -> usize {
        let most = most.min(drafts.length);
        match self {
            _ if most == 0 || tokens.len() < drafts.backoff.paused_until => 0,
            Self::Lookup => most.min(drafts.lookup.confidence(tokens)),
            // A recurrent one can take back only so many.
            Self::Model(model) if model.blueprint().checkpoints() > 0 => most.min(MOST_LAG),
            Self::Model(_) => most,
        }
    }

    /// A draft for each of the first jobs, no longer than asked. Its tokens are below `vocabulary`,
    /// or stand for [those on the device](mtp::drafted).
    pub fn draft<C>(
        &mut self,
        slots: &mut [Slot<C>],
        lengths: &[usize],
        vocabulary: usize,
    ) -> Result<Vec<Vec<u32>>, Error> {
        let own =
            |(slot, &len): (&Slot<C>, _)| if slot.drafts.prediction.is_some() { 0 } else { len };
        let own_lengths = Vec::from_iter(slots.iter().zip(lengths).map(own));
        let mut all = self.own_drafts(slots, &own_lengths)?;
        for ((Slot { drafts, .. }, draft), &len) in slots.iter_mut().zip(&mut all).zip(lengths) {
            draft
                .truncate(draft.iter().take_while(|&&token| (token as usize) < vocabulary).count());
            drafts.was_predicted = drafts.prediction.is_some();
            if let Some(first) = drafts.prediction.take() {
                draft.extend((first..first + len).map(mtp::drafted));
            }
        }
        Ok(all)
    }

    fn own_drafts<C>(
        &mut self,
        slots: &mut [Slot<C>],
        lengths: &[usize],
    ) -> Result<Vec<Vec<u32>>, Error> {
        let Self::Model(model) = self else {
            let repeat =
                |(slot, &len): (&Slot<C>, _)| slot.drafts.lookup.draft(&slot.job.tokens, len);
            return Ok(slots.iter().zip(lengths).map(repeat).collect());
        };
        let mut drafts = vec![Vec::new(); lengths.len()];
        let written = write_drafts(model, slots, lengths, &mut drafts);
        match written {
            Err(error @ Error::Backend(_)) => return Err(error),
            Err(error) => tracing::debug!("the draft model gave up on a step: {error}"),
            Ok(()) => {}
        }
        Ok(drafts)
    }

    pub fn forget(&mut self, drafts: Drafts) {
        if let (Self::Model(model), Some(sequence)) = (self, drafts.sequence) {
            model.retire(sequence);
        }
    }
}

/// Has the draft model continue all the jobs together.
fn write_drafts<C>(
    model: &mut Session,
    slots: &mut [Slot<C>],
    lengths: &[usize],
    drafts: &mut [Vec<u32>],
) -> Result<(), Error> {
    let mut open = Vec::new();
    for (index, &len) in lengths.iter().enumerate().filter(|&(_, &len)| len > 0) {
        match catch_up(model, &mut slots[index], len) {
            Ok(is_ready) => open.extend(is_ready.then_some(index)),
            Err(error @ Error::Backend(_)) => return Err(error),
            // It has no room for this job, or lacks one of its tokens.
            Err(_) => {
                let Slot { job, drafts, .. } = &mut slots[index];
                drafts.was_predicted = false;
                drafts.judge(len, 0, job.tokens.len());
            }
        }
    }
    while !open.is_empty() {
        let row = |&index: &usize| {
            let Slot { job, drafts: own, .. } = &slots[index];
            own.sequence.as_ref().zip(drafts[index].last().or(job.tokens.last()).copied())
        };
        let picks = model.decode(&Vec::from_iter(open.iter().filter_map(row)))?;
        open.iter().zip(picks).for_each(|(&index, pick)| drafts[index].push(pick));
        open.retain(|&index| drafts[index].len() < lengths[index]);
    }
    Ok(())
}

/// Makes the draft model hold all of a job's tokens but the latest, with room for `len` more, and
/// returns whether it does. It reads one chunk of a prompt at most, so that no stream waits for long.
fn catch_up<C>(model: &mut Session, slot: &mut Slot<C>, len: usize) -> Result<bool, Error> {
    let Slot { job, drafts, .. } = slot;
    let known = &job.tokens[..job.tokens.len() - 1];
    let needed = known.len() + len;
    let sequence = match &mut drafts.sequence {
        Some(sequence) => sequence,
        // With the job's seed it draws the same noise, so it agrees wherever its logits are close.
        place => {
            let sampling = Sampling { log_probabilities: None, ..job.sampling.clone() };
            place.insert(model.admit_with(job.reusable(), needed, sampling)?)
        }
    };
    check_tokens(
        &known[model.tokens(sequence)?.len().min(known.len() - 1)..],
        model.blueprint().vocabulary,
    )?;
    if !model.reserve(sequence, needed)? {
        return Err(Error::ContextFull { needed, available: model.blueprint().context() });
    }
    let kept = common_prefix(model.tokens(sequence)?, known);
    if kept < model.tokens(sequence)?.len() {
        model.truncate(sequence, kept)?;
    }
    let (prompt, generated) = known[kept..].split_at(job.prompt.saturating_sub(kept));
    if !prompt.is_empty() {
        let (_, pick) = model.prefill_chunk(sequence, &known[..job.prompt], &mut Wanted::Pick)?;
        if pick.is_none() {
            return Ok(false);
        }
    }
    match generated {
        [] => Ok(true),
        // A draft that was wholly accepted leaves its last token to be computed.
        &[token] => model.decode(&[(sequence, token)]).map(|_| true),
        _ => model.append(sequence, generated, Wanted::State).map(|_| true),
    }
}
