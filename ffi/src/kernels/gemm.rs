//! Products of matrices.

use gradwire::Result;
use gradwire::ops::Gemm;

use crate::call::Call;
use crate::device::gw_device;
use crate::memory::Memory;
use crate::operand::{gw_dtype, gw_input, gw_output};
use crate::status::{gw_bool, gw_status};

/// `C = alpha * A * B + beta * C`, for each of a batch of row-major matrices. `gw_gemm_init` makes one.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_gemm_desc {
    /// `sizeof(gw_gemm_desc)`.
    pub size: usize,
    /// The rows of A and C.
    pub m: usize,
    /// The columns of B and C.
    pub n: usize,
    /// The columns of A, and the rows of B.
    pub k: usize,
    /// The number of independent products.
    pub batch: usize,
    /// The elements between the stored rows of A, B and C, or `GW_PACKED`: BLAS's leading dimensions.
    pub row_strides: [usize; 3],
    /// The elements between a batch's matrices, or `GW_PACKED`. At 0, all products share one A or B.
    pub batch_strides: [usize; 3],
    /// Whether A is stored as `[k, m]`.
    pub transpose_a: gw_bool,
    /// Whether B is stored as `[n, k]`.
    pub transpose_b: gw_bool,
    /// The factor of `A * B`.
    pub alpha: f32,
    /// The factor of the old C. At 0, C is not read.
    pub beta: f32,
}

size_tagged!(gw_gemm_desc);

/// The header's `GW_PACKED`.
const PACKED: usize = usize::MAX;

fn read(call: &Call, desc: *const gw_gemm_desc) -> Result<Gemm> {
    let it = call.read("desc", desc)?;
    let stored =
        |rows, columns, transposed| if transposed != 0 { [columns, rows] } else { [rows, columns] };
    let shapes =
        [stored(it.m, it.k, it.transpose_a), stored(it.k, it.n, it.transpose_b), [it.m, it.n]];
    let or_packed = |stride, packed| if stride == PACKED { packed } else { stride };
    let rows = [0, 1, 2].map(|at| or_packed(it.row_strides[at], shapes[at][1]));
    let batches =
        [0, 1, 2].map(|at| or_packed(it.batch_strides[at], shapes[at][0].saturating_mul(rows[at])));
    Gemm::builder(it.m, it.n, it.k)
        .transpose_a(it.transpose_a != 0)
        .transpose_b(it.transpose_b != 0)
        .alpha(it.alpha)
        .beta(it.beta)
        .batch(it.batch)
        .row_strides(rows)
        .batch_strides(batches)
        .build()
}

/// Multiplies matrices. An array may be longer than its matrices.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_gemm(
    device: *mut gw_device,
    desc: *const gw_gemm_desc,
    a: gw_input,
    b: gw_input,
    c: gw_output,
) -> gw_status {
    enter!(device, |device, call| {
        let op = read(call, desc)?;
        launch!(device, call, a, |m, T| gemm
            | gemm_bf16(&op, m.input::<T>("a", a)?, m.input::<T>("b", b)?, m.output::<T>("c", c)?,))
    })
}

/// The workspace that `gw_gemm` needs in this type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_gemm_workspace(
    device: *mut gw_device,
    desc: *const gw_gemm_desc,
    dtype: gw_dtype,
    bytes: *mut usize,
) -> gw_status {
    enter!(device, |device, call| {
        workspace!(device, call, gemm_workspace(read(call, desc)?), dtype, bytes)
    })
}
