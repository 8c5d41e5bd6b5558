//! Every system call that the standard library lacks, with a plain POSIX fall-back for each that
//! is Linux's own.

pub(crate) mod amx;
pub(crate) mod caches;
pub(crate) mod core;
#[cfg(feature = "cuda")]
pub(crate) mod environment;
#[cfg(feature = "train")]
pub(crate) mod file;
pub(crate) mod futex;
pub(crate) mod host;
#[cfg(feature = "train")]
pub(crate) mod library;
pub(crate) mod memory;
pub(crate) mod shared;
pub(crate) mod socket;
pub(crate) mod tcp;
pub(crate) mod usage;
