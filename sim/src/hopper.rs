//! The instructions of compute capability 9.0 that start asynchronous work, or wait for it.

use crate::program::Address;
use crate::ptx::Type;
use crate::registers::Register;

pub(crate) enum Hopper {
    /// `mbarrier.init`
    InitBarrier {
        barrier: Address,
        arrivals: Register,
    },
    /// `mbarrier.arrive`, which may first announce bytes.
    Arrive {
        barrier: Address,
        bytes: Register,
    },
    /// `mbarrier.try_wait.parity`
    TestPhase {
        is_over: Register,
        barrier: Address,
        parity: Register,
    },
    /// `bar.sync` with a count of threads, or `bar.arrive`.
    NamedBarrier {
        name: Register,
        threads: Register,
        waits: bool,
    },
    /// `mapa`. Each block is a cluster of its own.
    MapToBlock {
        to: Register,
        address: Register,
        block: Register,
    },
    /// `fence.proxy.async`
    ProxyFence,
    /// `fence.mbarrier_init`
    InitFence,
    /// `cp.async.bulk.tensor`: a load, which names a barrier, or else a store.
    CopyBox(BoxCopy),
    CommitStores,
    /// Waits for all but this many of the newest groups.
    WaitForStores(u32),
    /// `wgmma.fence`
    ProductFence,
    Product(Product),
    CommitProducts,
    /// Waits for all but this many of the newest groups.
    WaitForProducts(u32),
    /// `setmaxnreg`
    SetRegisters {
        count: u32,
        grows: bool,
    },
}

impl Hopper {
    /// Whether all 32 lanes must execute it together.
    pub fn is_aligned(&self) -> bool {
        use Hopper::*;
        matches!(self, NamedBarrier { .. } | SetRegisters { .. } | Product(_))
            || matches!(self, ProductFence | CommitProducts | WaitForProducts(_))
    }
}

pub(crate) struct BoxCopy {
    pub shared: Address,
    /// The tensor map's generic address.
    pub map: Register,
    pub corner: Vec<Register>,
    pub barrier: Option<Address>,
}

/// `wgmma.mma_async` of two 16-bit matrices in shared memory: 64 rows by 16 deep, with f32 sums.
pub(crate) struct Product {
    pub element: Type,
    /// Four for each 8 columns.
    pub sums: Vec<Register>,
    /// Of A and of B, as are the next.
    pub descriptors: [Register; 2],
    /// Whether its rows or columns are contiguous, and not K.
    pub transposed: [bool; 2],
    /// A predicate: whether the old sums count.
    pub adds: Register,
}

impl Product {
    pub const DEPTH: usize = 16;
    pub const WARP_ROWS: usize = 16;

    pub fn columns(&self) -> usize {
        2 * self.sums.len()
    }

    /// Of one warp.
    pub fn multiply_adds(&self) -> u64 {
        (Self::WARP_ROWS * self.columns() * Self::DEPTH) as u64
    }
}
