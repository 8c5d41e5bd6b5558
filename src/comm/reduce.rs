//! The arithmetic of a reduction: `result[i] = operands[0][i] ∘ operands[1][i] ∘ …`, from the left.
//!
//! A block of results stays in registers while each operand is read once, so the speed is that of
//! reading the peers' memory. Half types are combined in f32, and rounded only in the final result.
#![allow(unsafe_code)]

use half::{bf16, f16};

use super::Reduction;
use super::number::{Number, Stored};
use crate::tensor::DType;

/// Elements in a block: for f32, eight of AVX2's sixteen registers.
const BLOCK: usize = 64;

/// An array of elements, or of partial results.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub address: *mut u8,
    pub partial: bool,
}

impl Operand {
    pub const NONE: Self = Self { address: std::ptr::null_mut(), partial: false };

    /// Panics unless the bytes are `len` aligned values.
    fn checked(bytes: *const [u8], dtype: DType, len: usize, partial: bool) -> Self {
        let width = if partial { partial_size(dtype) } else { dtype.size() };
        assert!(bytes.len() == len * width && bytes.addr().is_multiple_of(width));
        Self { address: bytes.cast::<u8>().cast_mut(), partial }
    }
}

/// The type of partial results.
pub(super) fn partial_type(dtype: DType) -> DType {
    match dtype {
        DType::F16 | DType::Bf16 => DType::F32,
        _ => dtype,
    }
}

/// The bytes that one partial result takes.
pub(super) fn partial_size(dtype: DType) -> usize {
    partial_type(dtype).size()
}

/// Turns elements into partial results.
pub(super) fn widen(dtype: DType, elements: &[u8], partials: &mut [u8]) {
    let len = elements.len() / dtype.size();
    let operands = &[Operand::checked(elements, dtype, len, false)];
    let result = Operand::checked(&raw mut *partials, dtype, len, true);
    // SAFETY: both arrays were checked, and the result is borrowed apart.
    unsafe { Fold { dtype, reduction: Reduction::Sum, ranks: 1, len, operands, result }.run() };
}

/// Combines the partial results of `ranks` ranks, in order, into elements.
pub(super) fn finish<'a>(
    dtype: DType,
    reduction: Reduction,
    ranks: usize,
    partials: impl Iterator<Item = &'a [u8]>,
    elements: &mut [u8],
) {
    let len = elements.len() / dtype.size();
    let operands = &Vec::from_iter(partials.map(|bytes| Operand::checked(bytes, dtype, len, true)));
    assert!(!operands.is_empty());
    let result = Operand::checked(&raw mut *elements, dtype, len, false);
    // SAFETY: every array was checked, and the result is borrowed apart.
    unsafe { Fold { dtype, reduction, ranks, len, operands, result }.run() };
}

/// One reduction over arrays of `len` values.
pub(super) struct Fold<'a> {
    pub dtype: DType,
    pub reduction: Reduction,
    /// What an average divides by.
    pub ranks: usize,
    pub len: usize,
    pub operands: &'a [Operand],
    pub result: Operand,
}

impl Fold<'_> {
    /// # Safety
    /// There is an operand. Each is readable, and the result writable, for `len` aligned values of
    /// its type. The result is one of the operands or overlaps none.
    pub unsafe fn run(&self) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            // SAFETY: the processor has the features, and the rest is the caller's promise.
            return unsafe { self.run_avx2() };
        }
        // SAFETY: the caller's promise.
        unsafe { self.run_portable() }
    }

    /// The same code, compiled for wider vectors.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn run_avx2(&self) {
        // SAFETY: the promise of `run`'s caller. `F16c` is laid out as f16.
        unsafe {
            match self.dtype {
                DType::F16 => self.of_type::<super::number::F16c>(),
                _ => self.run_portable(),
            }
        }
    }

    #[inline(always)]
    unsafe fn run_portable(&self) {
        // SAFETY: the promise of `run`'s caller, for the type that `dtype` names.
        unsafe {
            match self.dtype {
                DType::F32 => self.of_type::<f32>(),
                DType::F64 => self.of_type::<f64>(),
                DType::F16 => self.of_type::<f16>(),
                DType::Bf16 => self.of_type::<bf16>(),
                DType::I8 => self.of_type::<i8>(),
                DType::I16 => self.of_type::<i16>(),
                DType::I32 => self.of_type::<i32>(),
                DType::I64 => self.of_type::<i64>(),
                DType::U8 => self.of_type::<u8>(),
                DType::U32 => self.of_type::<u32>(),
                DType::U64 => self.of_type::<u64>(),
            }
        }
    }

    #[inline(always)]
    unsafe fn of_type<T: Stored>(&self) {
        // SAFETY: the promise of `run`'s caller.
        unsafe {
            match self.reduction {
                Reduction::Sum | Reduction::Average => self.blocks::<T>(Number::plus),
                Reduction::Min => self.blocks::<T>(Number::least),
                Reduction::Max => self.blocks::<T>(Number::greatest),
                Reduction::Product => self.blocks::<T>(Number::times),
            }
        }
    }

    #[inline(always)]
    unsafe fn blocks<T: Stored>(&self, combine: impl Fn(T::Partial, T::Partial) -> T::Partial) {
        let whole = self.len - self.len % BLOCK;
        // SAFETY: every block lies within `len`.
        unsafe {
            for start in (0..whole).step_by(BLOCK) {
                self.block::<T, BLOCK>(start, &combine);
            }
            for start in whole..self.len {
                self.block::<T, 1>(start, &combine);
            }
        }
    }

    #[inline(always)]
    unsafe fn block<T: Stored, const N: usize>(
        &self,
        start: usize,
        combine: &impl Fn(T::Partial, T::Partial) -> T::Partial,
    ) {
        // SAFETY: each array holds `start + N` values of the type that its flag names, and all
        // reads of the block come before its write.
        unsafe {
            let mut total = load::<T, N>(self.operands[0], start);
            for &operand in &self.operands[1..] {
                let values = load::<T, N>(operand, start);
                for lane in 0..N {
                    total[lane] = combine(total[lane], values[lane]);
                }
            }
            if self.result.partial {
                return block_at::<T::Partial, N>(self.result, start).write(total);
            }
            if self.reduction == Reduction::Average {
                for value in &mut total {
                    *value = value.over(self.ranks);
                }
            }
            block_at::<T, N>(self.result, start).write(T::narrow(total));
        }
    }
}

#[inline(always)]
fn block_at<T, const N: usize>(array: Operand, start: usize) -> *mut [T; N] {
    array.address.cast::<T>().wrapping_add(start).cast()
}

#[inline(always)]
unsafe fn load<T: Stored, const N: usize>(operand: Operand, start: usize) -> [T::Partial; N] {
    // SAFETY: the caller keeps the block within the operand.
    unsafe {
        match operand.partial {
            true => block_at::<T::Partial, N>(operand, start).read(),
            false => T::widen(block_at::<T, N>(operand, start).read()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Averages every bit pattern of a half type with f32 partial sums, ties and NaNs among them.
    fn check_every_value(dtype: DType, widen: fn(u16) -> f32, narrow: fn(f32) -> u16) {
        let len = (1 << 16) + 5;
        let mut own: Vec<u16> = (0..len).map(|index| index as u16).collect();
        let other = |index: usize| match index % 7 {
            0 => f32::from_bits(u32::MAX),
            1 | 2 => index as f32 * 0.37,
            _ => widen((index + 1) as u16),
        };
        let mut partial: Vec<f32> = (0..len).map(other).collect();
        let operands = &[
            Operand { address: own.as_mut_ptr().cast(), partial: false },
            Operand { address: partial.as_mut_ptr().cast(), partial: true },
        ];
        for path in [Fold::run, Fold::run_portable] {
            let mut values = vec![1u16; len];
            let result = Operand { address: values.as_mut_ptr().cast(), partial: false };
            let reduction = Reduction::Average;
            // SAFETY: the three arrays are apart, and each holds `len` values of its type.
            unsafe { path(&Fold { dtype, reduction, ranks: 2, len, operands, result }) };
            for (index, got) in values.into_iter().enumerate() {
                let exact = (widen(index as u16) + other(index)) / 2.0;
                assert!(got == narrow(exact) || exact.is_nan() && widen(got).is_nan(), "{index}");
            }
        }
    }

    #[test]
    fn halves_round_as_the_half_crate_does_on_both_paths() {
        let widen = |bits| f16::from_bits(bits).to_f32_const();
        check_every_value(DType::F16, widen, |value| f16::from_f32_const(value).to_bits());
        let widen = |bits| bf16::from_bits(bits).to_f32();
        check_every_value(DType::Bf16, widen, |value| bf16::from_f32(value).to_bits());
    }
}
