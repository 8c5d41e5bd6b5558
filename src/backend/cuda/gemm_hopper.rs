//! The 16-bit GEMM for compute capability 9.0, whose operands the copy engine must be able to map.

use super::call::Call;
use super::driver::Matrices;
use super::gemm::Multiplication;
use super::params::{
    HOPPER_BOX, HOPPER_NARROW, HOPPER_ROWS, HOPPER_STORE_ROWS, HOPPER_THREADS, HOPPER_WIDE,
    HopperParams, TensorMap,
};
use super::product::Tiling;
use super::tensor::{Tensor, check_sizes};
use super::tiles::Choice;
use crate::Result;

/// A multiprocessor's multiply-adds in a cycle, with `wgmma`.
const RATE: f64 = 2048.0;

/// A and B, as the copy engine sees them.
pub struct Mapped([Matrices; 2]);

/// Stored matrices of `[rows, columns]`. A stride of 0 between them means that there is only one.
fn matrices(
    tensor: Tensor,
    [rows, columns]: [usize; 2],
    batch: usize,
    [to_row, to_matrix]: [usize; 2],
) -> Matrices {
    let (batch, to_matrix) = match to_matrix {
        0 => (1, to_row.saturating_mul(rows)),
        _ => (batch, to_matrix),
    };
    Matrices {
        address: tensor.address,
        sizes: [columns, rows, batch].map(|size| size as u64),
        strides: [to_row, to_matrix].map(|stride| (stride as u64).saturating_mul(2)),
    }
}

impl Call<'_> {
    /// None unless the kernel is on, and takes these operands, which are in the call's precision.
    pub fn map_operands(&self, Multiplication { op, a, b, .. }: &Multiplication) -> Option<Mapped> {
        if !self.hopper || self.precision.bytes() != 2 {
            return None;
        }
        let operands = [(a, op.a, [op.m, op.k]), (b, op.b, [op.k, op.n])];
        let both = operands.map(|(&tensor, operand, [rows, columns])| {
            let stored = if operand.transposed { [columns, rows] } else { [rows, columns] };
            matrices(tensor, stored, op.batch, [operand.row_stride, operand.batch_stride])
        });
        both.iter().all(Matrices::can_be_mapped).then_some(Mapped(both))
    }

    /// # Safety
    ///
    /// As for [`Self::multiply`], and the operands are this product's.
    pub unsafe fn multiply_hopper(
        &mut self,
        product: &Multiplication,
        Mapped([a, b]): Mapped,
    ) -> Result<()> {
        let Multiplication { op, output, .. } = *product;
        let kernels = [("wide", HOPPER_WIDE), ("narrow", HOPPER_NARROW)].map(|(name, columns)| {
            let tile = [HOPPER_ROWS, columns, HOPPER_BOX];
            (name, Tiling { sizes: product.sizes(), batch: op.batch, tile, resident: 1 })
        });
        let choice @ Choice { kernel, tiling, splits } = self.choose(kernels, RATE, output.len());
        let tiles = choice.blocks();
        check_sizes("gemm", &[("the number of tiles", tiles)])?;

        // The copy engine can store C if that is rounded as the operands are, in whole chunks.
        let c = matrices(output.c, [op.m, op.n], op.batch, output.strides);
        let c_is_mapped = (splits, output.beta, output.c.format) == (1, 0.0, self.precision)
            && self.precision.fills_chunks(&[op.n])
            && c.can_be_mapped();
        let map = |matrices, rows| self.stream.device().map(matrices, [HOPPER_BOX, rows]);
        let params = HopperParams {
            a: map(&a, if op.a.transposed { HOPPER_BOX } else { HOPPER_ROWS })?,
            b: map(&b, if op.b.transposed { tiling.tile[1] } else { HOPPER_BOX })?,
            c: if c_is_mapped { map(&c, HOPPER_STORE_ROWS)? } else { TensorMap::default() },
            product: tiling.param(splits),
            tiles: tiles as u32,
            a_step: (op.a.batch_stride != 0).into(),
            b_step: (op.b.batch_stride != 0).into(),
            c_is_mapped: c_is_mapped.into(),
            ..HopperParams::default()
        };
        let ([a_order, b_order], format) = (product.orders(), self.precision.name());
        let blocks = tiles.min(self.multiprocessors());
        // SAFETY: the caller's promise, and each map covers just its operand. K is not empty, and no
        // part of a split is.
        unsafe {
            self.sum_in_parts(splits, output, |call, _, output| {
                let name = format_args!("gemm_hopper_{format}_{a_order}{b_order}_{kernel}");
                call.launch_as(name, blocks, HOPPER_THREADS, &HopperParams { output, ..params })
            })
        }
    }
}
