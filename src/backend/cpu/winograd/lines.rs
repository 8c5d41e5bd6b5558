//! Winograd's transforms, along one line of a tile and then over its square.
//!
//! A line of `N − 2` results takes `N` products, one for each point at which two polynomials are
//! evaluated: 0, ±1 and ∞ where `N` is 4, and 0, ±[`NEAR`], ±[`FAR`] and ∞ where it is 6.

// Each body is only vector arithmetic, whose one condition is a processor that has the vector.
#![allow(unsafe_op_in_unsafe_fn)]

use super::super::vector::{Vector, unroll};

// These round about half as badly as the usual 1 and 2, and their powers are still exact.
const NEAR: f32 = 0.625;
const FAR: f32 = 1.5;
const NEAR_2: f32 = NEAR * NEAR;
const FAR_2: f32 = FAR * FAR;
/// Lagrange's factors for 0, ±`NEAR` and ±`FAR`, which the filter's side takes on.
const SCALES: [f32; 3] =
    [1.0 / (NEAR_2 * FAR_2), 0.5 / (NEAR_2 * (NEAR_2 - FAR_2)), 0.5 / (FAR_2 * (FAR_2 - NEAR_2))];

/// A linear map from the first `FROM` vectors of a line to the first `TO`.
pub trait Line {
    const FROM: usize;
    const TO: usize;

    unsafe fn apply<V: Vector>(line: [V; 6]) -> [V; 6];
}

/// Applies `L` down each column of a square, and then along each row.
#[inline(always)]
pub unsafe fn square<V: Vector, L: Line>(
    load: impl Fn(usize, usize) -> V,
    store: impl Fn(usize, usize, V),
) {
    let mut line = [V::splat(0.0); 6];
    let mut columns = [line; 6];
    unroll!(column < L::FROM, 6 => {
        unroll!(row < L::FROM, 6 => line[row] = load(row, column));
        columns[column] = L::apply(line);
    });
    unroll!(row < L::TO, 6 => {
        unroll!(column < L::FROM, 6 => line[column] = columns[column][row]);
        let results = L::apply(line);
        unroll!(column < L::TO, 6 => store(row, column, results[column]));
    });
}

/// `base + factor · value`.
#[inline(always)]
unsafe fn plus<V: Vector>(base: V, factor: f32, value: V) -> V {
    value.mul_add(V::splat(factor), base)
}

#[inline(always)]
unsafe fn times<V: Vector>(factor: f32, value: V) -> V {
    value.mul(V::splat(factor))
}

/// From the pixels that a tile reads to the points.
pub struct Input<const N: usize>;

impl<const N: usize> Line for Input<N> {
    const FROM: usize = N;
    const TO: usize = N;

    #[inline(always)]
    unsafe fn apply<V: Vector>(x: [V; 6]) -> [V; 6] {
        if const { N == 4 } {
            return [x[2].sub(x[0]), x[2].add(x[1]), x[2].sub(x[1]), x[3].sub(x[1]), x[4], x[5]];
        }
        let near = [plus(x[4], -FAR_2, x[2]), plus(x[3], -FAR_2, x[1])];
        let far = [plus(x[4], -NEAR_2, x[2]), plus(x[3], -NEAR_2, x[1])];
        [
            plus(plus(x[4], -NEAR_2 - FAR_2, x[2]), NEAR_2 * FAR_2, x[0]),
            plus(near[0], NEAR, near[1]),
            plus(near[0], -NEAR, near[1]),
            plus(far[0], FAR, far[1]),
            plus(far[0], -FAR, far[1]),
            plus(plus(x[5], -NEAR_2 - FAR_2, x[3]), NEAR_2 * FAR_2, x[1]),
        ]
    }
}

/// From a filter's taps to the points.
pub struct Filter<const N: usize>;

impl<const N: usize> Line for Filter<N> {
    const FROM: usize = 3;
    const TO: usize = N;

    #[inline(always)]
    unsafe fn apply<V: Vector>(w: [V; 6]) -> [V; 6] {
        if const { N == 4 } {
            let even = times(0.5, w[0].add(w[2]));
            let (up, down) = (plus(even, 0.5, w[1]), plus(even, -0.5, w[1]));
            return [times(-1.0, w[0]), up, down, w[2], w[4], w[5]];
        }
        let near = times(SCALES[1], plus(w[0], NEAR_2, w[2]));
        let far = times(SCALES[2], plus(w[0], FAR_2, w[2]));
        [
            times(SCALES[0], w[0]),
            plus(near, SCALES[1] * NEAR, w[1]),
            plus(near, -SCALES[1] * NEAR, w[1]),
            plus(far, SCALES[2] * FAR, w[1]),
            plus(far, -SCALES[2] * FAR, w[1]),
            w[2],
        ]
    }
}

/// From the points to a tile's results.
pub struct Output<const N: usize>;

impl<const N: usize> Line for Output<N> {
    const FROM: usize = N;
    const TO: usize = N - 2;

    #[inline(always)]
    unsafe fn apply<V: Vector>(p: [V; 6]) -> [V; 6] {
        let near = [p[1].add(p[2]), p[1].sub(p[2])];
        if const { N == 4 } {
            return [p[0].add(near[0]), p[3].add(near[1]), p[2], p[3], p[4], p[5]];
        }
        let far = [p[3].add(p[4]), p[3].sub(p[4])];
        [
            p[0].add(near[0]).add(far[0]),
            plus(times(NEAR, near[1]), FAR, far[1]),
            plus(times(NEAR_2, near[0]), FAR_2, far[0]),
            plus(plus(p[5], NEAR * NEAR_2, near[1]), FAR * FAR_2, far[1]),
            p[4],
            p[5],
        ]
    }
}

/// The transpose of [`Output`]: from the gradient of a tile's results to the points.
pub struct OutputGradient<const N: usize>;

impl<const N: usize> Line for OutputGradient<N> {
    const FROM: usize = N - 2;
    const TO: usize = N;

    #[inline(always)]
    unsafe fn apply<V: Vector>(y: [V; 6]) -> [V; 6] {
        if const { N == 4 } {
            return [y[0], y[0].add(y[1]), y[0].sub(y[1]), y[1], y[4], y[5]];
        }
        let near = [plus(y[0], NEAR_2, y[2]), plus(y[1], NEAR_2, y[3])];
        let far = [plus(y[0], FAR_2, y[2]), plus(y[1], FAR_2, y[3])];
        [
            y[0],
            plus(near[0], NEAR, near[1]),
            plus(near[0], -NEAR, near[1]),
            plus(far[0], FAR, far[1]),
            plus(far[0], -FAR, far[1]),
            y[3],
        ]
    }
}

/// The transpose of [`Filter`]: from the points to the gradient of the taps.
pub struct FilterGradient<const N: usize>;

impl<const N: usize> Line for FilterGradient<N> {
    const FROM: usize = N;
    const TO: usize = 3;

    #[inline(always)]
    unsafe fn apply<V: Vector>(p: [V; 6]) -> [V; 6] {
        if const { N == 4 } {
            let even = times(0.5, p[1].add(p[2]));
            return [even.sub(p[0]), times(0.5, p[1].sub(p[2])), even.add(p[3]), p[3], p[4], p[5]];
        }
        let (near, far) = (times(SCALES[1], p[1].add(p[2])), times(SCALES[2], p[3].add(p[4])));
        [
            plus(near.add(far), SCALES[0], p[0]),
            plus(times(SCALES[1] * NEAR, p[1].sub(p[2])), SCALES[2] * FAR, p[3].sub(p[4])),
            plus(plus(p[5], NEAR_2, near), FAR_2, far),
            p[3],
            p[4],
            p[5],
        ]
    }
}
