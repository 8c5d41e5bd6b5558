//! From a model's layers to stages, each of which reads the results of earlier ones.
//!
//! Batches arrive and results leave in PyTorch's order, and images are worked on channels-last, so a
//! transpose stands wherever the order changes. Linear weights therefore keep PyTorch's layout.

use super::batch_norm::Norm;
use super::factored::Factored;
use super::model::{LayerKind, LayerSpec};
use super::stage::{Op, Stage};
use super::{Model, Seat};
use crate::ops::{Activation, BatchNorm};
use crate::plan::SyncMode;
use crate::tensor::Shape;

/// In the model's order. `next_mode` is asked for each layer that has parameters.
pub(super) fn stages(model: &Model, seat: Seat, next_mode: impl FnMut() -> SyncMode) -> Vec<Stage> {
    let mut graph = Graph { stages: Vec::new(), seat, next_mode };
    let input = Value { number: 0, channels_last: false, is_shared: false };
    let output = graph.chain(&model.layers, input);
    if let Some(last) = model.layers.last() {
        graph.arrange(last, last.output, output, false);
    }
    graph.stages
}

/// An activation on its way to the next layer.
#[derive(Clone, Copy)]
struct Value {
    /// As [`Stage::input`] counts them.
    number: usize,
    channels_last: bool,
    /// Whether both branches of a residual read it, so that neither may change it.
    is_shared: bool,
}

struct Graph<F> {
    stages: Vec<Stage>,
    seat: Seat,
    next_mode: F,
}

impl<F: FnMut() -> SyncMode> Graph<F> {
    fn chain(&mut self, layers: &[LayerSpec], input: Value) -> Value {
        layers.iter().fold(input, |x, layer| self.layer(layer, x))
    }

    fn layer(&mut self, layer: &LayerSpec, mut x: Value) -> Value {
        // Convs and batch norms have places in the plan, but are always dense.
        let mode = (layer.parameters() > 0).then(&mut self.next_mode);
        if !matches!(layer.kind, LayerKind::Activation(_) | LayerKind::Flatten)
            && matches!(layer.output, Shape::Image { .. })
        {
            x = self.arrange(layer, layer.input, x, true);
        }
        let op = match layer.kind {
            LayerKind::Conv2d { op, bias } => Op::Conv2d { op, bias },
            LayerKind::BatchNorm2d(op) => Op::BatchNorm(Norm::new(op)),
            LayerKind::Pool2d(op) => Op::Pool2d(op),
            LayerKind::Linear { op, bias } => match mode {
                Some(SyncMode::Dense) | None => Op::Linear { op, bias },
                Some(SyncMode::Shard) if self.seat.ranks > 1 => {
                    Op::Factored(Factored::sharded(op, bias, self.seat.rank, self.seat.ranks))
                }
                Some(_) => Op::Factored(Factored::whole(op, bias)),
            },
            LayerKind::Activation(activation) if self.fuse_activation(x, activation) => return x,
            LayerKind::Activation(activation) => Op::Activation(activation),
            LayerKind::Flatten => return self.arrange(layer, layer.input, x, false),
            LayerKind::Residual { ref body, ref shortcut } => {
                let fork = Value { is_shared: true, ..x };
                let terms = [self.chain(body, fork), self.chain(shortcut, fork)];
                return self.sum(layer, terms);
            }
        };
        self.push(Stage::new(&layer.name, op, x.number, layer.output), x)
    }

    /// A batch norm that has just made one of the terms adds the other itself.
    fn sum(&mut self, layer: &LayerSpec, [first, second]: [Value; 2]) -> Value {
        for (term, other) in [(first, second), (second, first)] {
            if let Some(Stage { op: Op::BatchNorm(Norm { op, .. }), addend: addend @ None, .. }) =
                self.maker(term)
                && op.activation.is_none()
            {
                (*op, *addend) = (op.with_addend(true), Some(other.number));
                return term;
            }
        }
        let stage = Stage::new(&layer.name, Op::Add(None), first.number, layer.output);
        self.push(Stage { addend: Some(second.number), ..stage }, first)
    }

    /// Has the stage that makes `x` apply the activation, if it can.
    fn fuse_activation(&mut self, x: Value, activation: Activation) -> bool {
        let place = match self.maker(x).map(|stage| &mut stage.op) {
            Some(Op::Linear { op, .. }) => &mut op.activation,
            // Its backward pass cannot compute the product again.
            Some(Op::Factored(layer)) if activation.output_tells_gradient() => {
                &mut layer.op.activation
            }
            Some(
                Op::BatchNorm(Norm { op: BatchNorm { activation: place, .. }, .. })
                | Op::Add(place),
            ) if BatchNorm::fuses(activation) => place,
            _ => return false,
        };
        let is_free = place.is_none();
        place.get_or_insert(activation);
        is_free
    }

    /// The latest stage, if `x` is its result and nothing else will read that.
    fn maker(&mut self, x: Value) -> Option<&mut Stage> {
        let is_latest = x.number == self.stages.len();
        self.stages.last_mut().filter(|_| is_latest && !x.is_shared)
    }

    /// Gives `x` in the order that is wanted.
    fn arrange(&mut self, layer: &LayerSpec, shape: Shape, x: Value, channels_last: bool) -> Value {
        let arranged = Value { channels_last, ..x };
        match shape {
            Shape::Image { channels, height, width }
                if x.channels_last != channels_last && channels > 1 && height * width > 1 =>
            {
                let pixels = height * width;
                let sides = if channels_last { [channels, pixels] } else { [pixels, channels] };
                self.push(Stage::new(&layer.name, Op::Transpose(sides), x.number, shape), arranged)
            }
            _ => arranged,
        }
    }

    /// Gives the stage's result, which is in the order of `like`.
    fn push(&mut self, stage: Stage, like: Value) -> Value {
        self.stages.push(stage);
        Value { number: self.stages.len(), is_shared: false, ..like }
    }
}
