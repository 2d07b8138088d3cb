//! The parser. It trusts no count, size or offset in the file.

use std::collections::HashSet;
use std::ops::Range;

use super::cursor::{Cursor, KEYS, NAME, OFFSET, RANK, TENSORS, VALUES};
use super::value::{Value, Wire};
use super::{Error, Gguf, MAGIC, Metadata, Unsupported};
use crate::formats::{self, Format};
use crate::tensor::{Bytes, Tensor};

/// The part of a file that follows its header.
pub(super) const DATA: &str = "tensor data";

/// ggml's types by their numbers, with `-` for those that it has withdrawn.
const TYPE_NAMES: &str = "F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K \
    IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - \
    TQ1_0 TQ2_0 - - - MXFP4 NVFP4 Q1_0 Q2_0 F8_E4M3";

/// A row of the tensor table.
struct Row {
    name: String,
    shape: Vec<usize>,
    /// The format, or the number of a type that has none.
    format: Result<&'static Format, u32>,
    /// Where the data lies, from the start of all data. Empty if there is no format to tell.
    range: Range<usize>,
}

pub(super) fn parse(bytes: &Bytes) -> Result<Gguf, Error> {
    let cursor = &mut Cursor::new(bytes);
    let version = version(bytes, cursor)?;
    let (tensor_count, key_count) = (cursor.count(TENSORS)?, cursor.count(KEYS)?);

    // The metadata can be large, so it is copied only once a first pass has checked all limits.
    cursor.part = "metadata";
    let second_pass = &mut cursor.clone();
    (0..key_count).try_for_each(|_| cursor.text(NAME).and_then(|_| Value::skip(cursor)))?;
    cursor.part = "tensor table";
    let rows: Vec<Row> = (0..tensor_count).map(|_| row(cursor)).collect::<Result<_, _>>()?;
    require_unique("tensor", rows.iter().map(|row| row.name.as_str()))?;

    let pairs = (0..key_count).map(|_| Ok((second_pass.name()?, Value::read(second_pass)?)));
    let metadata = Metadata { pairs: pairs.collect::<Result<_, Error>>()? };
    require_unique("key", metadata.iter().map(|(key, _)| key))?;
    let alignment = super::alignment(&metadata)?;
    require_disjoint(&rows, alignment)?;

    // The limits keep these sums far from overflowing.
    let start = cursor.position().next_multiple_of(alignment);
    let expected = start + rows.iter().map(|row| row.range.end).max().unwrap_or(0);
    let truncated = || Error::Truncated { part: DATA, expected, actual: bytes.len() };
    let (mut tensors, mut unsupported) = (Vec::new(), Vec::new());
    for Row { name, shape, format, range } in rows {
        let data = bytes.slice(start + range.start..start + range.end).ok_or_else(truncated)?;
        match format {
            Ok(format) => tensors.push(Tensor { name, format, shape, data }),
            Err(id) => unsupported.push(Unsupported { name, type_name: type_name(id) }),
        }
    }
    Ok(Gguf { version, unsupported, ..Gguf::new(metadata, tensors) })
}

/// Reads the magic number and the version.
fn version(bytes: &[u8], cursor: &mut Cursor) -> Result<u32, Error> {
    if bytes.is_empty() || !MAGIC.starts_with(&bytes[..bytes.len().min(MAGIC.len())]) {
        return Err(Error::NotGguf(crate::file::failed_download(bytes).unwrap_or(match bytes {
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
                "this is a safetensors file; turn it into GGUF with `whip convert`"
            }
            [b'l' | b'f' | b't', b'm' | b'j', b'g', b'g', ..] => {
                "this is a GGML file, from before GGUF; download the model as GGUF"
            }
            _ => "this is not a GGUF file; name a model in that format",
        })));
    }
    cursor.take(MAGIC.len())?;
    match u32::read(cursor)? {
        version @ (2 | 3) => Ok(version),
        version @ ..2 => Err(Error::OldVersion(version)),
        version if version.swap_bytes() <= u16::MAX.into() => Err(Error::BigEndian),
        version => Err(Error::NewVersion(version)),
    }
}

fn row(cursor: &mut Cursor) -> Result<Row, Error> {
    let name = cursor.name()?;
    let rank = RANK.check(u32::read(cursor)?.into())?;
    let mut shape: Vec<usize> =
        (0..rank).map(|_| cursor.count(VALUES)).collect::<Result<_, _>>()?;
    shape.reverse();
    let id = u32::read(cursor)?;
    let offset = cursor.count(OFFSET)?;

    let values = shape.iter().try_fold(1_u64, |product, &size| product.checked_mul(size as u64));
    let Some(values @ 1..) = values else {
        return Err(damaged(&name, format!("has the impossible shape {shape:?}")));
    };
    let values = VALUES.check(values)?;
    let (format, width) = (formats::by_id(id), shape.last().copied().unwrap_or(1));
    if let Some(format) = format.filter(|format| !width.is_multiple_of(format.block)) {
        let fault = format!("has rows of {width}, which {format:?} blocks cannot fill");
        return Err(damaged(&name, fault));
    }
    let range = offset..offset + format.map_or(0, |format| format.size_of(values));
    Ok(Row { name, shape, format: format.ok_or(id), range })
}

/// Tensors that shared their bytes would let a small file ask for any amount of memory.
fn require_disjoint(rows: &[Row], alignment: usize) -> Result<(), Error> {
    let mut rows = Vec::from_iter(rows);
    rows.sort_by_key(|row| row.range.start);
    let mut end = 0;
    for Row { name, range, .. } in rows {
        if !range.start.is_multiple_of(alignment) {
            return Err(damaged(
                name,
                format!("does not start at a multiple of {alignment} bytes"),
            ));
        }
        if range.start < end {
            return Err(damaged(name, "starts inside another".into()));
        }
        end = range.end;
    }
    Ok(())
}

fn damaged(tensor: &str, fault: String) -> Error {
    Error::Damaged(format!("the tensor {tensor:?} {fault}"))
}

fn require_unique<'a>(kind: &str, mut names: impl Iterator<Item = &'a str>) -> Result<(), Error> {
    let mut seen = HashSet::new();
    match names.find(|&name| !seen.insert(name)) {
        Some(name) => Err(Error::Damaged(format!("the {kind} {name:?} occurs twice"))),
        None => Ok(()),
    }
}

fn type_name(id: u32) -> String {
    let name = TYPE_NAMES.split(' ').nth(id as usize).filter(|&name| name != "-");
    name.map_or_else(|| format!("type {id}"), String::from)
}
