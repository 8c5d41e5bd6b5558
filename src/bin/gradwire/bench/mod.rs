//! `gradwire bench`: the median time of a kernel or a collective, through the public calls.
//!
//! Kernels run on every rank at once, in ordinary memory, and rank 0 reports its own times.

mod all_reduce;
#[cfg(feature = "cuda")]
mod gpu;
mod timing;

use std::ops::{Deref, DerefMut};
use std::path::PathBuf;

use clap::{Args, Subcommand};
use gradwire::comm::Communicator;
use gradwire::ops::{Conv2d, Gemm, Gradients, Parameters};
use gradwire::{Cpu, Error, ErrorKind, Result};
use serde_json::{Value, json};

use crate::args::{Group, list};
use crate::launch::Failure;
use crate::output::Output;
use timing::{Effort, by_the_clock};

#[derive(Args)]
pub struct Bench {
    #[command(subcommand)]
    subject: Subject,
    #[command(flatten)]
    group: Group,
}

#[derive(Subcommand)]
enum Subject {
    /// A[M,K] times the transpose of B[N,K]
    Gemm {
        /// The product's sizes
        #[arg(long, value_name = "M,N,K", value_parser = list::<usize, 3>)]
        shape: [usize; 3],
    },
    /// Every conv layer forward and backward, but for the first one's input gradient
    Conv {
        /// A built-in model, or a model file
        #[arg(long, value_name = "NAME|FILE", default_value = "discriminator")]
        model: PathBuf,
        /// The images in each pass
        #[arg(long, value_name = "N", default_value_t = 1)]
        batch: usize,
    },
    /// A sum over all ranks, of one size or of many by each algorithm
    AllReduce(all_reduce::Sizes),
}

pub fn run(Bench { subject, group }: &Bench, output: Output) -> Result<(), Failure> {
    let work = match subject {
        Subject::Gemm { shape } => Work::gemm(*shape)?,
        Subject::Conv { model, batch } => Work::conv(group.model(model)?.convolutions(*batch)?)?,
        Subject::AllReduce(sizes) => return all_reduce::run(sizes, group, output),
    };
    group.launch(|comm| {
        let (line, text) = time(comm, group, &work)?;
        if comm.rank() == 0 { output.either(&line, &text) } else { Ok(()) }
    })
}

fn time(comm: &mut Communicator, group: &Group, work: &Work) -> Result<(Value, String)> {
    match group.device.resolve(comm)? {
        #[cfg(feature = "cuda")]
        gradwire::train::Device::Cuda(ordinal) => gpu::run(comm, ordinal, group.dtype, work),
        _ => {
            group.dtype.check_on_cpu()?;
            let threads = group.threads(comm)?;
            let cpu = &mut Cpu::new(threads)?;
            let ms = match work {
                Work::Gemm(op, shape) => gemm(comm, cpu, op, *shape),
                Work::Conv(ops) => conv(comm, cpu, ops),
            }?;
            let kernels = cpu.instruction_set().to_string();
            let details = json!({ "device": "cpu", "kernels": kernels, "threads": threads });
            Ok(work.summary(ms, details, &format!("{kernels}, threads: {threads}")))
        }
    }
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
    median_ms(comm, || cpu.gemm(op, &a, &b, &mut c))
}

fn conv(comm: &mut Communicator, cpu: &mut Cpu<'_>, ops: &[Conv2d]) -> Result<f64> {
    let lens =
        |op: &Conv2d| [op.input_len(), op.weight_len(), op.weight_shape()[0], op.output_len()];
    check_memory(comm, ops.iter().flat_map(lens).fold(0, |sum, len| sum.saturating_add(2 * len)))?;
    let tensors = |op| (lens(op).map(Tensor::new), lens(op).map(Tensor::new));
    let mut layers: Vec<_> = ops.iter().map(tensors).collect();

    median_ms(comm, || {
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

/// Times `job` by the host's clock.
fn median_ms(comm: &mut Communicator, mut job: impl FnMut() -> Result<()>) -> Result<f64> {
    Effort::FULL.median_ms(comm, |_, runs| by_the_clock(runs, &mut job))
}

fn check_memory(comm: &mut Communicator, elements: usize) -> Result<()> {
    let gib = |bytes: f64| bytes / f64::from(1 << 30);
    let needed = gib(elements as f64 * (size_of::<f32>() * comm.local_size()) as f64);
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
