//! A run's steps, kept in bounded memory.

use std::io::{self, Write};

use super::history::{History, Point};
use super::labels::{Subjects, row};
use super::totals::Totals;
use super::trace::Trace;
use super::{Audience, Cost, Digest, Label, Layer, RankStep, Slice, Transfer, digest};
use crate::Result;
use crate::error::ensure;
use crate::plan::MAX_RANKS;

/// The steps that have totals of their own, so that the slow ones among them can be set apart.
pub(crate) const FIRST_STEPS: usize = 32;

/// What is kept of a run: sums by rank and by layer, the latest steps' times, a coarse history, and
/// on request the spans of its first and last steps. Its size does not grow with the steps.
#[derive(Clone, Debug)]
pub struct Recording {
    pub(super) subjects: Subjects,
    /// One for each of the first steps, and one for all the others.
    totals: Vec<Totals>,
    pub(super) steps: u64,
    pub(super) history: History,
    trace: Option<Trace>,
    pub(super) audience: Audience,
}

impl Recording {
    /// For a group of up to [`MAX_RANKS`].
    pub fn new(ranks: usize) -> Result<Self> {
        ensure!(
            (1..=MAX_RANKS).contains(&ranks),
            "ranks must be from 1 to {MAX_RANKS}, not {ranks}"
        );
        let subjects = Subjects::default();
        let totals = vec![Totals::new(ranks, subjects.rows()); FIRST_STEPS + 1];
        let (history, audience) = (History::new(), Audience::default());
        Ok(Self { subjects, totals, steps: 0, history, trace: None, audience })
    }

    /// The same, but it keeps the spans of later steps for [`Self::write_trace`]: about 20,000 of the
    /// first and 80,000 of the last, in whole steps.
    #[must_use]
    pub fn with_trace(self) -> Self {
        Self { trace: Some(self.trace.unwrap_or_default()), ..self }
    }

    /// The same, with findings whose cures are worded for these readers.
    #[must_use]
    pub fn with_audience(self, audience: Audience) -> Self {
        Self { audience, ..self }
    }

    /// Adds a layer for spans to name. Layers are reported in the order that they were added.
    ///
    /// Computation may name its layers in only some steps, if timing them all would cost too much.
    pub fn add_layer(&mut self, layer: Layer) -> Label {
        let label = self.subjects.add_layer(layer);
        self.grow();
        label
    }

    /// Adds a bucket: layers that are sent or updated together, and share its costs by these sizes.
    pub fn add_bucket(&mut self, layers: &[(Label, u64)]) -> Result<Label> {
        self.subjects.add_bucket(layers).inspect(|_| self.grow())
    }

    /// Adds the next step, as each rank saw it. `number` is only shown. An error changes nothing.
    pub fn add_step(
        &mut self,
        number: u64,
        loss: Option<f64>,
        ranks: &[RankStep<'_>],
    ) -> Result<()> {
        let transfers =
            self.check(ranks).map_err(|error| error.at(format_args!("step {number}")))?;
        let (mut costs, mut slices) = (vec![Cost::default(); self.rows()], Vec::new());
        let is_traced = self.is_traced();
        let each = |(rank, step)| {
            let place = (self.steps, number, rank);
            slices.extend(is_traced.then(|| Slice::of_step(place, step)));
            let mut keep = |span| slices.extend(is_traced.then(|| Slice::of_span(place, span)));
            digest(step, &mut transfers.iter().copied(), &mut costs, &mut keep)
        };
        let digests: Vec<_> = ranks.iter().enumerate().map(each).collect();
        self.add_digests(number, loss, digests.iter());
        self.add_costs(&costs);
        self.add_slices(&mut slices);
        Ok(())
    }

    /// Writes the spans that are kept in the Trace Event format, which Perfetto opens. Each rank is a
    /// process. Without [`Self::with_trace`] there are none.
    pub fn write_trace(&self, to: impl Write) -> io::Result<()> {
        let none = Trace::default();
        self.trace.as_ref().unwrap_or(&none).write(to, &self.subjects, self.ranks())
    }

    /// Gives the step's collectives.
    fn check(&self, ranks: &[RankStep<'_>]) -> Result<Vec<Transfer>> {
        let (given, size) = (ranks.len(), self.ranks());
        ensure!(given == size, "the recording has {size} ranks, but {given} were given");
        let mut transfers: Vec<_> = Transfer::all(ranks[0].spans).collect();
        for (rank, step) in ranks.iter().enumerate() {
            ensure!(step.during.start <= step.during.end, "rank {rank}'s ends before it starts");
            let mut starts = [0; 2];
            for (at, span) in step.spans.iter().enumerate() {
                let before =
                    std::mem::replace(&mut starts[usize::from(span.is_background)], span.start);
                ensure!(span.start <= span.end, "rank {rank}'s span {at} ends before it starts");
                ensure!(
                    before <= span.start,
                    "rank {rank}'s span {at} starts before the one before it; sort them by their starts"
                );
                ensure!(
                    row(span.label) < self.rows(),
                    "rank {rank}'s span {at} has another recording's label"
                );
            }
            let (own, first) = (Transfer::all(step.spans).count(), transfers.len());
            ensure!(
                own == first,
                "rank {rank} has {own} spans of communication, but rank 0 has {first}; record each \
                 collective on every rank"
            );
            transfers
                .iter_mut()
                .zip(Transfer::all(step.spans))
                .for_each(|(all, own)| all.merge(own));
        }
        Ok(transfers)
    }

    fn grow(&mut self) {
        let rows = self.rows();
        self.totals.iter_mut().for_each(|totals| totals.costs.resize(rows, Cost::default()));
    }

    /// The totals of the step with this index.
    fn totals_at(&mut self, index: u64) -> &mut Totals {
        &mut self.totals[index.min(FIRST_STEPS as u64) as usize]
    }

    /// Each of the first steps.
    pub(super) fn first_steps(&self) -> impl Iterator<Item = Digest> {
        self.totals[..FIRST_STEPS].iter().filter(|totals| totals.steps > 0).map(Totals::mean)
    }

    /// Without as many of the first steps.
    pub(super) fn totals_after(&self, steps: usize) -> Totals {
        let mut sum = Totals::new(self.ranks(), self.rows());
        self.totals[steps..].iter().for_each(|totals| sum.add(totals));
        sum
    }

    pub(super) fn ranks(&self) -> usize {
        self.totals[0].ranks.len()
    }
}

/// The parts of [`Recording::add_step`], for ranks that each digest their own spans.
impl Recording {
    pub(crate) fn steps(&self) -> u64 {
        self.steps
    }

    /// The length of a table of costs.
    pub(crate) fn rows(&self) -> usize {
        self.subjects.rows()
    }

    pub(crate) fn is_traced(&self) -> bool {
        self.trace.is_some()
    }

    /// Takes each rank's, and gives their mean. This allocates nothing.
    pub(crate) fn add_digests<'a>(
        &mut self,
        number: u64,
        loss: Option<f64>,
        ranks: impl Iterator<Item = &'a Digest> + Clone,
    ) -> Digest {
        let mean = self.totals_at(self.steps).add_step(ranks);
        self.history.add(Point { number, mean }, loss);
        self.steps += 1;
        mean
    }

    /// Of all ranks, since the last call. That must come after each of the [`FIRST_STEPS`].
    pub(crate) fn add_costs(&mut self, costs: &[Cost]) {
        self.totals_at(self.steps.saturating_sub(1)).add_costs(costs);
    }

    /// Of whole steps.
    pub(crate) fn add_slices(&mut self, slices: &mut [Slice]) {
        self.trace.iter_mut().for_each(|trace| trace.add(slices));
    }

    /// Each rank's mean step, without the first unless it is the only one.
    pub(crate) fn means_by_rank(&self) -> Vec<Digest> {
        let totals = self.totals_after(usize::from(self.steps > 1));
        totals.ranks.iter().map(|rank| Digest::mean([&rank.sum], totals.steps as f64)).collect()
    }
}
