//! The driver's result codes, as errors that name the cure.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;

use cust::error::CudaResult;
use cust::sys::CUresult;

use crate::{Error, Result};

// Defined in build/forwarders.c.
unsafe extern "C" {
    safe fn gradwire_cuda_load_error() -> *const c_char;
    safe fn gradwire_cuda_last_failure() -> c_int;
    // cust declares these with an enum that lacks the newer codes.
    fn cuGetErrorName(code: c_int, name: *mut *const c_char) -> c_int;
    fn cuGetErrorString(code: c_int, text: *mut *const c_char) -> c_int;
}

/// The outcome of the driver call that this thread has just made.
pub(super) trait Status: Sized {
    type Value;

    fn value(self) -> Option<Self::Value>;

    /// Turns a failure into the error "cannot `action`: …".
    fn to(self, action: impl std::fmt::Display) -> Result<Self::Value> {
        self.value().ok_or_else(|| {
            // cust's own errors drop most codes, so ask the forwarders.
            let code = gradwire_cuda_last_failure();
            Error::runtime(format!("cannot {action}: {}{}", describe(code), cure(code)))
        })
    }
}

impl Status for CUresult {
    type Value = ();

    fn value(self) -> Option<()> {
        (self == Self::CUDA_SUCCESS).then_some(())
    }
}

impl<T> Status for CudaResult<T> {
    type Value = T;

    fn value(self) -> Option<T> {
        self.ok()
    }
}

/// Loads the driver's library, unless that is done.
pub(super) fn load_driver() -> Result<()> {
    // SAFETY: this is null, or a static string that is never written again.
    let Some(reason) = (unsafe { text(gradwire_cuda_load_error()) }) else { return Ok(()) };
    Err(Error::input(format!(
        "no NVIDIA driver was found ({reason}); install one (in a container, pass `--gpus all`), \
         or use the CPU"
    )))
}

fn describe(code: c_int) -> String {
    let (mut name, mut meaning) = (ptr::null(), ptr::null());
    // SAFETY: each call leaves its pointer null, or points it at a static string.
    let (name, meaning) = unsafe {
        cuGetErrorName(code, &mut name);
        cuGetErrorString(code, &mut meaning);
        (text(name), text(meaning))
    };
    match (name, meaning) {
        (Some(name), Some(meaning)) => format!("{meaning} ({name})"),
        _ => format!("the driver gave error {code}"),
    }
}

fn cure(code: c_int) -> &'static str {
    use CUresult::*;
    const CURES: &[(&[CUresult], &str)] = &[
        (&[CUDA_ERROR_OUT_OF_MEMORY], "; stop other programs that use the GPU's memory"),
        (
            &[CUDA_ERROR_STUB_LIBRARY],
            "; take the toolkit's `stubs` folder off LD_LIBRARY_PATH, and install a driver",
        ),
        (
            &[CUDA_ERROR_UNSUPPORTED_PTX_VERSION, CUDA_ERROR_JIT_COMPILER_NOT_FOUND],
            "; update the driver, or build again with this GPU in GRADWIRE_CUDA_ARCHS",
        ),
        (&[CUDA_ERROR_SYSTEM_NOT_READY], "; start the service nvidia-fabricmanager"),
        (
            &[CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE],
            "; the driver's library and kernel module differ, so reboot, or reinstall the driver",
        ),
        (
            &[CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_MISALIGNED_ADDRESS, CUDA_ERROR_LAUNCH_FAILED],
            "; an earlier kernel failed, and this process cannot use the GPU again: run \
             `gradwire doctor`",
        ),
    ];
    let applies = |codes: &[CUresult]| codes.iter().any(|&known| known as c_int == code);
    CURES.iter().find(|(codes, _)| applies(codes)).map_or("", |(_, cure)| cure)
}

/// # Safety
///
/// `pointer` is null, or points to a C string.
unsafe fn text(pointer: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned())
}
