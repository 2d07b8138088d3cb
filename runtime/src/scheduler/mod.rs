//! Continuous batching: requests come and go, and each decode step serves all that are running.
//!
//! Requests are admitted in order, and read their prompts one at a time, a chunk between two decode
//! steps. A request takes pages as it grows. When none is left, the youngest gives its own back and
//! waits at the head of the queue, to be computed again by the same arithmetic.
//!
//! A request's tokens depend on nothing but the request: not on what is cached, on what else is
//! running, or on speculation.

mod batch;
mod drafting;
mod generation;
mod job;
mod lookup;
mod request;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use whipcrack_core::graph::PAGE;

use self::batch::{Batch, Report, Slot};
use self::drafting::{Drafter, Drafts};
pub use self::generation::Generation;
use self::job::Job;
pub use self::request::{Event, Finish, Request};
use crate::session::Wanted;
use crate::state::MOST_LAG;
use crate::vision::spans;
use crate::{Blueprint, Error, LogProbabilities, Sequence, Session, Traffic};

/// Runs [requests](Request) on a session, each for a client of type `C` that is told its
/// [events](Event).
///
/// With [`Options::draft`](crate::Options::draft) it speculates by n-gram lookup or by a
/// [draft model](Self::with_draft_model), and with [`Options::mtp`](crate::Options::mtp) by the
/// model's own block. It accepts only the draft tokens that were the model's picks.
///
/// ```no_run
/// use whipcrack_engine::{Event, Model, Options, Request, Scheduler, Session};
///
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let model = Model::open("model.gguf".as_ref())?;
/// let tokenizer = model.tokenizer()?;
/// let mut options = Options::default();
/// options.sequences = 2;
/// let mut scheduler = Scheduler::new(Session::new(&model, &options)?);
///
/// for (client, text) in ["Once upon a time", "The capital of France is"].into_iter().enumerate() {
///     let mut request = Request::new(tokenizer.encode(text));
///     (request.max_tokens, request.ends) = (Some(20), tokenizer.ends().into());
///     scheduler.submit(request, client)?;
/// }
/// let mut replies = [Vec::new(), Vec::new()];
/// while !scheduler.is_idle() {
///     scheduler.step(|&client, event| match event {
///         Event::Token { token, .. } => replies[client].push(token),
///         Event::Failed(error) => eprintln!("request {client}: {error}"),
///         Event::Started { .. } | Event::Finished(_) => {}
///     })?;
/// }
/// println!("{:?}", replies.map(|tokens| tokenizer.decode(&tokens)));
/// # Ok(())
/// # }
/// ```
pub struct Scheduler<C> {
    session: Session,
    waiting: VecDeque<Job<C>>,
    batch: Batch<C>,
    /// Whether the first waiting job has found no room, and none has been made since.
    is_full: bool,
    /// Whether the last step went to a job that was behind.
    decoding_is_due: bool,
}

/// A scheduler's load, and the sums of its work so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Requests that are running.
    pub running: usize,
    /// Requests that wait for their turn.
    pub waiting: usize,
    /// Requests that were submitted.
    pub requests: u64,
    /// Prompt tokens that were computed.
    pub prefilled: u64,
    /// Prompt tokens that were found in the cache.
    pub cached: u64,
    /// Tokens that were generated.
    pub generated: u64,
    /// Decode steps.
    pub steps: u64,
    /// Draft tokens that were verified.
    pub drafted: u64,
    /// Draft tokens that were accepted.
    pub accepted: u64,
    /// Times that a request gave its pages to an older one.
    pub preemptions: u64,
    /// Images that were encoded.
    pub images: u64,
    /// What had crossed the bus when the last request ended.
    pub traffic: Traffic,
}

/// How far a running request has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Running {
    /// How many requests were submitted before it.
    pub id: u64,
    /// Tokens of its prompt.
    pub prompt: usize,
    /// Tokens that it has generated.
    pub generated: usize,
}

impl<C> Scheduler<C> {
    /// Takes over a session that has no sequences.
    pub fn new(session: Session) -> Self {
        let (waiting, batch) = (VecDeque::new(), Batch::new(Drafter::Lookup));
        Self { session, waiting, batch, is_full: false, decoding_is_due: false }
    }

    /// The same, with drafts from a smaller model that has the same tokens. Its session should have
    /// as many sequences and as large a context.
    pub fn with_draft_model(session: Session, mut draft: Session) -> Self {
        draft.lag = session.blueprint().draft.min(MOST_LAG);
        Self { batch: Batch::new(Drafter::Model(draft.into())), ..Self::new(session) }
    }

    /// The device, the context and the plans.
    pub fn blueprint(&self) -> &Blueprint {
        self.session.blueprint()
    }

    /// Queues a request, if it passes its [check](Request::check).
    pub fn submit(&mut self, request: Request, client: C) -> Result<(), Error> {
        let job = Job::new(self.batch.statistics.requests, request, client, self.blueprint())?;
        self.waiting.push_back(job);
        self.batch.statistics.requests += 1;
        Ok(())
    }

    /// Cancels the requests whose clients `keep` does not accept. What they have read of their
    /// prompts stays in the cache.
    pub fn retain(&mut self, mut keep: impl FnMut(&C) -> bool) {
        let waiting = self.waiting.len();
        self.waiting.retain(|job| keep(&job.client));
        self.is_full &= self.waiting.len() == waiting;
        for index in (0..self.batch.running.len()).rev() {
            if !keep(&self.batch.running[index].job.client) {
                let cancelled = self.batch.running.remove(index);
                self.release(cancelled);
            }
        }
    }

    /// Whether every request has ended.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.batch.running.is_empty()
    }

    /// Its load, and its work so far.
    pub fn statistics(&self) -> Statistics {
        let (running, waiting) = (self.batch.running.len(), self.waiting.len());
        Statistics {
            running,
            waiting,
            images: self.session.encoded_images(),
            ..self.batch.statistics
        }
    }

    /// The requests that are running, oldest first.
    pub fn running(&self) -> impl Iterator<Item = Running> {
        self.batch.running.iter().map(|Slot { job: Job { id, prompt, tokens, .. }, .. }| Running {
            id: *id,
            prompt: *prompt,
            generated: tokens.len() - prompt,
        })
    }

    /// The client whose prompt is being read, and how many of its tokens the layers have seen.
    pub fn prefilling(&mut self) -> Option<(&C, usize)> {
        let Slot { job, sequence, .. } = self.batch.running.last()?;
        let done = self.session.tokens(sequence).ok()?.len();
        (job.tokens.len() == job.prompt).then_some((&job.client, done))
    }

    /// Computes a chunk of a prompt or a decode step, and reports what came of it. An error is the
    /// device's, and leaves the scheduler of no further use.
    pub fn step(&mut self, mut report: impl FnMut(&C, Event)) -> Result<(), Error> {
        if !self.batch.is_ahead() {
            self.admit(&mut report)?;
            self.decoding_is_due = self.is_behind() && !self.decoding_is_due;
        }
        if self.decoding_is_due {
            self.batch.settle(&mut self.session)?;
            let outcome = self.catch_up(&mut report);
            self.batch.conclude(self.batch.running.len() - 1, outcome, &mut report)?;
        } else {
            self.make_room()?;
            let stays = self.waiting.is_empty() || self.is_full;
            self.batch.step(&mut self.session, stays, &mut report)?;
        }
        if !self.batch.ended.is_empty() {
            self.batch.statistics.traffic = self.session.traffic()?.unwrap_or_default();
        }
        std::mem::take(&mut self.batch.ended).into_iter().for_each(|slot| _ = self.release(slot));
        Ok(())
    }

    fn is_behind(&self) -> bool {
        self.batch.running.last().is_some_and(|slot| slot.is_behind)
    }

    /// Gives the first waiting job a slot if there is room. It waits for the prompt before it to be
    /// read, so that it can share all that they have in common.
    fn admit(&mut self, report: Report<C>) -> Result<(), Error> {
        let may_admit = !self.is_full && !self.is_behind();
        let Some(mut job) = self.waiting.pop_front_if(|_| may_admit) else { return Ok(()) };
        // A job that would soon have to give its pages back is better off waiting.
        let limit = job.positions().min(job.tokens.len() + PAGE);
        let sequence = match self.session.admit_with(job.reusable(), limit, job.sampling.clone()) {
            Err(Error::ContextFull { .. } | Error::Invalid(_))
                if !self.batch.running.is_empty() =>
            {
                self.waiting.push_front(job);
                self.is_full = true;
                return Ok(());
            }
            admitted => admitted?,
        };
        self.session.set_images(&sequence, spans(&job.tokens[..job.prompt], &job.pictures))?;
        if !std::mem::replace(&mut job.has_started, true) {
            let cached = self.session.tokens(&sequence)?.len();
            self.batch.statistics.cached += cached as u64;
            report(&job.client, Event::Started { cached });
        }
        self.batch.running.push(Slot { job, sequence, is_behind: true, drafts: Drafts::default() });
        Ok(())
    }

    /// Runs the youngest job's next chunk of prompt, or of what it generated before it was preempted.
    fn catch_up(&mut self, report: Report<C>) -> Result<Option<Finish>, Error> {
        let (session, index) = (&mut self.session, self.batch.running.len() - 1);
        let Slot { job, sequence, is_behind, .. } = &mut self.batch.running[index];
        let (done, latest) = (session.tokens(sequence)?.len(), job.tokens.len() - 1);
        if done >= job.prompt {
            let end = latest.min(done + session.blueprint().replay_rows());
            if done < end {
                session.replay(sequence, &job.tokens[done..end])?;
            } else {
                session.push(sequence, job.tokens[latest])?;
                *is_behind = false;
            }
            return Ok(None);
        }
        if job.echoed < job.prompt {
            self.batch.statistics.prefilled += echo(session, sequence, job, report)? as u64;
            return Ok(None);
        }
        let (computed, pick) =
            session.prefill_chunk(sequence, &job.tokens[..job.prompt], &mut Wanted::Pick)?;
        self.batch.statistics.prefilled += computed as u64;
        let Some(pick) = pick.filter(|_| job.tokens.len() == job.prompt) else { return Ok(None) };
        *is_behind = false;
        match job.finish() {
            None => self.batch.advance(session, index, (0, pick), report),
            end => Ok(end),
        }
    }

    /// Reserves each job's next position, at the expense of the youngest.
    fn make_room(&mut self) -> Result<(), Error> {
        let mut index = 0;
        while let Some(Slot { job, sequence, .. }) = self.batch.running.get(index) {
            if self.session.reserve(sequence, job.tokens.len())? {
                index += 1;
            } else if let Some(youngest) = self.batch.running.pop() {
                let job = self.release(youngest);
                self.waiting.push_front(job);
                self.is_full = true;
                self.batch.statistics.preemptions += 1;
            }
        }
        Ok(())
    }

    fn release(&mut self, Slot { job, sequence, drafts, .. }: Slot<C>) -> Job<C> {
        self.session.retire(sequence);
        self.batch.drafter.forget(drafts);
        self.is_full = false;
        job
    }
}

/// Reports the next of a prompt's tokens, and returns how many it had to compute for that.
fn echo<C>(
    session: &mut Session,
    sequence: &Sequence,
    Job { tokens, prompt, echoed, sampling, client, .. }: &mut Job<C>,
    report: Report<C>,
) -> Result<usize, Error> {
    let Some(count) = sampling.log_probabilities else {
        for &token in &tokens[std::mem::replace(echoed, *prompt)..*prompt] {
            report(client, Event::Token { token, log_probabilities: None });
        }
        return Ok(0);
    };
    let from = *echoed - 1;
    let mut score = |logits: &[f32]| {
        let token = tokens[*echoed];
        let log_probabilities = Some(LogProbabilities::new(logits, token, count));
        report(client, Event::Token { token, log_probabilities });
        *echoed += 1;
    };
    let wanted = &mut Wanted::Logits(from, &mut score);
    Ok(session.prefill_chunk(sequence, &tokens[..*prompt - 1], wanted)?.0)
}
