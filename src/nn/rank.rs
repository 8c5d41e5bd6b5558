//! One rank: its device, its link to the others, and the record of its time.

use super::{Exchange, Model, Rows, Seat};
use crate::Result;
use crate::backend::{Backend, Stream};
use crate::comm::{Algorithm, Communicator};
use crate::ops::Slices;
use crate::profile::{Phase, Timeline};
use crate::tensor::Element;

pub(crate) struct Rank<'a, B: Backend> {
    pub backend: B,
    pub comm: &'a mut Communicator,
    pub timeline: Timeline<B>,
    /// For the small collectives that would otherwise queue behind buckets, where that helps.
    lane: Option<Communicator>,
    fence: B::Event,
    /// A count for each rank, twice over, since a step allocates nothing.
    counts: [Vec<usize>; 2],
}

impl<'a, B: Exchange> Rank<'a, B> {
    pub fn new(mut backend: B, comm: &'a mut Communicator) -> Result<Self> {
        let (fence, timeline) = (backend.event()?, Timeline::new(&mut backend)?);
        let counts = [vec![0; comm.size()], vec![0; comm.size()]];
        Ok(Self { backend, comm, timeline, lane: None, fence, counts })
    }

    /// Readies the link for training a model, or refuses. Every rank calls this.
    pub fn connect(&mut self, model: &Model) -> Result<()> {
        self.backend.connect(self.comm)?;
        if self.comm.size() > 1 && model.batch_norms().next().is_some() {
            self.lane = B::open_lane(self.comm)?;
        }
        Ok(())
    }

    pub fn seat(&self) -> Seat {
        let comm = &*self.comm;
        Seat { rank: comm.rank(), ranks: comm.size(), bucket_len: B::bucket_len(comm) }
    }

    /// Zeros that peers can read. Every rank calls this with the same `len`.
    pub fn alloc_shared<T: Element>(&mut self, len: usize) -> Result<B::Buffer<T>> {
        match len {
            0 => self.backend.alloc(0),
            _ => self.backend.alloc_shared(self.comm, len),
        }
    }

    /// Work on the compute stream.
    pub fn timed<T>(&mut self, phase: Phase, queue: impl FnOnce(&mut B) -> Result<T>) -> Result<T> {
        self.timeline.span(&mut self.backend, (phase, Stream::Compute), queue)
    }

    /// A bucket's update, on the exchange stream.
    pub fn updating(&mut self, queue: impl FnOnce(&mut B) -> Result<()>) -> Result<()> {
        self.timeline.span(&mut self.backend, (Phase::Update, Stream::Exchange), queue)
    }

    /// Holds the exchange stream until what the compute stream has queued so far is done.
    pub fn begin_exchange(&mut self) -> Result<()> {
        self.order(Stream::Compute, Stream::Exchange)
    }

    /// Holds the compute stream until every collective and update queued so far is done.
    pub fn finish_exchange(&mut self) -> Result<()> {
        self.order(Stream::Exchange, Stream::Compute)
    }

    fn order(&mut self, first: Stream, then: Stream) -> Result<()> {
        self.timeline.close(&mut self.backend)?;
        self.backend.record(first, &mut self.fence)?;
        self.backend.wait(then, &self.fence)
    }

    /// Queues a collective, with the two counts that `counts` gives for each rank.
    fn collective(
        &mut self,
        counts: impl Fn(usize) -> [usize; 2],
        queue: impl FnOnce(&mut B, &mut Communicator, [&[usize]; 2]) -> Result<()>,
    ) -> Result<()> {
        let Self { backend, comm, timeline, counts: [first, second], .. } = self;
        for rank in 0..comm.size() {
            [first[rank], second[rank]] = counts(rank);
        }
        call(timeline, (backend, comm), Stream::Exchange, |it, comm| {
            queue(it, comm, [first, second])
        })
    }
}

/// Times a collective, and counts what it sends.
fn call<B: Backend>(
    timeline: &mut Timeline<B>,
    (backend, comm): (&mut B, &mut Communicator),
    stream: Stream,
    queue: impl FnOnce(&mut B, &mut Communicator) -> Result<()>,
) -> Result<()> {
    if comm.size() == 1 {
        return queue(backend, comm);
    }
    let before = comm.sent_bytes();
    timeline.span(backend, (Phase::Communication, stream), |it| queue(it, comm))?;
    timeline.sent(comm.sent_bytes() - before);
    Ok(())
}

/// Collectives that run beside the compute stream.
impl<B: Exchange> Rank<'_, B> {
    /// Sums over all ranks what the compute stream has written so far.
    pub fn sum<T: Element>(&mut self, data: B::ViewMut<'_, T>) -> Result<()> {
        self.begin_exchange()?;
        self.collective(|_| [0; 2], |backend, comm, _| backend.sum(comm, data))
    }

    /// [`Self::sum`], by this algorithm and not the communicator's.
    pub fn sum_by(&mut self, algorithm: Algorithm, data: B::ViewMut<'_, f32>) -> Result<()> {
        let usual = self.comm.algorithm();
        self.comm.set_algorithm(algorithm);
        let outcome = self.sum(data);
        self.comm.set_algorithm(usual);
        outcome
    }

    /// Gives each rank `len(rank)` elements of the sum.
    pub fn reduce_scatter(
        &mut self,
        len: impl Fn(usize) -> usize,
        from: B::View<'_, f32>,
        to: B::ViewMut<'_, f32>,
    ) -> Result<()> {
        let counts = |rank| [len(rank), 0];
        self.collective(counts, |it, comm, [lens, _]| it.reduce_scatter(comm, from, to, lens))
    }

    /// Takes `len(rank)` elements from each rank.
    pub fn all_gather<T: Element>(
        &mut self,
        len: impl Fn(usize) -> usize,
        from: B::View<'_, T>,
        to: B::ViewMut<'_, T>,
    ) -> Result<()> {
        let counts = |rank| [len(rank), 0];
        self.collective(counts, |it, comm, [lens, _]| it.all_gather(comm, from, to, lens))
    }
}

/// Small collectives on the compute stream itself, which overtake the exchange stream's.
impl<B: Exchange> Rank<'_, B> {
    /// Takes `len` elements from each rank.
    pub fn gather_at_once(
        &mut self,
        len: usize,
        from: B::View<'_, f64>,
        to: B::ViewMut<'_, f64>,
    ) -> Result<()> {
        let Self { backend, comm, lane, timeline, counts: [counts, _], .. } = self;
        let comm = lane.as_mut().unwrap_or(comm);
        counts.fill(len);
        call(timeline, (backend, comm), Stream::Compute, |it, comm| {
            it.gather_at_once(comm, from, to, counts)
        })
    }

    pub fn sum_at_once(&mut self, data: B::ViewMut<'_, f32>) -> Result<()> {
        let Self { backend, comm, lane, timeline, .. } = self;
        let comm = lane.as_mut().unwrap_or(comm);
        call(timeline, (backend, comm), Stream::Compute, |it, comm| it.sum_at_once(comm, data))
    }
}

/// Collectives on a part's matrices, which the compute stream waits for.
impl<B: Exchange> Rank<'_, B> {
    /// From this rank's rows to all of the part's.
    pub fn gather_rows(
        &mut self,
        rows: &Rows,
        width: usize,
        from: B::View<'_, B::Float>,
        to: B::ViewMut<'_, B::Float>,
    ) -> Result<()> {
        if rows.ranks == 1 {
            return self.timed(Phase::Compute, |backend| backend.copy(Stream::Compute, from, to));
        }
        self.in_line(|this| this.all_gather(|rank| rows.of(rank).len() * width, from, to))
    }

    /// From this rank's term for all the part's rows to the sum for its own.
    pub fn sum_rows(
        &mut self,
        rows: &Rows,
        width: usize,
        from: B::View<'_, f32>,
        to: B::ViewMut<'_, f32>,
    ) -> Result<()> {
        self.in_line(|this| this.reduce_scatter(|rank| rows.of(rank).len() * width, from, to))
    }

    /// From this rank's rows, split by columns, to its slice of all the part's rows.
    pub fn rows_to_slice(
        &mut self,
        rows: &Rows,
        slices: Slices,
        from: B::View<'_, B::Float>,
        to: B::ViewMut<'_, B::Float>,
    ) -> Result<()> {
        let block = |owner, holder| rows.of(owner).len() * slices.of(holder).len();
        self.all_to_all(|peer| [block(rows.rank, peer), block(peer, rows.rank)], from, to)
    }

    /// Undoes [`Self::rows_to_slice`].
    pub fn slice_to_rows(
        &mut self,
        rows: &Rows,
        slices: Slices,
        from: B::View<'_, B::Float>,
        to: B::ViewMut<'_, B::Float>,
    ) -> Result<()> {
        let block = |owner, holder| rows.of(owner).len() * slices.of(holder).len();
        self.all_to_all(|peer| [block(peer, rows.rank), block(rows.rank, peer)], from, to)
    }

    /// `counts` gives what goes to a peer, and what comes from it.
    fn all_to_all(
        &mut self,
        counts: impl Fn(usize) -> [usize; 2],
        from: B::View<'_, B::Float>,
        to: B::ViewMut<'_, B::Float>,
    ) -> Result<()> {
        self.in_line(|this| {
            this.collective(counts, |it, comm, counts| it.all_to_all(comm, from, to, counts))
        })
    }

    fn in_line(&mut self, queue: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.begin_exchange()?;
        queue(self)?;
        self.finish_exchange()
    }
}
