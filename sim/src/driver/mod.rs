//! CUDA's driver API, in front of the interpreter.
//!
//! [`Driver`] is the whole state of a process's simulated GPUs. A [`Call`] holds its lock, and
//! `abi` exports the methods of both under CUDA's names. Where CUDA leaves a choice to the driver,
//! this one makes the choice that exposes a careless program: above all, it runs nothing until the
//! host waits or asks.

#[allow(unsafe_code)]
mod abi;
mod call;
mod copy;
mod error;
mod fatbin;
mod gpu;
mod graph;
mod host;
mod importers;
mod memory;
mod module;
mod peer;
#[allow(unsafe_code)]
mod pinned;
mod queue;
mod report;
mod settings;
mod stream;
#[cfg(test)]
mod tests;
mod visible;
mod wait;
mod work;
mod worker;

use std::collections::BTreeMap;
use std::sync::Arc;

use self::call::{Call, Shared};
use self::error::{Code, Error, Result};
use self::gpu::Gpu;
use self::graph::{Capture, Graph};
use self::module::{Function, Loaded};
use self::pinned::Pinned;
use self::queue::{Nanoseconds, Number, Queue};
use self::report::Report;
use self::settings::Settings;
use self::stream::Event;

/// Names a stream, event, graph, module or function. None is used twice, so a stale one is caught.
type Handle = usize;

/// Handles start here, clear of null and of CUDA's special values.
const FIRST_HANDLE: Handle = 16;

/// The simulated GPUs of one process. A GPU is named by its ordinal among the visible ones, and
/// has one context.
pub struct Driver {
    settings: Settings,
    gpus: Vec<Gpu>,
    queues: BTreeMap<Handle, Queue>,
    events: BTreeMap<Handle, Event>,
    /// By stream.
    captures: BTreeMap<Handle, Capture>,
    graphs: BTreeMap<Handle, Graph>,
    modules: BTreeMap<Handle, Loaded>,
    functions: BTreeMap<Handle, Function>,
    /// By address.
    pinned: BTreeMap<usize, Arc<Pinned>>,
    last_handle: Handle,
    last_operation: Number,
    /// The host's time, which passes only while it waits for a GPU.
    clock: Nanoseconds,
    /// How many of the program's threads wait for a GPU.
    blocked: usize,
    idle_workers: usize,
    report: Report,
}

impl Driver {
    fn new(settings: Settings, visible: &[usize], report: Report) -> Self {
        Self {
            gpus: visible.iter().copied().map(Gpu::new).collect(),
            settings,
            queues: BTreeMap::new(),
            events: BTreeMap::new(),
            captures: BTreeMap::new(),
            graphs: BTreeMap::new(),
            modules: BTreeMap::new(),
            functions: BTreeMap::new(),
            pinned: BTreeMap::new(),
            last_handle: FIRST_HANDLE - 1,
            last_operation: 0,
            clock: 0,
            blocked: 0,
            idle_workers: 0,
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
