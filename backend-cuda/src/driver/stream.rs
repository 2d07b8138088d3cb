//! Streams, with their copies, launches, events and graphs.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use whipcrack_core::backend::Error;

use super::{Address, Context, Function, Owned, Staging, checked};

/// A point in a stream's work.
pub(crate) struct Event(pub(super) Owned<sys::CUevent>);

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self, Error> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the call writes the handle that the destructor takes.
        unsafe { context.own(|out| call!(cuEventCreate(out, flags)), sys::cuEventDestroy_v2) }
            .map(Self)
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
    pub fn wait_for(&self, other: &Self, event: &Event) -> Result<(), Error> {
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
