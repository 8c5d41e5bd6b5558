//! The CPU as a [`Backend`]. Work runs as it is queued, so streams are always in order.

use std::marker::PhantomData;
use std::ops::{DerefMut, Range};
use std::time::{Duration, Instant};

use super::Cpu;
use crate::Result;
use crate::backend::{Backend, ConvMethod, Description, Labels, Sink, Stream};
use crate::ops::{
    Activation, Conv2d, Factors, Gradients, Linear, LinearUpdate, Objective, Optimizer, Parameters,
    Saved, Slices, Targets, Trainable,
};
use crate::sys::memory::Pages;
use crate::tensor::{DType, Element, Float};

/// A [`Cpu`] whose activations have the type `F`: `f32` or `bf16`.
pub(crate) struct Processor<F> {
    pub(super) cpu: Cpu<'static>,
    activations: PhantomData<F>,
}

impl<F: Float> Processor<F> {
    pub fn new(cpu: Cpu<'static>) -> Self {
        Self { cpu, activations: PhantomData }
    }
}

impl<F: Float> Backend for Processor<F> {
    const LEAD: usize = 0;
    const MOST_CONV_LEN: usize = usize::MAX;

    type Float = F;
    /// Private pages, or memory that other ranks can read.
    type Buffer<T: Element> = Box<dyn DerefMut<Target = [T]>>;
    type View<'a, T: Element> = &'a [T];
    type ViewMut<'a, T: Element> = &'a mut [T];
    type Event = Instant;
    type Inlet<T: Element> = ();
    type Outlet<T: Element> = Vec<T>;

    fn describe(&self) -> Description {
        Description { device: "cpu", kernels: self.cpu.instruction_set().to_string(), gpu: None }
    }

    fn multiplies_pairs(&self) -> bool {
        self.cpu.engine.isa.pairs::<F>()
    }

    fn conv_method(&self) -> ConvMethod {
        match F::DTYPE {
            DType::F32 if self.cpu.allows_winograd() => ConvMethod::Winograd,
            _ if self.cpu.engine.isa.amx::<F>() => ConvMethod::Amx,
            _ => ConvMethod::Plain,
        }
    }

    fn own_memory(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    fn alloc<T: Element>(&mut self, len: usize) -> Result<Self::Buffer<T>> {
        Ok(Box::new(Pages::zeroed(len)?))
    }

    fn view<T: Element>(buffer: &Self::Buffer<T>, range: Range<usize>) -> &[T] {
        &buffer[range]
    }

    fn view_mut<T: Element>(buffer: &mut Self::Buffer<T>, range: Range<usize>) -> &mut [T] {
        &mut buffer[range]
    }

    fn split<'a, T: Element>(
        view: Self::ViewMut<'a, T>,
        at: usize,
    ) -> (Self::ViewMut<'a, T>, Self::ViewMut<'a, T>) {
        view.split_at_mut(at)
    }

    fn zero<T: Element>(&mut self, data: &mut [T]) -> Result<()> {
        data.fill(T::zeroed());
        Ok(())
    }

    fn copy<T: Element>(&mut self, _: Stream, from: &[T], to: &mut [T]) -> Result<()> {
        self.upload(from, to)
    }

    fn upload<T: Element>(&mut self, from: &[T], to: &mut [T]) -> Result<()> {
        to.copy_from_slice(from);
        Ok(())
    }

    fn download<T: Element>(&mut self, from: &[T], to: &mut [T]) -> Result<()> {
        self.upload(from, to)
    }

    fn inlet<T: Element>(&mut self, _: usize) -> Result<()> {
        Ok(())
    }

    fn send<T: Element>(&mut self, _: &mut (), from: &[T], to: &mut [T]) -> Result<()> {
        self.upload(from, to)
    }

    fn send_samples(&mut self, _: &mut (), from: &[f32], to: &mut [F]) -> Result<()> {
        self.activate_and_round(None, from, to)
    }

    fn outlet<T: Element>(&mut self, len: usize) -> Result<Vec<T>> {
        Ok(Vec::with_capacity(len))
    }

    fn request<T: Element>(&mut self, outlet: &mut Vec<T>, from: &[T]) -> Result<()> {
        from.clone_into(outlet);
        Ok(())
    }

    fn receive<T: Element>(outlet: &mut Vec<T>) -> Result<&[T]> {
        Ok(outlet)
    }

    fn event(&mut self) -> Result<Instant> {
        Ok(Instant::now())
    }

    fn record(&mut self, _: Stream, event: &mut Instant) -> Result<()> {
        *event = Instant::now();
        Ok(())
    }

    fn wait(&mut self, _: Stream, _: &Instant) -> Result<()> {
        Ok(())
    }

    fn elapsed(&mut self, start: &Instant, end: &Instant) -> Result<Duration> {
        Ok(*end - *start)
    }

    fn conv2d_workspace_bytes(&self, op: &Conv2d) -> usize {
        self.cpu.conv2d_workspace(op) * size_of::<f32>()
    }

    fn linear_workspace_bytes(&self, op: &Linear) -> usize {
        self.cpu.linear_workspace(op) * size_of::<f32>()
    }

    fn linear_update_workspace_bytes(&self, op: &LinearUpdate) -> usize {
        self.cpu.linear_update_workspace(op) * size_of::<f32>()
    }

    fn reserve_workspace(&mut self, bytes: usize) -> Result<()> {
        self.cpu.reserve(bytes / size_of::<f32>())
    }

    fn conv2d_forward(
        &mut self,
        op: &Conv2d,
        x: &[F],
        parameters: Parameters<&[f32]>,
        y: &mut [F],
    ) -> Result<()> {
        self.cpu.conv2d_forward_as(op, x, parameters, y)
    }

    fn conv2d_input_gradient(
        &mut self,
        op: &Conv2d,
        dy: &[F],
        weight: &[f32],
        dx: &mut [F],
    ) -> Result<()> {
        self.cpu.conv2d_input_gradient_as(op, dy, weight, dx)
    }

    fn conv2d_weight_gradient(
        &mut self,
        op: &Conv2d,
        x: &[F],
        dy: &[F],
        gradients: Gradients<&mut [f32]>,
    ) -> Result<()> {
        self.cpu.conv2d_weight_gradient_as(op, x, dy, gradients)
    }

    fn linear_forward(
        &mut self,
        op: &Linear,
        x: &[F],
        parameters: Parameters<&[f32]>,
        y: &mut [F],
    ) -> Result<()> {
        self.cpu.linear_forward_as(op, x, parameters, y)
    }

    fn linear_backward(
        &mut self,
        op: &Linear,
        saved: Saved<&[F], &[f32]>,
        dy: &[F],
        dx: Option<&mut [F]>,
        gradients: Option<Gradients<&mut [f32]>>,
    ) -> Result<()> {
        self.cpu.linear_backward_as(op, saved, dy, dx, gradients)
    }

    fn linear_partial(
        &mut self,
        op: &Linear,
        x: &[F],
        parameters: Parameters<&[f32]>,
        y: &mut [f32],
    ) -> Result<()> {
        self.cpu.linear_forward_as(op, x, parameters, y)
    }

    fn linear_input_gradient(
        &mut self,
        op: &Linear,
        dz: &[F],
        weight: &[f32],
        dx: Sink<'_, Self>,
    ) -> Result<()> {
        match dx {
            Sink::Finished(dx) => self.cpu.linear_input_gradient_as(op, dz, weight, dx),
            Sink::Partial(dx) => self.cpu.linear_input_gradient_as(op, dz, weight, dx),
        }
    }

    fn linear_update(
        &mut self,
        op: &LinearUpdate,
        pace: &[f64],
        factors: Factors<&[F]>,
        layer: Trainable<&mut [f32]>,
        dx: Option<Sink<'_, Self>>,
    ) -> Result<()> {
        let (cpu, step, lr) = (&mut self.cpu, pace[0] as u64, pace[1]);
        match dx {
            Some(Sink::Finished(dx)) => {
                cpu.linear_update_as(op, step, lr, factors, layer, Some(dx))
            }
            Some(Sink::Partial(dx)) => cpu.linear_update_as(op, step, lr, factors, layer, Some(dx)),
            None => cpu.linear_update_as::<F, F>(op, step, lr, factors, layer, None),
        }
    }

    fn activation_forward(&mut self, op: Activation, x: &[F], y: &mut [F]) -> Result<()> {
        self.cpu.activation_forward_as(Some(op), x, y)
    }

    fn activation_backward(
        &mut self,
        op: Activation,
        x: &[F],
        dy: &[F],
        dx: &mut [F],
    ) -> Result<()> {
        self.cpu.activation_backward_as(op, x, dy, dx)
    }

    fn activation_gradient_at_output(
        &mut self,
        op: Activation,
        y: &[F],
        dy: &[F],
        dz: &mut [F],
    ) -> Result<()> {
        self.cpu.engine.activation_gradient_at_output(op, y, dy, dz);
        Ok(())
    }

    fn activate_and_round(
        &mut self,
        op: Option<Activation>,
        from: &[f32],
        to: &mut [F],
    ) -> Result<()> {
        self.cpu.activation_forward_as(op, from, to)
    }

    fn split_columns(&mut self, slices: Slices, from: &[F], to: &mut [F]) -> Result<()> {
        runs(slices, from.len())
            .for_each(|[joined, split]| to[split].copy_from_slice(&from[joined]));
        Ok(())
    }

    fn join_columns(&mut self, slices: Slices, from: &[F], to: &mut [F]) -> Result<()> {
        runs(slices, from.len())
            .for_each(|[joined, split]| to[joined].copy_from_slice(&from[split]));
        Ok(())
    }

    fn transpose(&mut self, shape: [usize; 2], from: &[F], to: &mut [F]) -> Result<()> {
        self.cpu.engine.transpose(shape, from, to);
        Ok(())
    }

    fn loss(
        &mut self,
        op: &Objective,
        outputs: &[F],
        labels: Labels<'_, Self>,
        gradient: Option<&mut [F]>,
        tally: &mut [f64],
    ) -> Result<()> {
        let targets = match labels {
            Labels::Classes(classes) => Targets::Classes(classes),
            Labels::Values(values) => Targets::Values(values),
        };
        let score = self.cpu.loss_as(op, outputs, targets, gradient)?;
        tally[0] += score.loss;
        tally[1] += score.correct;
        Ok(())
    }

    fn update(
        &mut self,
        op: &Optimizer,
        pace: &[f64],
        weights: &mut [f32],
        gradients: &[f32],
        state: &mut [f32],
    ) -> Result<()> {
        self.cpu.update(op, pace[0] as u64, pace[1], weights, gradients, state)
    }
}

/// Where each row of each slice lies in a matrix of `len` elements, and once that is split.
fn runs(slices: Slices, len: usize) -> impl Iterator<Item = [Range<usize>; 2]> {
    let rows = len / slices.width;
    (0..rows).flat_map(move |row| {
        (0..slices.width.div_ceil(slices.len)).map(move |slice| {
            let columns = slices.of(slice);
            [row * slices.width + columns.start, rows * columns.start + row * columns.len()]
                .map(|start| start..start + columns.len())
        })
    })
}
