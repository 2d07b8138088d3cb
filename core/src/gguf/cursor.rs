//! A position in a file, and the limits on what may be read from it.

use super::Error;
use super::value::Wire;

/// The most that a file may have of something.
#[derive(Clone, Copy)]
pub(super) struct Limit(usize, &'static str);

pub(super) const TENSORS: Limit = Limit(1 << 16, "tensors");
pub(super) const KEYS: Limit = Limit(1 << 16, "metadata keys");
pub(super) const NAME: Limit = Limit(256, "bytes in a name");
pub(super) const STRING: Limit = Limit(64 << 20, "bytes in a string");
pub(super) const ITEMS: Limit = Limit(1 << 23, "items in arrays");
pub(super) const RANK: Limit = Limit(4, "dimensions in a tensor");
pub(super) const VALUES: Limit = Limit(usize::MAX >> 4, "values in a tensor");
pub(super) const OFFSET: Limit = Limit(usize::MAX >> 4, "bytes before a tensor");
const HEAD: Limit = Limit(128 << 20, "bytes of metadata");

impl Limit {
    /// The count, unless it is over the limit.
    pub fn check(self, count: u64) -> Result<usize, Error> {
        let Self(limit, things) = self;
        let allowed = usize::try_from(count).ok().filter(|&count| count <= limit);
        allowed.ok_or(Error::OverLimit { count, things, limit })
    }
}

/// Reads all that comes before the tensor data.
#[derive(Clone)]
pub(super) struct Cursor<'a> {
    bytes: &'a [u8],
    at: usize,
    /// The items of all arrays so far.
    items: usize,
    /// The part of the file that is being read, for errors.
    pub part: &'static str,
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0, items: 0, part: "header" }
    }

    pub fn position(&self) -> usize {
        self.at
    }

    /// The next `length` bytes.
    pub fn take(&mut self, length: usize) -> Result<&'a [u8], Error> {
        let expected = HEAD.check(self.at.saturating_add(length) as u64)?;
        let Some(taken) = self.bytes.get(self.at..expected) else {
            return Err(Error::Truncated { part: self.part, expected, actual: self.bytes.len() });
        };
        self.at = expected;
        Ok(taken)
    }

    /// The next 64 bits, as a count.
    pub fn count(&mut self, limit: Limit) -> Result<usize, Error> {
        limit.check(u64::read(self)?)
    }

    /// The length of an array. All arrays share one limit.
    pub fn items(&mut self) -> Result<usize, Error> {
        let count = self.count(ITEMS)?;
        self.items = ITEMS.check((self.items + count) as u64)?;
        Ok(count)
    }

    /// The bytes of a string.
    pub fn text(&mut self, limit: Limit) -> Result<&'a [u8], Error> {
        self.count(limit).and_then(|length| self.take(length))
    }

    /// A key, or the name of a tensor.
    pub fn name(&mut self) -> Result<String, Error> {
        Ok(String::from_utf8_lossy(self.text(NAME)?).into_owned())
    }
}
