//! Runs a block's warps in turn, from one barrier to the next.

use super::warp::{State, Warp};
use super::{LaneFault, Machine};
use crate::program::{Operation, Preset};
use crate::registers::{ALL, LANES, first};
use crate::{Fault, FaultKind};

impl Machine<'_> {
    pub(super) fn run_block(&mut self, warps: &mut [Warp]) -> Result<(), Fault> {
        self.trips = 0;
        self.global.start_block();
        self.shared.clear();
        self.order.clear();
        warps.iter_mut().for_each(Warp::restart);
        for &(register, preset) in &self.program.layout.presets {
            if let Preset::Block(axis) = preset {
                let index = [self.block[axis]; LANES];
                warps.iter_mut().for_each(|warp| warp.registers.set(register, ALL, index));
            }
        }
        while warps.iter().any(|warp| warp.live != 0) {
            if warps.iter().flat_map(|warp| &warp.paths).all(|path| path.state != State::Ready) {
                self.pass_barrier(warps)?;
            }
            warps.iter_mut().try_for_each(|warp| self.run_warp(warp))?;
        }
        Ok(())
    }

    /// When no thread can run, all must be at one barrier.
    fn pass_barrier(&mut self, warps: &mut [Warp]) -> Result<(), Fault> {
        let paths = || warps.iter().flat_map(|warp| warp.paths.iter().map(move |p| (warp, *p)));
        let stuck = paths().find(|(_, path)| path.state != State::AtBarrier);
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
        if let State::WaitingFor(absent) = path.state {
            let kind = match &self.program.instructions[path.at].operation {
                Operation::Collective(all) if all.members.is_none() => FaultKind::DivergentBarrier,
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
        if let Err(fault) = self.order.synchronize_block() {
            return Err(self.locate(warp, path.at, *fault));
        }
        self.tally.executions[path.at] += warps.len() as u64;
        for path in warps.iter_mut().flat_map(|warp| &mut warp.paths) {
            (path.at, path.state) = (path.at + 1, State::Ready);
        }
        Ok(())
    }
}
