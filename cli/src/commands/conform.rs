//! `whip conform`.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use whipcrack_engine::conform::{self, Outcome};

use crate::args::Hardware;

#[derive(clap::Args)]
pub struct Conform {
    /// Run only the cases that have this in their names
    #[arg(default_value = "")]
    filter: String,
    #[command(flatten)]
    hardware: Hardware,
}

impl Conform {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        let (mut heading, mut passed, mut failed, mut written) = (String::new(), 0, 0, Ok(()));
        conform::run(&self.hardware.options(), &self.filter, |outcome| {
            *(if outcome.passed() { &mut passed } else { &mut failed }) += 1;
            if written.is_ok() {
                written = print(out, &mut heading, &outcome);
            }
        })?;
        written?;
        writeln!(out, "\n{passed} passed, {failed} failed")?;
        ensure!(
            failed == 0,
            "{failed} cases failed; do not trust those kernel paths, which --disable can switch off"
        );
        Ok(())
    }
}

fn print(out: &mut dyn Write, heading: &mut String, outcome: &Outcome) -> io::Result<()> {
    if *heading != outcome.device.to_string() {
        *heading = outcome.device.to_string();
        writeln!(out, "{heading}")?;
    }
    let detail = match &outcome.result {
        Ok(found) => format!("{} {:.1e} (limit {:.1e})", found.measure, found.value, found.limit),
        Err(error) => error.clone(),
    };
    writeln!(
        out,
        "  {:<4} {:<62} {detail}",
        if outcome.passed() { "ok" } else { "FAIL" },
        outcome.case
    )
}
