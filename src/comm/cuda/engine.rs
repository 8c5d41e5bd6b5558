//! What every way of moving GPUs' data offers.

use std::sync::Arc;

use crate::Result;
use crate::comm::Communicator;
use crate::comm::call::{Call, Counts};
use crate::cuda::{Stream, View, ViewMut};

/// A call whose arguments are checked, and which every rank's host has entered.
pub(super) struct Work<'a> {
    /// A reduction is a sum or an average of f32, f64, f16 or bf16.
    pub call: Call,
    /// In elements.
    pub counts: Counts<'a>,
    /// None in an all-reduce or a broadcast, which work in place.
    pub input: Option<View<'a, u8>>,
    pub output: ViewMut<'a, u8>,
}

/// Dropping one waits for the work that it has queued, while the watchdog still runs.
pub(super) trait Engine: Send + Sync {
    /// Queues the work, the copy of this rank's own share included, and returns the bytes that it
    /// sends. Any array may be empty, here or on every rank.
    fn run(&mut self, comm: &mut Communicator, stream: &mut Stream, work: Work<'_>) -> Result<u64>;

    /// What the watchdog looks at, if the engine's work can wait for a peer on the GPU.
    fn watched(&self) -> Option<Arc<dyn Watched>>;
}

/// An engine's queued work, as other threads see it.
pub(super) trait Watched: Send + Sync {
    /// Whether work on the GPU may be waiting for a peer. An error fails the group.
    fn stall(&self) -> Result<Option<Stall>>;

    /// Ends all work that waits, now or later. The group has failed by then.
    fn abort(&self);

    /// Whether any work was cut short. Every wait for the GPU asks, so it is quick and never blocks.
    fn has_abandoned(&self) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stall {
    /// Changes when the work gets on. The timeout runs while it does not.
    pub place: u64,
    /// A rank that the work waits for, if that is known.
    pub peer: Option<usize>,
}
