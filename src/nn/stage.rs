//! One stage of a network: a layer, with what is fused into it, forward and backward.

use std::ops::Range;

use super::Capacity;
use super::factored::Factored;
use super::tensor::{Placement, Role, Tensor};
use crate::Result;
use crate::backend::Backend;
use crate::error::ensure;
use crate::ops::{Activation, Conv2d, Gradients, Linear, Optimizer, Parameters, Saved};
use crate::tensor::Shape;

#[derive(Debug)]
pub(crate) struct Stage {
    /// The name of its layer in the model file.
    pub name: String,
    pub op: Op,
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
    Activation(Activation),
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

/// The gradients around a stage.
pub(crate) struct Flow<'a, B: Backend> {
    pub dy: B::View<'a, B::Float>,
    /// Not wanted of the first stage.
    pub dx: Option<B::ViewMut<'a, B::Float>>,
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
            Self::Activation(_) | Self::Transpose(_) => None,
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
    pub fn new(name: &str, op: Op, output: Shape) -> Self {
        Self { name: name.to_owned(), op, output_len: output.len(), slot: None }
    }

    /// Its weight and then its bias, as rank `rank` holds them.
    pub fn tensors(&self, rank: usize) -> Vec<Tensor> {
        let Some((shape, has_bias)) = self.op.shape() else { return Vec::new() };
        let (outputs, fan_in) = (shape[0], shape[1..].iter().product());
        let slices = match &self.op {
            Op::Factored(layer) => layer.tensor_slices(),
            _ => None,
        };
        let Slot { bucket, weight, bias, .. } = self.slot();
        let tensor = |suffix: &str, shape, offset, slices| Tensor {
            name: format!("{}.{suffix}", self.name),
            shape,
            role: Role::Product { fan_in },
            placement: Placement { bucket: *bucket, offset, slices, rank },
        };
        let mut tensors = vec![tensor("weight", shape, weight.start, slices.map(|it| it[0]))];
        if has_bias {
            let offset = bias.as_ref().map_or(0, |bias| bias.start);
            tensors.push(tensor("bias", vec![outputs], offset, slices.map(|it| it[1])));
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
            Op::Activation(_) | Op::Transpose(_) => Ok(0),
        };
        bytes.map_err(|error| error.at(format!("layer {:?}", self.name)))
    }

    /// The forward pass of any stage but a sharded one.
    pub fn forward<B: Backend>(
        &self,
        backend: &mut B,
        weights: &[B::Buffer<f32>],
        rows: usize,
        x: B::View<'_, B::Float>,
        y: B::ViewMut<'_, B::Float>,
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
            Op::Activation(op) => backend.activation_forward(op, x, y),
            Op::Transpose(sides) => backend.transpose(sides, x, y),
        }
    }

    /// The backward pass of any stage but a factored one.
    pub fn backward<'a, B: Backend>(
        &self,
        backend: &mut B,
        weights: &'a [B::Buffer<f32>],
        rows: usize,
        [x, y]: [B::View<'a, B::Float>; 2],
        Flow { dy, dx, buckets, accumulate }: Flow<'_, B>,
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
            (Op::Activation(_) | Op::Transpose(_), None) => Ok(()),
            (Op::Factored(_), _) => unreachable!("the learner has a factored layer run itself"),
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

    fn gradients<'a, B: Backend>(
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
