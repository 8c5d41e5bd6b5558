//! Status codes, and what the library says of itself.

use std::ffi::c_char;

use gradwire::{Error, ErrorKind};

/// How a call went: `GW_OK` or a `GW_ERROR_*`.
pub type gw_status = i32;
/// It succeeded.
pub const GW_OK: gw_status = 0;
/// An argument or a file is wrong. The same call will fail again until it is corrected.
pub const GW_ERROR_INPUT: gw_status = 1;
/// Something failed while running, such as a full disk or the GPU.
pub const GW_ERROR_RUNTIME: gw_status = 2;
/// Another rank died, left or stopped answering.
pub const GW_ERROR_PEER: gw_status = 3;
/// The handle is null, or of another type. It has no message.
pub const GW_ERROR_HANDLE: gw_status = 4;
/// Another call is using the handle. Nothing was done, and its message is unchanged.
pub const GW_ERROR_BUSY: gw_status = 5;
/// A fault in gradwire. The handle now only gives its message, and can be freed.
pub const GW_ERROR_INTERNAL: gw_status = 6;

/// 0 for false, and anything else for true.
pub type gw_bool = i32;

/// The version of this header, as `gw_version` gives it.
pub const GW_VERSION: u32 = 1000;

/// The library can use NVIDIA GPUs.
pub const GW_FEATURE_CUDA: u32 = 1;
/// The library can use MPI between hosts.
pub const GW_FEATURE_MPI: u32 = 2;

/// The library's version: major * 1000000 + minor * 1000 + patch.
#[unsafe(no_mangle)]
pub extern "C" fn gw_version() -> u32 {
    GW_VERSION
}

/// The sum of the `GW_FEATURE_*` that the library was built with.
#[unsafe(no_mangle)]
pub extern "C" fn gw_features() -> u32 {
    GW_FEATURE_CUDA * u32::from(cfg!(feature = "cuda"))
        + GW_FEATURE_MPI * u32::from(cfg!(feature = "mpi"))
}

/// A few words on any status. They last as long as the library.
#[unsafe(no_mangle)]
pub extern "C" fn gw_status_text(status: gw_status) -> *const c_char {
    let text = match status {
        GW_OK => c"success",
        GW_ERROR_INPUT => c"an argument or a file is wrong",
        GW_ERROR_RUNTIME => c"something failed while running",
        GW_ERROR_PEER => c"another rank died, left or stopped answering",
        GW_ERROR_HANDLE => c"the handle is null, or of another type",
        GW_ERROR_BUSY => c"another call is using the handle; give each thread its own",
        GW_ERROR_INTERNAL => c"a fault in gradwire; free the handle, and please report it",
        _ => c"an unknown status",
    };
    text.as_ptr()
}

pub(crate) fn of_error(error: &Error) -> gw_status {
    match error.kind() {
        ErrorKind::Input => GW_ERROR_INPUT,
        ErrorKind::Peer => GW_ERROR_PEER,
        _ => GW_ERROR_RUNTIME,
    }
}

pub(crate) fn refusal(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Input, message)
}

/// For a `value` of the argument `name` that none of a `family` of constants has.
pub(crate) fn unknown(name: &str, value: i32, family: &str) -> Error {
    refusal(format!("{name} is {value}, which is no {family}"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_version_is_the_crates() {
        let parts = env!("CARGO_PKG_VERSION").split('.').map(|part| part.parse::<u32>().unwrap());
        assert_eq!(super::gw_version(), parts.fold(0, |all, part| all * 1000 + part));
    }
}
