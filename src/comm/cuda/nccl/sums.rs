//! The kernels before and after NCCL's sums. NCCL would round each partial sum of 16-bit numbers,
//! and would average by multiplying each term with a rounded `1/n`.

use super::nccl_sys::{ncclDataType_t, ncclFloat32, ncclFloat64};
use crate::Result;
use crate::backend::cuda::driver::Launch;
use crate::backend::cuda::params::{BLOCK_THREADS, CollectiveParams};
use crate::comm::Reduction;
use crate::comm::call::Call;
use crate::comm::cuda::plan::{self, UNIT};
use crate::cuda::Stream;
use crate::tensor::DType;

/// The arithmetic of one reduction.
#[derive(Clone, Copy)]
pub(super) struct Sums {
    dtype: DType,
    divisor: u32,
}

impl Sums {
    pub fn new(call: &Call, ranks: usize) -> Self {
        let divisor = if call.reduction == Reduction::Average { ranks as u32 } else { 1 };
        Self { dtype: call.dtype, divisor }
    }

    /// Whether partial sums are wider than elements.
    pub fn widens(self) -> bool {
        self.dtype.size() < self.bytes()
    }

    /// The type of a partial sum.
    pub fn datatype(self) -> ncclDataType_t {
        if self.dtype == DType::F64 { ncclFloat64 } else { ncclFloat32 }
    }

    /// The size of a partial sum.
    pub fn bytes(self) -> usize {
        self.dtype.size().max(size_of::<f32>())
    }

    /// Makes partial sums of `count` elements, unless they are that already.
    ///
    /// # Safety
    ///
    /// Both arrays have that length, and the stream knows of their use.
    pub unsafe fn start(self, stream: &mut Stream, from: u64, to: u64, count: usize) -> Result<()> {
        let count = if self.widens() { count } else { 0 };
        // SAFETY: passed on to the caller.
        unsafe { self.launch("start_sums", stream, [from, to], count) }
    }

    /// Makes elements of `count` whole sums. Unless they were widened, this is in place.
    ///
    /// # Safety
    ///
    /// As for [`Self::start`].
    pub unsafe fn finish(
        self,
        stream: &mut Stream,
        from: u64,
        to: u64,
        count: usize,
    ) -> Result<()> {
        let count = if self.widens() || self.divisor != 1 { count } else { 0 };
        // SAFETY: passed on to the caller.
        unsafe { self.launch("finish_sums", stream, [from, to], count) }
    }

    unsafe fn launch(
        self,
        kernel: &str,
        stream: &mut Stream,
        [input, output]: [u64; 2],
        count: usize,
    ) -> Result<()> {
        let format = plan::format(self.dtype);
        let (len, divisor) = (count * self.dtype.size(), self.divisor);
        let blocks = len.div_ceil(UNIT * BLOCK_THREADS as usize) as u32;
        let params = CollectiveParams {
            input,
            output,
            len: len as u64,
            format,
            divisor,
            ..CollectiveParams::default()
        };
        // SAFETY: passed on to the caller.
        unsafe { stream.launch(kernel, Launch { blocks, threads: BLOCK_THREADS }, &params) }
    }
}
