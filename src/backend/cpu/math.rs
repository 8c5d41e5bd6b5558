//! Exponentials and logarithms with no branch or call, so that loops over them vectorise.
//!
//! Each is within a few units in the last place, and passes NaN through.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

/// `eˣ` for `x ≤ 0`, and 0 where that would be denormal.
#[inline(always)]
pub fn exp_non_positive(x: f32) -> f32 {
    /// Adding this leaves a float's nearest integer in its low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    /// ln 2 in two parts, the first so short that its product with an exponent is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;
    const LEAST: f32 = -87.3;

    // x = n·ln 2 + r, with |r| ≤ ln 2 / 2, where eight terms of Taylor's series are enough.
    let rounded = x * LOG2_E + ROUNDER;
    let n = rounded - ROUNDER;
    let r = x - n * LN_2_HIGH - n * LN_2_LOW;
    let terms = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let two_to_the_n = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < LEAST { 0.0 } else { polynomial(terms, r) * two_to_the_n }
}

/// `ln(1 + x)` for `x` from −0.5 to 1, as `2·atanh(x / (2 + x))`.
#[inline(always)]
pub fn ln_1p(x: f32) -> f32 {
    let s = x / (2.0 + x);
    let terms = [2.0 / 15.0, 2.0 / 13.0, 2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 0.4, 2.0 / 3.0, 2.0];
    s * polynomial(terms, s * s)
}

/// `ln x` for finite `x`: −∞ at 0, and NaN below.
#[inline(always)]
pub fn ln(x: f32) -> f32 {
    // x = 2ⁿ·m, with m between √½ and √2.
    let n = (x.to_bits() as i32).wrapping_sub(FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let m = f32::from_bits(x.to_bits().wrapping_sub((n as u32) << 23));
    let special = if x == 0.0 { f32::NEG_INFINITY } else { f32::NAN };
    if x > 0.0 { n as f32 * LN_2 + ln_1p(m - 1.0) } else { special }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    let e = exp_non_positive(-x.abs());
    (if x >= 0.0 { 1.0 } else { e }) / (1.0 + e)
}

/// Horner's rule, from the highest power down.
#[inline(always)]
fn polynomial(terms: [f32; 8], x: f32) -> f32 {
    let mut sum = terms[0];
    for term in &terms[1..] {
        sum = sum * x + term;
    }
    sum
}
