//! What each thread knows to be over, in a block whose threads also meet at barriers that only some
//! of them share, and which starts work that no thread does.
//!
//! Each thread has a vector clock. An arrival adds it to the barrier's, and a wait adds the barrier's
//! to it. So, as with the block's barrier, a race does not depend on the order in which warps ran.

use std::rc::Rc;

use super::order::{Stamp, THREAD};
use crate::registers::{Mask, lanes};

/// Something that finishes its work in order, and is waited for by count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Engine {
    /// The loads that the phases of the barrier at this address count.
    Loads(u64),
    /// This thread's groups of stores.
    Stores(usize),
    /// This warpgroup's groups of products.
    Products(usize),
}

/// Work that is over once its engine has finished `count`. With 0 it stands for none.
#[derive(Clone, Copy, Default)]
pub(super) struct Job {
    /// Its place in a clock.
    pub engine: u32,
    pub count: u32,
}

/// For each thread the time before which its accesses are over, then for each the time of its last
/// proxy fence, and then each engine's count. What is missing is 0.
#[derive(Clone, Default)]
pub(super) struct Clock(Vec<u32>);

impl Clock {
    #[inline]
    fn get(&self, at: usize) -> u32 {
        self.0.get(at).copied().unwrap_or(0)
    }

    fn raise(&mut self, at: usize, value: u32) {
        self.0.resize(self.0.len().max(at + 1), 0);
        self.0[at] = self.0[at].max(value);
    }

    fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, &other)| *own = other.max(*own));
    }

    pub fn finish(&mut self, job: Job) {
        self.raise(job.engine as usize, job.count);
    }
}

pub(super) struct Clocks {
    /// Threads that know the same share one.
    known: Vec<Rc<Clock>>,
    /// The time of each thread's last proxy fence.
    pub fences: Vec<Stamp>,
    /// Each with the count of the last work that it was given.
    engines: Vec<(Engine, u32)>,
}

impl Clocks {
    pub fn new(threads: usize) -> Self {
        let nothing = Rc::new(Clock::default());
        let known = (0..threads).map(|_| Rc::clone(&nothing)).collect();
        Self { known, fences: vec![0; threads], engines: Vec::new() }
    }

    pub fn threads(&self) -> usize {
        self.known.len()
    }

    pub fn job(&mut self, engine: Engine, count: u32) -> Job {
        let index =
            self.engines.iter().position(|&(other, _)| other == engine).unwrap_or_else(|| {
                self.engines.push((engine, 0));
                self.engines.len() - 1
            });
        Job { engine: (2 * self.threads() + index) as u32, count }
    }

    /// As [`Self::job`], for work that someone must wait for before the block ends.
    pub fn start(&mut self, engine: Engine, count: u32) -> Job {
        let (job, first) = (self.job(engine, count), 2 * self.threads());
        let last = &mut self.engines[job.engine as usize - first].1;
        *last = count.max(*last);
        job
    }

    pub fn engine(&self, job: Job) -> Engine {
        self.engines[job.engine as usize - 2 * self.threads()].0
    }

    /// An engine whose last work no thread has waited for.
    pub fn unfinished(&self) -> Option<Engine> {
        let mut places = (2 * self.threads()..).zip(&self.engines);
        let (_, (engine, _)) =
            places.find(|&(at, &(_, count))| self.known.iter().all(|it| it.get(at) < count))?;
        Some(*engine)
    }

    #[inline]
    pub fn is_over(&self, job: Job, thread: usize) -> bool {
        self.known[thread].get(job.engine as usize) >= job.count
    }

    #[inline]
    pub fn precedes(&self, access: Stamp, thread: usize) -> bool {
        access < self.known[thread].get((access & THREAD) as usize)
    }

    /// Whether the thread that made a store then made a proxy fence, as far as `thread` knows.
    #[inline]
    pub fn is_fenced(&self, store: Stamp, thread: usize) -> bool {
        let writer = (store & THREAD) as usize;
        let own = if writer == thread { self.fences[thread] } else { 0 };
        store < own.max(self.known[thread].get(self.threads() + writer))
    }

    /// One thread for each different clock among some lanes.
    pub fn witnesses(&self, first_thread: usize, mask: Mask) -> Vec<usize> {
        let mut threads: Vec<_> = lanes(mask).map(|lane| first_thread + lane).collect();
        threads.dedup_by(|a, b| Rc::ptr_eq(&self.known[*a], &self.known[*b]));
        threads
    }

    /// Adds to a clock all that some lanes know, and all that they did before `now`.
    pub fn release(&self, first_thread: usize, mask: Mask, now: Stamp, into: &mut Clock) {
        self.witnesses(first_thread, mask).into_iter().for_each(|it| into.join(&self.known[it]));
        for thread in lanes(mask).map(|lane| first_thread + lane) {
            into.raise(thread, now);
            into.raise(self.threads() + thread, self.fences[thread]);
        }
    }

    pub fn acquire(&mut self, first_thread: usize, mask: Mask, from: &Clock) {
        let mut last: Option<(Rc<Clock>, Rc<Clock>)> = None;
        for lane in lanes(mask) {
            let known = &mut self.known[first_thread + lane];
            let (old, new) =
                last.take().filter(|it| Rc::ptr_eq(&it.0, known)).unwrap_or_else(|| {
                    let mut joined = Clock::clone(known);
                    joined.join(from);
                    (Rc::clone(known), Rc::new(joined))
                });
            *known = Rc::clone(&new);
            last = Some((old, new));
        }
    }

    /// Tells some lanes that a job is over.
    pub fn finish(&mut self, first_thread: usize, mask: Mask, job: Job) {
        let mut news = Clock::default();
        news.finish(job);
        self.acquire(first_thread, mask, &news);
    }

    /// Lets every thread know what any does.
    pub fn synchronize_block(&mut self, now: Stamp) {
        let mut all = Clock::default();
        (0..self.threads()).for_each(|thread| self.release(thread, 1, now, &mut all));
        self.known.fill(Rc::new(all));
    }
}
