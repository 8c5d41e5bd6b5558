//! A GPU, its attributes, and the life of its primary context.

use super::{Code, Driver, Error, Handle, Result};
use crate::{Launch, Memory};

pub struct Gpu {
    pub memory: Memory,
    /// The bytes that each allocation takes from the GPU, by its address.
    pub allocations: std::collections::BTreeMap<u64, usize>,
    /// How often its context has been retained and not released.
    pub references: usize,
    pub default_stream: Handle,
    /// The code of the fault that stopped it, which stays until its context is released.
    pub failure: Option<Code>,
    /// How many operations were ever queued on it.
    pub queued: u64,
}

impl Gpu {
    pub fn new(ordinal: usize) -> Self {
        Self {
            memory: Memory::new(ordinal),
            allocations: Default::default(),
            references: 0,
            default_stream: 0,
            failure: None,
            queued: 0,
        }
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
            // Absent: a watchdog, integrated memory, mapped host memory, a compute mode, managed
            // memory, cooperative launches, registered host memory and memory pools.
            17..=20 | 83 | 95 | 99 | 115 => 0,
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

    /// Drops a reference to a context. The last takes all that the context owns with it.
    pub fn release(&mut self, gpu: usize) -> Result<()> {
        let Some(references) = self.gpus[gpu].references.checked_sub(1) else {
            let message = format!("the context of GPU {gpu} is released but not retained");
            return Err(Error::Fault(Code::InvalidContext, message));
        };
        if references == 0 {
            // A fault in this work is reported as it happens, and ends with the context.
            let _ = self.synchronize(gpu);
            self.queues.retain(|_, queue| queue.gpu != gpu);
            self.events.retain(|_, event| event.gpu != gpu);
            self.modules.retain(|_, module| module.gpu != gpu);
            self.functions.retain(|_, function| self.modules.contains_key(&function.module));
            self.pinned.retain(|_, pinned| pinned.gpu != gpu);
            let Gpu { memory, allocations, failure, .. } = &mut self.gpus[gpu];
            *failure = None;
            std::mem::take(allocations).into_keys().try_for_each(|address| memory.free(address))?;
        }
        self.gpus[gpu].references = references;
        Ok(())
    }

    /// Runs the work that nobody waited for, so that its faults are seen too.
    pub fn finish(&mut self) {
        for gpu in 0..self.gpus.len() {
            // A fault is reported as it happens, and nobody is left to take its code.
            let _ = self.synchronize(gpu);
        }
    }
}
