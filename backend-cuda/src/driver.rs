//! Owners for the driver's handles. Each makes its context current before it calls the driver, so
//! any thread may use it.

use std::ffi::{CStr, CString, c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use memmap2::MmapMut;
use rayon::prelude::*;
use whipcrack_core::backend::Error;

/// Calls the driver, and turns its status into the backend's error.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        checked(stringify!($name), sys::$name($($argument),*))
    };
}

fn checked(call: &str, status: CUresult) -> Result<(), Error> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_LAUNCH_TIMEOUT | CUresult::CUDA_ERROR_ECC_UNCORRECTABLE => {
            Err(Error::Lost)
        }
        _ => Err(Error::Driver(format!("{call} gave {status:?}"))),
    }
}

/// The value that a call leaves behind a pointer.
///
/// # Safety
/// `call` must write the value if it succeeds.
unsafe fn made<T>(call: impl FnOnce(*mut T) -> Result<(), Error>) -> Result<T, Error> {
    let mut value = MaybeUninit::uninit();
    call(value.as_mut_ptr())?;
    // SAFETY: the caller's promise.
    Ok(unsafe { value.assume_init() })
}

/// What the driver says of a card.
pub(crate) struct Card {
    handle: sys::CUdevice,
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
            let version = made(|out| call!(cuDriverGetVersion(out)))? as usize;
            if version < 12000 {
                return Err(unavailable("CUDA needs an NVIDIA driver of version 525 or later"));
            }
            (0..made(|out| call!(cuDeviceGetCount(out)))?)
                .map(|n| Self::probe(n, version))
                .collect()
        }
    }

    fn probe(index: c_int, version: usize) -> Result<Self, Error> {
        // SAFETY: the driver is initialized, each call writes its value, and the name has room.
        unsafe {
            let handle = made(|out| call!(cuDeviceGet(out, index)))?;
            let get = |which: Attribute| {
                made(|out| call!(cuDeviceGetAttribute(out, which, handle))).map(|n| n as usize)
            };
            let mut name = [0; 256];
            call!(cuDeviceGetName(name.as_mut_ptr(), 255, handle))?;
            let major = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
            let minor = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            Ok(Self {
                handle,
                name: CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned(),
                uuid: bytemuck::cast(made(|out| call!(cuDeviceGetUuid(out, handle)))?.bytes),
                version,
                capability: (10 * major + minor) as u32,
                processors: get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
                shared_bytes: get(
                    Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                )?,
                memory: made(|out| call!(cuDeviceTotalMem_v2(out, handle)))?,
                integrated: get(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
            })
        }
    }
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
        let raw = unsafe { made(|out| call!(cuDevicePrimaryCtxRetain(out, card.handle))) }?;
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
        unsafe { made(|free| call!(cuMemGetInfo_v2(free, &mut 0))) }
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
        Ok(Owned { raw: unsafe { made(create) }?, destroy, context: self.clone() })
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
        unsafe { made(|out| call!(cuMemHostGetDevicePointer_v2(out, self.memory.get()?, 0))) }
    }

    /// # Safety
    /// The device must not be writing to the memory.
    pub unsafe fn bytes(&self) -> &[u8] {
        &self.pages
    }

    /// # Safety
    /// The device must not be using the memory.
    pub unsafe fn contents(&mut self) -> &mut [u8] {
        &mut self.pages
    }
}

/// A point in a stream's work.
pub(crate) struct Event(Owned<sys::CUevent>);

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self, Error> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the call writes the handle that the destructor takes.
        unsafe { context.own(|out| call!(cuEventCreate(out, flags)), sys::cuEventDestroy_v2) }
            .map(Self)
    }
}

/// Host memory for the device to copy from and to, and the last such copy.
pub(crate) struct Staging {
    event: Event,
    pinned: Pinned,
}

impl Staging {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self, Error> {
        Ok(Self { event: Event::new(context)?, pinned: Pinned::new(context, bytes)? })
    }

    fn start_of(&self, part: &Range<usize>) -> *mut c_void {
        assert!(part.end <= self.pinned.pages.len());
        self.pinned.memory.raw.wrapping_byte_add(part.start)
    }

    /// Waits for the last copy, and gives the contents.
    pub fn wait(&mut self) -> Result<&mut [u8], Error> {
        // SAFETY: once its last copy has ended, only this borrow can reach the memory.
        unsafe {
            call!(cuEventSynchronize(self.event.0.get()?))?;
            Ok(self.pinned.contents())
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}

/// A compiled kernel.
pub(crate) struct Function {
    raw: sys::CUfunction,
    threads: u32,
    shared_bytes: u32,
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
            let raw = made(|out| call!(cuModuleGetFunction(out, module.raw, name.as_ptr())))?;
            call!(cuFuncSetAttribute(raw, limit, shared_bytes as c_int))?;
            Ok(Self { raw, threads, shared_bytes, _module: module })
        }
    }
}

/// Launches that were captured to be replayed.
pub(crate) struct Graph(Owned<sys::CUgraphExec>);

/// A queue of work. The addresses that it is given are the device's to check: a wrong one fails
/// the stream, and harms no memory of the host's.
pub(crate) struct Stream(Owned<sys::CUstream>);

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self, Error> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call writes the handle that the destructor takes.
        unsafe { context.own(|out| call!(cuStreamCreate(out, flags)), sys::cuStreamDestroy_v2) }
            .map(Self)
    }

    pub fn finish(&self) -> Result<(), Error> {
        // SAFETY: the stream is live.
        unsafe { call!(cuStreamSynchronize(self.0.get()?)) }
    }

    /// Makes later work wait for all that `other` has been given so far.
    pub fn follow(&self, other: &Self, event: &Event) -> Result<(), Error> {
        // SAFETY: all three are live. A wait keeps what the event meant when it was made.
        unsafe {
            call!(cuEventRecord(event.0.get()?, other.0.raw))?;
            call!(cuStreamWaitEvent(self.0.raw, event.0.raw, 0))
        }
    }

    pub fn fill(&self, to: Address, bytes: usize, word: u32) -> Result<(), Error> {
        // SAFETY: the stream is live.
        unsafe { call!(cuMemsetD32Async(to, word, bytes.div_ceil(4), self.0.get()?)) }
    }

    pub fn write(&self, to: Address, from: &[u8]) -> Result<(), Error> {
        // SAFETY: the driver has taken its copy of pageable memory when the call returns.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.0.get()?)) }
    }

    pub fn read(&self, from: Address, to: &mut [u8]) -> Result<(), Error> {
        // SAFETY: a copy into pageable memory has ended when the call returns.
        unsafe {
            call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), self.0.get()?))
        }?;
        self.finish()
    }

    /// Starts copies of some of the bytes of `from`, each to its address.
    pub fn upload(
        &self,
        from: &mut Staging,
        parts: impl IntoIterator<Item = (Range<usize>, Address)>,
    ) -> Result<(), Error> {
        let stream = self.0.get()?;
        for (part, to) in parts {
            // SAFETY: the staging memory has those bytes, and waits for the event before any other use.
            unsafe { call!(cuMemcpyHtoDAsync_v2(to, from.start_of(&part), part.len(), stream)) }?;
        }
        // SAFETY: both are live.
        unsafe { call!(cuEventRecord(from.event.0.raw, stream)) }
    }

    /// Starts copies into some of the bytes of `to`, which then waits for all work so far.
    pub fn download(
        &self,
        to: &mut Staging,
        parts: impl IntoIterator<Item = (Range<usize>, Address)>,
    ) -> Result<(), Error> {
        let stream = self.0.get()?;
        for (part, from) in parts.into_iter().filter(|(part, _)| !part.is_empty()) {
            // SAFETY: as for an upload.
            unsafe { call!(cuMemcpyDtoHAsync_v2(to.start_of(&part), from, part.len(), stream)) }?;
        }
        // SAFETY: both are live.
        unsafe { call!(cuEventRecord(to.event.0.raw, stream)) }
    }

    /// Launches a kernel. If it `overlaps`, it may start before the one before it has ended.
    ///
    /// # Safety
    /// There must be an argument for each of the function's parameters. A 32-bit parameter takes
    /// the low half of its argument.
    pub unsafe fn launch(
        &self,
        function: &Function,
        [x, y, z]: [u32; 3],
        arguments: &[u64],
        overlaps: bool,
    ) -> Result<(), Error> {
        let mut pointers: Vec<*mut c_void> =
            arguments.iter().map(|a| ptr::from_ref(a).cast_mut().cast()).collect();
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: function.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: function.shared_bytes,
            hStream: self.0.get()?,
            attrs: &mut overlap,
            numAttrs: overlaps.into(),
        };
        // SAFETY: the caller's promise; the driver copies the arguments before it returns.
        unsafe {
            call!(cuLaunchKernelEx(&config, function.raw, pointers.as_mut_ptr(), ptr::null_mut()))
        }
    }

    /// Makes a graph of what `launches` puts in the stream, none of which runs yet. There is none if
    /// another thread waits for the whole context meanwhile, as a host program or a sanitizer may.
    pub fn capture(
        &self,
        launches: impl FnOnce() -> Result<(), Error>,
    ) -> Result<Option<Graph>, Error> {
        let (stream, context) = (self.0.get()?, &self.0.context);
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the capture is always ended, and each call writes the handle that is then owned.
        unsafe {
            call!(cuStreamBeginCapture_v2(stream, mode))?;
            let (launched, mut status) = (launches(), CUresult::CUDA_SUCCESS);
            let end = |out| {
                status = sys::cuStreamEndCapture(stream, out);
                checked("cuStreamEndCapture", status)
            };
            let graph = context.own(end, sys::cuGraphDestroy);
            if status == CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED {
                return Ok(None);
            }
            let graph = launched.and(graph)?;
            let instantiate = |out| call!(cuGraphInstantiateWithFlags(out, graph.raw, 0));
            context.own(instantiate, sys::cuGraphExecDestroy).map(|it| Some(Graph(it)))
        }
    }

    pub fn replay(&self, graph: &Graph) -> Result<(), Error> {
        // SAFETY: both are live.
        unsafe { call!(cuGraphLaunch(graph.0.raw, self.0.get()?)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}
