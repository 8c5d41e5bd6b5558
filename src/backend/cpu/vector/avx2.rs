//! Eight lanes, with AVX2 and FMA.

// Each body is only intrinsics, whose conditions are exactly those that the trait states.
#![allow(unsafe_op_in_unsafe_fn)]

use std::arch::x86_64::*;

use super::{MAX_LANES, Vector};
use crate::tensor::{Float, bf16};

#[derive(Clone, Copy)]
pub struct Avx2(__m256);

#[inline(always)]
pub unsafe fn first(count: usize) -> __m256i {
    _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
}

impl Avx2 {
    /// Each lane's nearest bf16 in its upper half, with ties to even. NaN stays NaN.
    #[inline(always)]
    unsafe fn upper_bf16(self) -> __m256i {
        let bits = _mm256_castps_si256(self.0);
        let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
        let rounded = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
        _mm256_or_si256(rounded, _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, self.0)))
    }

    #[inline(always)]
    unsafe fn narrow(self) -> __m128i {
        let lower = _mm256_srli_epi32::<16>(self.upper_bf16());
        _mm_packus_epi32(_mm256_castsi256_si128(lower), _mm256_extracti128_si256::<1>(lower))
    }

    #[inline(always)]
    unsafe fn widen(values: __m128i) -> Self {
        Self(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(values))))
    }
}

impl Vector for Avx2 {
    const LANES: usize = 8;
    const TILE_VECTORS: usize = 2;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self(_mm256_set1_ps(value))
    }

    #[inline(always)]
    unsafe fn load_f32(from: *const f32) -> Self {
        Self(_mm256_loadu_ps(from))
    }

    #[inline(always)]
    unsafe fn load_first_f32(from: *const f32, count: usize) -> Self {
        Self(_mm256_maskload_ps(from, first(count)))
    }

    #[inline(always)]
    unsafe fn store_f32(self, to: *mut f32) {
        _mm256_storeu_ps(to, self.0);
    }

    #[inline(always)]
    unsafe fn store_first_f32(self, to: *mut f32, count: usize) {
        _mm256_maskstore_ps(to, first(count), self.0);
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const bf16) -> Self {
        Self::widen(_mm_loadu_si128(from.cast()))
    }

    #[inline(always)]
    unsafe fn load_first_bf16(from: *const bf16, count: usize) -> Self {
        // Masks go by whole pairs, so an odd last value is read by itself.
        let pairs = _mm_maskload_epi32(from.cast(), _mm256_castsi256_si128(first(count / 2)));
        let last = if count % 2 == 1 { Float::to_f32(*from.add(count - 1)) } else { 0.0 };
        let place = _mm256_castsi256_ps(_mm256_xor_si256(first(count), first(count & !1)));
        Self(_mm256_or_ps(Self::widen(pairs).0, _mm256_and_ps(_mm256_set1_ps(last), place)))
    }

    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut bf16) {
        _mm_storeu_si128(to.cast(), self.narrow());
    }

    #[inline(always)]
    unsafe fn store_first_bf16(self, to: *mut bf16, count: usize) {
        let values = self.narrow();
        _mm_maskstore_epi32(to.cast(), _mm256_castsi256_si128(first(count / 2)), values);
        if count % 2 == 1 {
            *to.add(count - 1) = bytemuck::cast::<_, [bf16; 8]>(values)[(count - 1) % 8];
        }
    }

    #[inline(always)]
    unsafe fn rounded_to_bf16(self) -> Self {
        Self(_mm256_castsi256_ps(_mm256_and_si256(self.upper_bf16(), _mm256_set1_epi32(!0xffff))))
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Self(_mm256_add_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn sub(self, other: Self) -> Self {
        Self(_mm256_sub_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        Self(_mm256_mul_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn div(self, other: Self) -> Self {
        Self(_mm256_div_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn sqrt(self) -> Self {
        Self(_mm256_sqrt_ps(self.0))
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(_mm256_fmadd_ps(self.0, factor.0, addend.0))
    }

    #[inline(always)]
    unsafe fn positive_or(self, other: Self) -> Self {
        let replaced = _mm256_cmp_ps::<_CMP_LE_OQ>(self.0, _mm256_setzero_ps());
        Self(_mm256_blendv_ps(self.0, other.0, replaced))
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
        let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
    }

    #[inline(always)]
    unsafe fn transpose(rows: &mut [Self; MAX_LANES]) {
        // First the 4×4 squares inside each 128-bit half, and then the halves themselves.
        let mut squares = [_mm256_setzero_ps(); 8];
        for i in [0, 4] {
            let low01 = _mm256_unpacklo_ps(rows[i].0, rows[i + 1].0);
            let high01 = _mm256_unpackhi_ps(rows[i].0, rows[i + 1].0);
            let low23 = _mm256_unpacklo_ps(rows[i + 2].0, rows[i + 3].0);
            let high23 = _mm256_unpackhi_ps(rows[i + 2].0, rows[i + 3].0);
            squares[i] = _mm256_shuffle_ps::<0x44>(low01, low23);
            squares[i + 1] = _mm256_shuffle_ps::<0xee>(low01, low23);
            squares[i + 2] = _mm256_shuffle_ps::<0x44>(high01, high23);
            squares[i + 3] = _mm256_shuffle_ps::<0xee>(high01, high23);
        }
        for i in 0..4 {
            rows[i].0 = _mm256_permute2f128_ps::<0x20>(squares[i], squares[i + 4]);
            rows[i + 4].0 = _mm256_permute2f128_ps::<0x31>(squares[i], squares[i + 4]);
        }
    }
}
