//! Where a step's time goes. Spans are timed by the device's own events, so none stalls it.

use std::time::Duration;

use crate::Result;
use crate::backend::{Backend, Stream};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Data,
    Compute,
    Update,
    /// Inside a collective, whether moving bytes or waiting for a late rank.
    Communication,
}

impl Phase {
    pub const COUNT: usize = 4;

    fn stream(self) -> Stream {
        match self {
            Self::Data | Self::Compute => Stream::Compute,
            Self::Update | Self::Communication => Stream::Exchange,
        }
    }
}

struct Span<B: Backend> {
    phase: Phase,
    start: B::Event,
    end: B::Event,
}

/// The spans of one step. The first step makes their events, and the others reuse them.
pub(crate) struct Timeline<B: Backend> {
    spans: Vec<Span<B>>,
    closed: usize,
}

impl<B: Backend> Timeline<B> {
    pub fn new() -> Self {
        Self { spans: Vec::new(), closed: 0 }
    }

    /// Records the work that `queue` queues as one span.
    pub fn span<T>(
        &mut self,
        backend: &mut B,
        phase: Phase,
        queue: impl FnOnce(&mut B) -> Result<T>,
    ) -> Result<T> {
        if self.closed == self.spans.len() {
            self.spans.push(Span { phase, start: backend.event()?, end: backend.event()? });
        }
        let span = &mut self.spans[self.closed];
        span.phase = phase;
        backend.record(phase.stream(), &mut span.start)?;
        let result = queue(backend)?;
        backend.record(phase.stream(), &mut span.end)?;
        self.closed += 1;
        Ok(result)
    }

    /// The time in each [`Phase`] since the last call.
    pub fn take(&mut self, backend: &mut B) -> Result<[Duration; Phase::COUNT]> {
        let mut totals = [Duration::ZERO; Phase::COUNT];
        for span in &self.spans[..std::mem::take(&mut self.closed)] {
            totals[span.phase as usize] += backend.elapsed(&span.start, &span.end)?;
        }
        Ok(totals)
    }
}
