//! A process that the supervisor started. Its standard input is a socket to the supervisor, which
//! carries its last words one way and the supervisor's signal the other, and closes when the
//! supervisor dies.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Once, OnceLock};

use gradwire::comm::{Communicator, Config, UniqueId};

use super::outcome::Report;
use super::{Failure, RANK_VARIABLE, signals};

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
    record_panics();
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        follow(supervisor)?;
        let mut comm = Communicator::join(&id, rank, ranks, config)?;
        job(&mut comm).inspect_err(|error| comm.abort(error))
    }));
    let report = match outcome {
        Ok(Ok(())) => match signals::stopped() {
            Ok(()) => return Ok(()),
            Err(failure) => Report::Interrupted(failure),
        },
        Ok(Err(error)) => Report::Error(error),
        Err(_) => Report::Panic(PANIC.get().cloned().unwrap_or_default()),
    };
    tell(&report);
    std::process::exit(1)
}

/// Ends this process at once, whatever its other threads are doing.
pub(super) fn end_interrupted(failure: Failure) -> ! {
    tell(&Report::Interrupted(failure));
    signal_hook::low_level::exit(1)
}

/// Only the first report is sent. If the supervisor has gone, there is nobody left to tell.
fn tell(report: &Report) {
    static TOLD: Once = Once::new();
    let send = || supervisor_socket()?.write_all(report.encode().as_bytes()).ok();
    TOLD.call_once(|| _ = send());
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

/// From now on this process shares the supervisor's signal, and its death.
fn follow(mut supervisor: UnixStream) -> gradwire::Result<()> {
    // This reaches even a stopped rank. The thread covers other systems, and a supervisor that
    // died before now.
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
    let watch = move || {
        let mut signal = [0];
        while supervisor.read_exact(&mut signal).is_ok() {
            // A signal to the whole group has come here already, and must not count twice.
            if !signals::is_stopping() {
                let _ = signal_hook::low_level::raise(signal[0].into());
            }
        }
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
