//! A plan's buffers, and the allocations that they live in.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Plan;
use crate::graph::{Counts, Dim, Element};
use crate::packing::Packing;
use crate::tensor::Tensor;

/// A matrix in the backend's memory, row after row with no padding unless it is packed.
#[derive(Clone, Debug)]
pub struct Buffer {
    /// The number of rows.
    pub rows: Dim,
    /// Elements in a row.
    pub width: usize,
    /// How an element is stored; floats for packed weights.
    pub element: Element,
    /// Whose memory it is.
    pub home: Home,
}

/// The memory behind a buffer.
#[derive(Clone, Debug)]
pub enum Home {
    /// The start of a numbered allocation, which other buffers and plans use at other times.
    Scratch(usize),
    /// Scratch memory for floats in tiles: a row loop stores each at its [place](Packing::float_at),
    /// and a [`Matmul`](super::Matmul) takes them for weights. The rows fill whole tiles.
    Tiles(usize, Packing),
    /// The state of this name, shared by all plans.
    State(String),
    /// A constant as plain floats.
    Constant(Tensor),
    /// A constant in tiles, for [`Matmul`](super::Matmul) and [`Gather`](super::Gather) alone. A
    /// [`Fetch`](super::Fetch) may replace parts of it.
    Packed(Tensor, Packing),
    /// Packed weights in pinned host memory, which a gather or a fetch reads over the bus.
    Pinned(Tensor, Packing),
    /// A temporary copy of pinned weights, in a numbered staging buffer that a fetch fills.
    Staged(Tensor, Packing, usize),
}

impl Home {
    /// The tensor and the layout of weights in tiles.
    pub fn packed(&self) -> Option<(&Tensor, &Packing)> {
        match self {
            Self::Packed(tensor, packing)
            | Self::Pinned(tensor, packing)
            | Self::Staged(tensor, packing, _) => Some((tensor, packing)),
            Self::Scratch(_) | Self::Tiles(..) | Self::State(_) | Self::Constant(_) => None,
        }
    }

    /// The layout of weights in tiles, constant or computed.
    pub fn packing(&self) -> Option<&Packing> {
        match self {
            Self::Tiles(_, packing) => Some(packing),
            _ => self.packed().map(|(_, packing)| packing),
        }
    }

    /// Whether it holds nothing from one run to the next.
    pub fn is_temporary(&self) -> bool {
        matches!(self, Self::Scratch(_) | Self::Tiles(..))
    }
}

/// Identifies an allocation across the plans that are loaded together.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[expect(missing_docs, reason = "the variants mirror `Home`")]
pub enum Allocation {
    Scratch(usize),
    State(String),
    Constant(String),
    /// With the rows in a tile.
    Packed(String, usize),
    Pinned(String, usize),
    Staged(usize),
}

impl Buffer {
    /// The bytes it needs for a batch of this size.
    pub fn bytes(&self, counts: Counts) -> usize {
        let rows = self.rows.len(counts);
        match self.home.packed() {
            Some((_, packing)) => packing.size_of(rows),
            None => rows * self.element.size_of(self.width),
        }
    }

    /// The allocation that it lies at the start of.
    pub fn allocation(&self) -> Allocation {
        match &self.home {
            Home::Scratch(slot) | Home::Tiles(slot, _) => Allocation::Scratch(*slot),
            Home::State(name) => Allocation::State(name.clone()),
            Home::Constant(tensor) => Allocation::Constant(tensor.name.clone()),
            Home::Packed(tensor, packing) => {
                Allocation::Packed(tensor.name.clone(), packing.tile_rows)
            }
            Home::Pinned(tensor, packing) => {
                Allocation::Pinned(tensor.name.clone(), packing.tile_rows)
            }
            Home::Staged(.., number) => Allocation::Staged(*number),
        }
    }

    /// The layout of a buffer that is known to be packed.
    pub fn packing(&self) -> &Packing {
        self.home.packing().unwrap_or_else(|| panic!("{self:?} is not packed"))
    }
}

/// The memory plan: every allocation that some plans need between them.
pub struct Memory<'a>(pub BTreeMap<Allocation, (usize, &'a Home)>);

impl<'a> Memory<'a> {
    /// Sizes each allocation for the largest buffer that lives in it.
    pub fn of(plans: &'a [Arc<Plan>]) -> Self {
        let mut memory = Self(Default::default());
        for plan in plans {
            for buffer in &plan.buffers {
                let (bytes, _) = memory.0.entry(buffer.allocation()).or_insert((0, &buffer.home));
                *bytes = buffer.bytes(plan.capacity).max(*bytes);
            }
        }
        memory
    }

    /// The bytes that are on the device.
    pub fn on_device(&self) -> usize {
        self.bytes(|allocation| !matches!(allocation, Allocation::Pinned(..)))
    }

    /// The bytes that are in host memory.
    pub fn pinned(&self) -> usize {
        self.bytes(|allocation| matches!(allocation, Allocation::Pinned(..)))
    }

    /// The total size of the allocations that `filter` accepts.
    pub fn bytes(&self, filter: impl Fn(&Allocation) -> bool) -> usize {
        self.0.iter().filter(|(key, _)| filter(key)).map(|(_, (bytes, _))| bytes).sum()
    }
}
