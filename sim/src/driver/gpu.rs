//! A GPU, its attributes, and the life of its primary context.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use super::memory::Allocation;
use super::peer::Import;
use super::queue::{Mark, Number};
use super::worker::Running;
use super::{Call, Code, Driver, Error, Handle, Result};
use crate::{Launch, Memory};

pub struct Gpu {
    /// Its number on the host, whichever GPUs this process sees.
    pub physical: usize,
    pub memory: Arc<Memory>,
    /// By address, as are the next two.
    pub allocations: BTreeMap<u64, Allocation>,
    pub imports: BTreeMap<u64, Import>,
    /// The pinned memory that its kernels may use.
    pub mapped: BTreeSet<usize>,
    /// How often its context has been retained and not released.
    pub references: usize,
    pub default_stream: Handle,
    /// The code of the fault that stopped it, which stays until its context is released.
    pub failure: Option<Code>,
    /// The point after the operation that it got last.
    pub last: Option<Mark>,
    pub running: BTreeMap<Number, Running>,
}

impl Gpu {
    pub fn new(physical: usize) -> Self {
        Self {
            physical,
            memory: Arc::new(Memory::new(physical)),
            allocations: BTreeMap::new(),
            imports: BTreeMap::new(),
            mapped: BTreeSet::new(),
            references: 0,
            default_stream: 0,
            failure: None,
            last: None,
            running: BTreeMap::new(),
        }
    }

    /// Whether it can take up another operation: all that it runs has had to wait for others.
    pub fn has_room(&self) -> bool {
        self.running.values().all(|running| running.waited.is_some())
    }

    /// Whether anything that it runs has had to wait for others.
    pub fn is_waiting(&self) -> bool {
        self.running.values().any(|running| running.waited.is_some())
    }
}

impl Driver {
    /// Checks a device number that the program gave.
    pub fn ordinal(&self, device: i32) -> Result<usize> {
        let ordinal = usize::try_from(device).ok().filter(|&gpu| gpu < self.gpus.len());
        ordinal.ok_or(Error::Refused(Code::InvalidDevice))
    }

    pub fn name(&self) -> String {
        format!("Simulated GPU (sm_{})", self.settings.architecture.number)
    }

    /// An attribute, by its number in `CUdevice_attribute`.
    pub fn attribute(&self, attribute: u32) -> Result<usize> {
        let architecture = self.settings.architecture;
        Ok(match attribute {
            // The threads of a block, then the sides of a block and of a grid.
            1..=3 => 1024,
            4 => 64,
            5 => i32::MAX as usize,
            6 | 7 => 65_535,
            8 => Launch::DEFAULT_SHARED_LIMIT,
            10 => 32,
            // The registers of a block, and of a multiprocessor.
            12 | 82 => 65_536,
            16 => architecture.multiprocessors,
            39 => architecture.threads_per_multiprocessor,
            75 => architecture.number as usize / 10,
            76 => architecture.number as usize % 10,
            97 => architecture.most_shared_kib * 1024,
            // Present: mapped host memory, unified addresses and memory pools.
            19 | 41 | 115 => 1,
            99 => self.settings.register.into(),
            // Absent: a watchdog, integrated memory, a compute mode, managed memory and
            // cooperative launches.
            17 | 18 | 20 | 83 | 95 => 0,
            _ => return Err(Error::unsupported(format!("device attribute {attribute}"))),
        })
    }

    /// Checks that a GPU's context is live and that none of its work has failed.
    pub fn usable(&self, gpu: usize) -> Result<usize> {
        if self.gpus[gpu].references == 0 {
            let message = format!("the context of GPU {gpu} is used after its last release");
            return Err(Error::Fault(Code::ContextIsDestroyed, message));
        }
        self.gpus[gpu].failure.map_or(Ok(gpu), |code| Err(Error::Refused(code)))
    }

    pub fn retain(&mut self, gpu: usize) {
        if self.gpus[gpu].references == 0 {
            self.gpus[gpu].default_stream = self.create_stream(gpu, false);
        }
        self.gpus[gpu].references += 1;
    }

    /// Ends all that a context owns. As at the end of a process, others may keep what they import.
    fn clear(&mut self, gpu: usize) -> Result<()> {
        self.queues.retain(|_, queue| queue.gpu != gpu);
        self.events.retain(|_, event| event.gpu != gpu);
        self.captures.retain(|stream, _| self.queues.contains_key(stream));
        self.graphs.retain(|_, graph| graph.gpu != gpu);
        self.modules.retain(|_, module| module.gpu != gpu);
        self.functions.retain(|_, function| self.modules.contains_key(&function.module));
        let pinned = self.pinned.values().filter(|pinned| pinned.gpu == gpu);
        for address in pinned.map(|pinned| pinned.address()).collect::<Vec<_>>() {
            self.unpin(address);
        }
        let own = &self.gpus[gpu].memory;
        for peer in self.gpus.iter().filter(|peer| !Arc::ptr_eq(&peer.memory, own)) {
            own.disable_peer(&peer.memory);
            peer.memory.disable_peer(own);
        }
        let Gpu { memory, allocations, imports, failure, .. } = &mut self.gpus[gpu];
        *failure = None;
        mem::take(imports).into_keys().try_for_each(|address| memory.close(address))?;
        Ok(mem::take(allocations).into_keys().try_for_each(|address| memory.free(address))?)
    }
}

impl Call {
    /// Drops a reference to a context. The last takes all that the context owns with it.
    pub fn release(&mut self, gpu: usize) -> Result<()> {
        // A fault in this work is reported as it happens, and ends with the context.
        self.drain(gpu, |call| call.gpus[gpu].references == 1);
        let Some(references) = self.gpus[gpu].references.checked_sub(1) else {
            let message = format!("the context of GPU {gpu} is released but not retained");
            return Err(Error::Fault(Code::InvalidContext, message));
        };
        self.gpus[gpu].references = references;
        if references == 0 { self.clear(gpu) } else { Ok(()) }
    }
}
