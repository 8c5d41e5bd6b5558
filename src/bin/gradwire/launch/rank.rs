//! A process that the supervisor started. Its standard input is a socket to the supervisor, which
//! carries its last words one way, and closes when the supervisor dies.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, OnceLock};

use gradwire::comm::{Communicator, Config, UniqueId};

use super::outcome::Report;
use super::{Failure, RANK_VARIABLE};

/// The first panic's place and message.
static PANIC: OnceLock<String> = OnceLock::new();

pub(super) fn run(
    ranks: usize,
    config: &Config,
    job: impl FnOnce(&mut Communicator) -> gradwire::Result<()>,
) -> Result<(), Failure> {
    let Some(((rank, id), supervisor)) = identity().zip(supervisor_socket()) else {
        let message = format!("{RANK_VARIABLE} is for gradwire's own use: unset it");
        return Err(Failure { status: 2, message });
    };
    let supervisor = Arc::new(supervisor);
    record_panics();
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        die_with(Arc::clone(&supervisor))?;
        let mut comm = Communicator::join(&id, rank, ranks, config)?;
        job(&mut comm).inspect_err(|error| comm.abort(error))
    }));
    let report = match outcome {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(error)) => Report::Error(error),
        Err(_) => Report::Panic(PANIC.get().cloned().unwrap_or_default()),
    };
    // If the supervisor has gone, there is nobody left to tell.
    let _ = (&*supervisor).write_all(report.encode().as_bytes());
    std::process::exit(1)
}

fn identity() -> Option<(usize, UniqueId)> {
    let value = std::env::var(RANK_VARIABLE).ok()?;
    let (rank, id) = value.split_once(':')?;
    Some((rank.parse().ok()?, id.parse().ok()?))
}

fn supervisor_socket() -> Option<UnixStream> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().ok()?);
    socket.local_addr().is_ok().then_some(socket)
}

fn die_with(supervisor: Arc<UnixStream>) -> gradwire::Result<()> {
    // This reaches even a stopped rank. The thread covers other systems, and a supervisor that
    // died before now.
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
    let watch = move || {
        let _ = (&*supervisor).read_to_end(&mut Vec::new());
        signal_hook::low_level::exit(1)
    };
    std::thread::Builder::new().name("supervisor".into()).spawn(watch).map(drop).map_err(|error| {
        gradwire::Error::new(
            gradwire::ErrorKind::Runtime,
            format!("cannot start a thread: {error}"),
        )
    })
}

/// Keeps a panic's message for the supervisor to print, unless a backtrace is wanted too.
fn record_panics() {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        PANIC.get_or_init(|| info.to_string().replacen('\n', " ", 1));
        if std::env::var_os("RUST_BACKTRACE").is_some_and(|value| value != "0") {
            print(info);
        }
    }));
}
