//! Products of 1 to 8 rows, which stream B once.

use super::call::Call;
use super::gemm::Multiplication;
use super::params::{BLOCK_THREADS, DOTS_COLUMNS, DotsParams, THIN_MOST};
use super::product::Tiling;
use super::tensor::{QUAD, WARP};
use crate::Result;

const WARPS: usize = BLOCK_THREADS as usize / WARP;
/// Registers allow this many blocks on a multiprocessor.
const RESIDENT: usize = 2;
/// The fewest trips along K for which another warp joins a team: each ends with 31 shuffles.
const LEAST_TRIPS: usize = 2;

impl Call<'_> {
    /// # Safety
    ///
    /// As for [`Self::multiply`]. A has at most [`THIN_MOST`] rows, and is not transposed.
    pub unsafe fn multiply_thin(&mut self, product: &Multiplication) -> Result<()> {
        let op = &product.op;
        let team = 1 << (op.k / (WARP * QUAD * LEAST_TRIPS)).clamp(1, WARPS).ilog2();
        let [columns, depth] = if op.b.transposed {
            [WARPS / team * DOTS_COLUMNS as usize, team * WARP * QUAD]
        } else {
            [WARP * QUAD, WARPS * QUAD]
        };
        let tile = [THIN_MOST, columns as u32, depth as u32];
        let tiling = Tiling { sizes: product.sizes(), batch: op.batch, tile, resident: RESIDENT };
        let mut work = tiling.work();
        // A block has 16 KB in flight, so one on each multiprocessor nearly fills the bus, and a
        // second launch would cost more than it gained.
        if work.blocks >= self.multiprocessors() {
            work.steps = 1;
        }
        // SAFETY: passed on to the caller.
        unsafe {
            self.split_sum(work, product.output, |call, splits, output| {
                let gemm = call.gemm_params(product, (&tiling, splits), output);
                let blocks = tiling.blocks(splits);
                if op.b.transposed {
                    call.launch("gemm_thin_dots", blocks, &DotsParams { gemm, team: team as u32 })
                } else {
                    call.launch("gemm_thin_rows", blocks, &gemm)
                }
            })
        }
    }
}
