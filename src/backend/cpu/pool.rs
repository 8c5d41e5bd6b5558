//! The threads that run a kernel's parts.
//!
//! A step is dozens of short kernels in a row. So the caller takes a part itself, workers spin
//! between kernels before they sleep, and starting a kernel allocates nothing. Part `i` goes to
//! thread `i`, whose cache still holds what it wrote in the kernel before. On a busy host a worker
//! may not get a core in time, and then the caller takes that part back.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::float_mode::flushing_denormals;
use crate::sys::core;
use crate::{Error, Result};

/// How long an idle thread stays awake: about twice the cost of waking it in a virtual machine. It
/// never yields, which on a busy host would give away a whole time slice for every kernel.
const SPIN: Duration = Duration::from_micros(100);

pub struct Pool {
    workers: Vec<(Arc<Mailbox>, JoinHandle<()>)>,
    /// One kernel at a time uses the mailboxes.
    turn: Mutex<()>,
    /// Whether there is a core for each thread. If not, none spins.
    spread: bool,
}

/// On its own cache lines, since its worker spins on it.
#[derive(Default)]
#[repr(align(128))]
struct Mailbox {
    /// A `Job` on the caller's stack, or null. Whoever swaps it out runs this worker's part.
    job: AtomicPtr<()>,
    callers_core: AtomicU32,
    closed: AtomicBool,
}

struct Job<'a> {
    work: &'a (dyn Fn(usize) + Sync),
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    caller: thread::Thread,
}

impl Job<'_> {
    /// Workers borrow the job, so not even a panic may leave `Pool::run` before they finish.
    fn run(&self, part: usize) {
        if catch_unwind(AssertUnwindSafe(|| flushing_denormals(&|| (self.work)(part)))).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

impl Pool {
    pub fn new(threads: usize) -> Result<Self> {
        let spread = threads > 1 && core::are_enough(threads);
        let mut pool = Self { workers: Vec::new(), turn: Mutex::new(()), spread };
        for part in 1..threads {
            let mailbox = Arc::new(Mailbox::default());
            let theirs = Arc::clone(&mailbox);
            let worker = thread::Builder::new()
                .name(format!("gradwire-{part}"))
                .spawn(move || serve(&theirs, part, spread))
                .map_err(|error| {
                    Error::runtime(format!("cannot start {threads} threads: {error}; use fewer"))
                })?;
            pool.workers.push((mailbox, worker));
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// How many threads are worth using, if each should get at least `grain` of the `work`.
    pub fn parts(&self, work: usize, grain: usize) -> usize {
        (work / grain.max(1)).clamp(1, self.threads())
    }

    /// Calls `work` with each number below `parts`, at most one for each thread, and waits.
    pub fn run(&self, parts: usize, work: &(dyn Fn(usize) + Sync)) {
        if parts <= 1 {
            return flushing_denormals(&|| work(0));
        }
        let helpers = &self.workers[..parts - 1];
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let job = Job {
            work,
            unfinished: AtomicUsize::new(helpers.len()),
            panicked: AtomicBool::new(false),
            caller: thread::current(),
        };
        for (mailbox, worker) in helpers {
            mailbox.callers_core.store(core::current(), Relaxed);
            mailbox.job.store((&raw const job).cast_mut().cast(), Release);
            worker.thread().unpark();
        }
        job.run(0);
        for (part, (mailbox, _)) in (1..).zip(helpers) {
            if !mailbox.job.swap(std::ptr::null_mut(), Relaxed).is_null() {
                job.run(part);
                job.unfinished.fetch_sub(1, Relaxed);
            }
        }
        while job.unfinished.load(Acquire) > 0 {
            doze(self.spread, || job.unfinished.load(Relaxed) == 0);
        }
        assert!(!job.panicked.load(Relaxed), "a kernel panicked");
    }

    /// Shares `items` among `parts` threads. Each output holds equally many elements for each item,
    /// perhaps none, and `work` gets its part's number, items and pieces of the outputs.
    pub fn split<T: Send, const N: usize>(
        &self,
        parts: usize,
        items: usize,
        outputs: [&mut [T]; N],
        work: impl Fn(usize, Range<usize>, [&mut [T]; N]) + Sync,
    ) {
        if items == 0 {
            return;
        }
        // Boundaries between single elements fall on whole cache lines.
        let unit = if items > 1024 * parts { 16 } else { 1 };
        let outputs = outputs.map(|output| (output.len() / items, Shared(output.as_mut_ptr())));
        self.run(parts, &|part| {
            let range = share(items, unit, parts, part);
            let pieces = outputs.each_ref().map(|(width, start)| {
                // SAFETY: the outputs are borrowed for this call, `items · width` is within each,
                // and the parts' ranges are disjoint.
                unsafe {
                    let first = start.get().add(range.start * width);
                    std::slice::from_raw_parts_mut(first, range.len() * width)
                }
            });
            work(part, range, pieces);
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for (mailbox, worker) in self.workers.drain(..) {
            mailbox.closed.store(true, Release);
            worker.thread().unpark();
            // Workers catch their kernels' panics, so there is nothing to report.
            let _ = worker.join();
        }
    }
}

fn serve(mailbox: &Mailbox, part: usize, spread: bool) {
    while !mailbox.closed.load(Acquire) {
        doze(spread, || !mailbox.job.load(Relaxed).is_null());
        if spread && core::is_current(mailbox.callers_core.load(Relaxed)) {
            core::step_aside();
        }
        let job = mailbox.job.swap(std::ptr::null_mut(), Acquire).cast::<Job<'_>>();
        // SAFETY: `Pool::run` keeps the job alive until `unfinished` is 0, which is our last use.
        let Some(job) = (unsafe { job.as_ref() }) else { continue };
        job.run(part);
        let caller = job.caller.clone();
        if job.unfinished.fetch_sub(1, Release) == 1 {
            caller.unpark();
        }
    }
}

/// Waits until `ready`, or until the thread is unparked for any reason.
fn doze(spin: bool, ready: impl Fn() -> bool) {
    let start = Instant::now();
    while !ready() {
        if !spin || start.elapsed() > SPIN {
            return thread::park();
        }
        std::hint::spin_loop();
    }
}

/// Part `part` of `0..len`, cut into `parts` near-equal ranges at multiples of `unit`.
pub fn share(len: usize, unit: usize, parts: usize, part: usize) -> Range<usize> {
    let units = len.div_ceil(unit);
    let edge = |part: usize| ((units * part).div_ceil(parts) * unit).min(len);
    edge(part)..edge(part + 1)
}

/// The ways to cut one side of a grid of this many parts, from the fewest cuts up.
pub fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number).filter(move |divisor| number.is_multiple_of(*divisor))
}

/// Cuts a range into consecutive blocks of `size`, of which the last may be short.
#[inline(always)]
pub fn blocks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let mut start = range.start;
    std::iter::from_fn(move || {
        let block = start..range.end.min(start + size);
        start = block.end;
        (!block.is_empty()).then_some(block)
    })
}

/// A pointer that a kernel's threads all use, each for its own elements.
#[derive(Clone, Copy)]
pub struct Shared<T = f32>(pub *mut T);

// SAFETY: holding the pointer is harmless. Whoever uses it shows that the threads do not collide.
unsafe impl<T: Send> Sync for Shared<T> {}

impl<T> Shared<T> {
    /// The pointer. As a method, it makes closures capture the wrapper and not its field.
    pub fn get(&self) -> *mut T {
        self.0
    }
}
