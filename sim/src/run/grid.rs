//! Runs a launch's blocks. Each runs until it ends or waits for a flag, and only then does the next
//! start, if the GPU has room for it. When all that are resident wait, the launch sleeps.

use std::mem;
use std::time::Duration;

use super::Machine;
use super::block::{Block, Turn};
use super::warp::Warp;
use crate::Fault;
use crate::memory::hold_still;

/// The longest sleep on flags in one allocation. A kernel's store ends it early; the host's cannot.
const NAP: Duration = Duration::from_millis(4);
/// The same for flags in several, as only stores to the first of them end it.
const SHORT_NAP: Duration = Duration::from_micros(250);
/// The polls that the oldest block makes after a nap that nothing ended. A spin that looks at an
/// abort flag once in 1,024 polls then does so within 50 ms, for little of the host's time.
const BURST: u32 = 128;
/// The fraction of those that the other blocks make.
const OTHERS: u32 = 16;
/// The polls of each block after one has ended in a burst, as they are likely to give up too.
const FINAL_BURST: u32 = 2048;

/// A block that has started.
struct Resident {
    block: Block,
    warps: Vec<Warp>,
}

impl Machine<'_> {
    pub(super) fn run_grid(&mut self) -> Result<(), Fault> {
        let blocks: u64 = self.launch.grid.iter().map(|&side| u64::from(side)).product();
        let threads = self.launch.threads() as usize;
        let room =
            self.conditions.resident_threads.map_or(usize::MAX, |all| (all / threads).max(1));
        let (mut waiting, mut spare) = (Vec::new(), None);
        let (mut unstarted, mut burst) = (0..blocks, 1);
        loop {
            self.progress = false;
            self.global.clear_watches();
            self.patience = burst;
            for mut resident in mem::take(&mut waiting) {
                if self.take_turn(&mut resident)? == Turn::Waits {
                    self.patience = (burst / OTHERS).max(1);
                    waiting.push(resident);
                } else if burst > 1 {
                    self.patience = FINAL_BURST;
                }
            }
            self.patience = 1;
            while waiting.len() < room
                && let Some(number) = unstarted.next()
            {
                let mut resident = spare.take().unwrap_or_else(|| self.new_resident());
                self.start_block(&mut resident.block, &mut resident.warps, number);
                match self.take_turn(&mut resident)? {
                    Turn::Waits => waiting.push(resident),
                    Turn::Ended => spare = Some(resident),
                }
            }
            if waiting.is_empty() {
                return self.global.check_mapped();
            }
            burst = if self.progress { 1 } else { self.nap()? };
        }
    }

    fn new_resident(&self) -> Resident {
        let first_threads = (0..self.launch.threads() as usize).step_by(crate::registers::LANES);
        Resident {
            block: Block::new(self.program, self.launch),
            warps: first_threads.map(|first_thread| self.new_warp(first_thread)).collect(),
        }
    }

    fn take_turn(&mut self, Resident { block, warps }: &mut Resident) -> Result<Turn, Fault> {
        let _still = hold_still();
        mem::swap(&mut self.block, block);
        let turn = self.run_block(warps);
        mem::swap(&mut self.block, block);
        turn
    }

    /// Gives the host's processor away, and says how many polls the next turn should have.
    fn nap(&mut self) -> Result<u32, Fault> {
        let (timeout, burst) = match self.global.watched() {
            // Nobody else can end these spins, so they go on until they count as a deadlock.
            0 => return Ok(FINAL_BURST),
            1 => (NAP, BURST),
            _ => (SHORT_NAP, BURST / OTHERS),
        };
        self.global.check_mapped()?;
        if let Some(on_wait) = self.conditions.on_wait {
            on_wait();
        }
        Ok(if self.global.sleep(timeout) { 1 } else { burst })
    }
}
