//! A checkpoint's tokenizer and chat template, as GGUF metadata.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value;
use whipcrack_core::gguf::Metadata;

use super::Error;
use super::checkpoint::Folder;
use super::pre_tokenizer::{self, steps};

/// The roles that a token can have: each one's name in a checkpoint, and in GGUF.
const ROLES: [(&str, &str); 4] =
    [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")];

/// Gemma 4's special tokens that frame thoughts and calls of tools, which a reader must see.
const VISIBLE: [&str; 7] = [
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];

/// The values of `tokenizer.ggml.token_type`.
#[derive(Clone, Copy)]
pub enum Kind {
    Normal = 1,
    Unknown,
    Control,
    UserDefined,
    Unused,
    Byte,
}

/// `tokenizer.json`.
#[derive(Deserialize)]
struct Tokenizer {
    model: Model,
    #[serde(default)]
    added_tokens: Vec<Added>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
}

#[derive(Deserialize)]
#[serde(tag = "type")]
enum Model {
    #[serde(rename = "BPE")]
    Bpe(Bpe),
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: HashMap<String, usize>,
    merges: Vec<Merge>,
    unk_token: Option<String>,
    /// Set in vocabularies that come from SentencePiece.
    #[serde(default)]
    byte_fallback: bool,
    /// Whether a word that is itself a token is taken whole.
    #[serde(default)]
    ignore_merges: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Spaced(String),
    Pair(String, String),
}

#[derive(Deserialize)]
pub struct Added {
    pub id: usize,
    pub content: String,
    pub special: bool,
}

/// Adds a vocabulary of `size` tokens, its special tokens and its chat template.
pub fn describe(
    folder: Folder,
    config: &Value,
    size: usize,
    out: &mut Metadata,
) -> Result<(), Error> {
    let tokenizer: Tokenizer = folder.required("tokenizer.json")?;
    let settings: Value = folder.optional("tokenizer_config.json")?.unwrap_or_default();
    let Model::Bpe(bpe) = &tokenizer.model else {
        return Err(Error::Unsupported("a tokenizer that is not BPE".into()));
    };
    let (tokens, kinds) = tokens(bpe, &tokenizer.added_tokens, size)?;
    let key = |name: &str| format!("tokenizer.ggml.{name}");
    let merges = || Vec::from_iter(bpe.merges.iter().map(|merge| merge.joined(" ")));
    let family = out.get::<&str>("general.architecture")?.to_owned();
    if family == "gemma4" {
        out.insert(key("model"), "gemma4");
        out.insert(key("add_space_prefix"), false);
        out.insert(key("merges"), merges());
    } else if bpe.byte_fallback {
        out.insert(key("model"), "llama");
        out.insert(key("pre"), "default");
        out.insert(key("add_space_prefix"), tokenizer.adds_space());
        out.insert(key("scores"), scores(bpe, size));
    } else {
        out.insert(key("model"), "gpt2");
        out.insert(key("pre"), tokenizer.pre_tokenizer_name(bpe, &family)?);
        out.insert(key("merges"), merges());
    }
    for (role, name) in ROLES {
        let token = &settings[format!("{role}_token")];
        let text = token.as_str().or(token["content"].as_str());
        let named = text.and_then(|text| tokens.iter().position(|token| token == text));
        let ids = &config[format!("{role}_token_id")];
        let numbered = ids.as_u64().or(ids[0].as_u64()).map(|id| id as usize);
        if let Some(id) = named.or(numbered).filter(|&id| id < size) {
            out.insert(key(&format!("{name}_token_id")), id);
        }
    }
    // GLM ends its turn with the marker of the next one's role.
    for (marker, name) in [("<|user|>", "eot"), ("<|observation|>", "eom")] {
        let ends =
            config["eos_token_id"].as_array().into_iter().flatten().filter_map(Value::as_u64);
        if let Some(id) =
            ends.map(|id| id as usize).find(|&id| tokens.get(id).is_some_and(|it| it == marker))
        {
            out.insert(key(&format!("{name}_token_id")), id);
        }
    }
    let generation: Value = folder.optional("generation_config.json")?.unwrap_or_default();
    if let Ok(ids) = Vec::<i32>::deserialize(&generation["suppress_tokens"]) {
        out.insert(key("suppress_tokens"), ids);
    }
    let (before, after) = tokenizer.frame();
    out.insert(key("add_bos_token"), settings["add_bos_token"].as_bool().unwrap_or(before));
    out.insert(key("add_eos_token"), settings["add_eos_token"].as_bool().unwrap_or(after));
    out.insert(key("tokens"), tokens);
    out.insert(key("token_type"), kinds);
    templates(folder, &settings["chat_template"], out)
}

/// Makes EOS the token that the tokenizer puts after a text, whose vector an embedding model is
/// trained to give. Its settings may name the end of a chat's turn instead.
pub fn end_as_template(folder: Folder, out: &mut Metadata) -> Result<(), Error> {
    let tokenizer: Tokenizer = folder.required("tokenizer.json")?;
    let last = tokenizer.template().last().map(|item| &item["SpecialToken"]["id"]);
    if let Some(token) =
        tokenizer.added_tokens.iter().find(|it| last.is_some_and(|id| *id == it.content))
    {
        out.insert("tokenizer.ggml.eos_token_id", token.id);
        out.insert("tokenizer.ggml.add_eos_token", true);
    }
    Ok(())
}

/// Every token's text and type.
fn tokens(bpe: &Bpe, added: &[Added], size: usize) -> Result<(Vec<String>, Vec<i32>), Error> {
    let plain = bpe.vocab.iter().map(|(text, &id)| {
        let byte = bpe.byte_fallback && text.len() == 6 && text.starts_with("<0x");
        (id, text.clone(), if byte { Kind::Byte } else { Kind::Normal })
    });
    // A text model may share its tokenizer with a larger one, whose tokens for images it lacks.
    let added =
        added.iter().filter(|token| token.id < size).map(|Added { id, content: text, special }| {
            // Markers such as `<|fim_prefix|>` are often not flagged, but no user means them as text.
            let is_bracketed = |(open, close)| text.starts_with(open) && text.ends_with(close);
            let is_control =
                *special || [("<|", "|>"), ("<｜", "｜>")].into_iter().any(is_bracketed);
            if is_control && !VISIBLE.contains(&text.as_str()) {
                (*id, text.clone(), Kind::Control)
            } else {
                (*id, text.replace('▁', " "), Kind::UserDefined)
            }
        });
    let unknown = |(id, text, kind): (usize, String, Kind)| {
        let kind = if bpe.unk_token.as_ref() == Some(&text) { Kind::Unknown } else { kind };
        (id, text, kind)
    };
    in_order(plain.chain(added).map(unknown), size)
}

/// The texts and types of numbered tokens. Rows of the embedding table that have none get a filler.
pub fn in_order(
    numbered: impl Iterator<Item = (usize, String, Kind)>,
    size: usize,
) -> Result<(Vec<String>, Vec<i32>), Error> {
    let mut tokens = Vec::from_iter((0..size).map(|id| (format!("[PAD{id}]"), Kind::Unused)));
    for (id, text, kind) in numbered {
        let Some(token) = tokens.get_mut(id) else {
            return Err(Error::Inconsistent(format!("has {size} embeddings, but a token {id}")));
        };
        *token = (text, kind);
    }
    Ok(tokens.into_iter().map(|(text, kind)| (text, kind as i32)).unzip())
}

/// SentencePiece merges whichever pair makes the token of the highest score. So a token's score
/// is minus the rank of the first merge that makes it.
fn scores(bpe: &Bpe, size: usize) -> Vec<f32> {
    let mut scores = vec![-(bpe.merges.len() as f32); size];
    for (rank, merge) in bpe.merges.iter().enumerate().rev() {
        if let Some(score) = bpe.vocab.get(&merge.joined("")).and_then(|&id| scores.get_mut(id)) {
            *score = -(rank as f32);
        }
    }
    scores
}

/// Adds the chat template, or each of a list of named ones. A file of its own takes precedence.
fn templates(folder: Folder, inline: &Value, out: &mut Metadata) -> Result<(), Error> {
    const KEY: &str = "tokenizer.chat_template";
    for entry in inline.as_array().into_iter().flatten() {
        match (entry["name"].as_str(), entry["template"].as_str()) {
            (Some("default"), Some(template)) => out.insert(KEY, template),
            (Some(name), Some(template)) => out.insert(format!("{KEY}.{name}"), template),
            _ => {}
        }
    }
    if let Some(template) = folder.text("chat_template.jinja")?.as_deref().or(inline.as_str()) {
        out.insert(KEY, template);
    }
    Ok(())
}

impl Bpe {
    fn merges_digits(&self) -> bool {
        self.merges.iter().any(|merge| merge.joined("").contains(|c: char| c.is_ascii_digit()))
    }
}

impl Merge {
    fn joined(&self, separator: &str) -> String {
        match self {
            Self::Spaced(pair) => pair.replacen(' ', separator, 1),
            Self::Pair(left, right) => format!("{left}{separator}{right}"),
        }
    }
}

impl Tokenizer {
    /// The value of `tokenizer.ggml.pre`.
    fn pre_tokenizer_name(&self, bpe: &Bpe, family: &str) -> Result<&'static str, Error> {
        Ok(match pre_tokenizer::name(&self.pre_tokenizer)? {
            // Llama 3's name also means that words are taken whole; this one is its pattern alone.
            "llama-bpe" if !bpe.ignore_merges => "smaug-bpe",
            // Granite 3 has StarCoder's vocabulary. GGUF files give it the pre-tokenizer that it was
            // made with, under this name, though some checkpoints leave out the stage for digits.
            "gpt-2" | "smollm" if family.starts_with("granite") && !bpe.merges_digits() => "refact",
            name => name,
        })
    }

    /// Whether a SentencePiece vocabulary puts a space before the text.
    fn adds_space(&self) -> bool {
        let metaspace = |step: &Value| {
            step["type"] == "Metaspace"
                && step["prepend_scheme"] != "never"
                && step["add_prefix_space"] != false
        };
        steps(&self.normalizer, "normalizers").iter().any(|step| step["type"] == "Prepend")
            || steps(&self.pre_tokenizer, "pretokenizers").iter().any(metaspace)
    }

    /// The post-processor's template for a single text.
    fn template(&self) -> &[Value] {
        let steps = steps(&self.post_processor, "processors");
        steps.iter().find_map(|step| step["single"].as_array()).map_or(&[], Vec::as_slice)
    }

    /// Whether a special token goes before the text, and whether one goes after it.
    fn frame(&self) -> (bool, bool) {
        let special =
            |item: Option<&Value>| item.is_some_and(|item| item["SpecialToken"].is_object());
        (special(self.template().first()), special(self.template().last()))
    }
}
