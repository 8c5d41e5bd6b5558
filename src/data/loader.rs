//! Loading batches ahead of training, on a thread of their own.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use super::dataset::Scratch;
use super::schedule::Sampler;
use super::{Batch, Dataset, Schedule};
use crate::{Error, Result};

/// One batch in use, one ready and one being filled.
const BUFFERS: usize = 3;

/// The batches of one [`Schedule`], in order. Dropping it stops its thread within one sample.
pub(crate) struct Loader {
    shared: Arc<Shared>,
    current: Option<Batch>,
    thread: Option<JoinHandle<()>>,
}

/// A lock and queues of fixed capacity. A channel would allocate when it first has to wait.
struct Shared {
    queues: Mutex<Queues>,
    changed: Condvar,
    stop: AtomicBool,
}

struct Queues {
    empty: VecDeque<Batch>,
    ready: VecDeque<Batch>,
    /// Why there is nothing after `ready`, once the thread has ended.
    end: Option<Error>,
}

impl Loader {
    /// What [`start`](Self::start) allocates. Decoding also holds one image at its full size.
    pub fn bytes(dataset: &Dataset, schedule: &Schedule) -> u64 {
        let rows = schedule.largest_share(dataset.len()) as u64;
        let order = (dataset.len() * size_of::<usize>()) as u64;
        let batch = rows.saturating_mul(dataset.bytes_per_row());
        batch.saturating_mul(BUFFERS as u64).saturating_add(order + Scratch::BYTES)
    }

    pub fn start(dataset: Dataset, schedule: Schedule) -> Result<Self> {
        Self::start_after(dataset, schedule, 0)
    }

    /// Leaves out the first `done` steps, at no cost. The others get the batches that they would.
    pub fn start_after(dataset: Dataset, schedule: Schedule, done: u64) -> Result<Self> {
        let sampler = Sampler::new(schedule, dataset.len())?;
        let rows = schedule.largest_share(dataset.len());
        let mut empty = VecDeque::with_capacity(BUFFERS);
        for _ in 0..BUFFERS {
            empty.push_back(dataset.empty_batch(rows)?);
        }
        let queues = Queues { empty, ready: VecDeque::with_capacity(BUFFERS), end: None };
        let shared = Arc::new(Shared {
            queues: Mutex::new(queues),
            changed: Condvar::new(),
            stop: AtomicBool::new(false),
        });

        let theirs = Arc::clone(&shared);
        let work = move || {
            let load = AssertUnwindSafe(|| theirs.load(&dataset, &schedule, sampler, done));
            let end = match catch_unwind(load) {
                Ok(Ok(())) => Error::runtime("the loader was asked for a batch after its last"),
                Ok(Err(error)) => error,
                Err(_) => Error::runtime("the thread that loads data panicked"),
            };
            theirs.update(|queues| queues.end = Some(end));
        };
        let thread = thread::Builder::new().name("gradwire-data".into()).spawn(work);
        let thread = thread
            .map_err(|error| Error::runtime(format!("cannot start a thread for data: {error}")))?;
        Ok(Self { shared, current: None, thread: Some(thread) })
    }

    /// Waits for the next batch: `accumulate` of them for each step, empty shares included.
    pub fn next(&mut self) -> Result<&Batch> {
        if let Some(used) = self.current.take() {
            self.shared.update(|queues| queues.empty.push_back(used));
        }
        let batch = self.shared.wait_for(|queues| {
            queues.ready.pop_front().map(Ok).or_else(|| queues.end.clone().map(Err))
        })?;
        Ok(self.current.insert(batch))
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        // Under the lock, so that the thread cannot miss it between looking and sleeping.
        self.shared.update(|_| self.shared.stop.store(true, Ordering::Relaxed));
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn load(
        &self,
        dataset: &Dataset,
        schedule: &Schedule,
        mut sampler: Sampler,
        done: u64,
    ) -> Result<()> {
        let stopped = || self.stop.load(Ordering::Relaxed);
        let mut scratch = Scratch::default();
        for step in done..schedule.steps {
            for part in 0..schedule.accumulate {
                let free = |queues: &mut Queues| match stopped() {
                    true => Some(None),
                    false => queues.empty.pop_front().map(Some),
                };
                let Some(mut batch) = self.wait_for(free) else { return Ok(()) };
                let share = sampler.share(step, part);
                dataset.resize(&mut batch, share.samples.len());
                (batch.step_rows, batch.part) = (share.step_rows, share.part);
                for (row, &sample) in share.samples.iter().enumerate() {
                    if stopped() {
                        return Ok(());
                    }
                    dataset.read(sample, &mut batch, row, &mut scratch)?;
                }
                self.update(|queues| queues.ready.push_back(batch));
            }
        }
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, Queues> {
        self.queues.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn update(&self, change: impl FnOnce(&mut Queues)) {
        change(&mut self.lock());
        self.changed.notify_all();
    }

    fn wait_for<T>(&self, mut take: impl FnMut(&mut Queues) -> Option<T>) -> T {
        let mut queues = self.lock();
        loop {
            if let Some(taken) = take(&mut queues) {
                return taken;
            }
            queues = self.changed.wait(queues).unwrap_or_else(PoisonError::into_inner);
        }
    }
}
