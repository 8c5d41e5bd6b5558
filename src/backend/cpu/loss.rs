//! Each loss with its gradient and accuracy, in one pass over the outputs.
//!
//! Threads share the samples. Terms are found in `f32`, a block at a time so that the loops
//! vectorise, and are summed in `f64` in a fixed order. The exponential bounds the speed.

use std::sync::{Mutex, PoisonError};

use super::Cpu;
use super::math::{exp_non_positive, ln, ln_1p};
use super::source::is_narrow;
use super::vector::MAX_LANES;
use crate::backend::checks;
use crate::ops::{Loss, Objective, Score, Targets};
use crate::tensor::Float;
use crate::{Error, Result};

/// The most threads that a loss uses, each with its own slot for a score.
const MAX_PARTS: usize = 32;
/// The elements that are worked on at once, on the stack.
const BLOCK: usize = 256;
/// An element of a loss costs about as much as streaming this many.
const COST: usize = 4;
/// PyTorch's floor under each log of BCE, and under the divisor of its gradient.
const LEAST_LOG: f32 = -100.0;
const LEAST_VARIANCE: f32 = 1e-12;

impl Cpu<'_> {
    /// Scores `outputs` against `targets`, and writes the loss's gradient if one is wanted.
    ///
    /// ```
    /// use gradwire::Cpu;
    /// use gradwire::ops::{Loss, Objective, Targets};
    ///
    /// let op = Objective::new(Loss::BceWithLogits, 2, 1)?;
    /// let mut gradient = [0.0; 2];
    /// let targets = Targets::Values(&[0.0, 1.0]);
    /// let score = Cpu::new(1)?.loss(&op, &[200.0, -200.0], targets, Some(&mut gradient))?;
    /// assert_eq!((score.loss, gradient), (200.0, [0.5, -0.5]));
    /// # Ok::<(), gradwire::Error>(())
    /// ```
    pub fn loss(
        &mut self,
        op: &Objective,
        outputs: &[f32],
        targets: Targets<'_>,
        gradient: Option<&mut [f32]>,
    ) -> Result<Score> {
        self.loss_as(op, outputs, targets, gradient)
    }

    pub(crate) fn loss_as<T: Float>(
        &mut self,
        op: &Objective,
        outputs: &[T],
        targets: Targets<'_>,
        gradient: Option<&mut [T]>,
    ) -> Result<Score> {
        let Objective { samples, outputs: width, .. } = *op;
        let len = samples * width;
        checks::loss(op, outputs.len(), gradient.as_ref().map(|gradient| gradient.len()))?;
        check_targets(op, targets)?;

        let engine = &self.engine;
        let parts = engine.stream_parts(len * COST).min(MAX_PARTS);
        let scores = Mutex::new([Score::default(); MAX_PARTS]);
        engine.pool.split(
            parts,
            samples,
            [gradient.unwrap_or_default()],
            |part, rows, [gradient]| {
                let elements = rows.start * width..rows.end * width;
                let targets = match targets {
                    Targets::Classes(classes) => Targets::Classes(&classes[rows]),
                    Targets::Values(values) => Targets::Values(&values[elements.clone()]),
                };
                let outputs = &outputs[elements];
                let score = engine.isa.vectorize(
                    #[inline(always)]
                    || score(op, outputs, targets, gradient),
                );
                scores.lock().unwrap_or_else(PoisonError::into_inner)[part] = score;
            },
        );
        let scores = scores.into_inner().unwrap_or_else(PoisonError::into_inner);
        Ok(Score {
            loss: scores.iter().map(|score| score.loss).sum::<f64>() / op.terms(),
            correct: scores.iter().map(|score| score.correct).sum(),
        })
    }
}

fn check_targets(op: &Objective, targets: Targets<'_>) -> Result<()> {
    let outputs = op.outputs;
    match targets {
        Targets::Values(values) => checks::target_values(op, values.len()),
        Targets::Classes(classes) => {
            checks::target_classes(op, classes.len())?;
            classes.iter().position(|&class| class as usize >= outputs).map_or(Ok(()), |sample| {
                Err(Error::input(format!(
                    "loss: sample {sample} has class {}, but {outputs} outputs allow only 0 to {}",
                    classes[sample],
                    outputs - 1
                )))
            })
        }
    }
}

/// The sum of some samples' terms. `gradient` is empty if none is wanted.
#[inline(always)]
fn score<T: Float>(
    op: &Objective,
    outputs: &[T],
    targets: Targets<'_>,
    gradient: &mut [T],
) -> Score {
    let scale = (1.0 / op.terms()) as f32;
    let (Targets::Values(values), false) = (targets, op.loss == Loss::CrossEntropy) else {
        return cross_entropy(op.outputs, outputs, targets, gradient, scale);
    };
    let batch = Elements { outputs, targets: values, gradient, scale };
    let score = match op.loss {
        Loss::BceWithLogits => batch.score(0.0, bce_with_logits),
        Loss::Bce => batch.score(0.5, bce),
        _ => batch.score(0.5, |x, y| ((x - y) * (x - y), 2.0 * (x - y))),
    };
    Score { correct: score.correct / op.outputs as f64, ..score }
}

/// The loss and its gradient, from `e^−|x|` so that nothing overflows or cancels.
#[inline(always)]
fn bce_with_logits(x: f32, y: f32) -> (f32, f32) {
    let e = exp_non_positive(-x.abs());
    let (miss, unlikely) = if x >= 0.0 { (1.0 - y, -e / (1.0 + e)) } else { (-y, e / (1.0 + e)) };
    (x * miss + ln_1p(e), miss + unlikely)
}

#[inline(always)]
fn bce(p: f32, y: f32) -> (f32, f32) {
    let floor = |value: f32, least: f32| if value < least { least } else { value };
    let ln_q = if p < 0.5 { ln_1p(-p) } else { ln(1.0 - p) };
    let loss = (y - 1.0) * floor(ln_q, LEAST_LOG) - y * floor(ln(p), LEAST_LOG);
    (loss, (p - y) / floor(p * (1.0 - p), LEAST_VARIANCE))
}

/// The operands of a loss that has one term for each element.
struct Elements<'a, T> {
    outputs: &'a [T],
    targets: &'a [f32],
    gradient: &'a mut [T],
    scale: f32,
}

impl<T: Float> Elements<'_, T> {
    /// `cut` is the output that means a probability of 0.5.
    #[inline(always)]
    fn score(self, cut: f32, term: impl Fn(f32, f32) -> (f32, f32)) -> Score {
        let (mut losses, mut unwanted) = ([0.0; BLOCK], [T::zeroed(); BLOCK]);
        let mut gradients = self.gradient.chunks_mut(BLOCK);
        let mut score = Score::default();
        for (outputs, targets) in self.outputs.chunks(BLOCK).zip(self.targets.chunks(BLOCK)) {
            let gradient = gradients.next().unwrap_or(&mut unwanted);
            let mut correct = 0_u32;
            let results = losses.iter_mut().zip(gradient);
            for ((&x, &y), (loss, gradient)) in outputs.iter().zip(targets).zip(results) {
                let x = x.to_f32();
                let (value, slope) = term(x, y);
                (*loss, *gradient) = (value, T::from_f32(slope * self.scale));
                correct = correct.wrapping_add(u32::from((x > cut) == (y > 0.5)));
            }
            score.loss += sum(&losses[..outputs.len()]);
            score.correct += f64::from(correct);
        }
        score
    }
}

#[inline(always)]
fn cross_entropy<T: Float>(
    width: usize,
    outputs: &[T],
    targets: Targets<'_>,
    gradient: &mut [T],
    scale: f32,
) -> Score {
    let mut gradients = gradient.chunks_mut(width);
    let mut score = Score::default();
    let mut block = [0.0; BLOCK];
    for (sample, logits) in outputs.chunks(width).enumerate() {
        let gradient = gradients.next().unwrap_or_default();
        let best = first_largest(logits);
        let largest = logits[best].to_f32();
        // The gradient holds the exponentials until their total is known.
        let (mut total, mut holders) = (0.0, gradient.chunks_mut(BLOCK));
        for logits in logits.chunks(BLOCK) {
            let block = &mut block[..logits.len()];
            for (e, logit) in block.iter_mut().zip(logits) {
                *e = exp_non_positive(logit.to_f32() - largest);
            }
            total += sum(block);
            for (held, &e) in holders.next().unwrap_or_default().iter_mut().zip(&*block) {
                *held = T::from_f32(e);
            }
        }
        let log_total = total.ln();
        let surprise = |logit: T| log_total + (f64::from(largest) - f64::from(logit.to_f32()));

        let class = match targets {
            Targets::Classes(classes) => {
                let class = classes[sample] as usize;
                score.loss += surprise(logits[class]);
                if let Some(&held) = gradient.get(class) {
                    let own = exponential(held, logits[class], largest);
                    let factor = (f64::from(scale) / total) as f32;
                    for (held, &logit) in gradient.iter_mut().zip(logits) {
                        *held = T::from_f32(exponential(*held, logit, largest) * factor);
                    }
                    gradient[class] = T::from_f32((f64::from(own) - total) as f32 * factor);
                }
                class
            }
            Targets::Values(values) => {
                let shares = &values[sample * width..][..width];
                let terms = logits.iter().zip(shares);
                score.loss += terms.clone().map(|(&x, &y)| f64::from(y) * surprise(x)).sum::<f64>();
                let factor = (sum(shares) / total) as f32;
                for (held, (&logit, share)) in gradient.iter_mut().zip(terms) {
                    *held =
                        T::from_f32((exponential(*held, logit, largest) * factor - share) * scale);
                }
                first_largest(shares)
            }
        };
        score.correct += f64::from(class == best);
    }
    score
}

/// `e^(logit − largest)`, which is found again if the gradient could not hold it.
#[inline(always)]
fn exponential<T: Float>(held: T, logit: T, largest: f32) -> f32 {
    if is_narrow::<T>() { exp_non_positive(logit.to_f32() - largest) } else { held.to_f32() }
}

/// The index of the largest value, or of the first if they tie.
#[inline(always)]
fn first_largest(values: &[impl Float]) -> usize {
    let mut values = values.iter().map(|value| value.to_f32());
    let largest = values.clone().fold(f32::NEG_INFINITY, f32::max);
    values.position(|value| value == largest).unwrap_or(0)
}

/// Sums lane by lane, which vectorises without reordering anything.
#[inline(always)]
fn sum(values: &[f32]) -> f64 {
    let (vectors, rest) = values.as_chunks::<MAX_LANES>();
    let mut lanes = [0.0; MAX_LANES];
    for vector in vectors {
        for (lane, &value) in lanes.iter_mut().zip(vector) {
            *lane += f64::from(value);
        }
    }
    lanes.iter().sum::<f64>() + rest.iter().map(|&value| f64::from(value)).sum::<f64>()
}
