//! From one rank's spans to what its step cost.
//!
//! The rank that reaches a collective last waits for no other. So the shortest of the ranks' spans
//! is the time that moving the bytes takes, and whatever a rank's span has beyond that, at its start,
//! is a wait. That needs no common clock, and holds where the host cannot see its device wait.

use std::ops::{Index, IndexMut};

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use super::labels::row;
use super::span::seconds;
use super::{Phase, RankStep, Span};

/// Up to this size, a call's latency is at least a good part of its time, on any link.
const SMALL_BYTES: u64 = 64 << 10;

/// One collective, over some ranks. The least of each number gives it over more of them.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Transfer {
    nanoseconds: i64,
    /// Of the rank that sends most.
    negated_bytes: i64,
}

impl Transfer {
    /// Those of one rank's spans, in order.
    pub fn all(spans: &[Span]) -> impl Iterator<Item = Self> {
        spans.iter().filter(|span| span.phase == Phase::Communication).map(|span| Self {
            nanoseconds: span.len() as i64,
            negated_bytes: -(span.bytes.min(i64::MAX as u64) as i64),
        })
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.nanoseconds = self.nanoseconds.min(other.nanoseconds);
        self.negated_bytes = self.negated_bytes.min(other.negated_bytes);
    }
}

/// One rank's step, or a sum of several. Times are seconds.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Digest {
    phases: [f64; Phase::ALL.len()],
    /// By the step's own bounds, less any save between them.
    pub whole: f64,
    pub samples: f64,
    pub sent: f64,
    /// 1 if its computation was timed by layer.
    pub detailed: f64,
}

/// What a layer or a bucket cost. Times are seconds that nothing hid.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Cost {
    phases: [f64; Phase::ALL.len()],
    pub sent: f64,
    /// The part of its communication that small collectives take, and their number.
    pub small: f64,
    pub small_calls: f64,
    /// Communication that foreground work hid.
    pub hidden: f64,
    /// The part of its communication that copies weights, and their bytes.
    pub replication: f64,
    pub replicated: f64,
}

macro_rules! sums_by_phase {
    ($($name:ty),+) => {$(
        impl $name {
            pub(super) fn add(&mut self, other: &Self, factor: f64) {
                let sums: &mut [f64] = cast_slice_mut(std::slice::from_mut(self));
                let terms: &[f64] = cast_slice(std::slice::from_ref(other));
                sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
            }

            /// The sum of `all`, divided by `count` unless that is 0.
            pub(super) fn mean<'a>(all: impl IntoIterator<Item = &'a Self>, count: f64) -> Self {
                let mut mean = Self::default();
                all.into_iter().for_each(|term| mean.add(term, 1.0 / count.max(1.0)));
                mean
            }
        }

        impl Index<Phase> for $name {
            type Output = f64;

            fn index(&self, phase: Phase) -> &f64 {
                &self.phases[phase as usize]
            }
        }

        impl IndexMut<Phase> for $name {
            fn index_mut(&mut self, phase: Phase) -> &mut f64 {
                &mut self.phases[phase as usize]
            }
        }
    )+};
}

sums_by_phase!(Digest, Cost);

impl Digest {
    /// What no span covers, such as reporting between steps.
    pub(super) fn untimed(&self) -> f64 {
        self.whole + self[Phase::Save] - self.phases.iter().sum::<f64>()
    }

    /// The phase of a rank's own work that is longest beside `usual`'s. None is the untimed rest.
    pub(super) fn grown_from(&self, usual: &Self) -> Option<Phase> {
        let own = [Phase::Data, Phase::Compute, Phase::Update, Phase::Communication];
        let growths = own.map(|phase| (Some(phase), self[phase] - usual[phase]));
        let growths = [(None, self.untimed() - usual.untimed())].into_iter().chain(growths);
        growths.max_by(|a, b| a.1.total_cmp(&b.1))?.0
    }
}

/// Sums up a step, and adds each label's part to `costs`. It takes a transfer for each of the step's
/// collectives, and gives `piece` every span, with those cut into their waits and the rest.
pub(crate) fn digest(
    step: &RankStep<'_>,
    transfers: &mut dyn Iterator<Item = Transfer>,
    costs: &mut [Cost],
    piece: &mut dyn FnMut(Span),
) -> Digest {
    let mut sum = Digest { samples: step.samples as f64, ..Digest::default() };
    let mut whole = step.during.end.saturating_sub(step.during.start);
    let (mut cover, mut reached) = (Cover { rest: step.spans }, [0; 2]);
    for span in step.spans {
        let (cost, reached) =
            (&mut costs[row(span.label)], &mut reached[usize::from(span.is_background)]);
        let mut count = |mut span: Span, cost: &mut Cost| {
            span.start = span.start.max(*reached);
            (span.end, *reached) = (span.end.max(span.start), span.end.max(span.start));
            let hidden = if span.is_background { cover.of(&span) } else { 0 };
            let exposed = seconds(span.len() - hidden);
            sum[span.phase] += exposed;
            cost[span.phase] += exposed;
            if span.phase == Phase::Save && !span.is_background {
                let within = span.end.min(step.during.end).saturating_sub(span.start);
                whole = whole.saturating_sub(within);
            }
            piece(span);
            [exposed, seconds(hidden)]
        };
        match (span.phase == Phase::Communication).then(|| transfers.next()).flatten() {
            Some(Transfer { nanoseconds, negated_bytes }) => {
                let met = span.end - span.len().min(nanoseconds as u64);
                if met > span.start {
                    count(Span { phase: Phase::Waiting, end: met, bytes: 0, ..*span }, cost);
                }
                let [exposed, hidden] = count(Span { start: met, ..*span }, cost);
                cost.hidden += hidden;
                if span.is_replication {
                    cost.replication += exposed;
                    cost.replicated += span.bytes as f64;
                } else if negated_bytes.unsigned_abs() <= SMALL_BYTES {
                    (cost.small, cost.small_calls) = (cost.small + exposed, cost.small_calls + 1.0);
                }
            }
            None => _ = count(*span, cost),
        }
        cost.sent += span.bytes as f64;
        sum.sent += span.bytes as f64;
        if span.phase == Phase::Compute && span.label.is_some() {
            sum.detailed = 1.0;
        }
    }
    Digest { whole: seconds(whole), ..sum }
}

/// The foreground spans that may yet hide a background one.
struct Cover<'a> {
    rest: &'a [Span],
}

impl Cover<'_> {
    /// The nanoseconds of `span` that they hide. Each call's span starts after the last one's end.
    fn of(&mut self, span: &Span) -> u64 {
        let is_past = |other: &Span| other.is_background || other.end <= span.start;
        self.rest = &self.rest[self.rest.iter().take_while(|other| is_past(other)).count()..];
        let (mut hidden, mut reached) = (0, span.start);
        let foreground = self.rest.iter().filter(|other| !other.is_background);
        for other in foreground.take_while(|other| other.start < span.end) {
            let end = other.end.clamp(reached, span.end);
            hidden += end.saturating_sub(other.start.max(reached));
            reached = end;
        }
        hidden
    }
}
