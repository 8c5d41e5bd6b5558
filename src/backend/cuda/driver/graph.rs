//! Work that a stream can hold back, and CUDA graphs that are captured from it.

use std::any::Any;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cust::sys::{self, CUgraphExec_st, CUstream, CUstream_flags, CUstreamCaptureMode};

use super::Handle;
use super::images::Function;
use super::status::Status;
use super::stream::Launch;
use super::timeline::RawEvent;
use crate::Result;

/// `CU_EVENT_RECORD_EXTERNAL`. Without it, an event in a capture only orders the graph's own nodes.
const RECORD_AT_EACH_LAUNCH: u32 = 1;

pub(super) enum Operation {
    Launch { function: Function, size: Launch, params: Box<dyn Any + Send> },
    Record(Arc<RawEvent>),
}

impl Operation {
    pub fn is_launch(&self) -> bool {
        matches!(self, Self::Launch { .. })
    }

    /// # Safety
    ///
    /// `stream` is a live stream of the current context, which is the operation's. What a launch
    /// touches is as [`super::Stream::launch`] demands, whenever it runs.
    pub unsafe fn queue(&self, stream: CUstream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            match self {
                Self::Launch { function, size, params } => {
                    function.launch(stream, *size, ptr::from_ref(&**params).cast::<c_void>())
                }
                Self::Record(event) => event.record(stream),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::queue`], and the stream is capturing.
    unsafe fn capture(&self, stream: CUstream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            let Self::Record(event) = self else { return self.queue(stream) };
            sys::cuEventRecordWithFlags(event.handle(), stream, RECORD_AT_EACH_LAUNCH)
                .to("capture an event")
        }
    }
}

/// A graph that is ready to launch. Its context must be current when it is dropped.
pub(super) struct Graph(Handle<CUgraphExec_st>);

impl Graph {
    /// Runs nothing. It captures on a stream of its own and for this thread alone, so no other
    /// thread's call can meet the capture.
    ///
    /// # Safety
    ///
    /// The operations' context is current, and each launch has its kernel's parameter.
    pub unsafe fn capture<'a>(mut operations: impl Iterator<Item = &'a Operation>) -> Result<Self> {
        const ACTION: &str = "capture a graph";
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let (mut stream, mut draft, mut graph) =
            (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: the caller's promise. A capture that begins is ended, and the stream and the draft
        // are destroyed after their last use.
        unsafe {
            sys::cuStreamCreate(&mut stream, CUstream_flags::CU_STREAM_NON_BLOCKING as u32)
                .to(ACTION)?;
            let captured = sys::cuStreamBeginCapture_v2(stream, mode).to(ACTION).and_then(|()| {
                let queued = operations.try_for_each(|operation| operation.capture(stream));
                queued.and(sys::cuStreamEndCapture(stream, &mut draft).to(ACTION))
            });
            let made = captured
                .and_then(|()| sys::cuGraphInstantiateWithFlags(&mut graph, draft, 0).to(ACTION));
            if !draft.is_null() {
                sys::cuGraphDestroy(draft);
            }
            sys::cuStreamDestroy_v2(stream);
            made.map(|()| Self(Handle(graph)))
        }
    }

    /// # Safety
    ///
    /// As for [`Operation::queue`], for each of its operations, whose events still live.
    pub unsafe fn launch(&self, stream: CUstream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { sys::cuGraphLaunch(self.0.0, stream) }.to("launch a graph")
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is never used again, and the driver keeps it while queued work needs it.
        unsafe { sys::cuGraphExecDestroy(self.0.0) };
    }
}
