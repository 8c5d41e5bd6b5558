//! MPI, which carries the host's data between hosts. Only its messages are used: the arithmetic
//! stays gradwire's own, so the bits do not depend on which MPI it is.

#[cfg(not(feature = "mpi"))]
mod absent;
#[cfg(feature = "mpi")]
mod runtime;
#[cfg(feature = "mpi")]
mod wire;

#[cfg(not(feature = "mpi"))]
pub(super) use absent::{Wire, close_at_exit, note_failure};
#[cfg(feature = "mpi")]
pub(super) use {
    runtime::{close_at_exit, note_failure},
    wire::Wire,
};

use crate::Result;
use crate::comm::{Launcher, Transport};

/// Called again and again during a wait, which its error ends.
pub(super) type Look<'a> = &'a mut dyn FnMut() -> Result<()>;

/// Why this rank cannot use MPI, with the cure.
pub(in crate::comm) fn obstacle(rank: usize, size: usize, transport: Transport) -> Option<String> {
    let launcher = Launcher::detect().ok().flatten().filter(|launcher| launcher.starts_mpi);
    let why = match launcher {
        _ if !matches!(transport, Transport::Auto | Transport::Mpi | Transport::Nccl) => {
            "a transport for one host does not start it: use the transport auto"
        }
        _ if !cfg!(feature = "mpi") => {
            "this gradwire was built without MPI: build it with `--features mpi`, and start it \
             with mpirun"
        }
        None => "MPI did not start these ranks: start them with mpirun, or `srun --mpi=pmix`",
        Some(launcher) if (launcher.rank(), launcher.size()) != (rank, size) => {
            "the group's ranks are not MPI's: give each process its rank in MPI_COMM_WORLD"
        }
        Some(_) => return None,
    };
    Some(why.into())
}
