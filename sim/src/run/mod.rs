//! Runs a launch: one block after another, and in each block one warp at a time.

mod access;
mod block;
mod collective;
mod copies;
mod global;
mod order;
mod shared;
mod tally;
mod traffic;
mod warp;

use std::cell::RefCell;

use self::global::Global;
use self::order::Order;
use self::shared::Shared;
use self::tally::Tally;
use self::warp::Warp;
use crate::program::{Preset, Program};
use crate::registers::{ALL, LANES, Registers, each};
use crate::{Counters, Fault, FaultKind, Launch, Memory, Place};

thread_local! {
    /// Register files are large, and faulting their pages in would cost more than a small launch.
    static SPARE_REGISTERS: RefCell<Vec<Registers>> = const { RefCell::new(Vec::new()) };
}

/// A fault in one lane of the warp that is running.
struct LaneFault {
    lane: usize,
    kind: FaultKind,
    message: String,
}

type Step<T = ()> = Result<T, Box<LaneFault>>;

#[cold]
fn fault<T>(lane: usize, kind: FaultKind, message: impl Into<String>) -> Step<T> {
    Err(Box::new(LaneFault { lane, kind, message: message.into() }))
}

/// All of a launch but its warps.
struct Machine<'a> {
    program: &'a Program,
    launch: &'a Launch,
    parameters: &'a [u8],
    global: Global<'a>,
    shared: Shared,
    order: Order,
    tally: Tally,
    block: [u32; 3],
    /// Trips round any loop by all warps of this block.
    trips: u64,
}

pub(crate) fn run(
    program: &Program,
    launch: &Launch,
    parameters: &[u8],
    memory: &mut Memory,
) -> Result<Counters, Fault> {
    let mut machine = Machine {
        program,
        launch,
        parameters,
        global: Global::new(program, memory),
        shared: Shared::new(program, launch),
        order: Order::new(launch.threads() as usize),
        tally: Tally::new(program),
        block: [0; 3],
        trips: 0,
    };
    let mut warps: Vec<_> = (0..launch.threads() as usize)
        .step_by(LANES)
        .map(|first_thread| machine.new_warp(first_thread))
        .collect();
    let outcome =
        (0..launch.grid.iter().map(|&side| u64::from(side)).product()).try_for_each(|n| {
            machine.block = coordinates(n, launch.grid);
            machine.run_block(&mut warps)
        });
    SPARE_REGISTERS.with_borrow_mut(|spare| spare.extend(warps.into_iter().map(|w| w.registers)));
    outcome.map(|()| machine.tally.counters(program))
}

impl Machine<'_> {
    /// A warp whose registers hold all that is the same for every block.
    fn new_warp(&self, first_thread: usize) -> Warp {
        let Launch { grid, block, .. } = *self.launch;
        let mut registers = SPARE_REGISTERS.with_borrow_mut(Vec::pop).unwrap_or_default();
        registers.reserve(self.program.layout.rows as usize);
        for &(register, preset) in &self.program.layout.presets {
            let values = each(|lane| match preset {
                Preset::Literal(bits) => bits,
                Preset::Thread(axis) => {
                    coordinates((first_thread + lane) as u64, block)[axis].into()
                }
                Preset::BlockSize(axis) => block[axis].into(),
                Preset::GridSize(axis) => grid[axis].into(),
                Preset::Lane => lane as u64,
                Preset::Block(_) => 0,
            });
            registers.set_bits(register, ALL, values);
        }
        let threads = (self.launch.threads() as usize - first_thread).min(LANES);
        Warp::new(self.program, registers, first_thread, ALL >> (LANES - threads))
    }

    /// Says where in the launch, and at which instruction, a fault happened.
    fn locate(&self, warp: &Warp, at: usize, fault: LaneFault) -> Fault {
        let origin = &self.program.origins[at];
        let thread = coordinates((warp.first_thread + fault.lane) as u64, self.launch.block);
        Fault {
            place: Some(Place { block: self.block, thread }),
            line: Some(origin.line),
            ..Fault::new(fault.kind, format!("{}: {}", origin.opcode, fault.message))
        }
    }
}

fn coordinates(index: u64, shape: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = shape.map(u64::from);
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}
