//! What a program tells the server at start.

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Map, Value};
use whipcrack_engine::{ChatTemplate, Projector, Sampling, Tokenizer};

/// What is served, and to whom.
pub struct Settings {
    /// The model's name in responses.
    pub name: String,
    /// The model's tokenizer.
    pub tokenizer: Tokenizer,
    /// The model's chat template. Without one there is no chat.
    pub template: Option<ChatTemplate>,
    /// The size of the model's vocabulary.
    pub vocabulary: usize,
    /// Defaults for a request's sampling settings, except the seed.
    pub sampling: Sampling,
    /// The seed of a request that has none; by default a new one for each.
    pub seed: Option<u32>,
    /// The most tokens for a request that sets no limit.
    pub max_tokens: Option<usize>,
    /// How many requests the scheduler runs at once.
    pub parallel: usize,
    /// How many more may wait.
    pub queue: usize,
    /// A request must present one of these keys, unless there are none.
    pub api_keys: Vec<String>,
    /// The origins whose pages may call the API; `*` stands for all.
    pub origins: Vec<String>,
}

/// Further settings for a model. Where a request has a field of the same meaning, these are its default.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Whether a chat completion continues a last message of the assistant, instead of answering it.
    pub prefill_assistant: bool,
    /// Where a chat completion has its thinking.
    pub reasoning_format: ReasoningFormat,
    /// How hard to think, in a word that the template knows, such as `low` or `high`.
    pub reasoning_effort: Option<String>,
    /// The most tokens of thinking.
    pub reasoning_budget: Option<usize>,
    /// More variables for the chat template.
    pub template_variables: Map<String, Value>,
    /// Why [`Settings::template`] is absent, if the model has one that does not compile.
    pub template_error: Option<String>,
    /// The JSON schema that answers must fit.
    pub schema: Option<Value>,
    /// The grammar that answers must fit, in GBNF.
    pub grammar: Option<String>,
    /// Stop strings.
    pub stops: Vec<String>,
    /// Whether to generate past end-of-generation tokens.
    pub ignore_eos: bool,
    /// Whether an infill prompt has its suffix before its prefix.
    pub spm_infill: bool,
    /// What lets the model see images.
    pub projector: Option<Projector>,
    /// Whether the model is loaded to embed, and so cannot generate.
    pub embeds: bool,
    /// The p of the norm that embeddings are divided by, if not 2.
    pub embedding_norm: Option<i32>,
    /// The model's file, for `/props`.
    pub model_path: Option<PathBuf>,
    /// The longest sequence that the model was trained on, for `/v1/models`.
    pub trained_context: Option<usize>,
}

/// Where a chat completion has its thinking. It parses from llama-server's names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
#[non_exhaustive]
pub enum ReasoningFormat {
    /// In `reasoning_content`: `deepseek`, or `auto`.
    #[default]
    Separate,
    /// In `content`, between `<think>` and `</think>`: `none`.
    Inline,
    /// In both: `deepseek-legacy`.
    Both,
}

impl std::str::FromStr for ReasoningFormat {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "auto" | "deepseek" => Ok(Self::Separate),
            "none" => Ok(Self::Inline),
            "deepseek-legacy" => Ok(Self::Both),
            _ => Err("expected auto, deepseek, deepseek-legacy or none"),
        }
    }
}

impl TryFrom<String> for ReasoningFormat {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        name.parse()
    }
}
