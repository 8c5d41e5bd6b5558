//! Losses, as PyTorch defines them.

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
