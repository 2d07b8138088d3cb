//! Which pages of the KV cache belong to which sequence.

use whipcrack_core::graph::PAGE;

use crate::Error;

/// A claim on a part of one session's KV cache, until it is [released](crate::Session::release).
#[derive(Debug)]
pub struct Sequence(pub(super) usize);

pub(super) struct Pages {
    free: Vec<u32>,
    slots: Vec<Option<Claim>>,
}

pub(super) struct Claim {
    pub pages: Vec<u32>,
    /// The positions that were reserved.
    pub limit: usize,
    /// The positions that are filled.
    pub len: usize,
}

impl Pages {
    pub fn new(pages: usize, sequences: usize) -> Self {
        Self {
            free: (0..pages as u32).rev().collect(),
            slots: (0..sequences).map(|_| None).collect(),
        }
    }

    /// Takes every page that a sequence can come to need, so that it never fails halfway.
    pub fn admit(&mut self, limit: usize) -> Result<Sequence, Error> {
        let slot = self.slots.iter().position(Option::is_none).ok_or_else(|| {
            Error::Invalid(format!(
                "all {} sequences are in use; release one first",
                self.slots.len()
            ))
        })?;
        let full = Error::ContextFull { needed: limit, available: self.free.len() * PAGE };
        let kept = self.free.len().checked_sub(limit.div_ceil(PAGE)).ok_or(full)?;
        self.slots[slot] =
            Some(Claim { pages: self.free.drain(kept..).rev().collect(), limit, len: 0 });
        Ok(Sequence(slot))
    }

    pub fn release(&mut self, sequence: Sequence) {
        let claim = self.slots.get_mut(sequence.0).and_then(Option::take);
        self.free.extend(claim.into_iter().flat_map(|claim| claim.pages.into_iter().rev()));
    }

    pub fn claim(&mut self, sequence: &Sequence) -> Result<&mut Claim, Error> {
        let claim = self.slots.get_mut(sequence.0).and_then(Option::as_mut);
        claim.ok_or_else(|| Error::Invalid("the sequence belongs to another session".into()))
    }
}

impl Claim {
    /// The position of the first of `more` tokens, if there is room for all.
    pub fn next(&self, more: usize) -> Result<usize, Error> {
        let (needed, available) = (self.len + more, self.limit);
        if needed > available {
            Err(Error::ContextFull { needed, available })
        } else {
            Ok(self.len)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_are_reserved_at_admission_and_come_back_on_release() {
        let mut pages = Pages::new(4, 3);
        let first = pages.admit(PAGE + 1).unwrap();
        let second = pages.admit(1).unwrap();
        assert!(matches!(pages.admit(PAGE + 1), Err(Error::ContextFull { available: PAGE, .. })));
        assert_eq!(pages.claim(&second).unwrap().pages, [2]);
        pages.release(first);
        let third = pages.admit(3 * PAGE).unwrap();
        assert_eq!(pages.claim(&third).unwrap().pages, [0, 1, 3]);
    }
}
