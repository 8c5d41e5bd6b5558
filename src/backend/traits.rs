//! What the trainer asks of a device. It is shaped for a GPU: buffers are opaque, calls only queue
//! work on a stream, events order and time that work, and the host sees data only through copies.

use std::ops::Range;
use std::time::Duration;

use crate::Result;
use crate::ops::{
    Activation, Conv2d, Factors, Gradients, Linear, LinearUpdate, Objective, Optimizer, Parameters,
    Saved, Slices, Trainable,
};
use crate::tensor::{Element, Float};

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

/// Where a product goes.
pub(crate) enum Sink<'a, B: Backend> {
    Finished(B::ViewMut<'a, B::Float>),
    /// One rank's term of a sum, which is not rounded until all are added.
    Partial(B::ViewMut<'a, f32>),
}

/// What makes a device's convolutions faster, where a user can turn that off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ConvMethod {
    Plain,
    Winograd,
    Amx,
}

/// What a run is on.
pub(crate) struct Description {
    /// As `--device` spells it.
    pub device: &'static str,
    pub kernels: String,
    /// A GPU's product name.
    pub gpu: Option<String>,
}

pub(crate) trait Backend: Sized + 'static {
    /// The steps that the host queues beyond the one whose results it reads, so that the device
    /// always has work while the host waits.
    const LEAD: usize;
    /// The most elements in a conv's input or output.
    const MOST_CONV_LEN: usize;

    /// The type of activations and their gradients. Parameters are always `f32`.
    type Float: Float;
    type Buffer<T: Element>;
    type View<'a, T: Element>: Copy;
    type ViewMut<'a, T: Element>;
    /// A point in a stream.
    type Event;
    /// A way for each step's data to reach the device, beside the work that is already queued.
    type Inlet<T: Element>;
    /// A queue of up to `LEAD + 1` results on their way to the host.
    type Outlet<T: Element>;

    fn describe(&self) -> Description;
    /// Whether products run on a CPU's own `bf16` instructions, which round unlike its others.
    fn multiplies_pairs(&self) -> bool {
        false
    }
    fn conv_method(&self) -> ConvMethod {
        ConvMethod::Plain
    }
    /// The free bytes of the device's own memory, or none if its buffers are in the host's.
    fn own_memory(&self) -> Result<Option<u64>>;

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

    fn zero<T: Element>(&mut self, data: Self::ViewMut<'_, T>) -> Result<()>;
    fn copy<T: Element>(
        &mut self,
        stream: Stream,
        from: Self::View<'_, T>,
        to: Self::ViewMut<'_, T>,
    ) -> Result<()>;
    /// Copies to the device, and may wait for the compute stream. Steps use [`Self::send`].
    fn upload<T: Element>(&mut self, from: &[T], to: Self::ViewMut<'_, T>) -> Result<()>;
    /// Copies to the host, and so waits for the compute stream.
    fn download<T: Element>(&mut self, from: Self::View<'_, T>, to: &mut [T]) -> Result<()>;

    /// For up to `len` elements at a time. With [its own memory](Self::own_memory), a device holds
    /// that many there, and `LEAD + 1` times as many on the host.
    fn inlet<T: Element>(&mut self, len: usize) -> Result<Self::Inlet<T>>;
    /// Queues a copy to the device. `from` may be reused as soon as this returns.
    fn send<T: Element>(
        &mut self,
        inlet: &mut Self::Inlet<T>,
        from: &[T],
        to: Self::ViewMut<'_, T>,
    ) -> Result<()>;
    /// [`Self::send`], rounding to the type of activations.
    fn send_samples(
        &mut self,
        inlet: &mut Self::Inlet<f32>,
        from: &[f32],
        to: Self::ViewMut<'_, Self::Float>,
    ) -> Result<()>;

    /// For results of up to `len` elements.
    fn outlet<T: Element>(&mut self, len: usize) -> Result<Self::Outlet<T>>;
    /// Queues a copy to the host.
    fn request<T: Element>(
        &mut self,
        outlet: &mut Self::Outlet<T>,
        from: Self::View<'_, T>,
    ) -> Result<()>;
    /// Waits for the oldest request that has not been received, and for nothing queued after it.
    fn receive<T: Element>(outlet: &mut Self::Outlet<T>) -> Result<&[T]>;

    /// Says whether the compute stream's work from here on is such as later steps queue again. A GPU
    /// then gathers it into graphs, and queues each at once. Results and their order do not change.
    fn set_recurring(&mut self, _recurs: bool) -> Result<()> {
        Ok(())
    }

    fn event(&mut self) -> Result<Self::Event>;
    fn record(&mut self, stream: Stream, event: &mut Self::Event) -> Result<()>;
    /// Holds the stream's later work until the event is reached. The host does not wait.
    fn wait(&mut self, stream: Stream, event: &Self::Event) -> Result<()>;
    /// Waits for `end`, and gives the device's time since the earlier event `start`.
    fn elapsed(&mut self, start: &Self::Event, end: &Self::Event) -> Result<Duration>;

    /// Enough for this operation, and for the same one over a smaller batch.
    fn conv2d_workspace_bytes(&self, op: &Conv2d) -> usize;
    fn linear_workspace_bytes(&self, op: &Linear) -> usize;
    fn linear_update_workspace_bytes(&self, op: &LinearUpdate) -> usize;
    /// Allocates the workspace now, so that no later call has to.
    fn reserve_workspace(&mut self, bytes: usize) -> Result<()>;

    fn conv2d_forward(
        &mut self,
        op: &Conv2d,
        x: Self::View<'_, Self::Float>,
        parameters: Parameters<Self::View<'_, f32>>,
        y: Self::ViewMut<'_, Self::Float>,
    ) -> Result<()>;
    fn conv2d_input_gradient(
        &mut self,
        op: &Conv2d,
        dy: Self::View<'_, Self::Float>,
        weight: Self::View<'_, f32>,
        dx: Self::ViewMut<'_, Self::Float>,
    ) -> Result<()>;
    fn conv2d_weight_gradient(
        &mut self,
        op: &Conv2d,
        x: Self::View<'_, Self::Float>,
        dy: Self::View<'_, Self::Float>,
        gradients: Gradients<Self::ViewMut<'_, f32>>,
    ) -> Result<()>;
    fn linear_forward(
        &mut self,
        op: &Linear,
        x: Self::View<'_, Self::Float>,
        parameters: Parameters<Self::View<'_, f32>>,
        y: Self::ViewMut<'_, Self::Float>,
    ) -> Result<()>;
    fn linear_backward(
        &mut self,
        op: &Linear,
        saved: Saved<Self::View<'_, Self::Float>, Self::View<'_, f32>>,
        dy: Self::View<'_, Self::Float>,
        dx: Option<Self::ViewMut<'_, Self::Float>>,
        gradients: Option<Gradients<Self::ViewMut<'_, f32>>>,
    ) -> Result<()>;
    /// [`Self::linear_forward`] over some of a layer's inputs, with no activation.
    fn linear_partial(
        &mut self,
        op: &Linear,
        x: Self::View<'_, Self::Float>,
        parameters: Parameters<Self::View<'_, f32>>,
        y: Self::ViewMut<'_, f32>,
    ) -> Result<()>;
    /// `dz · weight`, for a layer with no activation.
    fn linear_input_gradient(
        &mut self,
        op: &Linear,
        dz: Self::View<'_, Self::Float>,
        weight: Self::View<'_, f32>,
        dx: Sink<'_, Self>,
    ) -> Result<()>;
    /// Runs on the compute stream, since the backward pass waits for `dx`. `pace` is as for
    /// [`Self::update`].
    fn linear_update(
        &mut self,
        op: &LinearUpdate,
        pace: Self::View<'_, f64>,
        factors: Factors<Self::View<'_, Self::Float>>,
        layer: Trainable<Self::ViewMut<'_, f32>>,
        dx: Option<Sink<'_, Self>>,
    ) -> Result<()>;
    fn activation_forward(
        &mut self,
        op: Activation,
        x: Self::View<'_, Self::Float>,
        y: Self::ViewMut<'_, Self::Float>,
    ) -> Result<()>;
    fn activation_backward(
        &mut self,
        op: Activation,
        x: Self::View<'_, Self::Float>,
        dy: Self::View<'_, Self::Float>,
        dx: Self::ViewMut<'_, Self::Float>,
    ) -> Result<()>;
    /// For an activation whose [output tells its gradient](Activation::output_tells_gradient).
    fn activation_gradient_at_output(
        &mut self,
        op: Activation,
        y: Self::View<'_, Self::Float>,
        dy: Self::View<'_, Self::Float>,
        dz: Self::ViewMut<'_, Self::Float>,
    ) -> Result<()>;
    /// Finishes a sum of partial products.
    fn activate_and_round(
        &mut self,
        op: Option<Activation>,
        from: Self::View<'_, f32>,
        to: Self::ViewMut<'_, Self::Float>,
    ) -> Result<()>;
    /// Lays each slice of a matrix's columns out as a matrix of its own, end to end.
    fn split_columns(
        &mut self,
        slices: Slices,
        from: Self::View<'_, Self::Float>,
        to: Self::ViewMut<'_, Self::Float>,
    ) -> Result<()>;
    /// Undoes [`Self::split_columns`].
    fn join_columns(
        &mut self,
        slices: Slices,
        from: Self::View<'_, Self::Float>,
        to: Self::ViewMut<'_, Self::Float>,
    ) -> Result<()>;
    /// Transposes each `[rows, columns]` matrix of a batch.
    fn transpose(
        &mut self,
        shape: [usize; 2],
        from: Self::View<'_, Self::Float>,
        to: Self::ViewMut<'_, Self::Float>,
    ) -> Result<()>;
    /// Adds the loss and the number of right answers to the two elements of `tally`.
    fn loss(
        &mut self,
        op: &Objective,
        outputs: Self::View<'_, Self::Float>,
        labels: Labels<'_, Self>,
        gradient: Option<Self::ViewMut<'_, Self::Float>>,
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
