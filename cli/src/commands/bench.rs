//! `whip bench`: llama-bench's tests, with decoding timed as real generation.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::Result;
use whipcrack_engine::{Kind, Role, Sampling, Sequence, Session, StepTime, read_bandwidth};

use crate::args::{self, Setup};

#[derive(clap::Args)]
pub struct Bench {
    /// Prompt lengths to time; 0 for none
    #[arg(short = 'p', long, value_name = "N,...", value_delimiter = ',', default_value = "512")]
    n_prompt: Vec<u32>,
    /// Numbers of tokens to generate; 0 for none
    #[arg(short = 'n', long, value_name = "N,...", value_delimiter = ',', default_value = "128")]
    n_gen: Vec<u32>,
    /// Tokens already in the context
    #[arg(short = 'd', long, value_name = "N,...", value_delimiter = ',', default_value = "0")]
    n_depth: Vec<u32>,
    /// Timed runs of each test, after one that is not timed
    #[arg(short, long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    repetitions: u16,
    /// Show the device's time for each kind of step too
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    setup: Setup,
}

#[derive(Clone, Copy)]
struct Test {
    role: Role,
    tokens: usize,
    depth: usize,
}

impl Bench {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        let model = self.setup.source.open()?;
        let tests = self.tests();
        let longest = tests.iter().map(|test| test.depth + test.tokens + 1).max().unwrap_or(1);
        let mut options = self.setup.options(&model);
        options.context.get_or_insert(longest);
        let start = Instant::now();
        let mut session = args::start(&model, &options)?;
        let sequence = session.admit(longest, Sampling::GREEDY)?;
        writeln!(out, "loaded in {:.2} s", start.elapsed().as_secs_f64())?;
        if session.blueprint().device().kind == Kind::Processor {
            writeln!(
                out,
                "these threads read memory at {:.1} GB/s",
                read_bandwidth(options.threads) / 1e9
            )?;
        }
        let text: Vec<u32> = (0..longest).map(|n| (n * 7919 % model.vocabulary()) as u32).collect();
        let mut runner = Runner { session, sequence, text };

        writeln!(
            out,
            "\n| test | median tok/s | slowest | fastest | weights GB/s |\n|---|--:|--:|--:|--:|"
        )?;
        let mut profiles = Vec::new();
        for test in tests {
            runner.fill(test.depth)?;
            runner.time(test)?;
            let mut times: Vec<Duration> =
                (0..self.repetitions).map(|_| runner.time(test)).collect::<Result<_>>()?;
            times.sort();
            let [median, slowest, fastest] = [times.len() / 2, times.len() - 1, 0]
                .map(|n| test.tokens as f64 / times[n].as_secs_f64());
            let bandwidth = match test.role {
                Role::Decode => format!(
                    "{:.1}",
                    median * runner.session.blueprint().footprint().read_per_token as f64 / 1e9
                ),
                Role::Prompt => String::new(),
            };
            writeln!(out, "| {test} | {median:.1} | {slowest:.1} | {fastest:.1} | {bandwidth} |")?;
            if self.profile {
                profiles.push((test, runner.profile(test)?));
            }
        }
        profiles.into_iter().try_for_each(|(test, steps)| print_profile(out, test, steps))
    }

    fn tests(&self) -> Vec<Test> {
        let lengths = self
            .n_prompt
            .iter()
            .map(|&n| (Role::Prompt, n))
            .chain(self.n_gen.iter().map(|&n| (Role::Decode, n)));
        let at = |&depth: &u32| {
            lengths.clone().map(move |(role, n)| Test {
                role,
                tokens: n as usize,
                depth: depth as usize,
            })
        };
        self.n_depth.iter().flat_map(at).filter(|test| test.tokens > 0).collect()
    }
}

struct Runner {
    session: Session,
    sequence: Sequence,
    text: Vec<u32>,
}

impl Runner {
    fn fill(&mut self, depth: usize) -> Result<()> {
        self.session.truncate(&self.sequence, 0)?;
        if depth > 0 {
            self.session.prefill(&self.sequence, &self.text[..depth])?;
        }
        Ok(())
    }

    /// Every token is picked and reaches the host. Generation starts from a prompt of one token,
    /// which is not timed.
    fn time(&mut self, test: Test) -> Result<Duration> {
        self.session.truncate(&self.sequence, test.depth)?;
        let text = &self.text[test.depth..];
        if test.role == Role::Prompt {
            let start = Instant::now();
            self.session.prefill(&self.sequence, &text[..test.tokens])?;
            return Ok(start.elapsed());
        }
        let tokens = self.session.generate(&self.sequence, &text[..1])?;
        let start = Instant::now();
        let mut tokens = tokens.take(test.tokens + 1);
        tokens.try_for_each(|token| token.map(drop))?;
        Ok(start.elapsed())
    }

    /// The second of two runs, for a device that has woken up.
    fn profile(&mut self, test: Test) -> Result<Vec<StepTime>> {
        self.session.truncate(
            &self.sequence,
            test.depth + if test.role == Role::Decode { test.tokens / 2 } else { 0 },
        )?;
        self.session.profile(&self.sequence, test.role, test.tokens)?;
        Ok(self.session.profile(&self.sequence, test.role, test.tokens)?)
    }
}

fn print_profile(out: &mut dyn Write, test: Test, mut steps: Vec<StepTime>) -> Result<()> {
    let total: f64 = steps.iter().map(|step| step.time.as_secs_f64()).sum();
    writeln!(
        out,
        "\n| one run of {test}, {:.0} us | steps | us each | share | GB/s | TFLOP/s |",
        total * 1e6
    )?;
    writeln!(out, "|---|--:|--:|--:|--:|--:|")?;
    steps.sort_by(|a, b| a.label.cmp(&b.label));
    for alike in steps.chunk_by(|a, b| a.label == b.label) {
        let (step, count) = (&alike[0], alike.len());
        let each = alike.iter().map(|step| step.time.as_secs_f64()).sum::<f64>() / count as f64;
        let (share, bandwidth, rate) = (
            each * count as f64 / total,
            step.weight_bytes as f64 / each,
            step.operations as f64 / each,
        );
        writeln!(
            out,
            "| {} | {count} | {:.1} | {:.1}% | {:.0} | {:.1} |",
            step.label,
            each * 1e6,
            share * 100.0,
            bandwidth / 1e9,
            rate / 1e12
        )?;
    }
    Ok(())
}

impl std::fmt::Display for Test {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", if self.role == Role::Prompt { "pp" } else { "tg" }, self.tokens)?;
        if self.depth > 0 { write!(f, " @ d{}", self.depth) } else { Ok(()) }
    }
}
