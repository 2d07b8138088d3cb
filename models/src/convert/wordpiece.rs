//! A checkpoint's WordPiece tokenizer, as GGUF metadata.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value;
use whipcrack_core::gguf::Metadata;

use super::Error;
use super::checkpoint::Folder;
use super::vocabulary::{Added, Kind, in_order};

/// BERT's special tokens, and their roles as GGUF spells them.
const ROLES: [(&str, &str); 6] = [
    ("[CLS]", "bos"),
    ("[SEP]", "eos"),
    ("[SEP]", "seperator"),
    ("[UNK]", "unknown"),
    ("[PAD]", "padding"),
    ("[MASK]", "mask"),
];

/// `tokenizer.json`.
#[derive(Deserialize)]
struct Tokenizer {
    model: Value,
    #[serde(default)]
    added_tokens: Vec<Added>,
    #[serde(default)]
    normalizer: Value,
}

/// Adds a vocabulary of `size` tokens. A checkpoint marks the pieces that continue a word, and GGUF
/// those that start one.
pub fn describe(folder: Folder, size: usize, out: &mut Metadata) -> Result<(), Error> {
    let Tokenizer { model, added_tokens, normalizer } = folder.required("tokenizer.json")?;
    let is_berts =
        model["continuing_subword_prefix"] == "##" && normalizer["type"] == "BertNormalizer";
    let pieces = HashMap::<String, usize>::deserialize(&model["vocab"]).ok().filter(|_| is_berts);
    let Some(pieces) = pieces else {
        return Err(Error::Unsupported("a BERT whose tokenizer is not WordPiece".into()));
    };
    let key = |name: &str| format!("tokenizer.ggml.{name}");
    let lowercase = normalizer["lowercase"] != false;
    out.insert(key("model"), "bert");
    out.insert(key("pre"), "default");
    out.insert(key("normalizer.lowercase"), lowercase);
    let strip_accents = normalizer["strip_accents"].as_bool().unwrap_or(lowercase);
    out.insert(key("normalizer.strip_accents"), strip_accents);

    let mut specials = Vec::new();
    for (text, role) in ROLES {
        let lacking = || Error::Unsupported(format!("a BERT whose tokenizer has no {text}"));
        let id = *pieces.get(text).ok_or_else(lacking)?;
        out.insert(key(&format!("{role}_token_id")), id);
        specials.push((id, text.into(), Kind::Control));
    }
    let plain = pieces.iter().map(|(text, &id)| {
        let spelling = text.strip_prefix("##").map_or_else(|| format!("▁{text}"), String::from);
        (id, spelling, Kind::Normal)
    });
    let added = added_tokens.into_iter().map(|Added { id, content, special }| {
        (id, content, if special { Kind::Control } else { Kind::UserDefined })
    });
    let (tokens, kinds) = in_order(plain.chain(added).chain(specials), size)?;
    out.insert(key("tokens"), tokens);
    out.insert(key("token_type"), kinds);
    Ok(())
}
