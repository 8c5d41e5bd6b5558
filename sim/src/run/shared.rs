//! A block's shared memory, and the record of accesses that finds races in it.
//!
//! Two accesses by different threads are ordered only by a barrier that both took part in: the
//! block's, or `bar.warp.sync`. So a race is found whichever of the two happened to run first.
//! Each cell remembers its last write and two reads: the last, and one by another thread, from
//! another warp if there is one. No write can be ordered after both and yet race with a third
//! read, unless it relies on warp barriers that leave some lanes out.

use super::{Step, fault};
use crate::program::{Operation, Program, SHARED_BASE};
use crate::ptx::Space;
use crate::registers::{LANES, Mask, lanes};
use crate::{FaultKind, Launch};

/// An access: the time, which each barrier advances, above the thread's number.
type Stamp = u32;
const THREAD: Stamp = 1023;
const WARP: Stamp = THREAD & !31;
const TICK: Stamp = THREAD + 1;
const NEVER: Stamp = 0;
/// The time of a write by an asynchronous copy that has not been waited for.
const PENDING: Stamp = !THREAD;

#[derive(Clone, Copy, Default)]
struct Cell {
    write: Stamp,
    last_read: Stamp,
    other_read: Stamp,
}

pub(super) struct Shared {
    bytes: Vec<u8>,
    cells: Vec<Cell>,
    /// A cell has `1 << shift` bytes: as many as the kernel's smallest access.
    shift: u32,
    order: Order,
}

/// Which accesses happened before which.
struct Order {
    now: Stamp,
    /// The time of the block's last barrier.
    barrier: Stamp,
    /// For each thread, the time of its last warp barrier with each lane of its warp.
    warp_barriers: Vec<[Stamp; LANES]>,
}

impl Order {
    fn precedes(&self, earlier: Stamp, thread: Stamp) -> bool {
        earlier < self.barrier
            || earlier & THREAD == thread
            || ((earlier ^ thread) & WARP == 0
                && earlier < self.warp_barriers[thread as usize][earlier as usize % LANES])
    }

    fn tick(&mut self) -> Step<Stamp> {
        self.now += TICK;
        if self.now == PENDING {
            let message = format!("the block is still going after {} barriers", PENDING / TICK);
            return fault(0, FaultKind::Deadlock, message);
        }
        Ok(self.now)
    }
}

impl Shared {
    pub fn new(program: &Program, launch: &Launch) -> Self {
        let len = program.layout.dynamic_shared_offset + launch.dynamic_shared;
        let sizes = program.instructions.iter().filter_map(|i| match &i.operation {
            Operation::Load(access) | Operation::Store(access) => {
                access.space.is_none_or(|space| space == Space::Shared).then(|| access.bytes())
            }
            _ => None,
        });
        let shift = sizes.fold(4, usize::min).ilog2();
        let threads = if len == 0 { 0 } else { launch.threads() as usize };
        let order =
            Order { now: TICK, barrier: TICK, warp_barriers: vec![[NEVER; LANES]; threads] };
        Self { bytes: vec![0; len], cells: vec![Cell::default(); len >> shift], shift, order }
    }

    /// Readies it for the next block, with nothing written.
    pub fn clear(&mut self) {
        self.cells.fill(Cell::default());
        self.order.warp_barriers.fill([NEVER; LANES]);
        (self.order.now, self.order.barrier) = (TICK, TICK);
    }

    pub fn synchronize_block(&mut self) -> Step {
        self.order.barrier = self.order.tick()?;
        Ok(())
    }

    /// Orders the accesses of each lane in `mask` with those of its `members`.
    pub fn synchronize_warp(
        &mut self,
        first_thread: usize,
        mask: Mask,
        members: &[Mask; LANES],
    ) -> Step {
        let now = self.order.tick()?;
        for lane in lanes(mask) {
            if let Some(times) = self.order.warp_barriers.get_mut(first_thread + lane) {
                lanes(members[lane]).for_each(|member| times[member] = now);
            }
        }
        Ok(())
    }

    /// One thread's aligned load.
    #[inline(always)]
    pub fn load<const N: usize>(&mut self, thread: usize, address: u64) -> Step<[u8; N]> {
        let offset = self.offset(thread, address, N)?;
        // A fixed count of cells lets the usual case unroll.
        match self.shift {
            2 => self.record_read(thread as Stamp, offset / 4, N / 4)?,
            1 => self.record_read(thread as Stamp, offset / 2, N / 2)?,
            _ => self.record_read(thread as Stamp, offset, N)?,
        }
        Ok(std::array::from_fn(|byte| self.bytes[offset..offset + N][byte]))
    }

    /// One thread's aligned store. If `pending`, nothing may use it until [`Self::complete`].
    #[inline(always)]
    pub fn store(&mut self, thread: usize, address: u64, bytes: &[u8], pending: bool) -> Step {
        let offset = self.offset(thread, address, bytes.len())?;
        let (order, thread) = (&self.order, thread as Stamp);
        for index in offset >> self.shift..(offset + bytes.len()) >> self.shift {
            let cell = &mut self.cells[index];
            if cell.write.max(cell.last_read) >= order.barrier {
                let byte = index << self.shift;
                check_write(order, cell.write, thread, byte)?;
                for read in [cell.last_read, cell.other_read] {
                    if !order.precedes(read, thread) {
                        return race(thread, read, "read", byte);
                    }
                }
            }
            cell.write = if pending { PENDING } else { order.now } | thread;
        }
        self.bytes[offset..offset + bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    /// Ends a pending store, which then counts as the thread's write at this time.
    #[inline]
    pub fn complete(&mut self, thread: usize, address: u64, len: usize) {
        let offset = address as usize - SHARED_BASE;
        for cell in &mut self.cells[offset >> self.shift..(offset + len) >> self.shift] {
            cell.write = self.order.now | thread as Stamp;
        }
    }

    #[inline(always)]
    fn record_read(&mut self, thread: Stamp, first_cell: usize, count: usize) -> Step {
        let Order { now, barrier, .. } = self.order;
        for (index, cell) in self.cells[first_cell..first_cell + count].iter_mut().enumerate() {
            if cell.write == NEVER || cell.write >= barrier {
                let byte = (first_cell + index) << self.shift;
                if cell.write == NEVER {
                    let message = format!("nothing has written shared byte {byte}");
                    return fault(thread as usize % LANES, FaultKind::Uninitialized, message);
                }
                check_write(&self.order, cell.write, thread, byte)?;
            }
            let (last, other) = (cell.last_read, cell.other_read);
            let foreign = |read: Stamp| (read ^ thread) & WARP != 0;
            let keep =
                (last & THREAD == thread) | (!foreign(last) & foreign(other) & (other >= barrier));
            cell.other_read = if keep { other } else { last };
            cell.last_read = now | thread;
        }
        Ok(())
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

/// Checks that a thread may use a cell, given the last write to it.
#[inline(never)]
fn check_write(order: &Order, write: Stamp, thread: Stamp, byte: usize) -> Step {
    if write >= PENDING {
        let copier = write & THREAD;
        let message = format!("thread {copier} has not waited for its copy to shared byte {byte}");
        fault(thread as usize % LANES, FaultKind::UnfinishedCopy, message)
    } else if order.precedes(write, thread) {
        Ok(())
    } else {
        race(thread, write, "wrote", byte)
    }
}

#[cold]
fn race(thread: Stamp, earlier: Stamp, did: &str, byte: usize) -> Step {
    let other = earlier & THREAD;
    let message = format!("thread {other} {did} shared byte {byte}, with no barrier between them");
    fault(thread as usize % LANES, FaultKind::Race, message)
}

#[cold]
fn out_of_bounds(thread: usize, offset: usize, len: usize, size: usize) -> Step<usize> {
    let message = format!("{len} bytes at offset {} of {size} shared bytes", offset as isize);
    fault(thread % LANES, FaultKind::OutOfBounds, message)
}
