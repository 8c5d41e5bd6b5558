//! Which form of Winograd's method suits a layer, and how threads share it.
//!
//! Costs are cycles with AVX-512. Other sets are slower in about the same proportions, so a layer
//! takes the same form on every processor.

use std::ops::Range;

use super::super::pool::{Pool, divisors, share};
use super::super::vector::MAX_LANES;
use super::points::WIDTH;
use crate::ops::Conv2d;

/// The cycles that a thread must have to do before it is worth starting.
const GRAIN_CYCLES: usize = 50_000;
/// The cycles of one multiply-add of vectors, in a product at the points and in a direct one.
const PRODUCT_CYCLES: [f64; 2] = [0.6, 0.62];
/// The cycles to move one vector of one point through a transform, most of them in the caches.
const TRANSFORM_CYCLES: f64 = 5.5;
/// The cycles to pack one vector of weights for a direct product.
const PACK_CYCLES: f64 = 6.0;

/// The points along a tile's side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// 16 products for 2 × 2 results, where direct sums take 36.
    Small = 4,
    /// 36 products for 4 × 4 results, where direct sums take 144.
    Large = 6,
}

impl Form {
    pub const ALL: [Self; 2] = [Self::Small, Self::Large];

    /// Whether the method can compute this layer at all.
    pub fn fits(op: &Conv2d) -> bool {
        (op.kernel, op.stride, op.dilation, op.groups) == ([3; 2], [1; 2], [1; 2], 1)
            && op.batch > 0
    }

    /// The form that is predicted to beat direct sums. Once a batch has one, so has every larger.
    pub fn of(op: &Conv2d) -> Option<Self> {
        Self::with_share(op).map(|(form, _)| form)
    }

    /// The same, with its time as a share of theirs.
    fn with_share(op: &Conv2d) -> Option<(Self, f64)> {
        let (ins, outs) = (op.in_channels, op.out_channels);
        if !Self::fits(op) || ins.min(outs) < MAX_LANES {
            return None;
        }
        let pixels = op.batch as f64 * (op.output[0] * op.output[1]) as f64;
        let direct = 9.0 * ins as f64 * vectors(outs) * (pixels * PRODUCT_CYCLES[1] + PACK_CYCLES);
        let cycles = |form: Self| form.cycles([form.tiles(op.batch, op.output), ins, outs]);
        let best = Self::ALL.into_iter().min_by(|&a, &b| cycles(a).total_cmp(&cycles(b)))?;
        (cycles(best) < direct).then(|| (best, cycles(best) / direct))
    }

    pub const fn points(self) -> usize {
        self as usize * self as usize
    }

    /// The results along a tile's side.
    pub const fn step(self) -> usize {
        self as usize - 2
    }

    pub fn grid(self, size: [usize; 2]) -> [usize; 2] {
        size.map(|pixels| pixels.div_ceil(self.step()))
    }

    pub fn tiles(self, batch: usize, size: [usize; 2]) -> usize {
        batch.saturating_mul(self.grid(size).iter().product())
    }

    /// Of any pass over so many tiles, and channels on each side.
    fn cycles(self, [tiles, first, second]: [usize; 3]) -> f64 {
        let filters = first as f64 * vectors(second);
        let transformed = filters + tiles as f64 * (vectors(first) + vectors(second));
        self.points() as f64
            * (tiles as f64 * filters * PRODUCT_CYCLES[0] + transformed * TRANSFORM_CYCLES)
    }
}

/// The predicted time of a layer's passes, as a share of what direct sums would take.
pub fn time_share(op: &Conv2d) -> f64 {
    Form::with_share(op).map_or(1.0, |(_, share)| share)
}

fn vectors(channels: usize) -> f64 {
    channels.div_ceil(MAX_LANES) as f64
}

/// The cuts through a pass's tiles, and through its channels on each side.
#[derive(Clone, Copy)]
pub struct Cuts {
    sizes: [usize; 3],
    pub counts: [usize; 3],
}

impl Cuts {
    /// Those that are predicted to finish first, along the sides that `may_cut` allows.
    pub fn choose(pool: &Pool, form: Form, sizes: [usize; 3], may_cut: [bool; 3]) -> Self {
        let cycles = |cuts: &Self| form.cycles(cuts.task(0).map(|range| range.len()));
        let mut best = Self { sizes, counts: [1; 3] };
        let threads = pool.parts(cycles(&best) as usize, GRAIN_CYCLES);
        for third in divisors(threads) {
            for second in divisors(threads / third) {
                let wished = [threads / third / second, second, third];
                let counts = [0, 1, 2].map(|side| {
                    let most = if may_cut[side] { sizes[side].div_ceil(UNITS[side]) } else { 1 };
                    wished[side].min(most)
                });
                let cuts = Self { sizes, counts };
                if cycles(&cuts) < cycles(&best) {
                    best = cuts;
                }
            }
        }
        best
    }

    pub fn parts(&self) -> usize {
        self.counts.iter().product()
    }

    /// One thread's tiles and channels, none of them empty. Its tiles change fastest.
    pub fn task(&self, part: usize) -> [Range<usize>; 3] {
        let [tiles, second, _] = self.counts;
        let index = [part % tiles, part / tiles % second, part / tiles / second];
        [0, 1, 2].map(|side| share(self.sizes[side], UNITS[side], self.counts[side], index[side]))
    }
}

/// Cuts fall between pairs of tiles, and between stacks.
const UNITS: [usize; 3] = [2, WIDTH, WIDTH];
