//! `whip plan`.

use std::io::Write;

use anyhow::Result;
use whipcrack_engine::{Blueprint, Role};

use crate::args::Setup;

#[derive(clap::Args)]
pub struct Plan {
    /// The stage to print
    #[arg(long, default_value = "plan", value_parser = ["graph", "plan", "wgsl", "mlir", "ptx"])]
    emit: String,
    /// Show how a prompt is computed, not a generated token
    #[arg(long)]
    prefill: bool,
    #[command(flatten)]
    setup: Setup,
}

impl Plan {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        let model = self.setup.source.open()?;
        let blueprint = Blueprint::new(&model, &self.setup.options(&model))?;
        eprintln!("{}", blueprint.device());
        let role = if self.prefill { Role::Prompt } else { Role::Decode };
        Ok(write!(out, "{}", blueprint.emit(role, &self.emit)?)?)
    }
}
