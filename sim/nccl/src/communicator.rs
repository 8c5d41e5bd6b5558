//! A communicator, and the work that it does in the background.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::thread::{self, JoinHandle};

use crate::cuda::{Block, Gpu};
use crate::error::{Result, invalid, misuse, refusal};
use crate::mesh::Mesh;
use crate::sys::{self, ncclResult_t};
use crate::{lock, variable_is};

/// By handle. None is used twice, so a stale one is caught.
static LIVE: Mutex<BTreeMap<usize, Arc<Communicator>>> = Mutex::new(BTreeMap::new());
static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(16);
/// Read once, by the process's first communicator.
static PEER_ACCESS: LazyLock<bool> = LazyLock::new(|| !variable_is("NCCL_P2P_DISABLE", "1"));

type Job = Box<dyn FnOnce() -> Result<()> + Send>;

pub struct Communicator {
    pub handle: usize,
    pub rank: usize,
    pub size: usize,
    pub blocking: bool,
    pub gpu: Gpu,
    pub aborted: AtomicBool,
    pub finalized: AtomicBool,
    pub staging: Mutex<Vec<Block>>,
    /// The tickets of its launches that are queued or running.
    pub unfinished: Mutex<BTreeSet<u64>>,
    peers: OnceLock<Peers>,
    progress: Mutex<Progress>,
    failure: OnceLock<ncclResult_t>,
}

pub struct Peers {
    pub mesh: Mesh,
    /// By rank: whether its bytes come over peer access that does not work.
    pub broken: Vec<bool>,
}

/// Only a poll moves it on, so a program that does not poll never gets its call onto the stream.
enum Progress {
    Idle,
    Waiting(Job),
    Running(JoinHandle<Result<()>>),
}

pub fn find(handle: usize) -> Result<Arc<Communicator>> {
    let found = lock(&LIVE).get(&handle).cloned();
    found.ok_or_else(|| invalid(&format!("{handle:#x} is not a live communicator")))
}

pub fn all() -> Vec<Arc<Communicator>> {
    lock(&LIVE).values().cloned().collect()
}

impl Communicator {
    /// Makes one on the current GPU, with its meeting of the others still to do.
    pub fn create(name: u64, rank: usize, size: usize, blocking: bool) -> Result<Arc<Self>> {
        let comm = Arc::new(Self {
            handle: NEXT_HANDLE.fetch_add(1, Ordering::SeqCst),
            rank,
            size,
            blocking,
            gpu: Gpu::current()?,
            aborted: AtomicBool::new(false),
            finalized: AtomicBool::new(false),
            staging: Mutex::default(),
            unfinished: Mutex::default(),
            peers: OnceLock::new(),
            progress: Mutex::new(Progress::Idle),
            failure: OnceLock::new(),
        });
        lock(&LIVE).insert(comm.handle, Arc::clone(&comm));
        let peer_access = *PEER_ACCESS;
        comm.begin(move |comm| comm.meet(name, peer_access));
        Ok(comm)
    }

    fn meet(&self, name: u64, peer_access: bool) -> Result<()> {
        let mesh = Mesh::connect(name, self.rank, self.size, &self.aborted)?;
        let host = std::fs::read("/proc/sys/kernel/hostname").unwrap_or_default();
        let card = [&self.gpu.uuid[..], &[peer_access.into()], &host].concat();
        let mut cards = vec![Some(card); self.size];
        mesh.swap(&mut cards, &self.aborted)?;

        let (mut gpus, mut broken) = (Vec::new(), Vec::new());
        for (rank, card) in cards.iter().flatten().enumerate() {
            let (uuid, rest) = card.split_at(self.gpu.uuid.len());
            if let Some(twin) = gpus.iter().position(|&other| other == uuid) {
                let message = format!("ranks {twin} and {rank} are on one GPU");
                return Err(refusal(sys::ncclInvalidUsage, &message));
            }
            gpus.push(uuid);
            let over_peer = rank != self.rank && rest[1..] == host && (peer_access || rest[0] == 1);
            broken.push(over_peer && variable_is("GRADWIRE_SIM_PEER", "broken"));
        }
        let _ = self.peers.set(Peers { mesh, broken });
        Ok(())
    }

    pub fn peers(&self) -> Result<&Peers> {
        self.peers.get().ok_or(sys::ncclInternalError)
    }

    /// The process's other communicators on its GPU.
    pub fn neighbours(&self) -> Vec<Arc<Self>> {
        let mut others = all();
        others.retain(|other| other.gpu.uuid == self.gpu.uuid && other.handle != self.handle);
        others
    }

    /// A rank that has gone, and that its unfinished calls may therefore await for ever.
    pub fn awaits_lost_rank(&self) -> Option<usize> {
        let waiting = !lock(&self.unfinished).is_empty() && !self.aborted.load(Ordering::SeqCst);
        self.peers.get().filter(|_| waiting)?.mesh.lost()
    }

    /// Refuses a call that comes too soon or too late.
    pub fn check_ready(&self, call: &str) -> Result<()> {
        if !matches!(*lock(&self.progress), Progress::Idle) {
            return Err(invalid(&format!(
                "{call} came while the last call was in progress; poll ncclCommGetAsyncError first"
            )));
        }
        if self.finalized.load(Ordering::SeqCst) && call != "ncclCommDestroy" {
            return Err(misuse(&format!("{call} came after ncclCommFinalize")));
        }
        self.failure.get().map_or(Ok(()), |&code| Err(code))
    }

    /// Sets the work that the next poll starts, on a thread of its own.
    pub fn begin(self: &Arc<Self>, job: impl FnOnce(&Arc<Self>) -> Result<()> + Send + 'static) {
        let comm = Arc::clone(self);
        *lock(&self.progress) = Progress::Waiting(Box::new(move || comm.gpu.enter(|| job(&comm))));
    }

    /// What the call that began some work returns.
    pub fn answer(&self) -> Result<()> {
        if !self.blocking {
            return Err(sys::ncclInProgress);
        }
        loop {
            match self.poll() {
                Err(sys::ncclInProgress) => thread::sleep(std::time::Duration::from_micros(100)),
                result => return result,
            }
        }
    }

    pub fn poll(&self) -> Result<()> {
        let mut progress = lock(&self.progress);
        *progress = match std::mem::replace(&mut *progress, Progress::Idle) {
            Progress::Waiting(job) => Progress::Running(thread::spawn(job)),
            Progress::Running(worker) if worker.is_finished() => {
                if let Err(code) = worker.join().unwrap_or(Err(sys::ncclInternalError)) {
                    self.fail(code);
                }
                Progress::Idle
            }
            unchanged => unchanged,
        };
        match *progress {
            Progress::Idle => self.failure.get().map_or(Ok(()), |&code| Err(code)),
            _ => Err(sys::ncclInProgress),
        }
    }

    pub fn fail(&self, code: ncclResult_t) {
        let _ = self.failure.set(code);
    }

    /// Waits for its thread and its calls, and frees it.
    pub fn release(&self) -> Result<()> {
        let progress = std::mem::replace(&mut *lock(&self.progress), Progress::Idle);
        if let Progress::Running(worker) = progress {
            let _ = worker.join();
        }
        let drained = self.gpu.drain();
        lock(&LIVE).remove(&self.handle);
        self.peers.get().inspect(|peers| peers.mesh.close());
        drained.and_then(|()| self.gpu.release(std::mem::take(&mut lock(&self.staging))))
    }
}
