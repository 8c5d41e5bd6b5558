//! One stage of a network: a layer, with what is fused into it, forward and backward.

use std::ops::Range;

use super::Capacity;
use super::batch_norm::Norm;
use super::factored::Factored;
use super::tensor::{Placement, Role, Tensor};
use crate::Result;
use crate::backend::{Backend, Layers, Stream};
use crate::error::ensure;
use crate::ops::{
    Activation, Conv2d, Gradients, Linear, Optimizer, Parameters, Pool2d, PoolKind, Saved,
};
use crate::tensor::Shape;

#[derive(Debug)]
pub(crate) struct Stage {
    /// The name of its layer in the model file.
    pub name: String,
    pub op: Op,
    /// The activation that it reads: 0 is the model's input, and `n + 1` the result of stage `n`.
    pub input: usize,
    /// Another, which it adds to its result before any activation.
    pub addend: Option<usize>,
    /// The elements of one sample's result.
    pub output_len: usize,
    pub slot: Option<Slot>,
}

/// Operations are described for one sample.
#[derive(Debug)]
pub(crate) enum Op {
    Conv2d {
        op: Conv2d,
        bias: bool,
    },
    Linear {
        op: Linear,
        bias: bool,
    },
    /// A linear layer whose weight gradient is never stored. It runs itself, since it needs the
    /// other ranks.
    Factored(Factored),
    /// It needs the other ranks too, and runs itself.
    BatchNorm(Norm),
    Pool2d(Pool2d),
    Activation(Activation),
    /// The end of a residual that no batch norm can take on.
    Add(Option<Activation>),
    /// Of each sample's `[rows, columns]`.
    Transpose([usize; 2]),
}

/// Where a stage's parameters lie in a bucket, and their gradients in its twin.
#[derive(Debug)]
pub(crate) struct Slot {
    pub bucket: usize,
    pub weight: Range<usize>,
    /// After the weight, and in a dense bucket right after it.
    pub bias: Option<Range<usize>>,
    /// Whether a dense bucket's gradients are complete once this stage has run backward.
    pub closes_bucket: bool,
}

/// The activations around a stage.
pub(crate) struct Operands<'a, B: Backend> {
    pub x: B::View<'a, B::Float>,
    pub addend: Option<B::View<'a, B::Float>>,
    pub y: B::ViewMut<'a, B::Float>,
}

/// The gradients around a stage.
pub(crate) struct Flow<'a, B: Backend> {
    pub dy: B::View<'a, B::Float>,
    /// Neither is wanted of an activation that no parameter has shaped.
    pub dx: Option<B::ViewMut<'a, B::Float>>,
    pub d_addend: Option<B::ViewMut<'a, B::Float>>,
    pub buckets: &'a mut [B::Buffer<f32>],
    pub accumulate: bool,
}

impl Op {
    /// The weight's shape in PyTorch, and whether there is a bias.
    fn shape(&self) -> Option<(Vec<usize>, bool)> {
        match *self {
            Self::Conv2d { op, bias } => Some((op.weight_shape().to_vec(), bias)),
            Self::Linear { op, bias } | Self::Factored(Factored { op, bias, .. }) => {
                Some((vec![op.out_features, op.in_features], bias))
            }
            Self::BatchNorm(Norm { op, .. }) => Some((vec![op.channels], true)),
            Self::Pool2d(_) | Self::Activation(_) | Self::Add(_) | Self::Transpose(_) => None,
        }
    }

    /// Whether the backward pass reads the input, and whether it reads the result. Where it does
    /// not, it gets a view that holds something else by then.
    pub fn saves(&self) -> [bool; 2] {
        match self {
            Self::Conv2d { .. } | Self::Activation(_) => [true, false],
            Self::Linear { op, .. } | Self::Factored(Factored { op, .. }) => {
                [true, op.activation.is_some()]
            }
            Self::BatchNorm(norm) => [true, norm.op.needs_output()],
            Self::Pool2d(op) => [op.kind == PoolKind::Max, false],
            Self::Add(activation) => [false, activation.is_some()],
            Self::Transpose(_) => [false; 2],
        }
    }

    /// The weights and the biases that this rank holds, if the layer has any.
    pub fn held(&self) -> Option<[usize; 2]> {
        if let Self::Factored(layer) = self {
            return Some(layer.held());
        }
        self.shape().map(|(shape, bias)| [shape.iter().product(), if bias { shape[0] } else { 0 }])
    }
}

impl Stage {
    pub fn new(name: &str, op: Op, input: usize, output: Shape) -> Self {
        Self {
            name: name.to_owned(),
            op,
            input,
            addend: None,
            output_len: output.len(),
            slot: None,
        }
    }

    pub fn inputs(&self) -> [Option<usize>; 2] {
        [Some(self.input), self.addend]
    }

    /// Its weight, its bias and any running statistics, as rank `rank` holds them.
    pub fn tensors(&self, rank: usize) -> Vec<Tensor> {
        let Some((shape, has_bias)) = self.op.shape() else { return Vec::new() };
        let (outputs, fan_in) = (shape[0], shape[1..].iter().product());
        let (roles, slices) = match &self.op {
            Op::BatchNorm(_) => ([Role::Scale, Role::Shift], None),
            Op::Factored(layer) => ([Role::Product { fan_in }; 2], layer.tensor_slices()),
            _ => ([Role::Product { fan_in }; 2], None),
        };
        let tensor = |suffix: &str, shape, role, [bucket, offset]: [usize; 2], slices| Tensor {
            name: format!("{}.{suffix}", self.name),
            shape,
            role,
            placement: Placement { bucket, offset, slices, rank },
        };
        let Slot { bucket, weight, bias, .. } = self.slot();
        let place = [*bucket, weight.start];
        let mut tensors = vec![tensor("weight", shape, roles[0], place, slices.map(|it| it[0]))];
        if has_bias {
            let place = [*bucket, bias.as_ref().map_or(0, |bias| bias.start)];
            tensors.push(tensor("bias", vec![outputs], roles[1], place, slices.map(|it| it[1])));
        }
        if let Op::BatchNorm(Norm { bucket, offset, .. }) = self.op {
            let running =
                |suffix, role, at| tensor(suffix, vec![outputs], role, [bucket, at], None);
            tensors.push(running("running_mean", Role::RunningMean, offset));
            tensors.push(running("running_var", Role::RunningVariance, offset + outputs));
        }
        tensors
    }

    /// Also refuses more rows than the back end's kernels can take. Prediction has no optimizer.
    pub fn workspace_bytes<B: Backend>(
        &self,
        backend: &B,
        capacity: Capacity,
        optimizer: Option<Optimizer>,
    ) -> Result<usize> {
        let rows = capacity.share;
        let bytes = match self.op {
            Op::Conv2d { op, .. } => {
                let most = B::MOST_CONV_LEN / op.input_len().max(op.output_len());
                ensure!(
                    rows <= most,
                    "layer {:?}: this device takes at most {most} samples of its size at once, not \
                     {rows}; lower --batch, or make the layer smaller",
                    self.name
                );
                op.with_batch(rows).map(|op| backend.conv2d_workspace_bytes(&op))
            }
            Op::Linear { op, .. } => {
                op.with_batch(rows).map(|op| backend.linear_workspace_bytes(&op))
            }
            Op::Factored(ref layer) => layer.workspace_bytes(backend, capacity, optimizer),
            Op::BatchNorm(ref norm) => norm
                .with_batch(rows)
                .and_then(|_| Linear::new(1, 1, 1))
                .map(|smallest| backend.linear_workspace_bytes(&smallest)),
            Op::Pool2d(op) => op.with_batch(rows).map(|_| 0),
            Op::Activation(_) | Op::Add(_) | Op::Transpose(_) => Ok(0),
        };
        bytes.map_err(|error| error.at(format!("layer {:?}", self.name)))
    }

    /// The forward pass of any stage that needs no other rank.
    pub fn forward<B: Layers>(
        &self,
        backend: &mut B,
        weights: &[B::Buffer<f32>],
        rows: usize,
        Operands { x, addend, y }: Operands<'_, B>,
    ) -> Result<()> {
        match self.op {
            Op::Conv2d { op, .. } => backend.conv2d_forward(
                &op.with_batch(rows)?,
                x,
                self.slot().parameters::<B>(weights),
                y,
            ),
            Op::Linear { op, .. } | Op::Factored(Factored { op, .. }) => backend.linear_forward(
                &op.with_batch(rows)?,
                x,
                self.slot().parameters::<B>(weights),
                y,
            ),
            Op::BatchNorm(_) => unreachable!("the network has a batch norm run itself"),
            Op::Pool2d(op) => backend.pool2d_forward(&op.with_batch(rows)?, x, y),
            Op::Activation(op) => backend.activation_forward(op, x, y),
            Op::Add(op) => backend.add(op, x, addend.expect("a sum has two terms"), y),
            Op::Transpose(sides) => backend.transpose(sides, x, y),
        }
    }

    /// The backward pass of any stage that needs no other rank.
    pub fn backward<'a, B: Layers>(
        &self,
        backend: &mut B,
        weights: &'a [B::Buffer<f32>],
        rows: usize,
        [x, y]: [B::View<'a, B::Float>; 2],
        Flow { dy, dx, d_addend, buckets, accumulate }: Flow<'_, B>,
    ) -> Result<()> {
        match (&self.op, dx) {
            (Op::Conv2d { op, .. }, dx) => {
                let (op, slot) = (op.with_batch(rows)?, self.slot());
                backend.conv2d_weight_gradient(
                    &op,
                    x,
                    dy,
                    slot.gradients::<B>(buckets, accumulate),
                )?;
                let weight = slot.parameters::<B>(weights).weight;
                dx.map_or(Ok(()), |dx| backend.conv2d_input_gradient(&op, dy, weight, dx))
            }
            (Op::Linear { op, .. }, dx) => {
                let saved = Saved { x, parameters: self.slot().parameters::<B>(weights), y };
                let gradients = self.slot().gradients::<B>(buckets, accumulate);
                backend.linear_backward(&op.with_batch(rows)?, saved, dy, dx, Some(gradients))
            }
            (&Op::Activation(op), Some(dx)) => backend.activation_backward(op, x, dy, dx),
            (&Op::Transpose([rows, columns]), Some(dx)) => {
                backend.transpose([columns, rows], dy, dx)
            }
            (Op::Pool2d(op), Some(dx)) => backend.pool2d_backward(&op.with_batch(rows)?, x, dy, dx),
            (&Op::Add(op), dx) => {
                [dx, d_addend].into_iter().flatten().try_for_each(|to| match op {
                    Some(op) => backend.activation_gradient_at_output(op, y, dy, to),
                    None => backend.copy(Stream::Compute, dy, to),
                })
            }
            (Op::Pool2d(_) | Op::Activation(_) | Op::Transpose(_), None) => Ok(()),
            (Op::Factored(_) | Op::BatchNorm(_), _) => {
                unreachable!("the learner has these layers run themselves")
            }
        }
    }

    pub fn slot(&self) -> &Slot {
        self.slot.as_ref().expect("the blueprint gives a slot to every stage that has tensors")
    }
}

impl Slot {
    pub fn parameters<'a, B: Backend>(
        &self,
        buckets: &'a [B::Buffer<f32>],
    ) -> Parameters<B::View<'a, f32>> {
        let view = |range| B::view(&buckets[self.bucket], range);
        Parameters { weight: view(self.weight.clone()), bias: self.bias.clone().map(view) }
    }

    pub fn gradients<'a, B: Backend>(
        &self,
        buckets: &'a mut [B::Buffer<f32>],
        accumulate: bool,
    ) -> Gradients<B::ViewMut<'a, f32>> {
        let end = self.bias.as_ref().unwrap_or(&self.weight).end;
        let both = B::view_mut(&mut buckets[self.bucket], self.weight.start..end);
        let (weight, bias) = B::split(both, self.weight.len());
        Gradients { weight, bias: self.bias.is_some().then_some(bias), accumulate }
    }
}
