//! The environment variables that turn parts of the back end on and off.

use crate::{Error, Result};

/// Whether a new [`Gpu`](super::Gpu) of compute capability 9.0 takes its own GEMM.
pub fn hopper() -> Result<bool> {
    read("GRADWIRE_HOPPER", false)
}

/// Whether the trainer launches its steps as graphs.
#[cfg(feature = "train")]
pub fn graphs() -> Result<bool> {
    read("GRADWIRE_GRAPHS", true)
}

fn read(name: &str, default: bool) -> Result<bool> {
    match std::env::var_os(name).unwrap_or_default().to_string_lossy().as_ref() {
        "" => Ok(default),
        "0" => Ok(false),
        "1" => Ok(true),
        other => Err(Error::input(format!("{name} is {other:?}; set it to 0 or 1, or unset it"))),
    }
}
