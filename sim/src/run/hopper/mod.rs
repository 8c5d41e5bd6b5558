//! Runs the instructions of compute capability 9.0. Lanes that must wait stay at theirs, and try it
//! again whenever anything has changed.

mod barriers;
mod boxes;
mod products;
mod registers;

use std::collections::BTreeMap;

use self::barriers::{Mbarrier, Named};
use self::products::Warpgroup;
use self::registers::Pool;
use super::engines::describe;
use super::warp::Warp;
use super::{Machine, Step, fault};
use crate::FaultKind;
use crate::hopper::Hopper;
use crate::registers::{LANES, Mask, lanes};

const WARPGROUP: usize = 4 * LANES;

/// A block's state for these instructions.
#[derive(Default)]
pub(super) struct Unit {
    /// Whether lanes that wait may now be able to go on.
    pub has_changed: bool,
    /// By address.
    mbarriers: BTreeMap<u64, Mbarrier>,
    named: [Named; 16],
    /// By warp, the test of a phase that failed last.
    failed_tests: BTreeMap<usize, usize>,
    /// The groups of stores that each thread has committed.
    committed_stores: BTreeMap<usize, u32>,
    warpgroups: [Warpgroup; 8],
    pool: Pool,
}

impl Machine<'_> {
    /// Says whether the lanes go on, or else must wait.
    pub(super) fn hopper(
        &mut self,
        warp: &mut Warp,
        operation: &Hopper,
        at: usize,
        mask: Mask,
    ) -> Step<bool> {
        let threads = lanes(mask).map(|lane| warp.first_thread + lane);
        match *operation {
            Hopper::TestPhase { is_over, barrier, parity } => {
                return self.test_phase(warp, (is_over, barrier, parity), at, mask);
            }
            Hopper::NamedBarrier { name, threads, waits } => {
                return self.meet(warp, [name, threads], waits);
            }
            Hopper::WaitForProducts(newest) => return self.wait_for_products(warp, newest),
            Hopper::SetRegisters { count, grows } => return self.set_registers(warp, count, grows),
            Hopper::InitBarrier { barrier, arrivals } => {
                self.init(warp, barrier, arrivals, mask)?
            }
            Hopper::Arrive { barrier, bytes } => self.arrive(warp, barrier, bytes, mask)?,
            Hopper::MapToBlock { to, address, block } => {
                if let Some(lane) = lanes(mask).find(|&lane| warp.registers.row(block)[lane] != 0) {
                    return fault(lane, FaultKind::OutOfBounds, "its cluster has no other block");
                }
                warp.registers.set(to, mask, *warp.registers.row(address));
            }
            Hopper::InitFence => self.publish_barriers(warp, mask),
            Hopper::ProxyFence => {
                self.publish_barriers(warp, mask);
                let now = self.block.order.tick()?;
                threads.for_each(|thread| self.block.order.clocks_mut().fences[thread] = now);
            }
            Hopper::CopyBox(ref copy) => self.copy_boxes(warp, copy, at, mask)?,
            Hopper::CommitStores => {
                threads.for_each(|it| *self.block.unit.committed_stores.entry(it).or_default() += 1)
            }
            Hopper::WaitForStores(newest) => {
                threads.for_each(|it| self.wait_for_stores(it, newest))
            }
            Hopper::ProductFence => self.fence_products(warp),
            Hopper::Product(ref product) => self.start_product(warp, product, at)?,
            Hopper::CommitProducts => self.commit_products(warp),
        }
        Ok(true)
    }

    /// A block's shared memory and registers go to the next as it ends.
    pub(super) fn check_engines_idle(&self) -> Step {
        let unfinished = self.block.order.clocks.as_ref().and_then(|clocks| clocks.unfinished());
        unfinished.map(describe).map_or(Ok(()), |(kind, work)| {
            fault(0, kind, format!("the block ends, and nothing has waited for {work}"))
        })
    }
}
