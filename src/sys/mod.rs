//! Every system call that the standard library lacks, with a plain POSIX fall-back for each that
//! is Linux's own.

#[cfg(feature = "train")]
pub(crate) mod file;
pub(crate) mod memory;
#[cfg(feature = "train")]
pub(crate) mod usage;
