//! Batch norm, pools and adds.
//!
//! A GPU's thread takes 16 bytes of channels if they divide so, and else one channel. It splits a sum
//! of over 2,048 pixels among blocks. The CPU takes 512 channels at a time, and gives a thread 32,768
//! elements or more.

use super::{Case, case};
use crate::Result;
use crate::doctor::layers::{Spread, worked};
use crate::doctor::maker::Maker;
use crate::doctor::products::Wanted;
use crate::ops::Activation::{LeakyRelu, Relu, Sigmoid};
use crate::ops::{Activation, BatchNorm, Pool2d, PoolKind};

pub fn cases() -> Vec<Case> {
    let worked = vec![
        case("worked/max pool's winners", worked::max_pool_winners),
        case("worked/means of pools", worked::pool_means),
        case("worked/variances", worked::variances).untyped(),
        case("worked/NaN through a fused ReLU", worked::fused_relu),
    ];
    [worked, statistics(), passes(), pools(), adds()].into_iter().flatten().collect()
}

/// `[pixels, channels]`.
const SHAPES: [[usize; 2]; 8] =
    [[0, 8], [1, 8], [2, 1], [37, 19], [150, 72], [5, 1032], [1100, 3], [2300, 24]];
/// Those of ResNets, and a batch that is longer than some of a grid's sides may be.
const LARGE_SHAPES: [[usize; 2]; 6] =
    [[65_536, 64], [8192, 256], [2048, 512], [784, 2048], [501, 1001], [140_000, 1]];

fn statistics() -> Vec<Case> {
    let moments = |[pixels, channels]: [usize; 2], spread: Spread| {
        case(format!("batch_norm/moments of {pixels}×{channels}, {spread:?}"), move |maker| {
            Ok(maker.moments(BatchNorm::new(pixels, channels)?, spread))
        })
    };
    let ranks = |channels: usize, counts: &'static [usize]| {
        case(format!("batch_norm/{channels} channels on ranks of {counts:?}"), move |maker| {
            let op = BatchNorm::new(0, channels)?.with_eps(0.01)?.with_momentum(0.25)?;
            Ok(maker.statistics(op, counts))
        })
        .untyped()
    };
    let mut cases = Vec::from(SHAPES.map(|shape| moments(shape, Spread::Drifting)));
    for spread in [Spread::FarFromZero, Spread::OddOneFirst] {
        cases.extend([[37, 3], [2300, 8]].map(|shape| moments(shape, spread)));
    }
    cases.extend([
        moments([9, 8], Spread::NearZero).unaligned(),
        moments([2, 8], Spread::NearZero).refusal(),
        moments([32_768, 64], Spread::FarFromZero).large(),
        ranks(300, &[5]),
        ranks(3, &[0, 1, 0, 70_000, 2]),
        ranks(3, &[0, 0]),
        ranks(3, &[0, 1]),
        ranks(8, &[4, 3]).unaligned(),
        ranks(8, &[4, 3]).refusal(),
    ]);
    cases.extend(LARGE_SHAPES.map(|shape| moments(shape, Spread::Drifting).large()));
    cases
}

fn passes() -> Vec<Case> {
    type Ending = (&'static str, bool, Option<Activation>, Wanted);
    const RELU: Ending = ("ReLU", false, Some(Relu), Wanted::ALL);
    const RESIDUAL: Ending = ("add and ReLU", true, Some(Relu), Wanted::ALL);
    let endings: [Ending; 5] = [
        ("no bias", false, None, Wanted { bias: false, ..Wanted::ALL }),
        ("add, no dx", true, None, Wanted { input: false, ..Wanted::ALL }),
        ("leak, frozen", false, Some(LeakyRelu(0.2)), Wanted { weight: false, ..Wanted::ALL }),
        ("add and steep leak", true, Some(LeakyRelu(3.0)), Wanted::ALL),
        ("accumulating", false, Some(Relu), Wanted { accumulate: true, ..Wanted::ALL }),
    ];
    let one = |[pixels, channels]: [usize; 2], (name, adds, activation, wanted): Ending| {
        case(format!("batch_norm/passes over {pixels}×{channels}, {name}"), move |maker| {
            let op = BatchNorm::new(pixels, channels)?.with_addend(adds);
            let op = activation.map_or(Ok(op), |activation| op.with_activation(activation))?;
            Ok(maker.normalize(op, wanted))
        })
    };
    let in_turn = |shapes: &'static [[usize; 2]]| {
        shapes.iter().copied().zip([RESIDUAL, RELU].into_iter().cycle())
    };
    let mut cases: Vec<_> = in_turn(&SHAPES).map(|(shape, ending)| one(shape, ending)).collect();
    for shape in [[11, 5], [21, 16]] {
        cases.extend(endings.map(|ending| one(shape, ending)));
    }
    cases.extend([
        one([0, 3], endings[4]),
        one([2100, 8], endings[4]),
        one([9, 8], RESIDUAL).unaligned(),
        one([2, 8], RESIDUAL).refusal(),
    ]);
    cases.extend(in_turn(&LARGE_SHAPES).map(|(shape, ending)| one(shape, ending).large()));
    cases
}

/// A pool of any kind, from `[kernel_size, stride, padding]`. The first is an adaptive one's output.
fn pool(kind: PoolKind, shape: [usize; 4], settings: [[usize; 2]; 3]) -> Result<Pool2d> {
    let [kernel, stride, padding] = settings;
    match kind {
        PoolKind::Max => Pool2d::max(shape, kernel, stride, padding),
        PoolKind::Average => Pool2d::average(shape, kernel, stride, padding),
        PoolKind::AdaptiveAverage => Pool2d::adaptive_average(shape, kernel),
    }
}

/// Oblong windows that overlap, leave gaps or leave a remainder, with any padding.
fn random_pool(maker: &mut Maker<'_>, kind: PoolKind) -> Result<Pool2d> {
    let random = maker.fresh();
    let pair = |at: u64, counts: [usize; 2]| [0, 1].map(|i| random.below(at + i as u64, counts[i]));
    let [kernel, stride] = [(0, 5), (2, 4)].map(|(at, most)| pair(at, [most; 2]).map(|n| n + 1));
    let (padding, spare) = (pair(4, kernel.map(|side| side / 2 + 1)), pair(6, [7; 2]));
    let [height, width] = [0, 1].map(|i| (kernel[i] - 2 * padding[i]).max(1) + spare[i]);
    let channels = [1, 3, 8, 19][random.below(8, 4)];
    pool(kind, [2, channels, height, width], [kernel, stride, padding])
}

fn pools() -> Vec<Case> {
    use PoolKind::{AdaptiveAverage, Average, Max};
    let one = |kind: PoolKind, shape: [usize; 4], square: [usize; 3]| {
        case(format!("pool/{kind:?} {square:?} of {shape:?}"), move |maker| {
            Ok(maker.pool(pool(kind, shape, square.map(|side| [side; 2]))?))
        })
    };
    let mut cases = Vec::new();
    for kind in [Max, Average, AdaptiveAverage] {
        cases.push(case(format!("pool/{kind:?} at random"), move |maker| {
            let jobs = (0..16).map(|_| random_pool(maker, kind).map(|op| maker.pool(op)));
            Ok(jobs.collect::<Result<Vec<_>>>()?.concat())
        }));
        cases.extend([
            one(kind, [0, 8, 4, 4], [2, 2, 0]),
            one(kind, [3, 40, 9, 7], [2, 2, 0]),
            one(kind, [2, 24, 8, 11], [3, 2, 1]),
            one(kind, [1, 8, 4, 4], [2, 2, 0]).unaligned(),
            one(kind, [1, 8, 4, 4], [3, 2, 1]).refusal(),
            one(kind, [140_000, 1, 2, 2], [2, 1, 0]).large(),
            one(kind, [16, 64, 32, 32], [2, 2, 0]).large(),
            one(kind, [1, 64, 112, 112], [3, 2, 1]).large(),
        ]);
    }
    cases.extend([
        one(Max, [1, 8, 4, 4], [3, 2, 1]).unaligned(),
        one(AdaptiveAverage, [3, 24, 7, 7], [1, 0, 0]),
        one(AdaptiveAverage, [1, 3, 30, 41], [1, 0, 0]),
        one(AdaptiveAverage, [16, 2048, 7, 7], [1, 0, 0]).large(),
        one(Average, [128, 512, 4, 4], [4, 4, 0]).large(),
    ]);
    cases
}

fn adds() -> Vec<Case> {
    let one = |op, len| case(format!("add/{op:?} of {len}"), move |maker| Ok(maker.add(op, len)));
    let all = [None, Some(Relu), Some(LeakyRelu(-0.5)), Some(Sigmoid)];
    let mut cases = Vec::from(all.map(|op| one(op, 5003)));
    cases.extend([
        one(None, 0),
        one(Some(Relu), 67).unaligned(),
        one(Some(Relu), 8).refusal(),
        one(Some(Relu), 2_000_003).large(),
    ]);
    cases
}
