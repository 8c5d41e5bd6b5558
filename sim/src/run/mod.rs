//! Runs a launch: one block at a time, and in each block one warp at a time.

mod access;
mod block;
mod clocks;
mod collective;
mod copies;
mod engines;
mod global;
mod grid;
mod hopper;
mod knowledge;
mod order;
mod polling;
mod shared;
mod tally;
mod traffic;
mod warp;

use self::block::Block;
use self::global::Global;
use self::tally::Tally;
use self::warp::Warp;
use crate::program::{Preset, Program};
use crate::registers::{ALL, LANES, Registers, each};
use crate::{Conditions, Counters, Fault, FaultKind, Launch, Memory, Place};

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
    conditions: &'a Conditions<'a>,
    global: Global<'a>,
    tally: Tally,
    /// The block that is running.
    block: Block,
    /// How many polls that see nothing new a warp may make in one turn.
    patience: u32,
    /// Whether any block has done more than spin since this was cleared.
    progress: bool,
    delays: Option<fastrand::Rng>,
}

pub(crate) fn run(
    program: &Program,
    launch: &Launch,
    parameters: &[u8],
    memory: &Memory,
    conditions: &Conditions,
) -> Result<Counters, Fault> {
    let global = Global::new(program, memory);
    let delays = |seed| polling::delays(seed, memory.device.ordinal, global.launch);
    let mut machine = Machine {
        program,
        launch,
        parameters,
        conditions,
        delays: conditions.delays.map(delays),
        global,
        tally: Tally::new(program),
        block: Block::default(),
        patience: 1,
        progress: false,
    };
    machine.run_grid()?;
    Ok(Counters { links: machine.global.links(), ..machine.tally.counters(program) })
}

impl Machine<'_> {
    /// A warp whose registers hold all that is the same for every block.
    fn new_warp(&self, first_thread: usize) -> Warp {
        let Launch { grid, block, .. } = *self.launch;
        let mut registers = Registers::with_rows(self.program.layout.rows as usize);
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
            place: Some(Place { block: self.block.index, thread }),
            line: Some(origin.line),
            ..Fault::new(fault.kind, format!("{}: {}", origin.opcode, fault.message))
        }
    }
}

fn coordinates(index: u64, shape: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = shape.map(u64::from);
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}
