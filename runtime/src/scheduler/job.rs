//! A request in progress: all that it keeps when it loses its pages.

use super::{Finish, Request};
use crate::{Blueprint, Error, Grammar, LogProbabilities, Picture, Sampling, Sequence, Session};

/// For how many tokens the device stops running ahead after one that needed its logits.
const CAUTIOUS_TOKENS: usize = 32;

pub(super) struct Job<C> {
    pub id: u64,
    pub client: C,
    /// The prompt, and then what was generated.
    pub tokens: Vec<u32>,
    /// The length of the prompt.
    pub prompt: usize,
    pub pictures: Vec<Picture>,
    pub sampling: Sampling,
    pub has_started: bool,
    /// How many of the prompt's tokens need no [echo](Request::echo), or have had it.
    pub echoed: usize,
    /// How many tokens it can come to have, and what stops it there.
    most: (usize, Finish),
    cache_prompt: bool,
    ends: Vec<u32>,
    grammar: Option<Grammar>,
    /// Until it has this many tokens, its logits must stay at hand.
    cautious_until: usize,
}

impl<C> Job<C> {
    pub fn new(id: u64, request: Request, client: C, model: &Blueprint) -> Result<Self, Error> {
        request.check(model.vocabulary, model.context())?;
        let Request { prompt, max_tokens, sampling, ends, grammar, echo, cache_prompt, pictures } =
            request;
        let is_seen =
            |picture| model.encoder.as_ref().is_some_and(|it| it.projector.takes(picture));
        if !pictures.iter().all(is_seen) {
            return Err(Error::Invalid(
                "the session was not loaded with this image's projector".into(),
            ));
        }
        // The last token is picked and never computed, so it needs no place in the context.
        let most = match prompt.len().saturating_add(max_tokens.unwrap_or(usize::MAX)) {
            wanted if wanted <= model.context() + 1 => (wanted, Finish::Length),
            _ => (model.context() + 1, Finish::Context),
        };
        Ok(Self {
            id,
            client,
            prompt: prompt.len(),
            echoed: if echo { 1 } else { prompt.len() },
            tokens: prompt,
            pictures,
            sampling: sampling.checked(model.vocabulary)?,
            has_started: false,
            most,
            cache_prompt,
            ends,
            grammar,
            cautious_until: 0,
        })
    }

    /// A job that goes on from a sequence's tokens until its limit.
    pub fn on(
        session: &mut Session,
        sequence: &Sequence,
        id: u64,
        client: C,
    ) -> Result<Self, Error> {
        let ((limit, sampling), prompt) =
            (session.settings(sequence)?, session.tokens(sequence)?.to_vec());
        let max_tokens = Some(limit + 1 - prompt.len());
        Self::new(
            id,
            Request { max_tokens, sampling, ..Request::new(prompt) },
            client,
            session.blueprint(),
        )
    }

    /// The tokens that may come from the cache. Those whose logits are wanted must be run, as the
    /// prompt's last always is.
    pub fn reusable(&self) -> &[u32] {
        if !(self.cache_prompt || self.has_started) {
            return &[];
        }
        let scores = self.sampling.log_probabilities.is_some();
        &self.tokens[..if scores { self.echoed } else { self.prompt } - 1]
    }

    /// The most positions of the cache that it can use.
    pub fn positions(&self) -> usize {
        self.prompt.max(self.most.0 - 1)
    }

    /// Why it is over, if it is.
    pub fn finish(&self) -> Option<Finish> {
        let ended = self.tokens[self.prompt..].last().is_some_and(|last| self.ends.contains(last));
        if ended {
            Some(Finish::End)
        } else {
            (self.tokens.len() == self.most.0).then_some(self.most.1)
        }
    }

    /// Whether the device can go on from its next pick before the host has seen it.
    pub fn trusts_device(&self) -> bool {
        !self.sampling.uses_dry() && self.tokens.len() >= self.cautious_until
    }

    /// Keeps the device from running ahead for a while.
    pub fn need_logits(&mut self) {
        self.cautious_until = self.tokens.len() + CAUTIOUS_TOKENS;
    }

    /// Whether it can have several rows in a step. The device has penalties by sequence.
    pub fn takes_drafts(&self) -> bool {
        !self.sampling.reads_tokens()
    }

    /// Moves the grammar past a pick, if it allows that one.
    pub fn follow(&mut self, pick: u32) -> Result<bool, Error> {
        let allowed = self.grammar.as_mut().map_or(Ok(true), |grammar| grammar.follow(pick))?;
        if !allowed {
            self.need_logits();
        }
        Ok(allowed)
    }

    /// Draws among the tokens that the grammar allows, and moves it past that one. The noise is the
    /// first draw's, so without filters the two make one draw from the allowed tokens.
    pub fn redraw(&mut self, logits: &[f32]) -> Result<u32, Error> {
        let mut logits = logits.to_vec();
        self.grammar.iter_mut().try_for_each(|grammar| grammar.rule_out(&mut logits))?;
        let token = self.sampling.draw(&logits, &self.tokens);
        let stuck = || Error::Invalid("the model has no token that the grammar allows".into());
        self.follow(token)?.then_some(token).ok_or_else(stuck)
    }

    /// Those of a token, if they were asked for.
    pub fn log_probabilities<'a>(
        &self,
        token: u32,
        logits: impl FnOnce() -> Result<&'a [f32], Error>,
    ) -> Result<Option<LogProbabilities>, Error> {
        let of = |count: usize| Ok(self.sampling.rate(logits()?, &self.tokens, (token, count)));
        self.sampling.log_probabilities.map(of).transpose()
    }
}
