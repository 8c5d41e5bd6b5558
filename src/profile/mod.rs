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

/// The spans of one step. The first step to use a record makes their events, and others reuse them.
struct Record<B: Backend> {
    spans: Vec<Span<B>>,
    closed: usize,
}

/// A finished step, by the device's clock.
pub(crate) struct StepTimes {
    /// Since the step before ended, so that no time between steps is lost.
    pub whole: Duration,
    pub phases: [Duration; Phase::COUNT],
}

/// The steps that have been queued and not yet read: at most [`Backend::LEAD`] and one.
pub(crate) struct Timeline<B: Backend> {
    /// Two rings, which the counts below go round. Step `n` lies between bounds `n` and `n + 1`.
    records: Vec<Record<B>>,
    bounds: Vec<B::Event>,
    ended: usize,
    taken: usize,
    in_step: bool,
    paused: bool,
}

impl<B: Backend> Timeline<B> {
    const BOUNDS: usize = B::LEAD + 2;

    pub fn new(backend: &mut B) -> Result<Self> {
        let records = (0..=B::LEAD).map(|_| Record { spans: Vec::new(), closed: 0 }).collect();
        let bounds = (0..Self::BOUNDS).map(|_| backend.event()).collect::<Result<_>>()?;
        Ok(Self { records, bounds, ended: 0, taken: 0, in_step: false, paused: true })
    }

    /// Leaves out the time until the next step begins. Every step must have been read.
    pub fn pause(&mut self) {
        self.paused = true;
    }

    pub fn begin_step(&mut self, backend: &mut B) -> Result<()> {
        self.in_step = true;
        self.record(self.ended).closed = 0;
        if std::mem::take(&mut self.paused) {
            backend.record(Stream::Compute, &mut self.bounds[self.ended % Self::BOUNDS])?;
        }
        Ok(())
    }

    pub fn end_step(&mut self, backend: &mut B) -> Result<()> {
        backend.record(Stream::Compute, &mut self.bounds[(self.ended + 1) % Self::BOUNDS])?;
        (self.in_step, self.ended) = (false, self.ended + 1);
        Ok(())
    }

    /// Records the work that `queue` queues as one span, if it is part of a step.
    pub fn span<T>(
        &mut self,
        backend: &mut B,
        phase: Phase,
        queue: impl FnOnce(&mut B) -> Result<T>,
    ) -> Result<T> {
        if !self.in_step {
            return queue(backend);
        }
        let Record { spans, closed, .. } = self.record(self.ended);
        if *closed == spans.len() {
            spans.push(Span { phase, start: backend.event()?, end: backend.event()? });
        }
        let span = &mut spans[*closed];
        span.phase = phase;
        backend.record(phase.stream(), &mut span.start)?;
        let result = queue(backend)?;
        backend.record(phase.stream(), &mut span.end)?;
        *closed += 1;
        Ok(result)
    }

    /// Waits for the oldest step that has not been read, and gives its times.
    pub fn take(&mut self, backend: &mut B) -> Result<StepTimes> {
        self.taken += 1;
        let [start, end] = [self.taken - 1, self.taken].map(|n| &self.bounds[n % Self::BOUNDS]);
        let whole = backend.elapsed(start, end)?;
        let record = self.record(self.taken - 1);
        let mut phases = [Duration::ZERO; Phase::COUNT];
        for span in &record.spans[..record.closed] {
            phases[span.phase as usize] += backend.elapsed(&span.start, &span.end)?;
        }
        Ok(StepTimes { whole, phases })
    }

    fn record(&mut self, step: usize) -> &mut Record<B> {
        &mut self.records[step % (B::LEAD + 1)]
    }
}
