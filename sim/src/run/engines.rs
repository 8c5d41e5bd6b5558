//! The use of shared memory by the copy engine and the tensor cores, in chunks of 16 bytes.
//!
//! Their work is done as it starts, but counts as going on until a thread has waited for it, and for
//! other threads until a barrier has told them so. They see a thread's store only if that thread then
//! made a proxy fence.

use super::clocks::{Clocks, Engine, Job};
use super::{Step, fault};
use crate::FaultKind;
use crate::registers::LANES;

pub(super) const CHUNK: usize = 16;

#[derive(Default)]
pub(super) struct EngineUses {
    /// For each chunk, the load that filled it, unless a thread has stored there since.
    loads: Vec<Job>,
    /// For each engine that has read any, the count of its last job that read each chunk.
    reads: Vec<(u32, Vec<u32>)>,
}

impl EngineUses {
    pub fn new(bytes: usize) -> Self {
        Self { loads: vec![Job::default(); bytes.div_ceil(CHUNK)], reads: Vec::new() }
    }

    pub fn clear(&mut self) {
        self.loads.fill(Job::default());
        self.reads.clear();
    }

    /// Checks that a chunk has landed, and says whether a load was the last to write it.
    #[inline]
    pub fn check_read(&self, clocks: &Clocks, thread: usize, offset: usize) -> Step<bool> {
        let load = self.loads[offset / CHUNK];
        check(clocks, thread, load, offset).map(|()| load.count > 0)
    }

    /// Checks that no engine still uses a chunk, and notes which load fills it, if any.
    #[inline]
    pub fn write(&mut self, clocks: &Clocks, thread: usize, offset: usize, load: Job) -> Step {
        check(clocks, thread, self.loads[offset / CHUNK], offset)?;
        for (engine, counts) in &self.reads {
            check(clocks, thread, Job { engine: *engine, count: counts[offset / CHUNK] }, offset)?;
        }
        self.loads[offset / CHUNK] = load;
        Ok(())
    }

    #[inline]
    pub fn note_read(&mut self, offset: usize, job: Job) {
        let index = self.reads.iter().position(|it| it.0 == job.engine).unwrap_or_else(|| {
            self.reads.push((job.engine, vec![0; self.loads.len()]));
            self.reads.len() - 1
        });
        let count = &mut self.reads[index].1[offset / CHUNK];
        *count = job.count.max(*count);
    }
}

#[inline]
fn check(clocks: &Clocks, thread: usize, job: Job, offset: usize) -> Step {
    if clocks.is_over(job, thread) {
        return Ok(());
    }
    let (kind, work) = describe(clocks.engine(job));
    fault(thread % LANES, kind, format!("{work} may still be using shared byte {offset}"))
}

/// The fault of not waiting for an engine, and its work in words.
#[cold]
pub(super) fn describe(engine: Engine) -> (FaultKind, String) {
    match engine {
        Engine::Loads(_) => (FaultKind::UnfinishedCopy, "a load of a box".into()),
        Engine::Stores(thread) => {
            (FaultKind::UnfinishedCopy, format!("thread {thread}'s store of a box"))
        }
        Engine::Products(group) => {
            (FaultKind::UnfinishedProduct, format!("a product of warpgroup {group}"))
        }
    }
}
