//! A loaded model, and the timing of tests on it.

use std::time::Instant;

use anyhow::{Result, ensure};
use whipcrack_core::graph::{CHUNK, PAGE};
use whipcrack_engine::{
    Blueprint, Error, Model, Options, Role, Sampling, Sequence, Session, StepTime, Traffic, measure,
};

use super::report::Spread;
use super::suite::{Suite, Test};

/// The length of the prompt with which the time from the start to the first token is measured.
const FIRST_PROMPT_TOKENS: usize = 16;
/// A prime, so that its multiples spread over the whole vocabulary.
const FILLER_STRIDE: usize = 7919;

/// Arbitrary tokens, the same in every run.
pub fn filler(model: &Model, len: usize) -> Vec<u32> {
    (0..len).map(|n| (n * FILLER_STRIDE % model.vocabulary()) as u32).collect()
}

/// A suite, and a model with options that make room for it.
#[derive(Clone)]
pub struct Workload<'a> {
    pub model: &'a Model,
    pub options: Options,
    pub suite: &'a Suite,
}

impl<'a> Workload<'a> {
    pub fn new(model: &'a Model, options: Options, suite: &'a Suite) -> Result<Self> {
        let mut workload = Self { model, options, suite };
        let room = |test: &Test| test.sequences * workload.limit(test.sequences);
        let needed = suite.all().map(room).max().unwrap_or_default();
        let available = *workload.options.context.get_or_insert(needed);
        ensure!(
            needed <= available.next_multiple_of(PAGE),
            Error::ContextFull { needed, available }
        );
        workload.options.context = Some(available.max(needed));
        workload.options.sequences = suite.all().map(|test| test.sequences).max().unwrap_or(1);
        Ok(workload)
    }

    /// How a test's n-th sequence picks. A greedy loop on random weights soon repeats a token, and
    /// would find that token's experts in the device's cache, so a model with experts always draws.
    fn sampling(&self, test: Test, n: usize) -> Sampling {
        let mut sampling =
            if test.sampled { self.suite.sampling.clone() } else { Sampling::GREEDY };
        if test.role == Role::Decode && measure::has_experts(self.model) {
            sampling.seed = sampling.seed.wrapping_add(n as u32);
            if !test.sampled {
                sampling.temperature = 1.0;
            }
        }
        sampling
    }

    /// The positions to reserve for each of so many sequences. Lone ones all get the same, and
    /// batched ones too, so that what one test has filled serves the next.
    fn limit(&self, sequences: usize) -> usize {
        let alike = self.suite.all().filter(|test| (test.sequences > 1) == (sequences > 1));
        alike.map(|test| test.end()).fold(FIRST_PROMPT_TOKENS, usize::max).next_multiple_of(PAGE)
    }
}

pub struct Runner<'a> {
    pub workload: &'a Workload<'a>,
    session: Session,
    sequences: Vec<Sequence>,
    /// The positions that are reserved for each of the sequences.
    limit: usize,
    /// The n-th sequence's text starts at the n-th token.
    text: Vec<u32>,
    /// What crossed the bus in the timed runs of the last test.
    pub traffic: Option<Traffic>,
}

impl<'a> Runner<'a> {
    pub fn load(workload: &'a Workload) -> Result<Self> {
        let session = Session::new(workload.model, &workload.options)?;
        let text =
            filler(workload.model, session.blueprint().context() + workload.options.sequences);
        Ok(Self { workload, session, sequences: Vec::new(), limit: 0, text, traffic: None })
    }

    pub fn blueprint(&self) -> &Blueprint {
        self.session.blueprint()
    }

    /// Runs another program that loads the same model. Ours is unloaded meanwhile, unless the device
    /// could hold it three times.
    pub fn make_way<T>(self, other: impl FnOnce() -> Result<T>) -> Result<(Self, T)> {
        let (workload, blueprint) = (self.workload, self.blueprint());
        let roomy =
            blueprint.device().memory.is_some_and(|all| all > 3 * blueprint.footprint().total);
        let kept = roomy.then_some(self);
        let result = other()?;
        Ok((kept.map_or_else(|| Self::load(workload), Ok)?, result))
    }

    pub fn first_token(&mut self) -> Result<()> {
        self.time(Test::prompt(FIRST_PROMPT_TOKENS as u32, 0)).map(drop)
    }

    /// Tokens a second, of all sequences together.
    pub fn rate(&mut self, test: Test) -> Result<Spread> {
        Ok(Spread::of_rates(test, &self.times(test)?))
    }

    /// The seconds of each repetition.
    pub fn times(&mut self, test: Test) -> Result<Vec<f64>> {
        self.time(test)?;
        let before = self.session.traffic()?;
        let times = (0..self.workload.suite.repetitions).map(|_| self.time(test));
        let times = times.collect::<Result<_>>()?;
        self.traffic = self.session.traffic()?.zip(before).map(|(now, before)| now.since(before));
        Ok(times)
    }

    /// The steps of several runs: the first chunk of a prompt, or the middle token of an answer.
    pub fn profile(&mut self, test: Test) -> Result<Vec<Vec<StepTime>>> {
        self.seek(test, if test.role == Role::Prompt { test.depth } else { test.middle() })?;
        let batch = Vec::from_iter(&self.sequences[..test.sequences]);
        let mut run = || Ok(self.session.profile(&batch, test.role, test.tokens)?);
        run()?;
        (0..self.workload.suite.repetitions).map(|_| run()).collect()
    }

    /// Every token is picked and reaches the host.
    fn time(&mut self, test: Test) -> Result<f64> {
        if test.prompt > 0 {
            let prompt = Test { role: Role::Prompt, tokens: test.prompt, prompt: 0, ..test };
            let answer = Test { depth: test.depth + test.prompt, prompt: 0, ..test };
            return Ok(self.time(prompt)? + self.time(answer)?);
        }
        self.seek(test, test.depth)?;
        let Self { session, sequences, text, .. } = self;
        let (first, mut start) = (&sequences[0], Instant::now());
        match test.role {
            Role::Prompt => {
                let kept = session.reuse(first, &text[..test.end()])?;
                // A recurrent model goes back to a checkpoint, and that is a part of its time.
                let slack = if session.blueprint().checkpoints() > 0 { 2 * CHUNK } else { 0 };
                let is_near = (kept..=kept + slack).contains(&test.depth);
                ensure!(is_near, "{test} reused {kept} tokens, so its time is wrong");
                session.prefill(first, &text[kept..test.end()])?;
            }
            Role::Decode => {
                let batch = sequences[..test.sequences].iter().enumerate();
                let prompts = batch.map(|(n, sequence)| (sequence, &text[n + test.depth..][..1]));
                let mut answers = session.generate_together(&Vec::from_iter(prompts))?;
                start = Instant::now();
                let tokens = test.sequences * (1 + test.tokens);
                answers.by_ref().take(tokens).try_for_each(|token| token.map(drop))?;
                // Dropping the answers waits for the step that ran ahead.
                return Ok(start.elapsed().as_secs_f64());
            }
        }
        Ok(start.elapsed().as_secs_f64())
    }

    /// Leaves `depth` tokens in each of a test's sequences, prefilling only those that it lacks.
    fn seek(&mut self, test: Test, depth: usize) -> Result<()> {
        let (session, limit) = (&mut self.session, self.workload.limit(test.sequences));
        if std::mem::replace(&mut self.limit, limit) != limit {
            self.sequences.drain(..).for_each(|sequence| session.release(sequence));
        }
        while self.sequences.len() < test.sequences {
            self.sequences.push(session.admit(limit, Sampling::GREEDY)?);
        }
        for (n, sequence) in self.sequences[..test.sequences].iter().enumerate() {
            let text = &self.text[n..];
            let kept = session.reuse(sequence, &text[..=depth])?;
            if kept < depth {
                session.prefill(sequence, &text[kept..depth])?;
            }
            session.set_sampling(sequence, self.workload.sampling(test, n))?;
        }
        Ok(())
    }
}
