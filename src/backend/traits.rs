//! What the trainer asks of a device. It is shaped for a GPU: buffers are opaque, calls only queue
//! work on a stream, events order and time that work, and the host sees data only through copies.

use std::ops::Range;
use std::time::Duration;

use crate::Result;
use crate::ops::{Activation, Conv2d, Gradients, Linear, Objective, Optimizer, Parameters, Saved};
use crate::tensor::Element;

/// A queue of work that runs in order. Two streams may overlap, unless an event orders them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stream {
    /// Copies, and every call that takes no stream.
    Compute,
    /// Collectives and the updates that follow them, beside the rest of the backward pass.
    Exchange,
}

/// A batch's targets on the device.
pub(crate) enum Labels<'a, B: Backend> {
    Classes(B::View<'a, u32>),
    Values(B::View<'a, f32>),
}

pub(crate) trait Backend: Sized + 'static {
    type Buffer<T: Element>;
    type View<'a, T: Element>: Copy;
    type ViewMut<'a, T: Element>;
    /// A point in a stream.
    type Event;

    /// The device's name, and that of the kernels it runs.
    fn describe(&self) -> (&'static str, String);
    /// The bytes that can still be allocated, if that is known.
    fn free_memory(&self) -> Option<u64>;

    /// A buffer of zeros.
    fn alloc<T: Element>(&mut self, len: usize) -> Result<Self::Buffer<T>>;
    fn view<T: Element>(buffer: &Self::Buffer<T>, range: Range<usize>) -> Self::View<'_, T>;
    fn view_mut<T: Element>(
        buffer: &mut Self::Buffer<T>,
        range: Range<usize>,
    ) -> Self::ViewMut<'_, T>;
    fn split<'a, T: Element>(
        view: Self::ViewMut<'a, T>,
        at: usize,
    ) -> (Self::ViewMut<'a, T>, Self::ViewMut<'a, T>);

    /// Queues a copy to the device. `from` may be reused as soon as this returns.
    fn upload<T: Element>(&mut self, from: &[T], to: Self::ViewMut<'_, T>) -> Result<()>;
    /// Copies to the host, and so waits for the compute stream.
    fn download<T: Element>(&mut self, from: Self::View<'_, T>, to: &mut [T]) -> Result<()>;

    fn event(&mut self) -> Result<Self::Event>;
    fn record(&mut self, stream: Stream, event: &mut Self::Event) -> Result<()>;
    /// Holds the stream's later work until the event is reached. The host does not wait.
    fn wait(&mut self, stream: Stream, event: &Self::Event) -> Result<()>;
    /// The device's time between two events, once both are reached.
    fn elapsed(&mut self, start: &Self::Event, end: &Self::Event) -> Result<Duration>;

    fn conv2d_workspace_bytes(&self, op: &Conv2d) -> usize;
    fn linear_workspace_bytes(&self, op: &Linear) -> usize;
    /// Allocates the workspace now, so that no later call has to.
    fn reserve_workspace(&mut self, bytes: usize) -> Result<()>;

    fn conv2d_forward(
        &mut self,
        op: &Conv2d,
        x: Self::View<'_, f32>,
        parameters: Parameters<Self::View<'_, f32>>,
        y: Self::ViewMut<'_, f32>,
    ) -> Result<()>;
    fn conv2d_input_gradient(
        &mut self,
        op: &Conv2d,
        dy: Self::View<'_, f32>,
        weight: Self::View<'_, f32>,
        dx: Self::ViewMut<'_, f32>,
    ) -> Result<()>;
    fn conv2d_weight_gradient(
        &mut self,
        op: &Conv2d,
        x: Self::View<'_, f32>,
        dy: Self::View<'_, f32>,
        gradients: Gradients<Self::ViewMut<'_, f32>>,
    ) -> Result<()>;
    fn linear_forward(
        &mut self,
        op: &Linear,
        x: Self::View<'_, f32>,
        parameters: Parameters<Self::View<'_, f32>>,
        y: Self::ViewMut<'_, f32>,
    ) -> Result<()>;
    fn linear_backward(
        &mut self,
        op: &Linear,
        saved: Saved<Self::View<'_, f32>>,
        dy: Self::View<'_, f32>,
        dx: Option<Self::ViewMut<'_, f32>>,
        gradients: Option<Gradients<Self::ViewMut<'_, f32>>>,
    ) -> Result<()>;
    fn activation_forward(
        &mut self,
        op: Activation,
        x: Self::View<'_, f32>,
        y: Self::ViewMut<'_, f32>,
    ) -> Result<()>;
    fn activation_backward(
        &mut self,
        op: Activation,
        x: Self::View<'_, f32>,
        dy: Self::View<'_, f32>,
        dx: Self::ViewMut<'_, f32>,
    ) -> Result<()>;
    /// Transposes each `[rows, columns]` matrix of a batch.
    fn transpose(
        &mut self,
        shape: [usize; 2],
        from: Self::View<'_, f32>,
        to: Self::ViewMut<'_, f32>,
    ) -> Result<()>;
    /// Adds the loss and the number of right answers to the two elements of `tally`.
    fn loss(
        &mut self,
        op: &Objective,
        outputs: Self::View<'_, f32>,
        labels: Labels<'_, Self>,
        gradient: Option<Self::ViewMut<'_, f32>>,
        tally: Self::ViewMut<'_, f64>,
    ) -> Result<()>;
    /// Updates weights on the exchange stream. `pace` holds the step's number and learning rate: in
    /// device memory, so that every step queues the very same work.
    fn update(
        &mut self,
        op: &Optimizer,
        pace: Self::View<'_, f64>,
        weights: Self::ViewMut<'_, f32>,
        gradients: Self::View<'_, f32>,
        state: Self::ViewMut<'_, f32>,
    ) -> Result<()>;
}
