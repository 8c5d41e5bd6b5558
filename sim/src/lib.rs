//! A strict GPU simulator: it interprets PTX, a warp at a time, and stops at the first fault.
//!
//! A [`Module`] holds [`Kernel`]s, which run against a device's [`Memory`] and give either
//! [`Counters`] or a [`Fault`]. Kernels of several devices may run at once, in any threads and
//! processes, and share memory. The `driver` module puts CUDA's driver API in front of them.

mod conditions;
mod counters;
mod decode;
mod driver;
mod fault;
mod flow;
mod hopper;
mod kernel;
mod launch;
mod ledger;
mod memory;
mod module;
mod products;
mod program;
mod ptx;
mod registers;
mod rounding;
mod run;
mod tensor_map;

pub use conditions::Conditions;
pub use counters::{Counters, Link, Loop, Owner, Site, Totals, Traffic};
pub use fault::{Fault, FaultKind, Place};
pub use kernel::{Kernel, Parameter};
pub use launch::Launch;
pub use memory::{Export, Health, HostMemory, Memory};
pub use module::Module;
pub use tensor_map::TensorMap;
