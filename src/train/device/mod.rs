//! Choosing the back end. Everything else in the trainer is written once, for any of them.

#[cfg_attr(not(feature = "cuda"), path = "no_gpu.rs")]
mod gpu;

use std::fmt;
use std::str::FromStr;

use super::{Event, Observer, default_threads};
use crate::comm::{Communicator, Reduction};
use crate::error::ensure;
use crate::nn::{Exchange, Rank};
use crate::sys::library::has_nvidia_driver;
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
    /// NVIDIA GPUs: the one of this number for rank 0, and the following ones for the other ranks.
    /// It needs the feature `cuda`.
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
    /// Activations and their gradients are `bf16`, and weights are rounded to it on use. GPUs only.
    Bf16,
}

/// What a rank does once it has a back end. A closure could not be generic over those.
pub(super) trait Work {
    type Output;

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
        if let Some(gpu) = device.open(comm, observe)? {
            return gpu::run(gpu, precision, comm, work, observe);
        }
        precision.check_on_cpu()?;
        let cpu = Cpu::new(threads.unwrap_or_else(|| default_threads(comm.size())))?;
        work.run(&mut Rank::new(cpu, comm)?, observe)
    };
    attempt().inspect_err(|error| comm.abort(error))
}

impl Device {
    /// Where this rank would run: `Cpu`, or `Cuda` with its own GPU's number. Every rank calls this.
    pub fn resolve(self, comm: &mut Communicator) -> Result<Self> {
        let gpu = self.open(comm, &mut |_| Ok(()))?;
        Ok(gpu.map_or(Self::Cpu, |gpu| Self::Cuda(gpu.ordinal())))
    }

    /// This rank's GPU, or none for the CPU.
    fn open(
        self,
        comm: &mut Communicator,
        observe: &mut Observer<'_>,
    ) -> Result<Option<gpu::Device>> {
        let opened = match self {
            Self::Cpu => return Ok(None),
            Self::Cuda(first) => {
                let opened = gpu::count().and_then(|count| {
                    check_enough(count, first, comm.size())?;
                    gpu::open(first.saturating_add(comm.rank()))
                });
                return opened.map(Some).map_err(with_way_out);
            }
            Self::Auto if !has_nvidia_driver() => return Ok(None),
            Self::Auto => match gpu::count() {
                Ok(0) => return Ok(None),
                Ok(count) => {
                    check_enough(count, 0, comm.size()).map_err(with_way_out)?;
                    gpu::open(comm.rank())
                }
                Err(error) => Err(error),
            },
        };
        // Replicas stay alike only if every rank runs the same kernels.
        let mut all_opened = [u32::from(opened.is_ok())];
        comm.all_reduce(&mut all_opened, Reduction::Min)?;
        let why = match opened {
            Ok(gpu) if all_opened == [1] => return Ok(Some(gpu)),
            Ok(_) => "another rank cannot use its GPU; --device cuda tells why".to_owned(),
            Err(error) => error.to_string(),
        };
        let warning = format!("running on the CPU, though there is an NVIDIA driver: {why}");
        observe(Event::Warning(&warning)).map(|()| None)
    }
}

/// Refuses more ranks than GPUs. A wrong number for the first is left to the opening to explain.
fn check_enough(count: usize, first: usize, ranks: usize) -> Result<()> {
    let usable = count.saturating_sub(first);
    ensure!(
        usable == 0 || ranks <= usable,
        "{ranks} ranks need a GPU each, but this host has {usable} from cuda:{first} on; use \
         --ranks {usable}"
    );
    Ok(())
}

/// Adds the cure that every failure to get a GPU has.
fn with_way_out(error: Error) -> Error {
    let message = error.to_string();
    let cure = if message.ends_with("the CPU") { " with" } else { "; or use" };
    Error::new(error.kind(), format!("{message}{cure} --device cpu"))
}

impl Precision {
    /// Refuses a type that the CPU's kernels lack.
    pub fn check_on_cpu(self) -> Result<()> {
        ensure!(
            self != Self::Bf16,
            "the CPU has no kernels for {self}; use --dtype f32, or --device cuda"
        );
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
