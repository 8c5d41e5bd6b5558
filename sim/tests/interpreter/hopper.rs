//! The instructions of compute capability 9.0. One sound kernel uses them all, and each check catches
//! an edit of it.

use gradwire_sim::FaultKind::{self, *};
use gradwire_sim::{Counters, Fault, Launch, Memory, Module, TensorMap};
use half::bf16;

/// The rows of A, of which the box takes 64, and the stages that the kernel fills in turn.
const ROWS: usize = 60;
const TRIPS: usize = 2;

/// Thread 128 loads a 64 × 16 box of A twice into one stage. The first warpgroup multiplies it by the
/// transpose of its first 8 rows, and stores the sums as a box. Each `/*name*/` marks a line to edit.
const KERNEL: &str = "
.version 8.0
.target sm_90a
.address_size 64
.visible .entry trial(.param .align 64 .b8 a[128], .param .align 64 .b8 d[128])
{
    .reg .pred %p<4>; .reg .b32 %t, %trip, %r<8>; .reg .f32 %f<4>; .reg .b64 %map, %tile, %d1;
    .shared .align 1024 .b8 tile[2048]; .shared .align 1024 .b8 sums[1024];
    .shared .align 8 .b64 full; .shared .align 8 .b64 empty;
    mov.u32 %t, %tid.x; mov.u32 %trip, 0; setp.eq.u32 %p0, %t, 0;
    /*init*/ @%p0 mbarrier.init.shared.b64 [full], 1;
    /*count*/ @%p0 mbarrier.init.shared.b64 [empty], 128;
    /*publish*/ fence.mbarrier_init.release.cluster;
    /*start*/ bar.sync 0;
    setp.lt.u32 %p1, %t, 128; @%p1 bra CONSUME;
    /*shrink*/ setmaxnreg.dec.sync.aligned.u32 40;
    setp.ge.u32 %p1, %t, 160; @%p1 ret;
    elect.sync _|%p1, -1; @!%p1 ret;
    /*map*/ cvta.param.u64 %map, a;
FILL:
    xor.b32 %r0, %trip, 1;
    /*await empty*/ { AGAIN: mbarrier.try_wait.parity.shared.b64 %p1, [empty], %r0; @!%p1 bra AGAIN; }
    /*expect*/ mbarrier.arrive.expect_tx.shared.b64 _, [full], 2048;
    shl.b32 %r1, %trip, 4;
    cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
        [tile], [%map, {%r1, 0}], [full];
    /*loaded*/
    add.u32 %trip, %trip, 1; setp.lt.u32 %p1, %trip, 2; @%p1 bra FILL;
    ret;
CONSUME:
    /*grow*/ setmaxnreg.inc.sync.aligned.u32 232;
    mov.u64 %tile, tile; shr.u64 %tile, %tile, 4; or.b64 %tile, %tile, 0xc000001000010000;
SUM:
    /*await full*/ { AGAIN: mbarrier.try_wait.parity.shared.b64 %p1, [full], %trip; @!%p1 bra AGAIN; }
    /*fence*/ wgmma.fence.sync.aligned;
    setp.ne.u32 %p2, %trip, 0;
    /*before*/
    wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%f0, %f1, %f2, %f3}, %tile, %tile, %p2, 1, 1, 0, 0;
    /*commit*/ wgmma.commit_group.sync.aligned;
    /*wait*/ wgmma.wait_group.sync.aligned 0;
    /*release*/ mbarrier.arrive.shared.b64 _, [empty];
    add.u32 %trip, %trip, 1; setp.lt.u32 %p1, %trip, 2; @%p1 bra SUM;
    cvt.rn.bf16x2.f32 %r2, %f1, %f0; cvt.rn.bf16x2.f32 %r3, %f3, %f2;
    shr.u32 %r4, %t, 5; and.b32 %r5, %t, 15; mad.lo.u32 %r4, %r4, 16, %r5;
    mov.u32 %r5, sums; mad.lo.u32 %r4, %r4, 16, %r5;
    /*stage*/ stmatrix.sync.aligned.m8n8.x2.shared.b16 [%r4], {%r2, %r3};
    /*proxy*/ fence.proxy.async.shared::cta;
    /*meet*/ bar.sync 1, 128;
    @!%p0 ret;
    cvta.param.u64 %map, d;
    /*store*/ cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%map, {0, 0}], [sums];
    /*group*/ cp.async.bulk.commit_group;
    /*drain*/ cp.async.bulk.wait_group.read 0;
    ret;
}";

fn element(row: usize, k: usize) -> f32 {
    ((row * 7 + k * k * 3 + row * k) % 5) as f32 - 2.0
}

/// Runs the kernel with some marked lines replaced.
fn run(edits: &[(&str, &str)]) -> Result<(Vec<f32>, Counters), Fault> {
    let mut text = KERNEL.to_owned();
    for (mark, line) in edits {
        let start = text.find(&format!("/*{mark}*/")).expect("the mark is there");
        text.replace_range(start..start + text[start..].find('\n').unwrap(), line);
    }
    let (memory, depth) = (Memory::new(0), 16 * TRIPS);
    let [a, d] = [depth, 8].map(|columns| memory.allocate(2 * ROWS * columns));
    let values = (0..ROWS * depth).map(|at| bf16::from_f32(element(at / depth, at % depth)));
    memory.write(a, bytemuck::cast_slice(&values.collect::<Vec<_>>()))?;
    let map = |address, columns: u64, side, span| {
        TensorMap::new((address, 2), &[columns, ROWS as u64], &[2 * columns], &[side, 64], span)
    };
    let maps = [map(a, depth as u64, 16, 32), map(d, 8, 8, 16)].map(|it| it.unwrap().to_bytes());
    // Three warpgroups start with 168 registers each.
    let kernel = Module::parse(&text)?.kernel("trial").unwrap();
    let counters = kernel.run(&Launch::new(2, 384), maps.as_flattened(), &memory)?;
    let mut sums = vec![bf16::ZERO; ROWS * 8];
    memory.read(d, bytemuck::cast_slice_mut(&mut sums))?;
    Ok((sums.into_iter().map(bf16::to_f32).collect(), counters))
}

#[track_caller]
fn catches(kind: FaultKind, words: &str, edits: &[(&str, &str)]) {
    let fault = run(edits).expect_err("the fault went unnoticed");
    assert!(fault.kind == kind && fault.message.contains(words), "{fault}");
}

#[test]
fn the_sound_kernel_is_exact_and_is_counted() {
    let (sums, Counters { totals, .. }) = run(&[]).unwrap_or_else(|fault| panic!("{fault}"));
    let exact = |at| (0..16 * TRIPS).map(|k| element(at / 8, k) * element(at % 8, k)).sum::<f32>();
    assert_eq!(sums, (0..ROWS * 8).map(exact).collect::<Vec<_>>());
    // Both blocks do the same, and the rows past the tensor's end cost nothing.
    assert_eq!((totals.wgmma, totals.box_copies), (2 * 4 * 2, 2 * 3));
    assert_eq!(totals.multiply_adds, 2 * 64 * 8 * 32);
    assert_eq!((totals.global_loads.cost, totals.global_loads.excess()), (2 * 2 * 60, 0));
}

#[test]
fn a_box_used_before_it_has_landed() {
    // The producer itself, which has started the copy but has not waited.
    catches(UnfinishedCopy, "a load of a box", &[("loaded", "ld.shared.u32 %r7, [tile];")]);
    // The phase ends without the copy, which then belongs to the next.
    catches(
        UnfinishedCopy,
        "a load of a box",
        &[("expect", "mbarrier.arrive.shared.b64 _, [full];")],
    );
    catches(UnfinishedCopy, "a load of a box", &[("await full", "bar.sync 2, 128;")]);
}

#[test]
fn a_stage_overwritten_while_it_is_in_use() {
    let wait = "wgmma.wait_group.sync.aligned 0;";
    let early = [("wait", "mbarrier.arrive.shared.b64 _, [empty];"), ("release", wait)];
    catches(UnfinishedProduct, "a product of warpgroup 0", &early);
    catches(UnfinishedProduct, "a product of warpgroup 0", &[("wait", "st.shared.u32 [tile], 0;")]);
    let late = "mbarrier.arrive.shared.b64 _, [empty]; ld.shared.u32 %r7, [tile];";
    catches(Race, "read shared byte 0", &[("release", late)]);
    catches(UnfinishedCopy, "a load of a box", &[("await empty", ""), ("expect", "")]);
    catches(UnfinishedCopy, "thread 0's store", &[("drain", "st.shared.u32 [sums], 0;")]);
}

#[test]
fn sums_used_before_their_wait() {
    let words = "still be writing this register";
    catches(UnfinishedProduct, words, &[("wait", "mov.b32 %r7, %f2;")]);
    catches(
        UnfinishedProduct,
        words,
        &[("commit", "wgmma.wait_group.sync.aligned 0; mov.b32 %f1, 0;")],
    );
    let one_left = "wgmma.wait_group.sync.aligned 1; mov.b32 %r7, %f0;";
    catches(UnfinishedProduct, words, &[("wait", one_left)]);
}

#[test]
fn missing_fences() {
    catches(MissingFence, "no proxy fence", &[("proxy", "")]);
    catches(MissingFence, "no proxy fence", &[("proxy", "@%p0 fence.proxy.async;")]);
    let too_late = [("proxy", "bar.sync 1, 128;"), ("meet", "fence.proxy.async;")];
    catches(MissingFence, "no proxy fence", &too_late);
    let by_hand = "@%p0 st.shared.u32 [tile], 0; bar.sync 2, 128;";
    catches(MissingFence, "no proxy fence", &[("before", by_hand)]);
    catches(MissingFence, "set the barrier up", &[("publish", "")]);
    catches(MissingFence, "wgmma.fence", &[("fence", "")]);
    catches(MissingFence, "wgmma.fence", &[("before", "mov.b32 %f3, 0;")]);
}

#[test]
fn a_named_barrier_orders_only_its_threads() {
    // This holds each warp until all have stored, but orders none of their stores.
    let in_step = "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;";
    for barrier in ["", "bar.sync 1, 64;", "bar.arrive 1, 128;"] {
        catches(Race, "wrote shared byte", &[("meet", &format!("{in_step} {barrier}"))]);
    }
    let one_waits = "setp.lt.u32 %p1, %t, 32; @%p1 bar.sync 1, 128; @!%p1 bar.arrive 1, 128;";
    run(&[("meet", one_waits)]).unwrap();
    catches(DivergentBarrier, "others expect", &[("meet", &one_waits.replacen("128", "96", 1))]);
    catches(Trap, "no barrier 16", &[("meet", "bar.sync 16, 128;")]);
}

#[test]
fn waits_that_never_end() {
    let words = "no thread can end this wait";
    catches(
        Deadlock,
        words,
        &[("expect", "mbarrier.arrive.expect_tx.shared.b64 _, [full], 2064;")],
    );
    catches(Deadlock, words, &[("count", "@%p0 mbarrier.init.shared.b64 [empty], 129;")]);
    catches(Deadlock, words, &[("meet", "bar.sync 1, 160;")]);
    catches(Deadlock, words, &[("shrink", "setmaxnreg.dec.sync.aligned.u32 144;")]);
}

#[test]
fn a_block_that_ends_under_its_own_work() {
    catches(UnfinishedCopy, "the block ends", &[("drain", "")]);
    catches(UnfinishedCopy, "the block ends", &[("group", "")]);
    catches(UnfinishedCopy, "the block ends", &[("drain", "cp.async.bulk.wait_group.read 1;")]);
}

#[test]
fn barriers_that_are_misused() {
    catches(Uninitialized, "no barrier was set up", &[("init", "")]);
    catches(
        Uninitialized,
        "overwritten",
        &[("start", "@%p0 st.shared.u32 [full+4], 0; bar.sync 0;")],
    );
    catches(Race, "set this barrier up", &[("start", "")]);
    let twice = "mbarrier.arrive.expect_tx.shared.b64 _, [full], 2048;".repeat(2);
    catches(Trap, "all its arrivals", &[("expect", &twice)]);
    catches(Trap, "0 arrivals", &[("init", "@%p0 mbarrier.init.shared.b64 [full], 0;")]);
}

#[test]
fn operands_that_a_gpu_would_not_take() {
    let store = |place| format!("cp.async.bulk.tensor.{place}.global.shared::cta.bulk_group");
    let (flat, deep) = (store("2d"), store("3d"));
    catches(Misaligned, "128", &[("store", &format!("{flat} [%map, {{0, 0}}], [sums+16];"))]);
    catches(Misaligned, "16 bytes", &[("store", &format!("{flat} [%map, {{4, 0}}], [sums];"))]);
    catches(OutOfBounds, "before", &[("store", &format!("{flat} [%map, {{0, -1}}], [sums];"))]);
    catches(Trap, "2 axes", &[("store", &format!("{deep} [%map, {{0, 0, 0}}], [sums];"))]);
    catches(Trap, "tensor map", &[("map", "cvta.param.u64 %map, a; add.u64 %map, %map, 64;")]);
    catches(Trap, "168 registers", &[("grow", "setmaxnreg.inc.sync.aligned.u32 160;")]);
    let uneven = "setp.ge.u32 %p3, %t, 64; @%p3 add.u64 %tile, %tile, 16;";
    catches(DivergentBarrier, "the same product", &[("before", uneven)]);
    catches(DivergentBarrier, "lane 0 is gone", &[("before", "@%p0 ret;")]);
}

#[test]
fn a_tensor_map_has_the_drivers_limits() {
    let make = |address, sizes: [u64; 2], stride, sides: [u32; 2], span| {
        TensorMap::new((address, 2), &sizes, &[stride], &sides, span).map(drop)
    };
    assert_eq!(make(16, [8, 1 << 32], 16, [64, 256], 128), Ok(()));
    for (made, words) in [
        (make(8, [8, 4], 16, [8, 4], 16), "address"),
        (make(16, [8, 0], 16, [8, 4], 16), "each size"),
        (make(16, [8, 4], 24, [8, 4], 16), "multiple of 16, and under"),
        (make(16, [8, 4], 1 << 40, [8, 4], 16), "under 2^40"),
        (make(16, [16, 4], 16, [8, 4], 16), "span the axis"),
        (make(16, [8, 4], 16, [8, 257], 16), "each side"),
        (make(16, [8, 4], 16, [4, 4], 16), "multiple of 16 bytes"),
        (make(16, [8, 4], 16, [64, 4], 64), "within the swizzle"),
    ] {
        assert!(made.as_ref().is_err_and(|message| message.contains(words)), "{made:?}: {words}");
    }
}
