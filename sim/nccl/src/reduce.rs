//! NCCL's arithmetic: every partial result is rounded to the elements' type, and an average
//! multiplies each term by a rounded `1/n`.

use half::{bf16, f16};

use crate::error::{Result, invalid};
use crate::sys::{self, ncclDataType_t, ncclRedOp_t};

type Combine = fn(f64, f64) -> f64;
type Run = fn(Reducer, &[&[u8]], &mut [u8]);

#[derive(Clone, Copy)]
pub struct Reducer {
    combine: Combine,
    average: bool,
    run: Run,
}

macro_rules! run_as {
    ($type:ty, $round:expr) => {
        |reducer: Reducer, terms: &[&[u8]], output: &mut [u8]| {
            const BYTES: usize = size_of::<$type>();
            let round = |value: f64| f64::from($round(value));
            let scale = round(if reducer.average { 1.0 / terms.len() as f64 } else { 1.0 });
            for (at, result) in output.as_chunks_mut::<BYTES>().0.iter_mut().enumerate() {
                // From the last rank, since NCCL promises no order.
                let values = terms.iter().rev().map(|term| term.as_chunks::<BYTES>().0[at]);
                let total = values
                    .map(|bytes| round(f64::from(<$type>::from_ne_bytes(bytes)) * scale))
                    .reduce(|sum, value| round((reducer.combine)(sum, value)));
                *result = $round(total.unwrap_or_default()).to_ne_bytes();
            }
        }
    };
}

impl Reducer {
    pub fn new(datatype: ncclDataType_t, op: ncclRedOp_t) -> Result<Self> {
        let combine: Combine = match op {
            sys::ncclSum | sys::ncclAvg => |a, b| a + b,
            sys::ncclProd => |a, b| a * b,
            sys::ncclMax => f64::max,
            sys::ncclMin => f64::min,
            _ => return Err(invalid(&format!("there is no reduction {op}"))),
        };
        let run: Run = match datatype {
            sys::ncclFloat64 => run_as!(f64, std::convert::identity::<f64>),
            sys::ncclFloat32 => run_as!(f32, |value| value as f32),
            sys::ncclFloat16 => run_as!(f16, f16::from_f64),
            sys::ncclBfloat16 => run_as!(bf16, bf16::from_f64),
            _ => return Err(invalid(&format!("the stand-in does not reduce type {datatype}"))),
        };
        Ok(Self { combine, average: op == sys::ncclAvg, run })
    }

    /// Each term is as long as `output`.
    pub fn reduce(self, terms: &[&[u8]], output: &mut [u8]) {
        (self.run)(self, terms, output);
    }
}
