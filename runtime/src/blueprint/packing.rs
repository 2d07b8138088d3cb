//! The sizes of an embedder's runs, which hold several texts.

use whipcrack_core::graph::PAGE;

use super::Blueprint;
use crate::{Error, Model, Options, Pooling};

/// Each text starts on a page of its own, so that its tiles of keys are the same wherever it lies.
/// With so many cells for each row, texts of a quarter of a page still fill a run.
const CELLS_PER_ROW: usize = 4;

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
