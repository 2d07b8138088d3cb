//! The decode loop: choosing a step's rows, keeping the device a run ahead, and taking the picks.
//!
//! Every row but a job's next is speculative. A draft's row counts on the drafter being right, and a
//! step that is queued ahead counts on the device's pick standing. A row is accepted only if it
//! [holds](Row::holds) when its turn comes. A rejected one leaves nothing that a later step reads.

use whipcrack_core::graph::NO_PICK;

use super::drafting::{Drafter, Drafts};
use super::job::Job;
use super::{Event, Finish, Statistics};
use crate::blueprint::mtp::{self, Verified};
use crate::session::Place;
use crate::{Error, Sequence, Session};

/// Where a step's events go.
pub(super) type Report<'a, C> = &'a mut dyn FnMut(&C, Event);
/// What became of a job in its turn: nothing yet, its end, or its failure.
type Outcome = Result<Option<Finish>, Error>;

/// A job that has a sequence.
pub(super) struct Slot<C> {
    pub job: Job<C>,
    pub sequence: Sequence,
    /// Whether the layers have yet to see some of the tokens before the job's latest.
    pub is_behind: bool,
    pub drafts: Drafts,
}

/// The running jobs of a session, and the runs that the device has of theirs.
pub(super) struct Batch<C> {
    /// Oldest first. Only the last can be [behind](Slot::is_behind).
    pub running: Vec<Slot<C>>,
    /// Those that have had their last event, for the owner to release.
    pub ended: Vec<Slot<C>>,
    pub drafter: Drafter,
    pub statistics: Statistics,
    /// The rows of the decode step that was queued ahead, if one was.
    ahead: Option<Vec<Row>>,
    /// Whether a draft run was queued instead, and has not been waited for.
    is_drafting: bool,
    /// The result of the last draft run that has.
    predicted: Vec<u32>,
}

#[derive(Clone, Copy)]
struct Row {
    job: u64,
    position: usize,
    /// Absent if it is the pick of the step before.
    token: Option<u32>,
}

impl Row {
    /// Whether the row is that of a job's latest token.
    fn holds<C>(self, Slot { job, .. }: &Slot<C>) -> bool {
        (self.job, self.position + 1) == (job.id, job.tokens.len())
            && self.token.is_none_or(|token| token == job.tokens[self.position])
    }
}

impl<C> Batch<C> {
    pub fn new(drafter: Drafter) -> Self {
        Self {
            running: Vec::new(),
            ended: Vec::new(),
            drafter,
            statistics: Statistics::default(),
            ahead: None,
            is_drafting: false,
            predicted: Vec::new(),
        }
    }

    /// Whether the next step is on the device already, so that no job can join it.
    pub fn is_ahead(&self) -> bool {
        self.ahead.is_some()
    }

    /// Takes one decode step's picks. If the batch `stays` as it is, the next step is queued first.
    pub fn step(
        &mut self,
        session: &mut Session,
        stays: bool,
        report: Report<C>,
    ) -> Result<(), Error> {
        let rows = match self.ahead.take() {
            Some(rows) => rows,
            None => self.launch(session)?,
        };
        if rows.is_empty() {
            return Ok(());
        }
        if !self.launch_drafts(session, &rows)? && stays {
            self.ahead = self.launch_ahead(session, &rows)?;
        }
        self.take_picks(session, &rows, report)
    }

    /// Waits for whatever was queued, so that the session can run something else. A step that was
    /// ahead is discarded.
    pub fn settle(&mut self, session: &mut Session) -> Result<(), Error> {
        if std::mem::take(&mut self.is_drafting) {
            self.predicted = session.result()?;
        }
        self.ahead.take().map_or(Ok(()), |_| session.result().map(drop))
    }

    /// Starts a step for the latest token of each job that is not behind, and for their drafts.
    fn launch(&mut self, session: &mut Session) -> Result<Vec<Row>, Error> {
        let drafts = self.draft(session)?;
        let (mut rows, mut places, mut tokens) = (Vec::new(), Vec::new(), Vec::new());
        for (Slot { job, sequence, .. }, draft) in self.running.iter().zip(drafts) {
            let latest = job.tokens.len() - 1;
            for (position, &token) in (latest..).zip(job.tokens[latest..].iter().chain(&draft)) {
                rows.push(Row { job: job.id, position, token: Some(token) });
                places.push((sequence, position));
                tokens.push(token);
            }
        }
        if !rows.is_empty() {
            session.start_decoding(&places, &tokens)?;
            session.submit_decode(&places)?;
        }
        // Only now, with the step queued behind it, does the host need the draft run's tokens.
        self.settle(session)?;
        for token in rows.iter_mut().filter_map(|row| row.token.as_mut()) {
            *token =
                token.checked_sub(mtp::drafted(0)).map_or(*token, |n| self.predicted[n as usize]);
        }
        Ok(rows)
    }

    /// A draft for each job that is not behind. They share the rows that a step has to spare.
    fn draft(&mut self, session: &mut Session) -> Result<Vec<Vec<u32>>, Error> {
        let jobs = self.running.iter().filter(|slot| !slot.is_behind).count();
        let (mut spare, mut lengths) = (session.blueprint().decode_rows() - jobs, Vec::new());
        for (index, Slot { job, sequence, drafts, .. }) in
            self.running[..jobs].iter_mut().enumerate()
        {
            let offer = self.drafter.offer(drafts, job, session.blueprint());
            let len = offer.min(spare.div_ceil(jobs - index));
            lengths.push(if session.reserve(sequence, job.tokens.len() + len)? { len } else { 0 });
            spare -= lengths[index];
        }
        self.drafter.draft(&mut self.running, &lengths, session.blueprint().vocabulary)
    }

    /// Queues the model's own drafts from the step in flight, if any job is to have some.
    fn launch_drafts(&mut self, session: &mut Session, rows: &[Row]) -> Result<bool, Error> {
        let (len, mut runs) = (session.blueprint().mtp, Vec::new());
        if len == 0 || self.running.len() > session.blueprint().mtp_sequences() {
            return Ok(false);
        }
        for slot in &mut self.running {
            let Some(row) = rows.iter().position(|row| row.job == slot.job.id) else { continue };
            let drafted = rows[row + 1..].iter().filter(|row| row.job == slot.job.id).count();
            // The block's rows go on from the last row that can be accepted.
            let end = slot.job.tokens.len() + drafted + len - 1;
            if rows[row].holds(slot)
                && end < slot.job.positions()
                && slot.drafts.wants_prediction(&slot.job, session.blueprint())
                && session.reserve(&slot.sequence, end)?
            {
                slot.drafts.prediction = Some(runs.len() * len);
                runs.push((
                    &slot.sequence,
                    Verified { row, position: rows[row].position, drafted },
                ));
            }
        }
        if !runs.is_empty() {
            session.submit_drafts(&runs)?;
            self.is_drafting = true;
        }
        Ok(self.is_drafting)
    }

    /// Queues the step after the one in flight, if the device can feed every job by itself.
    fn launch_ahead(
        &mut self,
        session: &mut Session,
        rows: &[Row],
    ) -> Result<Option<Vec<Row>>, Error> {
        if !session.blueprint().runs_ahead() || rows.len() != self.running.len() {
            return Ok(None);
        }
        let has_spare_rows = rows.len() < session.blueprint().decode_rows();
        for (slot, row) in self.running.iter_mut().zip(rows) {
            let goes_on = row.holds(slot)
                && slot.job.trusts_device()
                && slot.job.tokens.len() < slot.job.positions()
                && session.reserve(&slot.sequence, slot.job.tokens.len() + 1)?;
            let Slot { job, drafts, .. } = slot;
            if !goes_on
                || (has_spare_rows && self.drafter.offer(drafts, job, session.blueprint()) > 0)
            {
                return Ok(None);
            }
        }
        let next = |row: &Row| Row { position: row.position + 1, token: None, ..*row };
        let rows = Vec::from_iter(rows.iter().map(next));
        let slots = self.running.iter().zip(&rows);
        let places: Vec<Place> = slots.map(|(slot, row)| (&slot.sequence, row.position)).collect();
        session.submit_decode(&places)?;
        Ok(Some(rows))
    }

    /// Waits for a step, and gives each job the picks of its rows for as long as they hold.
    fn take_picks(
        &mut self,
        session: &mut Session,
        rows: &[Row],
        report: Report<C>,
    ) -> Result<(), Error> {
        let picks = session.result()?;
        self.statistics.steps += 1;
        let mut end = 0;
        for own in rows.chunk_by(|a, b| a.job == b.job) {
            end += own.len();
            let slot = self.running.iter().position(|slot| slot.job.id == own[0].job);
            let Some(index) = slot else { continue };
            let (mut held, mut outcome) = (0, Ok(None));
            for row in end - own.len()..end {
                if matches!(outcome, Ok(None)) && rows[row].holds(&self.running[index]) {
                    outcome = self.advance(session, index, (row, picks[row]), report);
                    held += 1;
                }
            }
            if let drafted @ 1.. = own.len() - 1 {
                let Slot { job, drafts, .. } = &mut self.running[index];
                if session.blueprint().backs_off {
                    drafts.judge(drafted, held - 1, job.tokens.len());
                }
                self.statistics.drafted += drafted as u64;
                self.statistics.accepted += held as u64 - 1;
            }
            self.conclude(index, outcome, report)?;
        }
        Ok(())
    }

    /// Gives a job the token for the pick of one of the latest run's rows.
    pub fn advance(
        &mut self,
        session: &mut Session,
        index: usize,
        (row, pick): (usize, u32),
        report: Report<C>,
    ) -> Outcome {
        if pick == NO_PICK {
            return Err(Error::NotFinite);
        }
        let Slot { job, sequence, drafts, .. } = &mut self.running[index];
        // A step ahead has overwritten the logits, so a row that needs them is run again.
        let rating = session.rating(row, &job.sampling);
        if rating.is_none() && job.sampling.log_probabilities.is_some() {
            job.need_logits();
            if self.ahead.is_some() {
                return Ok(None);
            }
        }
        let token = match job.follow(pick)? {
            true => pick,
            false if self.ahead.is_some() => return Ok(None),
            false => {
                // The device has drafted on from its own pick.
                drafts.prediction = None;
                job.redraw(session.logits_of(row)?)?
            }
        };
        let log_probabilities = match rating.filter(|_| token == pick) {
            None => job.log_probabilities(token, || session.logits_of(row))?,
            rated => rated,
        };
        job.tokens.push(token);
        session.push(sequence, token)?;
        self.statistics.generated += 1;
        report(&job.client, Event::Token { token, log_probabilities });
        Ok(job.finish())
    }

    /// Ends a job that has finished or failed. A failure of the device is everybody's.
    pub fn conclude(
        &mut self,
        index: usize,
        outcome: Outcome,
        report: Report<C>,
    ) -> Result<(), Error> {
        let last = match outcome {
            Ok(None) => return Ok(()),
            Ok(Some(finish)) => Event::Finished(finish),
            Err(error @ Error::Backend(_)) => return Err(error),
            Err(error) => Event::Failed(error),
        };
        report(&self.running[index].job.client, last);
        self.ended.push(self.running.remove(index));
        Ok(())
    }
}
