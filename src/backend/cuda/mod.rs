//! Kernels and memory on NVIDIA GPUs.
//!
//! A [`Device`] makes buffers, streams and events. Calls queue work on a [`Stream`] and return at
//! once. Each [`Buffer`] remembers the queued work that uses it, so safe code can neither free it
//! nor read it too soon.
//!
//! The driver is loaded on first use, so a program starts without one, and [`Device::open`] then
//! says what is missing. Calls leave the thread's current CUDA context as they found it.
//!
//! ```no_run
//! use gradwire::cuda::Device;
//!
//! let device = Device::open(0)?;
//! let mut stream = device.stream()?;
//! let mut buffer = device.zeros::<f32>(4)?;
//! stream.upload(&[1.0, 2.0], buffer.view_mut().slice(1..3)?)?;
//! let mut host = [0.0; 4];
//! stream.download(buffer.view(), &mut host)?;
//! assert_eq!(host, [0.0, 1.0, 2.0, 0.0]);
//! # Ok::<(), gradwire::Error>(())
//! ```

mod driver;

#[allow(unused_imports)]
pub(crate) use driver::Launch;
pub use driver::{Buffer, Device, Event, Memory, Pinned, Stream, View, ViewMut, driver_version};
