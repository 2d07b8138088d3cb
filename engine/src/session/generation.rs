//! Generating one sequence, with the device a step ahead of the host.

use whipcrack_core::backend::IN_FLIGHT;
use whipcrack_core::graph::Counts;
use whipcrack_core::plan::Role;

use super::{Sequence, Session};
use crate::Error;

/// The tokens that follow a prompt; see [`Session::generate`].
///
/// A decode step feeds its pick to the next on the device, so the next is queued before this one's
/// result is read. Dropping the iterator discards a step that ran past the end.
pub struct Generation<'s> {
    session: &'s mut Session,
    sequence: &'s Sequence,
    stage: Stage,
    in_flight: usize,
}

#[derive(Clone, Copy)]
enum Stage {
    /// The prompt's pick has not been given out.
    Prefilled(u32),
    /// It has, and the device has yet to be told of it.
    Starting(u32),
    Running,
    Failed,
}

impl<'s> Generation<'s> {
    pub(super) fn new(session: &'s mut Session, sequence: &'s Sequence, first: u32) -> Self {
        Self { session, sequence, stage: Stage::Prefilled(first), in_flight: 0 }
    }

    fn advance(&mut self) -> Result<Option<u32>, Error> {
        let claim = self.session.pages.claim(self.sequence)?;
        let room = claim.limit - claim.len;
        match self.stage {
            Stage::Prefilled(token) => {
                self.stage = Stage::Starting(token);
                return Ok(Some(token));
            }
            Stage::Failed => return Ok(None),
            _ if room == 0 => return Ok(None),
            Stage::Starting(token) => {
                self.session.start_decoding(&[(self.sequence, token)])?;
                self.stage = Stage::Running;
            }
            Stage::Running => {}
        }
        let ahead = if self.session.blueprint.run_ahead { IN_FLIGHT } else { 1 };
        while self.in_flight < ahead.min(room) {
            let plan = self.session.blueprint.plan_for(Role::Decode, 1);
            self.session.submit(plan, Counts::all(1))?;
            self.in_flight += 1;
        }
        self.in_flight -= 1;
        let token = self.session.wait()?.pop();
        self.session.pages.claim(self.sequence)?.len += 1;
        Ok(token)
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.advance().inspect_err(|_| self.stage = Stage::Failed).transpose()
    }
}

impl Drop for Generation<'_> {
    fn drop(&mut self) {
        // A device that has failed will fail the next call too.
        (0..self.in_flight).for_each(|_| _ = self.session.executor.wait());
        self.session.logit_rows = 0;
    }
}
