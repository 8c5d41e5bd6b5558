//! `gradwire bench`: the median time of a kernel or a collective, through the public calls.
//!
//! Kernels run on every rank at once, in ordinary memory, and rank 0 reports its own times.

#[cfg(feature = "cuda")]
mod gpu;

use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use gradwire::comm::{Communicator, Reduction};
use gradwire::ops::{Conv2d, Gemm, Gradients, Parameters};
use gradwire::train::Device;
use gradwire::{Cpu, Error, ErrorKind, Result};
use serde_json::{Value, json};

use crate::args::{Bench, Group, Subject};
use crate::launch::Failure;
use crate::output::Output;

/// Untimed runs first, so that pages are mapped and the processor is at speed.
const WARM_UP: Duration = Duration::from_millis(200);
/// The timed runs take about this long, within the limits on their number.
const MEASURE: Duration = Duration::from_secs(1);
const RUNS: (u64, u64) = (9, 10_001);

pub fn run(args: &Bench, output: Output) -> Result<(), Failure> {
    let group = &args.group;
    let work = match &args.subject {
        Subject::Gemm { shape } => Work::gemm(*shape)?,
        Subject::Conv { model, batch } => Work::conv(group.model(model)?.convolutions(*batch)?)?,
        Subject::AllReduce { bytes } => {
            let on_host = !matches!(group.device, Device::Cuda(_));
            require(on_host, "all-reduce runs in the host's memory; use --device cpu")?;
            group.dtype.check_on_cpu()?;
            return report(group, output, |comm| all_reduce(comm, *bytes));
        }
    };
    report(group, output, |comm| match group.device.resolve(comm)? {
        #[cfg(feature = "cuda")]
        Device::Cuda(ordinal) => gpu::run(comm, ordinal, group.dtype, &work),
        _ => {
            group.dtype.check_on_cpu()?;
            let threads = group.threads(comm)?;
            let cpu = &mut Cpu::new(threads)?;
            let ms = match &work {
                Work::Gemm(op, shape) => gemm(comm, cpu, op, *shape),
                Work::Conv(ops) => conv(comm, cpu, ops),
            }?;
            let kernels = cpu.instruction_set().to_string();
            let details = json!({ "device": "cpu", "kernels": kernels, "threads": threads });
            Ok(work.summary(ms, details, &format!("{kernels}, threads: {threads}")))
        }
    })
}

/// Runs `job` on every rank, and prints rank 0's result.
fn report(
    group: &Group,
    output: Output,
    job: impl FnOnce(&mut Communicator) -> Result<(Value, String)>,
) -> Result<(), Failure> {
    group.launch(|comm| {
        let (line, text) = job(comm)?;
        if comm.rank() == 0 { output.either(&line, &text) } else { Ok(()) }
    })
}

/// The kernels to time.
enum Work {
    Gemm(Gemm, [usize; 3]),
    Conv(Vec<Conv2d>),
}

impl Work {
    fn gemm([m, n, k]: [usize; 3]) -> Result<Self> {
        let op = Gemm::builder(m, n, k).transpose_b(true).build()?;
        require(m * n > 0 && k > 0, "each size in --shape must be at least 1")?;
        Ok(Self::Gemm(op, [m, n, k]))
    }

    fn conv(ops: Vec<Conv2d>) -> Result<Self> {
        require(!ops.is_empty(), "the model has no conv2d layer; choose another --model")?;
        require(ops[0].input_len() > 0, "--batch must be at least 1")?;
        Ok(Self::Conv(ops))
    }

    /// The result as JSON and as text, each with what it was measured on.
    fn summary(&self, ms: f64, details: Value, about: &str) -> (Value, String) {
        let flops = match self {
            Self::Gemm(_, [m, n, k]) => 2.0 * (m * n) as f64 * *k as f64,
            Self::Conv(ops) => 3.0 * ops.iter().map(Conv2d::flops).sum::<f64>() - ops[0].flops(),
        };
        let gflops = flops / ms / 1e6;
        let mut line = json!({ "event": "summary", "median_ms": ms, "gflops": gflops });
        for (key, value) in details.as_object().into_iter().flatten() {
            line[key] = value.clone();
        }
        (line, format!("{ms:.3} ms, {gflops:.1} GFLOP/s ({about})"))
    }
}

fn gemm(
    comm: &mut Communicator,
    cpu: &mut Cpu<'_>,
    op: &Gemm,
    [m, n, k]: [usize; 3],
) -> Result<f64> {
    check_memory(comm, m * k + n * k + m * n)?;
    let (a, b, mut c) = (Tensor::new(m * k), Tensor::new(n * k), Tensor::new(m * n));
    median_ms(comm, |_| cpu.gemm(op, &a, &b, &mut c))
}

fn conv(comm: &mut Communicator, cpu: &mut Cpu<'_>, ops: &[Conv2d]) -> Result<f64> {
    let lens =
        |op: &Conv2d| [op.input_len(), op.weight_len(), op.weight_shape()[0], op.output_len()];
    check_memory(comm, ops.iter().flat_map(lens).fold(0, |sum, len| sum.saturating_add(2 * len)))?;
    let tensors = |op| (lens(op).map(Tensor::new), lens(op).map(Tensor::new));
    let mut layers: Vec<_> = ops.iter().map(tensors).collect();

    median_ms(comm, |_| {
        for (index, (op, ([x, weight, bias, dy], [dx, dw, db, y]))) in
            ops.iter().zip(&mut layers).enumerate()
        {
            cpu.conv2d_forward(op, x, Parameters::new(weight).with_bias(bias), y)?;
            cpu.conv2d_weight_gradient(op, x, dy, Gradients::new(dw).with_bias(db))?;
            if index > 0 {
                cpu.conv2d_input_gradient(op, dy, weight, dx)?;
            }
        }
        Ok(())
    })
}

fn all_reduce(comm: &mut Communicator, bytes: usize) -> Result<(Value, String)> {
    require(
        bytes > 0 && bytes.is_multiple_of(size_of::<f32>()),
        "--bytes must be a multiple of 4, above 0",
    )?;
    require(comm.size() > 1, "an all-reduce needs --ranks 2 or more")?;
    let len = bytes / size_of::<f32>();
    check_memory(comm, 2 * len)?;
    let (mut shared, mut ordinary) = (comm.alloc::<f32>(len)?, vec![0.0_f32; len]);
    let shared_ms = median_ms(comm, |comm| comm.all_reduce(&mut shared, Reduction::Sum))?;
    let ordinary_ms = median_ms(comm, |comm| comm.all_reduce(&mut ordinary, Reduction::Sum))?;

    let ranks = comm.size() as f64;
    let [shared_bus, ordinary_bus] =
        [shared_ms, ordinary_ms].map(|ms| bytes as f64 / ms / 1e6 * 2.0 * (ranks - 1.0) / ranks);
    Ok((
        json!({
            "event": "summary", "median_ms": shared_ms, "bus_gb_per_s": shared_bus,
            "ordinary_median_ms": ordinary_ms, "ordinary_bus_gb_per_s": ordinary_bus,
        }),
        format!(
            "the communicator's buffers: {shared_ms:.4} ms, {shared_bus:.1} GB/s on the bus\n\
             ordinary memory: {ordinary_ms:.4} ms, {ordinary_bus:.1} GB/s on the bus"
        ),
    ))
}

/// Times `job` by the host's clock.
fn median_ms(
    comm: &mut Communicator,
    mut job: impl FnMut(&mut Communicator) -> Result<()>,
) -> Result<f64> {
    median_of_rounds(comm, |comm, runs| {
        let mut times = Vec::with_capacity(runs);
        for _ in 0..runs {
            let start = Instant::now();
            job(comm)?;
            times.push(start.elapsed());
        }
        Ok(times)
    })
}

/// Calls `round` for the times of some runs: one, then a warm-up, and then those that count. All
/// ranks agree on how many.
fn median_of_rounds(
    comm: &mut Communicator,
    mut round: impl FnMut(&mut Communicator, usize) -> Result<Vec<Duration>>,
) -> Result<f64> {
    let mut start = Instant::now();
    let mut times = round(comm, 1)?;
    for (budget, least) in [(WARM_UP, 2), (MEASURE, RUNS.0)] {
        let fit = budget.div_duration_f64(start.elapsed()) * times.len() as f64;
        let mut runs = [(fit as u64).clamp(least, RUNS.1)];
        comm.broadcast(&mut runs, 0)?;
        start = Instant::now();
        times = round(comm, runs[0] as usize)?;
    }
    times.sort();
    Ok(times[times.len() / 2].as_secs_f64() * 1e3)
}

fn check_memory(comm: &mut Communicator, elements: usize) -> Result<()> {
    let gib = |bytes: f64| bytes / f64::from(1 << 30);
    let needed = gib(elements as f64 * (size_of::<f32>() * comm.size()) as f64);
    let free = Cpu::free_memory().map_or(f64::INFINITY, |bytes| gib(bytes as f64));
    let message = format!(
        "this needs {needed:.1} GiB of memory, but only {free:.1} GiB is free; use smaller sizes"
    );
    require(needed <= free, &message)?;
    // No rank allocates until all have looked.
    comm.barrier()
}

fn require(holds: bool, message: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::new(ErrorKind::Input, message)) }
}

/// Varied values from −1 to 1. Zeros would draw less power, and so could run faster.
fn value(index: usize) -> f32 {
    (index as u32).wrapping_mul(0x9e37_79b9) as i32 as f32 / i32::MAX as f32
}

/// Varied values on the heap, from the start of a cache line, as any tensor library keeps them.
struct Tensor {
    lines: Vec<Line>,
    len: usize,
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([f32; 16]);

impl Tensor {
    fn new(len: usize) -> Self {
        let line = |line: usize| Line(std::array::from_fn(|lane| value(line * 16 + lane)));
        Self { lines: (0..len.div_ceil(16)).map(line).collect(), len }
    }
}

impl Deref for Tensor {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.lines)[..self.len]
    }
}

impl DerefMut for Tensor {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.len]
    }
}
