//! Queued work. It runs only when something that the host waits for depends on it, so a missing
//! event or wait shows as a wrong result.

use std::collections::VecDeque;

use super::module::Launched;
use super::pinned::Span;
use super::report::Record;
use super::{Code, Driver, Error, Handle, Result};
use crate::Fault;

/// The most operations that a stream holds. Beyond that its oldest runs, as a real queue is finite.
pub const DEPTH: usize = 1024;

pub type Nanoseconds = u64;

pub enum Work {
    /// A point that only orders other work.
    Nothing,
    Kernel(Launched),
    Staged {
        to: u64,
        staged: Vec<u8>,
    },
    Upload {
        to: u64,
        from: Span,
    },
    Download {
        to: Span,
        from: u64,
    },
    Copy {
        to: u64,
        from: u64,
        bytes: usize,
    },
    Fill {
        to: u64,
        pattern: Vec<u8>,
        count: usize,
    },
}

/// A point in a stream.
#[derive(Clone, Copy)]
pub struct Mark {
    pub gpu: usize,
    pub stream: Handle,
    /// How many of the stream's operations come before it.
    position: u64,
    /// When it is reached. Times are settled as work is queued, so they do not depend on deferral.
    pub time: Nanoseconds,
}

struct Operation {
    work: Work,
    /// Points in other streams that come first.
    after: Vec<Mark>,
}

/// The work of one stream.
pub struct Queue {
    pub gpu: usize,
    /// It is not ordered against the default stream.
    pub non_blocking: bool,
    /// The program has destroyed it, and it stays only until its work is done.
    pub destroyed: bool,
    /// The point after its last operation.
    pub end: Mark,
    /// The GPU's count of operations when this stream last got one.
    last_used: u64,
    /// The positions that the host has asked about, each with the GPU's count at that time.
    asked: Vec<(u64, u64)>,
    pending: VecDeque<Operation>,
}

impl Queue {
    pub fn new(gpu: usize, stream: Handle, non_blocking: bool) -> Self {
        Self {
            gpu,
            non_blocking,
            destroyed: false,
            end: Mark { gpu, stream, position: 0, time: 0 },
            last_used: 0,
            asked: Vec::new(),
            pending: VecDeque::new(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }

    fn has_reached(&self, mark: Mark) -> bool {
        self.end.position - self.pending.len() as u64 >= mark.position
    }
}

impl Driver {
    /// Queues work on a live stream, behind `event` if there is one, and gives the point after it.
    pub fn enqueue(
        &mut self,
        stream: Handle,
        work: Work,
        duration: Nanoseconds,
        event: Option<Mark>,
    ) -> Result<Mark> {
        let after: Vec<_> = event.into_iter().chain(self.implicit_waits(stream)).collect();
        let queue = self.queues.get_mut(&stream).expect("the caller has checked the stream");
        let ready = after.iter().map(|mark| mark.time).fold(queue.end.time, Nanoseconds::max);
        queue.end.time = ready.max(self.clock) + duration;
        queue.end.position += 1;
        queue.pending.push_back(Operation { work, after });
        self.gpus[queue.gpu].queued += 1;
        queue.last_used = self.gpus[queue.gpu].queued;
        let end = queue.end;
        self.advance(Mark { position: end.position.saturating_sub(DEPTH as u64), ..end })?;
        Ok(end)
    }

    /// The default stream and the blocking streams of a context wait for each other.
    pub fn implicit_waits(&self, stream: Handle) -> impl Iterator<Item = Mark> {
        let Queue { gpu, non_blocking, .. } = self.queues[&stream];
        let default = self.gpus[gpu].default_stream;
        self.queues
            .values()
            .filter(move |other| other.gpu == gpu && !other.non_blocking && !non_blocking)
            .map(|other| other.end)
            .filter(move |end| (stream == default) != (end.stream == default))
    }

    pub fn is_reached(&self, mark: Mark) -> bool {
        self.queues.get(&mark.stream).is_none_or(|queue| queue.has_reached(mark))
    }

    /// Blocks the host until a point is reached.
    pub fn wait(&mut self, mark: Mark) -> Result<()> {
        self.clock = self.clock.max(mark.time);
        let ran = self.advance(mark)?;
        if ran > 0 {
            let (call, stream) = (self.call, Some(mark.stream));
            let left = self.kernels_queued(mark.gpu);
            self.report.write(&Record::Wait { call, device: mark.gpu, stream, ran, left });
        }
        Ok(())
    }

    /// Notes a call that a real driver may hold until the GPU is idle, and need not.
    pub fn may_wait(&mut self, gpu: usize, stream: Option<Handle>) {
        self.report.write(&Record::Wait { call: self.call, device: gpu, stream, ran: 0, left: 0 });
    }

    /// Asks whether a point is reached. A host that asks again, having queued nothing since, is
    /// spinning on it: that is a wait.
    pub fn query(&mut self, mark: Mark) -> Result<()> {
        if let Some(queue) = self.queues.get_mut(&mark.stream).filter(|q| !q.has_reached(mark)) {
            let question = (mark.position, self.gpus[mark.gpu].queued);
            queue.asked.retain(|&(_, queued)| queued == question.1);
            if !queue.asked.contains(&question) {
                queue.asked.push(question);
                return Err(Error::Refused(Code::NotReady));
            }
        }
        self.wait(mark)
    }

    /// Finishes a GPU's work. The stream that got work last goes first, against the program's order.
    pub fn synchronize(&mut self, gpu: usize) -> Result<()> {
        let mut queues: Vec<_> = self.queues.values().filter(|queue| queue.gpu == gpu).collect();
        queues.sort_by_key(|queue| queue.last_used);
        let ends: Vec<_> = queues.into_iter().rev().map(|queue| queue.end).collect();
        ends.into_iter().try_for_each(|end| self.wait(end))
    }

    fn kernels_queued(&self, gpu: usize) -> usize {
        let queues = self.queues.values().filter(|queue| queue.gpu == gpu);
        let operations = queues.flat_map(|queue| &queue.pending);
        operations.filter(|operation| matches!(operation.work, Work::Kernel(_))).count()
    }

    /// Runs what must come before a point and nothing else, and counts it.
    ///
    /// An operation waits only for older ones, so this recurses at most once into each stream.
    fn advance(&mut self, mark: Mark) -> Result<usize> {
        let mut ran = 0;
        while !self.is_reached(mark) {
            let after = &self.queues[&mark.stream].pending[0].after;
            if let Some(&first) = after.iter().find(|&&first| !self.is_reached(first)) {
                ran += self.advance(first)?;
                continue;
            }
            let queue = self.queues.get_mut(&mark.stream).expect("it has work");
            let operation = queue.pending.pop_front().expect("it has work");
            if queue.destroyed && queue.is_idle() {
                self.queues.remove(&mark.stream);
            }
            self.execute(mark.gpu, operation.work).map_err(|fault| self.stop(mark.gpu, &fault))?;
            ran += 1;
        }
        Ok(ran)
    }

    fn execute(&mut self, gpu: usize, work: Work) -> std::result::Result<(), Fault> {
        let memory = &mut self.gpus[gpu].memory;
        let copied = match work {
            Work::Download { mut to, from } => self.read(gpu, from, to.bytes()),
            _ if self.settings.launch_only => Ok(()),
            Work::Nothing => Ok(()),
            Work::Kernel(launched) => return launched.run(memory, &mut self.report),
            Work::Staged { to, staged } => memory.write(to, &staged),
            Work::Upload { to, mut from } => memory.write(to, from.bytes()),
            Work::Copy { to, from, bytes } => memory.copy(to, from, bytes),
            Work::Fill { to, pattern, count } => memory.fill(to, &pattern, count),
        };
        // Its addresses were good when it was queued.
        copied.map_err(|fault| {
            Fault::new(fault.kind, "memory was freed under a queued copy or memset")
        })
    }

    /// Reports a fault in a GPU's work, drops the rest of that work, and makes the error stick.
    fn stop(&mut self, gpu: usize, fault: &Fault) -> Error {
        self.report.fault(&format!("GPU {gpu}: {fault}"));
        self.queues.values_mut().filter(|queue| queue.gpu == gpu).for_each(|q| q.pending.clear());
        let code = Code::sticky(fault);
        self.gpus[gpu].failure = Some(code);
        Error::Refused(code)
    }
}
