//! Local sockets that hand a file to processes of the same user.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

/// 128 bits from the system's generator.
pub(crate) fn random_name() -> io::Result<u128> {
    let mut bytes = [0; 16];
    File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(u128::from_le_bytes(bytes))
}

/// An abstract address, which leaves nothing in the file system.
#[cfg(target_os = "linux")]
fn address(name: u128) -> io::Result<SocketAddr> {
    use std::os::linux::net::SocketAddrExt;
    SocketAddr::from_abstract_name(format!("gradwire-{name:032x}"))
}

#[cfg(not(target_os = "linux"))]
fn address(name: u128) -> io::Result<SocketAddr> {
    // Not the user's temporary folder: an address holds only about 100 bytes.
    SocketAddr::from_pathname(format!("/tmp/gradwire-{name:032x}"))
}

/// A listening socket that never blocks.
pub(crate) struct Listener(UnixListener);

impl Listener {
    pub fn bind(name: u128) -> io::Result<Self> {
        let listener = Self(UnixListener::bind_addr(&address(name)?)?);
        listener.0.set_nonblocking(true)?;
        Ok(listener)
    }

    /// The next connection, if one is waiting.
    pub fn accept(&self) -> io::Result<Option<UnixStream>> {
        use io::ErrorKind::{ConnectionAborted, WouldBlock};
        match self.0.accept() {
            Ok((stream, _)) => Ok(Some(stream)),
            Err(error) if matches!(error.kind(), WouldBlock | ConnectionAborted) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some(path) = self.0.local_addr().ok().as_ref().and_then(SocketAddr::as_pathname) {
            let _ = std::fs::remove_file(path);
        }
    }
}

/// Connects, if anything listens yet.
pub(crate) fn connect(name: u128) -> io::Result<Option<UnixStream>> {
    use io::ErrorKind::{ConnectionRefused, Interrupted, NotFound};
    match UnixStream::connect_addr(&address(name)?) {
        Ok(stream) => Ok(Some(stream)),
        Err(error) if matches!(error.kind(), ConnectionRefused | NotFound | Interrupted) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// Whether the other end belongs to this process's user.
#[cfg(target_os = "linux")]
pub(crate) fn is_same_user(stream: &UnixStream) -> bool {
    use std::os::fd::AsRawFd;
    let mut peer = libc::ucred { pid: 0, uid: libc::uid_t::MAX, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // Not through rustix, whose process id cannot be the 0 that a peer in another namespace has.
    // SAFETY: the descriptor is open, and `len` is the size of `peer`.
    let status = unsafe {
        let value = (&raw mut peer).cast();
        libc::getsockopt(stream.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut len)
    };
    status == 0 && peer.uid == rustix::process::geteuid().as_raw()
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn is_same_user(stream: &UnixStream) -> bool {
    use std::os::fd::AsRawFd;
    let (mut user, mut group) = (0, 0);
    // SAFETY: the descriptor is open, and both pointers are to live integers.
    let status = unsafe { libc::getpeereid(stream.as_raw_fd(), &mut user, &mut group) };
    status == 0 && user == rustix::process::geteuid().as_raw()
}

pub(crate) fn send_file(stream: &UnixStream, file: BorrowedFd<'_>) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    let flags = SendFlags::NOSIGNAL;
    #[cfg(not(target_os = "linux"))]
    let flags = SendFlags::empty();
    let files = [file];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    rustix::net::sendmsg(stream, &[IoSlice::new(&[0])], &mut control, flags)?;
    Ok(())
}

pub(crate) fn receive_file(stream: &UnixStream) -> io::Result<File> {
    #[cfg(target_os = "linux")]
    let flags = RecvFlags::CMSG_CLOEXEC;
    #[cfg(not(target_os = "linux"))]
    let flags = RecvFlags::empty();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(stream, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    let file = file.ok_or(io::ErrorKind::UnexpectedEof)?;
    #[cfg(not(target_os = "linux"))]
    rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::CLOEXEC)?;
    Ok(file.into())
}
