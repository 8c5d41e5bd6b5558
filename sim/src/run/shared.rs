//! A block's shared memory, and the record of accesses that finds races in it.
//!
//! Each cell remembers its last write and two reads: the last, and one by another thread, from
//! another warp if there is one. No write can be ordered after both and yet race with a third
//! read, unless it relies on barriers that leave some threads out.

use super::clocks::Job;
use super::engines::{CHUNK, EngineUses};
use super::order::{NEVER, Order, PENDING, Stamp, THREAD, TICK, WARP};
use super::{Step, fault};
use crate::program::{Program, SHARED_BASE};
use crate::registers::LANES;
use crate::{FaultKind, Launch};

#[derive(Default)]
pub(super) struct Shared {
    bytes: Vec<u8>,
    /// For each cell. The time of a copy that has not been waited for is `PENDING`.
    writes: Vec<Stamp>,
    last_reads: Vec<Stamp>,
    other_reads: Vec<Stamp>,
    /// A cell has `1 << shift` bytes: as many as the kernel's smallest access.
    shift: u32,
    engines: EngineUses,
}

/// Stands for an engine's write, which is older than any thread's and is checked apart.
const BY_ENGINE: Stamp = 1;

/// Calls a method with the cells of an access. Their count is a constant, so that it vectorises.
macro_rules! with_cells {
    ($shared:ident.$method:ident($offset:expr, $len:expr $(, $argument:expr)*)) => {
        match $shared.shift {
            2 => $shared.$method($offset / 4, $len / 4 $(, $argument)*),
            1 => $shared.$method($offset / 2, $len / 2 $(, $argument)*),
            _ => $shared.$method($offset, $len $(, $argument)*),
        }
    };
}

impl Shared {
    pub fn new(program: &Program, launch: &Launch) -> Self {
        let len = program.layout.dynamic_shared_offset + launch.dynamic_shared;
        let shift = program.smallest_shared.ilog2();
        let [writes, last_reads, other_reads] = [(); 3].map(|()| vec![NEVER; len >> shift]);
        let engines = EngineUses::new(if program.has_engines { len } else { 0 });
        Self { bytes: vec![0; len], writes, last_reads, other_reads, shift, engines }
    }

    /// Readies it for the next block, with nothing written.
    pub fn clear(&mut self) {
        for stamps in [&mut self.writes, &mut self.last_reads, &mut self.other_reads] {
            stamps.fill(NEVER);
        }
        self.engines.clear();
    }

    /// An aligned load of the same bytes by each of `threads`.
    #[inline(always)]
    pub fn load<const N: usize>(
        &mut self,
        order: &Order,
        threads: &[usize],
        address: u64,
    ) -> Step<[u8; N]> {
        let offset = self.offset(threads[0], address, N)?;
        for &thread in threads {
            if let Some(clocks) = &order.clocks {
                self.engines.check_read(clocks, thread, offset)?;
            }
            with_cells!(self.record_read(offset, N, order, thread as Stamp))?;
        }
        let mut bytes = [0; N];
        bytes.copy_from_slice(&self.bytes[offset..offset + N]);
        Ok(bytes)
    }

    /// One thread's aligned store. If `pending`, nothing may use it until [`Self::complete`].
    #[inline(always)]
    pub fn store(
        &mut self,
        order: &Order,
        thread: usize,
        address: u64,
        bytes: &[u8],
        pending: bool,
    ) -> Step {
        let offset = self.offset(thread, address, bytes.len())?;
        if let Some(clocks) = &order.clocks {
            self.engines.write(clocks, thread, offset, Job::default())?;
        }
        let stamp = if pending { PENDING } else { order.now } | thread as Stamp;
        with_cells!(self.record_write(offset, bytes.len(), order, stamp))?;
        self.bytes[offset..offset + bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    /// Ends a pending store, which then counts as the thread's write at this time.
    #[inline]
    pub fn complete(&mut self, order: &Order, thread: usize, address: u64, len: usize) {
        let offset = address as usize - SHARED_BASE;
        let cells = offset >> self.shift..(offset + len) >> self.shift;
        self.writes[cells].fill(order.now | thread as Stamp);
    }

    /// Whether one store is still the last to all of some bytes.
    pub fn holds(&self, address: u64, len: usize, store: Stamp) -> bool {
        let offset = address as usize - SHARED_BASE;
        self.writes[offset >> self.shift..(offset + len) >> self.shift]
            .iter()
            .all(|&it| it == store)
    }

    /// An engine's load of a chunk, for a job that each of `threads` has started.
    #[inline]
    pub fn engine_load(
        &mut self,
        order: &Order,
        threads: &[usize],
        address: u64,
        job: Job,
    ) -> Step<[u8; CHUNK]> {
        let offset = self.offset(threads[0], address, CHUNK)?;
        for &thread in threads {
            if !self.engines.check_read(order.clocks(), thread, offset)? {
                self.check_read(offset >> self.shift, CHUNK >> self.shift, order, thread as Stamp)?;
                self.check_fenced(order, thread, offset)?;
            }
        }
        self.engines.note_read(offset, job);
        Ok(bytemuck::pod_read_unaligned(&self.bytes[offset..offset + CHUNK]))
    }

    /// An engine's store of a chunk, for a job that a thread has started.
    pub fn engine_store(
        &mut self,
        order: &Order,
        thread: usize,
        address: u64,
        bytes: &[u8; CHUNK],
        job: Job,
    ) -> Step {
        let offset = self.offset(thread, address, CHUNK)?;
        self.engines.write(order.clocks(), thread, offset, job)?;
        let cells = offset >> self.shift..(offset + CHUNK) >> self.shift;
        let by_thread = |stamps: &[Stamp]| stamps[cells.clone()].iter().any(|&stamp| stamp >= TICK);
        if by_thread(&self.writes) || by_thread(&self.last_reads) {
            self.check_write(cells.start, cells.len(), order, thread as Stamp)?;
            self.check_fenced(order, thread, offset)?;
            self.last_reads[cells.clone()].fill(NEVER);
            self.other_reads[cells.clone()].fill(NEVER);
        }
        self.writes[cells].fill(BY_ENGINE);
        self.bytes[offset..offset + CHUNK].copy_from_slice(bytes);
        Ok(())
    }

    /// Checks that an engine would see the threads' stores to a chunk.
    fn check_fenced(&self, order: &Order, thread: usize, offset: usize) -> Step {
        let stores = &self.writes[offset >> self.shift..(offset + CHUNK) >> self.shift];
        let hidden = stores.iter().find(|&&it| it >= TICK && !order.clocks().is_fenced(it, thread));
        hidden.map_or(Ok(()), |store| {
            let other = store & THREAD;
            let message = format!(
                "thread {other} wrote near shared byte {offset}, with no proxy fence since"
            );
            fault(thread % LANES, FaultKind::MissingFence, message)
        })
    }

    #[inline(always)]
    fn record_read(&mut self, first: usize, count: usize, order: &Order, thread: Stamp) -> Step {
        let (cells, now, barrier) = (first..first + count, order.now, order.barrier);
        let doubtful = |&write: &Stamp| write.wrapping_sub(1) >= barrier - 1;
        if self.writes[cells.clone()].iter().fold(false, |any, write| any | doubtful(write)) {
            self.check_read(first, count, order, thread)?;
        }
        let foreign = |read: Stamp| (read ^ thread) & WARP != 0;
        for (last, other) in
            self.last_reads[cells.clone()].iter_mut().zip(&mut self.other_reads[cells])
        {
            let keep = (*last & THREAD == thread)
                | (!foreign(*last) & foreign(*other) & (*other >= barrier));
            let keep = Stamp::from(keep).wrapping_neg();
            (*last, *other) = (now | thread, *other & keep | *last & !keep);
        }
        Ok(())
    }

    #[inline(always)]
    fn record_write(&mut self, first: usize, count: usize, order: &Order, stamp: Stamp) -> Step {
        let cells = first..first + count;
        let recent =
            |stamps: &[Stamp]| stamps.iter().fold(false, |any, &s| any | (s >= order.barrier));
        if recent(&self.writes[cells.clone()]) | recent(&self.last_reads[cells.clone()]) {
            self.check_write(first, count, order, stamp & THREAD)?;
        }
        self.writes[cells].fill(stamp);
        Ok(())
    }

    #[inline(never)]
    fn check_read(&self, first: usize, count: usize, order: &Order, thread: Stamp) -> Step {
        (first..first + count).try_for_each(|cell| {
            if self.writes[cell] == NEVER {
                let message = format!("nothing has written shared byte {}", cell << self.shift);
                return fault(thread as usize % LANES, FaultKind::Uninitialized, message);
            }
            self.check_order(cell, order, thread, self.writes[cell], "wrote")
        })
    }

    #[inline(never)]
    fn check_write(&self, first: usize, count: usize, order: &Order, thread: Stamp) -> Step {
        (first..first + count).try_for_each(|cell| {
            self.check_order(cell, order, thread, self.writes[cell], "wrote")?;
            self.check_order(cell, order, thread, self.last_reads[cell], "read")?;
            self.check_order(cell, order, thread, self.other_reads[cell], "read")
        })
    }

    /// Checks that an earlier access to a cell is over, as far as a thread can tell.
    #[inline]
    fn check_order(
        &self,
        cell: usize,
        order: &Order,
        thread: Stamp,
        earlier: Stamp,
        did: &str,
    ) -> Step {
        let (lane, other, byte) = (thread as usize % LANES, earlier & THREAD, cell << self.shift);
        if earlier >= PENDING {
            let message =
                format!("thread {other} has not waited for its copy to shared byte {byte}");
            fault(lane, FaultKind::UnfinishedCopy, message)
        } else if order.precedes(earlier, thread) {
            Ok(())
        } else {
            let message =
                format!("thread {other} {did} shared byte {byte}, with no barrier between them");
            fault(lane, FaultKind::Race, message)
        }
    }

    #[inline(always)]
    fn offset(&self, thread: usize, address: u64, len: usize) -> Step<usize> {
        let (offset, size) = ((address as usize).wrapping_sub(SHARED_BASE), self.bytes.len());
        if offset < size && len <= size - offset {
            return Ok(offset);
        }
        out_of_bounds(thread, offset, len, size)
    }
}

#[cold]
fn out_of_bounds(thread: usize, offset: usize, len: usize, size: usize) -> Step<usize> {
    let message = format!("{len} bytes at offset {} of {size} shared bytes", offset as isize);
    fault(thread % LANES, FaultKind::OutOfBounds, message)
}
