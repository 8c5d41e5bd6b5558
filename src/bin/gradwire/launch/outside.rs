//! A process that torchrun, mpirun or srun started. No supervisor picks one root cause here, and
//! the launcher may kill rank 0 before it speaks, so each rank reports its own error.

use std::time::Duration;

use gradwire::comm::{Communicator, Config, Launcher};
use gradwire::{Error, ErrorKind, Result};

use super::Failure;
use crate::output::note;

pub(super) fn run(
    launcher: &Launcher,
    ranks: Option<usize>,
    config: &Config,
    job: impl FnOnce(&mut Communicator) -> Result<()>,
) -> Result<(), Failure> {
    let (name, size) = (launcher.name(), launcher.size());
    if let Some(ranks) = ranks.filter(|&ranks| ranks != size) {
        let message = format!("--ranks is {ranks}, but {name} started {size} ranks; leave it out");
        return Err(Failure { status: 2, message });
    }
    let run = || {
        let mut comm = Communicator::from_launcher(config)?.unwrap_or_else(Communicator::single);
        job(&mut comm).inspect_err(|error| comm.abort(error))
    };
    run().map_err(|error| attributed(error, launcher.rank()))?;
    limit_exit(config.timeout, launcher.rank());
    Ok(())
}

/// MPI ends as the process exits, and waits for every rank with no limit of its own.
fn limit_exit(timeout: Duration, rank: usize) {
    // Without a thread, the exit only lacks its limit.
    let _ = std::thread::Builder::new().name("exit".into()).spawn(move || {
        std::thread::sleep(timeout);
        note(&format!(
            "error: rank {rank} has finished, but timed out after {timeout:?} waiting for the \
             others to leave MPI"
        ));
        signal_hook::low_level::exit(1)
    });
}

/// Names this rank in an error that names none, as the other ranks will.
fn attributed(error: Error, rank: usize) -> Error {
    let message = error.to_string();
    if error.kind() == ErrorKind::Peer || message.starts_with("rank") {
        return error;
    }
    Error::new(error.kind(), format!("rank {rank}: {message}"))
}
