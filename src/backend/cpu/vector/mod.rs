//! The small vector trait over which every micro-kernel is written once.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod pairs;
#[cfg(test)]
mod plain;
mod portable;

#[cfg(test)]
pub use plain::Plain;
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

use crate::tensor::{DType, Float, bf16};

/// The lanes of the widest vector, which is also one cache line.
pub const MAX_LANES: usize = 16;

// The compiler generates only the chosen arm of a match on a constant integer.
const F32: u8 = DType::F32 as u8;
const BF16: u8 = DType::Bf16 as u8;

/// A register of `f32` lanes, which memory may hold as any [`Float`].
///
/// # Safety
///
/// Every method needs a processor with the type's instruction set. A pointer must be valid for the
/// lanes that the method touches, and needs no alignment beyond its element's.
pub trait Vector: Copy {
    const LANES: usize;
    /// The vectors across a tile of C. With six rows, the tile then fills three quarters of the
    /// registers, and the rest hold a row of B and a value of A.
    const TILE_VECTORS: usize;

    unsafe fn splat(value: f32) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn sub(self, other: Self) -> Self;
    unsafe fn mul(self, other: Self) -> Self;
    unsafe fn div(self, other: Self) -> Self;
    unsafe fn sqrt(self) -> Self;
    /// `self · factor + addend`.
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// Takes `other`'s lane wherever this one is 0 or less. NaN stays.
    unsafe fn positive_or(self, other: Self) -> Self;
    unsafe fn sum(self) -> f32;
    /// Transposes the square that the first `LANES` vectors form.
    unsafe fn transpose(rows: &mut [Self; MAX_LANES]);

    /// Reads a whole vector, and widens it.
    #[inline(always)]
    unsafe fn load<T: Float>(from: *const T) -> Self {
        // SAFETY: each arm reads `T`s, as many as the caller promises.
        unsafe {
            match const { T::DTYPE as u8 } {
                F32 => Self::load_f32(from.cast()),
                BF16 => Self::load_bf16(from.cast()),
                _ => load_each(from, Self::LANES),
            }
        }
    }

    /// Writes a whole vector, rounded to the nearest `T`s.
    #[inline(always)]
    unsafe fn store<T: Float>(self, to: *mut T) {
        // SAFETY: each arm writes `T`s, as many as the caller promises room for.
        unsafe {
            match const { T::DTYPE as u8 } {
                F32 => self.store_f32(to.cast()),
                BF16 => self.store_bf16(to.cast()),
                _ => store_each(self, to, Self::LANES),
            }
        }
    }

    /// Reads only the first `count ≤ LANES` lanes, and makes the others 0.
    #[inline(always)]
    unsafe fn load_first<T: Float>(from: *const T, count: usize) -> Self {
        // SAFETY: each arm reads `count` `T`s.
        unsafe {
            match const { T::DTYPE as u8 } {
                F32 => Self::load_first_f32(from.cast(), count),
                BF16 => Self::load_first_bf16(from.cast(), count),
                _ => load_each(from, count),
            }
        }
    }

    /// Writes only the first `count ≤ LANES` lanes.
    #[inline(always)]
    unsafe fn store_first<T: Float>(self, to: *mut T, count: usize) {
        // SAFETY: each arm writes `count` `T`s.
        unsafe {
            match const { T::DTYPE as u8 } {
                F32 => self.store_first_f32(to.cast(), count),
                BF16 => self.store_first_bf16(to.cast(), count),
                _ => store_each(self, to, count),
            }
        }
    }

    /// Reads a whole vector, or as many lanes as are `left`.
    #[inline(always)]
    unsafe fn load_up_to<T: Float>(from: *const T, left: usize) -> Self {
        // SAFETY: the caller's promises are those of the method that is chosen.
        unsafe { if left >= Self::LANES { Self::load(from) } else { Self::load_first(from, left) } }
    }

    /// Writes a whole vector, or as many lanes as are `left`.
    #[inline(always)]
    unsafe fn store_up_to<T: Float>(self, to: *mut T, left: usize) {
        // SAFETY: the caller's promises are those of the method that is chosen.
        unsafe { if left >= Self::LANES { self.store(to) } else { self.store_first(to, left) } }
    }

    /// What storing this as `T`s and loading it again would give.
    #[inline(always)]
    unsafe fn rounded<T: Float>(self) -> Self {
        let mut lanes = [T::from_f32(0.0); MAX_LANES];
        // SAFETY: `lanes` holds any vector.
        unsafe {
            match const { T::DTYPE as u8 } {
                F32 => self,
                BF16 => self.rounded_to_bf16(),
                _ => {
                    self.store(lanes.as_mut_ptr());
                    Self::load(lanes.as_ptr())
                }
            }
        }
    }

    // These five treat a lane as a pair of `bf16`s. Only `Isa::run_paired` may run them.

    /// Reads two values for each lane, or as many as are `left`, and makes the others 0.
    #[inline(always)]
    unsafe fn load_pairs<T: Float>(from: *const T, left: usize) -> Self {
        // SAFETY: passed on to the caller.
        unsafe { pairs::load(from, left) }
    }

    /// [`Self::store_up_to`], by the processor's own rounding.
    #[inline(always)]
    unsafe fn store_in_pairs(self, to: *mut bf16, left: usize) {
        // SAFETY: passed on to the caller.
        unsafe { self.store_up_to(to, left) }
    }

    /// Pairs of these values, which `bf16` holds exactly, and 0.
    #[inline(always)]
    unsafe fn as_first(self) -> Self {
        // SAFETY: passed on to the caller.
        unsafe { pairs::as_first(self) }
    }

    /// Puts such values in place of those zeros.
    #[inline(always)]
    unsafe fn with_second(self, values: Self) -> Self {
        // SAFETY: passed on to the caller.
        unsafe { pairs::with_second(self, values) }
    }

    /// Adds both products of each lane's pairs to `addend`'s `f32`.
    #[inline(always)]
    unsafe fn mul_add_pairs(self, factor: Self, addend: Self) -> Self {
        // SAFETY: passed on to the caller.
        unsafe { pairs::mul_add(self, factor, addend) }
    }

    // The rest are the loads and stores for each type, which kernels call through those above.

    unsafe fn load_f32(from: *const f32) -> Self;
    unsafe fn store_f32(self, to: *mut f32);
    unsafe fn load_first_f32(from: *const f32, count: usize) -> Self;
    unsafe fn store_first_f32(self, to: *mut f32, count: usize);

    #[inline(always)]
    unsafe fn load_bf16(from: *const bf16) -> Self {
        // SAFETY: as for `load`.
        unsafe { load_each(from, Self::LANES) }
    }

    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut bf16) {
        // SAFETY: as for `store`.
        unsafe { store_each(self, to, Self::LANES) }
    }

    #[inline(always)]
    unsafe fn load_first_bf16(from: *const bf16, count: usize) -> Self {
        // SAFETY: as for `load_first`.
        unsafe { load_each(from, count) }
    }

    #[inline(always)]
    unsafe fn store_first_bf16(self, to: *mut bf16, count: usize) {
        // SAFETY: as for `store_first`.
        unsafe { store_each(self, to, count) }
    }

    unsafe fn rounded_to_bf16(self) -> Self;
}

// These two are the slow way. Inlined in every unrolled kernel, they would take minutes to compile.

/// Reads `count` lanes one at a time, and makes the others 0.
#[inline(never)]
unsafe fn load_each<V: Vector, T: Float>(from: *const T, count: usize) -> V {
    let mut lanes = [0.0; MAX_LANES];
    // SAFETY: the caller promises `count` values, and `lanes` holds any vector.
    unsafe {
        unroll!(lane < V::LANES, 16 => if lane < count { lanes[lane] = (*from.add(lane)).to_f32() });
        V::load_f32(lanes.as_ptr())
    }
}

/// Writes `count` lanes one at a time.
#[inline(never)]
unsafe fn store_each<V: Vector, T: Float>(vector: V, to: *mut T, count: usize) {
    let mut lanes = [0.0; MAX_LANES];
    // SAFETY: the caller promises room for `count` values, and `lanes` holds any vector.
    unsafe {
        vector.store_f32(lanes.as_mut_ptr());
        unroll!(lane < V::LANES, 16 => if lane < count { *to.add(lane) = T::from_f32(lanes[lane]) });
    }
}

/// Asks for the cache line at any address, valid or not.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch cannot fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// The same, for a line that would only be in the way in the level-1 cache.
#[inline(always)]
pub fn prefetch_to_level_2<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as for `prefetch`.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T1);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// `for index in 0..len`, written out in full. An array stays in registers only if every index into
/// it is a constant, which the compiler's own unrolling does not promise. `len` is a constant, and
/// the number after it is the most that it can be.
macro_rules! unroll {
    ($index:ident < $len:expr, 4 => $body:expr) => {
        unroll!(@ $index, $len, $body, 0 1 2 3)
    };
    ($index:ident < $len:expr, 6 => $body:expr) => {
        unroll!(@ $index, $len, $body, 0 1 2 3 4 5)
    };
    ($index:ident < $len:expr, 16 => $body:expr) => {
        unroll!(@ $index, $len, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    (@ $index:ident, $len:expr, $body:expr, $($value:literal)+) => {{
        const { assert!($len <= [$($value),+].len()) };
        $(if const { $value < $len } {
            let $index: usize = $value;
            $body;
        })+
    }};
}
pub(super) use unroll;
