//! Models of the collectives' flags, which loom runs in every order that it can tell apart, and with
//! every stale value that the C++ memory model lets a load return.
//!
//! A model is a small copy of a protocol, so change it with the code that it names. Each can also be
//! weakened in one way at a time, and loom must then find the fault.
//!
//! A spin is modelled as one poll, after which a thread that is not served gives up. Failed polls
//! change nothing, so that loses no behaviour, and it covers an abort at every wait. Counters have
//! one writer and only grow, so if one order runs to the end, as [`holds`] demands, none deadlocks.

mod bell;
mod gpu;
mod shm;

use std::panic::{self, UnwindSafe};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{self, Relaxed};

/// What loom says of two accesses to a cell that nothing orders.
const RACE: &str = "Causality violation";

/// Checks a model, which returns `None` from an order in which some thread gave up.
fn holds(model: impl Fn() -> Option<()> + Send + Sync + 'static) {
    let finished = Arc::new(AtomicUsize::new(0));
    let count = Arc::clone(&finished);
    let mut builder = loom::model::Builder::new();
    // The environment could otherwise cut the search short.
    (builder.preemption_bound, builder.max_permutations, builder.max_duration) = (None, None, None);
    builder.check(move || {
        count.fetch_add(usize::from(model().is_some()), Relaxed);
    });
    assert!(finished.load(Relaxed) > 0, "no order runs to the end");
}

/// Checks that a model fails, and for the right reason.
#[track_caller]
fn fails(reason: &str, model: impl Fn() -> Option<()> + Send + Sync + UnwindSafe + 'static) {
    let panic = panic::catch_unwind(|| holds(model)).expect_err("loom found no fault");
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
    assert!(text.contains(reason), "expected {reason:?}, but the model failed with: {text}");
}

/// Runs each job on a thread, and tells whether all got to their ends.
fn together<F: FnOnce() -> Option<()> + 'static>(jobs: impl IntoIterator<Item = F>) -> Option<()> {
    let mut jobs = jobs.into_iter();
    let first = jobs.next()?;
    let others: Vec<_> = jobs.map(loom::thread::spawn).collect();
    let mut ends = vec![first()];
    ends.extend(others.into_iter().map(|thread| thread.join().unwrap()));
    ends.into_iter().collect()
}

/// `ordering`, or none if this is what is weakened.
fn unless(weakened: bool, ordering: Ordering) -> Ordering {
    if weakened { Relaxed } else { ordering }
}
