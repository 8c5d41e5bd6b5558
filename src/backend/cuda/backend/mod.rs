//! A GPU as a [`Backend`], whose activations have the type `F`.

mod layers;
mod ports;

use std::marker::PhantomData;
use std::ops::Range;
use std::time::Duration;

use self::ports::{DEPTH, Inlet, Outlet};
use super::optimizer;
use crate::backend::{self, Backend, Description, Labels, Sink};
use crate::cuda::{Buffer, Device, Event, Gpu, Stream, Targets, Update, View, ViewMut};
use crate::ops::{
    Activation, Conv2d, Factors, Gradients, Linear, LinearUpdate, Objective, Optimizer, Parameters,
    Saved, Slices, Trainable,
};
use crate::tensor::{Element, Float};
use crate::{Result, switch};

/// Why a slice cannot fail.
const IN_BOUNDS: &str = "the trainer's ranges lie within the buffers that it made for them";

pub(crate) struct Cuda<F> {
    /// On the compute stream.
    gpu: Gpu,
    exchange: Stream,
    upload: Stream,
    graphs: bool,
    activations: PhantomData<F>,
}

impl<F: Float> Cuda<F> {
    /// Refuses arithmetic that the GPU lacks.
    pub fn new(device: &Device, tf32: bool) -> Result<Self> {
        let mut gpu = Gpu::new(device)?;
        gpu.supports::<F>()?;
        gpu.set_tf32(tf32)?;
        let (exchange, upload) = (device.stream()?, device.stream()?);
        let graphs = switch::is_on("GRADWIRE_GRAPHS", true)?;
        Ok(Self { gpu, exchange, upload, graphs, activations: PhantomData })
    }

    pub fn device(&self) -> &Device {
        self.gpu.device()
    }

    pub fn stream(&mut self, stream: backend::Stream) -> &mut Stream {
        match stream {
            backend::Stream::Compute => self.gpu.stream(),
            backend::Stream::Exchange => &mut self.exchange,
        }
    }
}

impl<F: Float> Backend for Cuda<F> {
    const LEAD: usize = DEPTH - 1;
    const MOST_CONV_LEN: usize = super::tensor::MOST;

    type Float = F;
    type Buffer<T: Element> = Buffer<T>;
    type View<'a, T: Element> = View<'a, T>;
    type ViewMut<'a, T: Element> = ViewMut<'a, T>;
    type Event = Event;
    type Inlet<T: Element> = Inlet<T>;
    type Outlet<T: Element> = Outlet<T>;

    fn describe(&self) -> Description {
        let device = self.gpu.device();
        let ((major, minor), gpu) = (device.capability(), Some(device.name().to_owned()));
        let specific = if self.gpu.uses_hopper() && size_of::<F>() == 2 { "a" } else { "" };
        Description { device: "cuda", kernels: format!("sm_{major}{minor}{specific}"), gpu }
    }

    fn own_memory(&self) -> Result<Option<u64>> {
        Ok(Some(self.gpu.device().memory()?.free))
    }

    fn alloc<T: Element>(&mut self, len: usize) -> Result<Buffer<T>> {
        self.gpu.device().zeros(len)
    }

    fn view<T: Element>(buffer: &Buffer<T>, range: Range<usize>) -> View<'_, T> {
        buffer.view().slice(range).expect(IN_BOUNDS)
    }

    fn view_mut<T: Element>(buffer: &mut Buffer<T>, range: Range<usize>) -> ViewMut<'_, T> {
        buffer.view_mut().slice(range).expect(IN_BOUNDS)
    }

    fn split<'a, T: Element>(
        view: Self::ViewMut<'a, T>,
        at: usize,
    ) -> (Self::ViewMut<'a, T>, Self::ViewMut<'a, T>) {
        view.split_at(at).expect(IN_BOUNDS)
    }

    fn zero<T: Element>(&mut self, data: ViewMut<'_, T>) -> Result<()> {
        self.gpu.stream().zero(data)
    }

    fn copy<T: Element>(
        &mut self,
        stream: backend::Stream,
        from: View<'_, T>,
        to: ViewMut<'_, T>,
    ) -> Result<()> {
        self.stream(stream).copy(from, to)
    }

    fn upload<T: Element>(&mut self, from: &[T], to: ViewMut<'_, T>) -> Result<()> {
        self.gpu.stream().upload(from, to)
    }

    fn download<T: Element>(&mut self, from: View<'_, T>, to: &mut [T]) -> Result<()> {
        self.gpu.stream().download(from, to)
    }

    fn inlet<T: Element>(&mut self, len: usize) -> Result<Inlet<T>> {
        Inlet::new(self.gpu.device(), len)
    }

    fn send<T: Element>(
        &mut self,
        inlet: &mut Inlet<T>,
        from: &[T],
        to: ViewMut<'_, T>,
    ) -> Result<()> {
        inlet.pass(from, &mut self.upload, &mut self.gpu, |gpu, it| gpu.stream().copy(it, to))
    }

    fn send_samples(
        &mut self,
        inlet: &mut Inlet<f32>,
        from: &[f32],
        to: ViewMut<'_, F>,
    ) -> Result<()> {
        inlet.pass(from, &mut self.upload, &mut self.gpu, |gpu, it| gpu.convert(it, to))
    }

    fn outlet<T: Element>(&mut self, len: usize) -> Result<Outlet<T>> {
        Outlet::new(self.gpu.device(), len)
    }

    fn request<T: Element>(&mut self, outlet: &mut Outlet<T>, from: View<'_, T>) -> Result<()> {
        outlet.request(self.gpu.stream(), from)
    }

    fn receive<T: Element>(outlet: &mut Outlet<T>) -> Result<&[T]> {
        outlet.receive()
    }

    fn set_recurring(&mut self, recurs: bool) -> Result<()> {
        self.gpu.stream().set_holding(recurs && self.graphs).map(drop)
    }

    fn event(&mut self) -> Result<Event> {
        self.gpu.device().event()
    }

    fn record(&mut self, stream: backend::Stream, event: &mut Event) -> Result<()> {
        self.stream(stream).record(event)
    }

    fn wait(&mut self, stream: backend::Stream, event: &Event) -> Result<()> {
        self.stream(stream).wait(event)
    }

    fn elapsed(&mut self, start: &Event, end: &Event) -> Result<Duration> {
        end.elapsed(start)
    }

    fn conv2d_workspace_bytes(&self, op: &Conv2d) -> usize {
        self.gpu.conv2d_workspace::<F>(op)
    }

    fn linear_workspace_bytes(&self, op: &Linear) -> usize {
        self.gpu.linear_workspace::<F>(op)
    }

    fn linear_update_workspace_bytes(&self, op: &LinearUpdate) -> usize {
        self.gpu.linear_update_workspace::<F>(op)
    }

    fn reserve_workspace(&mut self, bytes: usize) -> Result<()> {
        self.gpu.reserve_workspace(bytes)
    }

    fn conv2d_forward(
        &mut self,
        op: &Conv2d,
        x: View<'_, F>,
        parameters: Parameters<View<'_, f32>>,
        y: ViewMut<'_, F>,
    ) -> Result<()> {
        self.gpu.conv2d_forward(op, x, parameters, y)
    }

    fn conv2d_input_gradient(
        &mut self,
        op: &Conv2d,
        dy: View<'_, F>,
        weight: View<'_, f32>,
        dx: ViewMut<'_, F>,
    ) -> Result<()> {
        self.gpu.conv2d_input_gradient(op, dy, weight, dx)
    }

    fn conv2d_weight_gradient(
        &mut self,
        op: &Conv2d,
        x: View<'_, F>,
        dy: View<'_, F>,
        gradients: Gradients<ViewMut<'_, f32>>,
    ) -> Result<()> {
        self.gpu.conv2d_weight_gradient(op, x, dy, gradients)
    }

    fn linear_forward(
        &mut self,
        op: &Linear,
        x: View<'_, F>,
        parameters: Parameters<View<'_, f32>>,
        y: ViewMut<'_, F>,
    ) -> Result<()> {
        self.gpu.linear_forward(op, x, parameters, y)
    }

    fn linear_backward(
        &mut self,
        op: &Linear,
        saved: Saved<View<'_, F>, View<'_, f32>>,
        dy: View<'_, F>,
        dx: Option<ViewMut<'_, F>>,
        gradients: Option<Gradients<ViewMut<'_, f32>>>,
    ) -> Result<()> {
        self.gpu.linear_backward(op, saved, dy, dx, gradients)
    }

    fn linear_partial(
        &mut self,
        op: &Linear,
        x: View<'_, F>,
        parameters: Parameters<View<'_, f32>>,
        y: ViewMut<'_, f32>,
    ) -> Result<()> {
        self.gpu.linear_forward_as(op, x, parameters, y)
    }

    fn linear_input_gradient(
        &mut self,
        op: &Linear,
        dz: View<'_, F>,
        weight: View<'_, f32>,
        dx: Sink<'_, Self>,
    ) -> Result<()> {
        match dx {
            Sink::Finished(dx) => self.gpu.linear_input_gradient(op, dz, weight, dx),
            Sink::Partial(dx) => self.gpu.linear_input_gradient(op, dz, weight, dx),
        }
    }

    fn linear_update(
        &mut self,
        op: &LinearUpdate,
        pace: View<'_, f64>,
        factors: Factors<View<'_, F>>,
        layer: Trainable<ViewMut<'_, f32>>,
        dx: Option<Sink<'_, Self>>,
    ) -> Result<()> {
        let gpu = &mut self.gpu;
        match dx {
            None => gpu.linear_update(op, pace, factors, layer, None),
            Some(Sink::Finished(dx)) => gpu.linear_update(op, pace, factors, layer, Some(dx)),
            Some(Sink::Partial(dx)) => gpu.linear_update_as(op, pace, factors, layer, Some(dx)),
        }
    }

    fn activation_forward(
        &mut self,
        op: Activation,
        x: View<'_, F>,
        y: ViewMut<'_, F>,
    ) -> Result<()> {
        self.gpu.activation_forward(op, x, y)
    }

    fn activation_backward(
        &mut self,
        op: Activation,
        x: View<'_, F>,
        dy: View<'_, F>,
        dx: ViewMut<'_, F>,
    ) -> Result<()> {
        self.gpu.activation_backward(op, x, dy, dx)
    }

    fn activation_gradient_at_output(
        &mut self,
        op: Activation,
        y: View<'_, F>,
        dy: View<'_, F>,
        dz: ViewMut<'_, F>,
    ) -> Result<()> {
        self.gpu.activation_gradient_at_output(op, y, dy, dz)
    }

    fn activate_and_round(
        &mut self,
        op: Option<Activation>,
        from: View<'_, f32>,
        to: ViewMut<'_, F>,
    ) -> Result<()> {
        self.gpu.activate_and_round(op, from, to)
    }

    fn split_columns(
        &mut self,
        slices: Slices,
        from: View<'_, F>,
        to: ViewMut<'_, F>,
    ) -> Result<()> {
        self.gpu.split_columns(slices, from, to)
    }

    fn join_columns(
        &mut self,
        slices: Slices,
        from: View<'_, F>,
        to: ViewMut<'_, F>,
    ) -> Result<()> {
        self.gpu.join_columns(slices, from, to)
    }

    fn transpose(
        &mut self,
        shape: [usize; 2],
        from: View<'_, F>,
        to: ViewMut<'_, F>,
    ) -> Result<()> {
        self.gpu.transpose(shape, from, to)
    }

    fn loss(
        &mut self,
        op: &Objective,
        outputs: View<'_, F>,
        labels: Labels<'_, Self>,
        gradient: Option<ViewMut<'_, F>>,
        tally: ViewMut<'_, f64>,
    ) -> Result<()> {
        let targets = match labels {
            Labels::Classes(classes) => Targets::Classes(classes),
            Labels::Values(values) => Targets::Values(values),
        };
        self.gpu.loss(op, outputs, targets, gradient, tally)
    }

    fn update(
        &mut self,
        op: &Optimizer,
        pace: View<'_, f64>,
        weights: ViewMut<'_, f32>,
        gradients: View<'_, f32>,
        state: ViewMut<'_, f32>,
    ) -> Result<()> {
        optimizer::queue(&mut self.exchange, op, pace, [Update::new(weights, gradients, state)])
    }
}
