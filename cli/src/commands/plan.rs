//! `whip plan`.

use std::io::Write;

use anyhow::Result;
use whipcrack_engine::{Blueprint, Role, profiles};

use crate::args::Setup;
use crate::vision::{self, VisionFlags};

const STAGES: [&str; 8] =
    ["graph", "plan", "wgsl", "spirv", "statistics", "assembly", "mlir", "ptx"];

#[derive(clap::Args)]
pub struct Plan {
    /// The stage to print
    #[arg(long, default_value = "plan", value_parser = STAGES)]
    emit: String,
    /// Show the prefill plan instead of the decode plan
    #[arg(long)]
    prefill: bool,
    /// Show the projector's plan instead
    #[arg(long, requires = "mmproj")]
    projector: bool,
    /// Show a decode step for this many sequences; also spelled -np
    #[arg(long, value_name = "N", default_value_t = 1)]
    parallel: usize,
    /// Plan and compile for a class of Vulkan device, which need not be present
    #[arg(long, value_name = "NAME", value_parser = profiles())]
    profile: Option<String>,
    #[command(flatten)]
    setup: Setup,
    #[command(flatten)]
    vision: VisionFlags,
}

impl Plan {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        let model = self.setup.source.open()?;
        let projector = self.vision.open(&model, || Ok(None))?;
        let (model, part) =
            (vision::with(model, projector)?, if self.projector { "vision " } else { "" });
        let mut options = self.setup.options(&model);
        (options.profile, options.sequences) = (self.profile, self.parallel);
        let blueprint = Blueprint::new(&model, &options)?;
        eprintln!("{}", blueprint.device());
        let role = if self.prefill { Role::Prompt } else { Role::Decode };
        let compiles = ["spirv", "statistics", "assembly"].contains(&&*self.emit);
        if options.profile.is_some() && !compiles {
            let kernels =
                blueprint.emit(role, &format!("{part}spirv"))?.matches("OpEntryPoint").count();
            eprintln!("{kernels} kernels compile");
        }
        Ok(write!(out, "{}", blueprint.emit(role, &format!("{part}{}", self.emit))?)?)
    }
}
