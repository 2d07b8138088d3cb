//! Device memory, pinned host memory, and staging buffers.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use memmap2::MmapMut;
use rayon::prelude::*;
use whipcrack_core::backend::Error;

use super::{Context, Event, Owned, checked, out_value};

/// An address in a device's memory.
pub(crate) type Address = sys::CUdeviceptr;

/// Memory on the device.
pub(crate) struct Memory(Owned<Address>);

impl Memory {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self, Error> {
        // SAFETY: the call writes the address, which the destructor frees.
        let owned = unsafe {
            let create = |out| match sys::cuMemAlloc_v2(out, bytes.next_multiple_of(4).max(4)) {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory(bytes)),
                status => checked("cuMemAlloc", status),
            };
            context.own(create, sys::cuMemFree_v2)
        };
        owned.map(Self)
    }

    pub fn address(&self) -> Address {
        self.0.raw
    }
}

const HUGE_PAGE: usize = 2 << 20;

/// Host memory that the device can read and write on its own.
pub(crate) struct Pinned {
    /// It is dropped first, which unpins the pages.
    memory: Owned<*mut c_void>,
    pages: MmapMut,
}

impl Pinned {
    /// Zeroed pages; huge ones where the system has them, which both sides read faster.
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self, Error> {
        let (bytes, flags) = (bytes.max(4), sys::CU_MEMHOSTREGISTER_DEVICEMAP);
        let mut pages = MmapMut::map_anon(bytes).map_err(|_| Error::OutOfMemory(bytes))?;
        #[cfg(target_os = "linux")]
        pages.advise(memmap2::Advice::HugePage).ok();
        // The driver would fault them in on one thread.
        pages.par_chunks_mut(HUGE_PAGE).for_each(|page| page.fill(0));
        let start = pages.as_mut_ptr().cast();
        // SAFETY: the handle is the pages' address, and they outlive it.
        let memory = unsafe {
            let register =
                |out: *mut *mut c_void| match sys::cuMemHostRegister_v2(start, bytes, flags) {
                    CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory(bytes)),
                    status => checked("cuMemHostRegister", status).map(|()| out.write(start)),
                };
            context.own(register, sys::cuMemHostUnregister)?
        };
        Ok(Self { memory, pages })
    }

    /// Its address for kernels.
    pub fn address(&self) -> Result<Address, Error> {
        // SAFETY: the memory is mapped for the device, and the call writes its value.
        unsafe { out_value(|out| call!(cuMemHostGetDevicePointer_v2(out, self.memory.get()?, 0))) }
    }

    /// # Safety
    /// The device must not be writing to the memory.
    pub unsafe fn bytes(&self) -> &[u8] {
        &self.pages
    }

    /// # Safety
    /// The device must not be using the memory.
    pub unsafe fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.pages
    }
}

/// Host memory for the device to copy from and to, and the last such copy.
pub(crate) struct Staging {
    pub(super) event: Event,
    pinned: Pinned,
}

impl Staging {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self, Error> {
        Ok(Self { event: Event::new(context)?, pinned: Pinned::new(context, bytes)? })
    }

    pub(super) fn start_of(&self, part: &Range<usize>) -> *mut c_void {
        assert!(part.end <= self.pinned.pages.len());
        self.pinned.memory.raw.wrapping_byte_add(part.start)
    }

    /// Waits for the last copy, and gives the contents.
    pub fn wait(&mut self) -> Result<&mut [u8], Error> {
        // SAFETY: once its last copy has ended, only this borrow can reach the memory.
        unsafe {
            call!(cuEventSynchronize(self.event.0.get()?))?;
            Ok(self.pinned.bytes_mut())
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}
