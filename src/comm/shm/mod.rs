//! The transport between the ranks of one host.
//!
//! A group shares one sparse file: a header, a block for each lane, and the buffers. Ranks only
//! pull. A sender posts where a message lies, in a staging slot or in its own buffer, and the
//! receiver reads it there and says that it has. No rank writes to another's data, so memory that
//! a caller has got back is its own, even after a failure.
#![allow(unsafe_code)]

mod agree;
mod bypass;
#[cfg(feature = "cuda")]
mod commons;
mod group;
mod heap;
mod lane;
mod layout;
mod rendezvous;
#[cfg(feature = "cuda")]
mod sentry;
mod transfer;
mod wait;

pub(super) use heap::{Block, check_fits};
pub(super) use lane::Lane;
pub(super) use rendezvous::{join, local_group};
pub(super) use transfer::Arrays;
pub(super) use wait::{TICK, Watch, timeout_error};
#[cfg(feature = "cuda")]
pub(super) use {
    commons::Commons,
    sentry::{OtherHosts, Sentry},
};

use crate::{Error, ErrorKind};

pub(super) fn peer_error(message: String) -> Error {
    Error::new(ErrorKind::Peer, message)
}

fn memory_error(error: std::io::Error) -> Error {
    Error::runtime(format!("cannot get shared memory: {error}"))
}
