//! A GPU's kernels on the caller's stream.

use std::ffi::c_void;

use gradwire::Result;
use gradwire::cuda::{self, Buffer, Device, Pinned, Stream, View};

/// CUDA's name for a stream that is another on each thread.
const CU_STREAM_PER_THREAD: usize = 2;

/// The paces that can be on their way to the GPU before the host must wait for one.
const STAGED_PACES: usize = 16;

pub(crate) struct Gpu {
    pub kernels: cuda::Gpu,
    /// An optimizer's step number and rate, which kernels read from the GPU's memory.
    pace: Buffer<f64>,
    uploaded: Option<[f64; 2]>,
    /// A ring, with the next to use first.
    staging: Vec<Pinned<f64>>,
}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<Self> {
        let device = Device::open(ordinal)?;
        // SAFETY: null is the default stream, which is always there.
        let stream = unsafe { Stream::from_raw(&device, std::ptr::null_mut()) }?;
        let staging = (0..STAGED_PACES).map(|_| device.pinned(2)).collect::<Result<_>>()?;
        let (kernels, pace) = (cuda::Gpu::with_stream(stream)?, device.zeros(2)?);
        Ok(Self { kernels, pace, uploaded: None, staging })
    }

    /// # Safety
    ///
    /// The stream is null or the primary context's, and lasts while it is this one's.
    pub unsafe fn set_stream(&mut self, stream: *mut c_void) -> Result<()> {
        ensure!(
            stream.addr() != CU_STREAM_PER_THREAD,
            "the per-thread stream is another on each thread; create a stream, and pass that"
        );
        if stream != self.kernels.stream().as_raw() {
            // SAFETY: the caller's.
            *self.kernels.stream() = unsafe { Stream::from_raw(self.kernels.device(), stream) }?;
        }
        Ok(())
    }

    /// The kernels, and this pace in the GPU's memory.
    pub fn paced(&mut self, step: u64, lr: f64) -> Result<(&mut cuda::Gpu, View<'_, f64>)> {
        ensure!(step >= 1, "the step is 0, but steps are counted from 1");
        ensure!(lr.is_finite() && lr >= 0.0, "the learning rate is {lr}; give one of 0 or more");
        let pace = [step as f64, lr];
        if self.uploaded != Some(pace) {
            self.uploaded = None;
            self.staging.rotate_left(1);
            self.staging[0].as_mut_slice()?.copy_from_slice(&pace);
            self.kernels.stream().upload_pinned(&self.staging[0], .., self.pace.view_mut())?;
            self.uploaded = Some(pace);
        }
        Ok((&mut self.kernels, self.pace.view()))
    }
}
