//! The sizes of an embedder's runs, which hold several texts.

use whipcrack_core::graph::PAGE;

use super::Blueprint;
use crate::{Error, Model, Options, Pooling};

/// Each text starts on a page of its own, so that its tiles of keys are the same wherever it lies.
/// With so many cells for each row, texts of a quarter of a page still fill a run.
const CELLS_PER_ROW: usize = 4;
/// The rows that the device adds up for a mean, which spares the bus most of them.
const POOLED_ROWS: usize = 16;

/// What an embedder knows of its model.
#[derive(Clone, Copy)]
pub(crate) struct Packing {
    pub pooling: Pooling,
    /// Whether a text must lie within one run.
    pub is_encoder: bool,
    /// The token that ends the first text of a pair.
    pub separator: Option<u32>,
}

impl Packing {
    /// For a model that is to embed.
    pub(super) fn of(model: &Model, options: &Options) -> Result<Option<Self>, Error> {
        if !(options.embeddings || model.is_encoder()) {
            return Ok(None);
        }
        let pooling = model.pooling(options.pooling)?;
        let separator = (pooling == Pooling::Rank).then(|| model.tokenizer().ok()?.eos()).flatten();
        Ok(Some(Self { pooling, is_encoder: model.is_encoder(), separator }))
    }

    /// The state with each output's first row, and with the number of rows that it is the sum of.
    pub const SPANS: &str = "pooled spans";

    /// The most rows that an output is the sum of. A decoder's runs may end anywhere in a text.
    pub fn pooled_rows(self) -> usize {
        if self.pooling == Pooling::Mean && self.is_encoder { POOLED_ROWS } else { 1 }
    }
}

impl Blueprint {
    /// The most rows of an embedder's run.
    pub(super) fn packed_rows(&self, packing: Packing) -> usize {
        if packing.is_encoder { self.chunk.max(self.context) } else { self.chunk }
    }

    /// The pages of its caches.
    pub(crate) fn packed_pages(&self, packing: Packing) -> usize {
        self.context.max(CELLS_PER_ROW * self.packed_rows(packing)).div_ceil(PAGE)
    }
}
