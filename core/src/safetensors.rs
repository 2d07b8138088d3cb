//! Safetensors files: a length, a JSON table of tensors, then their data.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::file;
use crate::formats::{BF16, F8_E4M3, F16, F32, U8};
use crate::tensor::{Bytes, Tensor};

/// The file that holds all of a model's weights.
pub const SINGLE: &str = "model.safetensors";

/// The file that lists the shards of a model whose weights are in several.
pub const INDEX: &str = "model.safetensors.index.json";

/// The longest table that the format allows.
const MAX_TABLE: u64 = 100_000_000;

/// The longest table or index that is parsed. It has room for some 120,000 tensors.
const MAX_JSON: usize = 16 << 20;

/// A fault in a file. The message is complete: it names the cause and the way out.
#[derive(Debug, thiserror::Error)]
#[error("{}: {fault}", path.display())]
pub struct Error {
    path: PathBuf,
    fault: String,
}

/// Maps the tensors of one file, or those of a model's folder, which holds [`SINGLE`] or else
/// [`INDEX`] and its shards. Their types must be F32, F16, BF16, F8_E4M3 or U8.
pub fn open(path: &Path) -> Result<Vec<Tensor>, Error> {
    if !path.is_dir() {
        return read(path, parse);
    }
    if path.join(SINGLE).exists() {
        return read(&path.join(SINGLE), parse);
    }
    if !path.join(INDEX).exists() {
        let fault = format!("no {SINGLE} or {INDEX} is here; download the model's safetensors");
        return Err(Error { path: path.into(), fault });
    }
    let shards = shards(&path.join(INDEX))?.into_iter().map(|name| read(&path.join(name), parse));
    let (tensors, mut names) = (shards.collect::<Result<Vec<_>, _>>()?.concat(), BTreeSet::new());
    match tensors.iter().find(|tensor| !names.insert(tensor.name.clone())) {
        Some(Tensor { name, .. }) => {
            Err(Error { path: path.into(), fault: damaged(format!("two shards hold {name:?}")) })
        }
        None => Ok(tensors),
    }
}

/// The files that an [`INDEX`] lists, each a plain name in the same folder.
pub fn shards(index: &Path) -> Result<BTreeSet<String>, Error> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    read(index, |bytes| {
        let index: Index = json(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes))?;
        let names = BTreeSet::from_iter(index.weight_map.into_values());
        match names.iter().find(|name| Path::new(name).file_name() != Some(name.as_ref())) {
            Some(name) => Err(damaged(format!("the shard {name:?} is outside its folder"))),
            None => Ok(names),
        }
    })
}

fn read<T>(path: &Path, parse: impl FnOnce(&Bytes) -> Result<T, String>) -> Result<T, Error> {
    let parsed = file::map(path).map_err(|e| e.to_string()).and_then(|bytes| {
        file::failed_download(&bytes).map_or_else(|| parse(&bytes), |what| Err(what.into()))
    });
    parsed.map_err(|fault| Error { path: path.into(), fault })
}

#[derive(Deserialize)]
struct Table {
    #[serde(rename = "__metadata__")]
    _notes: Option<serde::de::IgnoredAny>,
    #[serde(flatten)]
    rows: BTreeMap<String, Row>,
}

#[derive(Deserialize)]
struct Row {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: (usize, usize),
}

fn parse(bytes: &Bytes) -> Result<Vec<Tensor>, String> {
    let truncated = |expected: usize| {
        let actual = bytes.len();
        format!(
            "the file is truncated: it has {actual} bytes and needs at least {expected}; download \
             it again"
        )
    };
    let length = u64::from_le_bytes(*bytes.first_chunk().ok_or_else(|| truncated(8))?);
    if length > MAX_TABLE {
        return Err("this is not a safetensors file; download it again".into());
    }
    let start = 8 + length as usize;
    let table = bytes.get(8..start).ok_or_else(|| truncated(start))?;
    let Table { rows, .. } = json(table)?;
    let end = rows.values().map(|row| row.data_offsets.1).fold(0, usize::max).saturating_add(start);
    let data = bytes.slice(start..end).ok_or_else(|| truncated(end))?;
    let mut spans = Vec::from_iter(rows.iter().map(|(name, row)| (row.data_offsets, name)));
    spans.sort();
    if let Some([(_, first), (_, second)]) =
        spans.array_windows().find(|[(a, _), (b, _)]| a.1 > b.0)
    {
        return Err(damaged(format!("{first:?} and {second:?} overlap")));
    }
    // Older checkpoints keep the numbers of their positions, as integers that nothing needs.
    let rows = rows.into_iter().filter(|(name, _)| !name.ends_with(".position_ids"));
    rows.map(|(name, row)| tensor(name, row, &data)).collect()
}

fn tensor(name: String, row: Row, data: &Bytes) -> Result<Tensor, String> {
    let Row { dtype, shape, data_offsets: (start, end) } = row;
    let Some(format) =
        [&F32, &F16, &BF16, &F8_E4M3, &U8].into_iter().find(|format| format.name == dtype)
    else {
        return Err(format!("the tensor {name:?} is {dtype}; use the model in F32, F16 or BF16"));
    };
    let size = shape.iter().try_fold(format.bytes, |product, &size| product.checked_mul(size));
    match data.slice(start..end) {
        Some(data) if !data.is_empty() && size == Some(data.len()) => {
            Ok(Tensor { name, format, shape, data })
        }
        _ => Err(damaged(format!("{name:?} has the shape {shape:?} and the bytes {start}..{end}"))),
    }
}

fn json<T: DeserializeOwned>(text: &[u8]) -> Result<T, String> {
    if text.len() > MAX_JSON {
        let length = text.len();
        return Err(damaged(format!(
            "it lists tensors in {length} bytes, and the limit is {MAX_JSON}"
        )));
    }
    serde_json::from_slice(text).map_err(damaged)
}

fn damaged(fault: impl std::fmt::Display) -> String {
    format!("the file is damaged: {fault}; download it again")
}
