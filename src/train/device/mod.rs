//! Choosing the back end. Everything else in the trainer is written once, for any of them.

#[cfg_attr(not(feature = "cuda"), path = "no_gpu.rs")]
mod gpu;
mod seat;

use std::fmt;
use std::str::FromStr;

use super::terms::Terms;
use super::{Observer, fair_threads};
use crate::backend::cpu::Processor;
use crate::comm::Communicator;
use crate::nn::{Exchange, Rank};
use crate::tensor::bf16;
use crate::{Cpu, Error, Result};

/// Where a model runs. It parses and displays as `--device` spells it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// `Cuda(0)` where that is built in and a GPU is present, and otherwise the CPU. Passing over a
    /// GPU that cannot be used gives a warning.
    Auto,
    /// This host's processor.
    #[default]
    Cpu,
    /// NVIDIA GPUs: the one of this number for each host's first rank, and the following ones for
    /// its other ranks. A rank that sees only one GPU takes that. Two ranks on one GPU are refused,
    /// unless the variable `GRADWIRE_SHARE_GPU` is 1. It needs the feature `cuda`.
    Cuda(usize),
}

/// A model's arithmetic. Weights, their gradients, the optimizer's state and all sums are `f32` in
/// each. It parses and displays as `--dtype` spells it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Everything is `f32`.
    #[default]
    F32,
    /// A GPU rounds the operands of products to 10 bits of mantissa. On the CPU this is `F32`.
    Tf32,
    /// Activations and their gradients are `bf16`, and weights are rounded to it on use.
    Bf16,
}

/// What a rank does once it has a back end. A closure could not be generic over those.
pub(super) trait Work {
    type Output;

    /// What every rank must have been asked alike.
    fn terms(&self) -> Result<Terms>;

    fn run<B: Exchange>(
        self,
        rank: &mut Rank<'_, B>,
        observe: &mut Observer<'_>,
    ) -> Result<Self::Output>;
}

/// Runs `work` on this rank's device, and aborts `comm` if it fails.
pub(super) fn run<W: Work>(
    device: Device,
    precision: Precision,
    threads: Option<usize>,
    comm: &mut Communicator,
    work: W,
    observe: &mut Observer<'_>,
) -> Result<W::Output> {
    let attempt = || {
        let mut terms = work.terms()?;
        terms.add("--device", device.kind());
        terms.add("--dtype", precision);
        terms.add("--transport", comm.asked_transport());
        terms.agree(comm)?;
        if let Some(gpu) = seat::open(device, comm, observe)? {
            return gpu::run(gpu, precision, comm, work, observe);
        }
        let fair = fair_threads(comm)?;
        let cpu = Cpu::new(threads.unwrap_or(fair))?;
        match precision {
            Precision::F32 | Precision::Tf32 => {
                work.run(&mut Rank::new(Processor::<f32>::new(cpu), comm)?, observe)
            }
            Precision::Bf16 => {
                work.run(&mut Rank::new(Processor::<bf16>::new(cpu), comm)?, observe)
            }
        }
    };
    attempt().inspect_err(|error| comm.abort(error))
}

impl Device {
    /// Where this rank would run: `Cpu`, or `Cuda` with its own GPU's number. Every rank calls this.
    pub fn resolve(self, comm: &mut Communicator) -> Result<Self> {
        let gpu = seat::open(self, comm, &mut |_| Ok(()))?;
        Ok(gpu.map_or(Self::Cpu, |gpu| Self::Cuda(gpu.ordinal())))
    }

    /// Without its number, which may differ between hosts.
    fn kind(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Cpu => "cpu",
            Self::Cuda(_) => "cuda",
        }
    }
}

impl Precision {
    /// Always succeeds, since the CPU's kernels have every type.
    pub fn check_on_cpu(self) -> Result<()> {
        Ok(())
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbered = || text.strip_prefix("cuda:")?.parse().ok().map(Self::Cuda);
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => numbered().ok_or_else(|| {
                Error::input(format!("there is no device {text:?}; use auto, cpu, cuda or cuda:N"))
            }),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => formatter.pad("auto"),
            Self::Cpu => formatter.pad("cpu"),
            Self::Cuda(number) => formatter.pad(&format!("cuda:{number}")),
        }
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known =
            [Self::F32, Self::Tf32, Self::Bf16].into_iter().find(|it| it.to_string() == text);
        known.ok_or_else(|| {
            Error::input(format!("there is no dtype {text:?}; use f32, tf32 or bf16"))
        })
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::F32 => "f32",
            Self::Tf32 => "tf32",
            Self::Bf16 => "bf16",
        })
    }
}
