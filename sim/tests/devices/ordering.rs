//! Each check between devices catches a faulty pair of kernels, and passes the sound one.

use gradwire_sim::FaultKind::{self, *};
use gradwire_sim::{Fault, Health};

use crate::{Gpu, THREADS, peers, spin, together};

const PUSH: &str = "st.global.u32 [%theirs], %t;";
const BARRIER: &str = "bar.sync 0;";
const RELEASE: &str = "@%first st.release.sys.global.u32 [%peer], 1;";
const RELAXED: &str = "@%first st.relaxed.sys.global.u32 [%peer], 1;";
const TAKE: &str = "ld.global.u32 %r0, [%mine];";

fn acquire() -> String {
    spin("acquire.sys", "%own", "1")
}

fn sender() -> String {
    format!("{PUSH} {BARRIER} {RELEASE}")
}

fn receiver() -> String {
    format!("{} {BARRIER} {TAKE}", acquire())
}

/// Bodies with a `?` in them must run with `sound` there, and give a fault with `faulty`.
#[track_caller]
fn catches<const N: usize>(kind: FaultKind, bodies: [&str; N], sound: &str, faulty: &str) -> Fault {
    let run = |filling: &str| {
        let bodies = bodies.map(|body| body.replace('?', filling));
        together(&peers::<N>(), &bodies.each_ref().map(String::as_str), None)
    };
    run(sound).unwrap_or_else(|fault| panic!("{fault}"));
    let fault = run(faulty).expect_err("the fault went unnoticed");
    assert_eq!(fault.kind, kind, "{fault}");
    fault
}

#[test]
fn a_flag_needs_system_scope_on_both_sides() {
    let (send, receive) = (sender(), receiver());
    for narrow in [".gpu", ".cta"] {
        catches(Scope, [&send.replace(".sys", "?"), &receive], ".sys", narrow);
        catches(Scope, [&send, &receive.replace(".sys", "?")], ".sys", narrow);
    }
    let (store, load) = (".release.sys", ".acquire.sys");
    catches(Scope, [&send.replace(store, "?"), &receive], store, "");
    catches(Scope, [&send.replace(store, "?"), &receive], store, ".volatile");
    catches(Scope, [&send, &receive.replace(load, "?")], load, ".volatile");
    let (raise, pull) = ("st.release?.global.u32 [%own], 1;", spin("acquire.sys", "%peer", "1"));
    let fault = catches(Scope, [raise, &pull], ".sys", ".gpu");
    assert!(fault.message.contains("GPU 0 stored this flag at a narrower scope"), "{fault}");
}

#[test]
fn data_needs_a_release_and_an_acquire() {
    let (send, receive) = (sender(), receiver());
    let fault = catches(Unordered, [&send.replace("release", "?"), &receive], "release", "relaxed");
    assert!(fault.message.contains("of block 0 on GPU 0 stored these bytes"), "{fault}");
    catches(Unordered, [&send, &receive.replace("acquire", "?")], "acquire", "relaxed");
    let volatile = receive.replace("acquire", "?").replace("ld.global", "ld.volatile.global");
    catches(Unordered, [&send, &volatile], "acquire", "relaxed");
}

#[test]
fn other_threads_need_a_barrier_on_both_sides() {
    // The second flag orders nothing: it only makes sure that the loads come after the stores.
    let late = "bar.sync 0; @%first st.relaxed.sys.global.u32 [%peer+4], 1;";
    let wait = spin("relaxed.sys", "%own+4", "1") + BARRIER;
    let send = format!("{PUSH} ? {RELEASE} {late}");
    catches(Unordered, [&send, &format!("{wait} {}", receiver())], BARRIER, "bar.warp.sync -1;");
    let receive = format!("{wait} {} ? {TAKE}", acquire());
    catches(Unordered, [&send.replace('?', BARRIER), &receive], BARRIER, "bar.warp.sync -1;");
}

#[test]
fn a_warp_barrier_is_enough_for_one_warp() {
    let one_warp = "setp.ge.u32 %p0, %t, 32; @%p0 ret;";
    let send = format!("{one_warp} {PUSH} ? {RELEASE}");
    let receive = format!("{one_warp} {} bar.warp.sync -1; {TAKE}", acquire());
    catches(Unordered, [&send, &receive], "bar.warp.sync -1;", "");
}

#[test]
fn a_release_covers_only_what_came_before_it() {
    let (push, late) = (format!("@%first {PUSH}"), RELAXED.replace("%peer", "%peer+4"));
    let receive = format!("{} {} @%first {TAKE}", spin("relaxed.sys", "%own+4", "1"), acquire());
    let (sound, faulty) = (format!("{push} {RELEASE}"), format!("{RELEASE} {push}"));
    catches(Unordered, [&format!("? {late}"), &receive], &sound, &faulty);
}

#[test]
fn fences_stand_in_for_releases_and_acquires() {
    let send = format!("{PUSH} {BARRIER} @%first ? {RELAXED}");
    let receive = format!("{} ? {BARRIER} {TAKE}", spin("relaxed.sys", "%own", "1"));
    for (sound, faulty) in [("fence.acq_rel.sys;", "fence.sc.gpu;"), ("membar.sys;", "membar.gl;")]
    {
        catches(Unordered, [&send, &receiver()], sound, faulty);
        catches(Unordered, [&sender(), &receive], sound, faulty);
    }
}

#[test]
fn a_slot_is_not_reused_before_its_reader_releases_it() {
    let again = format!("{BARRIER} st.global.u32 [%theirs], 7;");
    let send = format!("{} {} {again}", sender(), spin("?.sys", "%own", "1"));
    let receive = format!("{} {BARRIER} {RELEASE}", receiver());
    let fault = catches(Unordered, [&send, &receive], "acquire", "relaxed");
    assert!(fault.message.contains("on GPU 1 loaded these bytes"), "{fault}");
    let (send, receive) = (send.replace('?', "acquire"), receive.replace("release", "?"));
    catches(Unordered, [&send, &receive], "release", "relaxed");
}

#[test]
fn order_carries_through_a_third_device() {
    let send = format!("st.global.u32 [%mine], %t; {BARRIER} {RELEASE}");
    let relay = format!("{} {RELEASE}", spin("?.sys", "%own", "1"));
    let pull = format!("{} {BARRIER} ld.global.u32 %r0, [%theirs];", acquire());
    catches(Unordered, [&send, &relay, &pull], "acquire", "relaxed");
}

#[test]
fn order_carries_from_one_launch_to_the_next() {
    for (load, expected) in [("acquire.sys", None), ("relaxed.sys", Some(Unordered))] {
        let [a, b] = peers();
        // The sender's one launch outlasts both of the receiver's.
        let send = format!("{} {}", sender(), spin("relaxed.sys", "%own", "1"));
        let fault = std::thread::scope(|scope| {
            scope.spawn(|| a.run(&send, b.inbox).unwrap());
            let taken = b.run(&spin(load, "%own", "1"), 0).and_then(|_| b.run(TAKE, 0));
            b.run(RELAXED, a.inbox).unwrap();
            taken.err()
        });
        assert_eq!(fault.map(|fault| fault.kind), expected);
    }
}

#[test]
fn launches_that_do_not_overlap_are_ordered() {
    let [a, b] = peers();
    a.run(PUSH, b.inbox).unwrap();
    b.run(&format!("{TAKE} add.u32 %r0, %r0, 1; st.global.u32 [%mine], %r0;"), 0).unwrap();
    assert_eq!(a.words(b.inbox), (1..=THREADS).collect::<Vec<_>>());
    a.run(PUSH, b.inbox).unwrap();
}

#[test]
fn a_flag_has_one_writer_until_the_host_resets_it() {
    let [a, b, c] = peers();
    a.run(RELAXED, c.inbox).unwrap();
    a.run(RELEASE, c.inbox).unwrap();
    c.memory.fill(c.inbox, &[0], 4).unwrap();
    b.run(RELEASE, c.inbox).unwrap();
    let fault = a.run(RELEASE, c.inbox).unwrap_err();
    assert_eq!(fault.kind, TwoWriters);
    assert!(fault.message.contains("GPU 1"), "{fault}");
}

#[test]
fn a_launch_races_with_itself_in_a_peers_memory_too() {
    let (a, b) = (Gpu::new(0), Gpu::new(1));
    a.memory.enable_peer(&b.memory, Health::Sound);
    let run = |body: String| a.run(&body, b.inbox).map(drop).map_err(|fault| fault.kind);
    let other = "xor.b64 %d0, %theirs, 4;";
    for second in ["ld.global.u32 %r0, [%d0];", "st.global.u32 [%d0], 99;"] {
        // A ledger keeps one store in 16 bytes, and that is thread 3's, which thread 2 meets.
        let second = format!("setp.eq.u32 %p0, %t, 2; @%p0 {second}");
        assert_eq!(run(format!("{other} {PUSH} {BARRIER} {second}")), Ok(()));
        assert_eq!(run(format!("{other} {PUSH} {second}")), Err(Race));
    }
    assert_eq!(run(format!("{PUSH} ld.global.nc.u32 %r0, [%theirs];")), Err(Race));
}

#[test]
fn atomics_and_malformed_flags_are_refused() {
    let [a, b] = peers();
    for (body, reason) in [
        ("atom.sys.global.add.u32 %r0, [%peer], 1;", "atomics are refused"),
        ("red.release.sys.global.add.u32 [%peer], 1;", "atomics are refused"),
        ("st.release.global.u32 [%peer], 1;", "scope"),
        ("st.acquire.sys.global.u32 [%peer], 1;", "acquire"),
        ("st.relaxed.sys.global.u8 [%peer], 1;", "4 or 8 bytes"),
    ] {
        let fault = a.run(body, b.inbox).unwrap_err();
        assert!(fault.kind == InvalidPtx && fault.message.contains(reason), "{fault}");
    }
}
