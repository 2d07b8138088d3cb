//! The geometry of argmax, the largest values and the cutoff. Several workgroups each take a part of
//! a row, and their results are then merged. They only compare and count, so they have no order to keep.

use whipcrack_core::plan::{ArgMax, Cutoff, Largest};

use crate::{Grid, THREADS, Workspace};

/// The fewest columns that make a thread worth launching.
const ARGMAX_COLUMNS: usize = 2;
const LARGEST_COLUMNS: usize = 4;
const CUTOFF_COLUMNS: usize = 8;
/// The merge keeps every part's candidates in registers, which bounds the parts.
const MAX_LARGEST_PARTS: usize = 64;
/// Each workgroup of a cutoff adds up every part's histogram, which bounds those too.
const MAX_CUTOFF_PARTS: usize = 32;
/// The bins of a cutoff's histogram, one for each value of a byte and for each thread, and the copies
/// of each.
const BINS: usize = THREADS;
const COPIES: usize = 16;

/// One of the launches of a cutoff, whose workgroups have [`THREADS`] threads.
pub struct CutoffPass {
    /// Those of its skeleton.
    pub constants: [(&'static str, usize); 5],
    /// Its workgroups.
    pub grid: Grid,
    /// For two passes, the two words that each started from and its parts' histograms.
    pub workspace: Workspace,
}

impl CutoffPass {
    /// The histogram, a total for each bin and for each 16 of them, and the two words that it finds.
    pub const SHARED_BYTES: usize = (BINS * (COPIES + 1) + BINS / 16 + 2) * size_of::<u32>();

    /// One for each byte of a key, and one for the epilogue.
    pub fn all(&Cutoff { width, .. }: &Cutoff) -> impl Iterator<Item = Self> {
        let parts = width.div_ceil(CUTOFF_COLUMNS * THREADS).min(MAX_CUTOFF_PARTS);
        let bytes_per_row = 2 * (2 + parts * BINS) * size_of::<u32>();
        (0..=size_of::<u32>()).map(move |pass| Self {
            constants: [
                ("WIDTH", width),
                ("PARTS", parts),
                ("BINS", BINS),
                ("COPIES", COPIES),
                ("PASS", pass),
            ],
            grid: Grid::by_rows(if pass < size_of::<u32>() { parts } else { 1 }, 1),
            workspace: Workspace { bytes_per_row, counters_per_row: 0 },
        })
    }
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
