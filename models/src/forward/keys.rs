//! Reading a family's metadata, with every size checked.

use whipcrack_core::Error;
use whipcrack_core::gguf::{Array, FromValue, Gguf, Metadata, Value};

/// Far above any real model's, and low enough that products of two fit 64 bits.
const MAX_SIZE: usize = 1 << 24;

/// The refusal of a kind of model.
pub fn unsupported(what: &str) -> Error {
    Error::Unsupported(format!("{what} is not supported; use another model"))
}

/// The metadata under a family's name.
#[derive(Clone, Copy)]
pub struct Keys<'m> {
    metadata: &'m Metadata,
    architecture: &'m str,
}

impl<'m> Keys<'m> {
    /// Those of the family that a file names.
    pub fn of(gguf: &'m Gguf) -> Result<Self, Error> {
        let metadata = &gguf.metadata;
        Ok(Self { metadata, architecture: metadata.get("general.architecture")? })
    }

    pub(super) fn required<T: FromValue<'m>>(self, name: &str) -> Result<T, Error> {
        Ok(self.metadata.get(&self.full(name))?)
    }

    /// The value of a key, if the file has it.
    pub fn optional<T: FromValue<'m>>(self, name: &str) -> Result<Option<T>, Error> {
        Ok(self.metadata.optional(&self.full(name))?)
    }

    /// A size that stands for none when it is zero or absent.
    pub(crate) fn optional_size(self, name: &str) -> Result<Option<usize>, Error> {
        let size = self.optional(name)?.filter(|&size: &usize| size > 0);
        size.map(|size| self.plausible(name, size)).transpose()
    }

    /// A positive number that stands for none when it is zero or absent.
    pub(crate) fn optional_factor(self, name: &str) -> Result<Option<f32>, Error> {
        match self.optional::<f32>(name)?.filter(|&factor| factor != 0.0) {
            Some(factor) if factor < 0.0 || !factor.is_finite() => {
                Err(self.malformed(name, factor))
            }
            factor => Ok(factor),
        }
    }

    /// A positive size, which the file must state unless there is a default.
    pub fn size(self, name: &str, default: Option<usize>) -> Result<usize, Error> {
        let size = match default {
            Some(default) => self.optional(name)?.unwrap_or(default),
            None => self.required(name)?,
        };
        self.plausible(name, size)
    }

    /// A size that has a limit of its own.
    pub(crate) fn size_up_to(self, name: &str, most: usize) -> Result<usize, Error> {
        let size = self.size(name, None)?;
        if size <= most { Ok(size) } else { Err(self.malformed(name, size)) }
    }

    /// How many of a head's first elements RoPE rotates.
    pub(super) fn rotated(self, suffix: &str, head_size: usize) -> Result<usize, Error> {
        let name = format!("rope.dimension_count{suffix}");
        let rotated = self.size(&name, Some(head_size))?;
        if rotated <= head_size { Ok(rotated) } else { Err(self.malformed(&name, rotated)) }
    }

    /// A size that is stated once, or for each layer. A layer's may be zero only if `least` is.
    pub(super) fn by_layer(
        self,
        name: &str,
        default: Option<usize>,
        layers: usize,
        least: usize,
    ) -> Result<Vec<usize>, Error> {
        let Some(Value::Array(_)) = self.value(name) else {
            return Ok(vec![self.size(name, default)?; layers]);
        };
        let sizes: &[i32] = self.required(name)?;
        let sizes = self.one_each(name, sizes, layers)?.iter();
        let size = |&size: &i32| match size {
            0 if least == 0 => Ok(0),
            _ => self.plausible(name, size.max(0) as usize),
        };
        sizes.map(size).collect()
    }

    /// Which layers are not paged. A file lists them, or says how often a paged one comes.
    pub(super) fn pattern(
        self,
        [list, every]: [&str; 2],
        layers: usize,
        period: usize,
    ) -> Result<Vec<bool>, Error> {
        if let Some(Value::Array(Array::Bool(marked))) = self.value(list) {
            return Ok(self.one_each(list, marked, layers)?.to_vec());
        }
        let period = self.size(every, Some(period))?;
        Ok((1..=layers).map(|layer| layer % period != 0).collect())
    }

    fn one_each<T>(self, name: &str, items: &'m [T], layers: usize) -> Result<&'m [T], Error> {
        let wrong =
            || self.malformed(name, format!("given for {} of {layers} layers", items.len()));
        Some(items).filter(|items| items.len() == layers).ok_or_else(wrong)
    }

    fn plausible(self, name: &str, size: usize) -> Result<usize, Error> {
        if (1..=MAX_SIZE).contains(&size) { Ok(size) } else { Err(self.malformed(name, size)) }
    }

    /// The refusal of a key's value.
    pub fn malformed(self, name: &str, found: impl std::fmt::Display) -> Error {
        Error::Malformed(format!("{} is {found}", self.full(name)))
    }

    fn value(self, name: &str) -> Option<&'m Value> {
        let name = self.full(name);
        self.metadata.iter().find(|(key, _)| *key == name).map(|(_, value)| value)
    }

    fn full(self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }
}
