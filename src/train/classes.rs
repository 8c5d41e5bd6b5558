//! Reading a model's output as a class and a score.

use crate::nn::Model;
use crate::ops::Loss;

/// What a model's outputs are.
#[derive(Clone, Copy, Debug)]
pub(super) enum Reading {
    /// Logits of classes that exclude each other.
    Softmax,
    /// Logits, each by itself.
    Sigmoid,
    Probabilities,
    /// A regression's values, which are shown as they are.
    Values,
}

impl Reading {
    pub fn of(model: &Model) -> Self {
        match model.loss.map(|(loss, _)| loss) {
            Some(Loss::CrossEntropy) if model.output().len() > 1 => Self::Softmax,
            Some(Loss::BceWithLogits) => Self::Sigmoid,
            _ if model.ends_in_sigmoid() => Self::Probabilities,
            Some(Loss::Mse) => Self::Values,
            _ if model.output().len() == 1 => Self::Sigmoid,
            _ => Self::Softmax,
        }
    }

    /// One sample's class, and the probability of that class.
    pub fn classify(self, outputs: &[f32]) -> (usize, f64) {
        let best = (0..outputs.len())
            .fold(0, |best, at| if outputs[at] > outputs[best] { at } else { best });
        let largest = f64::from(outputs[best]);
        let score = match self {
            Self::Softmax => {
                outputs.iter().map(|&x| (f64::from(x) - largest).exp()).sum::<f64>().recip()
            }
            Self::Sigmoid => (1.0 + (-largest).exp()).recip(),
            Self::Probabilities | Self::Values => largest,
        };
        match (outputs.len(), self) {
            (2.., _) => (best, score),
            _ if score > 0.5 => (1, score),
            (_, Self::Values) => (0, score),
            _ => (0, 1.0 - score),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Reading::*;

    #[test]
    fn the_score_is_the_probability_of_the_class_that_is_named() {
        let odds = 3.0_f32.ln();
        for (reading, outputs, class, score) in [
            (Softmax, &[0.0, odds][..], 1, 0.75),
            (Softmax, &[2.0, 2.0], 0, 0.5),
            (Sigmoid, &[-odds], 0, 0.75),
            (Sigmoid, &[odds, -9.0], 0, 0.75),
            (Probabilities, &[0.75], 1, 0.75),
            (Values, &[-3.0], 0, -3.0),
        ] {
            let found = reading.classify(outputs);
            assert!(found.0 == class && (found.1 - score).abs() < 1e-6, "{reading:?}: {found:?}");
        }
    }
}
