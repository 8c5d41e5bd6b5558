//! How a model is run: its stages, and where its tensors lie. This allocates nothing on a device.
//!
//! Batches arrive and results leave in PyTorch's order, and convolutions run channels-last, so a
//! transpose stands wherever the order changes. Linear weights therefore keep PyTorch's layout.

use super::Model;
use super::model::{LayerKind, LayerSpec};
use super::stage::{Op, Slot, Stage};
use super::tensor::{Placement, Tensor};
use crate::tensor::Shape;

/// Each layer's tensors start on a cache line, and so does each of the optimizer's moments.
const ALIGNMENT: usize = 16;

#[derive(Debug)]
pub(crate) struct Blueprint {
    /// The elements of one sample, going in and coming out.
    pub input_len: usize,
    pub output_len: usize,
    pub stages: Vec<Stage>,
    /// In the model's order.
    pub tensors: Vec<Tensor>,
    /// The length of each bucket, in the order that the backward pass completes them.
    pub buckets: Vec<usize>,
}

impl Blueprint {
    /// Enough elements to make a collective's latency negligible, and few enough to still be in a
    /// processor's cache for their update.
    pub const BUCKET_LEN: usize = 1 << 20;

    /// A bucket closes once it has `bucket_len` elements.
    pub fn new(model: &Model, bucket_len: usize) -> Self {
        let mut blueprint = Self {
            input_len: model.input.len(),
            output_len: model.output().len(),
            stages: stages(&model.layers),
            tensors: Vec::new(),
            buckets: Vec::new(),
        };
        blueprint.place_tensors(bucket_len);
        blueprint
    }

    /// The elements of one sample's input to stage `index`, or past the last, of its result.
    pub fn activation_len(&self, index: usize) -> usize {
        index.checked_sub(1).map_or(self.input_len, |before| self.stages[before].output_len)
    }

    /// The stages that the backward pass runs: none before the first that has parameters.
    pub fn trained_stages(&self) -> std::ops::Range<usize> {
        let first = self.stages.iter().position(|stage| stage.slot.is_some());
        first.unwrap_or(self.stages.len())..self.stages.len()
    }

    /// The most elements of one sample's gradient that pass between stages.
    pub fn widest_gradient(&self) -> usize {
        self.stages[self.trained_stages()].iter().map(|stage| stage.output_len).max().unwrap_or(0)
    }

    fn place_tensors(&mut self, bucket_len: usize) {
        let mut open_len = 0;
        let first = self.stages.iter().position(|stage| stage.op.tensors().is_some());
        for (index, stage) in self.stages.iter_mut().enumerate().rev() {
            let Some((shape, has_bias)) = stage.op.tensors() else { continue };
            let (outputs, fan_in) = (shape[0], shape[1..].iter().product());
            let weight = open_len..open_len + outputs * fan_in;
            let end = weight.end + if has_bias { outputs } else { 0 };
            let bucket = self.buckets.len();
            let tensor = |suffix: &str, shape, offset| Tensor {
                name: format!("{}.{suffix}", stage.name),
                shape,
                fan_in,
                placement: Placement::Whole { bucket, offset },
            };
            self.tensors.extend(has_bias.then(|| tensor("bias", vec![outputs], weight.end)));
            self.tensors.push(tensor("weight", shape, weight.start));

            let closes_bucket = end >= bucket_len || Some(index) == first;
            let bias = has_bias.then_some(weight.end..end);
            stage.slot = Some(Slot { bucket, weight, bias, closes_bucket });
            open_len = end.next_multiple_of(ALIGNMENT);
            if closes_bucket {
                self.buckets.push(open_len);
                open_len = 0;
            }
        }
        self.tensors.reverse();
    }
}

fn stages(layers: &[LayerSpec]) -> Vec<Stage> {
    let mut stages: Vec<Stage> = Vec::new();
    let mut channels_last = false;
    let mut arrange = |stages: &mut Vec<Stage>, layer: &LayerSpec, shape: Shape, wanted: bool| {
        if let Shape::Image { channels, height, width } = shape
            && std::mem::replace(&mut channels_last, wanted) != wanted
            && channels > 1
            && height * width > 1
        {
            let sides =
                if wanted { [channels, height * width] } else { [height * width, channels] };
            stages.push(Stage::new(&layer.name, Op::Transpose(sides), shape));
        }
    };
    for layer in layers {
        let op = match layer.kind {
            LayerKind::Conv2d { op, bias } => {
                arrange(&mut stages, layer, layer.input, true);
                Op::Conv2d { op, bias }
            }
            LayerKind::Flatten => {
                arrange(&mut stages, layer, layer.input, false);
                continue;
            }
            LayerKind::Linear { op, bias } => Op::Linear { op, bias },
            LayerKind::Activation(activation) => match stages.last_mut().map(|last| &mut last.op) {
                Some(Op::Linear { op, .. }) if op.activation.is_none() => {
                    *op = op.with_activation(activation);
                    continue;
                }
                _ => Op::Activation(activation),
            },
        };
        stages.push(Stage::new(&layer.name, op, layer.output));
    }
    if let Some(last) = layers.last() {
        arrange(&mut stages, last, last.output, false);
    }
    stages
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_discriminator_fuses_its_activation_and_fills_buckets_from_the_back() {
        let model = Model::open("discriminator").unwrap();
        let blueprint = Blueprint::new(&model, Blueprint::BUCKET_LEN);
        // Eight convs between two transposes, and two linear layers.
        assert_eq!(blueprint.stages.len(), 12);
        assert_eq!(blueprint.trained_stages(), 1..12);
        let total: usize = blueprint.tensors.iter().map(Tensor::len).sum();
        assert_eq!(total as u64, model.parameters());

        let closers = blueprint.stages.iter().rev().filter_map(|stage| {
            stage.slot.as_ref().filter(|slot| slot.closes_bucket).map(|_| stage.name.as_str())
        });
        // Layers 5, 4 and 3 have 1,032,832 parameters, just short of a bucket.
        let expected = ["classifier.0", "features.7", "features.6", "features.2", "features.0"];
        assert_eq!(closers.collect::<Vec<_>>(), expected);
    }
}
