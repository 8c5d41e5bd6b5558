//! How a model is run: its stages, and where its tensors lie. This allocates nothing on a device.

use super::bucket::{Bucket, MOMENT_GAP};
use super::rooms::{Flows, Rooms};
use super::stage::{Op, Slot, Stage};
use super::tensor::Tensor;
use super::{Model, lowering};
use crate::comm::Algorithm;
use crate::plan::{ALIGNMENT, Plan, Reduce, SyncMode, pack};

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
    pub flows: Flows,
    /// The activations' buffers in prediction, and in training.
    rooms: [Rooms; 2],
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
        let mut stages = lowering::stages(model, seat, next_mode);
        let buckets = fill_buckets(&mut stages, seat, reduce);
        let results = stages.iter().map(|stage| stage.output_len);
        let lens: Vec<_> = [model.input.len()].into_iter().chain(results).collect();
        let flows = Flows::new(&stages, &lens);
        let counter = |(name, _)| format!("{name}.num_batches_tracked");
        Self {
            input_len: model.input.len(),
            output_len: model.output().len(),
            tensors: stages.iter().flat_map(|stage| stage.tensors(seat.rank)).collect(),
            counters: model.batch_norms().map(counter).collect(),
            rooms: [None, Some(&flows)].map(|flows| Rooms::new(&stages, &lens, flows)),
            flows,
            stages,
            buckets,
        }
    }

    /// The elements of one sample's activation, as [`Stage::input`] counts them.
    pub fn activation_len(&self, number: usize) -> usize {
        number.checked_sub(1).map_or(self.input_len, |maker| self.stages[maker].output_len)
    }

    /// The activations' buffers. Training keeps what its backward pass reads.
    pub fn rooms(&self, is_training: bool) -> &Rooms {
        &self.rooms[usize::from(is_training)]
    }

    /// The most summed gradients that any scattered bucket gives a rank at once.
    pub fn share_len(&self, ranks: usize) -> usize {
        self.buckets.iter().map(|bucket| bucket.share_len(ranks)).max().unwrap_or(0)
    }
}

/// Dense layers share buckets, in the order that the backward pass completes them. After those,
/// each factored layer has its own, and all running statistics have one.
fn fill_buckets(stages: &mut [Stage], seat: Seat, reduce: impl Fn(usize) -> Reduce) -> Vec<Bucket> {
    let mut buckets = Vec::new();
    let trained = stages.iter_mut().rev().filter_map(|stage| Some((stage.op.held()?, stage)));
    let (factored, dense): (Vec<_>, Vec<_>) =
        trained.partition(|(_, stage)| matches!(stage.op, Op::Factored(_)));

    let sized = dense.into_iter().map(|layer @ ([weights, biases], _)| (layer, weights + biases));
    for packed in pack(sized, seat.bucket_len) {
        let count = packed.layers.len();
        for (turn, (([weights, biases], stage), start)) in (1..).zip(packed.layers) {
            let weight = start..start + weights;
            let bias = (biases > 0).then_some(weight.end..weight.end + biases);
            let closes_bucket = turn == count;
            stage.slot = Some(Slot { bucket: buckets.len(), weight, bias, closes_bucket });
        }
        buckets.push(Bucket::dense(packed.len, reduce(packed.len), seat.rank, seat.ranks));
    }
    for ([weights, biases], stage) in factored {
        let start = weights.next_multiple_of(ALIGNMENT) + MOMENT_GAP;
        let (weight, bias) = (0..weights, (biases > 0).then_some(start..start + biases));
        buckets.push(Bucket::factored(weight.clone(), bias.clone()));
        stage.slot = Some(Slot { bucket: buckets.len() - 1, weight, bias, closes_bucket: false });
    }
    let mut len = 0;
    for stage in stages {
        if let Op::BatchNorm(norm) = &mut stage.op {
            (norm.bucket, norm.offset) = (buckets.len(), len);
            len = norm.statistics().end.next_multiple_of(ALIGNMENT);
        }
    }
    buckets.extend((len > 0).then(|| Bucket::untrained(len)));
    buckets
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
        assert_eq!(blueprint.flows.routes.iter().rposition(Option::is_none), Some(0));
        assert_eq!(blueprint.flows.lens.len(), 2);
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
    fn a_resnet_fuses_every_add_and_relu_and_keeps_only_what_backward_reads() {
        let model = Model::open("resnet18").unwrap();
        let blueprint =
            Blueprint::whole(&model, Seat { rank: 0, ranks: 1, bucket_len: BUCKET_LEN });
        // A transpose, twenty convs with their batch norms, the pool and the head.
        assert_eq!(blueprint.stages.len(), 43);
        assert_eq!(blueprint.stages.iter().filter(|it| it.addend.is_some()).count(), 8);
        let trained = blueprint.tensors.iter().filter(|it| it.is_trained());
        assert_eq!(trained.map(Tensor::len).sum::<usize>() as u64, model.parameters());

        let widest = 64 * 32 * 32;
        assert_eq!(blueprint.rooms(false).lens, [widest; 3]);
        assert_eq!(blueprint.flows.lens, [widest; 3]);
        let all: usize = (0..=43).map(|number| blueprint.activation_len(number)).sum();
        // The three bodies that meet a shortcut's batch norm share with the input and the output.
        let kept = all - 3 * 32 * 32 - (widest / 4 + widest / 8) - 10;
        assert_eq!(blueprint.rooms(true).lens.iter().sum::<usize>(), kept);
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
