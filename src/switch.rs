//! Environment variables that turn something on or off.

use crate::{Error, Result};

/// Reads one, which may be 0, 1, empty or unset.
pub(crate) fn is_on(name: &str, default: bool) -> Result<bool> {
    match std::env::var_os(name).unwrap_or_default().to_string_lossy().trim() {
        "" => Ok(default),
        "0" => Ok(false),
        "1" => Ok(true),
        other => Err(Error::input(format!("{name} is {other:?}; set it to 0 or 1, or unset it"))),
    }
}
