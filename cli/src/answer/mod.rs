//! Generating one reply and showing it as it comes, for `run` and `chat`.
//!
//! The answer goes to standard output, and the model's thinking, dimmed, to standard error.

mod flags;

use std::fmt;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use serde_json::json;
use whipcrack_engine::completion::{Delta, StopReason, Stream, Usage};
use whipcrack_engine::{LogProbabilities, Request, Scheduler, Tokenizer};

pub use self::flags::{Length, PromptFlags, ReplyFlags, TemplateFlags};

/// A loaded model that answers one prompt at a time.
pub struct Generator<'a> {
    pub scheduler: Scheduler<()>,
    pub tokenizer: &'a Tokenizer,
    /// Ends the reply when it is set.
    pub interrupted: &'a AtomicBool,
}

/// A finished reply. It displays as its statistics.
pub struct Answer {
    /// Without the thinking.
    pub text: String,
    /// Whether it was cut short by the end of the context.
    pub filled_context: bool,
    usage: Usage,
    drafted: u64,
    accepted: u64,
}

impl Generator<'_> {
    /// Replies to a [prepared](whipcrack_engine::completion::Completion::prepare) request, of whose prompt it computes only what
    /// is not in the cache.
    pub fn answer(
        &mut self,
        (request, mut stream): (Request, Stream),
        out: &mut dyn Write,
    ) -> Result<Answer> {
        let (before, mut filled_context) = (self.scheduler.statistics(), false);
        let mut printer =
            Printer { out, tokenizer: self.tokenizer, thought_is_open: false, is_json: false };
        self.scheduler.submit(request, ())?;
        while !stream.is_finished() {
            let mut pushed = Vec::new();
            self.scheduler.step(|(), event| pushed.push(stream.push(event)))?;
            if self.interrupted.load(Ordering::Relaxed) {
                pushed.push(Ok(stream.cancel()));
            }
            for deltas in pushed {
                for delta in deltas? {
                    filled_context |=
                        matches!(delta, Delta::Finished { reason: StopReason::Context, .. });
                    printer.show(delta)?;
                }
            }
        }
        self.scheduler.retain(|()| false);
        printer.finish()?;
        let after = self.scheduler.statistics();
        Ok(Answer {
            text: stream.message().content.clone(),
            filled_context,
            usage: stream.usage(),
            drafted: after.drafted - before.drafted,
            accepted: after.accepted - before.accepted,
        })
    }
}

struct Printer<'a> {
    out: &'a mut dyn Write,
    tokenizer: &'a Tokenizer,
    /// Whether thinking has left the cursor inside a line.
    thought_is_open: bool,
    /// Whether lines of JSON stand in for the text.
    is_json: bool,
}

impl Printer<'_> {
    fn show(&mut self, delta: Delta) -> Result<()> {
        match delta {
            Delta::Token { token, log_probabilities: Some(logprobs) } => {
                self.show_logprobs(token, &logprobs)?;
            }
            _ if self.is_json => {}
            Delta::Thinking(thought) => {
                eprint!("{}", console::style(&thought).dim().for_stderr());
                self.thought_is_open = !thought.ends_with('\n');
            }
            Delta::Text(text) => {
                if std::mem::take(&mut self.thought_is_open) {
                    eprintln!();
                }
                self.out.write_all(text.as_bytes())?;
                self.out.flush()?;
            }
            _ => {}
        }
        Ok(())
    }

    fn show_logprobs(&mut self, token: u32, logprobs: &LogProbabilities) -> Result<()> {
        let entry = |&(id, logprob): &(u32, f32)| {
            let mut decoder = self.tokenizer.decoder();
            json!({"id": id, "text": decoder.push(id) + &decoder.finish(), "logprob": logprob})
        };
        let mut line = entry(&(token, logprobs.chosen));
        line["top"] = logprobs.likeliest.iter().map(entry).collect();
        self.is_json = true;
        Ok(writeln!(self.out, "{line}")?)
    }

    fn finish(self) -> Result<()> {
        if self.thought_is_open {
            eprintln!();
        }
        if !self.is_json {
            writeln!(self.out)?;
        }
        Ok(())
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            usage: usage @ Usage { prompt, cached, generated, .. }, drafted, accepted, ..
        } = self;
        let (prefill, decode) = (usage.prefill_rate(), usage.decode_rate());
        write!(f, "{prompt} prompt tokens ({cached} reused) at {prefill:.0} tok/s, ")?;
        write!(f, "{generated} generated at {decode:.1} tok/s")?;
        if *drafted > 0 {
            write!(f, ", {accepted} of {drafted} draft tokens accepted")
        } else {
            Ok(())
        }
    }
}
