//! The flags for the chat template, the prompt and the reply.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Map, Value};
use whipcrack_engine::completion::{Completion, Prompt};
use whipcrack_engine::{Chat, ChatTemplate, Message, Model, Sampling, ToolFormat, read_text};

#[derive(clap::Args)]
pub struct TemplateFlags {
    /// A Jinja template to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template_file: Option<PathBuf>,
    /// The text of such a template, or the name of a format, such as chatml
    #[arg(long, value_name = "JINJA|NAME", conflicts_with = "chat_template_file")]
    chat_template: Option<String>,
    /// Whether a model that can think does so; auto leaves it to the template
    #[arg(long, value_name = "WHEN", default_value = "auto", value_parser = ["on", "off", "auto"])]
    reasoning: String,
}

impl TemplateFlags {
    pub fn template(&self, model: &Model) -> Result<Option<ChatTemplate>> {
        let mut template = match (&self.chat_template_file, &self.chat_template) {
            (Some(file), _) => Some(compile(&read_text(file)?, file.display())?),
            (None, Some(source)) => Some(compile(source, "--chat-template")?),
            (None, None) => model.chat_template()?,
        };
        if let Some(template) = template.as_mut().filter(|_| self.reasoning != "auto") {
            template.set_thinking(self.reasoning == "on");
        }
        let format = template.as_ref().map(ChatTemplate::tool_format);
        if let Some(format @ ToolFormat::Unknown) = format {
            tracing::warn!("tool calls: {format}");
        }
        Ok(template)
    }
}

fn compile(source: &str, origin: impl fmt::Display) -> Result<ChatTemplate> {
    ensure!(!source.trim().is_empty(), "{origin} holds no template");
    ChatTemplate::compile(source).map_err(|error| anyhow!("{origin}: {error}"))
}

/// The system message and the chat template.
#[derive(clap::Args)]
pub struct PromptFlags {
    /// A system message; also spelled -sys
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system_prompt: Option<String>,
    /// A file that holds the system message; also spelled -sysf
    #[arg(long, value_name = "FILE", conflicts_with = "system_prompt")]
    system_prompt_file: Option<PathBuf>,
    /// More variables for the chat template, as a JSON object
    #[arg(long, value_name = "JSON", value_parser = |text: &str| text.parse::<Map<_, _>>())]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// How hard to think, in a word that the template knows, such as low or high
    #[arg(long, value_name = "LEVEL")]
    reasoning_effort: Option<String>,
    /// The most tokens of thinking; -1 for no limit
    #[arg(long, value_name = "N", default_value_t = -1)]
    reasoning_budget: i64,
    #[command(flatten)]
    template_flags: TemplateFlags,
}

impl PromptFlags {
    pub fn template(&self, model: &Model) -> Result<ChatTemplate> {
        let advice = "the model has no chat template; use --raw with `whip run` to continue a text, \
            or give one with --chat-template-file";
        self.template_flags.template(model)?.context(advice)
    }

    /// The conversation before the user's first message.
    pub fn opening(&self) -> Result<Chat> {
        let saved = self.system_prompt_file.as_deref().map(read_text).transpose()?;
        let mut chat =
            Chat::new(self.system_prompt.iter().chain(&saved).map(Message::system).collect());
        chat.variables = self.chat_template_kwargs.clone().unwrap_or_default();
        chat.reasoning_effort = self.reasoning_effort.clone().filter(|effort| effort != "default");
        chat.thinking_budget = self.reasoning_budget.try_into().ok();
        Ok(chat)
    }
}

#[derive(clap::Args)]
pub struct Length {
    /// The most tokens to generate; -1 for no limit
    #[arg(short = 'n', long, value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    n_predict: i64,
}

impl Length {
    pub fn tokens(&self) -> Option<usize> {
        usize::try_from(self.n_predict).ok()
    }
}

/// A reply's constraints, stop conditions and output format.
#[derive(clap::Args)]
pub struct ReplyFlags {
    #[command(flatten)]
    pub length: Length,
    /// End the reply just before this text; may be repeated
    #[arg(
        short = 'r',
        long,
        visible_alias = "reverse-prompt",
        value_name = "TEXT",
        allow_hyphen_values = true
    )]
    stop: Vec<String>,
    /// Make the answer JSON that fits this schema; {} for any
    #[arg(short, long, value_name = "SCHEMA", value_parser = |text: &str| text.parse::<Value>())]
    json_schema: Option<Value>,
    /// A file that holds such a schema; also spelled -jf
    #[arg(long, value_name = "FILE", conflicts_with = "json_schema")]
    json_schema_file: Option<PathBuf>,
    /// Make the answer fit this grammar in GBNF
    #[arg(long, value_name = "GBNF", conflicts_with_all = ["json_schema", "json_schema_file"])]
    grammar: Option<String>,
    /// A file that holds such a grammar
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["json_schema", "json_schema_file", "grammar"])]
    grammar_file: Option<PathBuf>,
    /// Generate past end-of-generation tokens
    #[arg(long)]
    ignore_eos: bool,
    /// Print a line of JSON for each token, with its log-probability and those of the N likeliest
    #[arg(long, visible_alias = "logprobs", value_name = "N")]
    n_probs: Option<usize>,
}

impl ReplyFlags {
    /// A request for a prompt, with all of these flags.
    pub fn completion(&self, prompt: Prompt, sampling: Sampling) -> Result<Completion> {
        let mut completion = Completion::new(prompt);
        (completion.max_tokens, completion.stops) = (self.length.tokens(), self.stop.clone());
        completion.sampling = sampling;
        completion.sampling.log_probabilities = self.n_probs;
        (completion.schema, completion.ignore_eos) = (self.schema()?, self.ignore_eos);
        let saved = self.grammar_file.as_deref().map(read_text).transpose()?;
        completion.gbnf = self.grammar.clone().or(saved);
        Ok(completion)
    }

    fn schema(&self) -> Result<Option<Value>> {
        let Some(file) = &self.json_schema_file else { return Ok(self.json_schema.clone()) };
        let schema = read_text(file)?.parse::<Value>();
        schema.map(Some).map_err(|error| anyhow!("{} is not JSON: {error}", file.display()))
    }
}
