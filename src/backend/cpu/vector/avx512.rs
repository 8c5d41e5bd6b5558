//! Sixteen lanes, with AVX-512F. Pairs need AVX-512 BF16 and BW too.

// Each body is only intrinsics, whose conditions are exactly those that the trait states.
#![allow(unsafe_op_in_unsafe_fn)]

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{MAX_LANES, Vector, avx2};
use crate::tensor::{DType, Float, bf16};

#[derive(Clone, Copy)]
pub struct Avx512(__m512);

#[inline(always)]
fn first(count: usize) -> __mmask16 {
    ((1_u32 << count) - 1) as __mmask16
}

impl Avx512 {
    /// Each lane's nearest bf16 in its upper half, with ties to even. NaN stays NaN.
    #[inline(always)]
    unsafe fn upper_bf16(self) -> __m512i {
        let bits = _mm512_castps_si512(self.0);
        let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
        let below_half = _mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff));
        let numbers = _mm512_cmp_ps_mask::<_CMP_ORD_Q>(self.0, self.0);
        _mm512_mask_add_epi32(_mm512_set1_epi32(!0), numbers, below_half, odd)
    }

    #[inline(always)]
    unsafe fn narrow(self) -> __m256i {
        _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(self.upper_bf16()))
    }

    #[inline(always)]
    unsafe fn widen(values: __m256i) -> Self {
        Self(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(values))))
    }
}

impl Vector for Avx512 {
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self(_mm512_set1_ps(value))
    }

    #[inline(always)]
    unsafe fn load_f32(from: *const f32) -> Self {
        Self(_mm512_loadu_ps(from))
    }

    #[inline(always)]
    unsafe fn load_first_f32(from: *const f32, count: usize) -> Self {
        Self(_mm512_maskz_loadu_ps(first(count), from))
    }

    #[inline(always)]
    unsafe fn store_f32(self, to: *mut f32) {
        _mm512_storeu_ps(to, self.0);
    }

    #[inline(always)]
    unsafe fn store_first_f32(self, to: *mut f32, count: usize) {
        _mm512_mask_storeu_ps(to, first(count), self.0);
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const bf16) -> Self {
        Self::widen(_mm256_loadu_si256(from.cast()))
    }

    #[inline(always)]
    unsafe fn load_first_bf16(from: *const bf16, count: usize) -> Self {
        // AVX-512F masks only whole pairs, so an odd last value is read by itself.
        let pairs = Self::widen(_mm256_maskload_epi32(from.cast(), avx2::first(count / 2)));
        let last = if count % 2 == 1 { Float::to_f32(*from.add(count - 1)) } else { 0.0 };
        Self(_mm512_mask_blend_ps(first(count) ^ first(count & !1), pairs.0, _mm512_set1_ps(last)))
    }

    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut bf16) {
        _mm256_storeu_si256(to.cast(), self.narrow());
    }

    #[inline(always)]
    unsafe fn store_first_bf16(self, to: *mut bf16, count: usize) {
        let lower = _mm512_srli_epi32::<16>(self.upper_bf16());
        _mm512_mask_cvtepi32_storeu_epi16(to.cast(), first(count), lower);
    }

    #[inline(always)]
    unsafe fn rounded_to_bf16(self) -> Self {
        Self(_mm512_castsi512_ps(_mm512_and_si512(self.upper_bf16(), _mm512_set1_epi32(!0xffff))))
    }

    #[inline(always)]
    unsafe fn load_pairs<T: Float>(from: *const T, left: usize) -> Self {
        if const { !matches!(T::DTYPE, DType::Bf16) } {
            let lower = Self::load_up_to(from, left);
            let upper = Self::load_up_to(from.wrapping_add(16), left.saturating_sub(16));
            Self(transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(upper.0, lower.0)))
        } else if left >= 32 {
            Self(_mm512_loadu_ps(from.cast()))
        } else {
            Self(_mm512_castsi512_ps(_mm512_maskz_loadu_epi16((1 << left) - 1, from.cast())))
        }
    }

    #[inline(always)]
    unsafe fn store_in_pairs(self, to: *mut bf16, left: usize) {
        let rounded = transmute::<__m256bh, __m256i>(_mm512_cvtneps_pbh(self.0));
        if left >= 16 {
            _mm256_storeu_si256(to.cast(), rounded);
        } else {
            _mm512_mask_storeu_epi16(to.cast(), (1 << left) - 1, _mm512_castsi256_si512(rounded));
        }
    }

    #[inline(always)]
    unsafe fn as_first(self) -> Self {
        Self(_mm512_castsi512_ps(_mm512_srli_epi32::<16>(_mm512_castps_si512(self.0))))
    }

    #[inline(always)]
    unsafe fn with_second(self, values: Self) -> Self {
        let both = _mm512_or_si512(_mm512_castps_si512(self.0), _mm512_castps_si512(values.0));
        Self(_mm512_castsi512_ps(both))
    }

    #[inline(always)]
    unsafe fn mul_add_pairs(self, factor: Self, addend: Self) -> Self {
        let (a, b) =
            (transmute::<__m512, __m512bh>(self.0), transmute::<__m512, __m512bh>(factor.0));
        Self(_mm512_dpbf16_ps(addend.0, a, b))
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Self(_mm512_add_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn sub(self, other: Self) -> Self {
        Self(_mm512_sub_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        Self(_mm512_mul_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn div(self, other: Self) -> Self {
        Self(_mm512_div_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn sqrt(self) -> Self {
        Self(_mm512_sqrt_ps(self.0))
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(_mm512_fmadd_ps(self.0, factor.0, addend.0))
    }

    #[inline(always)]
    unsafe fn positive_or(self, other: Self) -> Self {
        let replaced = _mm512_cmp_ps_mask::<_CMP_LE_OQ>(self.0, _mm512_setzero_ps());
        Self(_mm512_mask_blend_ps(replaced, self.0, other.0))
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        _mm512_reduce_add_ps(self.0)
    }

    #[inline(always)]
    unsafe fn transpose(rows: &mut [Self; MAX_LANES]) {
        // First the 4×4 squares inside each 128-bit quarter, and then the quarters themselves.
        let mut squares = [_mm512_setzero_ps(); 16];
        for i in [0, 4, 8, 12] {
            let low01 = _mm512_unpacklo_ps(rows[i].0, rows[i + 1].0);
            let high01 = _mm512_unpackhi_ps(rows[i].0, rows[i + 1].0);
            let low23 = _mm512_unpacklo_ps(rows[i + 2].0, rows[i + 3].0);
            let high23 = _mm512_unpackhi_ps(rows[i + 2].0, rows[i + 3].0);
            squares[i] = _mm512_shuffle_ps::<0x44>(low01, low23);
            squares[i + 1] = _mm512_shuffle_ps::<0xee>(low01, low23);
            squares[i + 2] = _mm512_shuffle_ps::<0x44>(high01, high23);
            squares[i + 3] = _mm512_shuffle_ps::<0xee>(high01, high23);
        }
        for i in 0..4 {
            let even01 = _mm512_shuffle_f32x4::<0x88>(squares[i], squares[i + 4]);
            let odd01 = _mm512_shuffle_f32x4::<0xdd>(squares[i], squares[i + 4]);
            let even23 = _mm512_shuffle_f32x4::<0x88>(squares[i + 8], squares[i + 12]);
            let odd23 = _mm512_shuffle_f32x4::<0xdd>(squares[i + 8], squares[i + 12]);
            rows[i].0 = _mm512_shuffle_f32x4::<0x88>(even01, even23);
            rows[i + 4].0 = _mm512_shuffle_f32x4::<0x88>(odd01, odd23);
            rows[i + 8].0 = _mm512_shuffle_f32x4::<0xdd>(even01, even23);
            rows[i + 12].0 = _mm512_shuffle_f32x4::<0xdd>(odd01, odd23);
        }
    }
}
