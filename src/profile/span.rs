//! What is recorded: stretches of a rank's time.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use super::Label;

/// What a rank spends time on. It displays as the JSON fields spell it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Phase {
    /// Waiting for the loader, and copying its batch.
    Data,
    /// The forward pass, the loss and the backward pass.
    Compute,
    /// The optimizer.
    Update,
    /// A collective. Record the whole call: its wait for late ranks is told apart later.
    Communication,
    /// Waiting for other ranks.
    Waiting,
    /// Writing weights or a checkpoint. It may follow the end of its step, and adds to its time.
    Save,
}

impl Phase {
    pub(crate) const ALL: [Self; 6] =
        [Self::Data, Self::Compute, Self::Update, Self::Communication, Self::Waiting, Self::Save];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Data => "data",
            Self::Compute => "compute",
            Self::Update => "update",
            Self::Communication => "communication",
            Self::Waiting => "waiting",
            Self::Save => "save",
        }
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// A stretch of one rank's time. Times count from any moment, and a trace lines ranks up only if
/// that is the same for all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub(super) phase: Phase,
    /// In nanoseconds.
    pub(super) start: u64,
    pub(super) end: u64,
    pub(super) label: Option<Label>,
    pub(super) bytes: u64,
    pub(super) is_background: bool,
    pub(super) is_replication: bool,
}

impl Span {
    /// A span of no particular layer, which sends nothing.
    pub fn new(phase: Phase, during: Range<Duration>) -> Self {
        let (start, end) = (nanoseconds(during.start), nanoseconds(during.end));
        Self {
            phase,
            start,
            end,
            label: None,
            bytes: 0,
            is_background: false,
            is_replication: false,
        }
    }

    /// Communication that copies weights to other devices, where replicas do not stay between steps.
    pub fn replication(during: Range<Duration>) -> Self {
        Self { is_replication: true, ..Self::new(Phase::Communication, during) }
    }

    /// The same, for a layer or a bucket.
    #[must_use]
    pub fn of(self, label: Label) -> Self {
        Self { label: Some(label), ..self }
    }

    /// The same, with the bytes that this rank sent in it.
    #[must_use]
    pub fn sending(self, bytes: u64) -> Self {
        Self { bytes, ..self }
    }

    /// The same, on a second stream or thread. It costs only what no foreground span hides.
    #[must_use]
    pub fn in_background(self) -> Self {
        Self { is_background: true, ..self }
    }

    pub(super) fn len(&self) -> u64 {
        self.end.saturating_sub(self.start)
    }
}

/// One step, as one rank saw it.
#[derive(Clone, Debug)]
pub struct RankStep<'a> {
    pub(super) during: Range<u64>,
    pub(super) samples: usize,
    pub(super) spans: &'a [Span],
}

impl<'a> RankStep<'a> {
    /// `spans` come in the order of their starts, in the foreground and in the background each. Where
    /// two of one kind overlap, the earlier keeps the time. Every rank lists the same collectives in
    /// the same order.
    pub fn new(during: Range<Duration>, spans: &'a [Span]) -> Self {
        Self { during: nanoseconds(during.start)..nanoseconds(during.end), samples: 0, spans }
    }

    /// The same, with the samples that this rank took.
    #[must_use]
    pub fn with_samples(self, samples: usize) -> Self {
        Self { samples, ..self }
    }
}

/// A time past 292 years counts as that, and so fits a signed number too.
fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().min(i64::MAX as u128) as u64
}

pub(super) fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 * 1e-9
}
