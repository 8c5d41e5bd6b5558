//! A process that torchrun, mpirun or srun started. No supervisor picks one root cause here, and
//! the launcher may kill rank 0 before it speaks, so each rank reports its own error.

use std::time::Duration;

use gradwire::comm::{Communicator, Config, Launcher};
use gradwire::{Error, ErrorKind, Result};

use super::Failure;
use super::lookout::{self, after};
use crate::output::note;

/// How long the other ranks may take to come before rank 0 says what it waits for.
const PATIENCE: Duration = Duration::from_secs(10);

pub(super) fn run(
    launcher: &Launcher,
    ranks: Option<usize>,
    config: &Config,
    job: impl FnOnce(&mut Communicator) -> Result<()>,
) -> Result<(), Failure> {
    let (name, rank, size) = (launcher.name(), launcher.rank(), launcher.size());
    let way_out = format!("if {name} did not start this command, unset {}", size_variable(name));
    if let Some(ranks) = ranks.filter(|&ranks| ranks != size) {
        let message = format!(
            "--ranks is {ranks}, but {name} started {size} ranks; leave it out, or {way_out}"
        );
        return Err(Failure { status: 2, message });
    }
    let run = || {
        let notice = (rank == 0).then(|| {
            after(PATIENCE, move || note(&format!("waiting for {name}'s {size} ranks; {way_out}")))
        });
        let mut comm = Communicator::from_launcher(config)?.unwrap_or_else(Communicator::single);
        drop(notice);
        lookout::run(&mut comm, config.timeout, job)
    };
    run().map_err(|error| attributed(error, rank))?;

    // MPI ends as the process exits, and waits for every rank with no limit of its own.
    let timeout = config.timeout;
    std::mem::forget(after(timeout, move || {
        note(&format!(
            "error: rank {rank} has finished, but timed out after {timeout:?} waiting for the \
             others to leave MPI"
        ));
        signal_hook::low_level::exit(1)
    }));
    Ok(())
}

/// The variable without which a launcher is not seen.
fn size_variable(launcher: &str) -> &'static str {
    match launcher {
        "mpirun" => "OMPI_COMM_WORLD_SIZE",
        "srun" => "SLURM_STEP_NUM_TASKS",
        _ => "WORLD_SIZE",
    }
}

/// Names this rank in an error that names none, as the other ranks will.
fn attributed(error: Error, rank: usize) -> Error {
    let message = error.to_string();
    if error.kind() == ErrorKind::Peer || message.starts_with("rank") {
        return error;
    }
    Error::new(error.kind(), format!("rank {rank}: {message}"))
}
