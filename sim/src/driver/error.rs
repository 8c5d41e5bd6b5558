//! CUDA's result codes, and the difference between a refusal and a fault.

use std::ffi::CStr;

use crate::{Fault, FaultKind};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Error {
    /// An answer that a correct program can get, such as "out of memory", or a fault that has
    /// already been reported.
    Refused(Code),
    /// The program broke a rule, which is reported whatever the program does with the code.
    Fault(Code, String),
}

impl Error {
    pub fn invalid(message: impl ToString) -> Self {
        Self::Fault(Code::InvalidValue, message.to_string())
    }

    pub fn unsupported(what: impl std::fmt::Display) -> Self {
        Self::Fault(Code::NotSupported, format!("the simulator does not implement {what}"))
    }
}

/// A fault that the call itself meets, and not the work that it queues.
impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault.kind {
            FaultKind::InvalidPtx => Self::Fault(Code::InvalidPtx, fault.to_string()),
            _ => Self::invalid(fault),
        }
    }
}

macro_rules! codes {
    ($($variant:ident = $number:literal, $name:literal, $text:literal;)*) => {
        /// The values of `CUresult` that the simulator gives.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u32)]
        pub enum Code {
            $($variant = $number,)*
        }

        impl Code {
            /// A code's name and meaning.
            pub fn describe(number: u32) -> Option<(&'static CStr, &'static CStr)> {
                match number {
                    $($number => Some(($name, $text)),)*
                    _ => None,
                }
            }
        }
    };
}

codes! {
    Success = 0, c"CUDA_SUCCESS", c"no error";
    InvalidValue = 1, c"CUDA_ERROR_INVALID_VALUE", c"invalid argument";
    OutOfMemory = 2, c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory";
    NotInitialized = 3, c"CUDA_ERROR_NOT_INITIALIZED", c"the driver is not initialised";
    NoDevice = 100, c"CUDA_ERROR_NO_DEVICE", c"there is no GPU";
    InvalidDevice = 101, c"CUDA_ERROR_INVALID_DEVICE", c"no GPU has that number";
    InvalidImage = 200, c"CUDA_ERROR_INVALID_IMAGE", c"the module's image is invalid";
    InvalidContext = 201, c"CUDA_ERROR_INVALID_CONTEXT", c"invalid context";
    NoBinaryForGpu = 209, c"CUDA_ERROR_NO_BINARY_FOR_GPU", c"the module has no code for this GPU";
    PeerAccessUnsupported = 217, c"CUDA_ERROR_PEER_ACCESS_UNSUPPORTED", c"these GPUs are not peers";
    InvalidPtx = 218, c"CUDA_ERROR_INVALID_PTX", c"invalid PTX";
    UnsupportedPtx = 222, c"CUDA_ERROR_UNSUPPORTED_PTX_VERSION", c"the module needs a newer driver";
    InvalidHandle = 400, c"CUDA_ERROR_INVALID_HANDLE", c"invalid handle";
    IllegalState = 401, c"CUDA_ERROR_ILLEGAL_STATE", c"the resource is in the wrong state";
    NotFound = 500, c"CUDA_ERROR_NOT_FOUND", c"the name was not found";
    NotReady = 600, c"CUDA_ERROR_NOT_READY", c"the work has not finished";
    IllegalAddress = 700, c"CUDA_ERROR_ILLEGAL_ADDRESS", c"an access to an illegal address";
    LaunchTimeout = 702, c"CUDA_ERROR_LAUNCH_TIMEOUT", c"a kernel did not finish";
    PeerAccessAlreadyEnabled = 704, c"CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED", c"peer access is on";
    PeerAccessNotEnabled = 705, c"CUDA_ERROR_PEER_ACCESS_NOT_ENABLED", c"peer access is off";
    ContextIsDestroyed = 709, c"CUDA_ERROR_CONTEXT_IS_DESTROYED", c"the context was released";
    AlreadyRegistered = 712, c"CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED", c"the memory is pinned";
    NotRegistered = 713, c"CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED", c"the memory is not registered";
    MisalignedAddress = 716, c"CUDA_ERROR_MISALIGNED_ADDRESS", c"a misaligned access";
    LaunchFailed = 719, c"CUDA_ERROR_LAUNCH_FAILED", c"a kernel failed";
    NotPermitted = 800, c"CUDA_ERROR_NOT_PERMITTED", c"the operation is not permitted";
    NotSupported = 801, c"CUDA_ERROR_NOT_SUPPORTED", c"the operation is not supported";
    CaptureUnsupported = 900, c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", c"not while capturing";
    CaptureInvalidated = 901, c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", c"the capture has failed";
    CaptureIsolation = 905, c"CUDA_ERROR_STREAM_CAPTURE_ISOLATION", c"it depends on uncaptured work";
    CapturedEvent = 907, c"CUDA_ERROR_CAPTURED_EVENT", c"the event was recorded in a capture";
    CaptureWrongThread = 908, c"CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD", c"another thread captures";
    Unknown = 999, c"CUDA_ERROR_UNKNOWN", c"unknown error";
}

impl Code {
    /// The code that every call on a context gives after its work met this fault.
    pub fn sticky(fault: &Fault) -> Self {
        match fault.kind {
            FaultKind::OutOfBounds => Self::IllegalAddress,
            FaultKind::Misaligned => Self::MisalignedAddress,
            FaultKind::Deadlock | FaultKind::Stopped => Self::LaunchTimeout,
            _ => Self::LaunchFailed,
        }
    }
}
