//! `whip completions`.

use std::io::Write;

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::Cli;

#[derive(clap::Args)]
pub struct Completions {
    /// The shell that will read it
    shell: Shell,
}

impl Completions {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        // The generator panics if its output fails.
        let mut script: Vec<u8> = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "whip", &mut script);
        Ok(out.write_all(&script)?)
    }
}
