//! Loading PTX.

use std::ffi::{CString, c_int};
use std::sync::Arc;

use cudarc::driver::sys;
use whipcrack_core::backend::Error;

use super::{Context, Owned, checked, out_value};

/// A compiled kernel.
pub(crate) struct Function {
    pub(super) raw: sys::CUfunction,
    pub(super) threads: u32,
    pub(super) shared_bytes: u32,
    _module: Owned<sys::CUmodule>,
}

// SAFETY: the function belongs to its module, which may change threads.
unsafe impl Send for Function {}

impl Function {
    /// Has the driver translate PTX, or find the translation in its own cache.
    pub fn load(
        context: &Arc<Context>,
        ptx: String,
        name: String,
        [threads, shared_bytes]: [u32; 2],
    ) -> Result<Self, Error> {
        let [ptx, name] = [ptx, name].map(|text| CString::new(text).unwrap_or_default());
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: both texts end in a zero, and each call writes its handle.
        unsafe {
            let load = |out| call!(cuModuleLoadData(out, ptx.as_ptr().cast()));
            let module = context.own(load, sys::cuModuleUnload)?;
            let raw = out_value(|out| call!(cuModuleGetFunction(out, module.raw, name.as_ptr())))?;
            call!(cuFuncSetAttribute(raw, limit, shared_bytes as c_int))?;
            Ok(Self { raw, threads, shared_bytes, _module: module })
        }
    }
}
