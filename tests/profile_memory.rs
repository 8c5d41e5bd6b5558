//! A recording's memory, as the allocator sees it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use gradwire::profile::{Layer, Phase, RankStep, Recording, Report, Span, analyze};

static HELD: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[allow(unsafe_code, reason = "an allocator cannot be written without it")]
// SAFETY: every call goes on to the system's allocator, unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.fetch_add(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_million_steps_take_no_more_memory_than_a_hundred_thousand() {
    let mut recording = Recording::new(2).unwrap().with_trace();
    let (layer, mut early) = (recording.add_layer(Layer::new("a")), 0);
    for number in 1..=1_000_000 {
        let at = |us| Duration::from_micros(100 * number + us);
        let spans = [
            Span::new(Phase::Compute, at(0)..at(80)).of(layer),
            Span::new(Phase::Communication, at(80)..at(90)).of(layer).sending(1 << 20),
            Span::new(Phase::Save, at(90)..at(90 + number % 2)),
        ];
        let step = RankStep::new(at(0)..at(90), &spans);
        recording.add_step(number, Some(1.0), &[step.clone(), step]).unwrap();
        if number == 100_000 {
            early = HELD.load(Relaxed);
        }
    }
    let late = HELD.load(Relaxed);
    // The test harness has a thread of its own.
    assert!(late.abs_diff(early) < 4096 && late < 12 << 20, "{early} bytes, and then {late}");

    assert_eq!(analyze(&recording).steps, 999_999);
    let mut trace = Vec::new();
    recording.write_trace(&mut trace).unwrap();
    let page = Report::new(&recording, "", "").to_string();
    assert!(trace.len() < 16 << 20 && page.len() < 1 << 20 && page.contains("1,000,000"));
}
