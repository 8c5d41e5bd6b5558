//! Kernels and memory on NVIDIA GPUs.
//!
//! A [`Gpu`] runs the kernels. A [`Device`] makes buffers, streams and events. Calls queue work on
//! a [`Stream`] and return at once. Each [`Buffer`] remembers the queued work that uses it, so safe
//! code can neither free it nor read it too soon.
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

// Launchers hand raw addresses to kernels, behind safe calls that check every length first.
#![allow(unsafe_code)]

mod access;
mod activation;
mod add;
#[cfg(feature = "train")]
pub(crate) mod backend;
mod batch_norm;
mod batch_norm_statistics;
mod call;
mod column_sums;
mod conv;
mod conv_depthwise;
mod conv_dgrad;
mod conv_forward;
mod conv_wgrad;
mod convert;
pub(crate) mod driver;
mod gemm;
mod gemm_hopper;
mod gemm_outer;
mod gemm_thin;
mod gpu;
mod linear;
mod linear_update;
mod linear_update_thin;
mod loss;
mod operands;
mod optimizer;
pub(crate) mod params;
mod pool2d;
mod product;
mod slices;
mod split_sum;
mod strips;
mod tensor;
mod tiles;
mod transpose;

pub use driver::{Buffer, Device, Event, Memory, Pinned, Stream, View, ViewMut, driver_version};
pub use gpu::Gpu;
pub use loss::Targets;
pub use optimizer::Update;
pub(crate) use tiles::Tiles;
