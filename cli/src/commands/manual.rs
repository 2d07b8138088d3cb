//! `whip manual`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::CommandFactory;

use crate::Cli;

#[derive(clap::Args)]
pub struct Manual {
    /// Where to put whip.1, and a page for each command
    folder: PathBuf,
}

impl Manual {
    pub fn run(self) -> Result<()> {
        fs::create_dir_all(&self.folder)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), &self.folder))
            .map_err(|error| anyhow!("cannot write to {}: {error}", self.folder.display()))
    }
}
