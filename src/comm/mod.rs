//! Collectives between the ranks of one host, over shared memory.
//!
//! Ranks are processes or threads. Each holds a [`Communicator`], and all make the same calls in
//! the same order.
//!
//! ```
//! use gradwire::comm::{Communicator, Config, Reduction};
//!
//! let group = Communicator::local_group(3, &Config::default())?;
//! std::thread::scope(|scope| {
//!     for mut comm in group {
//!         scope.spawn(move || {
//!             let mut values = [comm.rank() as f32, 1.0];
//!             comm.all_reduce(&mut values, Reduction::Sum).unwrap();
//!             assert_eq!(values, [3.0, 3.0]);
//!         });
//!     }
//! });
//! # Ok::<(), gradwire::Error>(())
//! ```

mod buffer;
mod call;
mod checks;
mod communicator;
mod config;
#[cfg(feature = "cuda")]
mod cuda;
mod id;
mod number;
mod reduce;
mod schedule;
mod shm;

pub use buffer::SharedBuffer;
pub use communicator::Communicator;
pub use config::{Algorithm, Config, Reduction, Route, Transport};
#[cfg(feature = "cuda")]
pub use cuda::{OnStream, PeerFault};
pub use id::UniqueId;

/// The most ranks that a group can have.
pub const MAX_RANKS: usize = 256;
