//! `whip devices`.

use std::io::Write;

use anyhow::Result;
use indicatif::HumanBytes;

#[derive(clap::Args)]
pub struct Devices {
    /// List the names that --disable takes instead
    #[arg(long)]
    switches: bool,
}

impl Devices {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        if self.switches {
            for (name, about) in whipcrack_engine::switches() {
                writeln!(out, "{name:<20} {about}")?;
            }
            return Ok(());
        }
        for device in whipcrack_engine::devices() {
            let memory = device.memory.map(|bytes| HumanBytes(bytes as u64).to_string());
            let facts = [
                Some(format!("{:?}", device.kind).to_lowercase()),
                memory,
                Some(device.driver.clone()),
            ];
            let facts: Vec<String> =
                facts.into_iter().flatten().filter(|fact| !fact.is_empty()).collect();
            writeln!(out, "{device}\n    {}", facts.join(", "))?;
        }
        Ok(())
    }
}
