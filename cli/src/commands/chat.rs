//! `whip chat`.
//!
//! Each turn renders the whole conversation, and the session computes only what is new in it.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use whipcrack_engine::completion::{Completion, Prompt};
use whipcrack_engine::{ChatTemplate, Image, Message};

use crate::answer::{Generator, PromptFlags, ReplyFlags};
use crate::args::Setup;
use crate::sampling::{SamplingFlags, Usually};
use crate::speculation::Speculation;
use crate::text::Text;
use crate::vision::{ImageFlags, question};

const HELP: &str = "Ctrl-C stops an answer, /regen gives another, /undo takes back a turn, \
    /clear starts over, /exit or Ctrl-D ends. A line that ends with \\ continues.";

#[derive(clap::Args)]
#[command(mut_group("Text", |group| group.required(false)))]
#[command(mut_arg("prompt", |arg| arg.help("The first message")))]
pub struct Chat {
    #[command(flatten)]
    first: Text,
    /// End after one answer; also spelled -st
    #[arg(long)]
    single_turn: bool,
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

impl Chat {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        let (first, opening) = (self.first.read()?, Prompt::Chat(self.prompt_flags.opening()?));
        let (model, images) = self.images.open(&self.setup.source)?;
        self.sampling.check(&model)?;
        let (tokenizer, template) = (&model.tokenizer()?, self.prompt_flags.template(&model)?);
        let mut opening = self
            .reply_flags
            .completion(opening, self.sampling.sampling(model.metadata(), Usually::Sampled))?;
        opening.sampling.dry_breakers = self.sampling.breakers(tokenizer)?;
        opening.projector = model.projector().cloned();
        let scheduler = self.speculation.start(&model, tokenizer, self.setup.options(&model))?;
        let mut input = Input::new()?;
        let interrupted = &input.interrupted.clone();
        let generator = Generator { scheduler, tokenizer, interrupted };
        let mut conversation =
            Conversation { generator, template, opening, images, turns: Vec::new() };

        if !first.is_empty() {
            conversation.say(first, out)?;
        }
        while !self.single_turn || conversation.turns.is_empty() {
            let Some(text) = input.read()? else { break };
            match text.trim() {
                "" => {}
                "/exit" => break,
                "/help" => note(HELP),
                "/clear" => conversation.turns.clear(),
                "/undo" => _ = conversation.turns.pop(),
                "/regen" => conversation.regenerate(out)?,
                _ => conversation.say(text, out)?,
            }
        }
        Ok(())
    }
}

struct Conversation<'a> {
    generator: Generator<'a>,
    template: ChatTemplate,
    /// The request before any turn.
    opening: Completion,
    /// They go with the first message.
    images: Vec<Image>,
    /// Each of the user's messages, and its answer. Thinking is not kept.
    turns: Vec<[Message; 2]>,
}

impl Conversation<'_> {
    /// Takes a turn. One that does not fit leaves the conversation as it was.
    fn say(&mut self, text: String, out: &mut dyn Write) -> Result<()> {
        let images = if self.turns.is_empty() { self.images.clone() } else { Vec::new() };
        let (question, tokenizer) = (question(images, text), self.generator.tokenizer);
        let mut completion = self.opening.clone();
        if let Prompt::Chat(chat) = &mut completion.prompt {
            chat.messages.extend(self.turns.iter().flatten().chain([&question]).cloned());
        }
        let prepared = completion.prepare(tokenizer, Some(&self.template))?;
        let prompt = &prepared.0.prompt;
        let context = self.generator.scheduler.blueprint().context();
        let advice = "/undo or /clear makes room, and -c sets a larger one";
        if prompt.len() > context {
            let needed = prompt.len();
            eprintln!(
                "the context is full: this turn needs {needed} tokens of {context}; {advice}"
            );
            return Ok(());
        }
        let answer = self.generator.answer(prepared, out)?;
        if answer.filled_context {
            eprintln!("the context is full: the answer was cut at {context} tokens; {advice}");
        }
        note(&answer.to_string());
        self.turns.push([question, Message::assistant(answer.text)]);
        Ok(())
    }

    /// A sampled token depends only on the seed and the text before it, so another answer needs a
    /// new seed.
    fn regenerate(&mut self, out: &mut dyn Write) -> Result<()> {
        let Some([question, _]) = self.turns.pop() else {
            note("there is no answer yet");
            return Ok(());
        };
        self.opening.sampling.seed = self.opening.sampling.seed.wrapping_add(1);
        self.say(question.content, out)
    }
}

/// A shell stops its script only if the program died of the signal.
fn end_as_interrupted() -> ! {
    #[cfg(unix)]
    // SAFETY: this restores the default action, and takes it.
    unsafe {
        libc::signal(libc::SIGINT, libc::SIG_DFL);
        libc::raise(libc::SIGINT);
    }
    std::process::exit(130)
}

/// The user's side: edited lines on a terminal, and plain ones from a pipe.
struct Input {
    editor: DefaultEditor,
    prompts: [&'static str; 2],
    /// Set by Ctrl-C during an answer.
    interrupted: Arc<AtomicBool>,
    /// While this is set, an interrupt that the editor does not take ends the program.
    is_waiting: Arc<AtomicBool>,
}

impl Input {
    fn new() -> Result<Self> {
        let (behavior, prompts) = if io::stdin().is_terminal() {
            note(HELP);
            (Behavior::PreferTerm, ["> ", "  "])
        } else {
            (Behavior::Stdio, ["", ""])
        };
        let config = Config::builder().behavior(behavior).auto_add_history(true).build();
        let [interrupted, is_waiting] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
        let (stops, ends) = (interrupted.clone(), is_waiting.clone());
        ctrlc::set_handler(move || match ends.load(Ordering::Relaxed) {
            true => end_as_interrupted(),
            false => stops.store(true, Ordering::Relaxed),
        })?;
        Ok(Self { editor: DefaultEditor::with_config(config)?, prompts, interrupted, is_waiting })
    }

    /// The next message, or `None` at the end of the input. Ctrl-C discards what was typed.
    fn read(&mut self) -> Result<Option<String>> {
        self.is_waiting.store(true, Ordering::Relaxed);
        let mut text = String::new();
        loop {
            match self.editor.readline(self.prompts[usize::from(!text.is_empty())]) {
                Ok(line) => match line.strip_suffix('\\') {
                    Some(start) => text.extend([start, "\n"]),
                    None => break text += &line,
                },
                Err(ReadlineError::Interrupted) => text.clear(),
                Err(ReadlineError::Eof) if text.is_empty() => return Ok(None),
                Err(ReadlineError::Eof) => break,
                Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                    eprintln!("that message is not UTF-8, and was left out");
                    text.clear();
                }
                Err(error) => anyhow::bail!("cannot read the input: {error}"),
            }
        }
        self.is_waiting.store(false, Ordering::Relaxed);
        self.interrupted.store(false, Ordering::Relaxed);
        // A file that is piped in may start with a byte-order mark.
        Ok(Some(text.trim_start_matches('\u{feff}').into()))
    }
}

fn note(text: &str) {
    eprintln!("{}", console::style(text).dim().for_stderr());
}
