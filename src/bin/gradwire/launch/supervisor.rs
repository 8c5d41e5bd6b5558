//! Starts the ranks, watches them, and ends them all when one fails.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use gradwire::comm::UniqueId;

use super::outcome::{Ending, Report, root_cause};
use super::{Failure, RANK_VARIABLE, signals};

const POLL: Duration = Duration::from_millis(10);
/// How long the others get after a rank's error, to show whether it is theirs too.
const GRACE: Duration = Duration::from_millis(1500);
/// How long they get after a crash. A signal to the whole group reaches this process within it.
const CRASH_GRACE: Duration = Duration::from_millis(100);
/// How long they get after either, if they have a profile to write once they learn of it.
const PROFILE_GRACE: Duration = Duration::from_millis(3500);

pub(super) fn run(size: usize) -> Result<(), Failure> {
    let id = UniqueId::generate()?;
    let mut ranks = Vec::new();
    for rank in 0..size {
        ranks.push(Rank::start(rank, &id).map_err(|error| {
            Failure::runtime(format!("cannot start rank {rank} of {size}: {error}"))
        })?);
    }
    let (mut failed_at, mut passed_on) = (None, None);
    loop {
        if let Some(signal) = signals::first().filter(|_| passed_on.is_none()) {
            ranks.iter_mut().for_each(|rank| rank.pass_on(signal));
            passed_on = Some(signal);
        }
        for (number, rank) in ranks.iter_mut().enumerate() {
            rank.poll().map_err(|error| {
                Failure::runtime(format!("cannot watch rank {number}: {error}"))
            })?;
        }
        let endings: Vec<_> = ranks.iter().map(|rank| (rank.child.id(), rank.ending())).collect();
        let any = |test: fn(&Ending) -> bool| endings.iter().any(|(_, ending)| test(ending));
        if any(|ending| !matches!(ending, Ending::Running | Ending::Succeeded)) {
            failed_at.get_or_insert_with(Instant::now);
        }
        let crashed = any(|ending| matches!(ending, Ending::Crashed(_)));
        let is_running = any(|ending| matches!(ending, Ending::Running));
        let over = match failed_at {
            Some(time) if is_running && signals::saves().profile => time.elapsed() > PROFILE_GRACE,
            Some(time) if crashed => time.elapsed() > CRASH_GRACE,
            Some(time) if time.elapsed() > GRACE => true,
            _ => !is_running,
        };
        if over || signals::arrived() {
            // All are killed before any is waited for, so that they free their memory together.
            ranks.iter_mut().for_each(Rank::kill);
            // A signal to the whole group kills a rank that has yet to set up its handlers.
            let killed = |signal: &i32| ranks.iter().any(|rank| rank.signal() == Some(*signal));
            if let Some(signal) = signals::first().filter(killed) {
                return Err(signals::failure(signal));
            }
            return root_cause(&endings).map_or(Ok(()), Err);
        }
        std::thread::sleep(POLL);
    }
}

/// A rank's process, which does not outlive this value.
struct Rank {
    child: Child,
    socket: UnixStream,
    said: Vec<u8>,
    status: Option<ExitStatus>,
}

impl Rank {
    fn start(rank: usize, id: &UniqueId) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        let child = Command::new(std::env::current_exe()?)
            .args(std::env::args_os().skip(1))
            .env(RANK_VARIABLE, format!("{rank}:{id}"))
            .stdin(OwnedFd::from(theirs))
            .spawn()?;
        Ok(Self { child, socket, said: Vec::new(), status: None })
    }

    fn poll(&mut self) -> io::Result<()> {
        self.status = self.child.try_wait()?;
        // This keeps what has come so far, and fails only because there is no more yet.
        let _ = self.socket.read_to_end(&mut self.said);
        Ok(())
    }

    fn ending(&self) -> Ending {
        self.status
            .map_or(Ending::Running, |status| Ending::new(status, Report::decode(&self.said)))
    }

    /// The signal that killed it.
    fn signal(&self) -> Option<i32> {
        self.status?.signal()
    }

    fn pass_on(&mut self, signal: i32) {
        // It fails only if the process has ended already.
        let _ = self.socket.write_all(&[signal as u8]);
    }

    fn kill(&mut self) {
        // It fails only if the process has ended already.
        let _ = self.child.kill();
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.kill();
        let _ = self.child.wait();
    }
}
