//! Loading batches ahead of training, on threads of their own. Each thread fills whole batches.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use super::array::reserve;
use super::dataset::Scratch;
use super::schedule::Sampler;
use super::{Batch, Dataset, Schedule};
use crate::{Error, Result};

/// One batch in use and one ready, beside those being filled.
const SPARE_BUFFERS: usize = 2;

/// The most memory in batches being filled. It leaves six threads for 256 images of 224×224.
const MAX_FILLING_BYTES: u64 = 1 << 30;

/// The batches of one [`Schedule`], in order. Dropping it stops its threads within one sample.
pub(crate) struct Loader {
    shared: Arc<Shared>,
    current: Option<Batch>,
    /// The number of batches handed out.
    taken: u64,
    threads: Vec<JoinHandle<()>>,
}

/// Locks and queues of fixed capacity. A channel would allocate when it first has to wait.
struct Shared {
    dataset: Dataset,
    accumulate: u64,
    /// The step of the first batch.
    first_step: u64,
    batches: u64,
    /// Held while waiting for a buffer, so that the earliest batch always has one.
    turn: Mutex<Turn>,
    queues: Mutex<Queues>,
    changed: Condvar,
    stop: AtomicBool,
}

struct Turn {
    sampler: Sampler,
    /// The number of batches begun.
    begun: u64,
}

struct Queues {
    empty: VecDeque<Batch>,
    /// A ring with a place for each buffer.
    ready: Vec<Option<Result<Batch>>>,
}

impl Queues {
    fn place(&mut self, batch: u64) -> &mut Option<Result<Batch>> {
        let place = batch % self.ready.len() as u64;
        &mut self.ready[place as usize]
    }
}

impl Loader {
    /// What [`start`](Self::start) allocates. Each thread also holds one image at its full size.
    pub fn bytes(dataset: &Dataset, schedule: &Schedule) -> u64 {
        let (threads, batch) = threads_and_bytes(dataset, schedule);
        let indices = dataset.len() + threads * schedule.largest_share(dataset.len());
        let kept = (indices * size_of::<usize>()) as u64 + threads as u64 * Scratch::bytes(dataset);
        batch.saturating_mul((threads + SPARE_BUFFERS) as u64).saturating_add(kept)
    }

    pub fn start(dataset: Dataset, schedule: Schedule) -> Result<Self> {
        Self::start_after(dataset, schedule, 0)
    }

    /// Leaves out the first `done` steps, at no cost. The others get the batches that they would.
    pub fn start_after(dataset: Dataset, schedule: Schedule, done: u64) -> Result<Self> {
        let sampler = Sampler::new(schedule, dataset.len())?;
        let rows = schedule.largest_share(dataset.len());
        let (threads, _) = threads_and_bytes(&dataset, &schedule);
        let buffers = 0..threads + SPARE_BUFFERS;
        let empty = buffers.clone().map(|_| dataset.empty_batch(rows)).collect::<Result<_>>()?;
        let accumulate = schedule.accumulate as u64;
        let shared = Arc::new(Shared {
            dataset,
            accumulate,
            first_step: done,
            batches: schedule.steps.saturating_sub(done).saturating_mul(accumulate),
            turn: Mutex::new(Turn { sampler, begun: 0 }),
            queues: Mutex::new(Queues { empty, ready: buffers.map(|_| None).collect() }),
            changed: Condvar::new(),
            stop: AtomicBool::new(false),
        });

        let mut loader = Self { shared, current: None, taken: 0, threads: Vec::new() };
        for _ in 0..threads {
            let shared = Arc::clone(&loader.shared);
            let (samples, scratch) = (reserve(rows)?, Scratch::new(&shared.dataset)?);
            let builder = thread::Builder::new().name("gradwire-data".into());
            let thread = builder.spawn(move || shared.load(samples, scratch)).map_err(|error| {
                Error::runtime(format!("cannot start a thread for data: {error}"))
            })?;
            loader.threads.push(thread);
        }
        Ok(loader)
    }

    /// Waits for the next batch: `accumulate` of them for each step, empty shares included.
    pub fn next(&mut self) -> Result<&Batch> {
        if let Some(used) = self.current.take() {
            self.shared.update(|queues| queues.empty.push_back(used));
        }
        if self.taken == self.shared.batches {
            return Err(Error::runtime("the loader was asked for a batch after its last"));
        }
        let batch = self.shared.wait_for(|queues| match queues.place(self.taken) {
            Some(Err(error)) => Some(Err(error.clone())),
            place => place.take(),
        })?;
        self.taken += 1;
        Ok(self.current.insert(batch))
    }
}

/// The number of threads, and the size of one buffer.
fn threads_and_bytes(dataset: &Dataset, schedule: &Schedule) -> (usize, u64) {
    let rows = schedule.largest_share(dataset.len()) as u64;
    let bytes = rows.saturating_mul(dataset.bytes_per_row());
    (dataset.threads().min((MAX_FILLING_BYTES / bytes.max(1)) as usize).max(1), bytes)
}

impl Drop for Loader {
    fn drop(&mut self) {
        // Under the lock, so that a thread cannot miss it between looking and sleeping.
        self.shared.update(|_| self.shared.stop.store(true, Ordering::Relaxed));
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn load(&self, mut samples: Vec<usize>, mut scratch: Scratch) {
        while let Some((number, epoch, mut batch)) = self.begin(&mut samples) {
            let fill = || {
                self.dataset.resize(&mut batch, samples.len());
                for (row, &sample) in samples.iter().enumerate().take_while(|_| !self.stopped()) {
                    self.dataset.read(sample, epoch, &mut batch, row, &mut scratch)?;
                }
                Ok(batch)
            };
            let filled = catch_unwind(AssertUnwindSafe(fill))
                .unwrap_or_else(|_| Err(Error::runtime("a thread that loads data panicked")));
            let has_failed = filled.is_err();
            self.update(|queues| *queues.place(number) = Some(filled));
            if has_failed {
                return;
            }
        }
    }

    /// Lists the samples of the next batch, and gives its number, its epoch and its buffer.
    fn begin(&self, samples: &mut Vec<usize>) -> Option<(u64, u64, Batch)> {
        let mut turn = lock(&self.turn);
        let number = Some(turn.begun).filter(|&begun| begun < self.batches)?;
        let mut batch = self.wait_for(|queues| match self.stopped() {
            true => Some(None),
            false => queues.empty.pop_front().map(Some),
        })?;
        turn.begun += 1;
        let (step, part) = (self.first_step + number / self.accumulate, number % self.accumulate);
        let share = turn.sampler.share(step, part as usize);
        samples.clear();
        samples.extend_from_slice(share.samples);
        (batch.step_rows, batch.part) = (share.step_rows, share.part);
        Some((number, share.epoch, batch))
    }

    fn stopped(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    fn update(&self, change: impl FnOnce(&mut Queues)) {
        change(&mut lock(&self.queues));
        self.changed.notify_all();
    }

    fn wait_for<T>(&self, mut take: impl FnMut(&mut Queues) -> Option<T>) -> T {
        let mut queues = lock(&self.queues);
        loop {
            if let Some(taken) = take(&mut queues) {
                return taken;
            }
            queues = self.changed.wait(queues).unwrap_or_else(PoisonError::into_inner);
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
