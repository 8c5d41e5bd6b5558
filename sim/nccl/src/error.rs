//! NCCL's result codes, and the difference between a refusal and a fault.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, Write};
use std::sync::Mutex;

use crate::lock;
use crate::sys::{self, ncclResult_t};

/// An error is a code whose message has already been noted.
pub type Result<T> = std::result::Result<T, ncclResult_t>;

/// Earlier messages are leaked, since a caller may still be reading one.
static LAST: Mutex<&CStr> = Mutex::new(c"");

/// An answer that a correct program can get.
pub fn refusal(code: ncclResult_t, message: &str) -> ncclResult_t {
    *lock(&LAST) = Box::leak(CString::new(message).unwrap_or_default().into_boxed_c_str());
    code
}

/// A broken rule, which fails `scripts/simulate` whatever the program does with the code.
pub fn fault(code: ncclResult_t, message: &str) -> ncclResult_t {
    let _ = io::stderr().write_all(format!("simulator: NCCL: {message}\n").as_bytes());
    if let Some(path) = std::env::var_os("GRADWIRE_SIM_FAULTS") {
        let (file, line) = (File::options().append(true).open(path), format!("NCCL: {message}\n"));
        if file.and_then(|mut file| file.write_all(line.as_bytes())).is_err() {
            // Nothing else would make the run fail.
            std::process::abort();
        }
    }
    refusal(code, message)
}

pub fn misuse(message: &str) -> ncclResult_t {
    fault(sys::ncclInvalidUsage, message)
}

pub fn invalid(message: &str) -> ncclResult_t {
    fault(sys::ncclInvalidArgument, message)
}

pub fn last() -> &'static CStr {
    *lock(&LAST)
}

pub fn meaning(code: ncclResult_t) -> &'static CStr {
    match code {
        sys::ncclSuccess => c"no error",
        sys::ncclUnhandledCudaError => c"a CUDA call failed",
        sys::ncclSystemError => c"a system call failed",
        sys::ncclInternalError => c"internal error",
        sys::ncclInvalidArgument => c"invalid argument",
        sys::ncclInvalidUsage => c"invalid usage",
        sys::ncclInProgress => c"in progress",
        _ => c"unknown result code",
    }
}
