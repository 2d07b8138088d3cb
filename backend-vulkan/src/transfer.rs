//! Bulk copies between the host and the device.

use std::ops::Range;
use std::sync::Arc;

use whipcrack_core::backend::{Error, Filled, Kind};
use whipcrack_core::plan::Home;
use whipcrack_core::transfer::STAGING_BYTES;

use crate::buffer::Buffer;
use crate::commands::{Commands, Fence};
use crate::gpu::Gpu;

/// Host memory with the copies that empty or fill it.
pub(crate) struct Staging {
    fence: Fence,
    commands: Commands,
    /// The staged bytes, and then a word that a download sets at its end.
    buffer: Buffer,
    is_downloading: bool,
}

/// Some staged bytes, and the buffer and the byte of it that they belong to.
pub(crate) type Part<'a> = (Range<usize>, (&'a Buffer, usize));

impl Staging {
    /// With room for so many bytes, or for [`STAGING_BYTES`] if that is less.
    pub fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self, Error> {
        let buffer = Buffer::on_host(gpu, bytes.next_multiple_of(16).min(STAGING_BYTES) + 4)?;
        let (fence, commands) = (Fence::new(gpu)?, Commands::record(gpu, |_| ())?);
        Ok(Self { fence, commands, buffer, is_downloading: false })
    }

    /// Waits for the last copies, and gives the contents.
    pub fn wait(&mut self) -> Result<&mut [u8], Error> {
        self.fence.wait()?;
        let end = self.buffer.bytes - 4;
        // A lost device may signal a fence without having done the work.
        if std::mem::take(&mut self.is_downloading) && self.buffer.mapped()[end] == 0 {
            return Err(self.buffer.raw.gpu.lose());
        }
        Ok(&mut self.buffer.mapped()[..end])
    }

    /// Starts copies of what was written since the wait.
    pub fn upload(&mut self, parts: &[Part]) -> Result<(), Error> {
        self.commands.record_again(|record| {
            for (part, to) in parts {
                record.copy((&self.buffer, part.start), *to, part.len());
            }
        })?;
        self.fence.submit(&self.commands)
    }

    /// Starts copies that the next wait gives.
    pub fn download(&mut self, parts: &[Part]) -> Result<(), Error> {
        let end = self.wait()?.len();
        self.commands.record_again(|record| {
            for (part, from) in parts {
                record.copy(*from, (&self.buffer, part.start), part.len());
            }
            record.update(&self.buffer, end / 4, &[u32::MAX]);
        })?;
        (self.buffer.mapped()[end], self.is_downloading) = (0, true);
        self.fence.submit(&self.commands)
    }
}

/// Gives buffers their first contents. One part is repacked while the one before it travels.
pub(crate) fn initialize(
    gpu: &Arc<Gpu>,
    buffers: &mut [(&mut Buffer, &Home)],
    filled: &Filled,
) -> Result<(), Error> {
    let largest = buffers.iter().map(|(buffer, _)| buffer.bytes).max().unwrap_or(0);
    let mut stagings = [Staging::new(gpu, largest)?, Staging::new(gpu, largest)?];
    for (buffer, home) in &mut *buffers {
        if let Home::Pinned(..) = home {
            home.pin(buffer.mapped());
        }
        home.contents(STAGING_BYTES, &mut |offset, bytes, fill| {
            stagings.swap(0, 1);
            fill(&mut stagings[0].wait()?[..bytes]);
            stagings[0].upload(&[(0..bytes, (&**buffer, offset))])
        })?;
        // Unified memory would otherwise hold the weights twice: repacked, and as the mapped file.
        if let (Home::Packed(tensor, _), Kind::Integrated | Kind::Software) =
            (*home, gpu.adapter.facts.kind)
        {
            tensor.data.release();
        }
        filled(home);
    }
    let [last, other] = &mut stagings;
    other.fence.wait()?;
    // Scratch memory starts as NaN, so that reading it before it is written cannot go unnoticed.
    other.commands.record_again(|record| {
        for (buffer, home) in &*buffers {
            match home {
                Home::Scratch(_) | Home::Tiles(..) | Home::Staged(..) => {
                    record.fill(buffer, u32::MAX)
                }
                Home::State(_) => record.fill(buffer, 0),
                Home::Constant(_) | Home::Packed(..) | Home::Pinned(..) => {}
            }
        }
    })?;
    other.fence.submit(&other.commands)?;
    last.fence.wait().and(other.fence.wait())
}
