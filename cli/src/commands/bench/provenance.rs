//! What a stranger needs in order to trust the figures.

use std::io::Read;
use std::{env, io};

use anyhow::Result;
use serde::Serialize;
use sha2::{Digest, Sha256};
use sysinfo::{MemoryRefreshKind, RefreshKind, System};
use whipcrack_engine::conform::{self, Verdict};
use whipcrack_engine::{Device, Kind, Options};

#[derive(Serialize)]
pub struct Provenance {
    pub driver: String,
    pub device_memory: Option<usize>,
    pub processor: String,
    pub host_memory: Option<usize>,
    pub system: String,
    pub build: String,
    pub model_sha256: String,
    /// The options that a figure depends on, as flags.
    pub settings: String,
    /// Of the conformance cases on the kernel path in use.
    pub cases_passed: usize,
    pub cases_failed: Vec<String>,
}

impl Provenance {
    pub fn gather(model: &mut dyn Read, device: &Device, options: &Options) -> Result<Self> {
        eprintln!("hashing the model, and checking conformance");
        let mut hash = Sha256::new();
        io::copy(model, &mut hash)?;
        let (mut cases_passed, mut cases_failed) = (0, Vec::new());
        conform::run_in_use(options, |outcome| match outcome.verdict {
            Verdict::Skipped => {}
            verdict if verdict.is_failure() => cases_failed.push(outcome.case),
            _ => cases_passed += 1,
        })?;
        let processor = whipcrack_engine::devices().into_iter().find(|d| d.kind == Kind::Processor);
        let release = System::kernel_version().unwrap_or_default();
        let ram = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
        Ok(Self {
            driver: device.driver.clone(),
            device_memory: device.memory,
            processor: processor
                .map(|cpu| format!("{} ({})", cpu.name, cpu.path))
                .unwrap_or_default(),
            host_memory: System::new_with_specifics(ram).ok().map(|it| it.total_memory() as usize),
            system: format!("{} {} {release}", env::consts::ARCH, env::consts::OS),
            build: build(),
            model_sha256: format!("{:x}", hash.finalize()),
            settings: settings(options),
            cases_passed,
            cases_failed,
        })
    }
}

fn build() -> String {
    let traits = [
        ("cuda", cfg!(feature = "cuda")),
        ("vulkan", cfg!(feature = "vulkan")),
        ("debug assertions", cfg!(debug_assertions)),
    ];
    let traits = traits.iter().filter(|(_, has)| *has).map(|(name, _)| format!(", {name}"));
    format!("whip {}{}", env!("CARGO_PKG_VERSION"), String::from_iter(traits))
}

fn settings(options: &Options) -> String {
    let Options { chunk, key_type, value_type, disabled, .. } = options;
    let flags = format!("-ub {chunk} -ctk {key_type:?} -ctv {value_type:?}").to_lowercase();
    if disabled.is_empty() { flags } else { format!("{flags} --disable {}", disabled.join(",")) }
}
