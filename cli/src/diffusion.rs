//! The flags that name a diffusion model's files.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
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
        let mut files = Files::in_folder(folder.as_deref().unwrap_or("".as_ref()));
        for (flag, named, file) in [
            ("--diffusion-model", &self.diffusion_model, &mut files.transformer),
            ("--text-encoder", &self.text_encoder, &mut files.text_encoder),
            ("--vae", &self.vae, &mut files.vae),
        ] {
            match named {
                Some(named) => file.clone_from(named),
                None if folder.is_none() => {
                    bail!("name a folder of diffusers with -m or -hf, or a file with {flag}")
                }
                None => {}
            }
        }
        files.tokenizer = self.tokenizer.clone().or(folder.map(|folder| folder.join("tokenizer")));
        Ok(files)
    }
}

/// Opens a pipeline, and says where.
pub fn start(files: &Files, hardware: &Hardware) -> Result<Pipeline> {
    let pipeline = Pipeline::open(files, &hardware.options())?;
    eprintln!("{}", pipeline.device());
    Ok(pipeline)
}
