//! Pages of the KV cache, and who holds them.
//!
//! A page belongs to all who hold a handle to it, and is free when nobody does. To keep or share
//! a stretch of the cache is to clone its handles, and to evict it is to drop them.

use std::collections::VecDeque;
use std::sync::Arc;

use whipcrack_core::graph::PAGE;

/// The prompt ends at which a sequence keeps the pages of its sliding layers.
const CHECKPOINTS: usize = 4;

/// A hold on the page with this number.
pub(super) type Page = Arc<u32>;

pub(super) struct Pool {
    pages: Vec<Page>,
    /// Where the search for a free page starts.
    next: usize,
}

impl Pool {
    pub fn new(pages: usize) -> Self {
        Self { pages: (0..pages as u32).map(Arc::new).collect(), next: 0 }
    }

    pub fn free(&self) -> usize {
        self.pages.iter().filter(|page| Arc::strong_count(page) == 1).count()
    }

    /// A page that nobody holds. Admission sees to it that there is one.
    pub fn take(&mut self) -> Page {
        let mut order = (self.next..self.pages.len()).chain(0..self.next);
        let found = order.find(|&n| Arc::strong_count(&self.pages[n]) == 1);
        self.next = found.expect("the pages were reserved") + 1;
        self.pages[self.next - 1].clone()
    }
}

/// How much of a sequence its sliding layers keep.
#[derive(Clone, Copy)]
pub(super) struct Budget {
    window: usize,
    /// Pages for a chunk and the window before it.
    live: usize,
    /// Pages for a window and a page more, as the next prompt may depart a little before the end.
    checkpoint: usize,
}

impl Budget {
    pub fn new(window: usize, chunk: usize) -> Self {
        let pages = |positions: usize| (positions - 1).div_ceil(PAGE) + 1;
        Self { window, live: pages(window + chunk.max(PAGE)), checkpoint: pages(window + PAGE) }
    }

    /// The most pages that one sequence holds.
    pub fn pages(self) -> usize {
        self.live + CHECKPOINTS * self.checkpoint
    }
}

/// Consecutive pages of a sequence.
#[derive(Clone, Default)]
struct Stretch {
    /// The index of the first among all of the sequence's.
    first: usize,
    pages: VecDeque<Page>,
    /// The position up to which they are in use.
    end: usize,
}

impl Stretch {
    /// What is left of it before `end`, if a token at that position would find its window there.
    fn until(&self, end: usize, window: usize) -> Option<Self> {
        let end = end.min(self.end);
        (self.first * PAGE <= (end + 1).saturating_sub(window)).then(|| {
            let pages = self.pages.iter().take(end.div_ceil(PAGE) - self.first).cloned().collect();
            Self { first: self.first, pages, end }
        })
    }
}

/// The pages of one sequence's sliding layers: the latest, and those at its last few prompt ends.
///
/// All of them lie before the sequence's end, and an index has one page however many stretches
/// hold it. So the device's table stays right for whichever of them a rewind returns to.
pub(super) struct Window {
    budget: Budget,
    live: Stretch,
    /// Oldest first.
    checkpoints: Vec<Stretch>,
}

impl Window {
    pub fn new(budget: Budget) -> Self {
        Self { budget, live: Stretch::default(), checkpoints: Vec::new() }
    }

    /// Slides on to hold the positions up to `end`, at most a chunk further. Returns the index of
    /// the first new page, and the numbers of them all.
    pub fn extend(&mut self, end: usize, pool: &mut Pool) -> (usize, Vec<u32>) {
        let live = &mut self.live;
        let start = live.first + live.pages.len();
        live.end = live.end.max(end);
        let add = |_| {
            if live.pages.len() == self.budget.live {
                live.pages.pop_front();
                live.first += 1;
            }
            let page = pool.take();
            live.pages.push_back(page.clone());
            *page
        };
        (start, (start..end.div_ceil(PAGE)).map(add).collect())
    }

    /// Keeps what it takes to come back to `end`, the end of a prompt.
    pub fn checkpoint(&mut self, end: usize) {
        let Some(mut new) = self.live.until(end, self.budget.window) else { return };
        let surplus = new.pages.len().saturating_sub(self.budget.checkpoint);
        new.pages.drain(..surplus);
        new.first += surplus;
        self.checkpoints.retain(|old| old.first < new.first);
        if self.checkpoints.len() == CHECKPOINTS {
            self.checkpoints.remove(0);
        }
        self.checkpoints.push(new);
    }

    /// Goes back to the latest position up to `end` whose window is still held, and returns it.
    pub fn rewind(&mut self, end: usize) -> usize {
        let window = self.budget.window;
        let held = self.checkpoints.iter().chain([&self.live]);
        let usable = held.filter_map(|stretch| stretch.until(end, window));
        self.live = usable.max_by_key(|stretch| stretch.end).unwrap_or_default();
        let still_usable = |old: &Stretch| old.until(self.live.end, window);
        self.checkpoints = self.checkpoints.iter().filter_map(still_usable).collect();
        self.live.end
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grow(window: &mut Window, pool: &mut Pool, end: usize) {
        (window.live.end..end).for_each(|position| _ = window.extend(position + 1, pool));
    }

    #[test]
    fn a_rewind_lands_on_the_nearest_checkpoint() {
        let budget = Budget::new(100, 32);
        let (mut window, mut pool) = (Window::new(budget), Pool::new(budget.pages()));
        for turn in 1..=6 {
            grow(&mut window, &mut pool, 1000 * turn);
            window.checkpoint(1000 * turn);
        }
        grow(&mut window, &mut pool, 9000);
        // The live pages, a checkpoint, the page before one, the one before that, and none.
        let ends = [8950, 7000, 5940, 5500, 2500].map(|end| window.rewind(end));
        assert_eq!(ends, [8950, 6000, 5940, 5000, 0]);
        assert_eq!(pool.free(), budget.pages());
    }

    #[test]
    fn a_prompt_that_is_run_again_takes_no_second_checkpoint() {
        let budget = Budget::new(100, 32);
        let (mut window, mut pool) = (Window::new(budget), Pool::new(budget.pages()));
        for end in [1000, 2000, 2000, 2000, 2000, 2000] {
            window.rewind(end - 1);
            grow(&mut window, &mut pool, end);
            window.checkpoint(end);
            grow(&mut window, &mut pool, end + 500);
        }
        assert_eq!(window.rewind(1500), 1000);
    }
}
