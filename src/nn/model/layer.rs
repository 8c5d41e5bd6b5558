//! The layers of a model file, and the shapes that pass between them.

use std::fmt;

use super::suggest;
use crate::ops::{Activation, BatchNorm, Conv2d, Linear, Pool2d, PoolKind};
use crate::tensor::Shape;

/// One checked layer.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LayerSpec {
    /// The prefix of its tensors. No two layers with tensors share one.
    pub name: String,
    pub input: Shape,
    pub output: Shape,
    pub kind: LayerKind,
}

/// What a layer computes. Operations are described for a batch of 1.
///
/// It displays as everything that decides that, in the words of a model file.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum LayerKind {
    Conv2d {
        op: Conv2d,
        bias: bool,
    },
    Linear {
        op: Linear,
        bias: bool,
    },
    BatchNorm2d(BatchNorm),
    Pool2d(Pool2d),
    Activation(Activation),
    Flatten,
    /// The sum of two chains' results. The body is never empty.
    Residual {
        body: Vec<LayerSpec>,
        shortcut: Vec<LayerSpec>,
    },
}

impl LayerSpec {
    /// The number of its own weights and biases, without those of any layers inside it.
    pub fn parameters(&self) -> u64 {
        let (weights, biases, bias) = match self.kind {
            LayerKind::Conv2d { op, bias } => (op.weight_len(), op.out_channels, bias),
            LayerKind::Linear { op, bias } => {
                (op.in_features * op.out_features, op.out_features, bias)
            }
            LayerKind::BatchNorm2d(op) => (op.channels, op.channels, true),
            LayerKind::Pool2d(_)
            | LayerKind::Activation(_)
            | LayerKind::Flatten
            | LayerKind::Residual { .. } => return 0,
        };
        weights as u64 + if bias { biases as u64 } else { 0 }
    }
}

impl fmt::Display for LayerKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match self {
            Self::Conv2d { op, bias } => {
                let Conv2d { out_channels, kernel, stride, padding, dilation, groups, .. } = op;
                format!(
                    "conv2d (out_channels {out_channels}, kernel_size {kernel:?}, stride \
                     {stride:?}, padding {padding:?}, dilation {dilation:?}, groups {groups}, bias \
                     {bias})"
                )
            }
            Self::Linear { op, bias } => {
                format!("linear (out_features {}, bias {bias})", op.out_features)
            }
            Self::BatchNorm2d(BatchNorm { eps, momentum, .. }) => {
                format!("batch_norm2d (eps {eps}, momentum {momentum})")
            }
            Self::Pool2d(Pool2d { kind: PoolKind::AdaptiveAverage, output, .. }) => {
                format!("adaptive_avg_pool2d (output_size {output:?})")
            }
            Self::Pool2d(Pool2d { kind, kernel, stride, padding, .. }) => format!(
                "{}_pool2d (kernel_size {kernel:?}, stride {stride:?}, padding {padding:?})",
                if *kind == PoolKind::Max { "max" } else { "avg" }
            ),
            Self::Activation(Activation::LeakyRelu(slope)) => {
                format!("leaky_relu (negative_slope {slope})")
            }
            Self::Activation(other) => format!("{other:?}").to_lowercase(),
            Self::Flatten => "flatten".to_owned(),
            Self::Residual { body, shortcut } => {
                format!("residual (a body of {}, a shortcut of {})", body.len(), shortcut.len())
            }
        };
        formatter.write_str(&text)
    }
}

/// Every layer at any depth, in the file's order: a residual, its body, and then its shortcut.
pub(super) fn walk(layers: &[LayerSpec]) -> impl Iterator<Item = &LayerSpec> {
    let mut ahead: Vec<_> = layers.iter().rev().collect();
    std::iter::from_fn(move || {
        let layer = ahead.pop()?;
        if let LayerKind::Residual { body, shortcut } = &layer.kind {
            ahead.extend(body.iter().chain(shortcut).rev());
        }
        Some(layer)
    })
}

/// How messages refer to a layer.
pub(super) fn title(name: &str) -> String {
    format!("layer {:?}", suggest::excerpt(name))
}
