//! Where a pipeline's networks are.

use std::path::{Path, PathBuf};

use whipcrack_models::convert::diffusion::{network, text_encoder};

use super::Pipeline;
use crate::{Error, Options, devices};

/// The networks' folders, as `diffusers` names them.
const NETWORKS: [&str; 3] = ["transformer", "text_encoder", "vae"];

/// Each network is a safetensors or GGUF file as ComfyUI has them, or its folder of `diffusers`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Files {
    /// The diffusion model.
    pub transformer: PathBuf,
    /// A Qwen3.
    pub text_encoder: PathBuf,
    /// The autoencoder.
    pub vae: PathBuf,
    /// The folder with `tokenizer.json`, for a text encoder in safetensors that has none beside it.
    pub tokenizer: Option<PathBuf>,
}

impl Files {
    /// Those of a pipeline's folder, as `diffusers` writes it. Any can then be replaced.
    pub fn in_folder(folder: &Path) -> Self {
        let [transformer, text_encoder, vae] = NETWORKS.map(|name| folder.join(name));
        Self { transformer, text_encoder, vae, tokenizer: None }
    }

    /// The transformer, text encoder and VAE that are named, and the others from a folder. Without
    /// one, the error is the index of the first that is missing.
    #[doc(hidden)]
    pub fn named(networks: [Option<&Path>; 3], folder: Option<&Path>) -> Result<Self, usize> {
        let [transformer, text_encoder, vae] = [0, 1, 2].map(|index| {
            let own = folder.map(|folder| folder.join(NETWORKS[index]));
            networks[index].map(PathBuf::from).or(own).ok_or(index)
        });
        let tokenizer = folder.map(|folder| folder.join("tokenizer"));
        Ok(Self { transformer: transformer?, text_encoder: text_encoder?, vae: vae?, tokenizer })
    }
}

impl Pipeline {
    /// Maps and checks the files, and opens the device. Each network is loaded when it is needed.
    pub fn open(files: &Files, options: &Options) -> Result<Self, Error> {
        let Files { transformer, text_encoder: text, vae, tokenizer } = files;
        let [transformer, text, vae] =
            [network(transformer), text_encoder(text, tokenizer.as_deref()), network(vae)]
                .map(|file| file.map_err(|cause| Error::Invalid(cause.to_string())));
        let files = [transformer?, text?, vae?];
        Self::on(devices::open_trusted(options)?, files, options)
    }
}
