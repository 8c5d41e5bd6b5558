//! A bias's gradient, with the activation's gradient in the same pass.

use super::call::Call;
use super::params::{self, BLOCK_THREADS, ColumnSumsParams, Columns};
use super::split_sum::{Output, Work};
use super::tensor::{QUAD, Tensor, WARP};
use crate::Result;
use crate::ops::Activation;

/// A thread has one load in flight, so it takes a full multiprocessor to hide the latency.
const RESIDENT: usize = 8;

/// The way from dY to dZ.
#[derive(Clone, Copy)]
pub struct Through {
    pub activation: Activation,
    /// The activation's result, or a rectifier's input.
    pub y: Tensor,
    pub dz: Tensor,
}

impl Columns {
    /// How blocks share `passes` sets of sums down a matrix, and the work in that before a split.
    pub fn plan([rows, columns]: [usize; 2], passes: usize) -> (Self, Work) {
        let quads = columns.div_ceil(QUAD);
        let threads_across = quads.next_power_of_two().min(WARP);
        let blocks_across = quads.div_ceil(threads_across);
        let steps = rows.div_ceil(BLOCK_THREADS as usize / threads_across);
        let shape = Self {
            rows: rows as u32,
            columns: columns as u32,
            threads_across: threads_across as u32,
            blocks_across: blocks_across as u32,
            splits: 1,
        };
        (shape, Work { blocks: blocks_across * passes, steps, resident: RESIDENT })
    }
}

impl Call<'_> {
    /// Writes dZ if there is a way `through`, and sums the columns of that, or of dY, if there is
    /// an `output` of one row.
    ///
    /// # Safety
    ///
    /// The tensors are this call's and have this shape, whose sizes are under 2^31.
    pub unsafe fn column_sums(
        &mut self,
        shape: [usize; 2],
        dy: Tensor,
        through: Option<Through>,
        output: Option<Output>,
    ) -> Result<()> {
        let (columns, work) = Columns::plan(shape, 1);
        let param = |tensor: Tensor| tensor.param(&shape[1..]);
        let launch = |call: &mut Self, splits: usize, output| {
            let params = ColumnSumsParams {
                columns: Columns { splits: splits as u32, ..columns },
                dy: param(dy),
                activation: through.map(|through| through.activation).into(),
                y: through.map(|through| param(through.y)).unwrap_or_default(),
                dz: through.map(|through| param(through.dz)).unwrap_or_default(),
                output,
            };
            // SAFETY: passed on to the caller.
            unsafe { call.launch("column_sums", work.blocks * splits, &params) }
        };
        match (output, through) {
            // SAFETY: passed on to the caller.
            (Some(output), _) => unsafe { self.split_sum(work, output, launch) },
            (None, Some(_)) => launch(self, self.splits(work, 0), params::Output::default()),
            (None, None) => Ok(()),
        }
    }
}
