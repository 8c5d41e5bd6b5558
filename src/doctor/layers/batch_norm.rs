//! Jobs for each call of a batch norm, and how far they may be off, in ε = 2⁻²³.

use super::{EPSILON, Layer, at, expect, slope};
use crate::doctor::job::{Expected, Job, Tensor};
use crate::doctor::maker::Maker;
use crate::doctor::products::Wanted;
use crate::ops::BatchNorm;
use crate::tensor::DType::{F32, F64};

/// Of a mean, relative to the farthest value's distance from it.
const MEAN_ROUNDINGS: f64 = 8.0;
/// Of a sum of squared deviations, relative to itself. Taking the square of the mean from the mean
/// of the squares would miss this by far.
const SQUARES_ROUNDINGS: f64 = 64.0;
/// Of a sum with independent signs, taken in blocks, relative to the summed sizes of its terms.
const SUM_ROUNDINGS: f64 = 8.0;
/// Of an element that takes a few operations, relative to the summed sizes of its terms.
const ELEMENT_ROUNDINGS: f64 = 4.0;

/// Where a channel's values lie.
#[derive(Clone, Copy, Debug)]
pub enum Spread {
    NearZero,
    /// As far from 0 as the type can still tell them apart.
    FarFromZero,
    /// Rising from the first pixel to the last, so that no two blocks have the same mean.
    Drifting,
    /// The first pixel is a hundred times farther out than the rest, as an image's corner can be.
    OddOneFirst,
}

/// A channel's mean and its sum of squared deviations, each with the ε by which it may be off.
type Moments = [[f64; 2]; 2];

fn moments(op: &BatchNorm, x: &Tensor) -> Vec<Moments> {
    let of = |channel: usize| {
        let values = || (0..op.pixels).map(|pixel| at(x, pixel * op.channels + channel));
        let mean = values().sum::<f64>() / op.pixels.max(1) as f64;
        let squares: f64 = values().map(|x| (x - mean).powi(2)).sum();
        let farthest = values().map(|x| (x - mean).abs()).fold(0.0, f64::max);
        [[mean, mean.abs() + MEAN_ROUNDINGS * farthest], [squares, SQUARES_ROUNDINGS * squares]]
    };
    (0..op.channels).map(of).collect()
}

/// The running statistics after a batch of `count` pixels, and that batch's statistics.
fn conclusions(
    op: &BatchNorm,
    count: f64,
    moments: &[Moments],
    running: &Tensor,
) -> [(Tensor, Expected); 2] {
    let share = if count > 0.0 { count.recip() } else { 0.0 };
    let inverse = |[squares, slack]: [f64; 2]| {
        let variance = squares * share + op.eps;
        [1.0, 1.0 + slack * share / variance].map(|factor| factor / variance.sqrt())
    };
    let statistics = (moments.iter().map(|channel| channel[0]))
        .chain(moments.iter().map(|channel| inverse(channel[1])))
        .chain([[share; 2]]);
    let tracked = (0..running.values.len()).map(|index| {
        let (old, half) = (at(running, index), index / op.channels);
        let divisor = [count.min(1.0), count - 1.0][half];
        if divisor <= 0.0 {
            return [old, 0.0];
        }
        let [value, slack] = moments[index % op.channels][half].map(|number| number / divisor);
        [old + op.momentum * (value - old), old.abs() + op.momentum * slack]
    });
    let poisoned = Tensor::poisoned("statistics", F32, op.statistics_len());
    [(running.clone(), expect(tracked)), (poisoned, expect(statistics))]
}

impl Maker<'_> {
    /// Means, and then variances.
    fn running(&mut self, op: &BatchNorm) -> Tensor {
        let mut running = self.parameter("running", 2 * op.channels);
        running.values[op.channels..].iter_mut().for_each(|variance| *variance += 1.5);
        running
    }

    /// One rank's moments, and the statistics of a rank that is alone.
    pub fn moments(&mut self, op: BatchNorm, spread: Spread) -> Vec<Job> {
        let dtype = self.arithmetic.dtype;
        let place = |(index, value): (usize, f32)| match spread {
            Spread::NearZero => value,
            Spread::FarFromZero => value + if dtype == F32 { 30_000.0 } else { 100.0 },
            Spread::Drifting => value + 8.0 * index as f32 / op.len() as f32,
            Spread::OddOneFirst => value + if index < op.channels { 100.0 } else { 0.0 },
        };
        let x = Tensor::new("x", dtype, self.values(op.len()).enumerate().map(place));
        let (count, mut moments) = (op.pixels as f64, moments(&op, &x));
        if let Spread::OddOneFirst = spread {
            // The rows that are measured from that pixel, up to 64, each repeat its distance.
            moments.iter_mut().for_each(|[_, [_, slack]]| *slack *= 16.0);
        }
        let halves = (0..2).flat_map(|half| moments.iter().map(move |channel| channel[half]));
        let expected = expect([[count, 0.0]].into_iter().chain(halves));
        let own = (Tensor::poisoned("moments", F64, op.moments_len()), expected);
        let alone = conclusions(&op, count, &moments, &self.running(&op));
        vec![
            Layer::Moments(op).job(vec![x.clone()], [own]),
            Layer::LocalStatistics(op).job(vec![x], alone),
        ]
    }

    /// The statistics of ranks with these numbers of pixels, with running ones and without, and
    /// those for evaluation.
    pub fn statistics(&mut self, op: BatchNorm, counts: &[usize]) -> Vec<Job> {
        let mut all = Tensor::new("moments", F64, []);
        for &count in counts {
            all.values.push(count as f32);
            all.values.extend(self.values(op.channels).map(|mean| mean + 1000.0));
            all.values.extend(self.values(op.channels).map(|x| x * x * count as f32));
        }
        let count = counts.iter().sum::<usize>() as f64;
        let join = |channel: usize| {
            let ranks = || {
                let places = [0, 1 + channel, 1 + op.channels + channel];
                all.values
                    .chunks(op.moments_len())
                    .map(move |rank| places.map(|at| f64::from(rank[at])))
            };
            let mean = ranks().map(|[count, mean, _]| count * mean).sum::<f64>() / count.max(1.0);
            let squares =
                ranks().map(|[count, own, squares]| squares + count * (own - mean).powi(2));
            [[mean; 2], [squares.sum(); 2]]
        };
        let (moments, running) =
            ((0..op.channels).map(join).collect::<Vec<_>>(), self.running(&op));
        let joined = |running: &Tensor| {
            Layer::Statistics(op).job(vec![all.clone()], conclusions(&op, count, &moments, running))
        };
        let mut jobs = vec![joined(&running), joined(&Tensor::new("running", F32, []))];

        let frozen = (0..2 * op.channels).map(|index| match at(&running, index) {
            mean if index < op.channels => [mean, 0.0],
            variance => [(variance + op.eps).sqrt().recip(); 2],
        });
        let expected = expect(frozen.chain([[0.0; 2]]));
        let statistics = (Tensor::poisoned("statistics", F32, op.statistics_len()), expected);
        jobs.push(Layer::RunningStatistics(op).job(vec![running], [statistics]));
        jobs
    }

    /// The forward pass and both backward calls, from made-up statistics and sums, as those of other
    /// ranks' pixels would be. The addend's gradient is wanted if there is an addend.
    pub fn normalize(&mut self, op: BatchNorm, wanted: Wanted) -> Vec<Job> {
        let BatchNorm { channels, activation, .. } = op;
        let only = |is_there: bool, len: usize| if is_there { len } else { 0 };
        let (x, mut dy) = (self.activation("x", op.len()), self.activation("dy", op.len()));
        let addend = self.activation("addend", only(op.adds, op.len()));
        let weight = self.parameter("weight", channels);
        let bias = self.parameter("bias", only(wanted.bias, channels));
        let mut statistics = Tensor { name: "statistics", ..self.running(&op) };
        statistics.values.push(0.3);
        let or_zero =
            |tensor: &Tensor, at: usize| f64::from(*tensor.values.get(at).unwrap_or(&0.0));
        let inverse = |index: usize| at(&statistics, channels + index % channels);
        let normal =
            |index: usize| (at(&x, index) - at(&statistics, index % channels)) * inverse(index);

        let before_activation = |index: usize| {
            let scaled = normal(index) * at(&weight, index % channels);
            total([scaled, or_zero(&bias, index % channels), or_zero(&addend, index)])
        };
        let z: Vec<_> = (0..op.len()).map(before_activation).collect();
        let gain = slope(activation, -1.0).max(1.0);
        let y = expect(z.iter().map(|&[z, slack]| [z * slope(activation, z), gain * slack]));
        let kept = &y.values[..only(op.needs_output(), op.len())];
        let kept = Tensor::new("y", x.dtype, kept.iter().copied());
        for (index, [z, slack]) in z.iter().enumerate() {
            // Rounding may give these either slope.
            if z.abs() <= slack * EPSILON || (*z > 0.0 && kept.values.get(index) == Some(&0.0)) {
                dy.values[index] = 0.0;
            }
        }
        let dz = |index: usize| at(&dy, index) * slope(activation, z[index][0]);
        let with = |others: &[&Tensor]| {
            [&x, &weight, &bias, &statistics].iter().chain(others).map(|&it| it.clone()).collect()
        };
        let forward =
            Layer::NormForward(op).job(with(&[&addend]), [(self.result("y", op.len()), y)]);

        let mut sums = vec![[0.0; 2]; 2 * channels];
        for index in 0..op.len() {
            for (half, term) in [dz(index) * normal(index), dz(index)].into_iter().enumerate() {
                let [sum, slack] = &mut sums[half * channels + index % channels];
                (*sum, *slack) = (*sum + term, *slack + SUM_ROUNDINGS * term.abs());
            }
        }
        let mut outputs = vec![(Tensor::poisoned("sums", F32, 2 * channels), expect(sums.clone()))];
        let lens = [wanted.weight, wanted.weight && wanted.bias].map(|is| only(is, channels));
        for ((name, len), sums) in ["dw", "db"].into_iter().zip(lens).zip(sums.chunks(channels)) {
            let before = self.gradient(name, len, wanted.accumulate);
            let after = expect(sums[..len].iter().enumerate().map(|(index, [sum, slack])| {
                let old = if wanted.accumulate { at(&before, index) } else { 0.0 };
                [old + sum, old.abs() + slack]
            }));
            outputs.push((before, after));
        }
        let sums = Layer::NormSums { op, accumulate: wanted.accumulate };
        let sums = sums.job(with(&[&kept, &dy]), outputs);

        let (totals, share) = (self.parameter("sums", 2 * channels), at(&statistics, 2 * channels));
        let input_gradient = |index: usize| {
            let channel = index % channels;
            let [moment, sum] = [channel, channels + channel].map(|own| share * at(&totals, own));
            let scale = at(&weight, channel) * inverse(index);
            total([dz(index), -sum, -moment * normal(index)].map(|term| scale * term))
        };
        let lens = [wanted.input, op.adds].map(|is_wanted| only(is_wanted, op.len()));
        let gradients = [
            (self.result("dx", lens[0]), expect((0..lens[0]).map(input_gradient))),
            (self.result("d_addend", lens[1]), expect((0..lens[1]).map(|index| [dz(index), 0.0]))),
        ];
        vec![forward, sums, Layer::NormBackward(op).job(with(&[&kept, &dy, &totals]), gradients)]
    }
}

/// An element from its terms, and the ε by which it may be off.
fn total(terms: [f64; 3]) -> [f64; 2] {
    [terms.iter().sum(), ELEMENT_ROUNDINGS * terms.map(f64::abs).iter().sum::<f64>()]
}
