//! One of NCCL's operations, as a value.

use std::ffi::{c_int, c_void};

use super::nccl_sys::{
    Nccl, cudaStream_t, ncclComm_t, ncclDataType_t, ncclResult_t, ncclSum, ncclUint8,
};

/// `count` is NCCL's: one rank's share, where there are shares. Sums count elements of their type,
/// and the rest count bytes.
#[derive(Clone, Copy)]
pub(super) enum Op {
    AllReduce { data: u64, count: usize, datatype: ncclDataType_t },
    ReduceScatter { from: u64, to: u64, count: usize, datatype: ncclDataType_t },
    Reduce { from: u64, to: u64, count: usize, datatype: ncclDataType_t, root: usize },
    AllGather { from: u64, to: u64, count: usize },
    Broadcast { data: u64, count: usize, root: usize },
    Send { from: u64, count: usize, peer: usize },
    Receive { to: u64, count: usize, peer: usize },
}

impl Op {
    /// An empty one is left out, by every rank that it concerns: its buffers may be null.
    pub fn is_empty(&self) -> bool {
        use Op::*;
        let (AllReduce { count, .. }
        | ReduceScatter { count, .. }
        | Reduce { count, .. }
        | AllGather { count, .. }
        | Broadcast { count, .. }
        | Send { count, .. }
        | Receive { count, .. }) = *self;
        count == 0
    }

    /// # Safety
    ///
    /// The communicator and the stream live, and are of one GPU. The addresses are that GPU's, and
    /// hold what the counts say until the stream has passed the operation.
    pub unsafe fn call(self, nccl: &Nccl, comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t {
        let (at, rank) = (|address: u64| address as *mut c_void, |rank: usize| rank as c_int);
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::AllReduce { data, count, datatype } => {
                    nccl.ncclAllReduce(at(data), at(data), count, datatype, ncclSum, comm, stream)
                }
                Self::ReduceScatter { from, to, count, datatype } => {
                    nccl.ncclReduceScatter(at(from), at(to), count, datatype, ncclSum, comm, stream)
                }
                Self::Reduce { from, to, count, datatype, root } => {
                    let root = rank(root);
                    nccl.ncclReduce(at(from), at(to), count, datatype, ncclSum, root, comm, stream)
                }
                Self::AllGather { from, to, count } => {
                    nccl.ncclAllGather(at(from), at(to), count, ncclUint8, comm, stream)
                }
                Self::Broadcast { data, count, root } => {
                    let root = rank(root);
                    nccl.ncclBroadcast(at(data), at(data), count, ncclUint8, root, comm, stream)
                }
                Self::Send { from, count, peer } => {
                    nccl.ncclSend(at(from), count, ncclUint8, rank(peer), comm, stream)
                }
                Self::Receive { to, count, peer } => {
                    nccl.ncclRecv(at(to), count, ncclUint8, rank(peer), comm, stream)
                }
            }
        }
    }
}
