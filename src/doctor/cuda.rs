//! Jobs on a GPU.

use std::any::Any;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::TileSize;
use super::job::{Arithmetic, Call};
use super::judge::Machine;
use super::memory::{Block, Room};
use crate::Result;
use crate::cuda::{Buffer, Device, Gpu, Targets, Tiles, Update, View, ViewMut};
use crate::ops::{Factors, Gradients, Parameters, Saved, Trainable};
use crate::tensor::{DType, Element, Float, bf16, f16};

pub(super) fn machine(
    device: &Device,
    arithmetic: Arithmetic,
    hopper: bool,
) -> Result<Box<dyn Machine>> {
    match arithmetic.dtype {
        DType::F16 => Card::<f16>::boxed(device, arithmetic.tf32, hopper),
        DType::Bf16 => Card::<bf16>::boxed(device, arithmetic.tf32, hopper),
        _ => Card::<f32>::boxed(device, arithmetic.tf32, hopper),
    }
}

/// A GPU, with activations of the type `T`.
struct Card<T> {
    device: Device,
    tf32: bool,
    hopper: bool,
    tiles: Tiles,
    activations: PhantomData<T>,
}

impl<T: Float> Card<T> {
    fn boxed(device: &Device, tf32: bool, hopper: bool) -> Result<Box<dyn Machine>> {
        let (device, tiles) = (device.clone(), Tiles::ByShape);
        let card = Self { device, tf32, hopper, tiles, activations: PhantomData };
        card.gpu()?.supports::<T>()?;
        Ok(Box::new(card))
    }

    /// Each call gets its own, so that no call finds a workspace that another has grown.
    fn gpu(&self) -> Result<Gpu> {
        let mut gpu = Gpu::with_tiles(self.device.stream()?, self.tiles)?;
        gpu.set_hopper(self.hopper)?;
        gpu.set_tf32(self.tf32)?;
        Ok(gpu)
    }
}

impl<T: Float> Machine for Card<T> {
    fn fix_tiles(&mut self, size: Option<TileSize>) {
        self.tiles = size.map_or(Tiles::ByShape, |size| match size {
            TileSize::Large => Tiles::Large,
            TileSize::Small => Tiles::Small,
        });
    }

    fn run(
        &mut self,
        call: &Call,
        inputs: &[Block],
        outputs: &mut [Block],
        room: Room,
    ) -> Result<()> {
        let mut gpu = self.gpu()?;
        if room == Room::Tight {
            // All NaN, so that a kernel that reads what it has not written spoils its result.
            let poison = vec![0xff; workspace::<T>(&gpu, call)];
            let workspace = upload(&mut gpu, &poison)?;
            gpu.set_workspace(workspace);
        }
        let mut twin = |block: &Block| Twin::of(&mut gpu, block);
        let given = inputs.iter().map(&mut twin).collect::<Result<Vec<_>>>()?;
        let mut made = outputs.iter().map(&mut twin).collect::<Result<Vec<_>>>()?;
        let result = queue::<T>(&mut gpu, call, &given, &mut made);
        for (block, twin) in outputs.iter_mut().zip(&made) {
            (twin.download)(twin, &mut gpu, block)?;
        }
        result
    }
}

fn workspace<T: Float>(gpu: &Gpu, call: &Call) -> usize {
    match call {
        Call::Gemm(op) => gpu.gemm_workspace::<T>(op),
        Call::ConvForward(op)
        | Call::ConvInputGradient(op)
        | Call::ConvWeightGradient { op, .. } => gpu.conv2d_workspace::<T>(op),
        Call::LinearForward(op)
        | Call::LinearBackward { op, .. }
        | Call::LinearInputGradient(op) => gpu.linear_workspace::<T>(op),
        Call::LinearUpdate(op) => gpu.linear_update_workspace::<T>(op),
        _ => 0,
    }
}

fn upload<T: Element>(gpu: &mut Gpu, values: &[T]) -> Result<Buffer<T>> {
    let mut buffer = gpu.device().uninitialised(values.len())?;
    gpu.stream().upload(values, buffer.view_mut())?;
    Ok(buffer)
}

/// A [`Block`] in the GPU's memory.
pub struct Twin {
    dtype: DType,
    /// A `Buffer` of that type, and the tensor's elements in it.
    buffer: Box<dyn Any>,
    span: Range<usize>,
    download: fn(&Self, &mut Gpu, &mut Block) -> Result<()>,
}

const TYPED: &str = "a job's tensors have the types that its call takes";

impl Twin {
    fn of(gpu: &mut Gpu, block: &Block) -> Result<Self> {
        match block.dtype {
            DType::F16 => Self::typed::<f16>(gpu, block),
            DType::Bf16 => Self::typed::<bf16>(gpu, block),
            DType::F64 => Self::typed::<f64>(gpu, block),
            DType::U32 => Self::typed::<u32>(gpu, block),
            _ => Self::typed::<f32>(gpu, block),
        }
    }

    fn typed<T: Element>(gpu: &mut Gpu, block: &Block) -> Result<Self> {
        Ok(Self {
            dtype: T::DTYPE,
            buffer: Box::new(upload::<T>(gpu, cast_slice(block.allocation()))?),
            span: block.span.start / size_of::<T>()..block.span.end / size_of::<T>(),
            download: |twin, gpu, block| {
                gpu.stream().download(twin.all::<T>(), cast_slice_mut(block.allocation_mut()))
            },
        })
    }

    fn all<T: Element>(&self) -> View<'_, T> {
        self.buffer.downcast_ref::<Buffer<T>>().expect(TYPED).view()
    }

    pub fn get<T: Element>(&self) -> Result<View<'_, T>> {
        self.all().slice(self.span.clone())
    }

    pub fn get_mut<T: Element>(&mut self) -> Result<ViewMut<'_, T>> {
        self.buffer.downcast_mut::<Buffer<T>>().expect(TYPED).view_mut().slice(self.span.clone())
    }

    pub fn wanted<T: Element>(&mut self) -> Result<Option<ViewMut<'_, T>>> {
        (!self.span.is_empty()).then(|| self.get_mut()).transpose()
    }
}

pub fn parameters<'a>(weight: &'a Twin, bias: &'a Twin) -> Result<Parameters<View<'a, f32>>> {
    let bias = (!bias.span.is_empty()).then(|| bias.get()).transpose()?;
    Ok(Parameters { weight: weight.get()?, bias })
}

fn queue<T: Float>(
    gpu: &mut Gpu,
    call: &Call,
    inputs: &[Twin],
    outputs: &mut [Twin],
) -> Result<()> {
    match (*call, inputs, outputs) {
        (Call::Gemm(op), [a, b], [c]) => gpu.gemm::<T>(&op, a.get()?, b.get()?, c.get_mut()?),
        (Call::ConvForward(op), [x, weight, bias], [y]) => {
            gpu.conv2d_forward::<T>(&op, x.get()?, parameters(weight, bias)?, y.get_mut()?)
        }
        (Call::ConvInputGradient(op), [dy, weight], [dx]) => {
            gpu.conv2d_input_gradient::<T>(&op, dy.get()?, weight.get()?, dx.get_mut()?)
        }
        (Call::ConvWeightGradient { op, accumulate }, [x, dy], [dw, db]) => {
            let gradients = Gradients { weight: dw.get_mut()?, bias: db.wanted()?, accumulate };
            gpu.conv2d_weight_gradient::<T>(&op, x.get()?, dy.get()?, gradients)
        }
        (Call::LinearForward(op), [x, weight, bias], [y]) if y.dtype != T::DTYPE => {
            gpu.linear_forward_as::<T, f32>(&op, x.get()?, parameters(weight, bias)?, y.get_mut()?)
        }
        (Call::LinearForward(op), [x, weight, bias], [y]) => {
            gpu.linear_forward::<T>(&op, x.get()?, parameters(weight, bias)?, y.get_mut()?)
        }
        (Call::LinearBackward { op, accumulate }, [x, weight, bias, y, dy], [dx, dw, db]) => {
            let saved = Saved { x: x.get()?, parameters: parameters(weight, bias)?, y: y.get()? };
            let bias = db.wanted()?;
            let gradients = dw.wanted()?.map(|weight| Gradients { weight, bias, accumulate });
            gpu.linear_backward::<T>(&op, saved, dy.get()?, dx.wanted()?, gradients)
        }
        (Call::LinearInputGradient(op), [dz, weight], [dx]) if dx.dtype != T::DTYPE => {
            gpu.linear_input_gradient::<T, f32>(&op, dz.get()?, weight.get()?, dx.get_mut()?)
        }
        (Call::LinearInputGradient(op), [dz, weight], [dx]) => {
            gpu.linear_input_gradient::<T, T>(&op, dz.get()?, weight.get()?, dx.get_mut()?)
        }
        (Call::LinearUpdate(op), [pace, x, dz], [weight, state, bias, bias_state, dx]) => {
            let (factors, bias_state) = (Factors::new(x.get()?, dz.get()?), bias_state.get_mut()?);
            let bias = bias.wanted()?.map(|bias| [bias, bias_state]);
            let layer = Trainable { weight: weight.get_mut()?, state: state.get_mut()?, bias };
            if dx.dtype == T::DTYPE {
                gpu.linear_update::<T>(&op, pace.get()?, factors, layer, dx.wanted()?)
            } else {
                gpu.linear_update_as::<T, f32>(&op, pace.get()?, factors, layer, dx.wanted()?)
            }
        }
        (Call::ActivateAndRound(op), [from], [to]) => {
            gpu.activate_and_round::<T>(op, from.get()?, to.get_mut()?)
        }
        (Call::ActivationGradientAtOutput(op), [y, dy], [dz]) => {
            gpu.activation_gradient_at_output::<T>(op, y.get()?, dy.get()?, dz.get_mut()?)
        }
        (Call::SplitColumns(slices), [from], [to]) => {
            gpu.split_columns::<T>(slices, from.get()?, to.get_mut()?)
        }
        (Call::JoinColumns(slices), [from], [to]) => {
            gpu.join_columns::<T>(slices, from.get()?, to.get_mut()?)
        }
        (Call::ActivationForward(op), [x], [y]) => {
            gpu.activation_forward::<T>(op, x.get()?, y.get_mut()?)
        }
        (Call::ActivationBackward(op), [x, dy], [dx]) => {
            gpu.activation_backward::<T>(op, x.get()?, dy.get()?, dx.get_mut()?)
        }
        (Call::Convert, [from], [to]) => match from.dtype {
            DType::F16 => convert::<f16>(gpu, from.get()?, to),
            DType::Bf16 => convert::<bf16>(gpu, from.get()?, to),
            _ => convert::<f32>(gpu, from.get()?, to),
        },
        (Call::Transpose(shape), [from], [to]) => {
            gpu.transpose::<T>(shape, from.get()?, to.get_mut()?)
        }
        (Call::Loss(op), [outputs, targets], [gradient, tally]) => {
            let targets = match targets.dtype {
                DType::U32 => Targets::Classes(targets.get()?),
                _ => Targets::Values(targets.get()?),
            };
            gpu.loss::<T>(&op, outputs.get()?, targets, gradient.wanted()?, tally.get_mut()?)
        }
        (Call::Update(op), [pace, gradients @ ..], outputs) => {
            let tensors = gradients.iter().zip(outputs.as_chunks_mut().0);
            let updates = tensors.map(|(gradients, [weights, state])| {
                Ok(Update::new(weights.get_mut()?, gradients.get()?, state.get_mut()?))
            });
            gpu.update(&op, pace.get()?, updates.collect::<Result<Vec<_>>>()?)
        }
        (Call::Layer(layer), inputs, outputs) => {
            super::layers::cuda::queue::<T>(gpu, layer, inputs, outputs)
        }
        _ => unreachable!("{call:?} was given another call's tensors"),
    }
}

fn convert<A: Float>(gpu: &mut Gpu, from: View<'_, A>, to: &mut Twin) -> Result<()> {
    match to.dtype {
        DType::F16 => gpu.convert::<A, f16>(from, to.get_mut()?),
        DType::Bf16 => gpu.convert::<A, bf16>(from, to.get_mut()?),
        _ => gpu.convert::<A, f32>(from, to.get_mut()?),
    }
}
