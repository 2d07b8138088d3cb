//! Generating one reply and showing it as it comes, for `run` and `chat`.
//!
//! The answer goes to standard output, and the model's thinking, dimmed, to standard error.

use std::fmt;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::json;
use whipcrack_engine::{
    ChatTemplate, LogProbabilities, Message, Model, Piece, Reply, Sequence, Session, Tokenizer,
};

/// What the model is told, beside the user's words.
#[derive(clap::Args)]
pub struct Framing {
    /// A system message; also spelled -sys
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system_prompt: Option<String>,
    /// Whether a model that can think does so; auto leaves it to the template
    #[arg(long, value_name = "WHEN", default_value = "auto", value_parser = ["on", "off", "auto"])]
    reasoning: String,
}

impl Framing {
    pub fn template(&self, model: &Model) -> Result<ChatTemplate> {
        let advice = "the model has no chat template; use --raw with `whip run` to continue a text";
        let mut template = model.chat_template()?.context(advice)?;
        if self.reasoning != "auto" {
            template.set_thinking(self.reasoning == "on");
        }
        Ok(template)
    }

    /// A conversation in which the user has yet to speak.
    pub fn opening(&self) -> Vec<Message> {
        self.system_prompt.iter().map(Message::system).collect()
    }
}

/// Where a reply ends, if the model does not end it.
#[derive(clap::Args)]
pub struct Limits {
    /// The most tokens to generate; -1 for no limit
    #[arg(short = 'n', long, value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    n_predict: i64,
    /// End the reply just before this text; may be repeated
    #[arg(
        short = 'r',
        long,
        visible_alias = "reverse-prompt",
        value_name = "TEXT",
        allow_hyphen_values = true
    )]
    pub stop: Vec<String>,
}

impl Limits {
    pub fn tokens(&self) -> Option<usize> {
        usize::try_from(self.n_predict).ok()
    }
}

/// A loaded model, and the one sequence that it works on.
pub struct Speaker<'a> {
    pub session: Session,
    pub sequence: Sequence,
    pub tokenizer: &'a Tokenizer,
    pub limits: &'a Limits,
    /// Ends the reply when it is set.
    pub interrupted: &'a AtomicBool,
}

/// A finished reply. It displays as its statistics.
pub struct Answer {
    /// Without the thinking.
    pub text: String,
    /// Whether it was cut short by the end of the context.
    pub filled_context: bool,
    prompt: usize,
    reused: usize,
    generated: usize,
    prefill: Duration,
    decode: Duration,
}

impl Speaker<'_> {
    /// Replies to the whole `prompt`, of which it computes only what the last one did not hold.
    pub fn answer(
        &mut self,
        prompt: &[u32],
        mut reply: Reply,
        out: &mut dyn Write,
    ) -> Result<Answer> {
        let start = Instant::now();
        let reused = self.session.reuse(&self.sequence, prompt)?;
        let mut tokens = self.session.generate(&self.sequence, &prompt[reused..])?;
        let (prefill, start) = (start.elapsed(), Instant::now());
        let mut screen =
            Screen { out, answer: String::new(), thought_is_open: false, is_json: false };
        let (mut generated, mut filled_context) = (0, false);
        while !reply.has_ended()
            && Some(generated) != self.limits.tokens()
            && !self.interrupted.load(Ordering::Relaxed)
        {
            let Some(token) = tokens.next().transpose()? else {
                filled_context = true;
                break;
            };
            generated += 1;
            if let Some(odds) = tokens.log_probabilities() {
                screen.show_odds(self.tokenizer, token, odds)?;
            }
            screen.show(reply.push(token))?;
        }
        let decode = start.elapsed();
        screen.show(reply.finish())?;
        let text = screen.finish()?;
        Ok(Answer {
            text,
            filled_context,
            prompt: prompt.len(),
            reused,
            generated,
            prefill,
            decode,
        })
    }
}

struct Screen<'a> {
    out: &'a mut dyn Write,
    answer: String,
    /// Whether thinking has left the cursor inside a line.
    thought_is_open: bool,
    /// Whether lines of JSON stand in for the text.
    is_json: bool,
}

impl Screen<'_> {
    fn show(&mut self, Piece { thought, answer }: Piece) -> Result<()> {
        self.answer += &answer;
        if self.is_json {
            return Ok(());
        }
        if !thought.is_empty() {
            eprint!("{}", console::style(&thought).dim().for_stderr());
            self.thought_is_open = !thought.ends_with('\n');
        }
        if !answer.is_empty() && std::mem::take(&mut self.thought_is_open) {
            eprintln!();
        }
        self.out.write_all(answer.as_bytes())?;
        Ok(self.out.flush()?)
    }

    fn show_odds(
        &mut self,
        tokenizer: &Tokenizer,
        token: u32,
        odds: &LogProbabilities,
    ) -> Result<()> {
        let entry = |&(id, logprob): &(u32, f32)| {
            let mut decoder = tokenizer.decoder();
            json!({"id": id, "text": decoder.push(id) + &decoder.finish(), "logprob": logprob})
        };
        let mut line = entry(&(token, odds.chosen));
        line["top"] = odds.likeliest.iter().map(entry).collect();
        self.is_json = true;
        Ok(writeln!(self.out, "{line}")?)
    }

    fn finish(self) -> Result<String> {
        if self.thought_is_open {
            eprintln!();
        }
        if !self.is_json {
            writeln!(self.out)?;
        }
        Ok(self.answer)
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { prompt, reused, generated, .. } = self;
        let prefill = (prompt - reused) as f64 / self.prefill.as_secs_f64();
        // The first token is the prompt's work.
        let decode = generated.saturating_sub(1) as f64 / self.decode.as_secs_f64().max(1e-9);
        write!(f, "{prompt} prompt tokens ({reused} reused) at {prefill:.0} tok/s, ")?;
        write!(f, "{generated} generated at {decode:.1} tok/s")
    }
}
