//! The geometry of copies from host memory.

use whipcrack_core::plan::{Admit, Choice, Fetch};

use crate::{Grid, Lowering};

/// So many workgroups keep enough reads in flight to fill PCIe 5, and leave most processors free.
const WORKGROUPS: usize = 32;

impl Lowering<'_> {
    /// The constants of a fetch, whose workgroups each take a stripe of every block, and its grid.
    pub fn fetch(&self, fetch: &Fetch) -> ([(&'static str, usize); 7], Grid) {
        let block = fetch.block_vectors(&self.plan.buffers);
        let cached = fetch.cache.as_ref().map_or(0, |&(cache, _)| {
            self.plan[cache].bytes(self.plan.capacity) / Fetch::VECTOR_BYTES / block
        });
        let stripe = fetch.part.len().div_ceil(WORKGROUPS).next_multiple_of(Fetch::LINE_VECTORS);
        let constants = [
            ("BLOCKS", fetch.blocks),
            ("BLOCK_VECTORS", block),
            ("CACHED_BLOCKS", cached),
            ("FIRST", fetch.part.start),
            ("END", fetch.part.end),
            ("STRIPE", stripe),
            ("CHOICES", fetch.choice.as_ref().map_or(0, |choice| choice.slots)),
        ];
        (constants, Grid::by_rows(fetch.part.len().div_ceil(stripe), self.capacity()))
    }

    /// The most bytes that a fetch takes over the bus.
    pub fn bus_bytes(&self, fetch: &Fetch) -> usize {
        let chosen = |choice: &Choice| (self.capacity() * choice.slots).min(fetch.blocks);
        fetch.choice.as_ref().map_or(fetch.blocks, chosen) * fetch.part.len() * Fetch::VECTOR_BYTES
    }

    /// The constants of an admission, and its one workgroup.
    pub fn admit(&self, admit: &Admit) -> ([(&'static str, usize); 6], Grid) {
        let experts = self.plan[admit.table].width;
        let constants = [
            ("EXPERTS", experts),
            ("SLOTS", admit.slots),
            ("CHOICES", admit.choice.slots),
            ("OFFSETS", Admit::OFFSETS * experts),
            ("MISSES", Admit::MISSES * experts),
            ("SCORES", Admit::SCORES * experts),
        ];
        (constants, Grid::by_rows(1, self.capacity()))
    }
}
