//! The order of queued work. An operation passes through four stages:
//!
//! 1. It is *queued*, and nothing happens, so a missing event or wait shows as a wrong result.
//! 2. It is *started* when the host waits for, or asks about, something that depends on it.
//! 3. A worker runs it once all before it is done, and the point after it is then *reached*.
//! 4. It is *seen* when a wait or a query tells the host so. The report counts by this stage,
//!    which does not depend on how fast the workers are.

use std::collections::VecDeque;

use super::work::Work;
use super::{Call, Driver, Error, Handle, Result, stale};

/// The most operations that a stream holds. Beyond that the host waits, as a real queue is finite.
pub const DEPTH: usize = 1024;

pub type Nanoseconds = u64;

/// Counts the operations of a process in the order that they were queued, from 1.
pub type Number = u64;

/// A point in a stream.
#[derive(Clone, Copy)]
pub struct Mark {
    pub gpu: usize,
    pub stream: Handle,
    /// The operation that it follows, or 0.
    pub number: Number,
    /// When it is reached. Times are settled as work is queued, so they do not depend on deferral.
    pub time: Nanoseconds,
}

struct Operation {
    number: Number,
    /// None once a worker has taken it.
    work: Option<Work>,
    is_kernel: bool,
    /// Points in other streams that come first.
    after: Vec<Mark>,
}

/// The work of one stream.
pub struct Queue {
    pub gpu: usize,
    /// It is not ordered against the default stream.
    pub non_blocking: bool,
    /// The program has destroyed it, and it stays only until its work is seen.
    pub destroyed: bool,
    /// The point after its last operation.
    pub end: Mark,
    /// The points that the host has asked about, each with the GPU's last operation at that time.
    pub asked: Vec<(Number, Number)>,
    /// Its last operation that is started.
    started: Number,
    unseen: VecDeque<Operation>,
    /// How many of those are done.
    done: usize,
}

impl Queue {
    pub fn new(gpu: usize, stream: Handle, non_blocking: bool) -> Self {
        Self {
            gpu,
            non_blocking,
            destroyed: false,
            end: Mark { gpu, stream, number: 0, time: 0 },
            asked: Vec::new(),
            started: 0,
            unseen: VecDeque::new(),
            done: 0,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.unseen.is_empty()
    }

    /// The point after its last operation that is started.
    pub fn started(&self) -> Mark {
        Mark { number: self.started, ..self.end }
    }

    /// Notes that an operation has ended, unless it was abandoned.
    pub fn complete(&mut self, number: Number) {
        self.done += usize::from(self.next().is_some_and(|next| next.number == number));
    }

    /// Drops the work that has not run, and lets go of those who wait for it.
    pub fn abandon(&mut self) {
        self.unseen.clear();
        self.done = 0;
    }

    fn next(&self) -> Option<&Operation> {
        self.unseen.get(self.done)
    }

    /// How many unseen operations come before the point after `number`.
    fn count_through(&self, number: Number) -> usize {
        self.unseen.partition_point(|operation| operation.number <= number)
    }
}

impl Call {
    /// Queues work on a stream, behind `event` if there is one, and gives the point after it.
    pub fn enqueue(
        &mut self,
        stream: Handle,
        work: Work,
        duration: Nanoseconds,
        event: Option<Mark>,
    ) -> Result<Mark> {
        if self.captures.contains_key(&stream) {
            self.spoil(stream);
            return Err(Error::unsupported("capturing anything but kernels and events"));
        }
        let end = self.push(stream, work, duration, event)?;
        let unseen = &self.queues[&stream].unseen;
        if let Some(excess) = unseen.len().checked_sub(DEPTH + 1) {
            let oldest = Mark { number: unseen[excess].number, ..end };
            self.reach(end.gpu, &[oldest])?;
            self.see(oldest);
        }
        Ok(end)
    }
}

impl Driver {
    fn push(
        &mut self,
        stream: Handle,
        work: Work,
        duration: Nanoseconds,
        event: Option<Mark>,
    ) -> Result<Mark> {
        let gpu =
            self.usable(self.queues.get(&stream).ok_or_else(|| stale("stream", stream))?.gpu)?;
        // One hardware queue takes each operation after the one before, whatever its stream.
        let previous = self.gpus[gpu].last.filter(|_| self.settings.serial);
        let after = event.into_iter().chain(previous).chain(self.implicit_waits(stream));
        let after: Vec<_> = after.collect();
        self.last_operation += 1;
        let (number, is_kernel) = (self.last_operation, matches!(work, Work::Kernel(_)));
        let queue = self.queues.get_mut(&stream).expect("it was found above");
        let ready = after.iter().map(|mark| mark.time).fold(queue.end.time, Nanoseconds::max);
        queue.end = Mark { number, time: ready.max(self.clock) + duration, ..queue.end };
        queue.unseen.push_back(Operation { number, work: Some(work), is_kernel, after });
        self.gpus[gpu].last = Some(queue.end);
        Ok(queue.end)
    }

    pub fn queues_of(&self, gpu: usize) -> impl Iterator<Item = &Queue> {
        self.queues.values().filter(move |queue| queue.gpu == gpu)
    }

    /// The default stream and the blocking streams of a context wait for each other.
    pub fn implicit_waits(&self, stream: Handle) -> impl Iterator<Item = Mark> {
        let Queue { gpu, non_blocking, .. } = self.queues[&stream];
        let default = self.gpus[gpu].default_stream;
        self.queues_of(gpu)
            .filter(move |other| !other.non_blocking && !non_blocking)
            .map(|other| other.end)
            .filter(move |end| (stream == default) != (end.stream == default))
    }

    pub fn is_reached(&self, mark: Mark) -> bool {
        let next = self.queues.get(&mark.stream).and_then(Queue::next);
        next.is_none_or(|next| next.number > mark.number)
    }

    /// Starts what must come before a point, and nothing else. Workers are yet to be told.
    pub fn start(&mut self, mark: Mark) {
        let mut marks = vec![mark];
        while let Some(Mark { stream, number, .. }) = marks.pop() {
            let queue = self.queues.get_mut(&stream).filter(|queue| queue.started < number);
            let Some(queue) = queue else { continue };
            let new = queue.count_through(queue.started)..queue.count_through(number);
            marks.extend(queue.unseen.range(new).flat_map(|operation| &operation.after));
            queue.started = number;
        }
    }

    /// Forgets all that comes before a point that is reached, and counts it.
    pub fn see(&mut self, mark: Mark) -> usize {
        let (mut marks, mut seen) = (vec![mark], 0);
        while let Some(Mark { stream, number, .. }) = marks.pop() {
            let Some(queue) = self.queues.get_mut(&stream) else { continue };
            let count = queue.count_through(number).min(queue.done);
            marks.extend(queue.unseen.drain(..count).flat_map(|operation| operation.after));
            queue.done -= count;
            seen += count;
            if queue.destroyed && queue.is_idle() {
                self.queues.remove(&stream);
            }
        }
        seen
    }

    pub fn unseen_kernels(&self, gpu: usize) -> usize {
        let operations = self.queues_of(gpu).flat_map(|queue| &queue.unseen);
        operations.filter(|operation| operation.is_kernel).count()
    }

    /// A stream whose next operation can run now. Of several, it is the one whose started work was
    /// queued last, against the program's order.
    pub fn runnable(&self) -> Option<Handle> {
        let can_run = |queue: &&Queue| {
            queue.next().is_some_and(|next| {
                (next.number <= queue.started && next.work.is_some())
                    && self.gpus[queue.gpu].has_room()
                    && next.after.iter().all(|&mark| self.is_reached(mark))
            })
        };
        self.queues.values().filter(can_run).max_by_key(|queue| queue.started).map(|q| q.end.stream)
    }

    /// Takes an operation that can run now, with the point after it.
    pub fn take_runnable(&mut self) -> Option<(Mark, Work)> {
        let queue = self.queues.get_mut(&self.runnable()?)?;
        let next = &mut queue.unseen[queue.done];
        Some((Mark { number: next.number, ..queue.end }, next.work.take()?))
    }
}
