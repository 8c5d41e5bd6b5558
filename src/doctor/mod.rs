//! Checks every kernel on this machine's own hardware.
//!
//! One list of [`Case`]s serves every back end. A [`Subject`] is what is checked: the chosen CPU
//! kernels against the portable ones, or a GPU in one type against the CPU's `f32` kernels on
//! operands that are rounded as the GPU rounds them. `gradwire doctor` and the tests both run it.
//!
//! ```
//! use gradwire::doctor::Subject;
//!
//! let mut subject = Subject::cpu(gradwire::Cpu::new(2)?)?;
//! for case in subject.cases().iter().filter(|case| case.name().starts_with("loss")) {
//!     subject.check(case)?;
//! }
//! # Ok::<(), gradwire::Error>(())
//! ```

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod job;
mod judge;
mod layers;
mod linear_update;
mod list;
mod maker;
mod memory;
mod pointwise;
mod products;
mod shards;
#[cfg(test)]
mod tests;
mod worked;

use std::fmt;

use self::job::{Arithmetic, Job};
use self::judge::{Machine, Trial};
use self::maker::Maker;
use crate::{Cpu, InstructionSet, Result};

/// Kernels to check, and the kernels that they are checked against.
pub struct Subject {
    machine: Box<dyn Machine>,
    reference: Cpu<'static>,
    arithmetic: Arithmetic,
    is_gpu: bool,
    /// Whether it is the GEMM for compute capability 9.0 that is checked.
    is_hopper: bool,
}

impl Subject {
    /// This `Cpu`'s kernels and threads, against the portable kernels on one thread.
    pub fn cpu(cpu: Cpu<'static>) -> Result<Self> {
        let reference = Cpu::with_instruction_set(1, InstructionSet::Portable)?;
        let (machine, arithmetic) = (Box::new(cpu), Arithmetic::F32);
        Ok(Self { machine, reference, arithmetic, is_gpu: false, is_hopper: false })
    }

    /// This `Cpu`'s `bf16` kernels, against the portable `f32` ones on operands that are rounded.
    pub fn cpu_bf16(cpu: Cpu<'static>) -> Result<Self> {
        Ok(Self { arithmetic: Arithmetic::named("bf16")?, ..Self::cpu(cpu)? })
    }

    /// A GPU's kernels against `reference`, in the [arithmetic](Self::arithmetic) that is named.
    /// One that the GPU lacks is an error of the kind [`Input`](crate::ErrorKind::Input).
    #[cfg(feature = "cuda")]
    pub fn gpu(
        device: &crate::cuda::Device,
        arithmetic: &str,
        reference: Cpu<'static>,
    ) -> Result<Self> {
        let arithmetic = Arithmetic::named(arithmetic)?;
        let machine = cuda::machine(device, arithmetic, false)?;
        Ok(Self { machine, reference, arithmetic, is_gpu: true, is_hopper: false })
    }

    /// As [`Self::gpu`], for the products of matrices with [the Hopper GEMM](crate::cuda::Gpu::set_hopper)
    /// on, in `f16` or `bf16`. No other subject runs that kernel, whatever the environment says.
    #[cfg(feature = "cuda")]
    pub fn hopper(
        device: &crate::cuda::Device,
        arithmetic: &str,
        reference: Cpu<'static>,
    ) -> Result<Self> {
        let arithmetic = Arithmetic::named(arithmetic)?;
        let name = arithmetic.name;
        crate::error::ensure!(
            arithmetic.dtype.size() == 2,
            "the Hopper GEMM has no {name}; check it in f16 or bf16"
        );
        let machine = cuda::machine(device, arithmetic, true)?;
        Ok(Self { machine, reference, arithmetic, is_gpu: true, is_hopper: true })
    }

    /// The type of the products' operands: `f32`, `tf32`, `f16` or `bf16`.
    pub fn arithmetic(&self) -> &str {
        self.arithmetic.name
    }

    /// The cases that apply. Later releases add to them, and may rename them.
    pub fn cases(&self) -> Vec<Case> {
        let applies = |case: &Case| {
            let has_method = if self.is_gpu { !case.winograd } else { !case.needs_gpu };
            has_method
                && (self.arithmetic == Arithmetic::F32 || case.typed)
                && (if self.is_hopper { case.of_matrices } else { !case.needs_hopper })
        };
        list::cases().into_iter().filter(applies).collect()
    }

    /// Runs a case. The error names the first element that is wrong, or the rule that was broken.
    ///
    /// Returns the largest error in an `f32` result, as a share of what rounding may cause.
    pub fn check(&mut self, case: &Case) -> Result<f64> {
        self.reference.set_winograd(false);
        self.machine.allow_winograd(case.winograd);
        let mut maker = Maker::new(&case.name, self.arithmetic, case.exact, &mut self.reference);
        let mut worst = 0.0_f64;
        self.machine.fix_tiles(case.tiles);
        for job in (case.make)(&mut maker).map_err(|error| error.at(&case.name))? {
            let share = case.trial.run(&mut *self.machine, &job);
            worst = worst.max(share.map_err(|error| error.at(&case.name))?);
        }
        Ok(worst)
    }
}

impl fmt::Debug for Subject {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = if self.is_gpu { "GPU" } else { "CPU" };
        write!(formatter, "Subject({device}, {})", self.arithmetic())
    }
}

type Make = dyn Fn(&mut Maker<'_>) -> Result<Vec<Job>> + Send + Sync;

/// One operation at one shape, on seeded data.
pub struct Case {
    name: String,
    make: Box<Make>,
    trial: Trial,
    /// Whether its data lie on a grid, on which no sum is rounded.
    exact: bool,
    large: bool,
    /// Whether the CPU has no such call.
    needs_gpu: bool,
    /// Whether it is for the CPU's Winograd method. All other convs are direct.
    winograd: bool,
    /// Whether the arithmetic changes what it runs.
    typed: bool,
    /// Whether it multiplies plain matrices, and whether it is only for the Hopper GEMM.
    of_matrices: bool,
    needs_hopper: bool,
    /// None where the shape chooses them.
    tiles: Option<TileSize>,
}

/// The tiles of a GPU's products.
#[derive(Clone, Copy)]
enum TileSize {
    Large,
    Small,
}

impl Case {
    /// The operation, and then what is special about this use of it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it is one of the few that have the sizes of real models, and take most of the time.
    pub fn is_large(&self) -> bool {
        self.large
    }
}

impl fmt::Debug for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Case({})", self.name)
    }
}
