//! Where sums go, and how a long one is split among blocks.
//!
//! When a result has too few tiles to fill the device, each part of the sum writes an f32 result of
//! its own, and a second kernel adds them in order. Atomics would not repeat their bits.

use super::Device;
use super::call::Call;
use super::params::{self, BLOCK_THREADS, Divisor, SplitSumParams, TILE_WIDE};
use super::tensor::{Format, QUAD, Tensor, WARP};
use crate::Result;
use crate::ops::Activation;

/// The fewest trips of its loop for which a part is worth a block, its start and its end.
const LEAST_STEPS: usize = 8;

/// The parts that a thread of `split_sum` loads at once.
const PARTS_IN_FLIGHT: usize = 4;
/// The blocks of that kernel that a multiprocessor runs at once.
const RESIDENT: usize = 4;

/// Room for two of the largest tiles on each multiprocessor, which is as many as run at once.
pub fn partials_len(device: &Device) -> usize {
    device.multiprocessors() * 2 * (TILE_WIDE * TILE_WIDE) as usize
}

/// `C = activation(alpha · sum + beta · C + bias)`.
#[derive(Clone, Copy)]
pub struct Output {
    pub c: Tensor,
    /// Between rows, and between the matrices of a batch.
    pub strides: [usize; 2],
    /// All of C, as `[matrices, rows, columns]`. Products that lie side by side count as one matrix.
    pub shape: [usize; 3],
    pub alpha: f32,
    pub beta: f32,
    pub bias: Option<Tensor>,
    pub activation: Option<Activation>,
    split_stride: usize,
}

impl Output {
    /// Overwrites a tightly packed C with the sums.
    pub fn new(c: Tensor, shape: [usize; 3]) -> Self {
        let [matrices, rows, columns] = shape;
        let strides = [columns, if matrices > 1 { rows * columns } else { 0 }];
        let (alpha, beta) = (1.0, 0.0);
        Self { c, strides, shape, alpha, beta, bias: None, activation: None, split_stride: 0 }
    }

    /// The same for a C whose columns are shared by `groups` products.
    pub fn side_by_side(c: Tensor, [rows, columns]: [usize; 2], groups: usize) -> Self {
        let strides = [columns, if groups > 1 { columns / groups } else { 0 }];
        Self { strides, ..Self::new(c, [1, rows, columns]) }
    }

    pub fn accumulate(self, accumulate: bool) -> Self {
        Self { beta: accumulate.into(), ..self }
    }

    pub fn with_bias(self, bias: Option<Tensor>) -> Self {
        Self { bias, ..self }
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn param(&self) -> params::Output {
        params::Output {
            c: self.c.matrix(Format::F32, self.strides),
            split_stride: self.split_stride as u64,
            bias: self.bias.map_or(0, |bias| bias.address),
            alpha: self.alpha,
            beta: self.beta,
            activation: self.activation.into(),
        }
    }
}

/// How much there is to share out.
#[derive(Clone, Copy)]
pub struct Work {
    /// The blocks that there are without a split.
    pub blocks: usize,
    /// The trips of a block's loop without a split.
    pub steps: usize,
    /// The blocks that a multiprocessor runs at once.
    pub resident: usize,
}

impl Call<'_> {
    /// The parts into which to split a sum: as many as still all run at once.
    pub fn splits(&self, work: Work, output_len: usize) -> usize {
        let room = self.multiprocessors() * work.resident / work.blocks.max(1);
        let fit = self.partials_len / output_len.max(1).next_multiple_of(QUAD);
        match room.min(fit).min(work.steps / LEAST_STEPS) {
            0 | 1 => 1,
            most => work.steps.div_ceil(work.steps.div_ceil(most)),
        }
    }

    /// Calls `sum` with the number of parts and where they go, and then adds them up if need be.
    ///
    /// # Safety
    ///
    /// `output` is as for [`Self::launch`], and `sum` writes all of it for each part.
    pub unsafe fn split_sum(
        &mut self,
        work: Work,
        output: Output,
        sum: impl FnOnce(&mut Self, usize, params::Output) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.sum_in_parts(self.splits(work, output.len()), output, sum) }
    }

    /// # Safety
    ///
    /// As for [`Self::split_sum`], and `splits` is from [`Self::splits`] for this output.
    pub unsafe fn sum_in_parts(
        &mut self,
        splits: usize,
        output: Output,
        sum: impl FnOnce(&mut Self, usize, params::Output) -> Result<()>,
    ) -> Result<()> {
        if splits == 1 {
            return sum(self, 1, output.param());
        }
        let [matrices, m, n] = output.shape;
        let mut parts = Output::new(self.partials, output.shape);
        parts.split_stride = output.len().next_multiple_of(QUAD);
        if matrices == 1 {
            parts.strides[1] = output.strides[1];
        }
        sum(self, splits, parts.param())?;

        let quads = matrices * m * n.div_ceil(QUAD);
        // Warps share a sum only while threads would else be idle, or have many loads to wait for.
        let threads = BLOCK_THREADS as usize;
        let spare = (self.multiprocessors() * RESIDENT * threads).div_ceil(quads.max(1));
        let team =
            spare.min(splits.div_ceil(PARTS_IN_FLIGHT)).next_power_of_two().min(threads / WARP);
        let params = SplitSumParams {
            partials: self.partials.param(&[n]),
            splits: splits as u32,
            team: team as u32,
            m: Divisor::new(m),
            quads_across: Divisor::new(n.div_ceil(QUAD)),
            n: n as u32,
            quads: quads as u32,
            split_stride: parts.split_stride as u64,
            output: output.param(),
        };
        // SAFETY: `splits` saw that the parts fit, and the caller vouches for the output.
        unsafe { self.launch("split_sum", quads.div_ceil(threads / team), &params) }
    }
}
