//! The Hadamard rotation of heads that a cache quantizes.
//!
//! Keys have a few channels that are far larger than the rest, and would set the scale of every block.
//! A rotation spreads them over the head. The queries take the keys' rotation, which changes no score,
//! and attention's result takes the values' a second time, which undoes it.

use whipcrack_core::graph::{Element, MAX_HADAMARD, Value};
use whipcrack_core::packing::UNIT;

/// The keys or the values of a KV cache.
#[derive(Clone, Copy)]
pub enum Side {
    /// What the queries are multiplied by.
    Keys,
    /// What attention averages.
    Values,
}

/// `[tokens, heads, size]` in the basis of one side of a cache of this type.
pub(super) fn rotated(heads: Value<'_>, side: Side, cache: Option<Element>) -> Value<'_> {
    // Values are more even than keys, and at eight bits gain too little for the two steps.
    let most_bits = match side {
        Side::Keys => 8,
        Side::Values => 4,
    };
    let size = MAX_HADAMARD.min(1 << heads.width().trailing_zeros());
    let is_coarse = cache.is_some_and(|cache| cache.bits() <= most_bits);
    if is_coarse && size >= UNIT { heads.hadamard(size) } else { heads }
}
