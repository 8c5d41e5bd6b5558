//! What a launch did, by instruction, by loop and in all.

use std::ops::AddAssign;

use serde::{Serialize, Serializer};

/// The cost of accesses to memory: 32-byte sectors if global, passes over the banks if shared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Traffic {
    /// Accesses, counted once for each warp.
    pub requests: u64,
    /// The sectors or passes that they took.
    pub cost: u64,
    /// What the same bytes would take at best: packed into whole sectors, or with no conflict.
    pub least: u64,
}

impl Traffic {
    /// Sectors beyond the fewest possible, or bank conflicts.
    pub fn excess(&self) -> u64 {
        self.cost - self.least
    }
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.cost += other.cost;
        self.least += other.least;
    }
}

/// Sums over some instructions. A `cp.async` is both a global load and a shared store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Totals {
    /// Instructions executed, counted once for each warp.
    pub instructions: u64,
    /// Scalar multiply-adds done by `fma`, `mma` and `wgmma`, as if every lane were active.
    pub multiply_adds: u64,
    /// How many of the instructions were `mma`.
    pub mma: u64,
    /// How many were `cp.async`.
    pub async_copies: u64,
    /// How many were `wgmma`.
    pub wgmma: u64,
    /// How many were loads or stores of a tensor's box.
    pub box_copies: u64,
    /// How many were barriers for the whole block.
    pub barriers: u64,
    /// Loads from global memory.
    pub global_loads: Traffic,
    /// Stores to global memory.
    pub global_stores: Traffic,
    /// Loads from shared memory, `ldmatrix` included.
    pub shared_loads: Traffic,
    /// Stores to shared memory.
    pub shared_stores: Traffic,
}

impl Totals {
    /// Extra passes over shared memory, for loads and stores together.
    pub fn bank_conflicts(&self) -> u64 {
        self.shared_loads.excess() + self.shared_stores.excess()
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.instructions += other.instructions;
        self.multiply_adds += other.multiply_adds;
        self.mma += other.mma;
        self.async_copies += other.async_copies;
        self.wgmma += other.wgmma;
        self.box_copies += other.box_copies;
        self.barriers += other.barriers;
        self.global_loads += other.global_loads;
        self.global_stores += other.global_stores;
        self.shared_loads += other.shared_loads;
        self.shared_stores += other.shared_stores;
    }
}

/// An instruction that accessed global or shared memory.
#[derive(Clone, Debug, Serialize)]
pub struct Site {
    /// Its line in the PTX.
    pub line: u32,
    /// Its opcode with modifiers, such as `ld.shared.v4.f32`.
    pub opcode: String,
    /// The loops around it, outermost first, as indices of [`Counters::loops`].
    pub loops: Vec<usize>,
    /// What it did.
    pub totals: Totals,
}

/// A loop of the PTX. One that the compiler unrolled in full is no longer a loop.
#[derive(Clone, Debug, Serialize)]
pub struct Loop {
    /// The line of its first instruction.
    pub line: u32,
    /// The loop around it, as an index of [`Counters::loops`].
    pub parent: Option<usize>,
    /// The most trips that any warp made without leaving it.
    pub most_trips: u64,
    /// What it did, with the loops inside it.
    pub totals: Totals,
}

/// Whose memory a device reaches over a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    /// The GPU with this ordinal.
    Gpu(usize),
    /// The host.
    Host,
}

impl Serialize for Owner {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Gpu(ordinal) => ordinal.serialize(serializer),
            Self::Host => serializer.serialize_str("host"),
        }
    }
}

/// The bytes that a launch moved to and from memory that is not its device's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Link {
    /// The other end.
    pub gpu: Owner,
    /// Bytes of data that it stored there.
    pub stored: u64,
    /// Bytes of data that it loaded from there.
    pub loaded: u64,
    /// Bytes that it stored or loaded there with a scope. Every poll counts.
    pub flags: u64,
}

/// What one launch did.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Counters {
    /// The whole kernel.
    pub totals: Totals,
    /// Each loop of the kernel, whether it ran or not. A loop comes before those inside it.
    pub loops: Vec<Loop>,
    /// Each instruction that accessed global or shared memory.
    pub sites: Vec<Site>,
    /// Each other GPU whose memory it used, in order, and then the host.
    pub links: Vec<Link>,
}

impl Counters {
    /// The main loop, as an index of [`loops`](Self::loops).
    ///
    /// Of the loops that both load from global memory and multiply, or that use `wgmma`, it is the
    /// one that did the most multiply-adds, or the deepest loop inside that which did over half of them.
    pub fn main_loop(&self) -> Option<usize> {
        let work = |index: usize| self.loops[index].totals.multiply_adds;
        let busiest_inside = |parent: Option<usize>| {
            (0..self.loops.len())
                .filter(|&index| self.loops[index].parent == parent && work(index) > 0)
                .filter(|&index| {
                    let totals = &self.loops[index].totals;
                    totals.global_loads.requests + totals.wgmma > 0
                })
                .max_by_key(|&index| work(index))
        };
        let mut main = busiest_inside(None)?;
        while let Some(inner) = busiest_inside(Some(main)).filter(|&i| 2 * work(i) > work(main)) {
            main = inner;
        }
        Some(main)
    }
}
