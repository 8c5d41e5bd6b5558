//! `gradwire bench`: the median time of a kernel or a collective, through the public calls.
//!
//! Kernels run on every rank at once, in ordinary memory, and rank 0 reports its own times.

use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use gradwire::comm::{Communicator, Reduction};
use gradwire::ops::{Conv2d, Gemm, Gradients, Parameters};
use gradwire::train::default_threads;
use gradwire::{Cpu, Error, ErrorKind, Result};
use serde_json::{Value, json};

use crate::args::{Bench, Subject};
use crate::launch::Failure;
use crate::output::Output;

/// Untimed runs first, so that pages are mapped and the processor is at speed.
const WARM_UP: Duration = Duration::from_millis(200);
/// The timed runs take about this long, within the limits on their number.
const MEASURE: Duration = Duration::from_secs(1);
const RUNS: (u64, u64) = (9, 10_001);

pub fn run(args: &Bench, output: Output) -> Result<(), Failure> {
    let threads = args.group.threads.unwrap_or(default_threads(args.group.ranks));
    let model = match &args.subject {
        Subject::Conv { model, batch } => args.group.model(model)?.convolutions(*batch)?,
        _ => Vec::new(),
    };
    args.group.launch(|comm| {
        let (line, text) = match args.subject {
            Subject::Gemm { shape } => gemm(comm, &mut Cpu::new(threads)?, shape),
            Subject::Conv { .. } => conv(comm, &mut Cpu::new(threads)?, &model),
            Subject::AllReduce { bytes } => all_reduce(comm, bytes),
        }?;
        if comm.rank() == 0 { output.either(&line, &text) } else { Ok(()) }
    })
}

fn gemm(
    comm: &mut Communicator,
    cpu: &mut Cpu<'_>,
    [m, n, k]: [usize; 3],
) -> Result<(Value, String)> {
    let op = Gemm::builder(m, n, k).transpose_b(true).build()?;
    require(m * n > 0 && k > 0, "each size in --shape must be at least 1")?;
    check_memory(comm, m * k + n * k + m * n)?;
    let (a, b, mut c) = (Tensor::new(m * k), Tensor::new(n * k), Tensor::new(m * n));
    let ms = median_ms(comm, |_| cpu.gemm(&op, &a, &b, &mut c))?;
    Ok(kernel_summary(cpu, ms, 2.0 * (m * n) as f64 * k as f64))
}

fn conv(comm: &mut Communicator, cpu: &mut Cpu<'_>, ops: &[Conv2d]) -> Result<(Value, String)> {
    require(!ops.is_empty(), "the model has no conv2d layer; choose another --model")?;
    require(ops[0].input_len() > 0, "--batch must be at least 1")?;
    let lens =
        |op: &Conv2d| [op.input_len(), op.weight_len(), op.weight_shape()[0], op.output_len()];
    check_memory(comm, ops.iter().flat_map(lens).fold(0, |sum, len| sum.saturating_add(2 * len)))?;
    let tensors = |op| (lens(op).map(Tensor::new), lens(op).map(Tensor::new));
    let mut layers: Vec<_> = ops.iter().map(tensors).collect();

    let ms = median_ms(comm, |_| {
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
    })?;
    Ok(kernel_summary(cpu, ms, 3.0 * ops.iter().map(Conv2d::flops).sum::<f64>() - ops[0].flops()))
}

fn kernel_summary(cpu: &Cpu<'_>, ms: f64, flops: f64) -> (Value, String) {
    let (gflops, kernels, threads) =
        (flops / ms / 1e6, cpu.instruction_set().to_string(), cpu.threads());
    (
        json!({ "event": "summary", "median_ms": ms, "gflops": gflops, "kernels": kernels, "threads": threads }),
        format!("{ms:.3} ms, {gflops:.1} GFLOP/s ({kernels}, threads: {threads})"),
    )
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

/// Times `job` on all ranks together, which agree on how often to run it.
fn median_ms(
    comm: &mut Communicator,
    mut job: impl FnMut(&mut Communicator) -> Result<()>,
) -> Result<f64> {
    let mut time = |comm: &mut Communicator, runs: u64| {
        let mut times = Vec::with_capacity(runs as usize);
        for _ in 0..runs {
            let start = Instant::now();
            job(comm)?;
            times.push(start.elapsed().as_secs_f64());
        }
        times.sort_by(f64::total_cmp);
        Ok::<_, Error>(times[times.len() / 2])
    };
    let mut seconds = time(comm, 1)?;
    for (budget, least) in [(WARM_UP, 2), (MEASURE, RUNS.0)] {
        let mut runs = [((budget.as_secs_f64() / seconds) as u64).clamp(least, RUNS.1)];
        comm.broadcast(&mut runs, 0)?;
        seconds = time(comm, runs[0])?;
    }
    Ok(seconds * 1e3)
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
        let value =
            |index: usize| (index as u32).wrapping_mul(0x9e37_79b9) as i32 as f32 / i32::MAX as f32;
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
