//! Copies that change the type or the order of elements.

use gradwire::Result;
use gradwire::tensor::Float;

use crate::device::{Backend, gw_device};
use crate::memory::{Memory, OnHost};
use crate::operand::{dtype_of, gw_input, gw_output};
use crate::status::gw_status;

/// Copies each element of `x` to the nearest value of the type of `y`, with ties to even. Each is f32,
/// bf16 or f16.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_convert(
    device: *mut gw_device,
    x: gw_input,
    y: gw_output,
) -> gw_status {
    enter!(device, |device, call| {
        let (from, to, backend) =
            (dtype_of("x", x.dtype)?, dtype_of("y", y.dtype)?, device.backend()?);
        ensure!(x.len == y.len, "x has {} elements, but y has {}", x.len, y.len);
        with_type!(from, floats, |A| with_type!(to, floats, |B| match backend {
            Backend::Cpu(_) => {
                let m = OnHost(call);
                let pairs = m.input::<A>("x", x)?.iter().zip(m.output::<B>("y", y)?);
                pairs.for_each(|(&x, y)| *y = <B as Float>::from_f32(Float::to_f32(x)));
                Ok(())
            }
            #[cfg(feature = "cuda")]
            Backend::Gpu(gpu) => {
                let m = crate::memory::OnGpu::new(call, gpu.kernels.device());
                gpu.kernels.convert(m.input::<A>("x", x)?, m.output::<B>("y", y)?)
            }
        }))
    })
}

/// Transposes each of the `[rows, columns]` matrices that `x` holds, as from NCHW to NHWC or back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_transpose(
    device: *mut gw_device,
    rows: usize,
    columns: usize,
    x: gw_input,
    y: gw_output,
) -> gw_status {
    enter!(device, |device, call| {
        let (dtype, backend) = (dtype_of("x", x.dtype)?, device.backend()?);
        with_type!(dtype, floats, |T| match backend {
            Backend::Cpu(_) => {
                let m = OnHost(call);
                transpose([rows, columns], m.input::<T>("x", x)?, m.output::<T>("y", y)?)
            }
            #[cfg(feature = "cuda")]
            Backend::Gpu(gpu) => {
                let m = crate::memory::OnGpu::new(call, gpu.kernels.device());
                gpu.kernels.transpose([rows, columns], m.input::<T>("x", x)?, m.output("y", y)?)
            }
        })
    })
}

fn transpose<T: Float>([rows, columns]: [usize; 2], x: &[T], y: &mut [T]) -> Result<()> {
    /// The rows that are read together, so that each line of the cache is used whole.
    const BAND: usize = 16;
    let len = rows.saturating_mul(columns);
    ensure!(
        x.len() == y.len() && x.len().is_multiple_of(len),
        "x and y have {} and {} elements, but need the same whole number of {rows}×{columns} matrices",
        x.len(),
        y.len()
    );
    for (x, y) in x.chunks(len.max(1)).zip(y.chunks_mut(len.max(1))) {
        for first in (0..rows).step_by(BAND) {
            for column in 0..columns {
                for row in first..rows.min(first + BAND) {
                    y[column * rows + row] = x[row * columns + column];
                }
            }
        }
    }
    Ok(())
}
