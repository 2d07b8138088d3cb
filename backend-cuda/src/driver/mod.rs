//! Owners for the driver's handles. Each makes its context current before it calls the driver, so
//! any thread may use it.

/// Calls the driver, and turns its status into the backend's error.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        checked(stringify!($name), sys::$name($($argument),*))
    };
}

mod card;
mod function;
mod memory;
mod stream;

use std::mem::MaybeUninit;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use whipcrack_core::backend::Error;

pub(crate) use self::card::Card;
pub(crate) use self::function::Function;
pub(crate) use self::memory::{Address, Memory, Pinned, Staging};
pub(crate) use self::stream::{Event, Graph, Stream};

fn checked(call: &str, status: CUresult) -> Result<(), Error> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_LAUNCH_TIMEOUT | CUresult::CUDA_ERROR_ECC_UNCORRECTABLE => {
            Err(Error::Lost)
        }
        _ => Err(Error::Driver(format!("{call} gave {status:?}"))),
    }
}

/// The value that a call writes to its out-parameter.
///
/// # Safety
/// `call` must write the value if it succeeds.
unsafe fn out_value<T>(call: impl FnOnce(*mut T) -> Result<(), Error>) -> Result<T, Error> {
    let mut value = MaybeUninit::uninit();
    call(value.as_mut_ptr())?;
    // SAFETY: the caller's promise.
    Ok(unsafe { value.assume_init() })
}

/// A card's primary context.
pub(crate) struct Context {
    card: sys::CUdevice,
    raw: sys::CUcontext,
    /// The bytes that the card had free once it was opened.
    pub free_at_start: usize,
}

// SAFETY: the driver's calls may be made from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn open(card: &Card) -> Result<Arc<Self>, Error> {
        // SAFETY: the card's handle is the driver's own.
        let raw = unsafe { out_value(|out| call!(cuDevicePrimaryCtxRetain(out, card.handle))) }?;
        let mut context = Self { card: card.handle, raw, free_at_start: 0 };
        context.free_at_start = context.free_memory()?;
        Ok(Arc::new(context))
    }

    fn enter(&self) -> Result<(), Error> {
        // SAFETY: the context is retained.
        unsafe { call!(cuCtxSetCurrent(self.raw)) }
    }

    pub fn free_memory(&self) -> Result<usize, Error> {
        self.enter()?;
        // SAFETY: the call writes both sizes.
        unsafe { out_value(|free| call!(cuMemGetInfo_v2(free, &mut 0))) }
    }

    /// Owns the handle that `create` writes.
    ///
    /// # Safety
    /// `create` must write a handle if it succeeds, and `destroy` must be that handle's destructor.
    unsafe fn own<T: Copy>(
        self: &Arc<Self>,
        create: impl FnOnce(*mut T) -> Result<(), Error>,
        destroy: unsafe fn(T) -> CUresult,
    ) -> Result<Owned<T>, Error> {
        self.enter()?;
        // SAFETY: the caller's promise.
        Ok(Owned { raw: unsafe { out_value(create) }?, destroy, context: self.clone() })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: everything made in the context holds it, and so is gone.
        let _ = unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.card) };
    }
}

struct Owned<T: Copy> {
    raw: T,
    destroy: unsafe fn(T) -> CUresult,
    context: Arc<Context>,
}

// SAFETY: handles are not tied to the thread that made them.
unsafe impl<T: Copy> Send for Owned<T> {}

impl<T: Copy> Owned<T> {
    fn get(&self) -> Result<T, Error> {
        self.context.enter().map(|()| self.raw)
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and this is its destructor.
        let _ = self.get().map(|raw| unsafe { (self.destroy)(raw) });
    }
}
