//! Prompts that the device had to give up, kept in host memory to come back bit for bit.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use whipcrack_core::graph::PAGE;

use super::{Extent, common_prefix};

/// A shorter prompt is prefilled in about the time that its copy takes to start.
const FEWEST_TOKENS: usize = 4 * PAGE;
/// A token's state crosses the bus at least this many times faster than prefill computes it.
const COPY_SPEEDUP: usize = 8;

/// The words of a page or of a checkpoint, in all the layers that have it.
pub(crate) type Block = Arc<Vec<u32>>;

/// Where on the device a finished prompt's state lies. The paged layers come first.
pub(crate) struct Outline {
    pub tokens: Vec<u32>,
    pub extents: Vec<Extent>,
}

/// A prompt, with the blocks of each of its extents.
pub(crate) struct Saved {
    pub outline: Outline,
    pub blocks: Vec<Vec<Block>>,
}

impl Saved {
    fn shared_prefix(&self, tokens: &[u32]) -> usize {
        common_prefix(&self.outline.tokens, tokens)
    }

    /// How many of a prompt's first tokens it can stand for.
    fn reach(&self, prompt: &[u32]) -> usize {
        let len = self.shared_prefix(prompt);
        if self.outline.extents.iter().all(|extent| extent.shortest <= len) { len } else { 0 }
    }
}

pub(crate) struct HostCache {
    limit: usize,
    /// Least recently used first. They share the full pages of the beginnings they have in common.
    prompts: VecDeque<Arc<Saved>>,
}

impl HostCache {
    /// It will hold at most so many bytes.
    pub fn new(limit: usize) -> Self {
        Self { limit, prompts: VecDeque::new() }
    }

    /// The prompt to restore and how many of its tokens, if that beats going on from `on_device`.
    pub fn find(&mut self, prompt: &[u32], on_device: usize) -> Option<(Arc<Saved>, usize)> {
        let reaches = self.prompts.iter().map(|saved| saved.reach(prompt)).enumerate();
        let (index, len) = reaches.max_by_key(|&(_, len)| len)?;
        if len.saturating_sub(on_device) < PAGE.max(len / COPY_SPEEDUP) {
            return None;
        }
        let saved = self.prompts.remove(index)?;
        self.prompts.push_back(saved.clone());
        Some((saved, len))
    }

    /// Makes room for a prompt of so many bytes, and returns those of its first pages that are here
    /// already; `None` if it is not to be kept.
    pub fn admit(&mut self, Outline { tokens, .. }: &Outline, bytes: usize) -> Option<Vec<Block>> {
        let is_known = self.prompts.iter().any(|saved| saved.reach(tokens) == tokens.len());
        if tokens.len() < FEWEST_TOKENS || bytes > self.limit || is_known {
            return None;
        }
        let nearest = self.prompts.iter().max_by_key(|saved| saved.shared_prefix(tokens));
        let pages = nearest.map(|saved| &saved.blocks[0][..saved.shared_prefix(tokens) / PAGE]);
        let pages = pages.unwrap_or_default().to_vec();
        // An earlier turn goes first, as its conversation has moved on.
        while self.bytes_beside(&pages) + bytes > self.limit {
            let earlier = self.prompts.iter().position(|it| tokens.starts_with(&it.outline.tokens));
            self.prompts.remove(earlier.unwrap_or(0));
        }
        Some(pages)
    }

    /// Keeps a prompt that was just admitted.
    pub fn insert(&mut self, saved: Saved) {
        if self.prompts.len() == super::prefix_cache::MOST_PROMPTS {
            self.prompts.pop_front();
        }
        self.prompts.push_back(saved.into());
    }

    /// The bytes of all distinct blocks but these.
    pub fn bytes_beside(&self, these: &[Block]) -> usize {
        let mut seen = HashSet::<_>::from_iter(these.iter().map(|block| block.as_ptr()));
        let blocks = self.prompts.iter().flat_map(|saved| saved.blocks.iter().flatten());
        blocks
            .filter(|block| seen.insert(block.as_ptr()))
            .map(|block| size_of_val(block.as_slice()))
            .sum()
    }
}
