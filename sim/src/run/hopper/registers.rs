//! `setmaxnreg`: warps give registers to their block's pool, and wait to take them from it.
//!
//! Only the assembler knows how many a kernel starts with. The simulator takes the most that let one
//! block run, which is what launch bounds of one block give a kernel that trades them.

use std::collections::BTreeMap;

use crate::FaultKind;
use crate::registers::LANES;
use crate::run::warp::Warp;
use crate::run::{Machine, Step, fault};

const PER_MULTIPROCESSOR: u64 = 1 << 16;

/// Counts are for each thread of one warp.
#[derive(Default)]
pub(super) struct Pool {
    free: u32,
    /// Of the warps that have traded any, by their first thread.
    held: BTreeMap<usize, u32>,
}

impl Machine<'_> {
    pub(super) fn set_registers(&mut self, warp: &Warp, count: u32, grows: bool) -> Step<bool> {
        let threads = self.launch.threads().next_multiple_of(LANES as u64);
        let at_first = ((PER_MULTIPROCESSOR / threads).min(256) & !7) as u32;
        let Pool { free, held } = &mut self.block.unit.pool;
        let held = held.entry(warp.first_thread).or_insert(at_first);
        if count != *held && grows != (count > *held) {
            return fault(0, FaultKind::Trap, format!("each thread has {held} registers"));
        }
        let Some(left) = (*free + *held).checked_sub(count) else { return Ok(false) };
        (*free, *held) = (left, count);
        self.block.unit.has_changed = true;
        Ok(true)
    }
}
