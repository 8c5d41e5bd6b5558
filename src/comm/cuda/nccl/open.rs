//! Setting NCCL up on every rank, or on none.
//!
//! NCCL can fail on one rank while the others wait for it. So the ranks compare notes after each
//! step, and while they wait.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{env, thread};

use super::collectives::{Collectives, PIECE};
use super::handle::{self, Handle};
use super::library::{self, Absence, Library};
use super::lock;
use super::nccl_sys::{ncclFloat32, ncclUniqueId};
use super::op::Op;
use super::progress::Progress;
use crate::comm::cuda::choose::Attempt;
use crate::comm::cuda::engine::Engine;
use crate::comm::cuda::roster::{Roster, gather_text};
use crate::comm::{Communicator, gather};
use crate::cuda::{Device, View, driver_version};
use crate::{Error, Result, sys};

/// The numbers of the trial: 256 KiB, more than NCCL's protocol for small messages takes.
const TRIAL_LEN: usize = 1 << 16;
/// How long the trial's kernel may run. Over peer access that does not work, it never ends.
const TRIAL_TIME: Duration = Duration::from_secs(60);
/// Between two comparisons of notes.
const PAUSE: Duration = Duration::from_millis(2);

/// Why the setting up stopped, on every rank.
enum Stop {
    /// NCCL cannot be used, but the group goes on.
    Refused(String),
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// The engine and what it is, or why it cannot be had. This is a collective. With `distrust_peers`,
/// NCCL does not use peer access.
pub(in crate::comm::cuda) fn open(
    comm: &mut Communicator,
    device: &Device,
    roster: &Roster,
    distrust_peers: bool,
) -> Result<Attempt> {
    let mut set_up = || {
        let library = agree_on_library(comm)?;
        check_gpus(roster)?;
        let peer_access = agree(comm, check_settings(distrust_peers))?;
        let engine: Box<dyn Engine> = Box::new(connect(comm, device, library)?);
        let how = if peer_access { "" } else { " with its peer access off" };
        Ok((engine, format!("{library}{how}")))
    };
    match set_up() {
        Ok(opened) => Ok(Ok(opened)),
        Err(Stop::Refused(why)) => Ok(Err(why)),
        Err(Stop::Failed(error)) => Err(error),
    }
}

fn agree_on_library(comm: &mut Communicator) -> Result<&'static Library, Stop> {
    let found = library::find(driver_version()?.0);
    let misnamed = match &found {
        Err(Absence::Misnamed(why)) => Err(why),
        _ => Ok(()),
    };
    if let Some(why) = first_failure(comm, &misnamed)? {
        return Err(Error::input(why).into());
    }
    let library =
        agree(comm, found.map_err(|(Absence::Misnamed(why) | Absence::Unavailable(why))| why))?;
    let versions = gather_text(comm, &library.version.to_string())?;
    match versions.iter().position(|version| *version != versions[0]) {
        Some(rank) => Err(Stop::Refused(format!(
            "rank 0 has NCCL {}, but rank {rank} has {}; give every rank the same",
            versions[0], versions[rank]
        ))),
        None => Ok(library),
    }
}

fn check_gpus(roster: &Roster) -> Result<(), Stop> {
    match roster.first_alike(|card| card.gpu) {
        Some((first, second)) => {
            Err(Stop::Refused(format!("ranks {first} and {second} share a GPU")))
        }
        None => Ok(()),
    }
}

/// Gives whether NCCL may use peer access.
fn check_settings(distrust_peers: bool) -> Result<bool, &'static str> {
    /// NCCL reads the variable once, for the process's first communicator.
    static PEER_ACCESS: OnceLock<bool> = OnceLock::new();
    let is_on = |name| env::var(name).is_ok_and(|value| value.trim() == "1");
    if is_on("NCCL_COMM_BLOCKING") {
        return Err("NCCL_COMM_BLOCKING=1 would let a lost rank hang the others; unset it");
    }
    let peer_access = *PEER_ACCESS.get_or_init(|| {
        if distrust_peers {
            sys::environment::set(c"NCCL_P2P_DISABLE=1");
        }
        !is_on("NCCL_P2P_DISABLE")
    });
    if peer_access && distrust_peers {
        return Err("it already trusts peer access in this process; start with NCCL_P2P_DISABLE=1");
    }
    Ok(peer_access)
}

fn connect(
    comm: &mut Communicator,
    device: &Device,
    library: &'static Library,
) -> Result<Collectives, Stop> {
    // Made first and so freed last: freeing waits for a trial that only the handle can end.
    let mut partials = agree(comm, device.uninitialised::<f32>(PIECE))?;
    let mut stream = device.stream()?;
    let terms: Vec<_> = (0..TRIAL_LEN).map(|index| trial_number(comm.rank() + 1, index)).collect();
    stream.upload(&terms, partials.view_mut().slice(..TRIAL_LEN)?)?;

    let id =
        if comm.rank() == 0 { handle::unique_id(library) } else { Ok(ncclUniqueId::default()) };
    let mut id = agree(comm, id)?;
    comm.broadcast(&mut id.internal, 0)?;
    let (place, sentry, timeout) =
        ((comm.rank(), comm.size()), comm.sentry()?, comm.config.timeout);
    let handle = agree(comm, Handle::start(library, id, place, device, sentry.clone()))?;
    until(comm, timeout, "meet the other ranks", || handle.is_ready())?;

    let mut last = lock(&handle.turn);
    stream.wait(&last)?;
    let data = stream.output(&partials.view_mut())?;
    let op = Op::AllReduce { data, count: TRIAL_LEN, datatype: ncclFloat32 };
    // SAFETY: the buffer is longer than that, and outlives the handle or else the operation.
    agree(comm, unsafe { handle.submit(&stream, [op].into_iter()) })?;
    until(comm, timeout, "connect the GPUs", || handle.is_ready())?;
    stream.record(&mut last)?;
    let ended = || handle.is_ready().and_then(|_| last.has_ended());
    until(comm, timeout.min(TRIAL_TIME), "finish a trial sum", ended)?;
    drop(last);
    let verdict = check_trial(device, partials.view(), comm.size());
    agree(comm, verdict)?;
    Ok(Collectives { progress: Arc::new(Progress::new(handle, sentry)), partials })
}

/// Whole numbers, whose sums over any group are exact in f32.
fn trial_number(weight: usize, index: usize) -> f32 {
    (weight * (index % 251 + 1)) as f32
}

fn check_trial(device: &Device, sums: View<'_, f32>, size: usize) -> Result<()> {
    let mut found = vec![0.0; TRIAL_LEN];
    device.stream()?.download(sums.slice(..TRIAL_LEN)?, &mut found)?;
    let expected = (0..TRIAL_LEN).map(|index| trial_number(size * (size + 1) / 2, index));
    if !expected.eq(found) {
        return Err(Error::runtime("a trial sum came out wrong; start with NCCL_P2P_DISABLE=1"));
    }
    Ok(())
}

/// Waits until `done` holds on every rank.
fn until(
    comm: &mut Communicator,
    patience: Duration,
    task: &str,
    done: impl Fn() -> Result<bool>,
) -> Result<(), Stop> {
    let start = Instant::now();
    loop {
        let own = done().and_then(|done| match done || start.elapsed() < patience {
            true => Ok(done),
            false => Err(Error::runtime(format!(
                "NCCL did not {task} in {patience:?}; raise the timeout, or see what it tries with \
                 NCCL_DEBUG=INFO"
            ))),
        });
        let own = agree(comm, own)?;
        if gather(comm, u8::from(own))?.iter().all(|&done| done == 1) {
            return Ok(());
        }
        thread::sleep(PAUSE);
    }
}

/// This rank's value, if every rank has one.
fn agree<T>(comm: &mut Communicator, own: Result<T, impl ToString>) -> Result<T, Stop> {
    let own = own.map_err(|why| why.to_string());
    first_failure(comm, &own)?.map_or(own, Err).map_err(Stop::Refused)
}

/// The lowest rank's failure, which names the rank unless all share it.
fn first_failure<T>(
    comm: &mut Communicator,
    own: &Result<T, impl AsRef<str>>,
) -> Result<Option<String>> {
    let texts = gather_text(comm, own.as_ref().err().map_or("", AsRef::as_ref))?;
    let shared = texts.iter().all(|text| *text == texts[0]);
    let first = texts.into_iter().enumerate().find(|(_, text)| !text.is_empty());
    Ok(first.map(|(rank, text)| if shared { text } else { format!("on rank {rank}, {text}") }))
}
