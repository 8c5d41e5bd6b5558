//! The arithmetic of a reduction: `result[i] = operands[0][i] ∘ operands[1][i] ∘ …`, from the left.
//!
//! A block of results stays in registers while each operand is read once, so the speed is that of
//! reading the peers' memory. Half types are combined in f32, and rounded only in the final result.
#![allow(unsafe_code)]

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::Reduction;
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
}

/// The bytes that one partial result takes.
pub(super) fn partial_size(dtype: DType) -> usize {
    match dtype {
        DType::F16 | DType::Bf16 => size_of::<f32>(),
        _ => dtype.size(),
    }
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
        // SAFETY: the promise of `run`'s caller.
        unsafe { self.run_portable() }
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

/// A type in which partial results are computed.
trait Number: Copy {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    fn over(self, ranks: usize) -> Self;
}

/// A type in which elements are stored.
trait Stored: Copy {
    type Partial: Number;
    fn widen<const N: usize>(values: [Self; N]) -> [Self::Partial; N];
    fn narrow<const N: usize>(values: [Self::Partial; N]) -> [Self; N];
}

impl<T: Number> Stored for T {
    type Partial = T;

    #[inline(always)]
    fn widen<const N: usize>(values: [T; N]) -> [T; N] {
        values
    }

    #[inline(always)]
    fn narrow<const N: usize>(values: [T; N]) -> [T; N] {
        values
    }
}

macro_rules! halves {
    ($($type:ty),+) => {$(
        impl Stored for $type {
            type Partial = f32;

            #[inline(always)]
            fn widen<const N: usize>(values: [Self; N]) -> [f32; N] {
                let mut wide = [0.0; N];
                values.convert_to_f32_slice(&mut wide);
                wide
            }

            #[inline(always)]
            fn narrow<const N: usize>(values: [f32; N]) -> [Self; N] {
                let mut narrow = [Self::ZERO; N];
                narrow.convert_from_f32_slice(&values);
                narrow
            }
        }
    )+};
}

macro_rules! floats {
    ($($type:ty),+) => {$(
        impl Number for $type {
            fn plus(self, other: Self) -> Self { self + other }
            fn times(self, other: Self) -> Self { self * other }
            fn least(self, other: Self) -> Self {
                if self < other || self.is_nan() { self } else { other }
            }
            fn greatest(self, other: Self) -> Self {
                if self > other || self.is_nan() { self } else { other }
            }
            fn over(self, ranks: usize) -> Self { self / ranks as Self }
        }
    )+};
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Number for $type {
            fn plus(self, other: Self) -> Self { self.wrapping_add(other) }
            fn times(self, other: Self) -> Self { self.wrapping_mul(other) }
            fn least(self, other: Self) -> Self { self.min(other) }
            fn greatest(self, other: Self) -> Self { self.max(other) }
            fn over(self, _: usize) -> Self { unreachable!("averages of integers are refused") }
        }
    )+};
}

halves!(f16, bf16);
floats!(f32, f64);
integers!(i8, i16, i32, i64, u8, u32, u64);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_portable_path_gives_the_same_bits_as_the_chosen_one() {
        let len = 3 * BLOCK + 5;
        let mut own: Vec<_> = (0..len).map(|i| bf16::from_f32(i as f32 * 0.37)).collect();
        let mut partial: Vec<_> = (0..len).map(|i| 1.0 / (i as f32 - 70.5)).collect();
        let expected: Vec<_> =
            (0..len).map(|i| bf16::from_f32((own[i].to_f32() + partial[i]) / 3.0)).collect();
        let operands = &[
            Operand { address: own.as_mut_ptr().cast(), partial: false },
            Operand { address: partial.as_mut_ptr().cast(), partial: true },
        ];
        for path in [Fold::run, Fold::run_portable] {
            let mut values = vec![bf16::NAN; len];
            let result = Operand { address: values.as_mut_ptr().cast(), partial: false };
            let (dtype, reduction) = (DType::Bf16, Reduction::Average);
            // SAFETY: the three arrays are apart, and each holds `len` values of its type.
            unsafe { path(&Fold { dtype, reduction, ranks: 3, len, operands, result }) };
            assert_eq!(values, expected);
        }
    }
}
