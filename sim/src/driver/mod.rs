//! CUDA's driver API, in front of the interpreter.
//!
//! [`Driver`] is the whole state of a process's simulated GPUs. `abi` keeps one behind a lock, and
//! exports its methods under CUDA's names. Where CUDA leaves a choice to the driver, this one makes
//! the choice that exposes a careless program: above all, it runs nothing until the host waits.

#[allow(unsafe_code)]
mod abi;
mod copy;
mod error;
mod fatbin;
mod gpu;
mod memory;
mod module;
#[allow(unsafe_code)]
mod pinned;
mod queue;
mod report;
mod settings;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use self::error::{Code, Error, Result};
use self::gpu::Gpu;
use self::module::{Function, Loaded};
use self::pinned::Pinned;
use self::queue::{Nanoseconds, Queue};
use self::report::Report;
use self::settings::Settings;
use self::stream::Event;

/// Names a stream, event, module or function. None is used twice, so a stale one is caught.
type Handle = usize;

/// Handles start here, clear of null and of CUDA's special values.
const FIRST_HANDLE: Handle = 16;

/// The simulated GPUs of one process. A GPU is named by its ordinal, and has one context.
struct Driver {
    settings: Settings,
    gpus: Vec<Gpu>,
    queues: BTreeMap<Handle, Queue>,
    events: BTreeMap<Handle, Event>,
    modules: BTreeMap<Handle, Loaded>,
    functions: BTreeMap<Handle, Function>,
    /// By address.
    pinned: BTreeMap<usize, Arc<Pinned>>,
    last_handle: Handle,
    /// The host's time, which passes only while it waits for a GPU.
    clock: Nanoseconds,
    /// The API call in progress, for the report.
    call: &'static str,
    report: Report,
}

impl Driver {
    fn new(settings: Settings, report: Report) -> Self {
        Self {
            gpus: (0..settings.gpus).map(Gpu::new).collect(),
            settings,
            queues: BTreeMap::new(),
            events: BTreeMap::new(),
            modules: BTreeMap::new(),
            functions: BTreeMap::new(),
            pinned: BTreeMap::new(),
            last_handle: FIRST_HANDLE - 1,
            clock: 0,
            call: "",
            report,
        }
    }

    fn new_handle(&mut self) -> Handle {
        self.last_handle += 1;
        self.last_handle
    }
}

/// The error for a handle that was destroyed, or never made.
fn stale(kind: &str, handle: Handle) -> Error {
    Error::Fault(Code::InvalidHandle, format!("{handle:#x} is not a live {kind}"))
}
