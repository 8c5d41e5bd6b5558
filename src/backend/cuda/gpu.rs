//! The handle through which kernels run.

use std::fmt;

use super::call::Call;
use super::tensor::Format;
use super::{Buffer, Device, Stream, Tiles, split_sum};
use crate::error::ensure;
use crate::tensor::Float;
use crate::{Result, switch};

/// Runs kernels on one stream of a GPU.
///
/// Each call checks its lengths, queues its work and returns. The same call on the same kind of GPU
/// gives the same bits. Denormal `f32` numbers count as 0.
///
/// Activations and their gradients have any [`Float`] type. Weights, biases and their gradients are
/// always `f32`, and so are all sums. A product rounds weights to the activations' type as it uses
/// them, and runs on tensor cores if that is `f16` or `bf16`, or [tf32](Self::set_tf32) is on.
///
/// A `Gpu` keeps 128 KiB for each multiprocessor, and a workspace that grows to the largest call's
/// need, so make one and reuse it.
///
/// ```no_run
/// use gradwire::cuda::{Device, Gpu};
/// use gradwire::ops::Gemm;
///
/// let device = Device::open(0)?;
/// let mut gpu = Gpu::new(&device)?;
/// let (mut a, mut c) = (device.zeros::<f32>(4)?, device.zeros::<f32>(4)?);
/// gpu.stream().upload(&[1.0, 2.0, 3.0, 4.0], a.view_mut())?;
/// gpu.gemm(&Gemm::builder(2, 2, 2).build()?, a.view(), a.view(), c.view_mut())?;
/// let mut square = [0.0; 4];
/// gpu.stream().download(c.view(), &mut square)?;
/// assert_eq!(square, [7.0, 10.0, 15.0, 22.0]);
/// # Ok::<(), gradwire::Error>(())
/// ```
pub struct Gpu {
    stream: Stream,
    /// The parts of a split sum.
    partials: Buffer<f32>,
    workspace: Buffer<u8>,
    /// False once the caller has supplied the workspace.
    may_grow: bool,
    tf32: bool,
    hopper: bool,
    tiles: Tiles,
}

impl Gpu {
    /// Runs on a new stream.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_stream(device.stream()?)
    }

    /// Runs on this stream, which may be [adopted](Stream::from_raw).
    pub fn with_stream(stream: Stream) -> Result<Self> {
        let hopper = switch::is_on("GRADWIRE_HOPPER", false)? && stream.device().is_hopper();
        let mut gpu = Self::with_tiles(stream, Tiles::ByShape)?;
        gpu.set_hopper(hopper).map_err(|error| error.at("GRADWIRE_HOPPER"))?;
        Ok(gpu)
    }

    /// For checks, which the environment must not steer.
    pub(crate) fn with_tiles(stream: Stream, tiles: Tiles) -> Result<Self> {
        let device = stream.device();
        let partials = device.uninitialised(split_sum::partials_len(device))?;
        let workspace = device.uninitialised(0)?;
        Ok(Self { stream, partials, workspace, may_grow: true, tf32: false, hopper: false, tiles })
    }

    /// The stream, for copies and events between kernels.
    pub fn stream(&mut self) -> &mut Stream {
        &mut self.stream
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        self.stream.device()
    }

    /// Whether `f32` products round their operands to tf32, which has 10 bits of fraction, and run
    /// on tensor cores. It starts off, and needs compute capability 8.0.
    pub fn set_tf32(&mut self, tf32: bool) -> Result<()> {
        if tf32 {
            self.check_format(Format::Tf32)?;
        }
        self.tf32 = tf32;
        Ok(())
    }

    /// Whether `f16` and `bf16` products of matrices, those of linear layers too, take the kernel that
    /// is written for compute capability 9.0 (H100, H200). Other GPUs refuse it.
    ///
    /// **That kernel has run only in a simulator**, so it starts off, unless the environment has
    /// `GRADWIRE_HOPPER=1` and the GPU can run it. `gradwire doctor` tries it on yours. Turning it on
    /// for the first time may wait for the GPU's running kernels.
    pub fn set_hopper(&mut self, hopper: bool) -> Result<()> {
        if hopper {
            self.device().load_hopper()?;
        }
        self.hopper = hopper;
        Ok(())
    }

    /// Whether [that kernel](Self::set_hopper) is on.
    pub fn uses_hopper(&self) -> bool {
        self.hopper
    }

    /// Refuses a type that this GPU lacks, as each call would. `bf16` needs compute capability 8.0.
    pub fn supports<T: Float>(&self) -> Result<()> {
        self.check_format(Format::of::<T>())
    }

    /// Makes the workspace at least this many bytes now, so that no later call has to. Growing it
    /// waits for the work that uses the old one.
    pub fn reserve_workspace(&mut self, bytes: usize) -> Result<()> {
        let len = self.workspace.len();
        if len < bytes {
            ensure!(
                self.may_grow,
                "the workspace has {len} bytes, but this operation needs {bytes}"
            );
            // The old one goes first, since there may not be room for both.
            self.workspace = self.device().uninitialised(0)?;
            self.workspace = self.device().uninitialised(bytes)?;
        }
        Ok(())
    }

    /// Uses your workspace from now on, so that no call allocates. What it holds does not matter.
    /// A call for which it is too short is an error.
    pub fn set_workspace(&mut self, workspace: Buffer<u8>) {
        self.workspace = workspace;
        self.may_grow = false;
    }

    /// Starts an operation on activations of type `T`.
    pub(super) fn call<T: Float>(&mut self, workspace_bytes: usize) -> Result<Call<'_>> {
        self.supports::<T>()?;
        self.reserve_workspace(workspace_bytes)?;
        let precision = match Format::of::<T>() {
            Format::F32 if self.tf32 => Format::Tf32,
            format => format,
        };
        let workspace = self.workspace.view_mut().slice(..workspace_bytes)?;
        let settings = (precision, self.hopper, self.tiles);
        Call::new(&mut self.stream, settings, self.partials.view_mut(), workspace)
    }

    fn check_format(&self, format: Format) -> Result<()> {
        let (device, (major, minor)) = (self.device(), self.device().capability());
        ensure!(
            major >= 8 || matches!(format, Format::F32 | Format::F16),
            "{} needs a GPU of compute capability 8.0 or later, but GPU {} ({}) has \
             {major}.{minor}; use f32",
            format.name(),
            device.ordinal(),
            device.name()
        );
        Ok(())
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Gpu({:?})", self.stream)
    }
}
