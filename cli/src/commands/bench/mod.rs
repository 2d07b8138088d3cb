//! `whip bench`: llama-bench's tests, with decoding timed as real generation.

mod ablation;
mod host;
mod markdown;
mod matrices;
mod peer;
mod profile;
mod provenance;
mod report;
mod rows;
mod runner;
mod suite;
mod sweep;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Value, to_string_pretty};
use whipcrack_core::gguf::Gguf;
use whipcrack_engine::measure::{self, StandIn};
use whipcrack_engine::{Model, Role};

use self::host::MemoryWatch;
use self::matrices::MatrixFlags;
use self::peer::PeerFlags;
use self::profile::Profile;
use self::provenance::Provenance;
use self::report::{FirstToken, Memory, Report, Speed, Spread, Start};
use self::rows::{Format, Row};
pub use self::runner::filler;
use self::runner::{Runner, Workload};
use self::suite::{Suite, SuiteFlags, Test};
use self::sweep::Sweep;
use crate::args::Setup;
use crate::output::Output;
use crate::sampling::{SamplingFlags, Usually};
use crate::speculation;

#[derive(clap::Args)]
#[command(mut_group("Source", |group| group.required(false)))]
#[command(mut_arg("model", |arg| arg.required_unless_present_any(["hf_repo", "matrices", "tensors", "report"])))]
pub struct Bench {
    #[command(flatten)]
    suite: SuiteFlags,
    /// Run the tests again without each optimization in turn, or each of those named
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', num_args = 0..)]
    ablate: Option<Vec<String>>,
    /// Show the device's time, bytes and FLOP for each kind of step
    #[arg(long)]
    profile: bool,
    /// Profile, and write every step to this file as a Chrome trace
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Add the machine, the build, the model's hash and conformance, for pasting into an issue. With no model, make random ones
    #[arg(long)]
    report: bool,
    /// Print JSON in place of Markdown
    #[arg(long)]
    json: bool,
    /// Print Markdown, or llama-bench's rows in another format
    #[arg(short, long, value_name = "FORMAT", default_value = "md")]
    #[arg(conflicts_with_all = ["json", "reuse", "ablate", "profile", "report", "peer"])]
    output: Format,
    /// Generate with drafts from the model's own block for multi-token prediction
    #[arg(long, value_name = "TYPE", default_value = "none", value_parser = ["none", "draft-mtp"])]
    spec_type: String,
    #[command(flatten)]
    peer: PeerFlags,
    #[command(flatten)]
    sweep: Sweep,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    matrix_flags: MatrixFlags,
}

impl Bench {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        if self.matrix_flags.are_given() {
            return self
                .sweep
                .0
                .iter()
                .try_for_each(|(_, it)| self.matrix_flags.run(it, self.json, out));
        }
        // A file's own settings would make models differ in more than their weights.
        let sampling = self.sampling.sampling(&Default::default(), Usually::Greedy);
        let suite = self.suite.suite(sampling, self.output == Format::Md)?;
        self.ablate.iter().flatten().try_for_each(|name| ablation::check(name))?;
        self.peer.check()?;
        let runs = self.runs()?;
        let is_one = runs.len() == 1;
        ensure!(is_one || self.trace.is_none(), "a trace is of one run; give each flag one value");

        let (mut reports, mut rows) = (Vec::new(), Vec::new());
        for (n, (label, setup, stand_in)) in runs.into_iter().enumerate() {
            // Conformance does not depend on the stand-in.
            let is_checked = self.report && (stand_in.is_none() || n == 0);
            let (report, more) = self.measure(setup, stand_in, &suite, is_checked)?;
            match self.output {
                Format::Md if self.json => reports.push(report),
                Format::Md if is_one => markdown::write(out, &report)?,
                Format::Md => {
                    writeln!(out, "##{label}\n")?;
                    markdown::write(out, &report)?;
                    writeln!(out)?;
                }
                Format::Jsonl => {
                    more.into_iter().try_for_each(|row| writeln!(out, "{}", Value::from(row)))?;
                }
                Format::Csv | Format::Json => rows.extend(more),
            }
        }
        match (self.output, &reports[..]) {
            (Format::Csv, _) => rows::write_csv(out, &rows)?,
            (Format::Json, _) => writeln!(out, "{}", to_string_pretty(&rows)?)?,
            (_, []) => {}
            (_, [report]) => writeln!(out, "{}", to_string_pretty(report)?)?,
            (_, reports) => writeln!(out, "{}", to_string_pretty(reports)?)?,
        }
        Ok(())
    }

    /// Each run's heading and setup, and the model to make if it names none.
    fn runs(&self) -> Result<Vec<(String, &Setup, Option<StandIn>)>> {
        let mut runs = Vec::new();
        for (label, setup) in &self.sweep.0 {
            if setup.source.is_given() {
                runs.push((label.clone(), setup, None));
            } else {
                let models = StandIn::fitting(&setup.hardware.options())?;
                runs.extend(models.map(|it| (format!(" {}{label}", it.name), setup, Some(it))));
            }
        }
        Ok(runs)
    }

    /// Loads a model and runs the suite on it.
    fn measure(
        &self,
        setup: &Setup,
        stand_in: Option<StandIn>,
        suite: &Suite,
        is_checked: bool,
    ) -> Result<(Report, Vec<Row>)> {
        let trace = self.trace.as_deref().map(Output::create).transpose()?;
        let path = stand_in.map_or_else(|| setup.source.path(), |it| Ok(it.name.into()))?;
        let made = stand_in.map(StandIn::file);

        let (start, watch) = (Instant::now(), MemoryWatch::start());
        let model = match &made {
            Some(bytes) => Model::new(Gguf::from_bytes(bytes.clone())?)?,
            None => setup.source.open_at(&path)?,
        };
        let mut options = setup.options(&model);
        if self.spec_type != "none" {
            speculation::require_mtp(&model)?;
            options.mtp = speculation::MTP_DRAFT;
        }
        let workload = Workload::new(&model, options, suite)?;
        let mut runner = Runner::load(&workload)?;
        let (load, device) = (start.elapsed(), runner.blueprint().device().clone());
        eprintln!("{device}");
        runner.first_token()?;
        let start = Start { load: load.as_secs_f64(), first_token: start.elapsed().as_secs_f64() };
        let host = watch.finish();

        let first_tokens = first_tokens(&mut runner, suite)?;
        let (mut speeds, mut profiles, mut peer) = (Vec::new(), Vec::new(), None);
        let mut memory = Memory::of(runner.blueprint(), host);
        for tests in suite.tests.chunk_by(|a, b| a.depth == b.depth) {
            for &test in tests {
                speeds.push(speed(&mut runner, test)?);
                if self.profile || trace.is_some() {
                    profiles.push(Profile::take(&mut runner, test)?);
                }
            }
            memory.update(runner.blueprint());
            let latest = speeds.len() - tests.len();
            if let Some(theirs) = self.peer.prepare(&path, &workload, &device, &speeds[latest..]) {
                let build;
                (runner, build) = runner.make_way(|| theirs.run(&mut speeds[latest..]))?;
                peer = Some(build);
            }
        }
        let ablations = match &self.ablate {
            Some(names) => ablation::run(runner, names, &speeds)?,
            None => {
                drop(runner);
                Vec::new()
            }
        };
        let options = &workload.options;
        let bandwidth = speeds.iter().any(|speed| speed.bytes_per_second.is_some());
        let bandwidth = bandwidth.then(|| measure::bandwidth(options)).transpose()?;
        speeds.iter_mut().for_each(|speed| speed.compare_with(bandwidth));
        if let Some(file) = trace {
            profile::write_trace(file, &profiles)?;
        }

        let rows = speeds.iter().map(|speed| rows::row(&path, &workload, &device, speed)).collect();
        let provenance = match made {
            _ if !is_checked => None,
            Some(bytes) => Some(Provenance::gather(&mut &*bytes, &device, options)?),
            None => Some(Provenance::gather(&mut File::open(&path)?, &device, options)?),
        };
        let report = Report {
            model: path.file_name().unwrap_or_default().to_string_lossy().into(),
            device: device.to_string(),
            provenance,
            peer,
            start,
            memory,
            bandwidth,
            speeds,
            first_tokens,
            ablations,
            profiles,
        };
        Ok((report, rows))
    }
}

fn speed(runner: &mut Runner, test: Test) -> Result<Speed> {
    let mut speed = Speed::new(test, runner.times(test)?);
    let rate = speed.tokens_per_second.median;
    eprintln!("{test}: {rate:.1} tok/s");
    speed.bytes_per_second = (test.role == Role::Decode && test.prompt == 0).then(|| {
        let step = measure::decode_bytes(runner.blueprint(), test.sequences, test.middle());
        step as f64 * rate / test.sequences as f64
    });
    let tokens = (runner.workload.suite.repetitions * test.tokens * test.sequences) as f64;
    speed.hit_rate = runner.traffic.and_then(|traffic| traffic.hit_rate());
    speed.bus_bytes_per_token = runner.traffic.map(|traffic| traffic.bytes as f64 / tokens);
    Ok(speed)
}

fn first_tokens(runner: &mut Runner, suite: &Suite) -> Result<Vec<FirstToken>> {
    let measure = |&[reused, cold]: &[Test; 2]| {
        let (prefix, added) = (reused.depth, reused.tokens);
        let (cold, reused) = (Spread::of(runner.times(cold)?), Spread::of(runner.times(reused)?));
        eprintln!("first token at {prefix}+{added}: {:.1} ms", reused.median * 1e3);
        Ok(FirstToken { prefix, added, reused, cold })
    };
    suite.turns.iter().map(measure).collect()
}
