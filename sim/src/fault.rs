//! What the simulator reports when a program breaks a rule.

use std::fmt;

/// The rule that was broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// An access outside every live allocation, or outside shared, local or parameter memory.
    OutOfBounds,
    /// An address that is not a multiple of the size of the access.
    Misaligned,
    /// A read of global or shared memory that nothing has written.
    Uninitialized,
    /// Two threads used the same bytes, one of them writing, with no barrier between.
    Race,
    /// A flag that crosses devices lacks system scope on one side.
    Scope,
    /// Two devices used the same bytes, one of them writing, with no release and acquire between.
    Unordered,
    /// Two devices stored to one flag.
    TwoWriters,
    /// A barrier or warp-wide instruction that only some of its threads reach.
    DivergentBarrier,
    /// Threads that wait for each other, or spin, for ever.
    Deadlock,
    /// Shared memory was used while an asynchronous copy to it had not been waited for.
    UnfinishedCopy,
    /// A product's sums were used, or its operands overwritten, before it had been waited for.
    UnfinishedProduct,
    /// The copy engine or a tensor core was given what a thread had used, with no fence between.
    MissingFence,
    /// A launch beyond what the device or the kernel allows.
    LaunchLimit,
    /// PTX that is malformed, or an instruction that the simulator does not know.
    InvalidPtx,
    /// The kernel executed `trap`, or gave an instruction an operand that it does not allow.
    Trap,
    /// The driver ended the kernel.
    Stopped,
}

impl fmt::Display for FaultKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OutOfBounds => "out-of-bounds access",
            Self::Misaligned => "misaligned access",
            Self::Uninitialized => "uninitialised read",
            Self::Race => "race",
            Self::Scope => "flag without system scope",
            Self::Unordered => "unordered access across devices",
            Self::TwoWriters => "flag with two writers",
            Self::DivergentBarrier => "divergent barrier",
            Self::Deadlock => "deadlock",
            Self::UnfinishedCopy => "asynchronous copy used before its wait",
            Self::UnfinishedProduct => "asynchronous product used before its wait",
            Self::MissingFence => "missing fence",
            Self::LaunchLimit => "launch beyond the limits",
            Self::InvalidPtx => "invalid or unknown PTX",
            Self::Trap => "trap",
            Self::Stopped => "stopped",
        })
    }
}

/// A thread of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// Its `blockIdx`.
    pub block: [u32; 3],
    /// Its `threadIdx`.
    pub thread: [u32; 3],
}

/// A broken rule, with as much as is known of where.
#[derive(Clone, Debug, thiserror::Error)]
pub struct Fault {
    /// The rule.
    pub kind: FaultKind,
    /// What happened, in words.
    pub message: String,
    /// The kernel, unless the host was at fault.
    pub kernel: Option<String>,
    /// The thread, if the kernel was running.
    pub place: Option<Place>,
    /// The line of the PTX, counted from 1.
    pub line: Option<u32>,
}

impl Fault {
    /// A fault that belongs to no kernel.
    pub fn new(kind: FaultKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), kernel: None, place: None, line: None }
    }

    pub(crate) fn invalid_ptx(line: u32, message: impl Into<String>) -> Self {
        Self { line: Some(line), ..Self::new(FaultKind::InvalidPtx, message) }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind)?;
        if let Some(kernel) = &self.kernel {
            write!(f, " in kernel {kernel}")?;
        }
        if let Some(Place { block, thread }) = self.place {
            write!(f, ", block {block:?}, thread {thread:?}")?;
        }
        if let Some(line) = self.line {
            write!(f, ", PTX line {line}")?;
        }
        write!(f, ": {}", self.message)
    }
}
