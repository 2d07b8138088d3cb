//! The host's share of a GPU's matvecs, bit-identical to what the GPU would compute.
//!
//! It reads the pinned weights in the GPU's layout, a tile at a time. Integer dot matvecs are exact,
//! and the floats are rounded and added in the GPU's order.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use whipcrack_core::expr::BufferId;
use whipcrack_core::packing::Packing;
use whipcrack_core::plan::{Handover, HostPart, Plan, SumOrder};

use crate::memory::Scratch;
use crate::pool::{Pool, thread_count};
use crate::q8::Unit;
use crate::simd::{Floats, LANES, Portable, Simd};
use crate::weights::Weights;

/// Threads, and a reader for each format and width of the weights that the host has a share of.
pub struct HostShare {
    pool: Pool<([Scratch; 2], Vec<Floats>)>,
    readers: HashMap<(&'static str, usize), Weights<()>>,
}

/// One handover in one run.
pub struct Task<'a> {
    /// The plan whose buffers it names.
    pub plan: &'a Plan,
    /// The handover.
    pub handover: &'a Handover,
    /// The order of the matvec's sums.
    pub order: SumOrder,
    /// The rows of its message.
    pub message: &'a [u32],
    /// The value of [`Handover::SHARE`].
    pub share: usize,
    /// Gives the contents of pinned weights.
    pub pinned: &'a dyn Fn(BufferId) -> &'a [u8],
}

/// Neighbouring tiles, and the rows that they are multiplied by.
struct Matvec<'a> {
    reader: &'a Weights<()>,
    tiles: &'a [u8],
    tile_bytes: usize,
    /// The first unit of each row, then the second, and so on.
    x: &'a [Unit],
    rows: Range<usize>,
    first_sum: usize,
}

impl HostShare {
    /// The rows that a GPU's tiles must have.
    pub const TILE_ROWS: usize = LANES;

    /// For the handovers of some plans, by default with a thread for each physical core.
    pub fn new<'a>(threads: Option<usize>, plans: impl IntoIterator<Item = &'a Plan>) -> Self {
        let mut readers = HashMap::new();
        for plan in plans {
            for part in plan.handovers.iter().flat_map(|handover| &handover.parts) {
                let packing = plan[part.source].packing();
                readers.entry(key(packing)).or_insert_with(|| Weights::of(packing));
            }
        }
        Self { pool: Pool::new(thread_count(threads)), readers }
    }

    /// The rows of [`Handover::SUMS`], unless nothing was left to the host, and how many experts'
    /// matrices it multiplied by.
    pub fn sums(&mut self, task: &Task) -> (Option<Vec<u32>>, usize) {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = crate::simd::Avx2::detect() {
            return self.sums_with(avx2, task);
        }
        self.sums_with(Portable, task)
    }

    fn sums_with(&mut self, simd: impl Simd, task: &Task) -> (Option<Vec<u32>>, usize) {
        let Task { plan, handover, order, .. } = *task;
        let width = plan[handover.message].width;
        let rows = task.message.chunks(width).map(|row| row.split_at(width - handover.slots));
        let units = |words: &[u32]| Vec::from_iter(words.as_chunks().0.iter().map(Unit::from_gpu));
        let (x, experts): (Vec<Vec<Unit>>, Vec<&[u32]>) =
            rows.map(|(x, experts)| (units(x), experts)).unzip();
        let all_rows =
            Vec::from_iter((0..x[0].len()).flat_map(|n| x.iter().map(move |row| row[n])));

        let (mut matvecs, mut matrices) = (Vec::new(), Vec::new());
        for HostPart { source, rows, blocks, first_sum } in &handover.parts {
            let (packing, bytes) = (plan[*source].packing(), (task.pinned)(*source));
            let (reader, tile_bytes) = (&self.readers[&key(packing)], packing.tile_bytes);
            let of = |block: usize| &bytes[block * (bytes.len() / blocks)..];
            if handover.slots == 0 {
                let first = blocks - blocks * task.share / Handover::WHOLE;
                let first_sum = first_sum + first * (rows.len() / blocks);
                matvecs.push(Matvec {
                    reader,
                    tiles: of(first),
                    tile_bytes,
                    x: &all_rows,
                    rows: 0..x.len(),
                    first_sum,
                });
            }
            for (row, (x, experts)) in x.iter().zip(&experts).enumerate() {
                for (slot, &expert) in
                    experts.iter().enumerate().filter(|it| *it.1 != Handover::NO_EXPERT)
                {
                    let tiles = &of(expert as usize)
                        [packing.size_of(rows.start)..packing.size_of(rows.end)];
                    let first_sum = first_sum + slot * rows.len();
                    matvecs.push(Matvec {
                        reader,
                        tiles,
                        tile_bytes,
                        x,
                        rows: row..row + 1,
                        first_sum,
                    });
                    matrices.push((source, expert));
                }
            }
        }
        matrices.sort_unstable();
        matrices.dedup();

        let tiles = matvecs
            .iter()
            .flat_map(|it| it.tiles.chunks(it.tile_bytes).enumerate().map(move |tile| (it, tile)));
        let tiles = Vec::from_iter(tiles);
        if tiles.is_empty() {
            return (None, 0);
        }
        let sums = Vec::from_iter((0..x.len() * handover.sums).map(|_| AtomicU32::new(0)));
        self.pool.run(tiles.len(), |(scratch, partials), n| {
            let (Matvec { reader, x, rows, first_sum, .. }, (number, tile)) = tiles[n];
            partials.resize(order.partials * rows.len(), [0.0; LANES]);
            reader.partial_sums(simd, scratch, tile, x, partials);
            for (n, row) in rows.clone().enumerate() {
                let total =
                    order.combine(|p| partials[p * rows.len() + n], |a, b| Portable.add(a, b));
                let own = &sums[row * handover.sums + first_sum + number * LANES..];
                own.iter().zip(total).for_each(|(to, sum)| to.store(sum.to_bits(), Relaxed));
            }
        });
        (Some(sums.into_iter().map(AtomicU32::into_inner).collect()), matrices.len())
    }
}

fn key(packing: &Packing) -> (&'static str, usize) {
    (packing.format.name, packing.width)
}
