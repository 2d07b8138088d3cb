//! Taking turns with llama-bench.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Result, anyhow, ensure};
use serde::Deserialize;
use whipcrack_engine::{Device, Kind, Role};

use super::report::{Speed, Spread};
use super::runner::Workload;
use super::suite::Test;

/// llama-bench's default for `-ngl`, which is more layers than a model has.
const ALL_LAYERS: u32 = 99;
/// Its default for `-b`, which must be no less than `-ub`.
const DEFAULT_BATCH: usize = 2048;

#[derive(clap::Args)]
pub struct PeerFlags {
    /// Take turns with this llama-bench on the same file, and print ratios
    #[arg(long, value_name = "PATH", requires = "Source")]
    peer: Option<PathBuf>,
    /// More arguments for the peer. Where they list several settings, its best counts
    #[arg(last = true, value_name = "PEER_ARGUMENTS", requires = "peer")]
    arguments: Vec<String>,
}

/// One run of the peer, ready to start.
pub struct PeerRun {
    command: Command,
    /// Its arguments, but for the file and the tests.
    settings: String,
}

/// One of llama-bench's results.
#[derive(Deserialize)]
struct Row {
    build_commit: String,
    backends: String,
    n_prompt: usize,
    n_gen: usize,
    #[serde(default)]
    n_depth: usize,
    samples_ts: Vec<f64>,
}

impl PeerFlags {
    pub fn check(&self) -> Result<()> {
        if let Some(path) = &self.peer {
            ensure!(path.is_file(), "{}: no such program; give llama-bench's path", path.display());
        }
        Ok(())
    }

    /// The peer's run of some tests of one depth, if there is a peer and it has any of them.
    pub fn prepare(
        &self,
        model: &Path,
        workload: &Workload,
        device: &Device,
        speeds: &[Speed],
    ) -> Option<PeerRun> {
        let tests = Vec::from_iter(speeds.iter().map(|speed| speed.test).filter(is_shared));
        let (depth, options) = (tests.first()?.depth, &workload.options);
        let lengths = |role: Role| {
            let of_role = tests.iter().filter(|test| test.role == role);
            let lengths = BTreeSet::from_iter(of_role.map(|test| test.tokens.to_string()));
            if lengths.is_empty() { "0".into() } else { Vec::from_iter(lengths).join(",") }
        };
        let layers = if device.kind == Kind::Processor { 0 } else { ALL_LAYERS };
        let ours = [
            (["-ngl", "--n-gpu-layers"], Some(layers.to_string())),
            (["-fa", "--flash-attn"], Some("1".into())),
            (["-ub", "--ubatch-size"], Some(options.chunk.to_string())),
            (["-b", "--batch-size"], Some(options.chunk.max(DEFAULT_BATCH).to_string())),
            (["-ctk", "--cache-type-k"], Some(format!("{:?}", options.key_type).to_lowercase())),
            (["-ctv", "--cache-type-v"], Some(format!("{:?}", options.value_type).to_lowercase())),
            (["-t", "--threads"], options.threads.map(|threads| threads.to_string())),
            (["-r", "--repetitions"], Some(workload.suite.repetitions.to_string())),
        ];
        let is_free = |names: &[&str; 2]| !self.arguments.iter().any(|arg| names.contains(&&**arg));
        let ours = ours.into_iter().filter(|(names, _)| is_free(names));
        let ours = ours.filter_map(|([name, _], value)| Some([name.into(), value?])).flatten();
        let settings: Vec<String> = ours.chain(self.arguments.iter().cloned()).collect();

        // Joining keeps a bare name from being looked up in PATH.
        let mut command = Command::new(Path::new(".").join(self.peer.as_ref()?));
        command.args([OsStr::new("-m"), model.as_os_str()]).args(&settings);
        command.args(["-p", &lengths(Role::Prompt), "-n", &lengths(Role::Decode)]);
        command.args(["-d", &depth.to_string(), "-o", "json"]).stdin(Stdio::null());
        Some(PeerRun { command, settings: settings.join(" ") })
    }
}

/// llama-bench runs one sequence, and picks no tokens. It is not asked for `-pg`.
fn is_shared(test: &Test) -> bool {
    test.sequences == 1 && !test.sampled && test.prompt == 0
}

impl PeerRun {
    /// Sets the peer's figures beside ours, and returns what it is.
    pub fn run(mut self, speeds: &mut [Speed]) -> Result<String> {
        tracing::debug!("running {:?}", self.command);
        let output =
            self.command.output().map_err(|error| anyhow!("cannot run the peer: {error}"))?;
        let remarks = String::from_utf8_lossy(&output.stderr);
        let last = remarks.lines().rfind(|line| !line.trim().is_empty()).unwrap_or("no message");
        ensure!(output.status.success(), "the peer failed ({}): {last}", output.status);
        let rows: Vec<Row> = serde_json::from_slice(&output.stdout)
            .map_err(|error| anyhow!("the peer did not answer as llama-bench does: {error}"))?;

        for speed in speeds.iter_mut().filter(|speed| is_shared(&speed.test)) {
            let found = rows.iter().filter(|row| row.is(speed.test));
            let found = found.map(|row| Spread::of(row.samples_ts.clone()));
            let best = found.max_by(|a, b| a.median.total_cmp(&b.median));
            let best = best.ok_or_else(|| anyhow!("the peer gave no result for {}", speed.test))?;
            eprintln!("{} by the peer: {:.1} tok/s", speed.test, best.median);
            speed.ratio_to_peer = Some(speed.tokens_per_second.median / best.median);
            speed.peer = Some(best);
        }
        let Row { build_commit, backends, .. } = &rows[0];
        Ok(format!("llama.cpp {build_commit} ({backends}), `{}`", self.settings))
    }
}

impl Row {
    fn is(&self, Test { role, tokens, depth, .. }: Test) -> bool {
        let lengths = if role == Role::Prompt { [tokens, 0] } else { [0, tokens] };
        [self.n_prompt, self.n_gen] == lengths
            && self.n_depth == depth
            && !self.samples_ts.is_empty()
    }
}
