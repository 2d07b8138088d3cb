//! Many pieces of state on their way between host memory and a GPU.
//!
//! They pass through two staging buffers in turn. All the host's threads fill or empty one, while the
//! device copies the other.

use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;

use crate::backend::Error;

/// The size of a staging buffer.
pub const STAGING_BYTES: usize = 16 << 20;
/// The words that one thread copies at a time.
const PIECE: usize = 1 << 15;

/// Words in host memory, and their place on the device.
pub struct Span<'a, Words> {
    /// The state's name.
    pub state: &'a str,
    /// The word of it at which they begin.
    pub offset: usize,
    /// The host's side.
    pub words: Words,
}

/// One copy between a staging buffer and a state, in bytes.
#[derive(Debug, PartialEq, Eq)]
pub struct Region<'a> {
    /// The state's name.
    pub state: &'a str,
    /// Its start there.
    pub offset: usize,
    /// Its start in the staging buffer.
    pub staged_at: usize,
    /// Its length.
    pub bytes: usize,
}

/// A backend's two staging buffers. Their copies take effect in order with its runs.
pub trait Bus {
    /// Waits for the last copies of buffer 0 or 1, and gives its memory: [`STAGING_BYTES`], or
    /// enough for all state.
    fn staged(&mut self, buffer: usize) -> Result<&mut [u8], Error>;

    /// Starts copies from a staging buffer to the device.
    fn upload(&mut self, buffer: usize, regions: &[Region]) -> Result<(), Error>;

    /// Starts copies from the device into a staging buffer.
    fn download(&mut self, buffer: usize, regions: &[Region]) -> Result<(), Error>;
}

/// See [`Executor::write_all`](crate::backend::Executor::write_all).
pub fn write(bus: &mut impl Bus, spans: Vec<Span<&[u32]>>) -> Result<(), Error> {
    let pieces = spans.into_iter().flat_map(|span| span.pieces(|words| words.chunks(PIECE)));
    for (number, Batch { regions, pieces }) in batches(pieces).into_iter().enumerate() {
        let mut free = bus.staged(number % 2)?;
        let place = |words: &&[u32]| free.split_off_mut(..size_of_val(*words)).expect("it fits");
        let places = Vec::from_iter(pieces.iter().map(place));
        places.into_par_iter().zip(pieces).for_each(|(to, it)| to.copy_from_slice(cast_slice(it)));
        bus.upload(number % 2, &regions)?;
    }
    Ok(())
}

/// See [`Executor::read_all`](crate::backend::Executor::read_all).
pub fn read(bus: &mut impl Bus, spans: Vec<Span<&mut [u32]>>) -> Result<(), Error> {
    let pieces = spans.into_iter().flat_map(|span| span.pieces(|words| words.chunks_mut(PIECE)));
    let mut batches = batches(pieces).into_iter().enumerate().peekable();
    if let Some((_, first)) = batches.peek() {
        bus.download(0, &first.regions)?;
    }
    while let Some((number, Batch { pieces, .. })) = batches.next() {
        if let Some((next, batch)) = batches.peek() {
            bus.download(next % 2, &batch.regions)?;
        }
        let mut left: &[u8] = bus.staged(number % 2)?;
        let place = |words: &&mut [u32]| left.split_off(..size_of_val(*words)).expect("it fits");
        let places = Vec::from_iter(pieces.iter().map(place));
        places
            .into_par_iter()
            .zip(pieces)
            .for_each(|(it, to)| cast_slice_mut(to).copy_from_slice(it));
    }
    Ok(())
}

impl<'a, Words> Span<'a, Words> {
    fn pieces<Cut: Iterator<Item = Words>>(
        self,
        cut: impl FnOnce(Words) -> Cut,
    ) -> impl Iterator<Item = Self> {
        let Self { state, offset, words } = self;
        (offset..).step_by(PIECE).zip(cut(words)).map(move |(offset, words)| Self {
            state,
            offset,
            words,
        })
    }
}

/// What fills a staging buffer once. The pieces lie end to end, and neighbours share a region.
struct Batch<'a, Words> {
    regions: Vec<Region<'a>>,
    pieces: Vec<Words>,
}

fn batches<'a, Words: AsRef<[u32]>>(
    pieces: impl Iterator<Item = Span<'a, Words>>,
) -> Vec<Batch<'a, Words>> {
    let (mut batches, mut staged_at) = (Vec::new(), STAGING_BYTES);
    for Span { state, offset, words } in pieces {
        let (offset, bytes) = (offset * size_of::<u32>(), size_of_val(words.as_ref()));
        if staged_at + bytes > STAGING_BYTES {
            batches.push(Batch { regions: Vec::new(), pieces: Vec::new() });
            staged_at = 0;
        }
        let Batch { regions, pieces } = batches.last_mut().expect("one was begun");
        match regions.last_mut() {
            Some(last) if (last.state, last.offset + last.bytes) == (state, offset) => {
                last.bytes += bytes;
            }
            _ => regions.push(Region { state, offset, staged_at, bytes }),
        }
        pieces.push(words);
        staged_at += bytes;
    }
    batches
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A device with one state, which counts its copies.
    struct Mock {
        state: Vec<u8>,
        staging: [Vec<u8>; 2],
        copies: usize,
    }

    impl Bus for Mock {
        fn staged(&mut self, buffer: usize) -> Result<&mut [u8], Error> {
            Ok(&mut self.staging[buffer])
        }

        fn upload(&mut self, buffer: usize, regions: &[Region]) -> Result<(), Error> {
            for &Region { offset, staged_at, bytes, .. } in regions {
                self.state[offset..][..bytes]
                    .copy_from_slice(&self.staging[buffer][staged_at..][..bytes]);
            }
            self.copies += regions.len();
            Ok(())
        }

        fn download(&mut self, buffer: usize, regions: &[Region]) -> Result<(), Error> {
            for &Region { offset, staged_at, bytes, .. } in regions {
                self.staging[buffer][staged_at..][..bytes]
                    .copy_from_slice(&self.state[offset..][..bytes]);
            }
            Ok(())
        }
    }

    #[test]
    fn spans_longer_than_the_staging_buffers_come_back_whole_in_few_copies() {
        let words = Vec::from_iter(0..STAGING_BYTES as u32 * 5 / 8);
        let staging = [(); 2].map(|()| vec![0; STAGING_BYTES]);
        let mut bus = Mock { state: vec![0; 4 * (words.len() + 9)], staging, copies: 0 };
        let spans = [(2, &words[..5]), (7, &words[5..]), (0, &words[8..9])];
        write(&mut bus, spans.map(|(offset, words)| Span { state: "", offset, words }).into())
            .unwrap();
        let mut back = vec![0; words.len() + 2];
        read(&mut bus, vec![Span { state: "", offset: 0, words: &mut back }]).unwrap();
        assert!(back[..2] == [8, 0] && back[2..] == words && bus.copies == 4);
    }
}
