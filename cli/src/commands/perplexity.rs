//! `whip perplexity`, by llama-perplexity's method: the text is cut into windows of the context's
//! size (512 by default), each starts afresh, and the second half of each is scored.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use indicatif::ProgressIterator;
use whipcrack_engine::{Blueprint, Sampling, read_text};

use crate::args::{self, Setup};

#[derive(clap::Args)]
pub struct Perplexity {
    /// The text
    #[arg(short, long)]
    file: PathBuf,
    /// Score at most this many windows
    #[arg(long, value_name = "N")]
    chunks: Option<std::num::NonZeroUsize>,
    #[command(flatten)]
    setup: Setup,
}

impl Perplexity {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        let text = read_text(&self.file)?;
        let model = self.setup.source.open()?;
        let tokenizer = model.tokenizer()?;
        let tokens = tokenizer.encode_plain(text.strip_suffix('\n').unwrap_or(&text));
        let mut options = self.setup.options(&model);
        let window = *options.context.get_or_insert(512);
        options.all_logits = true;
        ensure!(window >= 4, "perplexity needs a context (-c) of at least 4");
        ensure!(
            tokens.len() >= window,
            "the text has {} tokens and one window takes {window}; use more text, or lower -c",
            tokens.len()
        );

        let mut session = args::start(Blueprint::new(&model, &options)?)?;
        let sequence = session.admit(window, Sampling::GREEDY)?;
        let mut losses: Vec<f64> = Vec::new();
        for chunk in
            tokens.chunks_exact(window).take(self.chunks.map_or(usize::MAX, usize::from)).progress()
        {
            let mut input = chunk.to_vec();
            input[0] = tokenizer.bos().filter(|_| tokenizer.adds_bos()).unwrap_or(input[0]);
            let mut targets = chunk[window / 2 + 1..].iter();
            session.truncate(&sequence, 0)?;
            session.prefill_logits(&sequence, &input, window / 2, |logits| {
                losses
                    .extend(targets.next().map(|&target| negative_log_likelihood(logits, target)));
            })?;
        }
        let count = losses.len() as f64;
        let mean = losses.iter().sum::<f64>() / count;
        let variance = losses.iter().map(|loss| (loss - mean).powi(2)).sum::<f64>() / count;
        let error = mean.exp() * (variance / (count - 1.0).max(1.0)).sqrt();
        Ok(writeln!(out, "PPL = {:.4} +/- {error:.5} over {count} tokens", mean.exp())?)
    }
}

fn negative_log_likelihood(logits: &[f32], target: u32) -> f64 {
    let top = logits.iter().copied().fold(f32::MIN, f32::max);
    let total: f64 = logits.iter().map(|&logit| f64::from((logit - top).exp())).sum();
    total.ln() - f64::from(logits[target as usize] - top)
}
