//! Joining a group of ranks, and its shared buffers.

use std::ffi::{c_char, c_void};

use gradwire::comm::{Algorithm, Communicator, Config, SharedBuffer, Transport, UniqueId};
use gradwire::{Error, ErrorKind, Result};

use crate::call::{Call, c_string, duration};
use crate::handle::{self, State};
use crate::status::{gw_bool, gw_status, refusal, unknown};

/// The most bytes that a group's id takes, with the zero that ends it.
pub const GW_ID_BYTES: usize = 4096;

/// How an all-reduce moves its data: a `GW_ALGORITHM_*`.
pub type gw_algorithm = i32;
/// The one predicted to be fastest.
pub const GW_ALGORITHM_AUTO: gw_algorithm = 0;
/// Each rank reduces a share and passes it round. It moves the fewest bytes.
pub const GW_ALGORITHM_RING: gw_algorithm = 1;
/// Up a binary tree and down again. It takes few steps at many ranks.
pub const GW_ALGORITHM_TREE: gw_algorithm = 2;
/// Each rank reads all the others. It suits small messages.
pub const GW_ALGORITHM_ONE_SHOT: gw_algorithm = 3;

/// What carries data between ranks: a `GW_TRANSPORT_*`.
pub type gw_transport = i32;
/// The fastest that works.
pub const GW_TRANSPORT_AUTO: gw_transport = 0;
/// One host's shared memory.
pub const GW_TRANSPORT_SHM: gw_transport = 1;
/// GPUs of one host write to each other's memory.
pub const GW_TRANSPORT_PEER: gw_transport = 2;
/// NVIDIA's library, for GPUs on any number of hosts.
pub const GW_TRANSPORT_NCCL: gw_transport = 3;
/// MPI between hosts. It needs `GW_FEATURE_MPI`.
pub const GW_TRANSPORT_MPI: gw_transport = 4;

/// One rank's lane in a group. Join a group before any other use.
#[derive(Default)]
pub struct gw_comm(Option<Communicator>);

/// Host memory that peers read in place. It may outlive its group.
#[derive(Default)]
pub struct gw_buffer(Option<SharedBuffer<u8>>);

/// A group's settings. Zeros are the defaults.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_comm_config {
    /// `sizeof(gw_comm_config)`.
    pub size: usize,
    /// The same on every rank.
    pub algorithm: gw_algorithm,
    /// The same on every rank.
    pub transport: gw_transport,
    /// How long to wait for a rank that is alive but late, or 0 for ten minutes.
    pub timeout_seconds: f64,
}

/// A lane as it is now.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_comm_info {
    /// `sizeof(gw_comm_info)`, which the caller sets.
    pub size: usize,
    /// This rank's number, from 0.
    pub rank: usize,
    /// The ranks in the group.
    pub ranks: usize,
    /// This rank's number on its host, which is the GPU for it to open.
    pub local_rank: usize,
    /// The payload that peers have taken from this rank.
    pub sent_bytes: u64,
    /// The time spent waiting for late ranks to enter calls.
    pub waited_seconds: f64,
    /// What carries the host's data, or the GPU's once a call has used one.
    pub transport: gw_transport,
    /// Why, for a person to read.
    pub reason: *const c_char,
}

size_tagged!(gw_comm_config, gw_comm_info);

impl State for gw_comm {
    const TAG: u64 = u64::from_le_bytes(*b"gw__comm");

    fn break_off(&mut self, error: &Error) {
        self.0.iter().for_each(|comm| comm.abort(error));
    }
}

impl State for gw_buffer {
    const TAG: u64 = u64::from_le_bytes(*b"gwbuffer");
}

impl gw_comm {
    pub(crate) fn joined(&mut self) -> Result<&mut Communicator> {
        let cure = "call gw_comm_join or gw_comm_join_launcher first";
        self.0.as_mut().ok_or_else(|| refusal(format!("the handle is in no group; {cure}")))
    }

    /// Runs a collective. Any failure fails the group, or the other ranks would wait for this one.
    pub(crate) fn collective(
        &mut self,
        body: impl FnOnce(&mut Communicator) -> Result<()>,
    ) -> Result<()> {
        let comm = self.joined()?;
        body(comm).inspect_err(|error| comm.abort(error))
    }

    fn join(&mut self, join: impl FnOnce() -> Result<Communicator>) -> Result<()> {
        ensure!(self.0.is_none(), "the handle is in a group already; make another");
        self.0 = Some(join()?);
        Ok(())
    }
}

const TRANSPORTS: [(gw_transport, Transport); 5] = [
    (GW_TRANSPORT_AUTO, Transport::Auto),
    (GW_TRANSPORT_SHM, Transport::Shm),
    (GW_TRANSPORT_PEER, Transport::Peer),
    (GW_TRANSPORT_NCCL, Transport::Nccl),
    (GW_TRANSPORT_MPI, Transport::Mpi),
];

fn read(call: &Call, from: *const gw_comm_config) -> Result<Config> {
    let mut config = Config::default();
    if from.is_null() {
        return Ok(config);
    }
    let it = call.read("config", from)?;
    config.algorithm = match it.algorithm {
        GW_ALGORITHM_AUTO => Algorithm::Auto,
        GW_ALGORITHM_RING => Algorithm::Ring,
        GW_ALGORITHM_TREE => Algorithm::Tree,
        GW_ALGORITHM_ONE_SHOT => Algorithm::OneShot,
        other => return Err(unknown("config.algorithm", other, "GW_ALGORITHM_*")),
    };
    let transport = TRANSPORTS.iter().find(|(code, _)| *code == it.transport);
    config.transport =
        transport.ok_or_else(|| unknown("config.transport", it.transport, "GW_TRANSPORT_*"))?.1;
    if it.timeout_seconds != 0.0 {
        config.timeout = duration("config.timeout_seconds", it.timeout_seconds)?;
    }
    Ok(config)
}

/// Makes a handle. It is never null.
#[unsafe(no_mangle)]
pub extern "C" fn gw_comm_new() -> *mut gw_comm {
    handle::new()
}

/// Leaves the group and frees the handle, or does nothing for null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_comm_free(comm: *mut gw_comm) -> gw_status {
    // SAFETY: the header's rules.
    unsafe { handle::free(comm) }
}

/// Why the handle's last call failed, or "" if it did not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_comm_error(comm: *const gw_comm) -> *const c_char {
    // SAFETY: the header's rules.
    unsafe { handle::message(comm) }
}

/// Writes a random id for one group, as a string, to the `GW_ID_BYTES` at `id`. Send it to every rank by
/// any means. With `spans_hosts`, ranks may be on several hosts, and rank 0 must be on this one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_comm_make_id(
    comm: *mut gw_comm,
    spans_hosts: gw_bool,
    id: *mut c_char,
) -> gw_status {
    enter!(comm, |_, call| {
        let (id, mut bytes) = (call.out("id", id.cast())?, [0u8; GW_ID_BYTES]);
        let made =
            if spans_hosts != 0 { UniqueId::generate_for_hosts() } else { UniqueId::generate() };
        let text = c_string(&made?.to_string()).into_bytes_with_nul();
        ensure!(text.len() <= GW_ID_BYTES, "this host has too many addresses for an id");
        bytes[..text.len()].copy_from_slice(&text);
        id.set(bytes);
        Ok(())
    })
}

/// Joins the group `id` as `rank` of `ranks`, and waits for the others. They are processes or threads of
/// one user. `config` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_comm_join(
    comm: *mut gw_comm,
    id: *const c_char,
    rank: usize,
    ranks: usize,
    config: *const gw_comm_config,
) -> gw_status {
    enter!(comm, |comm, call| {
        let (id, config) = (call.text("id", id)?.parse()?, read(call, config)?);
        comm.join(|| Communicator::join(&id, rank, ranks, &config))
    })
}

/// Joins the group of the torchrun, mpirun or srun that started this process, or else a group of one.
/// `config` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_comm_join_launcher(
    comm: *mut gw_comm,
    config: *const gw_comm_config,
) -> gw_status {
    enter!(comm, |comm, call| {
        let config = read(call, config)?;
        comm.join(|| Ok(Communicator::from_launcher(&config)?.unwrap_or_else(Communicator::single)))
    })
}

/// Makes the new handle `lane` another lane between the same ranks, for another thread. This is a
/// collective. Each lane has its own order of calls, and all fail together.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_comm_duplicate(comm: *mut gw_comm, lane: *mut gw_comm) -> gw_status {
    enter!(comm, |comm, call| {
        comm.collective(|comm| call.borrow("lane", lane, |lane| lane.join(|| comm.duplicate())))
    })
}

/// Fills in `info`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_comm_describe(
    comm: *mut gw_comm,
    info: *mut gw_comm_info,
) -> gw_status {
    enter!(comm, |comm, call| {
        let (info, comm) = (call.reply("info", info)?, comm.joined()?);
        let route = comm.route();
        let transport = TRANSPORTS.iter().find(|(_, transport)| *transport == route.transport);
        info.set(gw_comm_info {
            size: size_of::<gw_comm_info>(),
            rank: comm.rank(),
            ranks: comm.size(),
            local_rank: comm.local_rank(),
            sent_bytes: comm.sent_bytes(),
            waited_seconds: comm.waited().as_secs_f64(),
            transport: transport.map_or(GW_TRANSPORT_AUTO, |(code, _)| *code),
            reason: call.lend(&route.reason),
        });
        Ok(())
    })
}

/// Fails the group: every rank's current or next call, on every lane, returns an error with this reason.
/// To end a call that another thread is in, abort a duplicate.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_comm_abort(comm: *mut gw_comm, reason: *const c_char) -> gw_status {
    enter!(comm, |comm, call| {
        comm.joined()?.abort(&Error::new(ErrorKind::Runtime, call.text("reason", reason)?));
        Ok(())
    })
}

/// Allocates zeros, aligned to 64 bytes, on any part of which collectives skip a copy. This is a
/// collective, in which `bytes` may differ between ranks. It sets `data`, and `buffer`, which owns that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_comm_alloc(
    comm: *mut gw_comm,
    bytes: usize,
    buffer: *mut *mut gw_buffer,
    data: *mut *mut c_void,
) -> gw_status {
    enter!(comm, |comm, call| comm.collective(|comm| {
        let (buffer, data) = (call.out("buffer", buffer)?, call.out("data", data)?);
        let (memory, owner) = (comm.alloc(bytes)?, handle::new::<gw_buffer>());
        buffer.set(owner);
        call.borrow("buffer", owner, |owner| {
            data.set(owner.0.insert(memory).as_mut_ptr().cast());
            Ok(())
        })
    }))
}

/// Frees a buffer that no call is using, or does nothing for null. This is no collective.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_buffer_free(buffer: *mut gw_buffer) -> gw_status {
    // SAFETY: the header's rules.
    unsafe { handle::free(buffer) }
}
