//! A layer, as far as its time depends on it.

use crate::Result;
use crate::ops::{BatchNorm, Conv2d, Linear};

/// The sizes of one layer, for one row of a batch.
#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    pub(crate) name: String,
    pub(super) kind: Kind,
    bias: bool,
    /// Whether its input may need a gradient. In a branch off the model's input it does not.
    pub(crate) follows_parameters: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Linear {
        inputs: usize,
        outputs: usize,
    },
    Conv2d(Conv2d),
    BatchNorm(BatchNorm),
    /// A pass each way over `len` elements, which leaves a `result` of so many.
    Other {
        parameters: usize,
        len: usize,
        result: usize,
    },
}

impl Layer {
    /// A linear layer with a bias. It is the only kind that has a choice of mode.
    pub fn linear(name: &str, in_features: usize, out_features: usize) -> Result<Self> {
        Linear::new(1, in_features, out_features).map_err(|error| error.at(title(name)))?;
        Ok(Self::new(name, Kind::Linear { inputs: in_features, outputs: out_features }))
    }

    /// A convolution with a bias. The batch of `op` does not matter.
    pub fn conv2d(name: &str, op: &Conv2d) -> Self {
        Self::new(name, Kind::Conv2d(Conv2d { batch: 1, ..*op }))
    }

    /// A batch norm whose statistics span all ranks, which takes a small collective each way. The
    /// pixels of `op` are those of one row.
    pub fn batch_norm(name: &str, op: &BatchNorm) -> Self {
        Self::new(name, Kind::BatchNorm(*op))
    }

    /// Any layer whose work is a pass each way over the `len` elements of a row's result, such as an
    /// activation or a normalisation.
    pub fn elementwise(name: &str, parameters: usize, len: usize) -> Self {
        Self::new(name, Kind::Other { parameters, len, result: len })
    }

    /// Work that reads `input` elements and writes `result`, such as a pool.
    #[cfg(feature = "train")]
    pub(crate) fn pass(name: &str, input: usize, result: usize) -> Self {
        Self::new(name, Kind::Other { parameters: 0, len: input.midpoint(result), result })
    }

    /// The same layer, with no bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: false, ..self }
    }

    fn new(name: &str, kind: Kind) -> Self {
        Self { name: name.to_owned(), kind, bias: true, follows_parameters: true }
    }

    pub(crate) fn is_linear(&self) -> bool {
        matches!(self.kind, Kind::Linear { .. })
    }

    pub(crate) fn parameters(&self) -> usize {
        let (weights, biases) = match self.kind {
            Kind::Linear { inputs, outputs } => (inputs * outputs, outputs),
            Kind::Conv2d(op) => (op.weight_len(), op.out_channels),
            Kind::BatchNorm(op) => (op.channels, op.channels),
            Kind::Other { parameters, .. } => (parameters, 0),
        };
        weights.saturating_add(if self.bias { biases } else { 0 })
    }

    /// The elements of a row, going in and coming out.
    pub(super) fn lens(&self) -> [usize; 2] {
        match self.kind {
            Kind::Linear { inputs, outputs } => [inputs, outputs],
            Kind::Conv2d(op) => [op.input_len(), op.output_len()],
            Kind::BatchNorm(op) => [op.len(); 2],
            Kind::Other { len, result, .. } => [len, result],
        }
    }
}

pub(super) fn title(name: &str) -> String {
    format!("layer {name:?}")
}
