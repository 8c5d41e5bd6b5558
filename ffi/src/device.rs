//! The processor or a GPU, on which kernels run.

use std::ffi::{c_char, c_void};

use gradwire::{Cpu, Result};

#[cfg(feature = "cuda")]
use crate::gpu::Gpu;
use crate::handle::{self, State};
use crate::status::{gw_bool, gw_status, refusal};

/// Runs kernels: on threads of its own, or on a stream of one GPU. Open it before any other use.
#[derive(Default)]
pub struct gw_device(Option<Backend>);

pub(crate) enum Backend {
    Cpu(Cpu<'static>),
    #[cfg(feature = "cuda")]
    Gpu(Box<Gpu>),
}

impl State for gw_device {
    const TAG: u64 = u64::from_le_bytes(*b"gwdevice");
}

impl gw_device {
    pub(crate) fn backend(&mut self) -> Result<&mut Backend> {
        let cure = "call gw_device_open_cpu or gw_device_open_cuda first";
        self.0.as_mut().ok_or_else(|| refusal(format!("the device is not open; {cure}")))
    }

    fn open(&mut self, backend: impl FnOnce() -> Result<Backend>) -> Result<()> {
        ensure!(self.0.is_none(), "the device is open already; make another handle");
        self.0 = Some(backend()?);
        Ok(())
    }
}

/// Makes a handle. It is never null.
#[unsafe(no_mangle)]
pub extern "C" fn gw_device_new() -> *mut gw_device {
    handle::new()
}

/// Frees a handle, or does nothing for null. It waits for queued work that uses its workspace.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_device_free(device: *mut gw_device) -> gw_status {
    // SAFETY: the header's rules.
    unsafe { handle::free(device) }
}

/// Why the handle's last call failed, or "" if it did not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_device_error(device: *const gw_device) -> *const c_char {
    // SAFETY: the header's rules.
    unsafe { handle::message(device) }
}

/// Runs on the processor, in host memory, with this many threads. The caller's is one of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_device_open_cpu(device: *mut gw_device, threads: usize) -> gw_status {
    enter!(device, |device, _| device.open(|| Cpu::new(threads).map(Backend::Cpu)))
}

/// Runs on the GPU of this number, in memory of its primary context, which the CUDA runtime uses too.
/// Work is queued on the default stream, until `gw_device_set_stream` names another.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_device_open_cuda(device: *mut gw_device, ordinal: usize) -> gw_status {
    #[cfg(feature = "cuda")]
    let open = || Gpu::open(ordinal).map(|gpu| Backend::Gpu(Box::new(gpu)));
    #[cfg(not(feature = "cuda"))]
    let open = || {
        Err(refusal(format!(
            "cannot open GPU {ordinal}: this library was built without CUDA; build it again where a \
             CUDA toolkit is, with scripts/install-c --cuda or pip install ./python"
        )))
    };
    enter!(device, |device, _| device.open(open))
}

/// Queues later work on this `CUstream` or `cudaStream_t`, or on the default stream for null. The
/// stream must last until another replaces it or the device is freed. `CU_STREAM_PER_THREAD` is
/// refused, since a handle may move between threads. The processor takes only null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_device_set_stream(
    device: *mut gw_device,
    stream: *mut c_void,
) -> gw_status {
    enter!(device, |device, _| match device.backend()? {
        Backend::Cpu(_) => {
            ensure!(stream.is_null(), "the processor has no streams; open a GPU");
            Ok(())
        }
        #[cfg(feature = "cuda")]
        // SAFETY: the caller keeps the stream.
        Backend::Gpu(gpu) => unsafe { gpu.set_stream(stream) },
    })
}

/// Says whether f32 products round their operands to tf32 and run on tensor cores. It starts off, needs
/// compute capability 8.0, and changes nothing on the processor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_device_set_tf32(device: *mut gw_device, tf32: gw_bool) -> gw_status {
    #[cfg(not(feature = "cuda"))]
    let _ = tf32;
    enter!(device, |device, _| match device.backend()? {
        Backend::Cpu(_) => Ok(()),
        #[cfg(feature = "cuda")]
        Backend::Gpu(gpu) => gpu.kernels.set_tf32(tf32 != 0),
    })
}

/// Gives kernels this scratch memory of the device's, in place of what they would allocate. It is
/// aligned to 4 bytes, and is the device's alone until another replaces it or the device is freed. A
/// call for which it is too short is an error: the `gw_*_workspace` calls tell the sizes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_device_set_workspace(
    device: *mut gw_device,
    data: *mut c_void,
    bytes: usize,
) -> gw_status {
    enter!(device, |device, call| {
        let (floats, len) = (data.cast::<f32>(), bytes / size_of::<f32>());
        call.claim("the workspace", floats, bytes.div_ceil(size_of::<f32>()), true)?;
        match device.backend()? {
            Backend::Cpu(cpu) => {
                let floats = if len == 0 { std::ptr::dangling_mut() } else { floats };
                // SAFETY: the caller leaves it to this handle.
                *cpu = cpu.with_workspace(unsafe { std::slice::from_raw_parts_mut(floats, len) });
            }
            #[cfg(feature = "cuda")]
            Backend::Gpu(gpu) => {
                let (device, address) = (gpu.kernels.device(), data.addr() as u64);
                // SAFETY: the caller leaves it to this handle.
                let buffer = unsafe { gradwire::cuda::Buffer::from_raw(device, address, bytes) }?;
                gpu.kernels.set_workspace(buffer);
            }
        }
        Ok(())
    })
}

/// Waits for all work on the device's stream. The processor's calls have ended when they return.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_device_synchronize(device: *mut gw_device) -> gw_status {
    enter!(device, |device, _| match device.backend()? {
        Backend::Cpu(_) => Ok(()),
        #[cfg(feature = "cuda")]
        Backend::Gpu(gpu) => gpu.kernels.stream().synchronize(),
    })
}
