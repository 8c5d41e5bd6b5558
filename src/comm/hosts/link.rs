//! One TCP connection, which carries messages and never blocks.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use super::message::{Garbled, HEADER_BYTES, Message};

/// The longest body from a caller that has yet to show that it belongs to the job.
const STRANGER_LIMIT: usize = 4 << 10;
const MEMBER_LIMIT: usize = 4 << 20;

pub(super) struct Link {
    /// Shared, so that a thread can sleep on it while others send.
    pub stream: Arc<TcpStream>,
    /// When bytes last came.
    pub heard: Instant,
    limit: usize,
    inbound: Vec<u8>,
    outbound: VecDeque<u8>,
}

impl Link {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        let (inbound, outbound) = Default::default();
        let (stream, heard) = (Arc::new(stream), Instant::now());
        Ok(Self { stream, heard, limit: STRANGER_LIMIT, inbound, outbound })
    }

    pub fn trust(&mut self) {
        self.limit = MEMBER_LIMIT;
    }

    /// Sends what the socket takes now, and keeps the rest for [`Self::flush`].
    pub fn send(&mut self, message: &Message) {
        message.encode(&mut self.outbound);
        self.flush();
    }

    pub fn flush(&mut self) {
        while self.is_sending() {
            match (&*self.stream).write(self.outbound.as_slices().0) {
                Ok(len) => drop(self.outbound.drain(..len)),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                // Reading reports the loss, after the other end's last words.
                Err(_) => self.outbound.clear(),
            }
        }
    }

    pub fn is_sending(&self) -> bool {
        !self.outbound.is_empty()
    }

    /// What to sleep on until there is work here.
    pub fn interest(&self) -> (BorrowedFd<'_>, bool) {
        (self.stream.as_fd(), self.is_sending())
    }

    /// Tells the other end that no more will come, once all has been sent.
    pub fn hang_up(&self) {
        if !self.is_sending() {
            // It fails only if the connection has ended already.
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }

    /// The next message, if it has come. An error means that no more will.
    pub fn receive(&mut self) -> io::Result<Option<Message>> {
        let mut piece = [0; 16 << 10];
        loop {
            match Message::decode(&self.inbound, self.limit) {
                Ok(None) => {}
                Ok(Some(message)) => {
                    self.inbound.drain(..HEADER_BYTES + message.body.len());
                    return Ok(Some(message));
                }
                Err(Garbled) => return Err(ErrorKind::InvalidData.into()),
            }
            match (&*self.stream).read(&mut piece) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(len) => {
                    self.inbound.extend_from_slice(&piece[..len]);
                    self.heard = Instant::now();
                }
                Err(error) => match error.kind() {
                    ErrorKind::Interrupted => {}
                    // Some systems say the second while they are still connecting.
                    ErrorKind::WouldBlock | ErrorKind::NotConnected => return Ok(None),
                    _ => return Err(error),
                },
            }
        }
    }
}
