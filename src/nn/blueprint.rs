//! How a model is run: its stages, and where its tensors lie. This allocates nothing on a device.
//!
//! Batches arrive and results leave in PyTorch's order, and convolutions run channels-last, so a
//! transpose stands wherever the order changes. Linear weights therefore keep PyTorch's layout.

use super::Model;
use super::bucket::{Bucket, MOMENT_GAP};
use super::factored::Factored;
use super::model::{LayerKind, LayerSpec};
use super::stage::{Op, Slot, Stage};
use super::tensor::Tensor;
use crate::comm::Algorithm;
use crate::plan::{Plan, Reduce, SyncMode};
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
    pub buckets: Vec<Bucket>,
    /// The name of each batch norm's `num_batches_tracked`, in the model's order.
    pub counters: Vec<String>,
}

/// The rank that a blueprint is for. Rank 0 holds at least as much as any other.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Seat {
    pub rank: usize,
    pub ranks: usize,
    /// A dense bucket closes once it has this many elements.
    pub bucket_len: usize,
}

impl Blueprint {
    pub fn new(model: &Model, seat: Seat, plan: &Plan) -> Self {
        let mut modes = plan.layers().iter().map(|layer| layer.sync);
        Self::with(model, seat, || modes.next().unwrap_or(SyncMode::Dense), |len| plan.bucket(len))
    }

    /// With every tensor whole, so that the forward pass needs no other rank.
    pub fn whole(model: &Model, seat: Seat) -> Self {
        Self::with(model, seat, || SyncMode::Dense, |_| Reduce::AllReduce(Algorithm::Auto))
    }

    /// With as little of each tensor and its state as any plan leaves a rank.
    pub fn leanest(model: &Model, seat: Seat) -> Self {
        let alone = Reduce::AllReduce(Algorithm::Auto);
        let reduce = if seat.ranks == 1 { alone } else { Reduce::Scatter };
        Self::with(model, seat, || SyncMode::Shard, |_| reduce)
    }

    /// `next_mode` is asked for each layer that has parameters, in order.
    fn with(
        model: &Model,
        seat: Seat,
        next_mode: impl FnMut() -> SyncMode,
        reduce: impl Fn(usize) -> Reduce,
    ) -> Self {
        let mut stages = stages(&model.layers, seat, next_mode);
        let buckets = fill_buckets(&mut stages, seat, reduce);
        Self {
            input_len: model.input.len(),
            output_len: model.output().len(),
            tensors: stages.iter().flat_map(|stage| stage.tensors(seat.rank)).collect(),
            stages,
            buckets,
            counters: Vec::new(),
        }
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

    /// The most summed gradients that any scattered bucket gives a rank at once.
    pub fn share_len(&self, ranks: usize) -> usize {
        self.buckets.iter().map(|bucket| bucket.share_len(ranks)).max().unwrap_or(0)
    }
}

/// Dense layers share buckets, in the order that the backward pass completes them. After those,
/// each factored layer has its own.
fn fill_buckets(stages: &mut [Stage], seat: Seat, reduce: impl Fn(usize) -> Reduce) -> Vec<Bucket> {
    let (mut buckets, mut open_len) = (Vec::new(), 0);
    let trained = stages.iter_mut().rev().filter_map(|stage| Some((stage.op.held()?, stage)));
    let (factored, dense): (Vec<_>, Vec<_>) =
        trained.partition(|(_, stage)| matches!(stage.op, Op::Factored(_)));

    let count = dense.len();
    for (turn, ([weights, biases], stage)) in (1..).zip(dense) {
        let weight = open_len..open_len + weights;
        let end = weight.end + biases;
        let bias = (biases > 0).then_some(weight.end..end);
        let closes_bucket = end >= seat.bucket_len || turn == count;
        stage.slot = Some(Slot { bucket: buckets.len(), weight, bias, closes_bucket });
        open_len = end.next_multiple_of(ALIGNMENT);
        if closes_bucket {
            buckets.push(Bucket::dense(open_len, reduce(open_len), seat.rank, seat.ranks));
            open_len = 0;
        }
    }
    for ([weights, biases], stage) in factored {
        let start = weights.next_multiple_of(ALIGNMENT) + MOMENT_GAP;
        let (weight, bias) = (0..weights, (biases > 0).then_some(start..start + biases));
        buckets.push(Bucket::factored(weight.clone(), bias.clone()));
        stage.slot = Some(Slot { bucket: buckets.len() - 1, weight, bias, closes_bucket: false });
    }
    buckets
}

fn stages(layers: &[LayerSpec], seat: Seat, mut next_mode: impl FnMut() -> SyncMode) -> Vec<Stage> {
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
                // A conv has a place in the plan, but is always dense.
                next_mode();
                Op::Conv2d { op, bias }
            }
            LayerKind::Flatten => {
                arrange(&mut stages, layer, layer.input, false);
                continue;
            }
            LayerKind::Linear { op, bias } => match next_mode() {
                SyncMode::Dense => Op::Linear { op, bias },
                SyncMode::Shard if seat.ranks > 1 => {
                    Op::Factored(Factored::sharded(op, bias, seat.rank, seat.ranks))
                }
                SyncMode::Factors | SyncMode::Shard => Op::Factored(Factored::whole(op, bias)),
            },
            LayerKind::Activation(activation) => match stages.last_mut().map(|last| &mut last.op) {
                Some(Op::Linear { op, .. }) if op.activation.is_none() => {
                    *op = op.with_activation(activation);
                    continue;
                }
                // Its backward pass cannot compute the product again.
                Some(Op::Factored(Factored { op, .. }))
                    if op.activation.is_none() && activation.output_tells_gradient() =>
                {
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
    use crate::plan::BUCKET_LEN;

    #[test]
    fn the_discriminator_fuses_its_activation_and_fills_buckets_from_the_back() {
        let model = Model::open("discriminator").unwrap();
        let blueprint =
            Blueprint::whole(&model, Seat { rank: 0, ranks: 1, bucket_len: BUCKET_LEN });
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

    #[test]
    fn ranks_hold_a_sharded_layer_once_between_them() {
        let model = Model::open("discriminator").unwrap();
        let held = |rank| {
            let seat = Seat { rank, ranks: 3, bucket_len: BUCKET_LEN };
            let blueprint = Blueprint::leanest(&model, seat);
            let stage = blueprint.stages.iter().rfind(|it| it.name == "classifier.0").unwrap();
            stage.op.held().unwrap()
        };
        assert_eq!([0, 1, 2].map(held), [[43696 << 10, 1024], [43696 << 10, 0], [43680 << 10, 0]]);
    }
}
