//! Batch norm, pools and adds. Their right results come from plain `f64` loops, and so do not depend
//! on any back end.

mod batch_norm;
pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod pool;
pub mod worked;

pub use self::batch_norm::Spread;
use super::job::{Call, Expected, Job, Tensor};
use super::maker::Maker;
use super::products::SIGMOID_ROUNDINGS;
use crate::ops::{Activation, BatchNorm, Pool2d};

const EPSILON: f64 = f32::EPSILON as f64;

/// Each variant lists its inputs, and then its outputs, as those of [`Call`] do.
#[derive(Clone, Copy, Debug)]
pub enum Layer {
    /// x; moments.
    Moments(BatchNorm),
    /// moments; running, statistics.
    Statistics(BatchNorm),
    /// x; running, statistics.
    LocalStatistics(BatchNorm),
    /// running; statistics.
    RunningStatistics(BatchNorm),
    /// x, weight, bias, statistics, addend; y.
    NormForward(BatchNorm),
    /// x, weight, bias, statistics, y, dy; sums, dw, db.
    NormSums { op: BatchNorm, accumulate: bool },
    /// x, weight, bias, statistics, y, dy, sums; dx, the addend's gradient.
    NormBackward(BatchNorm),
    /// x; y.
    PoolForward(Pool2d),
    /// x, dy; dx.
    PoolBackward(Pool2d),
    /// a, b; y.
    Add(Option<Activation>),
    /// from; to.
    AddTo,
}

impl Layer {
    /// The method that it calls.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Moments(_) => "batch_norm_moments",
            Self::Statistics(_) => "batch_norm_statistics",
            Self::LocalStatistics(_) => "batch_norm_local_statistics",
            Self::RunningStatistics(_) => "batch_norm_running_statistics",
            Self::NormForward(_) => "batch_norm_forward",
            Self::NormSums { .. } => "batch_norm_sums",
            Self::NormBackward(_) => "batch_norm_backward",
            Self::PoolForward(_) => "pool2d_forward",
            Self::PoolBackward(_) => "pool2d_backward",
            Self::Add(_) => "add",
            Self::AddTo => "add_to",
        }
    }

    /// Its description, if it sums over pixels, for which the CPU needs a workspace.
    pub fn summing(&self) -> Option<&BatchNorm> {
        match self {
            Self::Moments(op) | Self::LocalStatistics(op) | Self::NormSums { op, .. } => Some(op),
            _ => None,
        }
    }

    fn job(
        self,
        inputs: Vec<Tensor>,
        outputs: impl IntoIterator<Item = (Tensor, Expected)>,
    ) -> Job {
        let (outputs, expected) = outputs.into_iter().unzip();
        Job { call: Call::Layer(self), inputs, outputs, expected }
    }
}

/// From each element's exact value, and the ε by which it may be off.
fn expect(elements: impl IntoIterator<Item = [f64; 2]>) -> Expected {
    let narrow = |[value, slack]: [f64; 2]| (value as f32, (slack * EPSILON) as f32);
    let (values, bounds) = elements.into_iter().map(narrow).unzip();
    Expected { values, bounds }
}

fn at(tensor: &Tensor, index: usize) -> f64 {
    tensor.values[index].into()
}

/// A rectifier's slope at `z`.
fn slope(activation: Option<Activation>, z: f64) -> f64 {
    match activation {
        Some(Activation::Relu) if z <= 0.0 => 0.0,
        Some(Activation::LeakyRelu(slope)) if z <= 0.0 => slope.into(),
        _ => 1.0,
    }
}

impl Maker<'_> {
    /// Both sums. Only an activation may round differently from one `f32` addition.
    pub fn add(&mut self, activation: Option<Activation>, len: usize) -> Vec<Job> {
        let (a, b) = (self.activation("a", len), self.activation("b", len));
        let sums = || a.values.iter().zip(&b.values).map(|(a, b)| f64::from(a + b));
        let activate = |z: f64| match activation {
            Some(Activation::Sigmoid) => [(1.0 + (-z).exp()).recip(), SIGMOID_ROUNDINGS.into()],
            _ => [z * slope(activation, z), 0.0],
        };
        let y = (self.result("y", len), expect(sums().map(activate)));
        let to = (b.clone(), expect(sums().map(|sum| [sum, 0.0])));
        vec![Layer::Add(activation).job(vec![a.clone(), b], [y]), Layer::AddTo.job(vec![a], [to])]
    }
}
