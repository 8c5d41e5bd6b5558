//! Losses, as PyTorch defines them.

use super::elements;
use crate::Result;
use crate::error::ensure;

/// A loss function. Each is a mean: over samples for cross-entropy, and over elements otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loss {
    /// Binary cross-entropy of logits.
    BceWithLogits,
    /// Binary cross-entropy of probabilities. Each log is clamped at −100. A value outside `[0, 1]`
    /// gives NaN.
    Bce,
    /// Cross-entropy of logits, against class numbers or class probabilities.
    CrossEntropy,
    /// Squared error.
    Mse,
}

/// A checked loss over a batch of `[samples, outputs]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Objective {
    pub(crate) loss: Loss,
    pub(crate) samples: usize,
    pub(crate) outputs: usize,
    total_samples: usize,
}

impl Objective {
    /// The mean over these samples. There may be none, and then the loss is 0.
    pub fn new(loss: Loss, samples: usize, outputs: usize) -> Result<Self> {
        ensure!(outputs > 0, "a loss needs at least 1 output for each sample");
        elements("an output", &[samples, outputs])?;
        Ok(Self { loss, samples, outputs, total_samples: samples })
    }

    /// Makes these samples part of a batch of `total_samples`, as one rank's share is. The parts'
    /// losses and gradients then add up to the whole batch's mean.
    pub fn part_of(self, total_samples: usize) -> Result<Self> {
        ensure!(
            total_samples >= self.samples,
            "{} samples cannot be part of a batch of {total_samples}",
            self.samples
        );
        Ok(Self { total_samples, ..self })
    }

    /// The number of terms in the mean.
    pub(crate) fn terms(&self) -> f64 {
        let each = if self.loss == Loss::CrossEntropy { 1 } else { self.outputs };
        self.total_samples.max(1) as f64 * each as f64
    }
}

/// What a batch's outputs should be.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Targets<'a> {
    /// One class number for each sample. Only [`Loss::CrossEntropy`] takes these.
    Classes(&'a [u32]),
    /// One value for each output.
    Values(&'a [f32]),
}

/// How well a batch's outputs met their targets.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Score {
    /// This batch's part of the mean loss.
    pub loss: f64,
    /// The number of samples that were classed rightly. For cross-entropy the largest output names
    /// the class. Otherwise each output and target is cut at a probability of 0.5, and a sample
    /// counts by the share of its outputs that agree.
    pub correct: f64,
}
