//! The control link of one rank: a thread that serves its sockets, and the waits on what comes.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::ANSWER;
use super::ledger::{Ledger, PULSE, Turn};
use super::link::Link;
use super::message::{Message, Topic};
use crate::comm::shm::{TICK, Watch};
use crate::sys::tcp;
use crate::{Error, Result};

/// How long to wait for the other end to close too. A socket that is closed sooner may throw away
/// its last words.
const FAREWELL: Duration = Duration::from_millis(500);

pub(super) struct Control {
    rank: usize,
    ledger: Mutex<Ledger>,
    changed: Condvar,
    /// A byte here wakes the thread, and the end of them closes the links.
    bell: UnixStream,
}

/// Ends the thread when a rank's last lane goes.
pub(super) struct Attendant {
    pub control: Arc<Control>,
    /// Wrapped only so that a communicator stays unwind-safe.
    thread: AssertUnwindSafe<Option<JoinHandle<()>>>,
    pid: u32,
}

impl Attendant {
    pub fn start(rank: usize, ledger: Ledger) -> Result<Self> {
        let start = || {
            let (bell, ear) = UnixStream::pair()?;
            bell.set_nonblocking(true)?;
            ear.set_nonblocking(true)?;
            let (ledger, changed) = (Mutex::new(ledger), Condvar::new());
            let control = Arc::new(Control { rank, ledger, changed, bell });
            let served = Arc::clone(&control);
            let thread = std::thread::Builder::new().name("gradwire-link".into());
            let thread = AssertUnwindSafe(Some(thread.spawn(move || served.serve(ear))?));
            std::io::Result::Ok(Self { control, thread, pid: std::process::id() })
        };
        start().map_err(|error| Error::runtime(format!("cannot start the control link: {error}")))
    }

    /// A forked child has no thread, and does not speak for the rank.
    pub fn is_forked(&self) -> bool {
        self.pid != std::process::id()
    }
}

impl Drop for Attendant {
    fn drop(&mut self) {
        match self.thread.take() {
            Some(thread) if !self.is_forked() => {
                self.control.close();
                let _ = thread.join();
            }
            thread => std::mem::forget(thread),
        }
    }
}

impl Control {
    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn close(&self) {
        // It fails only if this has been done before.
        let _ = self.bell.shutdown(std::net::Shutdown::Write);
    }

    fn serve(&self, mut ear: UnixStream) {
        let (mut pulsed, mut closing) = (Instant::now(), None);
        loop {
            if closing.is_none() && matches!(ear.read(&mut [0; 64]), Ok(0)) {
                closing = Some(Instant::now());
            }
            let mut ledger = self.ledger();
            ledger.serve();
            self.changed.notify_all();
            if let Some(since) = closing {
                ledger.links.iter().flatten().for_each(Link::hang_up);
                if since.elapsed() > FAREWELL || ledger.links.iter().all(Option::is_none) {
                    return ledger.links.fill_with(|| None);
                }
            } else if pulsed.elapsed() >= PULSE {
                pulsed = Instant::now();
                ledger.say(Message::new(Topic::Pulse, self.rank));
            }
            let links = ledger.links.iter().flatten();
            let links = Vec::from_iter(links.map(|it| (Arc::clone(&it.stream), it.is_sending())));
            drop(ledger);
            let sockets = links.iter().map(|(stream, sending)| (stream.as_fd(), *sending));
            tcp::wait(sockets.chain(closing.is_none().then(|| (ear.as_fd(), false))), TICK);
        }
    }

    /// Changes the ledger, and has the thread send what the sockets would not take at once.
    fn update<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let mut ledger = self.ledger();
        let value = change(&mut ledger);
        if ledger.links.iter().flatten().any(Link::is_sending) {
            // A full socket has rung already.
            let _ = (&self.bell).write(&[0]);
        }
        value
    }

    pub fn report(&self, topic: Topic, lane: u64, stage: u64) {
        self.update(|it| it.say(Message { lane, stage, ..Message::new(topic, self.rank) }));
    }

    pub fn post(&self, turn: Turn, to: usize, body: Vec<u8>) {
        let (from, lane, stage) = (self.rank, turn.lane, turn.entered());
        self.update(|it| it.say(Message { topic: Topic::Mail, from, to, lane, stage, body }));
    }

    /// Fails the group, and returns its first failure, which may be the cause of this one.
    pub fn fail(&self, error: &Error) -> Error {
        let first = self.update(|ledger| {
            ledger.fail(error.clone());
            ledger.failure.clone()
        });
        self.changed.notify_all();
        first.unwrap_or_else(|| error.clone())
    }

    /// Returns the group's failure, and fails it if a rank has gone without finishing this call.
    pub fn check(&self, turn: Turn) -> Result<()> {
        let mut ledger = self.ledger();
        let error = ledger.failure.clone().or_else(|| ledger.lost(turn));
        drop(ledger);
        error.map_or(Ok(()), |error| Err(self.fail(&error)))
    }

    /// Ends a wait if the group has failed, a rank that is needed has gone, or time is up.
    pub fn look_round(&self, turn: Turn, watch: &mut Watch, timeout: Duration) -> Result<()> {
        self.check(turn)?;
        match watch.tick() {
            Some(elapsed) if elapsed >= timeout => Err(self.time_out(turn.lane, timeout)),
            _ => Ok(()),
        }
    }

    /// Fails the group, with the ranks to blame as rank 0 sees them, or with rank 0 if it is silent.
    pub fn time_out(&self, lane: u64, timeout: Duration) -> Error {
        self.update(|it| it.say(Message { lane, ..Message::stalled(self.rank, timeout) }));
        drop(self.changed.wait_timeout_while(self.ledger(), ANSWER, |it| it.failure.is_none()));
        let silence = self.ledger().silence_error(timeout, &[0]);
        self.fail(&silence)
    }

    /// Gives the link a moment to bring the cause of an error, and fails the group with either.
    pub fn explain(&self, turn: Turn, error: &Error) -> Error {
        let unexplained = |it: &mut Ledger| it.failure.is_none() && it.lost(turn).is_none();
        drop(self.changed.wait_timeout_while(self.ledger(), ANSWER, unexplained));
        self.check(turn).err().unwrap_or_else(|| self.fail(error))
    }

    /// Sleeps until `ready` gives a value.
    pub fn wait<T>(
        &self,
        turn: Turn,
        timeout: Duration,
        mut ready: impl FnMut(&mut Ledger) -> Option<T>,
    ) -> Result<T> {
        let mut watch = Watch::start();
        loop {
            let mut ledger = self.ledger();
            let mut value = ready(&mut ledger);
            if value.is_none() && ledger.failure.is_none() {
                let woken = self.changed.wait_timeout(ledger, TICK);
                ledger = woken.unwrap_or_else(PoisonError::into_inner).0;
                value = ready(&mut ledger);
            }
            drop(ledger);
            match value {
                Some(value) => return Ok(value),
                None => self.look_round(turn, &mut watch, timeout)?,
            }
        }
    }
}

#[cfg(feature = "cuda")]
impl crate::comm::shm::OtherHosts for Control {
    fn pulses(&self) -> Vec<u32> {
        self.ledger().pulses()
    }

    fn death(&self) -> Option<Error> {
        self.ledger().death()
    }

    fn tell(&self, failure: &Error) {
        self.fail(failure);
    }
}
