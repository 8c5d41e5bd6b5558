//! Kernels that spin on flags: who runs meanwhile, and how the spin ends.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gradwire_sim::Conditions;
use gradwire_sim::FaultKind::{Deadlock, OutOfBounds, Stopped};

use crate::{Gpu, THREADS, peers, spin, together};

/// Runs a body on a device that has a peer, and calls `nap` with the number of each nap.
fn napping(
    body: &str,
    blocks: u32,
    resident: Option<u32>,
    nap: impl Fn(&Gpu, u32) -> bool,
) -> Result<u32, gradwire_sim::Fault> {
    let ([gpu, peer], stop, naps) = (peers(), AtomicBool::new(false), Cell::new(0));
    let on_wait = || {
        naps.set(naps.get() + 1);
        stop.store(!nap(&gpu, naps.get()), Relaxed);
    };
    let conditions = Conditions {
        resident_threads: resident.map(|blocks| (blocks * THREADS) as usize),
        stop: Some(&stop),
        on_wait: Some(&on_wait),
        delays: None,
    };
    gpu.run_under(body, peer.inbox, blocks, &conditions).map(|_| naps.get())
}

#[test]
fn a_ring_passes_its_words_round_under_delays() {
    const LAPS: u32 = 200;
    // Each step adds one to what came in and sends it on, through one of 8 slots.
    let body = format!(
        "mov.u32 %r0, %t; mov.u32 %r1, 0;
        STEP: add.u32 %r1, %r1, 1; and.b32 %r2, %r1, 7;
        mad.wide.u32 %d0, %r2, 256, %theirs; mad.wide.u32 %d1, %r2, 256, %mine;
        st.global.u32 [%d0], %r0; bar.sync 0;
        @%first st.release.sys.global.u32 [%peer], %r1;
        {} bar.sync 0;
        ld.global.u32 %r0, [%d1]; add.u32 %r0, %r0, 1;
        setp.lt.u32 %p0, %r1, {LAPS}; @%p0 bra STEP;
        st.global.u32 [%mine], %r0;",
        spin("acquire.sys", "%own", "%r1")
    );
    for delays in [None, Some(1), Some(2)] {
        let gpus = peers::<4>();
        together(&gpus, &[body.as_str(); 4], delays).unwrap_or_else(|fault| panic!("{fault}"));
        for gpu in &gpus {
            assert_eq!(gpu.words(gpu.inbox), (LAPS..LAPS + THREADS).collect::<Vec<_>>());
        }
    }
}

#[test]
fn delays_change_the_order_of_blocks_and_repeat_with_their_seed() {
    // Each block leaves its number after a flag, so the word names the one that went last.
    let body = "st.relaxed.gpu.global.u32 [%own], 1; st.volatile.global.u32 [%mine], %b;";
    let last = |delays| {
        let gpu = Gpu::new(0);
        gpu.run_under(body, 0, 8, &Conditions { delays, ..Conditions::default() }).unwrap();
        gpu.words(gpu.inbox)[0]
    };
    let seeded = || (0..16).map(Some).map(last).collect::<Vec<_>>();
    assert_eq!(last(None), 7);
    assert!(seeded().iter().any(|&block| block != 7));
    assert_eq!(seeded(), seeded());
}

#[test]
fn a_spin_lets_other_lanes_and_warps_run() {
    let wait = spin("relaxed.cta", "%own", "1");
    let guarded = "SPIN: @%first ld.relaxed.cta.global.u32 %r0, [%own]; nanosleep.u32 100;
        setp.eq.and.u32 %p1, %r0, 0, %first; @%p1 bra SPIN;";
    for thread in [1, 63] {
        let raise = format!("setp.eq.u32 %p0, %t, {thread}; @%p0 st.relaxed.cta.u32 [%own], 1;");
        for wait in [wait.as_str(), guarded] {
            assert_eq!(napping(&format!("{wait} {raise}"), 1, None, |_, _| false).unwrap(), 0);
        }
    }
}

#[test]
fn blocks_that_wait_for_each_other_must_all_be_resident() {
    let wait = spin("acquire.gpu", "%own", "1");
    let body = format!("setp.eq.u32 %p0, %b, 2; @%p0 st.release.gpu.global.u32 [%own], 1; {wait}");
    assert_eq!(napping(&body, 3, Some(3), |_, _| false).unwrap(), 0);
    assert_eq!(napping(&body, 3, Some(2), |_, naps| naps < 5).unwrap_err().kind, Stopped);

    // With no peer, nobody could end that wait.
    let conditions = Conditions { resident_threads: Some(64), ..Conditions::default() };
    assert_eq!(Gpu::new(0).run_under(&body, 0, 3, &conditions).unwrap_err().kind, Deadlock);
}

#[test]
fn a_stopped_kernel_says_where_it_was() {
    let fault = napping(&spin("acquire.sys", "%own", "1"), 1, None, |_, _| false).unwrap_err();
    assert_eq!((fault.kind, fault.place.unwrap().thread), (Stopped, [0; 3]));
}

#[test]
fn a_stalled_grid_gets_to_its_abort_check_in_a_few_naps() {
    let body = "@!%first ret; mov.u32 %r1, 0;
        SPIN: ld.relaxed.sys.global.u32 %r0, [%own]; setp.ne.u32 %p0, %r0, 0; @%p0 trap;
        add.u32 %r1, %r1, 1; and.b32 %r2, %r1, 1023; setp.ne.u32 %p0, %r2, 0; @%p0 bra SPIN;
        ld.relaxed.sys.global.u32 %r0, [%own+4]; setp.eq.u32 %p0, %r0, 0; @%p0 bra SPIN;";
    let abort = |gpu: &Gpu, naps| naps != 20 || gpu.memory.write(gpu.inbox + 4, &[1]).is_ok();
    let naps = napping(body, 16, None, abort).unwrap();
    assert!((20..32).contains(&naps), "{naps}");
}

#[test]
fn memory_that_is_freed_under_a_kernel_ends_it() {
    let free = |gpu: &Gpu, _| gpu.memory.free(gpu.inbox).is_ok();
    let fault = napping(&spin("acquire.sys", "%own", "1"), 1, None, free).unwrap_err();
    assert!(fault.kind == OutOfBounds && fault.message.contains("freed"), "{fault}");
}
