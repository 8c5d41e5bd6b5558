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

/// The kernels alone, which need neither NCCL nor a second GPU.
#[cfg(test)]
mod gpu {
    use super::*;
    use crate::cuda::Device;
    use crate::tensor::{Element, Float, bf16, f16};

    /// Several blocks, and part of a unit.
    const LEN: usize = 4103;

    /// The values between two sentinels, and so not aligned.
    fn fenced<T: Element>(values: impl Iterator<Item = T>) -> Vec<T> {
        let sentinel = bytemuck::pod_read_unaligned(&[0x5a; 8][..size_of::<T>()]);
        [sentinel].into_iter().chain(values).chain([sentinel]).collect()
    }

    /// Runs `step` from `input` to an array of `B`, which is the same array if it is as wide.
    fn check<A: Element, B: Element + PartialEq>(
        step: unsafe fn(Sums, &mut Stream, u64, u64, usize) -> Result<()>,
        dtype: DType,
        input: impl Fn(usize) -> A,
        expected: impl Fn(A) -> B,
    ) -> Result<()> {
        let device = Device::open(0)?;
        let mut stream = device.stream()?;
        for len in [0, 1, 5, LEN] {
            let (mut from, mut to) = (device.zeros::<A>(len + 2)?, device.zeros::<B>(len + 2)?);
            let mut found = fenced((0..len).map(|_| B::zeroed()));
            stream.upload(&fenced((0..len).map(&input)), from.view_mut())?;
            stream.upload(&found, to.view_mut())?;
            let source = stream.output(&from.view_mut().slice(1..)?)?;
            let mut to = if A::DTYPE == B::DTYPE { from.view_mut().cast() } else { to.view_mut() };
            let target = stream.output(&to.reborrow().slice(1..)?)?;
            // SAFETY: both have this length, and the stream knows of them.
            unsafe { step(Sums { dtype, divisor: 3 }, &mut stream, source, target, len) }?;
            stream.download(to.as_view(), &mut found)?;
            assert!(found == fenced((0..len).map(&input).map(&expected)), "{len} of {dtype}");
        }
        Ok(())
    }

    fn number(index: usize) -> f32 {
        index as f32 * 1.37 - 1000.0
    }

    #[test]
    fn halves_are_widened_exactly() -> Result<()> {
        check(Sums::start, DType::F16, |at| f16::from_f32(number(at)), Float::to_f32)?;
        check(Sums::start, DType::Bf16, |at| bf16::from_f32(number(at)), Float::to_f32)
    }

    #[test]
    fn sums_are_divided_and_rounded_once() -> Result<()> {
        check(Sums::finish, DType::F16, number, |sum| f16::from_f32(sum / 3.0))?;
        check(Sums::finish, DType::Bf16, number, |sum| bf16::from_f32(sum / 3.0))?;
        check(Sums::finish, DType::F32, number, |sum| sum / 3.0)?;
        check(Sums::finish, DType::F64, |at| f64::from(number(at)), |sum| sum / 3.0)
    }
}
