//! Forming the group. With `--ranks N`, one process supervises N copies of itself, and reports why
//! they ended. Under torchrun, mpirun or srun, each process joins the launcher's group.

mod lookout;
mod outcome;
mod outside;
mod rank;
pub mod signals;
mod supervisor;

use gradwire::ErrorKind;
use gradwire::comm::{self, Communicator, Launcher};

pub use signals::{Saves, handle_signals};

/// Holds a rank's number and its group's id, as `RANK:ID`.
const RANK_VARIABLE: &str = "GRADWIRE_LAUNCHED_RANK";

/// Why the command failed, and the status that it should exit with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub status: u8,
    pub message: String,
}

impl Failure {
    fn runtime(message: String) -> Self {
        Self { status: 1, message }
    }
}

impl From<gradwire::Error> for Failure {
    fn from(error: gradwire::Error) -> Self {
        let status = if error.kind() == ErrorKind::Input { 2 } else { 1 };
        Self { status, message: error.to_string() }
    }
}

/// Whether a supervisor started this process.
pub fn is_rank() -> bool {
    std::env::var_os(RANK_VARIABLE).is_some()
}

/// The launcher that started this process as one of several. One that starts a single process
/// only lends it a host, on which `--ranks` works as ever.
fn launcher() -> gradwire::Result<Option<Launcher>> {
    if is_rank() {
        return Ok(None);
    }
    Ok(Launcher::detect()?.filter(|launcher| launcher.size() > 1))
}

/// This process's rank in the group of torchrun, mpirun or srun, if it is in one.
pub fn outside_rank() -> Option<usize> {
    launcher().ok().flatten().map(|launcher| launcher.rank())
}

/// Runs `job` on every rank, and returns the root cause if any fails.
///
/// A single rank runs here, and so does a launcher's. For more, this process starts copies of itself
/// with the same arguments, which must reach this same call. In those it returns only on success.
pub fn run(
    ranks: Option<usize>,
    config: &comm::Config,
    job: impl FnOnce(&mut Communicator) -> gradwire::Result<()>,
) -> Result<(), Failure> {
    if let Some(launcher) = launcher()? {
        return outside::run(&launcher, ranks, config, job).and_then(|()| signals::stopped());
    }
    let ranks = ranks.unwrap_or(1);
    if !(1..=comm::MAX_RANKS).contains(&ranks) {
        let message = format!("--ranks must be from 1 to {}, not {ranks}", comm::MAX_RANKS);
        return Err(Failure { status: 2, message });
    }
    if ranks == 1 {
        job(&mut Communicator::local_group(1, config)?[0])?;
        signals::stopped()
    } else if is_rank() {
        rank::run(ranks, config, job)
    } else {
        signals::deferred(|| supervisor::run(ranks))
    }
}
