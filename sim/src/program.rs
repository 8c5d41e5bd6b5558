//! A decoded kernel: what `decode` makes and `run` executes.

use crate::flow::Flow;
use crate::hopper::Hopper;
use crate::ptx::{Space, Type};
use crate::registers::{Mask, Register, Registers};

/// The address of a block's first shared byte, so that a null pointer is out of bounds.
pub(crate) const SHARED_BASE: usize = 1024;

/// The low bits of a generic address, which hold the address within a window.
pub(crate) const WINDOW_BITS: u32 = 40;

/// Where a state space starts among generic addresses. Global addresses are generic as they are.
pub(crate) fn window(space: Space) -> u64 {
    match space {
        Space::Global | Space::Register => 0,
        other => (other as u64) << WINDOW_BITS,
    }
}

pub(crate) struct Program {
    /// The last one is an unguarded exit.
    pub instructions: Vec<Instruction>,
    /// Where each instruction came from.
    pub origins: Vec<Origin>,
    pub flow: Flow,
    pub layout: Layout,
    /// The bytes of the smallest load or store that may reach each of these spaces, up to 4.
    pub smallest_global: usize,
    pub smallest_shared: usize,
    pub has_fences: bool,
    /// Whether it has any [`Hopper`] instruction, whose checks would slow the others down.
    pub has_engines: bool,
}

impl Program {
    pub fn new(instructions: Vec<Instruction>, origins: Vec<Origin>, layout: Layout) -> Self {
        let operations = || instructions.iter().map(|instruction| &instruction.operation);
        let smallest = |space| {
            let sizes = operations().filter_map(|operation| match operation {
                Operation::Load(access) | Operation::Store(access) => {
                    access.space.is_none_or(|named| named == space).then(|| access.bytes())
                }
                _ => None,
            });
            sizes.fold(4, usize::min)
        };
        Self {
            smallest_global: smallest(Space::Global),
            smallest_shared: smallest(Space::Shared),
            has_fences: operations().any(|operation| matches!(operation, Operation::SystemFence)),
            has_engines: operations().any(|operation| matches!(operation, Operation::Hopper(_))),
            flow: Flow::of(&instructions),
            instructions,
            origins,
            layout,
        }
    }
}

/// The storage that a kernel needs.
#[derive(Default)]
pub(crate) struct Layout {
    pub rows: u32,
    /// The registers that hold a value from the start.
    pub presets: Vec<(Register, Preset)>,
    pub static_shared: usize,
    /// Where dynamic shared memory starts, counted from the first shared byte.
    pub dynamic_shared_offset: usize,
    pub local_bytes: usize,
    /// The module's `.const` and `.global` variables, which kernels may only read.
    pub constants: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Preset {
    Literal(u64),
    Thread(usize),
    Block(usize),
    BlockSize(usize),
    GridSize(usize),
    Lane,
}

pub(crate) struct Origin {
    pub line: u32,
    pub opcode: Box<str>,
}

pub(crate) struct Instruction {
    /// A predicate, and the mask to flip it with.
    pub guard: Option<(Register, Mask)>,
    pub operation: Operation,
    /// The rows of its registers in which some `wgmma` keeps sums, unless it is one itself.
    pub sums: Vec<u32>,
}

/// Something that reads and writes only registers, in the lanes given.
pub(crate) type Compute = Box<dyn Fn(&mut Registers, Mask) + Send + Sync>;

pub(crate) enum Operation {
    Compute(Compute),
    /// As `Compute`, but counted.
    MultiplyAdd(Compute),
    Load(Box<Access>),
    Store(Box<Access>),
    SystemFence,
    AsyncCopy(Box<AsyncCopy>),
    CommitCopies,
    /// Waits until at most this many of the newest groups are pending; with none, for all copies.
    WaitForCopies(Option<u32>),
    Branch(usize),
    /// Branches to the target that a register selects.
    Switch(Register, Vec<usize>),
    /// A barrier for the whole block.
    Barrier,
    Collective(Box<Collective>),
    Hopper(Box<Hopper>),
    Exit,
    Trap,
}

#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub base: Register,
    pub offset: i64,
}

/// A load or a store.
pub(crate) struct Access {
    /// None for a generic address.
    pub space: Option<Space>,
    pub address: Address,
    pub element: Type,
    /// One for each element of a vector.
    pub registers: Vec<Register>,
    pub coherence: Coherence,
}

/// Which of the launch's stores to global memory an access may meet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Coherence {
    /// None at all: `ld.global.nc`.
    ReadOnly,
    /// Those that a barrier or the thread's own program orders it with.
    Ordered,
    /// Any.
    Volatile,
    /// Any, and those of other devices if its scope allows.
    Flag(Scoped),
}

/// The semantics and the scope of an access to a flag.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Scoped {
    /// Whether it is an acquire or a release, rather than relaxed.
    pub orders: bool,
    /// Whether it is `.sys`, rather than `.cta` or `.gpu`.
    pub system: bool,
}

impl Access {
    pub fn bytes(&self) -> usize {
        self.element.bytes() * self.registers.len()
    }
}

/// A `cp.async`.
pub(crate) struct AsyncCopy {
    pub to: Address,
    pub from: Address,
    pub bytes: usize,
    pub source_bytes: SourceBytes,
}

/// How much of a `cp.async` is read. The rest is filled with zeros.
pub(crate) enum SourceBytes {
    Count(Register),
    /// None where this predicate is true, and otherwise all.
    NoneIf(Register),
}

/// An instruction that lanes of a warp execute together, after waiting for each other.
pub(crate) struct Collective {
    /// The lanes that take part. With none, all 32 must.
    pub members: Option<Register>,
    pub kind: CollectiveKind,
}

pub(crate) enum CollectiveKind {
    /// `bar.warp.sync`, the only one of these that orders memory.
    Barrier,
    Vote(Compute),
    Shuffle(Shuffle),
    LoadMatrices {
        to: Vec<Register>,
        space: Option<Space>,
        address: Address,
        transpose: bool,
    },
    StoreMatrices {
        from: Vec<Register>,
        address: Address,
    },
    /// Gives the chosen lane's number, and whether each is that one.
    Elect([Register; 2]),
    Mma(Mma),
}

pub(crate) struct Shuffle {
    pub mode: ShuffleMode,
    pub to: Register,
    pub in_range: Option<Register>,
    pub value: Register,
    pub lane: Register,
    pub bounds: Register,
}

#[derive(Clone, Copy)]
pub(crate) enum ShuffleMode {
    Up,
    Down,
    Butterfly,
    Index,
}

/// `D = A·B + C`, with a 16×8 result in f32.
pub(crate) struct Mma {
    pub element: Type,
    pub d: [Register; 4],
    /// Two registers for each of `b`.
    pub a: Vec<Register>,
    pub b: Vec<Register>,
    pub c: [Register; 4],
}

impl Mma {
    pub fn multiply_adds(&self) -> u64 {
        let depth = self.b.len() * 16 / self.element.bytes();
        16 * 8 * depth as u64
    }
}
