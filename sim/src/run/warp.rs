//! Runs one warp. Lanes that branch apart become separate paths, which join when they meet.

use super::copies::Copies;
use super::polling::Polls;
use super::{Machine, Step, fault};
use crate::program::{Operation, Program};
use crate::registers::{LANES, Mask, Registers, first, lanes};
use crate::{Fault, FaultKind};

/// Loop trips before the next warp gets a turn, so that one which spins does not starve the rest.
const TRIPS_PER_TURN: u64 = 1 << 12;
/// Loop trips after which a block is taken never to end. Honest work this long would take minutes.
const MOST_TRIPS: u64 = 1 << 24;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Ready,
    /// It gives way to other lanes, warps and blocks, after an access to a flag.
    Yielded,
    AtBarrier,
    /// It waits for some of the other warps, or for an engine.
    Blocked,
    /// At a collective instruction, which these lanes have not reached.
    WaitingFor(Mask),
}

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
pub(super) struct Path {
    pub at: usize,
    pub mask: Mask,
    pub state: State,
}

pub(super) struct Warp {
    pub registers: Registers,
    /// The place in its block of lane 0.
    pub first_thread: usize,
    /// The lanes that have a thread.
    pub threads: Mask,
    /// Those that have not exited.
    pub live: Mask,
    pub paths: Vec<Path>,
    /// Each lane's local memory, one after another.
    pub local: Vec<u8>,
    pub copies: Copies,
    pub polls: Polls,
    /// For each loop, its trips since it was last entered.
    trips: Vec<u64>,
    /// Trips round any loop in this turn.
    turn: u64,
}

impl Warp {
    pub fn new(
        program: &Program,
        registers: Registers,
        first_thread: usize,
        threads: Mask,
    ) -> Self {
        Self {
            registers,
            first_thread,
            threads,
            live: 0,
            paths: Vec::new(),
            local: vec![0xff; LANES * program.layout.local_bytes],
            copies: Copies::default(),
            polls: Polls::default(),
            trips: vec![0; program.flow.loops.len()],
            turn: 0,
        }
    }

    pub fn restart(&mut self) {
        self.live = self.threads;
        self.copies.clear();
        self.polls.clear();
        self.trips.fill(0);
        self.park(0, self.threads, State::Ready);
    }

    /// Leaves lanes at an instruction. If others are there, they all try it again together, at once
    /// unless some have yielded.
    fn park(&mut self, at: usize, mask: Mask, state: State) {
        if mask == 0 {
            return;
        }
        match self.paths.iter_mut().find(|path| path.at == at) {
            Some(path) => {
                let yielded = [path.state, state].contains(&State::Yielded);
                path.mask |= mask;
                path.state = if yielded { State::Yielded } else { State::Ready };
            }
            None => self.paths.push(Path { at, mask, state }),
        }
    }

    fn exit(&mut self, mask: Mask) {
        self.live &= !mask;
        for path in self.paths.iter_mut().filter(|path| matches!(path.state, State::WaitingFor(_)))
        {
            path.state = State::Ready;
        }
    }

    /// The index and rank of the earliest path that can run.
    fn earliest(&self, program: &Program) -> Option<(usize, u32)> {
        let ready = self.paths.iter().enumerate().filter(|(_, path)| path.state == State::Ready);
        ready.map(|(index, path)| (index, program.flow.positions[path.at].rank)).min_by_key(|p| p.1)
    }
}

impl Machine<'_> {
    /// Runs a warp until all its lanes wait or exit, or its turn is over.
    pub(super) fn run_warp(&mut self, warp: &mut Warp) -> Result<(), Fault> {
        (warp.turn, warp.polls.repeats) = (0, 0);
        while let Some((index, _)) =
            warp.earliest(self.program).filter(|_| warp.turn < TRIPS_PER_TURN)
        {
            let Path { mut at, mask, .. } = warp.paths.swap_remove(index);
            self.run_path(warp, &mut at, mask).map_err(|fault| self.locate(warp, at, *fault))?;
        }
        Ok(())
    }

    /// Runs lanes until they branch, wait, exit or catch up with others, and parks them.
    fn run_path(&mut self, warp: &mut Warp, at: &mut usize, mask: Mask) -> Step {
        let program = self.program;
        let others = warp.earliest(program).map_or(u32::MAX, |(_, rank)| rank);
        loop {
            let (instruction, position) = (&program.instructions[*at], program.flow.positions[*at]);
            if position.rank >= others {
                warp.park(*at, mask, State::Ready);
                return Ok(());
            }
            if let (true, Some(index)) = (position.starts_trip, position.inside) {
                self.start_trip(warp, index as usize, mask)?;
            }
            let active = match instruction.guard {
                Some((predicate, flip)) => mask & (warp.registers.mask(predicate) ^ flip),
                None => mask,
            };
            if active != 0 {
                if !instruction.sums.is_empty() {
                    self.touch_sums(warp, &instruction.sums, active)?;
                }
                let goes_on = self.execute(warp, &instruction.operation, *at, active)?;
                if !goes_on {
                    warp.park(*at + 1, mask & !active, State::Ready);
                    return Ok(());
                }
            }
            *at += 1;
        }
    }

    /// Executes an instruction. Says whether the lanes go on to the next, or else parks them.
    #[inline(always)]
    fn execute(
        &mut self,
        warp: &mut Warp,
        operation: &Operation,
        at: usize,
        mask: Mask,
    ) -> Step<bool> {
        match operation {
            Operation::Compute(compute) | Operation::MultiplyAdd(compute) => {
                compute(&mut warp.registers, mask);
            }
            Operation::Load(access) | Operation::Store(access) => {
                match operation {
                    Operation::Load(_) => self.load(warp, access, at, mask)?,
                    _ => self.store(warp, access, at, mask)?,
                }
                if std::mem::take(&mut warp.polls.yields) {
                    self.tally.executions[at] += 1;
                    warp.park(at + 1, mask, State::Yielded);
                    return Ok(false);
                }
            }
            Operation::SystemFence => {
                self.global.fence(&mut self.block, warp.first_thread, mask)?
            }
            Operation::AsyncCopy(copy) => self.start_copy(warp, copy, at, mask)?,
            Operation::CommitCopies => warp.copies.commit(mask),
            Operation::WaitForCopies(newest) => self.finish_copies(warp, *newest, mask),
            Operation::Branch(target) => warp.park(*target, mask, State::Ready),
            Operation::Switch(selector, targets) => {
                for lane in lanes(mask) {
                    let index = warp.registers.row(*selector)[lane];
                    let Some(&target) = targets.get(index as usize) else {
                        return fault(lane, FaultKind::Trap, format!("there is no target {index}"));
                    };
                    warp.park(target, 1 << lane, State::Ready);
                }
            }
            Operation::Barrier => {
                warp.park(at, mask, State::AtBarrier);
                return Ok(false);
            }
            Operation::Collective(collective) => match warp.absent(collective.members, mask)? {
                0 => self.collective(warp, collective, at, mask)?,
                absent => {
                    warp.park(at, mask, State::WaitingFor(absent));
                    return Ok(false);
                }
            },
            Operation::Hopper(hopper) => {
                let absent = if hopper.is_aligned() { warp.absent(None, mask)? } else { 0 };
                if absent != 0 || !self.hopper(warp, hopper, at, mask)? {
                    let state =
                        if absent == 0 { State::Blocked } else { State::WaitingFor(absent) };
                    warp.park(at, mask, state);
                    return Ok(false);
                }
            }
            Operation::Exit => warp.exit(mask),
            Operation::Trap => return fault(first(mask), FaultKind::Trap, "the kernel gave up"),
        }
        self.tally.executions[at] += 1;
        Ok(!matches!(operation, Operation::Branch(_) | Operation::Switch(..) | Operation::Exit))
    }

    fn start_trip(&mut self, warp: &mut Warp, index: usize, mask: Mask) -> Step {
        self.program.flow.loops[index].children.iter().for_each(|&child| warp.trips[child] = 0);
        warp.trips[index] += 1;
        self.tally.most_trips[index] = self.tally.most_trips[index].max(warp.trips[index]);
        warp.turn += 1;
        self.block.trips += 1;
        if self.block.trips > MOST_TRIPS {
            let message = format!("the block is still looping after {MOST_TRIPS} trips");
            return fault(first(mask), FaultKind::Deadlock, message);
        }
        Ok(())
    }
}
