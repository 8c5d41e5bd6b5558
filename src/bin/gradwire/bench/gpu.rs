//! Kernels on a GPU. Runs are queued back to back with an event between each two, so the times are
//! the GPU's own, and the host waits only at the end.

use std::time::Duration;

use gradwire::Result;
use gradwire::comm::Communicator;
use gradwire::cuda::{Buffer, Device, Gpu, Stream};
use gradwire::ops::{Conv2d, Gradients, Parameters};
use gradwire::tensor::{Float, bf16};
use gradwire::train::Precision;
use serde_json::{Value, json};

use super::timing::Effort;
use super::{Work, value};
use crate::output::printable;

/// The elements that are uploaded at once, so that the host need not hold a whole tensor.
pub const PIECE: usize = 1 << 20;

pub fn run(
    comm: &mut Communicator,
    ordinal: usize,
    precision: Precision,
    work: &Work,
) -> Result<(Value, String)> {
    let device = Device::open(ordinal)?;
    let mut gpu = Gpu::new(&device)?;
    gpu.set_tf32(precision == Precision::Tf32)?;
    let ms = match precision {
        Precision::Bf16 => time::<bf16>(comm, &mut gpu, work),
        _ => time::<f32>(comm, &mut gpu, work),
    }?;
    let details = json!({ "device": "cuda", "gpu": device.name(), "dtype": precision.to_string() });
    Ok(work.summary(ms, details, &format!("{}, {precision}", printable(device.name()))))
}

fn time<T: Float>(comm: &mut Communicator, gpu: &mut Gpu, work: &Work) -> Result<f64> {
    gpu.supports::<T>()?;
    match work {
        Work::Gemm(op, [m, n, k]) => {
            let (a, b) = (tensor::<T>(gpu, m * k)?, tensor(gpu, n * k)?);
            let mut c = tensor(gpu, m * n)?;
            median_ms(comm, gpu, |gpu| gpu.gemm(op, a.view(), b.view(), c.view_mut()))
        }
        Work::Conv { ops, skipped } => {
            let pair = |op| Ok((op, Tensors::<T>::new(gpu, op)?, Tensors::<T>::new(gpu, op)?));
            let mut layers = ops.iter().map(pair).collect::<Result<Vec<_>>>()?;
            median_ms(comm, gpu, |gpu| {
                for (index, (op, given, made)) in layers.iter_mut().enumerate() {
                    let (x, weight, dy) = (given.x.view(), given.weight.view(), given.y.view());
                    let parameters = Parameters::from(weight).with_bias(given.bias.view());
                    gpu.conv2d_forward(op, x, parameters, made.y.view_mut())?;
                    let gradients = Gradients::from(made.weight.view_mut());
                    gpu.conv2d_weight_gradient(
                        op,
                        x,
                        dy,
                        gradients.with_bias(made.bias.view_mut()),
                    )?;
                    if index >= *skipped {
                        gpu.conv2d_input_gradient(op, dy, weight, made.x.view_mut())?;
                    }
                }
                Ok(())
            })
        }
    }
}

/// A conv layer's tensors, or their gradients.
struct Tensors<T: Float> {
    x: Buffer<T>,
    weight: Buffer<f32>,
    bias: Buffer<f32>,
    y: Buffer<T>,
}

impl<T: Float> Tensors<T> {
    fn new(gpu: &mut Gpu, op: &Conv2d) -> Result<Self> {
        Ok(Self {
            x: tensor(gpu, op.input_len())?,
            weight: tensor(gpu, op.weight_len())?,
            bias: tensor(gpu, op.weight_shape()[0])?,
            y: tensor(gpu, op.output_len())?,
        })
    }
}

fn tensor<T: Float>(gpu: &mut Gpu, len: usize) -> Result<Buffer<T>> {
    let mut buffer = gpu.device().zeros(len)?;
    for start in (0..len).step_by(PIECE) {
        let range = start..len.min(start + PIECE);
        let piece: Vec<_> = range.clone().map(|index| T::from_f32(value(index))).collect();
        gpu.stream().upload(&piece, buffer.view_mut().slice(range)?)?;
    }
    Ok(buffer)
}

fn median_ms(
    comm: &mut Communicator,
    gpu: &mut Gpu,
    mut job: impl FnMut(&mut Gpu) -> Result<()>,
) -> Result<f64> {
    Effort::FULL.median_ms(comm, |_, runs| by_events(gpu, runs, Gpu::stream, &mut job))
}

/// The times of runs that are queued back to back, on the stream that `owner` has.
pub fn by_events<O>(
    owner: &mut O,
    runs: usize,
    stream: impl Fn(&mut O) -> &mut Stream,
    mut job: impl FnMut(&mut O) -> Result<()>,
) -> Result<Vec<Duration>> {
    let events = (0..=runs).map(|_| stream(owner).device().event());
    let mut events = events.collect::<Result<Vec<_>>>()?;
    stream(owner).record(&mut events[0])?;
    for event in &mut events[1..] {
        job(owner)?;
        stream(owner).record(event)?;
    }
    stream(owner).synchronize()?;
    events.windows(2).map(|pair| pair[1].elapsed(&pair[0])).collect()
}
