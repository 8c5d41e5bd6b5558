//! Passes over a matrix of pixels by channels, which batch norm and the pools share.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::pool::{blocks, share};
use super::vector::{MAX_LANES, Vector};
use super::{Cpu, Engine};
use crate::ops::BatchNorm;

/// The channels whose numbers, up to five each, stay in the level-1 cache beside the rows.
pub const BAND: usize = 512;
/// The rows that are summed in `f32` before they join an `f64` total.
pub const BLOCK_ROWS: usize = 64;
/// The rows that are summed in registers, so that no row waits for the last one's store.
const GROUP_ROWS: usize = 4;

/// A number for each channel of a band. Whole vectors can be read past the last one in use.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Band(pub [f32; BAND]);

impl Band {
    pub const ZERO: Self = Self([0.0; BAND]);

    /// `number(channel)` for each of these channels.
    #[inline(always)]
    pub fn of(channels: Range<usize>, number: impl Fn(usize) -> f32) -> Self {
        let mut band = Self::ZERO;
        band.0.iter_mut().zip(channels).for_each(|(to, channel)| *to = number(channel));
        band
    }

    /// # Safety
    ///
    /// The processor has `V`, and `at` is a multiple of its lanes that is under [`BAND`].
    #[inline(always)]
    pub unsafe fn get<V: Vector>(&self, at: usize) -> V {
        // SAFETY: a band is whole vectors.
        unsafe { V::load(self.0.as_ptr().add(at)) }
    }
}

/// Two `f64` sums for each channel of a band.
pub type Totals = [[f64; BAND]; 2];

/// Calls `body(at, lanes)` for each vector of `0..len`. Whole ones have code of their own.
#[inline(always)]
pub fn vectors<V: Vector>(len: usize, mut body: impl FnMut(usize, usize)) {
    let mut at = 0;
    while at + V::LANES <= len {
        body(at, V::LANES);
        at += V::LANES;
    }
    if at < len {
        body(at, len - at);
    }
}

/// Applies `function` to each lane, for choices that the compiler turns into masks and blends.
///
/// # Safety
///
/// The processor has `V`.
#[inline(always)]
pub unsafe fn lanewise<V: Vector, const N: usize>(
    inputs: [V; N],
    function: impl Fn([f32; N]) -> f32,
) -> V {
    let (mut from, mut to) = ([[0.0_f32; MAX_LANES]; N], [0.0_f32; MAX_LANES]);
    // SAFETY: the arrays hold any vector.
    unsafe {
        for index in 0..N {
            inputs[index].store(from[index].as_mut_ptr());
        }
        for lane in 0..V::LANES {
            let mut values = [0.0; N];
            for index in 0..N {
                values[index] = from[index][lane];
            }
            to[lane] = function(values);
        }
        V::load(to.as_ptr())
    }
}

/// `Σ a·b` and `Σ a` down a few rows of `width` channels, where `terms(row, at, lanes)` is `[a, b]`.
///
/// # Safety
///
/// The processor has `V`, and `width` is at most [`BAND`].
#[inline(always)]
pub unsafe fn block_sums<V: Vector>(
    rows: Range<usize>,
    width: usize,
    sums: &mut [Band; 2],
    terms: impl Fn(usize, usize, usize) -> [V; 2],
) {
    let [products, plain] = sums;
    for group in blocks(rows.clone(), GROUP_ROWS) {
        vectors::<V>(
            width,
            #[inline(always)]
            // SAFETY: a band is whole vectors.
            |at, lanes| unsafe {
                let [mut product, mut sum] = [V::splat(0.0); 2];
                if group.start > rows.start {
                    (product, sum) = (products.get(at), plain.get(at));
                }
                for row in group.clone() {
                    let [a, b] = terms(row, at, lanes);
                    (product, sum) = (a.mul_add(b, product), sum.add(a));
                }
                product.store(products.0.as_mut_ptr().add(at));
                sum.store(plain.0.as_mut_ptr().add(at));
            },
        );
    }
}

impl Cpu<'_> {
    /// The length of the workspace that any call of this batch norm needs.
    pub fn batch_norm_workspace(&self, _: &BatchNorm) -> usize {
        self.workspace_len(0)
    }
}

impl Engine {
    /// Threads share the pixels. Each adds to totals of its own, and those are added in order.
    pub fn band_totals<'s>(
        &self,
        [pixels, width]: [usize; 2],
        scratch: &'s mut [f32],
        add: impl Fn(Range<usize>, &mut Totals) + Sync,
    ) -> &'s Totals {
        const LEN: usize = size_of::<Totals>() / size_of::<f32>();
        let parts = self.stream_parts(pixels * width);
        let scratch = &mut scratch[..parts * LEN];
        self.pool.split(parts, parts, [&mut *scratch], |part, _, [own]| {
            let totals = as_totals(own);
            totals.iter_mut().for_each(|sums| sums[..width].fill(0.0));
            add(share(pixels, 1, parts, part), totals);
        });
        let (first, others) = scratch.split_at_mut(LEN);
        let totals = as_totals(first);
        for other in others.chunks_mut(LEN) {
            for (sums, terms) in totals.iter_mut().zip(as_totals(other)) {
                sums.iter_mut().zip(&terms[..width]).for_each(|(sum, term)| *sum += term);
            }
        }
        totals
    }
}

/// Scratch starts on a cache line, so it is aligned for `f64`.
fn as_totals(scratch: &mut [f32]) -> &mut Totals {
    &mut cast_slice_mut(scratch)[0]
}
