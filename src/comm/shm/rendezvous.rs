//! How ranks find each other. Rank 0 listens on a local socket named by the group's id, and hands
//! the shared file to each process of the same user that connects. The rest happens in that file.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::group::{FIRST_LANE, Group};
use super::lane::Lane;
use super::wait::{Watch, timeout_error};
use super::{memory_error, peer_error};
use crate::comm::UniqueId;
use crate::error::ensure;
use crate::sys::shared::SharedFile;
use crate::sys::socket::{self, Listener};
use crate::{Error, Result};

/// How often to look for the other side.
const POLL: Duration = Duration::from_millis(2);
/// How long rank 0 still answers after a failure, so that ranks on their way learn its cause.
const LINGER: Duration = Duration::from_secs(1);

/// Called while a rank waits for the others, and ends that wait with its error.
type Look<'a> = &'a dyn Fn() -> Result<()>;

/// `names` has each rank's number among the ranks of all hosts.
pub(in crate::comm) fn join(
    id: &UniqueId,
    rank: usize,
    names: &[usize],
    timeout: Duration,
    look: Look,
) -> Result<Lane> {
    let group = match rank {
        0 => Group::create(names)?,
        _ => Group::enter(fetch_file(id, names[0], timeout, look)?, rank, names)?,
    };
    let mut lane = Lane::open(Arc::new(group), FIRST_LANE, timeout)?;
    if rank == 0 {
        serve_file(id, &lane, look).inspect_err(|error| lane.abort(error))?;
    }
    lane.barrier()?;
    lane.waited = Duration::ZERO;
    Ok(lane)
}

pub(in crate::comm) fn local_group(size: usize, timeout: Duration) -> Result<Vec<Lane>> {
    let names = &Vec::from_iter(0..size);
    let mut groups = vec![Group::create(names)?];
    for rank in 1..size {
        groups.push(Group::enter(groups[0].file.share(), rank, names)?);
    }
    groups.into_iter().map(|group| Lane::open(Arc::new(group), FIRST_LANE, timeout)).collect()
}

fn socket_error(id: &UniqueId, error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::AddrInUse => Error::input(format!(
            "group {id} already has a rank 0: give each member its own rank, and each group its \
             own id"
        )),
        _ => Error::runtime(format!("cannot use the socket of group {id}: {error}")),
    }
}

/// Hands out the file until every rank has joined.
fn serve_file(id: &UniqueId, lane: &Lane, look: Look) -> Result<()> {
    let listener = Listener::bind(id.key).map_err(|error| socket_error(id, error))?;
    let mut watch = Watch::start();
    let mut failed_at = None;
    while (0..lane.size()).any(|rank| lane.group.pid(rank).is_none()) {
        look()?;
        if let Err(error) = lane.look_round(&mut watch)
            && failed_at.get_or_insert_with(Instant::now).elapsed() > LINGER
        {
            return Err(error);
        }
        match listener.accept().map_err(|error| socket_error(id, error))? {
            // One that hangs up first was a stray, or is a rank that the timeout will name.
            Some(stream) if socket::is_same_user(&stream) => {
                let _ = socket::send_file(&stream, lane.group.file.as_fd());
            }
            Some(_) => {}
            None => std::thread::sleep(POLL),
        }
    }
    Ok(())
}

fn fetch_file(id: &UniqueId, first: usize, timeout: Duration, look: Look) -> Result<SharedFile> {
    let mut watch = Watch::start();
    let mut check_time = || match watch.tick() {
        Some(elapsed) if elapsed >= timeout => {
            Err(timeout_error(timeout, &[first], "open the group on this host"))
        }
        _ => look(),
    };
    let stream = loop {
        match socket::connect(id.key).map_err(|error| socket_error(id, error))? {
            Some(stream) => break stream,
            None => std::thread::sleep(POLL),
        }
        check_time()?;
    };
    ensure!(
        socket::is_same_user(&stream),
        "group {id} is another user's: run all ranks as one user"
    );
    stream.set_nonblocking(true).map_err(|error| socket_error(id, error))?;
    loop {
        match socket::receive_file(&stream) {
            Ok(file) => return SharedFile::adopt(file).map_err(memory_error),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => std::thread::sleep(POLL),
            Err(error) => {
                return Err(peer_error(format!(
                    "rank {first} died, or closed group {id}: {error}"
                )));
            }
        }
        check_time()?;
    }
}
