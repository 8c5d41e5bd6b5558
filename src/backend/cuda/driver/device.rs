//! A GPU, through its primary context.

use std::ffi::c_void;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::{fmt, mem};

use cust::context::Context;
use cust::device::DeviceAttribute;
use cust::error::CudaError;

use super::context::Scope;
use super::images::{self, Function, Kernels};
use super::status::{self, Status};
use super::{Buffer, Event, Pinned, Stream, lock};
use crate::error::ensure;
use crate::tensor::Element;
use crate::{Error, Result};

/// The GPUs that are open, so that each loads its kernels once.
static OPEN: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());

/// A GPU. Clones share it, and it stays open while any buffer, stream or event of it lives.
///
/// It uses the GPU's primary context, as the CUDA runtime and PyTorch do, so their pointers and
/// streams can be adopted.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    ordinal: usize,
    name: String,
    uuid: u128,
    capability: (u32, u32),
    multiprocessors: usize,
    kernels: Kernels,
    /// Those for sm_90a, once they have been asked for.
    hopper: OnceLock<Kernels>,
    context: Context,
    alarms: Mutex<Vec<Weak<Alarm>>>,
    /// The error of an alarm that went before any wait had checked it.
    untold: Mutex<Option<Error>>,
}

/// Fails once queued work has been cut short, so that its results must not be used.
pub(crate) type Alarm = dyn Fn() -> Result<()> + Send + Sync;

/// A GPU's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// What no process has taken.
    pub free: u64,
    /// All of it.
    pub total: u64,
}

/// The newest CUDA version that the installed driver supports, such as `(13, 0)`.
pub fn driver_version() -> Result<(u32, u32)> {
    status::load_driver()?;
    let version = cust::CudaApiVersion::get().to("read the NVIDIA driver's version")?;
    Ok((version.major().unsigned_abs(), version.minor().unsigned_abs()))
}

impl Device {
    /// The number of GPUs that this process may see. It is an error if there is no driver.
    pub fn count() -> Result<usize> {
        status::load_driver()?;
        match cust::init(cust::CudaFlags::empty()) {
            Err(CudaError::NoDevice) => return Ok(0),
            started => started.to("start the NVIDIA driver")?,
        }
        Ok(cust::device::Device::num_devices().to("count the GPUs")? as usize)
    }

    /// Opens a GPU by its number, from 0, and loads the kernels onto it.
    pub fn open(ordinal: usize) -> Result<Self> {
        images::check_driver(driver_version()?)?;
        check_ordinal(ordinal, Self::count()?)?;
        let mut open = lock(&OPEN);
        open.retain(|device| device.strong_count() > 0);
        if let Some(shared) = open.iter().filter_map(Weak::upgrade).find(|d| d.ordinal == ordinal) {
            return Ok(Self(shared));
        }
        let shared = Arc::new(Shared::open(ordinal)?);
        open.push(Arc::downgrade(&shared));
        Ok(Self(shared))
    }

    /// A GPU's [UUID](Self::uuid), without the cost of opening it. [`Self::count`] comes first.
    pub(crate) fn uuid_of(ordinal: usize) -> Result<u128> {
        let action = format_args!("identify GPU {ordinal}");
        let device = cust::device::Device::get_device(ordinal as u32).to(action)?;
        let mut uuid = cust::sys::CUuuid { bytes: [0; 16] };
        // SAFETY: this only writes `uuid`. Unlike the first version, it tells MIG instances apart.
        unsafe { cust::sys::cuDeviceGetUuid_v2(&mut uuid, device.as_raw()) }.to(action)?;
        Ok(u128::from_be_bytes(bytemuck::cast(uuid.bytes)))
    }

    /// The number that it was opened by.
    pub fn ordinal(&self) -> usize {
        self.0.ordinal
    }

    /// Its model, such as `NVIDIA A100-SXM4-80GB`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Tells it from every other GPU, whatever number a process knows it by.
    pub fn uuid(&self) -> u128 {
        self.0.uuid
    }

    /// Its compute capability, such as `(8, 0)`.
    pub fn capability(&self) -> (u32, u32) {
        self.0.capability
    }

    /// The number of its streaming multiprocessors.
    pub fn multiprocessors(&self) -> usize {
        self.0.multiprocessors
    }

    /// Its memory, at this moment.
    pub fn memory(&self) -> Result<Memory> {
        let _scope = self.enter()?;
        let (free, total) = cust::memory::mem_get_info().to("measure the GPU's memory")?;
        Ok(Memory { free: free as u64, total: total as u64 })
    }

    /// Allocates a buffer of zeros, which any stream may use at once.
    pub fn zeros<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        let mut buffer = self.uninitialised(len)?;
        if len > 0 {
            let mut stream = self.stream()?;
            stream.zero(buffer.view_mut())?;
            stream.synchronize()?;
        }
        Ok(buffer)
    }

    /// Allocates a buffer that holds any bits, for work that writes before it reads.
    pub(crate) fn uninitialised<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        Buffer::allocate(self, len)
    }

    /// Allocates zeros in host memory that the GPU can copy while the host goes on.
    pub fn pinned<T: Element>(&self, len: usize) -> Result<Pinned<T>> {
        Pinned::allocate(self, len)
    }

    /// Makes a stream. It does not wait for CUDA's default stream.
    pub fn stream(&self) -> Result<Stream> {
        Stream::create(self)
    }

    /// Makes an event, to be recorded with [`Stream::record`].
    pub fn event(&self) -> Result<Event> {
        Event::create(self)
    }

    /// The primary context's `CUcontext`.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.context.as_raw().cast()
    }

    /// While the alarm lives, every wait for this GPU ends by checking it.
    pub(crate) fn add_alarm(&self, alarm: &Arc<Alarm>) {
        let mut alarms = lock(&self.0.alarms);
        alarms.retain(|alarm| alarm.strong_count() > 0);
        alarms.push(Arc::downgrade(alarm));
    }

    /// Fails the next wait for this GPU, and that one only.
    pub(crate) fn leave_error(&self, error: Error) {
        *lock(&self.0.untold) = Some(error);
    }

    pub(super) fn check_alarms(&self) -> Result<()> {
        lock(&self.0.untold).take().map_or(Ok(()), Err)?;
        lock(&self.0.alarms).iter().filter_map(Weak::upgrade).try_for_each(|alarm| alarm())
    }

    /// Makes the context current on this thread, until the result is dropped.
    pub(crate) fn enter(&self) -> Result<Scope> {
        Scope::enter(&self.0.context)
    }

    pub(super) fn kernel(&self, name: &str) -> Result<Function> {
        let found = self.0.kernels.get(name).or_else(|| self.0.hopper.get()?.get(name));
        found.ok_or_else(|| Error::runtime(format!("this GPU has no kernel named {name}")))
    }

    /// Whether it has the one compute capability that can run kernels for sm_90a.
    pub(crate) fn is_hopper(&self) -> bool {
        self.capability() == (9, 0)
    }

    /// Loads the kernels for sm_90a, unless that is done.
    pub(crate) fn load_hopper(&self) -> Result<()> {
        let (major, minor) = self.capability();
        ensure!(
            self.is_hopper(),
            "the Hopper GEMM needs a GPU of compute capability 9.0, but {self:?} has \
             {major}.{minor}; leave it off"
        );
        if self.0.hopper.get().is_none() {
            let _scope = self.enter()?;
            // Another thread may have come first.
            drop(self.0.hopper.set(Kernels::load_hopper()?));
        }
        Ok(())
    }

    /// Refuses a `thing` that belongs to another GPU.
    pub(crate) fn check_owns(&self, thing: &str, owner: &Self) -> Result<()> {
        let (ours, theirs) = (self.ordinal(), owner.ordinal());
        ensure!(
            ours == theirs,
            "the {thing} belongs to GPU {theirs}, but is used on GPU {ours}; make it on GPU {ours}"
        );
        Ok(())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "GPU {} ({})", self.ordinal(), self.name())
    }
}

impl Shared {
    fn open(ordinal: usize) -> Result<Self> {
        let action = format!("open GPU {ordinal}");
        let device = cust::device::Device::get_device(ordinal as u32).to(&action)?;
        let name = device.name().to(&action)?;
        let uuid = Device::uuid_of(ordinal)?;
        let attribute = |which| device.get_attribute(which).to(&action).map(i32::unsigned_abs);
        let capability = (
            attribute(DeviceAttribute::ComputeCapabilityMajor)?,
            attribute(DeviceAttribute::ComputeCapabilityMinor)?,
        );
        let multiprocessors = attribute(DeviceAttribute::MultiprocessorCount)? as usize;
        let named = |error: Error| error.at(format_args!("GPU {ordinal} ({name})"));
        let ptx = images::choose_ptx(capability).map_err(named)?;

        let _scope = Scope::save()?;
        // This also makes the context current.
        let context = Context::new(device).to(&action)?;
        let kernels = Kernels::load(ptx).map_err(named)?;
        let (alarms, untold) = Default::default();
        Ok(Self {
            ordinal,
            name,
            uuid,
            capability,
            multiprocessors,
            kernels,
            hopper: OnceLock::new(),
            context,
            alarms,
            untold,
        })
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let _scope = Scope::enter(&self.context);
        drop((mem::take(&mut self.kernels), self.hopper.take()));
    }
}

fn check_ordinal(ordinal: usize, count: usize) -> Result<()> {
    let hidden = match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(list) => format!(" (CUDA_VISIBLE_DEVICES is \"{list}\")"),
        Err(_) => String::new(),
    };
    ensure!(
        count > 0,
        "the NVIDIA driver finds no GPU{hidden}; check that `nvidia-smi` lists one, or use the CPU"
    );
    let present = match count {
        1 => "1 GPU".to_owned(),
        _ => format!("{count} GPUs"),
    };
    ensure!(
        ordinal < count,
        "there is no GPU {ordinal}: the driver finds {present}{hidden}; choose a number from 0 to {}",
        count - 1
    );
    Ok(())
}
