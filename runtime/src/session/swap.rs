//! Copying the state of finished prompts to host memory, and back.

use std::collections::BTreeSet;

use whipcrack_core::backend::Executor;
use whipcrack_core::graph::{Element, PAGE};
use whipcrack_core::plan::{Allocation, Home, Kernel, Memory};
use whipcrack_core::transfer::Span;
use whipcrack_models::forward::state;

use super::Session;
use crate::state::{Block, HostCache, Kind, Saved};
use crate::{Blueprint, Error, Sequence};

/// The host's cache, and the device's buffers that its blocks are made of.
pub(super) struct Swap {
    pub cache: HostCache,
    buffers: BTreeSet<Buffer>,
}

/// One layer's part of every block of a kind.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Buffer {
    kind: Kind,
    name: String,
    /// The word at which the first block begins, and the words of each.
    start: usize,
    words: usize,
}

impl Swap {
    pub fn new(blueprint: &Blueprint) -> Self {
        let buffers = pages(blueprint).chain(checkpoints(blueprint)).collect();
        Self { cache: HostCache::new(blueprint.host_cache), buffers }
    }

    fn buffers(&self, kind: Kind) -> impl Iterator<Item = &Buffer> {
        self.buffers.iter().filter(move |buffer| buffer.kind == kind)
    }

    fn block_words(&self, kind: Kind) -> usize {
        self.buffers(kind).map(|buffer| buffer.words).sum()
    }

    /// The parts of some blocks, buffer by buffer, so that neighbours cross the bus together. `take`
    /// splits so many words off the front of a block.
    fn spans<Words>(
        &self,
        (kind, numbers): (Kind, &[u32]),
        mut blocks: Vec<Words>,
        take: impl Fn(&mut Words, usize) -> Option<Words>,
    ) -> Vec<Span<'_, Words>> {
        let mut spans = Vec::new();
        for Buffer { name, start, words, .. } in self.buffers(kind) {
            spans.extend(numbers.iter().zip(&mut blocks).map(|(&number, block)| Span {
                state: name,
                offset: start + number as usize * words,
                words: take(block, *words).expect("a block has a part in each buffer"),
            }));
        }
        spans
    }

    fn download(
        &self,
        executor: &mut dyn Executor,
        kind: Kind,
        numbers: &[u32],
    ) -> Result<Vec<Block>, Error> {
        let mut blocks = Vec::from_iter(numbers.iter().map(|_| vec![0; self.block_words(kind)]));
        let words = blocks.iter_mut().map(Vec::as_mut_slice).collect();
        executor.read_all(self.spans((kind, numbers), words, |it, len| it.split_off_mut(..len)))?;
        Ok(blocks.into_iter().map(Block::new).collect())
    }

    fn upload(
        &self,
        executor: &mut dyn Executor,
        kind: Kind,
        numbers: &[u32],
        blocks: &[Block],
    ) -> Result<(), Error> {
        let words = blocks.iter().map(|block| block.as_slice()).collect();
        Ok(executor.write_all(self.spans((kind, numbers), words, |it, len| it.split_off(..len)))?)
    }
}

fn pages(blueprint: &Blueprint) -> impl Iterator<Item = Buffer> {
    let steps = blueprint.plans.iter().flat_map(|plan| plan.steps.iter().map(move |it| (plan, it)));
    let attentions = steps.filter_map(|(plan, step)| match &step.kernel {
        Kernel::Attention(it) => Some((&plan[it.pages], [&plan[it.keys], &plan[it.values]])),
        _ => None,
    });
    attentions.flat_map(move |(table, caches)| {
        let is_windowed = matches!(&table.home, Home::State(name) if name == state::SLIDING_PAGES);
        let kind = if is_windowed { Kind::Windowed } else { Kind::Paged };
        caches.into_iter().filter_map(move |cache| {
            let Home::State(name) = &cache.home else { return None };
            let element = if blueprint.widens_state() { Element::F32 } else { cache.element };
            let words = PAGE * element.size_of(cache.width) / size_of::<u32>();
            Some(Buffer { kind, name: name.clone(), start: 0, words })
        })
    })
}

fn checkpoints(blueprint: &Blueprint) -> impl Iterator<Item = Buffer> {
    let layout = blueprint.capacity().recurrent;
    Memory::of(&blueprint.plans).0.into_iter().filter_map(move |(allocation, (bytes, _))| {
        let Allocation::State(name) = allocation else { return None };
        let (start, words) = layout?.checkpoints_in(&name, bytes / size_of::<u32>())?;
        Some(Buffer { kind: Kind::Recurrent, name, start, words })
    })
}

impl Session {
    /// Saves the prompts that have just been evicted, before any run can overwrite them.
    pub(super) fn swap_out(&mut self) -> Result<(), Error> {
        for outline in self.sequences.take_evicted() {
            let swap = &mut self.swap;
            let words =
                outline.extents.iter().map(|it| it.blocks.len() * swap.block_words(it.kind));
            let bytes = words.sum::<usize>() * size_of::<u32>();
            let Some(mut known) = swap.cache.admit(&outline, bytes) else { continue };
            let mut blocks = Vec::new();
            for extent in &outline.extents {
                let mut own = std::mem::take(&mut known);
                let missing = &extent.blocks[own.len()..];
                own.extend(swap.download(&mut *self.executor, extent.kind, missing)?);
                blocks.push(own);
            }
            swap.cache.insert(Saved { outline, blocks });
        }
        Ok(())
    }

    /// Gives an empty sequence the first `len` tokens of a saved prompt.
    pub(super) fn swap_in(
        &mut self,
        sequence: &Sequence,
        Saved { outline, blocks }: &Saved,
        len: usize,
    ) -> Result<(), Error> {
        let places = self.sequences.restore(sequence, outline, len);
        self.swap_out()?;
        for ((extent, numbers), blocks) in outline.extents.iter().zip(places).zip(blocks) {
            self.swap.upload(&mut *self.executor, extent.kind, &numbers, blocks)?;
        }
        Ok(())
    }

    /// The bytes that evicted prompts take in host memory.
    #[cfg(test)]
    pub(crate) fn swapped_bytes(&self) -> usize {
        self.swap.cache.bytes_beside(&[])
    }
}
