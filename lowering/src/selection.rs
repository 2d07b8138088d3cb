//! The geometry of argmax and of the largest values. Several workgroups each select from a part of a
//! row, and one then selects among their results. They only compare, so they have no order to keep.

use whipcrack_core::plan::{ArgMax, Cutoff, Largest};

use crate::{THREADS, Workspace};

/// The fewest columns that make a thread worth launching.
const ARGMAX_COLUMNS: usize = 2;
const LARGEST_COLUMNS: usize = 4;
/// The merge keeps every part's candidates in registers, which bounds the parts.
const MAX_LARGEST_PARTS: usize = 64;
/// The bins of a cutoff's histogram, one for each value of a byte, and the copies of each.
const BINS: usize = 256;
const COPIES: usize = 16;

/// The constants of a cutoff's skeleton, and its shared memory: the histogram, a total for each bin,
/// and the two words that a pass finds.
pub fn cutoff_sizes(cutoff: &Cutoff) -> ([(&'static str, usize); 3], usize) {
    let words = BINS * (COPIES + 1) + 2;
    ([("WIDTH", cutoff.width), ("BINS", BINS), ("COPIES", COPIES)], words * size_of::<u32>())
}

/// How a selection is divided among workgroups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selection {
    /// The threads in a workgroup.
    pub threads: usize,
    /// The workgroups that share a row.
    pub parts: usize,
    /// The most candidates that a thread holds while it scans its part.
    pub scanned_per_thread: usize,
    /// The most that it holds while it merges.
    pub merged_per_thread: usize,
    /// For the parts' results.
    pub workspace: Workspace,
}

impl Selection {
    /// A part's result is a key and a column. The merge has a thread for each part.
    pub fn argmax(argmax: &ArgMax) -> Self {
        let parts = argmax.width.div_ceil(ARGMAX_COLUMNS * THREADS).min(THREADS);
        Self::new(argmax.width, THREADS, parts, 1, size_of::<[u32; 2]>())
    }

    /// A part's results are the keys of its largest values.
    pub fn largest(&Largest { width, count, .. }: &Largest, threads: usize) -> Self {
        let parts = width.div_ceil(LARGEST_COLUMNS * threads).min(MAX_LARGEST_PARTS);
        Self::new(width, threads, parts, count, size_of::<u32>())
    }

    fn new(width: usize, threads: usize, parts: usize, count: usize, result_bytes: usize) -> Self {
        Self {
            threads,
            parts,
            scanned_per_thread: width.div_ceil(parts * threads),
            merged_per_thread: (parts * count).div_ceil(threads),
            workspace: Workspace {
                bytes_per_row: parts * count * result_bytes,
                counters_per_row: 1,
            },
        }
    }
}
