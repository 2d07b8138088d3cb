//! Finding the cards, and their properties.

use std::ffi::{CStr, c_int};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use whipcrack_core::backend::Error;

use super::{checked, out_value};

/// CUDA 12.0, the first that reads the PTX 8.0 of our kernels.
const MIN_VERSION: usize = 12000;

/// What the driver says of a card.
pub(crate) struct Card {
    pub(super) handle: sys::CUdevice,
    pub name: String,
    pub uuid: [u8; 16],
    /// The newest CUDA that the driver supports, such as 12030.
    pub version: usize,
    pub capability: u32,
    pub processors: usize,
    pub shared_bytes: usize,
    pub memory: usize,
    pub integrated: bool,
}

impl Card {
    pub fn all() -> Result<Vec<Self>, Error> {
        let unavailable = |why: &str| Error::Unavailable(format!("{why}; try --backend vulkan"));
        // SAFETY: the library is looked for before its first use, and each call writes its value.
        unsafe {
            if !sys::is_culib_present() {
                return Err(unavailable("there is no NVIDIA driver"));
            }
            call!(cuInit(0)).map_err(|error| unavailable(&error.to_string()))?;
            let version = out_value(|out| call!(cuDriverGetVersion(out)))? as usize;
            if version < MIN_VERSION {
                return Err(unavailable("CUDA needs an NVIDIA driver of version 525 or later"));
            }
            (0..out_value(|out| call!(cuDeviceGetCount(out)))?)
                .map(|n| Self::probe(n, version))
                .collect()
        }
    }

    fn probe(index: c_int, version: usize) -> Result<Self, Error> {
        // SAFETY: the driver is initialized, each call writes its value, and the name has room.
        unsafe {
            let handle = out_value(|out| call!(cuDeviceGet(out, index)))?;
            let get = |which: Attribute| {
                out_value(|out| call!(cuDeviceGetAttribute(out, which, handle))).map(|n| n as usize)
            };
            let mut name = [0; 256];
            call!(cuDeviceGetName(name.as_mut_ptr(), 255, handle))?;
            let major = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
            let minor = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            Ok(Self {
                handle,
                name: CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned(),
                uuid: bytemuck::cast(out_value(|out| call!(cuDeviceGetUuid(out, handle)))?.bytes),
                version,
                capability: (10 * major + minor) as u32,
                processors: get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
                shared_bytes: get(
                    Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                )?,
                memory: out_value(|out| call!(cuDeviceTotalMem_v2(out, handle)))?,
                integrated: get(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
            })
        }
    }
}
