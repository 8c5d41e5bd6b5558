//! TCP sockets that never block.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketType, sockopt};

/// Room for every rank of the largest group to call at once.
const BACKLOG: i32 = 1024;

fn socket_for(address: SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    #[cfg(target_os = "linux")]
    let socket = net::socket_with(family, SocketType::STREAM, net::SocketFlags::CLOEXEC, None)?;
    #[cfg(not(target_os = "linux"))]
    let socket = net::socket(family, SocketType::STREAM, None)?;
    #[cfg(not(target_os = "linux"))]
    rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC)?;
    #[cfg(target_vendor = "apple")]
    sockopt::set_socket_nosigpipe(&socket, true)?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    Ok(socket)
}

pub(crate) fn listen_at(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = socket_for(address)?;
    // The connections of an earlier job do not hold the port. A listener still does.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    net::bind(&socket, &address)?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

/// Listens at every address of this host, whatever its own name resolves to.
pub(crate) fn listen(port: u16) -> io::Result<TcpListener> {
    listen_at((Ipv6Addr::UNSPECIFIED, port).into())
        .or_else(|_| listen_at((Ipv4Addr::UNSPECIFIED, port).into()))
}

/// Starts to connect. If that fails later, a read says so.
pub(crate) fn dial(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = socket_for(address)?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(socket.into()),
        Err(error) => Err(error.into()),
    }
}

/// Sleeps until one of the sockets can be read, or written if its flag says so, for at most
/// `limit`. It may return early for no reason.
pub(crate) fn wait<'a>(sockets: impl Iterator<Item = (BorrowedFd<'a>, bool)>, limit: Duration) {
    let interest = |(socket, writing)| {
        let flags = if writing { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        PollFd::from_borrowed_fd(socket, flags)
    };
    let limit = Timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos() as _ };
    // A signal means the same to the caller as a time-out: look again.
    let _ = rustix::event::poll(&mut Vec::from_iter(sockets.map(interest)), Some(&limit));
}
