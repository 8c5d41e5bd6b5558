//! One collective, send or receive, as the program asked for it.

use crate::error::{Result, invalid};
use crate::reduce::Reducer;
use crate::sys::{self, ncclDataType_t, ncclRedOp_t};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    AllReduce { op: ncclRedOp_t },
    ReduceScatter { op: ncclRedOp_t },
    Reduce { op: ncclRedOp_t, root: usize },
    AllGather,
    Broadcast { root: usize },
    Send { peer: usize },
    Recv { peer: usize },
}

#[derive(Clone, Copy)]
pub struct Call {
    pub kind: Kind,
    pub input: u64,
    pub output: u64,
    pub count: usize,
    pub datatype: ncclDataType_t,
    pub stream: usize,
}

impl Call {
    pub fn check(&self, rank: usize, size: usize) -> Result<()> {
        let Self { kind, datatype, input, output, .. } = *self;
        if datatype >= sys::ncclNumTypes {
            return Err(invalid(&format!("{kind:?}: there is no type {datatype}")));
        }
        if let Kind::Reduce { root: other, .. }
        | Kind::Broadcast { root: other }
        | Kind::Send { peer: other }
        | Kind::Recv { peer: other } = kind
            && other >= size
        {
            return Err(invalid(&format!("{kind:?}: there are only {size} ranks")));
        }
        if let Kind::AllReduce { op } | Kind::ReduceScatter { op } | Kind::Reduce { op, .. } = kind
        {
            Reducer::new(datatype, op)?;
        }
        let (reads, writes) = self.extents(rank, size);
        let share = (rank * self.bytes()) as u64;
        let in_place = match kind {
            Kind::ReduceScatter { .. } => output == input + share,
            Kind::AllGather => input == output + share,
            _ => input == output,
        };
        if input.max(output) < (input + reads as u64).min(output + writes as u64) && !in_place {
            return Err(invalid(&format!("{kind:?}: its buffers overlap, but are not in place")));
        }
        Ok(())
    }

    /// The bytes of `count` elements.
    pub fn bytes(&self) -> usize {
        self.count
            * match self.datatype {
                sys::ncclInt64 | sys::ncclUint64 | sys::ncclFloat64 => 8,
                sys::ncclInt32 | sys::ncclUint32 | sys::ncclFloat32 => 4,
                sys::ncclFloat16 | sys::ncclBfloat16 => 2,
                _ => 1,
            }
    }

    /// The bytes that it reads and writes on this rank.
    pub fn extents(&self, rank: usize, size: usize) -> (usize, usize) {
        let (reads, writes) = match self.kind {
            Kind::AllReduce { .. } => (1, 1),
            Kind::ReduceScatter { .. } => (size, 1),
            Kind::Reduce { root, .. } => (1, usize::from(root == rank)),
            Kind::AllGather => (1, size),
            Kind::Broadcast { root } => (usize::from(root == rank), 1),
            Kind::Send { .. } => (1, 0),
            Kind::Recv { .. } => (0, 1),
        };
        (reads * self.bytes(), writes * self.bytes())
    }

    pub fn is_collective(&self) -> bool {
        !matches!(self.kind, Kind::Send { .. } | Kind::Recv { .. })
    }

    /// Whether the other rank gets any of this one's input.
    pub fn feeds(&self, from: usize, to: usize) -> bool {
        match self.kind {
            Kind::Reduce { root, .. } | Kind::Send { peer: root } => root == to,
            Kind::Broadcast { root } => root == from,
            Kind::Recv { .. } => false,
            _ => true,
        }
    }
}
