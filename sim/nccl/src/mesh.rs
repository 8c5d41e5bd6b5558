//! A socket between each pair of ranks. The sockets have names in `/tmp` while the ranks meet, so
//! they reach across network namespaces.
//!
//! As with NCCL on one host, nothing tells a rank that its peer has gone: it waits until it is
//! aborted.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

use crate::error::{Result, refusal};
use crate::sys::{ncclInternalError, ncclSystemError};

/// How long a wait goes without looking at the abort flag.
const NAP_MS: i32 = 5;
/// A message starts with its length.
const HEADER: usize = size_of::<usize>();

/// By rank, with none for this one.
pub struct Mesh(Vec<Option<UnixStream>>);

/// Sleeps a moment, and fails if the communicator is aborted.
pub fn nap(aborted: &AtomicBool) -> Result<()> {
    thread::sleep(Duration::from_millis(NAP_MS as u64));
    check(aborted)
}

fn check(aborted: &AtomicBool) -> Result<()> {
    if aborted.load(Ordering::SeqCst) { Err(ncclInternalError) } else { Ok(()) }
}

fn system(error: io::Error) -> u32 {
    refusal(ncclSystemError, &format!("a socket failed: {error}"))
}

impl Mesh {
    /// Each rank calls those below it, and answers those above.
    pub fn connect(name: u64, rank: usize, size: usize, aborted: &AtomicBool) -> Result<Self> {
        let path = |rank| format!("/tmp/gradwire-sim-nccl-{name:016x}-{rank}");
        let retry = |attempt: &dyn Fn() -> io::Result<UnixStream>| loop {
            match attempt() {
                Ok(socket) => break socket.set_nonblocking(true).map(|()| socket).map_err(system),
                Err(_) => nap(aborted)?,
            }
        };
        let listener = UnixListener::bind(path(rank)).map_err(system)?;
        let meet = || {
            listener.set_nonblocking(true).map_err(system)?;
            let mut sockets: Vec<_> = (0..size).map(|_| None).collect();
            for other in (0..size).filter(|&other| other != rank) {
                let socket = retry(&|| match other < rank {
                    true => UnixStream::connect(path(other)),
                    false => listener.accept().map(|(socket, _)| socket),
                })?;
                let mut hello = [Transfer::new(&socket, &rank.to_ne_bytes())];
                finish(&mut hello, aborted)?;
                let peer = usize::from_ne_bytes(*hello[0].received().first_chunk().unwrap());
                let differs = || crate::error::misuse("ranks differ on the communicator's size");
                *sockets.get_mut(peer).ok_or_else(differs)? = Some(socket);
            }
            Ok(Self(sockets))
        };
        let mesh = meet();
        let _ = fs::remove_file(path(rank));
        mesh
    }

    /// Sends each rank its message, if it has one, and puts that rank's own in its place.
    pub fn swap(&self, messages: &mut [Option<Vec<u8>>], aborted: &AtomicBool) -> Result<()> {
        let pairs = messages.iter_mut().zip(&self.0);
        let (places, mut transfers): (Vec<_>, Vec<_>) = pairs
            .filter_map(|(message, socket)| Some((message.as_mut()?, socket.as_ref()?)))
            .map(|(message, socket)| {
                let transfer = Transfer::new(socket, message);
                (message, transfer)
            })
            .unzip();
        finish(&mut transfers, aborted)?;
        for (place, transfer) in places.into_iter().zip(transfers) {
            *place = transfer.received().to_vec();
        }
        Ok(())
    }

    /// Says that this rank sends no more, and waits until every other has said so or gone.
    pub fn part(&self, aborted: &AtomicBool) -> Result<()> {
        for socket in self.0.iter().flatten() {
            let _ = socket.shutdown(std::net::Shutdown::Write);
        }
        while !self.0.iter().flatten().all(|socket| shows(socket, libc::POLLRDHUP)) {
            nap(aborted)?;
        }
        Ok(())
    }

    /// Lets the peers see that this rank has gone.
    pub fn close(&self) {
        for socket in self.0.iter().flatten() {
            let _ = socket.shutdown(std::net::Shutdown::Both);
        }
    }

    /// A rank that has died or aborted.
    pub fn lost(&self) -> Option<usize> {
        self.0.iter().position(|socket| socket.as_ref().is_some_and(|s| shows(s, libc::POLLHUP)))
    }
}

/// One message each way.
struct Transfer<'a> {
    socket: &'a UnixStream,
    outgoing: Vec<u8>,
    sent: usize,
    incoming: Vec<u8>,
}

impl<'a> Transfer<'a> {
    fn new(socket: &'a UnixStream, message: &[u8]) -> Self {
        let outgoing = [&message.len().to_ne_bytes(), message].concat();
        Self { socket, outgoing, sent: 0, incoming: Vec::new() }
    }

    fn received(&self) -> &[u8] {
        &self.incoming[HEADER..]
    }

    fn missing(&self) -> usize {
        let body = self.incoming.first_chunk().map_or(0, |header| usize::from_ne_bytes(*header));
        HEADER + body - self.incoming.len()
    }

    /// Moves what it can at once, and gives the events that it then waits for.
    fn advance(&mut self) -> io::Result<i16> {
        let mut events = 0;
        while self.sent < self.outgoing.len() && events == 0 {
            match self.socket.write(&self.outgoing[self.sent..]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => events = libc::POLLOUT,
                written => self.sent += written?,
            }
        }
        while self.missing() > 0 {
            match self.socket.take(self.missing() as u64).read_to_end(&mut self.incoming) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return Ok(events | libc::POLLIN);
                }
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                read => drop(read?),
            }
        }
        Ok(events)
    }
}

fn finish(transfers: &mut [Transfer<'_>], aborted: &AtomicBool) -> Result<()> {
    loop {
        check(aborted)?;
        let (mut waits, mut lost) = (Vec::new(), false);
        for transfer in &mut *transfers {
            match transfer.advance() {
                Ok(0) => {}
                Ok(events) => waits.push(wait(transfer.socket, events)),
                Err(_) => lost = true,
            }
        }
        if waits.is_empty() && !lost {
            return Ok(());
        }
        poll(&mut waits, NAP_MS);
    }
}

fn wait(socket: &UnixStream, events: i16) -> libc::pollfd {
    libc::pollfd { fd: socket.as_raw_fd(), events, revents: 0 }
}

fn poll(waits: &mut [libc::pollfd], milliseconds: i32) {
    // SAFETY: this is the slice's length.
    unsafe { libc::poll(waits.as_mut_ptr(), waits.len() as libc::nfds_t, milliseconds) };
}

fn shows(socket: &UnixStream, event: i16) -> bool {
    let mut waits = [wait(socket, event)];
    poll(&mut waits, 0);
    waits[0].revents & event != 0
}
