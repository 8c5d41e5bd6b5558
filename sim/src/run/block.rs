//! Runs a block's warps in turn, from one barrier to the next.

use std::sync::atomic::Ordering::Relaxed;

use super::hopper::Unit;
use super::knowledge::Knowledge;
use super::order::Order;
use super::shared::Shared;
use super::warp::{State, Warp};
use super::{LaneFault, Machine, coordinates};
use crate::program::{Operation, Preset, Program};
use crate::registers::{ALL, LANES, first};
use crate::{Fault, FaultKind, Launch};

/// All of a block but its warps.
#[derive(Default)]
pub(super) struct Block {
    /// Its `blockIdx`, and its place among all blocks.
    pub index: [u32; 3],
    pub number: u32,
    pub shared: Shared,
    pub order: Order,
    pub knowledge: Knowledge,
    pub unit: Box<Unit>,
    /// Trips round any loop by all its warps, since one last polled what others can write.
    pub trips: u64,
}

impl Block {
    pub fn new(program: &Program, launch: &Launch) -> Self {
        let order = Order::new(launch.threads() as usize, program.has_engines);
        Self { shared: Shared::new(program, launch), order, ..Self::default() }
    }
}

/// Why a block stopped running.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    Ended,
    /// Some of its threads gave way at a flag.
    Waits,
}

impl Machine<'_> {
    pub(super) fn start_block(&self, block: &mut Block, warps: &mut [Warp], number: u64) {
        block.index = coordinates(number, self.launch.grid);
        (block.number, block.trips) = (number as u32, 0);
        block.shared.clear();
        block.order.clear();
        if self.program.has_engines {
            *block.unit = Unit::default();
        }
        warps.iter_mut().for_each(Warp::restart);
        for &(register, preset) in &self.program.layout.presets {
            if let Preset::Block(axis) = preset {
                let index = [block.index[axis]; LANES];
                warps.iter_mut().for_each(|warp| warp.registers.set(register, ALL, index));
            }
        }
    }

    pub(super) fn run_block(&mut self, warps: &mut [Warp]) -> Result<Turn, Fault> {
        loop {
            self.check_stop(warps)?;
            let (mut ready, mut yielded) = (false, false);
            for warp in warps.iter_mut() {
                self.run_warp(warp)?;
                for path in &mut warp.paths {
                    ready |= path.state == State::Ready;
                    if path.state == State::Yielded {
                        (path.state, yielded) = (State::Ready, true);
                    }
                }
            }
            if std::mem::take(&mut self.block.unit.has_changed) {
                let paths = warps.iter_mut().flat_map(|warp| &mut warp.paths);
                for path in paths.filter(|path| path.state == State::Blocked) {
                    (path.state, ready) = (State::Ready, true);
                }
            }
            if yielded {
                self.progress |= ready;
                return Ok(Turn::Waits);
            } else if warps.iter().all(|warp| warp.live == 0) {
                let end = self.program.instructions.len() - 1;
                self.check_engines_idle().map_err(|fault| self.locate(&warps[0], end, *fault))?;
                self.progress = true;
                self.block.knowledge.retire(&mut self.global.learned);
                return Ok(Turn::Ended);
            } else if !ready {
                self.pass_barrier(warps)?;
            }
        }
    }

    /// Ends the launch if the driver asks for that, and says where it was.
    fn check_stop(&self, warps: &[Warp]) -> Result<(), Fault> {
        if !self.conditions.stop.is_some_and(|stop| stop.load(Relaxed)) {
            return Ok(());
        }
        let mut paths = warps.iter().flat_map(|warp| warp.paths.iter().map(move |p| (warp, p)));
        paths.find(|(_, path)| path.state == State::Ready).map_or(Ok(()), |(warp, path)| {
            let (lane, message) = (first(path.mask), "the kernel was still running".into());
            Err(self.locate(warp, path.at, LaneFault { lane, kind: FaultKind::Stopped, message }))
        })
    }

    /// When no thread can run, all must be at one barrier.
    fn pass_barrier(&mut self, warps: &mut [Warp]) -> Result<(), Fault> {
        let paths = || warps.iter().flat_map(|warp| warp.paths.iter().map(move |p| (warp, *p)));
        let blocked = paths().find(|(_, path)| path.state == State::Blocked);
        let stuck = blocked.or_else(|| paths().find(|(_, path)| path.state != State::AtBarrier));
        let Some((warp, path)) = stuck.or(paths().next()) else { return Ok(()) };
        let fail = |machine: &Self, kind, message| {
            Err(machine.locate(warp, path.at, LaneFault { lane: first(path.mask), kind, message }))
        };
        let whereabouts = |warp: &Warp, lane: usize| {
            let thread = warp.first_thread + lane;
            match warp.paths.iter().find(|path| path.mask >> lane & 1 == 1) {
                Some(path) => {
                    let line = self.program.origins[path.at].line;
                    format!("it waits for thread {thread}, which waits at line {line}")
                }
                None => format!("it waits for thread {thread}, which has exited"),
            }
        };
        if path.state == State::Blocked {
            return fail(self, FaultKind::Deadlock, "no thread can end this wait".into());
        } else if let State::WaitingFor(absent) = path.state {
            let kind = match &self.program.instructions[path.at].operation {
                Operation::Collective(all) if all.members.is_none() => FaultKind::DivergentBarrier,
                Operation::Hopper(_) => FaultKind::DivergentBarrier,
                _ => FaultKind::Deadlock,
            };
            return fail(self, kind, whereabouts(warp, first(absent)));
        }
        for other in warps.iter() {
            let here = other.paths.iter().find(|p| p.at == path.at).map_or(0, |p| p.mask);
            if here != other.threads {
                let absent = whereabouts(other, first(other.threads & !here));
                return fail(self, FaultKind::DivergentBarrier, absent);
            }
        }
        if let Err(fault) = self.block.order.synchronize_block() {
            return Err(self.locate(warp, path.at, *fault));
        }
        self.tally.executions[path.at] += warps.len() as u64;
        self.block.knowledge.pass_barrier();
        self.progress = true;
        warps.iter_mut().for_each(|warp| warp.polls.clear());
        for path in warps.iter_mut().flat_map(|warp| &mut warp.paths) {
            (path.at, path.state) = (path.at + 1, State::Ready);
        }
        Ok(())
    }
}
