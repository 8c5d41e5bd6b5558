//! The kinds of work that a stream holds, and doing each.

use std::cell::Cell;

use super::module::Launched;
use super::pinned::Span;
use crate::{Conditions, Counters, Fault, Memory};

thread_local! {
    /// Whether this thread is inside one of the program's host functions.
    pub static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

pub enum Work {
    /// A point that only orders other work.
    Nothing,
    Kernel(Launched),
    Host(Box<dyn FnOnce() + Send>),
    Staged {
        to: u64,
        staged: Vec<u8>,
    },
    Upload {
        to: u64,
        from: Span,
    },
    Download {
        to: Span,
        from: u64,
    },
    Copy {
        to: u64,
        from: u64,
        bytes: usize,
    },
    Fill {
        to: u64,
        pattern: Vec<u8>,
        count: usize,
    },
    /// Gives memory back to the pool.
    Free(u64),
}

/// A GPU's memory as its work sees it.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub memory: &'a Memory,
    /// It holds no data, and no kernel runs.
    pub launch_only: bool,
}

impl Target<'_> {
    pub fn read(self, from: u64, to: &mut [u8]) -> Result<(), Fault> {
        if self.launch_only {
            to.fill(0);
            return Ok(());
        }
        self.memory.read(from, to)
    }
}

impl Work {
    /// Does the work, and gives a kernel that ran with its counters.
    pub fn run(
        self,
        target: Target<'_>,
        conditions: &Conditions<'_>,
    ) -> Result<Option<(Launched, Counters)>, Fault> {
        let memory = target.memory;
        let copied = match self {
            Self::Host(function) => {
                IN_HOST_FUNCTION.set(true);
                function();
                IN_HOST_FUNCTION.set(false);
                Ok(())
            }
            Self::Free(address) => memory.free(address),
            Self::Download { mut to, from } => target.read(from, to.bytes()),
            _ if target.launch_only => Ok(()),
            Self::Nothing => Ok(()),
            Self::Kernel(launched) => {
                return launched.run(memory, conditions).map(|counters| Some((launched, counters)));
            }
            Self::Staged { to, staged } => memory.write(to, &staged),
            Self::Upload { to, from } => memory.write(to, from.read()),
            Self::Copy { to, from, bytes } => memory.copy(to, from, bytes),
            Self::Fill { to, pattern, count } => memory.fill(to, &pattern, count),
        };
        // Its addresses were good when it was queued.
        let freed =
            |fault: Fault| Fault::new(fault.kind, "memory was freed under a queued copy or memset");
        copied.map(|()| None).map_err(freed)
    }
}
