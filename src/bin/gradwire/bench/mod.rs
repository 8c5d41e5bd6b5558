//! `gradwire bench`: the median time of a kernel or a collective, through the public calls.
//!
//! Kernels run on every rank at once, in ordinary memory, and rank 0 reports its own times.

mod all_reduce;
mod cpu;
#[cfg(feature = "cuda")]
mod gpu;
mod timing;

use std::path::PathBuf;

use clap::{Args, Subcommand};
use gradwire::comm::Communicator;
use gradwire::ops::{Conv2d, Gemm};
use gradwire::{Error, ErrorKind, Result};
use serde_json::{Value, json};

use crate::args::{Group, list};
use crate::launch::Failure;
use crate::output::Output;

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
        /// Time the first layer's input gradient too
        #[arg(long)]
        input_gradient: bool,
    },
    /// A sum over all ranks, of one size or of many by each algorithm
    AllReduce(all_reduce::Sizes),
}

pub fn run(Bench { subject, group }: &Bench, output: Output) -> Result<(), Failure> {
    let work = match subject {
        Subject::Gemm { shape } => Work::gemm(*shape)?,
        Subject::Conv { model, batch, input_gradient } => {
            Work::conv(group.model(model)?.convolutions(*batch)?, *input_gradient)?
        }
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
        _ => cpu::run(comm, group, work),
    }
}

/// The kernels to time.
enum Work {
    Gemm(Gemm, [usize; 3]),
    Conv {
        ops: Vec<Conv2d>,
        /// The first layers, whose input gradient is left out.
        skipped: usize,
    },
}

impl Work {
    fn gemm([m, n, k]: [usize; 3]) -> Result<Self> {
        let op = Gemm::builder(m, n, k).transpose_b(true).build()?;
        require(m * n > 0 && k > 0, "each size in --shape must be at least 1")?;
        Ok(Self::Gemm(op, [m, n, k]))
    }

    fn conv(ops: Vec<Conv2d>, input_gradient: bool) -> Result<Self> {
        require(!ops.is_empty(), "the model has no conv2d layer; choose another --model")?;
        require(ops[0].input_len() > 0, "--batch must be at least 1")?;
        Ok(Self::Conv { ops, skipped: usize::from(!input_gradient) })
    }

    /// The result as JSON and as text, each with what it was measured on.
    fn summary(&self, ms: f64, details: Value, about: &str) -> (Value, String) {
        let flops = match self {
            Self::Gemm(_, [m, n, k]) => 2.0 * (m * n) as f64 * *k as f64,
            Self::Conv { ops, skipped } => {
                3.0 * ops.iter().map(Conv2d::flops).sum::<f64>() - *skipped as f64 * ops[0].flops()
            }
        };
        let gflops = flops / ms / 1e6;
        let mut line = json!({ "event": "summary", "median_ms": ms, "gflops": gflops });
        for (key, value) in details.as_object().into_iter().flatten() {
            line[key] = value.clone();
        }
        (line, format!("{ms:.3} ms, {gflops:.1} GFLOP/s ({about})"))
    }
}

fn require(holds: bool, message: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::new(ErrorKind::Input, message)) }
}

/// Varied values from −1 to 1. Zeros would draw less power, and so could run faster.
fn value(index: usize) -> f32 {
    (index as u32).wrapping_mul(0x9e37_79b9) as i32 as f32 / i32::MAX as f32
}
