//! `whip embed`.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use indicatif::ProgressBar;
use whipcrack_engine::{Pooling, normalize};

use crate::args::Setup;
use crate::embedding::{self, EmbeddingFlags};
use crate::text::Text;

/// Texts are embedded and printed so many at a time.
const BATCH: usize = 1024;

/// The chunk size of an encoder with `--lines`. It takes little memory, and no other request waits.
const LINES_CHUNK: usize = 8192;

#[derive(clap::Args)]
pub struct Embed {
    #[command(flatten)]
    text: Text,
    /// Take each line as a text of its own
    #[arg(long)]
    lines: bool,
    /// Print each text's score for this query, by a reranker
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "pooling")]
    query: Option<String>,
    #[command(flatten)]
    setup: Setup,
    #[command(flatten)]
    flags: EmbeddingFlags,
}

impl Embed {
    /// Each text gets a line of JSON, in order.
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        let (input, model) = (self.text.read_alone()?, self.setup.source.open()?);
        let texts = if self.lines { input.lines().collect() } else { vec![input.as_str()] };
        let tokenizer = model.tokenizer()?;
        let texts: Vec<Vec<u32>> = match &self.query {
            Some(query) => tokenizer.encode_pairs(query, texts).collect(),
            None => texts.into_iter().map(|text| tokenizer.encode_input(text)).collect(),
        };
        let pooling = self.query.as_ref().map(|_| Pooling::Rank).or(self.flags.pooling);
        let mut setup = self.setup.clone();
        if self.lines && model.is_encoder() {
            setup.ubatch_size.get_or_insert(LINES_CHUNK);
        }
        let mut embedder = embedding::start(&setup, &model, pooling)?;
        let (pooling, width) = (embedder.pooling(), embedder.width());
        ensure!(pooling != Pooling::Rank || self.query.is_some(), "a reranker needs a --query");
        embedder.check(&texts)?;

        let (progress, mut time) = (ProgressBar::new(texts.len() as u64), Duration::ZERO);
        for batch in texts.chunks(if pooling == Pooling::None { 1 } else { BATCH }) {
            let (start, vectors) = (Instant::now(), embedder.pool(batch)?);
            time += start.elapsed();
            for mut vector in vectors {
                let line = match pooling {
                    Pooling::Rank => serde_json::to_string(&vector[0]),
                    Pooling::None => serde_json::to_string(&Vec::from_iter(vector.chunks(width))),
                    _ => {
                        normalize(&mut vector, self.flags.embd_normalize);
                        serde_json::to_string(&vector)
                    }
                }?;
                progress.suspend(|| writeln!(out, "{line}"))?;
            }
            progress.inc(batch.len() as u64);
        }
        progress.finish_and_clear();
        tracing::debug!("{} tokens took {time:.1?}", texts.iter().map(Vec::len).sum::<usize>());
        Ok(())
    }
}
