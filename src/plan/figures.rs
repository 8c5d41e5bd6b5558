//! What is known of a machine, and the time of each kernel on it.
//!
//! A kernel's speed depends on what the caches hold and on how full its tiles are, so one rate
//! would not do. The figures are times at a few sizes, and other sizes lie between them.

use std::time::Duration;

use super::link::Link;
use super::{Curve, duration};
use crate::Result;
use crate::backend::cpu::winograd_time_share;
use crate::comm::{Fabric, Speed};
use crate::error::ensure;
use crate::ops::Conv2d;

/// The speed of one rank's kernels while all ranks run, and of the link between them.
#[derive(Clone, Debug, PartialEq)]
pub struct Figures {
    /// Whether buckets are exchanged and updated beside the backward pass, as on a GPU.
    pub(crate) overlaps: bool,
    /// Whether every rank's kernels give the same bits, which `factors` needs.
    pub(crate) are_alike: bool,
    /// The bytes of an activation.
    pub(crate) float_bytes: usize,
    /// The seconds of a call that does next to nothing. No other figure includes them.
    pub(crate) call: f64,
    /// By rising size. There is at least one.
    pub(crate) linear: Vec<LinearTimes>,
    /// By rising thinness. There is at least one.
    pub(crate) convs: Vec<ConvTimes>,
    pub(crate) depthwise: ConvTimes,
    /// Whether the layers that suit Winograd's method use it.
    pub(crate) has_winograd: bool,
    /// The seconds to read and write an element, by the elements of the array.
    pub(crate) pass: Curve,
    pub(crate) link: Link,
}

/// The products of a linear layer.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Kernel {
    Forward,
    InputGradient,
    WeightGradient,
    /// Adam's update from the factors.
    Fused,
    /// The same, with the input's gradient for every row.
    FusedWithInput,
}

/// The seconds for each weight of a linear layer of one size.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "train", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct LinearTimes {
    pub inputs: f64,
    pub outputs: f64,
    /// For each [`Kernel`], by rows.
    pub kernels: [Curve; 5],
    /// An update from a stored gradient: with no state, and with Adam's two moments.
    pub update: [f64; 2],
    /// [`Kernel::Fused`] for one row, with no state.
    pub stateless: f64,
}

/// The seconds for each weight of a convolution, as direct sums would take them.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "train", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct ConvTimes {
    pub thinness: f64,
    /// For the first three of [`Kernel`], by the pixels of the result.
    pub kernels: [Curve; 3],
}

/// The elements that a convolution gathers and stores for each multiplication.
pub(crate) fn thinness(op: &Conv2d) -> f64 {
    let window = op.weight_len() / op.out_channels;
    1.0 / window as f64 + op.groups as f64 / op.out_channels as f64
}

/// A convolution's time, as a share of what direct sums would take.
pub(crate) fn conv_share(op: &Conv2d, has_winograd: bool) -> f64 {
    if has_winograd { winograd_time_share(op) } else { 1.0 }
}

impl Figures {
    /// A device as its data sheet has it: each kernel is bound by arithmetic or by memory. Its link
    /// is as fast as its memory, until [`with_link_bandwidth`](Self::with_link_bandwidth) says more.
    pub fn new(flops_per_second: f64, memory_bytes_per_second: f64) -> Result<Self> {
        /// About a GPU's launch, and more than a processor's call.
        const CALL: f64 = 2e-6;
        let multiply = 2.0 / checked("a compute rate", flops_per_second)?;
        let element = 4.0 / checked("a memory bandwidth", memory_bytes_per_second)?;
        // By the elements read and written for each weight, and the products.
        let roof = |(moved, products): (f64, f64)| {
            let (least, knee) = (moved * element, moved * element / (products * multiply));
            Curve(vec![[knee, least], [2.0 * knee, 2.0 * least]])
        };
        let kernels = [(1.0, 1.0), (1.0, 1.0), (1.0, 1.0), (6.0, 1.0), (6.0, 2.0)].map(roof);
        let (update, stateless) = ([3.0 * element, 7.0 * element], 2.0 * element);
        let conv = ConvTimes { thinness: 1.0, kernels: [(1.0, 1.0); 3].map(roof) };
        Self {
            overlaps: false,
            are_alike: true,
            float_bytes: size_of::<f32>(),
            call: CALL,
            linear: vec![LinearTimes {
                inputs: 1024.0,
                outputs: 1024.0,
                kernels,
                update,
                stateless,
            }],
            convs: vec![conv.clone()],
            depthwise: conv,
            has_winograd: false,
            pass: Curve::flat(2.0 * element),
            link: Link { latency: CALL, ..Link::nominal(Speed::CORES) },
        }
        .with_link_bandwidth(memory_bytes_per_second)
    }

    /// The same ranks on a network that carries this many bytes a second, one way, for each.
    pub fn with_link_bandwidth(self, bytes_per_second: f64) -> Result<Self> {
        let bandwidth = checked("a link's bandwidth", bytes_per_second)?;
        Ok(Self { link: Link::steady(Fabric::Network, self.link.latency, bandwidth), ..self })
    }

    /// The same ranks on a network that takes this long to bring a message to a waiting peer.
    #[must_use]
    pub fn with_link_latency(self, latency: Duration) -> Self {
        let link = Link { fabric: Fabric::Network, latency: latency.as_secs_f64(), ..self.link };
        Self { link, ..self }
    }

    /// Says whether dense gradients are exchanged while the backward pass goes on, as on a GPU.
    #[must_use]
    pub fn with_overlap(self, overlaps: bool) -> Self {
        Self { overlaps, ..self }
    }

    /// The same link, between devices whose kernels all take `factor` times as long.
    #[cfg(feature = "train")]
    pub(crate) fn with_kernels_slower(mut self, factor: f64) -> Self {
        let convs =
            self.convs.iter_mut().chain([&mut self.depthwise]).flat_map(|it| &mut it.kernels);
        let mut curves = Vec::from_iter(convs.chain([&mut self.pass]));
        let mut times = vec![&mut self.call];
        for LinearTimes { kernels, update, stateless, .. } in &mut self.linear {
            curves.extend(kernels);
            times.extend(update.iter_mut().chain([stateless]));
        }
        let points = curves.into_iter().flat_map(|curve| &mut curve.0).map(|[_, seconds]| seconds);
        points.chain(times).for_each(|seconds| *seconds *= factor);
        self
    }

    /// The bytes a second that each rank sends in a large all-reduce.
    pub fn link_bandwidth(&self) -> f64 {
        1.0 / self.link.all_reduce.last()[1]
    }

    /// The time for a message to reach a waiting peer.
    pub fn link_latency(&self) -> Duration {
        duration(self.link.latency)
    }

    /// The bytes a second that each rank reads and writes in a large update.
    pub fn memory_bandwidth(&self) -> f64 {
        // Adam reads four arrays, and writes three.
        28.0 / self.linear[self.linear.len() - 1].update[1]
    }

    /// The operations a second of each rank's fastest forward product.
    pub fn compute_rate(&self) -> f64 {
        let ends = self.linear.iter().map(|size| size.kernels[Kernel::Forward as usize].last());
        ends.map(|[rows, seconds]| 2.0 * rows / seconds).fold(0.0, f64::max)
    }

    /// The seconds of a kernel over `rows` of a weight with these sides. `crowd` is the number of
    /// weights that share the caches with it, its own included.
    pub(super) fn product(&self, kernel: Kernel, rows: f64, sides: [f64; 2], crowd: f64) -> f64 {
        let weights = sides[0] * sides[1];
        let each = self.by_size(weights, crowd, |size| self.for_a_weight(kernel, size, rows));
        // A thin layer has more activations for its weights than the measured ones had, and those
        // of many rows come from memory.
        let measured = self.by_size(weights, weights, |size| {
            1.0 / self.linear[size].inputs + 1.0 / self.linear[size].outputs
        });
        let activations = rows * (sides[0] + sides[1]);
        let surplus = (activations - rows * weights * measured).max(0.0);
        self.call + weights * each + surplus * self.pass.rate(activations) / 2.0
    }

    /// Past its last rows, a size goes on as the one before does, which had time for more.
    fn for_a_weight(&self, kernel: Kernel, size: usize, rows: f64) -> f64 {
        let curve = &self.linear[size].kernels[kernel as usize];
        let [last_rows, last] = curve.last();
        let has_more = |&other: &usize| self.linear[other].kernels[0].last()[0] > last_rows;
        match (0..size).rfind(has_more).filter(|_| rows > last_rows) {
            None => curve.amount(rows),
            Some(smaller) => {
                let at = |rows| self.for_a_weight(kernel, smaller, rows);
                last + (at(rows) - at(last_rows)).max(0.0)
            }
        }
    }

    /// The seconds to update `len` weights from their gradient, with `states` elements for each.
    pub(super) fn update(&self, len: f64, states: f64, crowd: f64) -> f64 {
        let each = self.by_size(len, crowd, |size| {
            let [none, two] = self.linear[size].update;
            none + (two - none) * states / 2.0
        });
        self.call + len * each
    }

    /// The seconds that a fused update saves by having fewer `states` than Adam.
    pub(super) fn fused_saving(&self, weights: f64, states: f64, crowd: f64) -> f64 {
        let each = self.by_size(weights, crowd, |size| {
            self.for_a_weight(Kernel::Fused, size, 1.0) - self.linear[size].stateless
        });
        weights * each.max(0.0) * (1.0 - states / 2.0)
    }

    /// A small weight leaves a device part idle, and one among many comes from memory. It is as slow
    /// as the worse of the two makes it.
    fn by_size(&self, weights: f64, crowd: f64, figure: impl Fn(usize) -> f64) -> f64 {
        let sizes = self.linear.iter().map(|size| size.inputs * size.outputs);
        let curve: Curve = sizes.enumerate().map(|(size, len)| [len, figure(size)]).collect();
        curve.rate(weights).max(curve.rate(crowd.max(weights)))
    }

    /// The seconds of one of a convolution's three passes over `rows` images.
    pub(super) fn conv(&self, kernel: Kernel, op: &Conv2d, rows: f64) -> f64 {
        let pixels = rows * op.output[0] as f64 * op.output[1] as f64;
        let point = |it: &ConvTimes| [it.thinness, it.kernels[kernel as usize].amount(pixels)];
        let each = match &self.convs[..] {
            _ if op.is_depthwise() => point(&self.depthwise)[1],
            [only] => point(only)[1],
            all => all.iter().map(point).collect::<Curve>().amount(thinness(op)),
        };
        let share = conv_share(&Conv2d { batch: rows.ceil() as usize, ..*op }, self.has_winograd);
        self.call + op.weight_len() as f64 * each * share
    }

    /// The seconds to read `len` elements and write as many.
    pub(crate) fn pass(&self, len: f64) -> f64 {
        self.call + len * self.pass.rate(len)
    }
}

/// The range keeps every product of figures and sizes finite, and is wider than any machine.
fn checked(what: &str, rate: f64) -> Result<f64> {
    ensure!((1.0..=1e24).contains(&rate), "{what} must be from 1 to 1e24 a second, not {rate:?}");
    Ok(rate)
}
