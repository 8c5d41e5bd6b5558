//! The CPU back end: one file for each operation, with its public call above its kernel.

// Kernels work on raw pointers, behind safe calls that check every length first.
#![allow(unsafe_code)]

mod activation;
mod add;
mod batch_norm;
mod batch_norm_statistics;
mod bf16;
mod channels;
mod column_sums;
mod conv;
mod conv_depthwise;
mod conv_dgrad;
mod conv_forward;
mod conv_wgrad;
#[cfg(feature = "train")]
mod device;
mod float_mode;
mod gemm;
mod gemm_thin;
mod isa;
#[cfg(feature = "train")]
mod layers;
mod linear;
mod linear_update;
mod linear_update_thin;
mod loss;
mod math;
mod optimizer;
mod pool;
mod pool2d;
mod product;
mod source;
#[cfg(test)]
mod tests;
mod transpose;
mod vector;
mod winograd;

use std::fmt;
use std::sync::Arc;

#[cfg(feature = "train")]
pub(crate) use self::device::Processor;
pub use self::isa::InstructionSet;
use self::isa::Isa;
use self::pool::Pool;
use self::vector::MAX_LANES;
use self::winograd::Policy;
pub(crate) use self::winograd::time_share as winograd_time_share;
use crate::error::ensure;
use crate::ops::Conv2d;
use crate::sys::memory::Pages;
use crate::{Result, switch};

/// Runs kernels on this processor.
///
/// Each call borrows its slices, checks their lengths, and returns finished. The same call with the
/// same threads and instruction set gives the same bits. Denormal numbers count as 0 inside a call,
/// and the caller's floating-point mode is left as it was.
///
/// A `Cpu` keeps its threads and a workspace that grows to the largest call's need, so make one and
/// reuse it. The lifetime is `'static` unless you lend it [a workspace](Self::with_workspace).
///
/// ```
/// use gradwire::{Cpu, ops::Activation};
///
/// let mut cpu = Cpu::new(2)?;
/// let mut y = [0.0; 2];
/// cpu.activation_forward(Activation::LeakyRelu(0.5), &[-4.0, 3.0], &mut y)?;
/// assert_eq!(y, [-2.0, 3.0]);
/// # Ok::<(), gradwire::Error>(())
/// ```
pub struct Cpu<'w> {
    engine: Engine,
    workspace: Workspace<'w>,
}

/// What a kernel runs on.
#[derive(Clone)]
struct Engine {
    isa: Isa,
    pool: Arc<Pool>,
    level_2_bytes: usize,
    winograd: Policy,
}

enum Workspace<'w> {
    Own(Pages<f32>),
    Lent(&'w mut [f32]),
}

impl Cpu<'static> {
    /// The most threads that one `Cpu` may have.
    pub const MAX_THREADS: usize = 1024;

    /// Uses this many threads, the caller's among them, and the processor's widest instruction set.
    /// The environment variable `GRADWIRE_CPU` (`avx512`, `avx2` or `portable`) caps the set.
    pub fn new(threads: usize) -> Result<Self> {
        let cap = InstructionSet::from_environment()?.unwrap_or_else(InstructionSet::native);
        Self::with_instruction_set(threads, cap)
    }

    /// Uses the widest instruction set, up to `cap`, that the processor has.
    pub fn with_instruction_set(threads: usize, cap: InstructionSet) -> Result<Self> {
        let isa = Isa::at_most(cap).with_amx(switch::is_on("GRADWIRE_AMX", true)?);
        let mut cpu = Self::with_isa(threads, isa)?;
        cpu.set_winograd(switch::is_on("GRADWIRE_WINOGRAD", true)?);
        Ok(cpu)
    }

    /// The bytes that this host, or this container, can still allocate, if the system tells.
    pub fn free_memory() -> Option<u64> {
        crate::sys::usage::available_bytes()
    }

    fn with_isa(threads: usize, isa: Isa) -> Result<Self> {
        ensure!(
            (1..=Self::MAX_THREADS).contains(&threads),
            "threads must be from 1 to {}, not {threads}",
            Self::MAX_THREADS
        );
        let pool = Arc::new(Pool::new(threads)?);
        // Few current processors have less.
        let level_2_bytes = crate::sys::caches::level_2_bytes().unwrap_or(512 << 10);
        let engine = Engine { isa, pool, level_2_bytes, winograd: Policy::WhereFaster };
        Ok(Self { engine, workspace: Workspace::Own(Pages::zeroed(0)?) })
    }
}

impl Cpu<'_> {
    /// The most threads that a call uses. Small calls use fewer.
    pub fn threads(&self) -> usize {
        self.engine.pool.threads()
    }

    /// The instruction set that the kernels use.
    pub fn instruction_set(&self) -> InstructionSet {
        self.engine.isa.set()
    }

    /// Whether `f32` convolutions of 3×3 and stride 1 use Winograd's method where it is faster, as
    /// they do unless the environment variable `GRADWIRE_WINOGRAD` is 0.
    ///
    /// A result is then within 1e-4 of the exact one in relative L2, but an element's error scales
    /// with its neighbours, and a NaN or an infinity makes NaN of a tile of up to 4×4. Such a layer
    /// also needs more [workspace](Self::conv2d_workspace).
    pub fn set_winograd(&mut self, allowed: bool) {
        self.engine.winograd = if allowed { Policy::WhereFaster } else { Policy::Never };
    }

    /// Whether [Winograd's method](Self::set_winograd) computes this convolution's passes in `f32`.
    pub fn uses_winograd(&self, op: &Conv2d) -> bool {
        self.engine.winograd.form(op).is_some()
    }

    #[cfg(feature = "train")]
    pub(crate) fn allows_winograd(&self) -> bool {
        self.engine.winograd != Policy::Never
    }

    /// The same threads with your workspace, so that no call allocates. What it holds before and
    /// after does not matter. A call for which it is too short is an error.
    ///
    /// ```
    /// use gradwire::{Cpu, ops::Gemm};
    ///
    /// let (cpu, op) = (Cpu::new(1)?, Gemm::builder(1, 1, 1).build()?);
    /// let mut workspace = vec![0.0; cpu.gemm_workspace(&op)];
    /// let mut c = [0.0];
    /// cpu.with_workspace(&mut workspace).gemm(&op, &[2.0], &[3.0], &mut c)?;
    /// assert_eq!(c, [6.0]);
    /// # Ok::<(), gradwire::Error>(())
    /// ```
    pub fn with_workspace<'w>(&self, workspace: &'w mut [f32]) -> Cpu<'w> {
        Cpu { engine: self.engine.clone(), workspace: Workspace::Lent(workspace) }
    }

    /// The length of a workspace: room to align it, each thread's scratch, and an operation's own.
    fn workspace_len(&self, extra: usize) -> usize {
        MAX_LANES + self.threads() * product::SCRATCH_LEN + extra
    }

    /// Makes sure that the workspace has at least this length.
    fn reserve(&mut self, len: usize) -> Result<()> {
        match &mut self.workspace {
            Workspace::Own(pages) if pages.len() < len => *pages = Pages::zeroed(len)?,
            Workspace::Own(_) => {}
            Workspace::Lent(lent) => ensure!(
                lent.len() >= len,
                "the workspace has {} elements, but this operation needs {len}",
                lent.len()
            ),
        }
        Ok(())
    }

    /// The engine, the threads' scratch, and `extra` elements for the operation itself.
    fn prepare(&mut self, extra: usize) -> Result<(&Engine, &mut [f32], &mut [f32])> {
        self.reserve(self.workspace_len(extra))?;
        let scratch_len = self.threads() * product::SCRATCH_LEN;
        let all: &mut [f32] = match &mut self.workspace {
            Workspace::Own(pages) => pages,
            Workspace::Lent(lent) => lent,
        };
        let skip = (all.as_ptr().addr() / size_of::<f32>()).wrapping_neg() % MAX_LANES;
        let (scratch, rest) = all[skip..].split_at_mut(scratch_len);
        Ok((&self.engine, scratch, &mut rest[..extra]))
    }
}

impl fmt::Debug for Cpu<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Cpu({} threads, {})", self.threads(), self.instruction_set())
    }
}

impl Engine {
    /// The threads worth using for one pass over this many elements.
    fn stream_parts(&self, elements: usize) -> usize {
        /// About 5 µs of work from cache, which is several times the cost of starting a thread.
        const GRAIN: usize = 32 << 10;
        self.pool.parts(elements, GRAIN)
    }
}
