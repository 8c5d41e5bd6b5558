//! Bringing the ranks' steps together in a recording, of which each rank keeps the same copy.
//!
//! A rank digests its own spans, so its work does not grow with the group. Ranks settle what they
//! have about ten times a second, in three small calls between their hosts.

use std::ops::Range;
use std::time::Duration;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use super::PhaseTimes;
use super::gather::{PIECE_BYTES, concatenate};
use crate::Result;
use crate::comm::{Communicator, Reduction};
use crate::nn::{Exchange, Rank};
use crate::profile::{
    Cost, Digest, FIRST_STEPS, Phase, RankStep, Recording, Slice, Span, Transfer, digest,
};
use crate::tensor::Element;

/// The seconds of steps that ranks settle at once, which a run that loses a rank also loses.
const SETTLE_EVERY: f64 = 0.1;
/// Nor do they settle more steps or spans than this, unless one step has more spans.
const MOST_STEPS: usize = 64;
const MOST_SPANS: usize = 8192;

/// What the host knows of a step once it is queued.
#[derive(Clone, Copy)]
pub(super) struct Lap {
    pub step: u64,
    /// Of all ranks, and of this one.
    pub samples: usize,
    pub own_samples: usize,
}

/// A step that has been read, and not yet settled.
struct Pending {
    lap: Lap,
    loss: f64,
    during: Range<Duration>,
    spans: Range<usize>,
}

pub(super) struct Meter {
    pub recording: Recording,
    /// Of all settled steps, and the same on every rank.
    pub seconds: f64,
    pending: Vec<Pending>,
    spans: Vec<Span>,
    /// The steps at which to settle next, and the most that there is room for.
    due: usize,
    room: usize,
    /// Room to settle in, since only the first step allocates.
    transfers: Vec<Transfer>,
    costs: Vec<Cost>,
    digests: [Vec<Digest>; 2],
    counts: Vec<usize>,
}

pub(super) struct Rates {
    pub samples_per_second: f64,
    pub sent_bytes_per_step: u64,
    pub times: PhaseTimes,
}

impl Meter {
    /// The recording has all its labels.
    pub fn new(recording: Recording, ranks: usize) -> Self {
        Self {
            costs: vec![Cost::zeroed(); recording.rows()],
            recording,
            seconds: 0.0,
            pending: Vec::with_capacity(MOST_STEPS),
            spans: Vec::new(),
            due: 1,
            room: 0,
            transfers: Vec::new(),
            digests: [1, ranks].map(|ranks| Vec::with_capacity(ranks * MOST_STEPS)),
            counts: vec![0; ranks],
        }
    }

    /// Reads the oldest step that the timeline has, and gives its time. Every rank calls this.
    pub fn add<B: Exchange>(
        &mut self,
        rank: &mut Rank<'_, B>,
        lap: Lap,
        loss: f64,
    ) -> Result<Duration> {
        let first = self.spans.len();
        let during = rank.timeline.take(&mut rank.backend, &mut self.spans)?;
        let time = during.end - during.start;
        self.pending.push(Pending { lap, loss, during, spans: first..self.spans.len() });
        if self.room == 0 {
            self.make_room(rank.comm)?;
        }
        Ok(time)
    }

    /// No later step has more spans than the first, but for two saves.
    fn make_room(&mut self, comm: &mut Communicator) -> Result<()> {
        let mut spans = [self.spans.len() as u64 + 2];
        comm.all_reduce(&mut spans, Reduction::Max)?;
        let (spans, digests) = (spans[0] as usize, PIECE_BYTES / size_of::<Digest>() / comm.size());
        self.room = (MOST_SPANS / spans).min(digests).clamp(1, MOST_STEPS);
        self.spans.reserve(self.room * spans);
        self.transfers.reserve(self.room * spans);
        Ok(())
    }

    /// Counts a save to the last step, unless that is settled or there is none.
    pub fn add_save(&mut self, during: Range<Duration>) {
        if let Some(last) = self.pending.last_mut() {
            self.spans.push(Span::new(Phase::Save, during));
            last.spans.end += 1;
        }
    }

    /// Every rank calls this after each step, once that can have no more saves.
    pub fn settle_if_due(&mut self, comm: &mut Communicator) -> Result<()> {
        if self.pending.len() >= self.due { self.settle(comm) } else { Ok(()) }
    }

    /// Adds the pending steps to the recording. Every rank calls this.
    pub fn settle(&mut self, comm: &mut Communicator) -> Result<()> {
        // Steps that a failure leaves half settled are dropped.
        let outcome = if self.pending.is_empty() { Ok(()) } else { self.exchange(comm) };
        self.pending.clear();
        self.spans.clear();
        outcome
    }

    fn exchange(&mut self, comm: &mut Communicator) -> Result<()> {
        let Self { recording, pending, spans, transfers, costs, digests: [own, all], .. } = self;
        transfers.clear();
        transfers.extend(Transfer::all(spans));
        reduce::<i64>(comm, cast_slice_mut(transfers), Reduction::Min)?;

        let (mut transfers, mut slices) = (transfers.iter().copied(), Vec::new());
        let is_traced = recording.is_traced();
        costs.fill(Cost::zeroed());
        own.clear();
        for (index, Pending { lap, during, spans: place, .. }) in
            (recording.steps()..).zip(&*pending)
        {
            let step =
                RankStep::new(during.clone(), &spans[place.clone()]).with_samples(lap.own_samples);
            let place = (index, lap.step, comm.rank());
            slices.extend(is_traced.then(|| Slice::of_step(place, &step)));
            let mut keep = |span| slices.extend(is_traced.then(|| Slice::of_span(place, span)));
            own.push(digest(&step, &mut transfers, costs, &mut keep));
        }
        all.resize(own.len() * comm.size(), Digest::zeroed());
        self.counts.fill(cast_slice::<_, f64>(own).len());
        comm.all_gather::<f64>(cast_slice(own), cast_slice_mut(all), &self.counts)?;
        reduce::<f64>(comm, cast_slice_mut(costs), Reduction::Sum)?;
        if is_traced {
            let mut words = Vec::<u64>::new();
            concatenate(comm, cast_slice(&slices), &mut words)?;
            recording.add_slices(cast_slice_mut(&mut words));
        }

        let before = self.seconds;
        for (at, Pending { lap, loss, .. }) in pending.iter().enumerate() {
            let ranks = all[at..].iter().step_by(pending.len());
            let mean = recording.add_digests(lap.step, Some(*loss), ranks);
            self.seconds += mean.whole + mean[Phase::Save];
        }
        recording.add_costs(costs);
        if recording.steps() >= FIRST_STEPS as u64 {
            let fitting = SETTLE_EVERY * pending.len() as f64 / (self.seconds - before);
            self.due = (fitting as usize).clamp(1, self.room.min(2 * pending.len()));
        }
        Ok(())
    }

    /// Of the settled steps, without the first unless it is the only one. With none, all is 0.
    pub fn rates(&self) -> Rates {
        let ranks = self.recording.means_by_rank();
        let sum = |of: &dyn Fn(&Digest) -> f64| ranks.iter().map(of).sum::<f64>();
        let (count, whole) = (ranks.len() as f64, sum(&|it| it.whole));
        Rates {
            samples_per_second: if whole > 0.0 {
                sum(&|it| it.samples) * count / whole
            } else {
                0.0
            },
            sent_bytes_per_step: ranks.iter().map(|it| it.sent.round() as u64).max().unwrap_or(0),
            times: PhaseTimes::of(|phase| sum(&|it| it[phase]) / count),
        }
    }
}

/// In pieces that the control link between hosts can carry.
fn reduce<T: Element>(comm: &mut Communicator, data: &mut [T], how: Reduction) -> Result<()> {
    data.chunks_mut(PIECE_BYTES / size_of::<T>()).try_for_each(|piece| comm.all_reduce(piece, how))
}
