//! `whip run`.

use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::time::Instant;

use anyhow::{Context, Result};
use whipcrack_engine::{Message, Model, Sampling, Tokenizer};

use crate::args::{self, Setup, Text};

/// The room for an answer when a long prompt sets the size of the context.
const ANSWER: usize = 2048;

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    text: Text,
    /// A system message; also spelled -sys
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", allow_hyphen_values = true)]
    system_prompt: Option<String>,
    /// Continue the text as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// The most tokens to generate; -1 for no limit
    #[arg(short = 'n', long, value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    n_predict: i64,
    /// The sampling temperature; 0 always picks the likeliest token
    #[arg(long, value_name = "T", default_value_t = 0.0)]
    temp: f32,
    /// The seed for sampling [default: a new one, which is printed]
    #[arg(short, long)]
    seed: Option<u32>,
    #[command(flatten)]
    setup: Setup,
}

impl Run {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        let text = self.text.read()?;
        let model = self.setup.source.open()?;
        let tokenizer = model.tokenizer()?;
        let prompt = self.prompt(&model, &tokenizer, text)?;
        let most = usize::try_from(self.n_predict).unwrap_or(usize::MAX);
        let mut options = self.setup.options(&model);
        if prompt.len() > 2 * ANSWER {
            let room = if most == usize::MAX { ANSWER } else { most };
            options
                .context
                .get_or_insert(prompt.len().saturating_add(room).min(model.trained_context()));
        }

        let mut session = args::start(&model, &options)?;
        let context = session.blueprint().context();
        let sequence = session.admit(context.max(prompt.len()), self.sampling())?;
        let start = Instant::now();
        let tokens = session.generate(&sequence, &prompt)?;
        let (prefill, start) = (start.elapsed(), Instant::now());
        let (mut decoder, mut count, mut ended) = (tokenizer.decoder(), 0, false);
        for token in tokens.take(most) {
            let token = token?;
            count += 1;
            ended = tokenizer.ends_generation(token);
            if ended {
                break;
            }
            write!(out, "{}", decoder.push(token))?;
            out.flush()?;
        }
        writeln!(out, "{}", decoder.finish())?;
        if !ended && count < most {
            eprintln!("the context of {context} tokens is full; raise it with -c");
        }
        eprintln!(
            "{} prompt tokens at {:.0} tok/s, {count} generated at {:.1} tok/s",
            prompt.len(),
            prompt.len() as f64 / prefill.as_secs_f64(),
            count.saturating_sub(1) as f64 / start.elapsed().as_secs_f64(),
        );
        Ok(())
    }

    fn prompt(&self, model: &Model, tokenizer: &Tokenizer, text: String) -> Result<Vec<u32>> {
        if self.raw {
            return Ok(tokenizer.encode(&text));
        }
        let template = model
            .chat_template()?
            .context("the model has no chat template; use --raw to continue the text")?;
        let messages: Vec<Message> =
            self.system_prompt.iter().map(Message::system).chain([Message::user(text)]).collect();
        Ok(template.encode(tokenizer, &messages)?)
    }

    fn sampling(&self) -> Sampling {
        let mut sampling = Sampling::GREEDY;
        sampling.temperature = self.temp;
        sampling.seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(()) as u32);
        if self.seed.is_none() && self.temp > 0.0 {
            eprintln!("seed {}", sampling.seed);
        }
        sampling
    }
}
