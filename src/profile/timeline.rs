//! Timing the trainer's steps by the device's own events, so that no span stalls it.
//!
//! An event is cheap on a CPU, where each span has two. On a GPU it parts two kernels by a
//! microsecond or more. So there one event ends a span and starts the next, and in most steps
//! consecutive layers' computation is one span.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::{Label, Phase, Span};
use crate::Result;
use crate::backend::{Backend, Stream};

/// A GPU times each layer in one step of so many. It is prime, so that it keeps to no other period.
const DETAIL_EVERY: usize = 61;

/// What the spans of a network's stages and buckets are about.
#[derive(Default)]
pub(crate) struct Labels {
    pub stages: Vec<Label>,
    pub buckets: Vec<Option<Label>>,
}

/// A span whose times have yet to be read.
struct Mark {
    phase: Phase,
    stream: Stream,
    label: Option<Label>,
    bytes: u64,
    /// Among its record's events.
    edges: [usize; 2],
}

/// One step. The first to use a record makes its events, and others reuse them.
struct Record<B: Backend> {
    marks: Vec<Mark>,
    events: Vec<B::Event>,
    used: usize,
}

impl<B: Backend> Record<B> {
    fn stamp(&mut self, backend: &mut B, stream: Stream) -> Result<usize> {
        if self.used == self.events.len() {
            self.events.push(backend.event()?);
        }
        backend.record(stream, &mut self.events[self.used])?;
        self.used += 1;
        Ok(self.used - 1)
    }

    /// Ends the last span, and gives the event.
    fn close(&mut self, backend: &mut B) -> Result<usize> {
        let last = self.marks.len() - 1;
        self.marks[last].edges[1] = self.stamp(backend, self.marks[last].stream)?;
        Ok(self.used - 1)
    }
}

/// The steps that have been queued and not yet read: at most [`Backend::LEAD`] and one.
pub(crate) struct Timeline<B: Backend> {
    pub labels: Labels,
    /// What times count from. It may be moved during a pause.
    pub origin: Instant,
    /// Two rings, which the counts below go round. Step `n` lies between bounds `n` and `n + 1`.
    records: Vec<Record<B>>,
    bounds: Vec<B::Event>,
    ended: usize,
    taken: usize,
    /// When the oldest unread step began.
    began: Duration,
    label: Option<Label>,
    in_step: bool,
    /// Whether the last span has no end yet.
    is_open: bool,
    paused: bool,
}

impl<B: Backend> Timeline<B> {
    const BOUNDS: usize = B::LEAD + 2;
    const IS_QUEUED: bool = B::LEAD > 0;

    pub fn new(backend: &mut B) -> Result<Self> {
        let record = |_| Record { marks: Vec::new(), events: Vec::new(), used: 0 };
        Ok(Self {
            labels: Labels::default(),
            origin: Instant::now(),
            records: (0..=B::LEAD).map(record).collect(),
            bounds: (0..Self::BOUNDS).map(|_| backend.event()).collect::<Result<_>>()?,
            ended: 0,
            taken: 0,
            began: Duration::ZERO,
            label: None,
            in_step: false,
            is_open: false,
            paused: true,
        })
    }

    /// Leaves out the time until the next step begins. Every step must have been read.
    pub fn pause(&mut self) {
        self.paused = true;
    }

    pub fn begin_step(&mut self, backend: &mut B) -> Result<()> {
        let record = self.record();
        record.marks.clear();
        (record.used, self.in_step, self.label) = (0, true, None);
        if std::mem::take(&mut self.paused) {
            // The device is idle, so it reaches the event at once.
            self.began = self.origin.elapsed();
            backend.record(Stream::Compute, &mut self.bounds[self.ended % Self::BOUNDS])?;
        }
        Ok(())
    }

    pub fn end_step(&mut self, backend: &mut B) -> Result<()> {
        self.close(backend)?;
        backend.record(Stream::Compute, &mut self.bounds[(self.ended + 1) % Self::BOUNDS])?;
        (self.in_step, self.ended) = (false, self.ended + 1);
        Ok(())
    }

    /// The spans from here on are this stage's.
    pub fn at_stage(&mut self, stage: usize) {
        self.label = self.labels.stages.get(stage).copied();
    }

    pub fn at_bucket(&mut self, bucket: usize) {
        self.label = self.labels.buckets.get(bucket).copied().flatten();
    }

    pub fn at_no_layer(&mut self) {
        self.label = None;
    }

    /// Records the work that `queue` queues on `stream`, if it is part of a step.
    pub fn span<T>(
        &mut self,
        backend: &mut B,
        (phase, stream): (Phase, Stream),
        queue: impl FnOnce(&mut B) -> Result<T>,
    ) -> Result<T> {
        if !self.in_step {
            return queue(backend);
        }
        let label = self.label.filter(|_| phase != Phase::Compute || self.is_detailed());
        let was_open = std::mem::take(&mut self.is_open);
        let record = self.record();
        let is_same = |last: &Mark| (last.phase, last.stream, last.label) == (phase, stream, label);
        // Each collective is a span, since ranks compare them one by one.
        if !(was_open && phase != Phase::Communication && record.marks.last().is_some_and(is_same))
        {
            let start = match was_open.then(|| record.close(backend)).transpose()? {
                Some(edge) if stream == Stream::Compute => edge,
                _ => record.stamp(backend, stream)?,
            };
            record.marks.push(Mark { phase, stream, label, bytes: 0, edges: [start; 2] });
        }
        let result = queue(backend)?;
        if Self::IS_QUEUED && stream == Stream::Compute {
            self.is_open = true;
        } else {
            record.close(backend)?;
        }
        Ok(result)
    }

    /// Notes what the last span sent.
    pub fn sent(&mut self, bytes: u64) {
        if self.in_step {
            self.record().marks.last_mut().into_iter().for_each(|mark| mark.bytes = bytes);
        }
    }

    /// Ends the compute stream's span, before that stream or its host may have to wait.
    pub fn close(&mut self, backend: &mut B) -> Result<()> {
        if std::mem::take(&mut self.is_open) {
            self.record().close(backend).map(drop)
        } else {
            Ok(())
        }
    }

    /// Waits for the oldest step that has not been read, appends its spans, and gives its bounds. It
    /// starts where the step before ended, so that no time between steps is lost.
    pub fn take(&mut self, backend: &mut B, spans: &mut Vec<Span>) -> Result<Range<Duration>> {
        let [start, end] = [self.taken, self.taken + 1].map(|n| &self.bounds[n % Self::BOUNDS]);
        let (Record { marks, events, .. }, began) =
            (&self.records[self.taken % (B::LEAD + 1)], self.began);
        (self.taken, self.began) = (self.taken + 1, began + backend.elapsed(start, end)?);
        let mut last = (usize::MAX, began);
        let mut time = |edge: usize| -> Result<Duration> {
            if last.0 != edge {
                last = (edge, began + backend.elapsed(start, &events[edge])?);
            }
            Ok(last.1)
        };
        for &Mark { phase, stream, label, bytes, edges } in marks {
            let span = Span::new(phase, time(edges[0])?..time(edges[1])?);
            let is_background = Self::IS_QUEUED && stream == Stream::Exchange;
            spans.push(Span { label, bytes, is_background, ..span });
        }
        Ok(began..self.began)
    }

    /// The first steps are, which gives each record its most events. So is one in the second half of
    /// a run of any length.
    fn is_detailed(&self) -> bool {
        let step = self.ended;
        !Self::IS_QUEUED || step < 4 || step.is_power_of_two() || step.is_multiple_of(DETAIL_EVERY)
    }

    /// Of the step that is being queued.
    fn record(&mut self) -> &mut Record<B> {
        &mut self.records[self.ended % (B::LEAD + 1)]
    }
}
