//! The flags that name a diffusion model's files.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use whipcrack_engine::diffusion::{Files, Pipeline};
use whipcrack_engine::hub;

use crate::args::Hardware;
use crate::progress::Progress;

#[derive(clap::Args)]
#[command(next_help_heading = "Networks, in place of the folder's")]
pub struct Networks {
    /// The transformer, as a safetensors or GGUF file
    #[arg(long, value_name = "FILE")]
    diffusion_model: Option<PathBuf>,
    /// Its Qwen3
    #[arg(long, value_name = "FILE")]
    text_encoder: Option<PathBuf>,
    /// Its autoencoder
    #[arg(long, value_name = "FILE")]
    vae: Option<PathBuf>,
    /// A folder with Qwen3's tokenizer.json, for a text encoder in safetensors [default: its own]
    #[arg(long, value_name = "DIR")]
    pub tokenizer: Option<PathBuf>,
}

impl Networks {
    pub fn is_given(&self) -> bool {
        self.diffusion_model.is_some() || self.text_encoder.is_some() || self.vae.is_some()
    }

    /// Those of a folder or of a repository, but for the ones that the flags name.
    pub fn files(&self, folder: Option<&Path>, repository: Option<&str>) -> Result<Files> {
        let mut progress = Progress::default();
        let fetch = |id: &str| {
            hub::fetch_pipeline(id, &mut |stage, done, total| progress.show(stage, done, total))
        };
        let folder = repository.map(fetch).transpose()?.or(folder.map(PathBuf::from));
        if let Some(folder) = &folder {
            let advice = "name single files with --diffusion-model, --text-encoder and --vae";
            ensure!(
                folder.join("model_index.json").is_file(),
                "{} is no folder of diffusers; {advice}",
                folder.display()
            );
        }
        let networks = [&self.diffusion_model, &self.text_encoder, &self.vae].map(Option::as_deref);
        let mut files = Files::named(networks, folder.as_deref()).map_err(|missing| {
            let flag = ["--diffusion-model", "--text-encoder", "--vae"][missing];
            anyhow!("name a folder of diffusers with -m or -hf, or a file with {flag}")
        })?;
        files.tokenizer = self.tokenizer.clone().or(files.tokenizer);
        Ok(files)
    }
}

/// Opens a pipeline, and says where.
pub fn start(files: &Files, hardware: &Hardware) -> Result<Pipeline> {
    let pipeline = Pipeline::open(files, &hardware.options())?;
    eprintln!("{}", pipeline.device());
    Ok(pipeline)
}
