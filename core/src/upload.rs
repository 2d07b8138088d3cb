//! The bytes that a GPU backend uploads for a constant.

use crate::backend::Error;
use crate::plan::Home;

/// Takes the offset and the length of a part, and a function that writes the part.
pub type Upload<'a> = dyn FnMut(usize, usize, &dyn Fn(&mut [u8])) -> Result<(), Error> + 'a;

impl Home {
    /// Hands `upload` a constant's contents in parts of at most `limit` bytes. Each is made only
    /// when its function is called, so that one part can be repacked while another travels.
    pub fn contents(&self, limit: usize, upload: &mut Upload) -> Result<(), Error> {
        match self {
            Self::Constant(tensor) => {
                let values = tensor.to_f32();
                let parts = bytemuck::cast_slice::<f32, u8>(&values).chunks(limit);
                for (offset, part) in (0..).step_by(limit).zip(parts) {
                    upload(offset, part.len(), &|out| out.copy_from_slice(part))?;
                }
            }
            Self::Packed(tensor, packing) => {
                let part = limit / packing.tile_bytes * packing.tile_rows;
                if part == 0 {
                    let name = &tensor.name;
                    return Err(Error::Unavailable(format!("the rows of {name} are too long")));
                }
                for start in (0..tensor.rows()).step_by(part) {
                    let rows = start..tensor.rows().min(start + part);
                    let fill = |out: &mut [u8]| packing.repack(tensor, rows.clone(), out);
                    upload(packing.size_of(start), packing.size_of(rows.len()), &fill)?;
                }
            }
            Self::Scratch(_)
            | Self::Tiles(..)
            | Self::State(_)
            | Self::Pinned(..)
            | Self::Staged(..) => {}
        }
        Ok(())
    }

    /// Writes pinned weights into the memory that holds them, and lets go of the file's copy.
    pub fn pin(&self, memory: &mut [u8]) {
        if let Self::Pinned(tensor, packing) = self {
            packing.repack(tensor, 0..tensor.rows(), memory);
            tensor.data.release();
        }
    }
}
