//! What a rank says about each call, so that its peers can check that they mean the same.

use std::fmt;

use super::{Algorithm, Reduction};
use crate::tensor::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Barrier,
    AllReduce,
    ReduceScatter,
    AllGather,
    AllToAll,
    Broadcast,
    Alloc,
    Duplicate,
    Commons,
}

impl Kind {
    const ALL: [Self; 9] = {
        use Kind::*;
        [
            Barrier,
            AllReduce,
            ReduceScatter,
            AllGather,
            AllToAll,
            Broadcast,
            Alloc,
            Duplicate,
            Commons,
        ]
    };
}

const DTYPES: [DType; 11] = {
    use DType::*;
    [F32, F64, F16, Bf16, I8, I16, I32, I64, U8, U32, U64]
};

/// The part of a call that must be the same on every rank. A field that its kind does not use
/// keeps the value that [`Call::new`] gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Call {
    pub kind: Kind,
    pub dtype: DType,
    pub count: usize,
    pub reduction: Reduction,
    pub algorithm: Algorithm,
    pub root: usize,
    /// Whether its data is in a GPU's memory.
    pub on_gpu: bool,
}

/// The part of a call that has one number for each rank.
#[derive(Clone, Copy)]
pub(super) enum Counts<'a> {
    None,
    /// Each rank's share, which all ranks must list alike.
    Shares(&'a [usize]),
    /// What this rank sends to each and expects from each, which must match pair by pair.
    Pairs {
        send: &'a [usize],
        receive: &'a [usize],
    },
    /// A number of this rank's own, for its peers to read.
    Own(u64),
}

impl Call {
    pub fn new(kind: Kind, dtype: DType, count: usize) -> Self {
        let (reduction, algorithm) = (Reduction::Sum, Algorithm::Auto);
        Self { kind, dtype, count, reduction, algorithm, root: 0, on_gpu: false }
    }

    /// A call that carries no elements.
    pub fn bare(kind: Kind) -> Self {
        Self::new(kind, DType::U8, 0)
    }

    pub fn encode(self) -> [u64; 2] {
        let tags = [self.kind as u8, self.dtype as u8, self.reduction as u8, self.algorithm as u8];
        let place = self.root as u64 | u64::from(self.on_gpu) << 16;
        [u64::from(u32::from_le_bytes(tags)) | place << 32, self.count as u64]
    }

    pub fn decode([tags, count]: [u64; 2]) -> Option<Self> {
        let [kind, dtype, reduction, algorithm] = (tags as u32).to_le_bytes().map(usize::from);
        Some(Self {
            kind: *Kind::ALL.get(kind)?,
            dtype: *DTYPES.get(dtype)?,
            count: count as usize,
            reduction: *Reduction::ALL.get(reduction)?,
            algorithm: *Algorithm::ALL.get(algorithm)?,
            root: usize::from((tags >> 32) as u16),
            on_gpu: tags >> 48 != 0,
        })
    }
}

impl fmt::Display for Call {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, dtype, count, reduction, algorithm, root, on_gpu } = self;
        match kind {
            Kind::Barrier => write!(out, "barrier"),
            Kind::AllReduce => {
                write!(out, "all_reduce({count} {dtype}, {reduction:?}, {algorithm})")
            }
            Kind::ReduceScatter => write!(out, "reduce_scatter({count} {dtype}, {reduction:?})"),
            Kind::AllGather => write!(out, "all_gather({count} {dtype})"),
            Kind::AllToAll => write!(out, "all_to_all({dtype})"),
            Kind::Broadcast => write!(out, "broadcast({count} {dtype}, root {root})"),
            Kind::Alloc => write!(out, "alloc({dtype})"),
            Kind::Duplicate => write!(out, "duplicate"),
            Kind::Commons => write!(out, "attach"),
        }?;
        out.write_str(if *on_gpu { " on a GPU" } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_call_survives_encoding() {
        for (index, dtype) in DTYPES.into_iter().enumerate() {
            let call = Call {
                kind: Kind::ALL[index % Kind::ALL.len()],
                dtype,
                count: usize::MAX - index,
                reduction: Reduction::ALL[index % Reduction::ALL.len()],
                algorithm: Algorithm::ALL[index % Algorithm::ALL.len()],
                root: 255 - index,
                on_gpu: index % 2 == 1,
            };
            assert_eq!(Call::decode(call.encode()), Some(call));
        }
    }
}
