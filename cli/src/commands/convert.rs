//! `whip convert`.

use std::path::PathBuf;

use anyhow::Result;
use whipcrack_engine::convert::{FileType, convert};

use crate::progress::Progress;

#[derive(clap::Args)]
pub struct Convert {
    /// A Hugging Face folder of safetensors, or a GGUF file
    src: PathBuf,
    /// The GGUF file to write
    out: PathBuf,
    /// F32, F16, BF16, Q8_0, Q4_0, Q3_K_M, Q4_K_M, Q5_K_M or Q6_K
    #[arg(long = "type", value_name = "T", default_value = "Q8_0")]
    kind: FileType,
}

impl Convert {
    pub fn run(self) -> Result<()> {
        let (mut progress, stage) = (Progress::default(), format!("converting to {}", self.kind));
        Ok(convert(&self.src, &self.out, self.kind, &mut |done, total| {
            progress.show(&stage, done, total)
        })?)
    }
}
