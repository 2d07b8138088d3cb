//! From a scheduler's events to a reply's thinking, text and calls.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

use whipcrack_text::{Call, Delta as Read, Message, TurnReader};

use super::{Delta, StopReason, Usage};
use crate::{Error, Event, Finish, LogProbabilities, Request};

/// Reads one request's [events](Event). A clone reads another request with the same prompt.
#[derive(Clone, Debug)]
pub struct Stream<'t> {
    reader: TurnReader<'t>,
    /// The tokens that end generation, and are no part of the text.
    ends: Vec<u32>,
    /// The prompt's tokens that have yet to be echoed.
    echo: VecDeque<u32>,
    message: Message,
    usage: Usage,
    started: Option<Instant>,
    /// The time of the latest event.
    latest: Instant,
    is_finished: bool,
    /// What the call in progress will return.
    deltas: Vec<Delta>,
}

impl<'t> Stream<'t> {
    pub(super) fn new(request: &Request, reader: TurnReader<'t>, ends: Vec<u32>) -> Self {
        Self {
            reader,
            ends,
            echo: if request.echo { request.prompt.clone().into() } else { VecDeque::new() },
            message: Message::assistant(""),
            usage: Usage { prompt: request.prompt.len(), ..Usage::default() },
            started: None,
            latest: Instant::now(),
            is_finished: false,
            deltas: Vec::new(),
        }
    }

    /// What becomes final with an event, which may be nothing. An error is the request's own.
    ///
    /// A stop string finishes the stream before its request. Later events are ignored, and the
    /// caller should [cancel](crate::Scheduler::retain) the request.
    pub fn push(&mut self, event: Event) -> Result<Vec<Delta>, Error> {
        self.push_at(event, Instant::now())
    }

    /// The same for an event that was reported at another time, which its usage then goes by.
    pub fn push_at(&mut self, event: Event, time: Instant) -> Result<Vec<Delta>, Error> {
        self.latest = time;
        match event {
            _ if self.is_finished => {}
            Event::Started { cached } => {
                (self.started, self.usage.cached) = (Some(time), cached);
                self.deltas.push(Delta::Started);
                self.echo_token(None);
            }
            Event::Token { log_probabilities, .. } if !self.echo.is_empty() => {
                self.echo_token(log_probabilities);
            }
            Event::Token { token, log_probabilities } => self.read_token(token, log_probabilities),
            Event::Finished(Finish::End) => self.finish(StopReason::End),
            Event::Finished(Finish::Length) => self.finish(StopReason::Length),
            Event::Finished(Finish::Context) => self.finish(StopReason::Context),
            Event::Failed(error) => {
                self.is_finished = true;
                return Err(error);
            }
        }
        Ok(std::mem::take(&mut self.deltas))
    }

    /// Finishes the stream early, and returns the text that was held back.
    pub fn cancel(&mut self) -> Vec<Delta> {
        if !self.is_finished {
            self.finish(StopReason::Cancelled);
        }
        std::mem::take(&mut self.deltas)
    }

    /// Whether it has given [`Delta::Finished`], or failed.
    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// The reply so far, as a message for the conversation's next turn.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// What the reply has taken so far.
    pub fn usage(&self) -> Usage {
        self.usage
    }

    fn echo_token(&mut self, log_probabilities: Option<LogProbabilities>) {
        let echoed = |token| Delta::PromptToken { token, log_probabilities };
        self.deltas.extend(self.echo.pop_front().map(echoed));
    }

    fn read_token(&mut self, token: u32, log_probabilities: Option<LogProbabilities>) {
        self.clock();
        self.usage.generated += 1;
        self.deltas.push(Delta::Token { token, log_probabilities });
        // With `ignore_eos`, generation goes on past such a token.
        if !self.ends.contains(&token) {
            self.reader.push(token).into_iter().for_each(|read| self.add(read));
        }
        if self.reader.has_ended() {
            self.finish(StopReason::End);
        }
    }

    fn add(&mut self, read: Read) {
        let Message { thought, content, calls, .. } = &mut self.message;
        self.deltas.push(match read {
            Read::Thought(more) => {
                self.usage.thinking = self.usage.generated;
                *thought += &more;
                Delta::Thinking(more)
            }
            Read::Text(more) => {
                *content += &more;
                Delta::Text(more)
            }
            Read::Call(name) => {
                let id = format!("call_{:016x}", RandomState::new().hash_one(()));
                calls.push(Call { id: id.clone(), name: name.clone(), arguments: String::new() });
                Delta::Call { id, name }
            }
            Read::Arguments(more) => {
                calls.last_mut().into_iter().for_each(|call| call.arguments += &more);
                Delta::Arguments(more)
            }
            _ => return,
        });
    }

    fn finish(&mut self, reason: StopReason) {
        self.reader.finish().into_iter().for_each(|read| self.add(read));
        if self.usage.generated == 0 {
            self.clock();
        }
        let reason = match (reason, self.reader.stop()) {
            (_, Some(stop)) => StopReason::Stop(stop.into()),
            (StopReason::End, None) if !self.message.calls.is_empty() => StopReason::ToolCalls,
            (reason, None) => reason,
        };
        self.is_finished = true;
        self.deltas.push(Delta::Finished { reason, usage: self.usage });
    }

    /// Counts the time since the start as prefill until the first token, and then as decoding.
    fn clock(&mut self) {
        let elapsed = self.started.map(|start| self.latest - start).unwrap_or_default();
        match self.usage.generated {
            0 => self.usage.prefill = elapsed,
            _ => self.usage.decode = elapsed.saturating_sub(self.usage.prefill),
        }
    }
}
