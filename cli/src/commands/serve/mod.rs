//! `whip serve`.

mod catalog;
mod defaults;

use std::net::TcpListener;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use whipcrack_engine::read_text;
use whipcrack_server::hosting::{self, Policy};

use self::catalog::Models;
use self::defaults::Defaults;
use crate::answer::{Length, TemplateFlags};
use crate::args::Setup;
use crate::diffusion::{self, Networks};
use crate::embedding::EmbeddingFlags;
use crate::log;
use crate::sampling::SamplingFlags;
use crate::speculation::Speculation;
use crate::vision::VisionFlags;

/// The default of `--sleep-idle-seconds` for a server of several models.
const IDLE_SECONDS: i32 = 900;
/// The most of `--parallel`. A session takes no more, but a server may start without one.
const MOST_PARALLEL: usize = 256;
/// File descriptors that connections leave to models and drivers.
const SPARE_DESCRIPTORS: u64 = 128;

#[derive(clap::Args)]
#[command(mut_group("Source", |group| group.required(false)))]
pub struct Serve {
    /// The address to listen on; 0.0.0.0 lets other machines connect
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 takes a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Requests that run at once, in one context; also spelled -np
    #[arg(long, value_name = "N", default_value_t = 4)]
    parallel: usize,
    /// Requests that may wait; more are refused
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_queue: u16,
    /// The model's name in responses [default: its file's name]
    #[arg(short, long, value_name = "NAME", requires = "Source")]
    alias: Option<String>,
    /// Offer the models in this folder [default without -m or -hf: those of `whip models list`]
    #[arg(long, value_name = "DIR", conflicts_with = "Source")]
    models_dir: Option<PathBuf>,
    /// The most of them that are loaded at once; 0 for any number
    #[arg(long, value_name = "N", default_value_t = 1)]
    models_max: u16,
    /// Unload a model that has been idle for this long; -1 for never [default: 900, or never with
    /// -m or -hf]
    #[arg(long, value_name = "SECONDS", allow_negative_numbers = true)]
    sleep_idle_seconds: Option<i32>,
    /// Host memory for prompts that are evicted from the device; -1 for half of what is free
    #[arg(long, value_name = "MIB", default_value_t = 8192, allow_negative_numbers = true)]
    cache_ram: i32,
    /// Close a connection that has been idle or stalled for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// Log no line for each request
    #[arg(long)]
    pub log_disable: bool,
    /// API keys, of which a request must present one
    #[arg(long, value_name = "KEY,...", value_delimiter = ',')]
    api_key: Vec<String>,
    /// A file of such keys, one per line; a line that starts with # is a comment
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Origins whose pages may call the API, as in https://example.org; * for all
    #[arg(long, value_name = "ORIGIN,...", value_delimiter = ',')]
    cors_origins: Vec<String>,
    /// Refuse /slots
    #[arg(long, overrides_with = "slots")]
    no_slots: bool,
    /// Serve /slots, as by default
    #[arg(long, hide = true)]
    slots: bool,
    /// Serve no chat page
    #[arg(long)]
    no_ui: bool,
    /// Put the suffix before the prefix in an infill prompt, as some models need
    #[arg(long)]
    spm_infill: bool,
    /// Score an echoed prompt a chunk at a time, not a token at a time; takes up to 128 MiB
    #[arg(long)]
    all_logits: bool,
    /// Embed with a model that could generate; an encoder needs no flag
    #[arg(long)]
    embeddings: bool,
    /// The same as --embeddings --pooling rank
    #[arg(long)]
    reranking: bool,
    #[command(flatten)]
    defaults: Defaults,
    #[command(flatten)]
    template_flags: TemplateFlags,
    #[command(flatten)]
    length: Length,
    #[command(flatten)]
    setup: Setup,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    speculation: Speculation,
    #[command(flatten)]
    embedding: EmbeddingFlags,
    #[command(flatten)]
    vision: VisionFlags,
    /// Make images at /v1/images/generations, with the diffusers folder of -m or -hf, and run no other model
    #[arg(long, conflicts_with = "models_dir", help_heading = "Images")]
    diffusion: bool,
    #[command(flatten)]
    networks: Networks,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        let (mut policy, Self { host, port, .. }) = (self.policy()?, &self);
        let listener = TcpListener::bind((host.as_str(), *port)).map_err(|error| {
            anyhow!(
                "cannot listen on {host}, port {port}: {error}; choose another --host or --port"
            )
        })?;
        let address = listener.local_addr()?;
        if !address.ip().is_loopback() && policy.api_keys.is_empty() {
            tracing::warn!("anyone who can reach {address} can use the model; set --api-key");
        }
        if self.makes_images() {
            let source = &self.setup.source;
            let files = self.networks.files(source.model.as_deref(), source.hf_repo.as_deref())?;
            policy.pipeline = Some(diffusion::start(&files, &self.setup.hardware)?.into());
        }
        let models = Models::new(self)?;
        let sole = models.start()?;
        eprintln!("listening on http://{address}");
        log::detach()?;
        Ok(hosting::serve(listener, models, policy, sole)?)
    }

    fn makes_images(&self) -> bool {
        self.diffusion || self.networks.is_given()
    }

    fn policy(&self) -> Result<Policy> {
        let parallel = self.parallel;
        ensure!(
            (1..=MOST_PARALLEL).contains(&parallel),
            "the number of sequences (-np) must be from 1 to {MOST_PARALLEL}, not {parallel}"
        );
        let mut policy = Policy::default();
        policy.api_keys = self.api_keys()?;
        policy.origins =
            self.cors_origins.iter().map(|it| it.trim_end_matches('/').into()).collect();
        (policy.parallel, policy.queue) = (parallel, self.max_queue.into());
        policy.models = if self.models_max == 0 { usize::MAX } else { self.models_max.into() };
        let idle =
            self.sleep_idle_seconds.or((!self.setup.source.is_given()).then_some(IDLE_SECONDS));
        policy.idle = idle.filter(|&it| it > 0).map(|seconds| Duration::from_secs(seconds as u64));
        policy.timeout = Duration::from_secs(self.timeout.into());
        (policy.slots, policy.page) = (!self.no_slots, !self.no_ui);
        let wanted = policy.connections as u64 + SPARE_DESCRIPTORS;
        let limit = rlimit::increase_nofile_limit(wanted)?.min(wanted);
        policy.connections = limit.saturating_sub(SPARE_DESCRIPTORS).max(limit / 2) as usize;
        Ok(policy)
    }

    /// An empty key, as an unset variable gives, must not leave the server open.
    fn api_keys(&self) -> Result<Vec<String>> {
        let mut keys = self.api_key.clone();
        ensure!(keys.iter().all(|key| !key.trim().is_empty()), "an --api-key is empty");
        if let Some(file) = &self.api_key_file {
            let text = read_text(file)?;
            let lines = text.lines().map(str::trim);
            let listed = Vec::from_iter(lines.filter(|it| !it.is_empty() && !it.starts_with('#')));
            ensure!(!listed.is_empty(), "{} holds no key", file.display());
            keys.extend(listed.into_iter().map(String::from));
        }
        Ok(keys)
    }
}
