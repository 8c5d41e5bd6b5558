//! The threads that run started work, off the driver's lock.
//!
//! GPUs run side by side. Each does one thing at a time, except that work which has had to wait for
//! others lets the GPU's other streams go on beside it.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Instant;

use super::pinned::Pinned;
use super::queue::Mark;
use super::wait::GRACE;
use super::work::{Target, Work};
use super::{Call, Code, Driver, Shared};
use crate::{Conditions, Fault, FaultKind};

/// An operation that a worker has in hand.
#[derive(Default)]
pub struct Running {
    /// When it first waited for others, and when last.
    pub waited: Option<(Instant, Instant)>,
    /// It waits from its start to its end, as far as the driver knows, and cannot be stopped.
    is_host_function: bool,
    stop: Arc<AtomicBool>,
    /// Mapped host memory that was freed meanwhile, and that it may still touch.
    pub kept: Vec<Arc<Pinned>>,
}

impl Running {
    /// Whether it has waited for longer than the grace since a moment.
    fn is_overdue(&self, since: Instant) -> bool {
        self.waited.is_some_and(|(first, last)| {
            let last = if self.is_host_function { Instant::now() } else { last };
            last.saturating_duration_since(first.max(since)) > GRACE
        })
    }
}

impl Call {
    /// Finds a worker if anything can run. That one finds the next.
    pub fn dispatch(&mut self) {
        if self.runnable().is_none() {
            return;
        }
        if self.idle_workers > 0 {
            return self.shared.work.notify_one();
        }
        let shared = self.shared;
        let worker = thread::Builder::new().name("simulated GPU".into());
        worker.spawn(move || shared.enter("a worker").serve()).expect("a worker cannot start");
        self.idle_workers += 1;
    }

    fn serve(mut self) {
        loop {
            while let Some((mark, work)) = self.take_runnable() {
                self.idle_workers -= 1;
                self.execute(mark, work);
                self.idle_workers += 1;
                self.shared.progress.notify_all();
            }
            self.sleep(&self.shared.work);
        }
    }

    fn execute(&mut self, mark: Mark, work: Work) {
        let is_host_function = matches!(work, Work::Host(_));
        let waited = is_host_function.then(|| (Instant::now(), Instant::now()));
        let running = Running { waited, is_host_function, ..Running::default() };
        let (stop, memory) = (running.stop.clone(), self.gpus[mark.gpu].memory.clone());
        self.gpus[mark.gpu].running.insert(mark.number, running);
        self.dispatch();

        let (shared, architecture) = (self.shared, self.settings.architecture);
        let target = Target { memory: &memory, launch_only: self.settings.launch_only };
        let conditions = Conditions {
            resident_threads: Some(architecture.resident_threads()),
            delays: self.settings.delays.map(|seed| seed.rotate_left(32) ^ mark.number),
            stop: Some(&stop),
            on_wait: Some(&|| note_waiting(shared, mark)),
        };
        let run = AssertUnwindSafe(|| work.run(target, &conditions));
        let outcome = self.unlocked(|| panic::catch_unwind(run));

        if self.gpus[mark.gpu].running.remove(&mark.number).is_none() {
            return;
        }
        let device = self.gpus[mark.gpu].physical;
        match outcome {
            Ok(Ok(Some((kernel, counters)))) => {
                self.report.write(&kernel.record(device, &counters))
            }
            Ok(Ok(None)) => {}
            Ok(Err(fault)) => self.fail(mark.gpu, Code::sticky(&fault), &describe(&fault)),
            Err(_) => self.fail(mark.gpu, Code::Unknown, "the simulator panicked"),
        }
        self.queues.entry(mark.stream).and_modify(|queue| queue.complete(mark.number));
    }

    /// Ends the work of a GPU that has waited for longer than the grace since a moment.
    pub fn stop_overdue(&mut self, gpu: usize, since: Instant) {
        let mut is_stuck = false;
        self.gpus[gpu].running.retain(|_, running| {
            let is_overdue = running.is_overdue(since);
            // A kernel then reports where it was spinning.
            running.stop.fetch_or(is_overdue, Ordering::Relaxed);
            let is_given_up = is_overdue && running.is_host_function;
            is_stuck |= is_given_up;
            !is_given_up
        });
        if is_stuck {
            let message = "a host function still blocks as its context or process ends";
            self.fail(gpu, Code::LaunchTimeout, message);
            self.shared.progress.notify_all();
        }
    }
}

impl Driver {
    /// Reports a GPU's first fault, ends the rest of its work, and makes the error stick.
    fn fail(&mut self, gpu: usize, code: Code, message: &str) {
        let failed = &mut self.gpus[gpu];
        if failed.failure.is_some() {
            return;
        }
        failed.failure = Some(code);
        self.report.fault(&format!("GPU {}: {message}", failed.physical));
        failed.running.values().for_each(|running| running.stop.store(true, Ordering::Relaxed));
        self.queues.values_mut().filter(|queue| queue.gpu == gpu).for_each(|queue| queue.abandon());
    }
}

fn note_waiting(shared: &'static Shared, mark: Mark) {
    let (mut call, now) = (shared.enter("a worker"), Instant::now());
    let Some(running) = call.gpus[mark.gpu].running.get_mut(&mark.number) else { return };
    let first = running.waited.map(|(first, _)| first);
    running.waited = Some((first.unwrap_or(now), now));
    if first.is_none() {
        call.dispatch();
    }
}

fn describe(fault: &Fault) -> String {
    match fault.kind {
        FaultKind::Stopped => {
            format!("a kernel still spins as its context or process ends: {fault}")
        }
        _ => fault.to_string(),
    }
}
