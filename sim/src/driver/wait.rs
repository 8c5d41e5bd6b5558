//! The ways in which the host waits for a GPU, or asks about it.

use std::cmp::Reverse;
use std::thread;
use std::time::{Duration, Instant};

use super::queue::{Mark, Queue};
use super::report::Record;
use super::{Call, Code, Error, Handle, Result};

/// How long work may go on waiting for others once its context or its process ends.
pub const GRACE: Duration = Duration::from_secs(3);
/// How often such work is looked at.
const GLANCE: Duration = Duration::from_millis(20);

impl Call {
    /// Blocks until some points of a GPU's streams are reached, or the GPU fails.
    pub fn reach(&mut self, gpu: usize, marks: &[Mark]) -> Result<()> {
        marks.iter().for_each(|&mark| self.start(mark));
        self.dispatch();
        self.blocked += 1;
        while !marks.iter().all(|&mark| self.is_reached(mark)) {
            self.sleep(&self.shared.progress);
        }
        self.blocked -= 1;
        self.usable(gpu).map(drop)
    }

    /// As [`Self::reach`], for a wait that the program asked for.
    pub fn wait(&mut self, gpu: usize, marks: &[Mark]) -> Result<()> {
        self.reach(gpu, marks)?;
        marks.iter().for_each(|&mark| self.note_wait(mark));
        Ok(())
    }

    pub fn synchronize(&mut self, gpu: usize) -> Result<()> {
        let streams: Vec<_> = self.queues_of(gpu).map(|queue| queue.end.stream).collect();
        streams.into_iter().try_for_each(|stream| self.refuse_if_capturing(stream))?;
        self.wait(gpu, &self.ends(gpu))
    }

    /// Blocks until the work that has been started on a GPU is done, as a real driver may before
    /// it frees memory or loads code. The rest stays queued.
    pub fn settle(&mut self, gpu: usize) -> Result<()> {
        let started: Vec<_> = self.queues_of(gpu).map(Queue::started).collect();
        self.reach(gpu, &started)
    }

    /// Notes a call that a real driver may hold until the GPU is idle, and need not.
    pub fn may_wait(&mut self, gpu: usize, stream: Option<Handle>) {
        let (call, device) = (self.name, self.gpus[gpu].physical);
        self.report.write(&Record::Wait { call, device, stream, ran: 0, left: 0 });
    }

    /// Asks whether some points are reached, and starts the work before them. A host that asks
    /// again, having queued nothing since, is spinning: the report counts that as a wait.
    pub fn query(&mut self, marks: &[Mark]) -> Result<()> {
        let mut spins = false;
        marks.iter().for_each(|&mark| spins |= self.was_asked(mark));
        if !marks.iter().all(|&mark| self.is_reached(mark)) {
            marks.iter().for_each(|&mark| self.start(mark));
            self.dispatch();
            if spins {
                self.unlocked(thread::yield_now);
            }
            return Err(Error::Refused(Code::NotReady));
        }
        for &mark in marks {
            if spins {
                self.note_wait(mark);
            } else {
                self.see(mark);
            }
        }
        Ok(())
    }

    /// Lets a GPU's work end, as its context or its process does, while `goes_on` holds. Work that
    /// waits for others beyond the [`GRACE`] is a fault, and is stopped.
    pub fn drain(&mut self, gpu: usize, goes_on: impl Fn(&Self) -> bool) {
        let since = Instant::now();
        while goes_on(self) {
            let ends = self.ends(gpu);
            if self.gpus[gpu].running.is_empty() && ends.iter().all(|&end| self.is_reached(end)) {
                return ends.into_iter().for_each(|end| self.note_wait(end));
            }
            ends.into_iter().for_each(|end| self.start(end));
            self.dispatch();
            self.stop_overdue(gpu, since);
            self.sleep_at_most(&self.shared.progress, GLANCE);
        }
    }

    /// Runs the work that nobody waited for, so that its faults are seen too.
    pub fn finish(&mut self) {
        // A process that exits under one of its own waits is cut short, and its work with it.
        let is_cut_short = self.blocked > 0;
        let gpus = 0..self.gpus.len();
        // One GPU's kernel may wait for another's.
        for gpu in gpus.clone().filter(|_| !is_cut_short) {
            self.ends(gpu).into_iter().for_each(|end| self.start(end));
        }
        for gpu in gpus {
            self.drain(gpu, |call| !is_cut_short || call.gpus[gpu].is_waiting());
        }
    }

    /// The end of each stream of a GPU, from the one that got work last.
    fn ends(&self, gpu: usize) -> Vec<Mark> {
        let mut ends: Vec<_> = self.queues_of(gpu).map(|queue| queue.end).collect();
        ends.sort_by_key(|end| Reverse(end.number));
        ends
    }

    fn note_wait(&mut self, mark: Mark) {
        self.clock = self.clock.max(mark.time);
        let ran = self.see(mark);
        if ran > 0 && self.report.is_on() {
            let (call, device) = (self.name, self.gpus[mark.gpu].physical);
            let (stream, left) = (Some(mark.stream), self.unseen_kernels(mark.gpu));
            self.report.write(&Record::Wait { call, device, stream, ran, left });
        }
    }

    /// Notes a question, and says whether it was put before with nothing queued since.
    fn was_asked(&mut self, mark: Mark) -> bool {
        let question = (mark.number, self.gpus[mark.gpu].last.map_or(0, |last| last.number));
        let Some(queue) = self.queues.get_mut(&mark.stream) else { return false };
        queue.asked.retain(|&(_, last)| last == question.1);
        let is_repeated = queue.asked.contains(&question);
        if !is_repeated {
            queue.asked.push(question);
        }
        is_repeated
    }
}
