//! `whip run`.

use std::io::Write;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use whipcrack_engine::{Message, Reply};

use crate::answer::{Framing, Limits, Speaker};
use crate::args::{self, Setup, Text};
use crate::sampling::SamplingFlags;

/// The room for an answer when a long prompt sets the size of the context.
const ANSWER: usize = 2048;

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    text: Text,
    /// Continue the text as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system_prompt", "reasoning"])]
    raw: bool,
    #[command(flatten)]
    framing: Framing,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    setup: Setup,
    #[command(flatten)]
    sampling: SamplingFlags,
}

impl Run {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        let (text, limits) = (self.text.read()?, &self.limits);
        let model = self.setup.source.open()?;
        let tokenizer = &model.tokenizer()?;
        let (reply, prompt) = if self.raw {
            (Reply::raw(tokenizer, &limits.stop), tokenizer.encode(&text))
        } else {
            let messages = [self.framing.opening(), vec![Message::user(text)]].concat();
            let prompt = self.framing.template(&model)?.encode(tokenizer, &messages)?;
            (Reply::to(&prompt, tokenizer, &limits.stop), prompt)
        };
        let mut options = self.setup.options(&model);
        if prompt.len() > 2 * ANSWER {
            let wanted = prompt.len().saturating_add(limits.tokens().unwrap_or(ANSWER));
            options.context.get_or_insert(wanted.min(model.trained_context()));
        }

        let mut session = args::start(&model, &options)?;
        let context = session.blueprint().context();
        let sequence = session.admit(context, self.sampling.sampling(0.0))?;
        let interrupted = &AtomicBool::new(false);
        let mut speaker = Speaker { session, sequence, tokenizer, limits, interrupted };
        let answer = speaker.answer(&prompt, reply, out)?;
        if answer.filled_context {
            eprintln!("the context of {context} tokens is full; raise it with -c");
        }
        eprintln!("{answer}");
        Ok(())
    }
}
