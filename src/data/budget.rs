//! The memory that one rank may still spend on data.

use crate::Result;
use crate::error::ensure;

/// Deflate cannot shrink anything by more than this factor, so a larger claim is false.
pub(super) const MAX_DEFLATE_RATIO: u64 = 1032;

pub(super) struct Budget {
    left: u64,
}

impl Budget {
    pub fn new(bytes: u64) -> Self {
        Self { left: bytes }
    }

    pub fn left(&self) -> u64 {
        self.left
    }

    /// Sets `bytes` aside for `what`, before they are allocated.
    pub fn spend(&mut self, bytes: u64, what: &str, cure: &str) -> Result<()> {
        ensure!(
            bytes <= self.left,
            "{what} takes {} of memory on each rank, and only {} is left for data; {cure}, or use \
             fewer ranks",
            size(bytes),
            size(self.left)
        );
        self.left -= bytes;
        Ok(())
    }
}

/// A number of bytes, for a person.
pub(super) fn size(bytes: u64) -> String {
    match bytes {
        ..1_000_000 => format!("{bytes} bytes"),
        1_000_000..1_000_000_000 => format!("{:.1} MB", bytes as f64 / 1e6),
        _ => format!("{:.1} GB", bytes as f64 / 1e9),
    }
}
