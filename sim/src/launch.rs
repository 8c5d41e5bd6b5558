//! The shape of a launch, and the limits on it that all supported GPUs share.

use crate::{Fault, FaultKind};

const MOST_THREADS: u64 = 1024;
const LARGEST_BLOCK: [u32; 3] = [1024, 1024, 64];
const LARGEST_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];

/// The shape of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    /// Blocks in each dimension.
    pub grid: [u32; 3],
    /// Threads of a block in each dimension.
    pub block: [u32; 3],
    /// Bytes of shared memory for each block, beyond those that the kernel declares.
    pub dynamic_shared: usize,
    /// The most shared memory, static and dynamic together, that a block may have.
    pub shared_limit: usize,
}

impl Launch {
    /// The shared memory that a block may have unless its kernel opts in to more.
    pub const DEFAULT_SHARED_LIMIT: usize = 48 * 1024;

    /// A launch in one dimension, with no dynamic shared memory.
    pub fn new(blocks: u32, threads: u32) -> Self {
        Self {
            grid: [blocks, 1, 1],
            block: [threads, 1, 1],
            dynamic_shared: 0,
            shared_limit: Self::DEFAULT_SHARED_LIMIT,
        }
    }

    /// The threads in a block.
    pub fn threads(&self) -> u64 {
        self.block.iter().fold(1, |threads, &side| threads.saturating_mul(side.into()))
    }

    /// Checks the limits that do not depend on the kernel.
    pub(crate) fn check(&self) -> Result<(), Fault> {
        let shapes = [("grid", self.grid, LARGEST_GRID), ("block", self.block, LARGEST_BLOCK)];
        for (name, shape, largest) in shapes {
            if shape.iter().zip(largest).any(|(side, most)| !(1..=most).contains(side)) {
                let message = format!("the {name} is {shape:?}, outside [1, 1, 1] to {largest:?}");
                return Err(Fault::new(FaultKind::LaunchLimit, message));
            }
        }
        if self.threads() > MOST_THREADS {
            let message = format!("a block has {} threads, over {MOST_THREADS}", self.threads());
            return Err(Fault::new(FaultKind::LaunchLimit, message));
        }
        Ok(())
    }
}
