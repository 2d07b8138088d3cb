//! The pooling that a sentence-transformers folder describes.

use serde_json::Value;

use super::checkpoint::Folder;
use super::{Error, Keys};
use crate::forward::Pooling;

/// Each pooling's name in newer folders, and its flag in older ones.
const MODES: [(&str, &str, Pooling); 3] = [
    ("mean", "pooling_mode_mean_tokens", Pooling::Mean),
    ("cls", "pooling_mode_cls_token", Pooling::First),
    ("lasttoken", "pooling_mode_lasttoken", Pooling::Last),
];

/// Adds the folder's pooling, and returns whether it has one.
pub fn describe(folder: Folder, keys: &mut Keys) -> Result<bool, Error> {
    for module in folder.optional::<Vec<Value>>("modules.json")?.unwrap_or_default() {
        let kind = module["type"].as_str().unwrap_or_default();
        if ![".Transformer", ".Pooling", ".Normalize"].iter().any(|known| kind.ends_with(known)) {
            return Err(Error::Unsupported(format!("the module {kind:?}")));
        }
    }
    let Some(Value::Object(config)) = folder.optional("1_Pooling/config.json")? else {
        return Ok(false);
    };
    let mut chosen = config.iter().filter_map(|(key, value)| match value {
        Value::String(name) if key == "pooling_mode" => Some(name),
        Value::Bool(true) if key.starts_with("pooling_mode_") => Some(key),
        _ => None,
    });
    let only = chosen.next().filter(|_| chosen.next().is_none());
    let found =
        MODES.iter().find(|(name, flag, _)| only.is_some_and(|it| it == name || it == flag));
    let other = || Error::Unsupported("a pooling other than mean, first or last".into());
    keys.set(Pooling::KEY, found.ok_or_else(other)?.2 as u32);
    Ok(true)
}
