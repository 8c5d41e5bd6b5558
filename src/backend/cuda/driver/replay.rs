//! Launching a run of kernels that has been seen before as one graph.
//!
//! While a stream holds its work back, its launches and events only walk down a tree of all the runs
//! that it has held. When anything needs that work, the path so far is queued: as the graph that was
//! captured when it first ended there. So a graph is launched only in place of the very same kernels,
//! sizes and parameters, and no caller has to know when one is out of date.

use std::sync::Arc;

use cust::sys::CUstream;

use super::graph::{Graph, Operation};
use super::images::Function;
use super::stream::{Launch, Params};
use super::timeline::RawEvent;
use crate::Result;

/// A graph's launch costs about as much as two kernels' do.
const LEAST_LAUNCHES: usize = 3;
/// Room for a few dozen different steps of a large network. Later ones are launched as they come.
const MOST_NODES: usize = 1 << 15;
/// A path with more events than this times each layer, which few steps do. It may not take the second
/// half of that room.
const FEW_EVENTS: usize = 16;

struct Node {
    operation: Operation,
    next: Vec<usize>,
    /// Of the path that ends here.
    graph: Option<Graph>,
}

/// Its context must be current when it is dropped.
#[derive(Default)]
pub(super) struct Replay {
    pub is_holding: bool,
    nodes: Vec<Node>,
    /// The nodes that start a path. Each is a launch.
    first: Vec<usize>,
    /// What is held back.
    path: Vec<usize>,
    /// Whether the driver has refused a capture.
    cannot_capture: bool,
}

impl Replay {
    pub fn is_empty(&self) -> bool {
        self.path.is_empty()
    }

    /// Holds a launch back, or says that it will not.
    pub fn hold_launch<P: Params>(&mut self, kernel: Function, launch: Launch, given: &P) -> bool {
        let is_same = |operation: &Operation| {
            matches!(operation, Operation::Launch { function, size, params }
                if function.name == kernel.name && *size == launch
                    && params.downcast_ref() == Some(given))
        };
        self.step(is_same, || Operation::Launch {
            function: kernel,
            size: launch,
            params: Box::new(*given),
        })
    }

    /// Holds an event back if it must follow a launch that is held, or says that it will not.
    pub fn hold_record(&mut self, event: &Arc<RawEvent>) -> bool {
        let is_same =
            |it: &Operation| matches!(it, Operation::Record(other) if Arc::ptr_eq(other, event));
        !self.is_empty() && self.step(is_same, || Operation::Record(Arc::clone(event)))
    }

    fn step(
        &mut self,
        is_same: impl Fn(&Operation) -> bool,
        make: impl FnOnce() -> Operation,
    ) -> bool {
        if !self.is_holding || self.cannot_capture {
            return false;
        }
        let (last, new) = (self.path.last().copied(), self.nodes.len());
        let next = last.map_or(&self.first, |last| &self.nodes[last].next);
        match next.iter().find(|&&node| is_same(&self.nodes[node].operation)) {
            Some(&known) => self.path.push(known),
            None if !self.has_room() => {
                self.is_holding = false;
                return false;
            }
            None => {
                self.nodes.push(Node { operation: make(), next: Vec::new(), graph: None });
                last.map_or(&mut self.first, |last| &mut self.nodes[last].next).push(new);
                self.path.push(new);
            }
        }
        true
    }

    fn has_room(&self) -> bool {
        let events = self.path.iter().filter(|&&at| !self.nodes[at].operation.is_launch());
        let len = self.nodes.len();
        len < MOST_NODES / 2 || len < MOST_NODES && events.count() <= FEW_EVENTS
    }

    /// Queues all that is held.
    ///
    /// # Safety
    ///
    /// `stream` is the live stream for which it was held, whose context is current. No memory that
    /// it touches has been freed since.
    pub unsafe fn submit(&mut self, stream: CUstream) -> Result<()> {
        // SAFETY: passed on to the caller.
        let outcome = unsafe { self.queue_path(stream) };
        self.path.clear();
        outcome
    }

    /// # Safety
    ///
    /// As for [`Self::submit`].
    unsafe fn queue_path(&mut self, stream: CUstream) -> Result<()> {
        let Self { nodes, path, cannot_capture, .. } = self;
        // Events after the last launch stay out of the graph, since other streams may wait for them.
        let len = path.iter().rposition(|&at| nodes[at].operation.is_launch()).map_or(0, |i| i + 1);
        let run = &path[..len];
        let Some(&end) = run.last() else { return Ok(()) };
        let operations = || run.iter().map(|&at| &nodes[at].operation);
        if nodes[end].graph.is_none()
            && operations().filter(|it| it.is_launch()).count() >= LEAST_LAUNCHES
        {
            // SAFETY: the caller's promise. If the fault was a launch's, it shows again below.
            let graph = unsafe { Graph::capture(operations()) }.ok();
            *cannot_capture |= graph.is_none();
            nodes[end].graph = graph;
        }
        // SAFETY: the caller's promise, and a graph is of the operations on its path, which keep
        // their events.
        unsafe {
            let replayed =
                nodes[end].graph.as_ref().map(|graph| graph.launch(stream)).transpose()?;
            let rest = &path[replayed.map_or(0, |()| len)..];
            rest.iter().try_for_each(|&at| nodes[at].operation.queue(stream))
        }
    }
}
