//! An image at its encoder's size, and its place in a prompt.

use std::collections::HashMap;
use std::fmt;
use std::iter::{RepeatN, repeat_n};
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use sha2::{Digest, Sha256};
use whipcrack_text::FIRST_IMAGE;

/// The ids of so many images are remembered. One that is forgotten only misses the prefix cache.
const MOST_KNOWN: usize = 1 << 16;

/// An image that is ready for its encoder.
#[derive(Clone)]
#[doc(hidden)]
pub struct Picture {
    pub(crate) id: u32,
    /// Its columns and rows of tokens.
    pub(crate) grid: [usize; 2],
    pub(super) pixels: Arc<[u8]>,
}

impl Picture {
    /// Ids come from a counter and not from the hash, so that no two images can be made to share one.
    pub(super) fn new(grid: [usize; 2], pixels: Vec<u8>) -> Self {
        type Known = HashMap<([usize; 2], [u8; 32]), u32>;
        static IDS: LazyLock<Mutex<(Known, u32)>> = LazyLock::new(Mutex::default);
        let key = (grid, Sha256::digest(&pixels).into());
        let (known, count) = &mut *IDS.lock().unwrap_or_else(PoisonError::into_inner);
        if known.len() == MOST_KNOWN {
            known.clear();
        }
        let id = *known.entry(key).or_insert_with(|| {
            *count = (*count + 1) % FIRST_IMAGE;
            FIRST_IMAGE + *count
        });
        Self { id, grid, pixels: pixels.into() }
    }

    /// What stands for it in a prompt.
    pub fn tokens(&self) -> RepeatN<u32> {
        repeat_n(self.id, self.len())
    }

    pub(crate) fn len(&self) -> usize {
        self.grid[0] * self.grid[1]
    }
}

impl fmt::Debug for Picture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Picture({:?} tokens)", self.grid)
    }
}

/// A picture in a prompt.
pub(crate) struct Span {
    pub positions: Range<usize>,
    pub picture: Picture,
}

impl Span {
    /// How many more positions it takes in the cache than in multi-section RoPE.
    pub fn rope_lag(&self) -> usize {
        let [columns, rows] = self.picture.grid;
        columns * rows - columns.max(rows)
    }
}

/// The runs of a prompt that are all of a picture's tokens, and have text on both sides.
pub(crate) fn spans(prompt: &[u32], pictures: &[Picture]) -> Vec<Span> {
    let mut end = 0;
    let span = |run: &[u32]| {
        end += run.len();
        let is_inside = end > run.len() && end < prompt.len();
        let picture =
            pictures.iter().find(|it| is_inside && (it.id, it.len()) == (run[0], run.len()))?;
        Some(Span { positions: end - run.len()..end, picture: picture.clone() })
    };
    prompt.chunk_by(u32::eq).filter_map(span).collect()
}
