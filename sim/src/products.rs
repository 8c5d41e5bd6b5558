//! The kernels in which the simulator spends its arithmetic: `fma.f32`, `mma` and `wgmma`.
//!
//! Each is compiled a second time for AVX2, since x86's baseline has no fused multiply-add.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::hopper::Product;
use crate::program::Mma;
use crate::ptx::Type;
use crate::registers::{ALL, LANES, Mask, Register, Registers, each};
use crate::rounding::Modes;

macro_rules! with_avx2 {
    ($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) $body:block) => {
        $(#[$doc])*
        #[allow(unsafe_code)]
        pub(crate) fn $name($($argument: $type),*) {
            #[cfg(target_arch = "x86_64")]
            {
                #[target_feature(enable = "avx2,fma")]
                fn fast($($argument: $type),*) $body

                if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
                    // SAFETY: the processor has just been found to have both features.
                    return unsafe { fast($($argument),*) };
                }
            }
            $body
        }
    };
}

with_avx2! {
    /// `d = a·b + c` in f32, rounded to nearest.
    fn multiply_add(registers: &mut Registers, mask: Mask, operands: &[Register; 4], modes: Modes) {
        let [d, a, b, c] = *operands;
        let (a, b, c) = (registers.row(a), registers.row(b), registers.row(c));
        let input = |bits| modes.input(f32::from_bits(bits));
        let sum = each(|i| modes.output(input(a[i]).mul_add(input(b[i]), input(c[i]))));
        registers.set(d, mask, sum);
    }
}

with_avx2! {
    /// `mma.m16n8k*.row.col` with f32 sums, which are rounded to nearest in order of k.
    fn mma(registers: &mut Registers, operands: &Mma) {
        match operands.element {
            Type::F16 => multiply::<8>(registers, operands, widen_f16),
            Type::Bf16 => multiply::<8>(registers, operands, widen_bf16),
            _ => multiply::<4>(registers, operands, widen_tf32),
        }
    }
}

/// A warp's part of an operand of `wgmma`: 16 chunks for each 8 lines. They are the two halves of each
/// line or, if it is transposed, those lines at each k.
pub(crate) struct Chunks {
    pub chunks: Vec<[u32; 4]>,
    pub transposed: bool,
}

impl Chunks {
    /// Eight lines, by k.
    #[inline(always)]
    fn widen(&self, index: usize, element: Type) -> [[f32; 8]; Product::DEPTH] {
        let halves: &[[u32; LANES]] = bytemuck::cast_slice(&self.chunks[16 * index..][..16]);
        let widen = |half| if element == Type::F16 { widen_f16(half) } else { widen_bf16(half) };
        let wide: [[f32; 8]; 16] = bytemuck::cast([widen(&halves[0]), widen(&halves[1])]);
        if self.transposed {
            return wide;
        }
        let mut lines = [[0.0; 8]; Product::DEPTH];
        for (k, lines) in lines.iter_mut().enumerate() {
            for (line, value) in lines.iter_mut().enumerate() {
                *value = wide[2 * line + k / 8][k % 8];
            }
        }
        lines
    }
}

with_avx2! {
    /// A warp's 16 rows of a `wgmma`. Each 8 columns are laid out and summed as by [`mma`].
    fn wgmma(registers: &mut Registers, product: &Product, a: &Chunks, b: &Chunks) {
        let halves = [a.widen(0, product.element), a.widen(1, product.element)];
        let adds = registers.row(product.adds)[0] != 0;
        for (index, four) in product.sums.chunks_exact(4).enumerate() {
            let columns = b.widen(index, product.element);
            for (rows, pair) in halves.iter().zip(four.chunks_exact(2)) {
                let mut sums = [[0f32; 8]; 8];
                if adds {
                    let (even, odd) = (registers.row(pair[0]), registers.row(pair[1]));
                    for (lane, two) in sums.as_flattened_mut().as_chunks_mut().0.iter_mut().enumerate() {
                        *two = [f32::from_bits(even[lane]), f32::from_bits(odd[lane])];
                    }
                }
                for (rows, columns) in rows.iter().zip(&columns) {
                    for (sums, row) in sums.iter_mut().zip(rows) {
                        for n in 0..8 {
                            sums[n] = row.mul_add(columns[n], sums[n]);
                        }
                    }
                }
                for (odd, &register) in pair.iter().enumerate() {
                    registers.set(register, ALL, each(|lane| sums.as_flattened()[2 * lane + odd]));
                }
            }
        }
    }
}

/// Read in order of lanes, a register of A is 8 rows by `K` columns, and one of B is 8 columns by
/// `K` rows. A's registers alternate between the upper and lower 8 rows as they go along k.
/// Registers 0 and 1 of C and D interleave to give the upper 8 rows, and 2 and 3 the lower.
#[inline(always)]
fn multiply<const K: usize>(
    registers: &mut Registers,
    Mma { d, a, b, c, .. }: &Mma,
    widen: impl Fn(&[u32; LANES]) -> [[f32; K]; 8],
) {
    let mut sums = [[[0f32; 8]; 8]; 2];
    for (half, sums) in sums.iter_mut().enumerate() {
        let (even, odd) = (registers.row(c[2 * half]), registers.row(c[2 * half + 1]));
        for (lane, pair) in sums.as_flattened_mut().as_chunks_mut().0.iter_mut().enumerate() {
            *pair = [f32::from_bits(even[lane]), f32::from_bits(odd[lane])];
        }
    }
    for (a, &b) in a.chunks_exact(2).zip(b) {
        let (columns, mut rows) = (widen(registers.row(b)), [[0f32; 8]; K]);
        for (n, column) in columns.iter().enumerate() {
            for k in 0..K {
                rows[k][n] = column[k];
            }
        }
        for (sums, &a) in sums.iter_mut().zip(a) {
            for (sums, a) in sums.iter_mut().zip(&widen(registers.row(a))) {
                for (a, b) in a.iter().zip(&rows) {
                    for n in 0..8 {
                        sums[n] = a.mul_add(b[n], sums[n]);
                    }
                }
            }
        }
    }
    for (index, &d) in d.iter().enumerate() {
        let sums = sums[index / 2].as_flattened();
        registers.set(d, ALL, each(|lane| sums[2 * lane + index % 2]));
    }
}

#[inline(always)]
fn widen_f16(row: &[u32; LANES]) -> [[f32; 8]; 8] {
    let mut matrix = [[0.0; 8]; 8];
    bytemuck::cast_slice::<u32, f16>(row).convert_to_f32_slice(matrix.as_flattened_mut());
    matrix
}

#[inline(always)]
fn widen_bf16(row: &[u32; LANES]) -> [[f32; 8]; 8] {
    let mut matrix = [[0.0; 8]; 8];
    for (wide, &bits) in
        matrix.as_flattened_mut().iter_mut().zip(bytemuck::cast_slice::<_, u16>(row))
    {
        *wide = f32::from_bits(u32::from(bits) << 16);
    }
    matrix
}

/// Tensor cores ignore the 13 low bits, so an operand that was not rounded is truncated.
#[inline(always)]
fn widen_tf32(row: &[u32; LANES]) -> [[f32; 4]; 8] {
    bytemuck::cast(each(|lane| row[lane] & !0x1fff))
}
