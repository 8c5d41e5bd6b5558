//! Where a step's time goes. Spans are timed by the device's own events, so none stalls it.

use std::ops::Range;
use std::time::Duration;

use crate::Result;
use crate::backend::{Backend, Stream};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Data,
    Compute,
    Update,
    /// An update that also gives a layer's input gradient, and so is on the compute stream.
    FusedUpdate,
    /// Inside a collective, whether moving bytes or waiting for a late rank.
    Communication,
    /// A batch norm's collective, which is on the compute stream. It counts as communication.
    Statistics,
}

impl Phase {
    /// Those that a step's time is divided among.
    pub const COUNT: usize = 5;

    fn stream(self) -> Stream {
        match self {
            Self::Data | Self::Compute | Self::FusedUpdate | Self::Statistics => Stream::Compute,
            Self::Update | Self::Communication => Stream::Exchange,
        }
    }
}

struct Span<B: Backend> {
    phase: Phase,
    start: B::Event,
    end: B::Event,
    /// From the start of its step, once that has been read.
    during: Range<Duration>,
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
    /// The exchange stream's work counts only where the compute stream was idle, so these add up
    /// to no more than the whole.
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
            let (start, end) = (backend.event()?, backend.event()?);
            spans.push(Span { phase, start, end, during: Range::default() });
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
        let Record { spans, closed } = &mut self.records[(self.taken - 1) % (B::LEAD + 1)];
        let spans = &mut spans[..*closed];
        for span in spans.iter_mut() {
            span.during =
                backend.elapsed(start, &span.start)?..backend.elapsed(start, &span.end)?;
        }
        let phases = exposed(spans.iter().map(|span| (span.phase, &span.during)));
        Ok(StepTimes { whole, phases })
    }

    fn record(&mut self, step: usize) -> &mut Record<B> {
        &mut self.records[step % (B::LEAD + 1)]
    }
}

/// Each phase's time, less what the compute stream's spans hide of the exchange stream's.
fn exposed<'a>(
    spans: impl Iterator<Item = (Phase, &'a Range<Duration>)> + Clone,
) -> [Duration; Phase::COUNT] {
    let mut phases = [Duration::ZERO; Phase::COUNT];
    let computing = spans.clone().filter(|(phase, _)| phase.stream() == Stream::Compute);
    for (phase, span) in spans {
        let overlap = |(_, other): (_, &Range<Duration>)| {
            span.end.min(other.end).saturating_sub(span.start.max(other.start))
        };
        let hidden = match phase.stream() {
            Stream::Compute => Duration::ZERO,
            Stream::Exchange => computing.clone().map(overlap).sum(),
        };
        let phase = if phase == Phase::Statistics { Phase::Communication } else { phase };
        phases[phase as usize] += span.end.saturating_sub(span.start + hidden);
    }
    phases
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_computation_hides_is_not_counted() {
        let spans = [
            (Phase::Data, 0, 1),
            (Phase::Compute, 1, 5),
            (Phase::Communication, 5, 8),
            (Phase::Update, 8, 11),
            (Phase::FusedUpdate, 6, 7),
            (Phase::Compute, 7, 10),
            (Phase::Communication, 11, 15),
            (Phase::Statistics, 14, 16),
        ]
        .map(|(phase, start, end)| (phase, Duration::from_secs(start)..Duration::from_secs(end)));
        let phases = exposed(spans.iter().map(|(phase, span)| (*phase, span)));
        assert_eq!(phases.map(|time| time.as_secs()), [1, 7, 1, 1, 6]);
    }
}
