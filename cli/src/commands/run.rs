//! `whip run`.

use std::io::Write;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use whipcrack_engine::completion::Prompt;

use crate::answer::{Generator, PromptFlags, ReplyFlags};
use crate::args::Setup;
use crate::sampling::{SamplingFlags, Usually};
use crate::speculation::Speculation;
use crate::text::Text;
use crate::vision::{ImageFlags, question};

/// The room for an answer when a long prompt sets the size of the context.
const ANSWER_TOKENS: usize = 2048;

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    text: Text,
    /// Continue the text as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system_prompt", "system_prompt_file"])]
    #[arg(conflicts_with_all = ["chat_template", "chat_template_file", "reasoning", "image"])]
    raw: bool,
    #[command(flatten)]
    prompt_flags: PromptFlags,
    #[command(flatten)]
    reply_flags: ReplyFlags,
    #[command(flatten)]
    setup: Setup,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    speculation: Speculation,
    #[command(flatten)]
    images: ImageFlags,
}

impl Run {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        let (text, reply_flags) = (self.text.read_alone()?, &self.reply_flags);
        let (model, images) = self.images.open(&self.setup.source)?;
        self.sampling.check(&model)?;
        let tokenizer = &model.tokenizer()?;
        let (prompt, template) = if self.raw {
            (Prompt::Text(text), None)
        } else {
            let mut chat = self.prompt_flags.opening()?;
            chat.messages.push(question(images, text));
            (Prompt::Chat(chat), Some(self.prompt_flags.template(&model)?))
        };
        let mut completion = reply_flags
            .completion(prompt, self.sampling.sampling(model.metadata(), Usually::Greedy))?;
        completion.sampling.dry_breakers = self.sampling.breakers(tokenizer)?;
        completion.projector = model.projector().cloned();
        let prepared = completion.prepare(tokenizer, template.as_ref())?;
        let prompt = &prepared.0.prompt;
        let mut options = self.setup.options(&model);
        if prompt.len() > 2 * ANSWER_TOKENS {
            let wanted =
                prompt.len().saturating_add(reply_flags.length.tokens().unwrap_or(ANSWER_TOKENS));
            options.context.get_or_insert(wanted.min(model.trained_context()));
        }

        let scheduler = self.speculation.start(&model, tokenizer, options)?;
        let context = scheduler.blueprint().context();
        let interrupted = &AtomicBool::new(false);
        let answer = Generator { scheduler, tokenizer, interrupted }.answer(prepared, out)?;
        if answer.filled_context {
            eprintln!("the context of {context} tokens is full; raise it with -c");
        }
        eprintln!("{answer}");
        Ok(())
    }
}
