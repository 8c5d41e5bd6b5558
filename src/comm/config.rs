//! The choices that a caller makes.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::{Error, Result};

/// How an all-reduce moves its data. Each gives every rank the same bits, but they add in
/// different orders, so they can differ from each other by rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// The one predicted to be fastest, from the message's size and the number of ranks alone.
    #[default]
    Auto,
    /// Each rank reduces a share and passes it round. It moves the fewest bytes.
    Ring,
    /// Up a binary tree and down again. It takes few steps at many ranks.
    Tree,
    /// Each rank reads all the others. It takes one step, and suits small messages.
    OneShot,
}

impl Algorithm {
    pub(super) const ALL: [Self; 4] = [Self::Auto, Self::Ring, Self::Tree, Self::OneShot];
}

impl fmt::Display for Algorithm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Auto => "auto",
            Self::Ring => "ring",
            Self::Tree => "tree",
            Self::OneShot => "one-shot",
        })
    }
}

impl FromStr for Algorithm {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|algorithm| algorithm.to_string() == text).ok_or_else(|| {
            Error::input(format!("unknown algorithm {text:?}: use auto, ring, tree or one-shot"))
        })
    }
}

/// What carries the ranks' data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// The fastest that works here. [`Communicator::route`](super::Communicator::route) tells which.
    #[default]
    Auto,
    /// One host's shared memory, which GPUs reach as pinned memory.
    Shm,
    /// GPUs of one host write to each other's memory.
    Peer,
    /// NVIDIA's library, for GPUs on any number of hosts.
    Nccl,
    /// MPI between hosts, and shared memory within each. It needs the feature `mpi`.
    Mpi,
}

impl Transport {
    pub(super) const ALL: [Self; 5] = [Self::Auto, Self::Shm, Self::Peer, Self::Nccl, Self::Mpi];
}

impl fmt::Display for Transport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Auto => "auto",
            Self::Shm => "shm",
            Self::Peer => "peer",
            Self::Nccl => "nccl",
            Self::Mpi => "mpi",
        })
    }
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|transport| transport.to_string() == text).ok_or_else(|| {
            Error::input(format!("unknown transport {text:?}: use auto, shm, peer, nccl or mpi"))
        })
    }
}

/// The transport that a group uses, and why. It is the same on every rank.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// Never [`Transport::Auto`].
    pub transport: Transport,
    /// A clause for a person to read, which names whatever was tried first and failed.
    pub reason: String,
    /// Whether a faster transport should have suited these ranks, but could not be used.
    pub is_fallback: bool,
}

/// How the ranks' values are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// The sum. Integers wrap.
    Sum,
    /// The sum divided by the number of ranks. Integers are refused.
    Average,
    /// The least value, or NaN if any is NaN.
    Min,
    /// The greatest value, or NaN if any is NaN.
    Max,
    /// The product. Integers wrap.
    Product,
}

impl Reduction {
    pub(super) const ALL: [Self; 5] =
        [Self::Sum, Self::Average, Self::Min, Self::Max, Self::Product];
}

/// A communicator's settings. Start from the default, and set the fields that should differ.
///
/// ```
/// use gradwire::comm::{Algorithm, Config};
///
/// let mut config = Config::default();
/// config.algorithm = Algorithm::Ring;
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The all-reduce algorithm, which must be the same on every rank.
    pub algorithm: Algorithm,
    /// How long to wait for a rank that is alive but late. The default is ten minutes.
    pub timeout: Duration,
    /// What carries the data, which must be the same on every rank. `Peer` and `Nccl` apply to GPU
    /// memory alone.
    pub transport: Transport,
}

impl Default for Config {
    fn default() -> Self {
        let timeout = Duration::from_secs(600);
        Self { algorithm: Algorithm::Auto, timeout, transport: Transport::Auto }
    }
}
