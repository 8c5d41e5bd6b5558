//! Describing a batch of matrices to the copy engine of compute capability 9.0.

use std::ffi::c_uint;

use cust::sys::CUresult;

use super::Device;
use super::status::Status;
use crate::Result;
use crate::backend::cuda::params::TensorMap;

// The values of `CUtensorMapDataType` and its fellows that are used here.
const UINT16: c_uint = 1;
const NOT_INTERLEAVED: c_uint = 0;
const SWIZZLE_128: c_uint = 3;
const FETCH_256: c_uint = 3;
const FILL_ZEROS: c_uint = 0;

// cust is older than this call, which every driver of CUDA 12 has.
unsafe extern "C" {
    fn cuTensorMapEncodeTiled(
        map: *mut TensorMap,
        element: c_uint,
        rank: u32,
        address: u64,
        sizes: *const u64,
        strides: *const u64,
        box_sizes: *const u32,
        element_strides: *const u32,
        interleave: c_uint,
        swizzle: c_uint,
        promotion: c_uint,
        fill: c_uint,
    ) -> CUresult;
}

/// Matrices of 16-bit elements.
#[derive(Clone, Copy)]
pub(crate) struct Matrices {
    pub address: u64,
    /// Columns, rows and matrices.
    pub sizes: [u64; 3],
    /// Between rows and between matrices, in bytes.
    pub strides: [u64; 2],
}

impl Matrices {
    /// Whether they meet the driver's terms: aligned, not empty, and each row and matrix after the
    /// one before.
    pub fn can_be_mapped(&self) -> bool {
        let Self { address, sizes: [columns, rows, matrices], strides: [to_row, to_matrix] } =
            *self;
        [address, to_row, to_matrix].iter().all(|bytes| bytes.is_multiple_of(16))
            && ![columns, rows, matrices].contains(&0)
            && to_row >= 2 * columns
            && (to_row.saturating_mul(rows)..1 << 40).contains(&to_matrix)
    }
}

impl Device {
    /// For boxes of so many columns and rows, swizzled over 128 bytes. It touches no device memory.
    pub(crate) fn map(&self, matrices: &Matrices, [columns, rows]: [u32; 2]) -> Result<TensorMap> {
        let _scope = self.enter()?;
        let mut map = TensorMap::default();
        // SAFETY: each array has the length that a rank of 3 asks for, and this only writes `map`.
        unsafe {
            cuTensorMapEncodeTiled(
                &mut map,
                UINT16,
                3,
                matrices.address,
                matrices.sizes.as_ptr(),
                matrices.strides.as_ptr(),
                [columns, rows, 1].as_ptr(),
                [1; 3].as_ptr(),
                NOT_INTERLEAVED,
                SWIZZLE_128,
                FETCH_256,
                FILL_ZEROS,
            )
        }
        .to("describe a matrix to the GPU")?;
        Ok(map)
    }
}
