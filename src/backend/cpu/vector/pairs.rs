//! AVX-512 BF16 in plain Rust, a lane at a time. A lane holds a pair of `bf16`s, the first in its
//! lower half. Any processor can test the kernels for those instructions through these.

use super::{MAX_LANES, Vector};
use crate::tensor::{Float, bf16};

type Lanes = [[bf16; 2]; MAX_LANES];

unsafe fn to_pairs<V: Vector>(vector: V) -> Lanes {
    let mut lanes = [0.0_f32; MAX_LANES];
    // SAFETY: the caller promises a processor with `V`, and `lanes` holds any vector.
    unsafe { vector.store(lanes.as_mut_ptr()) };
    bytemuck::cast(lanes)
}

unsafe fn from_pairs<V: Vector>(pairs: Lanes) -> V {
    // SAFETY: as for `to_pairs`.
    unsafe { V::load(bytemuck::cast::<_, [f32; MAX_LANES]>(pairs).as_ptr()) }
}

#[inline(never)]
pub unsafe fn load<V: Vector, T: Float>(from: *const T, left: usize) -> V {
    let mut pairs = [[bf16::ZERO; 2]; MAX_LANES];
    // SAFETY: the caller promises `V`, and as many values as are read.
    unsafe {
        for (at, value) in pairs.as_flattened_mut()[..left.min(2 * V::LANES)].iter_mut().enumerate()
        {
            *value = Float::from_f32((*from.add(at)).to_f32());
        }
        from_pairs(pairs)
    }
}

#[inline(never)]
pub unsafe fn as_first<V: Vector>(values: V) -> V {
    // SAFETY: the caller promises `V`.
    unsafe { from_pairs(to_pairs(values).map(|[_, upper]| [upper, bf16::ZERO])) }
}

#[inline(never)]
pub unsafe fn with_second<V: Vector>(firsts: V, values: V) -> V {
    // SAFETY: the caller promises `V`.
    unsafe {
        let [firsts, values] = [to_pairs(firsts), to_pairs(values)];
        from_pairs(std::array::from_fn(|lane| [firsts[lane][0], values[lane][1]]))
    }
}

/// `vdpbf16ps`: it adds the second product and then the first, and rounds after each.
#[inline(never)]
pub unsafe fn mul_add<V: Vector>(a: V, b: V, addend: V) -> V {
    let mut sums = [0.0_f32; MAX_LANES];
    // SAFETY: as for `to_pairs`.
    unsafe {
        addend.store(sums.as_mut_ptr());
        for ((sum, a), b) in sums.iter_mut().zip(to_pairs(a)).zip(to_pairs(b)) {
            // Each product has 16 bits at most, so it is exact.
            *sum += Float::to_f32(a[1]) * Float::to_f32(b[1]);
            *sum += Float::to_f32(a[0]) * Float::to_f32(b[0]);
        }
        V::load(sums.as_ptr())
    }
}
