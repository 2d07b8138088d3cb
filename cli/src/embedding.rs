//! The flags of the commands that embed.

use anyhow::Result;
use whipcrack_engine::{Blueprint, Embedder, Model, Pooling};

use crate::args::{self, Setup};

/// The default chunk size. Short texts need a larger one than prefill's to keep a GPU busy.
const CHUNK: usize = 2048;

#[derive(clap::Args)]
#[command(next_help_heading = "Embeddings")]
pub struct EmbeddingFlags {
    /// What is made of a text's vectors: none, mean, cls, last or rank [default: as the file says]
    #[arg(long, value_name = "TYPE")]
    pub pooling: Option<Pooling>,
    /// Divide each vector by its p-norm; -1 for none, 0 to scale it to int16
    #[arg(long, value_name = "P", default_value_t = 2, allow_negative_numbers = true)]
    pub embd_normalize: i32,
}

/// Loads an embedder, and says where.
pub fn start(setup: &Setup, model: &Model, pooling: Option<Pooling>) -> Result<Embedder> {
    let mut options = setup.options(model);
    (options.embeddings, options.pooling) = (true, pooling);
    options.chunk = setup.ubatch_size.unwrap_or(CHUNK);
    let blueprint = Blueprint::new(model, &options)?;
    args::announce(&blueprint);
    Ok(Embedder::load(blueprint)?)
}
