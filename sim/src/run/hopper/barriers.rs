//! Barriers that only some of a block's threads share: `mbarrier`, and `bar` with a count.

use std::mem;

use crate::FaultKind;
use crate::program::Address;
use crate::registers::{ALL, LANES, Mask, Register, each, first, lanes};
use crate::run::access::{addresses, check_alignment};
use crate::run::block::Block;
use crate::run::clocks::{Clock, Engine, Job};
use crate::run::order::{Stamp, THREAD};
use crate::run::warp::Warp;
use crate::run::{Machine, Step, fault};

const BYTES: usize = 8;
/// Of arrivals, and of bytes that are announced or have landed early.
const MOST_COUNT: i64 = (1 << 20) - 1;

#[derive(Default)]
pub(super) struct Mbarrier {
    /// The store that set it up.
    init: Stamp,
    /// Whether a fence has shown that to the copy engine.
    is_published: bool,
    arrivals: u32,
    /// What the current phase still waits for.
    pending_arrivals: u32,
    pending_bytes: i64,
    /// The phases that have ended, and what a wait for the last of them learns.
    ended: u32,
    learned: Clock,
    /// What all arrivals so far have released.
    gathered: Clock,
}

#[derive(Default)]
pub(super) struct Named {
    expected: u32,
    arrived: u32,
    gathered: Clock,
    /// Sets of warps: those that wait, and those that may go on.
    waiting: u32,
    passed: u32,
}

impl Block {
    /// Checks that a thread may use a barrier.
    fn mbarrier(&mut self, thread: usize, address: u64) -> Step<&mut Mbarrier> {
        let lane = thread % LANES;
        let barrier = self.unit.mbarriers.get_mut(&address);
        let Some(barrier) = barrier.filter(|it| self.shared.holds(address, BYTES, it.init)) else {
            let message = format!("no barrier was set up at {address:#x}, or it was overwritten");
            return fault(lane, FaultKind::Uninitialized, message);
        };
        if !self.order.precedes(barrier.init, thread as Stamp) {
            let other = barrier.init & THREAD;
            let message =
                format!("thread {other} set this barrier up, with no barrier between them");
            return fault(lane, FaultKind::Race, message);
        }
        Ok(barrier)
    }

    /// Counts bytes, and ends the phase if nothing is pending.
    fn settle(&mut self, thread: usize, address: u64, bytes: i64) -> Step {
        let barrier = self.unit.mbarriers.get_mut(&address).expect("the caller has checked it");
        barrier.pending_bytes += bytes;
        if barrier.pending_bytes.abs() > MOST_COUNT {
            let message = format!("the barrier counts {} bytes", barrier.pending_bytes);
            return fault(thread % LANES, FaultKind::Trap, message);
        }
        if (barrier.pending_arrivals, barrier.pending_bytes) == (0, 0) {
            (barrier.ended, barrier.pending_arrivals) = (barrier.ended + 1, barrier.arrivals);
            barrier.learned.clone_from(&barrier.gathered);
            barrier
                .learned
                .finish(self.order.clocks_mut().job(Engine::Loads(address), barrier.ended));
            self.unit.has_changed = true;
        }
        Ok(())
    }

    /// A load that is over when the barrier's current phase is.
    pub(super) fn start_load(&mut self, thread: usize, address: u64, bytes: usize) -> Step<Job> {
        let barrier = self.mbarrier(thread, address)?;
        if !barrier.is_published {
            let message = "the thread that set the barrier up made no fence after that";
            return fault(thread % LANES, FaultKind::MissingFence, message);
        }
        let phase = barrier.ended + 1;
        self.settle(thread, address, -(bytes as i64))?;
        Ok(self.order.clocks_mut().start(Engine::Loads(address), phase))
    }
}

impl Machine<'_> {
    pub(super) fn init(
        &mut self,
        warp: &Warp,
        at: Address,
        arrivals: Register,
        mask: Mask,
    ) -> Step {
        let addresses = addresses(&warp.registers, at);
        check_alignment(&addresses, mask, BYTES)?;
        let Block { shared, order, unit, .. } = &mut self.block;
        for lane in lanes(mask) {
            let (thread, arrivals) = (warp.first_thread + lane, warp.registers.row(arrivals)[lane]);
            if !(1..=MOST_COUNT).contains(&arrivals.into()) {
                return fault(
                    lane,
                    FaultKind::Trap,
                    format!("it cannot count {arrivals} arrivals"),
                );
            }
            shared.store(order, thread, addresses[lane], &[0; BYTES], false)?;
            let init = order.now | thread as Stamp;
            let barrier =
                Mbarrier { init, arrivals, pending_arrivals: arrivals, ..Mbarrier::default() };
            unit.mbarriers.insert(addresses[lane], barrier);
        }
        // A later store over the barrier then has another stamp.
        order.tick().map(drop)
    }

    pub(super) fn publish_barriers(&mut self, warp: &Warp, mask: Mask) {
        for barrier in self.block.unit.mbarriers.values_mut() {
            let lane = ((barrier.init & THREAD) as usize).wrapping_sub(warp.first_thread);
            barrier.is_published |= lane < LANES && mask >> lane & 1 == 1;
        }
    }

    pub(super) fn arrive(&mut self, warp: &Warp, at: Address, bytes: Register, mask: Mask) -> Step {
        let (addresses, now) = (addresses(&warp.registers, at), self.block.order.tick()?);
        for lane in lanes(mask) {
            let (thread, address) = (warp.first_thread + lane, addresses[lane]);
            let barrier = self.block.mbarrier(thread, address)?;
            let Some(pending) = barrier.pending_arrivals.checked_sub(1) else {
                return fault(lane, FaultKind::Trap, "this phase has had all its arrivals");
            };
            barrier.pending_arrivals = pending;
            let mut gathered = mem::take(&mut barrier.gathered);
            self.block.order.clocks().release(thread, 1, now, &mut gathered);
            self.block.mbarrier(thread, address)?.gathered = gathered;
            self.block.settle(thread, address, warp.registers.row(bytes)[lane].into())?;
        }
        Ok(())
    }

    /// A test fails at once, as it may on a GPU. If the warp repeats it, it waits.
    pub(super) fn test_phase(
        &mut self,
        warp: &mut Warp,
        (is_over, barrier, parity): (Register, Address, Register),
        at: usize,
        mask: Mask,
    ) -> Step<bool> {
        let (addresses, mut over) = (addresses(&warp.registers, barrier), 0);
        for lane in lanes(mask) {
            let parity = warp.registers.row(parity)[lane];
            if parity > 1 {
                return fault(lane, FaultKind::Trap, format!("the parity is {parity}"));
            }
            let barrier = self.block.mbarrier(warp.first_thread + lane, addresses[lane])?;
            over |= Mask::from(barrier.ended % 2 != parity) << lane;
        }
        let Block { unit, order, .. } = &mut self.block;
        if over != 0 {
            unit.failed_tests.remove(&warp.first_thread);
        } else if unit.failed_tests.insert(warp.first_thread, at) == Some(at) {
            return Ok(false);
        }
        warp.registers.set(is_over, mask, each(|lane| over >> lane & 1));
        while over != 0 {
            let address = addresses[first(over)];
            let alike = lanes(over).filter(|&lane| addresses[lane] == address);
            let alike = alike.fold(0, |all, lane| all | 1 << lane);
            order.clocks_mut().acquire(warp.first_thread, alike, &unit.mbarriers[&address].learned);
            over &= !alike;
        }
        Ok(true)
    }

    /// Brings a whole warp to a named barrier.
    pub(super) fn meet(&mut self, warp: &Warp, operands: [Register; 2], waits: bool) -> Step<bool> {
        let [name, expected] = operands.map(|register| warp.registers.row(register)[0]);
        let (Block { unit, order, .. }, own) = (&mut self.block, 1 << (warp.first_thread / LANES));
        let is_valid = expected > 0 && expected.is_multiple_of(LANES as u32);
        let Some(barrier) = unit.named.get_mut(name as usize).filter(|_| is_valid) else {
            let message = format!("there is no barrier {name} for {expected} threads");
            return fault(0, FaultKind::Trap, message);
        };
        if (barrier.waiting | barrier.passed) & own == 0 {
            if barrier.arrived > 0 && barrier.expected != expected {
                let message = format!("others expect {} threads at this barrier", barrier.expected);
                return fault(0, FaultKind::DivergentBarrier, message);
            }
            let now = order.tick()?;
            order.clocks().release(warp.first_thread, ALL, now, &mut barrier.gathered);
            (barrier.expected, barrier.arrived) = (expected, barrier.arrived + LANES as u32);
            barrier.waiting |= if waits { own } else { 0 };
            if barrier.arrived == expected {
                let Named { gathered, waiting, passed, .. } = mem::take(barrier);
                lanes(waiting)
                    .for_each(|it| order.clocks_mut().acquire(it * LANES, ALL, &gathered));
                (barrier.passed, unit.has_changed) = (passed | waiting, true);
            }
        }
        barrier.passed &= !own;
        Ok(barrier.waiting & own == 0)
    }
}
