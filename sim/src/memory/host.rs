//! Host memory that kernels can reach.
//!
//! Processes that map one file must keep one ledger for it. The first makes the ledger and listens
//! on an abstract socket that is named after the file, from which the others learn its process id.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::ptr::NonNull;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rustix::net::sockopt::socket_peercred;

use super::region::LEDGER;
use super::{CHUNK, Health, Mapping, Memory, Pages, Region, file, lock};
use crate::Owner;
use crate::ledger::Ledger;

/// How often, and how far apart, to ask a process that is between making a ledger and naming it.
const ATTEMPTS: usize = 5000;
const PAUSE: Duration = Duration::from_millis(1);

/// Bytes of the host that devices can map.
#[derive(Clone)]
pub struct HostMemory {
    address: u64,
    region: Arc<Region>,
    _beacon: Option<Arc<UnixListener>>,
}

impl HostMemory {
    /// Takes `len` bytes at `start`.
    ///
    /// # Safety
    /// They must stay valid to read and write until no device maps them, and every kernel and copy
    /// that began while one did has ended.
    pub unsafe fn new(start: *mut u8, len: usize) -> io::Result<Self> {
        let address = start.addr();
        let start = NonNull::new(start).ok_or(ErrorKind::InvalidInput)?;
        let ((file, beacon), offset) = match shared_file(address)? {
            Some((name, offset)) => (join(&name)?, offset),
            None => ((file::create(LEDGER)?, None), address % CHUNK),
        };
        // SAFETY: the caller keeps the bytes valid for as long as they are used.
        let mut region = Region::of_host(unsafe { Pages::borrowed(start, len) }, len);
        region.ledger = Ledger::new(file, offset..offset + len)?.into();
        Ok(Self {
            address: address as u64,
            region: Arc::new(region),
            _beacon: beacon.map(Arc::new),
        })
    }
}

impl Memory {
    /// Maps host memory at the address that it has on the host, and gives that.
    pub fn map_host(&self, host: &HostMemory) -> u64 {
        let (base, region) = (host.address, host.region.clone());
        let mapping = Mapping { base, region, owner: Some(Owner::Host), health: Health::Sound };
        lock(&self.space).mappings.insert(base, mapping);
        base
    }

    /// Unmaps the host memory that starts at `address`. Gives false if there is none.
    pub fn unmap_host(&self, address: u64) -> bool {
        lock(&self.space).remove(address, |owner| owner == Some(Owner::Host)).is_some()
    }
}

/// A name for the file whose shared mapping holds an address, and the offset in that file.
fn shared_file(address: usize) -> io::Result<Option<(String, usize)>> {
    let hex = |digits| usize::from_str_radix(digits, 16).ok();
    let maps = fs::read("/proc/self/maps")?;
    Ok(String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let fields: Vec<_> = line.splitn(6, ' ').collect();
        let [range, access, offset, device, inode, ..] = fields[..] else { return None };
        let (start, end) = range.split_once('-')?;
        let (start, end, offset) = (hex(start)?, hex(end)?, hex(offset)?);
        let found = access.ends_with('s') && (start..end).contains(&address);
        found.then(|| (format!("{LEDGER}-{device}-{inode}"), offset + address - start))
    }))
}

/// Opens the ledger of that name, or makes it along with the socket that leads others to it.
fn join(name: &str) -> io::Result<(File, Option<UnixListener>)> {
    let address = SocketAddr::from_abstract_name(format!("gradwire-sim-{name}"))?;
    for _ in 0..ATTEMPTS {
        match UnixListener::bind_addr(&address) {
            Ok(beacon) => return Ok((file::create(name)?, Some(beacon))),
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            Err(error) => return Err(error),
        }
        let found = UnixStream::connect_addr(&address).and_then(|stream| {
            file::find(socket_peercred(&stream)?.pid.as_raw_nonzero().get() as u32, name)
        });
        match found {
            Ok(file) => return Ok((file, None)),
            Err(_) => thread::sleep(PAUSE),
        }
    }
    Err(io::Error::new(ErrorKind::TimedOut, "the process that shares this memory is out of reach"))
}
