//! Memory that a step's threads share, and memory that each keeps to itself.

use std::sync::Arc;
use std::{ptr, slice};

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use memmap2::{MmapMut, MmapRaw};
use whipcrack_core::backend::Error;
use whipcrack_core::graph::{Dim, Element};

/// Zeroed pages; huge ones where the system has them, as weights are read in long sweeps.
pub fn allocate(bytes: usize) -> Result<MmapMut, Error> {
    let pages = MmapMut::map_anon(bytes).map_err(|_| Error::OutOfMemory(bytes))?;
    #[cfg(target_os = "linux")]
    pages.advise(memmap2::Advice::HugePage).ok();
    Ok(pages)
}

/// An allocation that all threads read and write, indexed in elements of the type asked for.
///
/// Every access is checked against its bounds, since indices may come from data. Nothing locks:
/// in a verified plan whose scatters get distinct ids, as they must, no task touches an element
/// that another task of its step writes. Steps are separated by the pool's barrier, and no task
/// keeps a slice across its own write to it.
pub struct Region(MmapRaw);

impl Region {
    pub fn new(bytes: usize) -> Result<Arc<Self>, Error> {
        allocate(bytes).map(Self::of)
    }

    pub fn of(pages: MmapMut) -> Arc<Self> {
        Arc::new(Self(pages.into()))
    }

    #[inline(always)]
    fn locate<T>(&self, at: usize, len: usize) -> Option<*mut T> {
        let inside = at.checked_add(len)? <= self.0.len() / size_of::<T>();
        inside.then(|| self.0.as_mut_ptr().cast::<T>().wrapping_add(at))
    }

    /// Some elements, unless they reach past the end.
    #[inline(always)]
    pub fn get<T: Pod>(&self, at: usize, len: usize) -> Option<&[T]> {
        // SAFETY: the range lies in the mapping, which is page-aligned and initialized. Any bits
        // are a `T`, and nobody writes these meanwhile, as the type's comment explains.
        self.locate(at, len).map(|start| unsafe { slice::from_raw_parts(start, len) })
    }

    /// Overwrites some elements, unless they reach past the end.
    #[inline(always)]
    pub fn put<T: Pod>(&self, at: usize, values: &[T]) -> Option<()> {
        // SAFETY: the range lies in the mapping, which is page-aligned and writable, and nobody
        // else touches it meanwhile, as the type's comment explains.
        let copy = |start| unsafe { ptr::copy(values.as_ptr(), start, values.len()) };
        self.locate(at, values.len()).map(copy)
    }
}

/// One of a plan's buffers that is not packed.
#[derive(Clone)]
pub struct View {
    pub region: Arc<Region>,
    pub element: Element,
    pub rows: Dim,
    pub width: usize,
}

/// A thread's own memory, aligned for vectors. It grows to the largest size asked of it.
#[derive(Default)]
pub struct Scratch(Vec<Line>);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

impl Scratch {
    /// Its first `len` elements, holding whatever they last held.
    #[inline]
    pub fn take<T: Pod>(&mut self, len: usize) -> &mut [T] {
        let lines = (len * size_of::<T>()).div_ceil(size_of::<Line>());
        if self.0.len() < lines {
            self.0.resize(lines, Line::zeroed());
        }
        cast_slice_mut(&mut cast_slice_mut::<_, u8>(&mut self.0)[..len * size_of::<T>()])
    }
}
