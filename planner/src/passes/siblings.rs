//! Merging the products of one input, such as the query, key and value projections.

use whipcrack_core::plan::{Kernel, Product};

use crate::rewrite::{Draft, Patch};

/// Each segment is compiled apart, so merging more than this buys little and compiles slowly.
const MOST_SEGMENTS: usize = 4;

/// Makes an earlier product's segments part of step `at`. Their formats may differ.
pub(super) fn merge(draft: &Draft, at: usize) -> Vec<Patch> {
    let own = &draft.step(at).kernel;
    let Kernel::Product(later) = own else { return Vec::new() };
    let merge = |&sibling: &usize| {
        let kernel = &draft.step(sibling).kernel;
        let Kernel::Product(earlier) = kernel else { return None };
        let segments = [&earlier.segments[..], &later.segments].concat();
        let apart = kernel.writes().is_disjoint(&own.writes());
        (earlier.input == later.input && apart && segments.len() <= MOST_SEGMENTS).then(|| Patch {
            absorbed: vec![sibling],
            kernel: Kernel::Product(Product { segments, ..later.clone() }),
        })
    };
    draft.readers(later.input).range(..at).rev().filter_map(merge).collect()
}
