//! What a launch runs under, beyond its own shape.

use std::sync::atomic::AtomicBool;

/// What the GPU and its driver impose on a launch. By default, nothing.
#[derive(Clone, Copy, Default)]
pub struct Conditions<'a> {
    /// The threads that the GPU holds at once. Blocks beyond them start only as others end.
    pub resident_threads: Option<usize>,
    /// The seed of delays round accesses to flags.
    pub delays: Option<u64>,
    /// Once it is set, the launch ends with [`FaultKind::Stopped`](crate::FaultKind::Stopped).
    pub stop: Option<&'a AtomicBool>,
    /// Called before each short sleep of a launch whose blocks all wait for others. It may block.
    pub on_wait: Option<&'a dyn Fn()>,
}
