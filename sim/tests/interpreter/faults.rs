//! Each check catches a faulty kernel, and passes the sound one that differs from it least.

use gradwire_sim::FaultKind::{self, *};
use gradwire_sim::{Fault, Launch, Module};

use crate::{launch, ptx, run, try_run};

/// A body with a `?` in it must run with `sound` there, and give a fault with `faulty`.
#[track_caller]
fn catches(kind: FaultKind, body: &str, sound: &str, faulty: &str) -> Fault {
    run(64, &body.replace('?', sound));
    let fault = try_run(64, &body.replace('?', faulty)).expect_err("the fault went unnoticed");
    assert_eq!(fault.kind, kind, "{fault}");
    fault
}

/// Puts in `%r1` the slot of the thread whose number differs by these bits.
fn partner(bits: u32) -> String {
    format!("xor.b32 %r1, %slot, {};", 4 * bits)
}

const WARP_BARRIER: &str = "bar.warp.sync -1;";
const BARRIER: &str = "bar.sync 0;";

#[test]
fn a_fault_names_its_kernel_thread_and_line() {
    let body = "mov.u32 %r1, %ctaid.x; mad.lo.u32 %r1, %r1, 100, %t; setp.eq.u32 %p1, %r1, 241;
        @%p1 st.global.u32 [%out+4096], 0;";
    let text = ptx(body);
    let line = 1 + text.lines().position(|line| line.contains("@%p1")).unwrap();
    assert_eq!(
        launch(&text, &Launch::new(3, 64)).unwrap_err().to_string(),
        format!(
            "out-of-bounds access in kernel trial, block [2, 0, 0], thread [41, 0, 0], \
             PTX line {line}: st.global.u32: 4 bytes at offset 4096 of a 4096-byte allocation"
        )
    );
}

#[test]
fn accesses_out_of_bounds() {
    catches(OutOfBounds, "ld.global.u32 %r0, [%from+?];", "3840", "3844");
    catches(OutOfBounds, "st.global.u32 [%to+?], 0;", "0", "-4");
    catches(OutOfBounds, "st.shared.u32 [%slot+?], 0;", "3840", "3844");
    catches(OutOfBounds, "st.shared.u32 [%slot+?], 0;", "0", "-4");
    catches(OutOfBounds, ".local .b32 stack[4]; st.local.u32 [stack+?], 0;", "12", "16");
    catches(OutOfBounds, "ld.param.u32 %r0, [output+?];", "4", "8");
    catches(OutOfBounds, "ld.const.u32 %r0, [table+?];", "4", "8");
    catches(OutOfBounds, "cp.async.ca.shared.global [%slot], [%from+3844], 4, ?;", "0", "4");
    catches(OutOfBounds, "cvta.shared.u64 %d1, tile; ? st.u8 [%d1], 0;", "ret;", "mov.u64 %d1, 0;");
}

#[test]
fn misaligned_accesses() {
    catches(Misaligned, "ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%in+?];", "16", "8");
    catches(Misaligned, "st.shared.u16 [%slot+?], 0;", "2", "1");
    let copy = "mad.lo.u32 %r1, %t, 12, %slot; cp.async.cg.shared.global ?, 16;";
    catches(Misaligned, copy, "[%r1], [%in]", "[%r1], [%in+8]");
    catches(Misaligned, copy, "[%r1], [%in]", "[%r1+8], [%in]");
    let matrix = "st.shared.u32 [%slot], 0; bar.sync 0;
        ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [tile+?];";
    catches(Misaligned, matrix, "16", "8");
}

#[test]
fn reads_of_memory_that_was_never_written() {
    catches(Uninitialized, "st.global.? [%to], 0; ld.global.u32 %r0, [%to];", "u32", "u16");
    catches(Uninitialized, "st.shared.? [%slot], 0; ld.shared.u32 %r0, [%slot];", "u32", "u8");
    catches(Uninitialized, "cp.async.ca.shared.global [%slot], [?], 4;", "%from", "%to");
}

#[test]
fn a_block_does_not_inherit_shared_memory() {
    let body = "mov.u32 %r1, %ctaid.x; setp.eq.u32 %p1, %r1, 0;
        @%p1 st.shared.u32 [%slot], 0; ld.shared.u32 %r0, [%slot];";
    let fault = launch(&ptx(body), &Launch::new(2, 32)).unwrap_err();
    assert_eq!((fault.kind, fault.place.unwrap().block), (Uninitialized, [1, 0, 0]));
}

#[test]
fn races_in_either_order() {
    let (write, read) = ("st.shared.u32 [%slot], 0;", "ld.shared.u32 %r0, [%r1];");
    for (first, second) in [(write, read), (read, write), (write, "st.shared.u32 [%r1], 1;")] {
        let body = |bits| format!("{write} {BARRIER} {} {first} ? {second}", partner(bits));
        catches(Race, &body(32), BARRIER, "");
        catches(Race, &body(32), BARRIER, WARP_BARRIER);
        catches(Race, &body(1), WARP_BARRIER, "");
        catches(Race, &body(1), WARP_BARRIER, "shfl.sync.bfly.b32 %r2, %t, 1, 31, -1;");
    }
}

#[test]
fn a_warp_barrier_orders_only_its_members() {
    let body = "and.b32 %r2, %t, 16; shl.b32 %r2, 0xffff, %r2; ?
        st.shared.u32 [%slot], 0; bar.warp.sync %r2; ld.shared.u32 %r0, [%r1];";
    catches(Race, body, &partner(8), &partner(16));
}

#[test]
fn a_write_races_with_any_of_many_readers() {
    let body = "st.shared.u32 [%slot], 0; bar.sync 0; ld.shared.u32 %r0, [tile]; ?
        setp.eq.u32 %p1, %t, 63; @%p1 st.shared.u32 [tile], 1;";
    catches(Race, body, BARRIER, WARP_BARRIER);
}

#[test]
fn races_in_global_memory() {
    let body = "xor.b64 %d1, %to, 128; st.global.u32 [%to], %t; ?";
    for second in ["ld.global.u32 %r0, [%d1];", "st.global.u32 [%d1], %t;"] {
        let body = format!("st.global.u32 [%to], 0; {BARRIER} {body} {second}");
        catches(Race, &body, BARRIER, WARP_BARRIER);
    }
    catches(Race, "st.global.u32 [%to], 1; ld.global?.u32 %r0, [%to];", "", ".nc");
    let two_blocks = |body| launch(&ptx(body), &Launch::new(2, 32)).map(drop).map_err(|f| f.kind);
    assert_eq!(two_blocks("st.global.u32 [%to], 7;"), Ok(()));
    assert_eq!(two_blocks("bar.sync 0; st.global.u32 [%to], %ctaid.x; bar.sync 0;"), Err(Race));
}

#[test]
fn neighbouring_bytes_do_not_race() {
    catches(Race, "mov.u32 %r1, tile; ? st.shared.u8 [%r1], 0;", "add.u32 %r1, %r1, %t;", "");
}

#[test]
fn a_matrix_load_reads_for_other_lanes() {
    let body = "mad.lo.u32 %r1, %t, 12, %slot; st.shared.v4.u32 [%r1], {0, 0, 0, 0};
        BEFORE ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r4, %r5, %r6, %r7}, [%r1];
        AFTER st.shared.u32 [%r1], 1;";
    for (open, closed) in [("BEFORE", "AFTER"), ("AFTER", "BEFORE")] {
        catches(Race, &body.replace(open, "?").replace(closed, WARP_BARRIER), WARP_BARRIER, "");
    }
}

#[test]
fn copies_used_before_their_wait() {
    let (copy, commit) =
        ("cp.async.ca.shared.global [%slot], [%from], 4;", "cp.async.commit_group;");
    let (read, wait) = ("ld.shared.u32 %r0, [%slot];", "cp.async.wait_group 0;");
    catches(UnfinishedCopy, &format!("{copy} {commit} ? {read}"), wait, BARRIER);
    catches(UnfinishedCopy, &format!("{copy} ? {wait} {read}"), commit, "");
    catches(UnfinishedCopy, &format!("{copy} ? {copy}"), "cp.async.wait_all;", commit);
    let two_groups = format!("{copy} {commit} {commit} cp.async.wait_group ?; {read}");
    catches(UnfinishedCopy, &two_groups, "1", "2");
}

#[test]
fn copies_need_barriers_as_stores_do() {
    let copy = "cp.async.ca.shared.global [%slot], [%from], 4;";
    let (wait, read) = ("cp.async.wait_all;", partner(1) + "ld.shared.u32 %r0, [%r1];");
    let (sound, faulty) = (format!("{wait} {BARRIER}"), format!("{BARRIER} {wait}"));
    catches(Race, &format!("{copy} ? {read}"), &sound, &faulty);
    catches(Race, &format!("{copy} {sound} {read} ? {copy}"), BARRIER, "");
}

#[test]
fn divergent_barriers() {
    for split in ["5", "32"] {
        let test = "setp.lt.u32 %p1, %t, ?;";
        let elsewhere = "@%p1 bra OTHER; bar.sync 0; ret; OTHER: bar.sync 0;";
        for body in ["@%p1 bar.sync 0;", "@!%p1 ret; bar.sync 0;", elsewhere] {
            catches(DivergentBarrier, &format!("{test} {body}"), "64", split);
        }
    }
}

#[test]
fn warp_instructions_that_lack_lanes() {
    let mma = "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32
        {%r0, %r1, %r2, %r3}, {%t, %t}, {%t}, {%t, %t, %t, %t};";
    for body in [format!("@%p1 {mma}"), format!("@%p1 {mma} bar.sync 0;")] {
        catches(DivergentBarrier, &format!("setp.lt.u32 %p1, %t, ?; {body}"), "32", "31");
    }
    catches(DivergentBarrier, "bar.warp.sync ?;", "-1", "0xffff");
    let shuffle = "setp.lt.u32 %p1, %t, 8; @%p1 shfl.sync.idx.b32 %r0, %t, ?, 31, 0xff;";
    catches(DivergentBarrier, shuffle, "7", "8");
}

#[test]
fn threads_that_wait_for_each_other() {
    let body = "setp.lt.u32 %p1, %t, 16; @%p1 bar.warp.sync ?; bar.sync 0;";
    let fault = catches(Deadlock, body, "0xffff", "0x1ffff");
    assert!(fault.message.contains("thread 16"), "{fault}");
}

#[test]
fn a_spin_that_nothing_ends() {
    let body = "setp.eq.u32 %p1, %t, 32; @%p1 st.volatile.global.u32 [%in], 1;
        SPIN: ld.volatile.global.u32 %r0, [%in]; setp.eq.u32 %p2, %r0, 0; @%p2 bra SPIN;";
    run(33, body);
    assert_eq!(try_run(1, body).unwrap_err().kind, Deadlock);
}

#[test]
fn traps() {
    catches(Trap, "setp.eq.u32 %p1, %t, ?; @%p1 trap;", "64", "63");
    catches(Trap, "cp.async.ca.shared.global [%slot], [%from], 4, ?;", "4", "5");
}

#[test]
fn unknown_instructions_are_refused_even_if_never_reached() {
    for unknown in [
        "frobnicate.u32 %r0, %t;",
        "add.sat.s32 %r0, %t, 1;",
        "add.u32 %r0, %t, 1, 2;",
        "add.u32 %r0, %t;",
        "add.u32 %r16, %t, 1;",
        "add.u64 %r0, %d1, 1;",
        "div.rz.f32 %r0, %t, %t;",
        "ld.global.v2.u32 %r0, [%in];",
        "atom.global.add.u32 %r0, [%in], 1;",
        "barrier.cluster.arrive;",
        "bra NOWHERE;",
    ] {
        let fault = catches(InvalidPtx, "ret; ?", "add.u32 %r0, %t, 1;", unknown);
        assert!(fault.message.contains(unknown.trim_end_matches(';')), "{fault}");
    }
}

#[test]
fn truncated_ptx_never_yields_a_kernel() {
    let text = ptx("mov.b64 {%r0, %r1}, %in;");
    for end in 0..text.len() {
        assert!(
            Module::parse(&text[..end]).is_err_and(|f| f.kind == InvalidPtx)
                || end < text.find(".entry").unwrap()
        );
    }
}

#[test]
fn launches_beyond_the_limits() {
    let check = |ptx: &str, launch: Launch| {
        Module::parse(ptx).unwrap().kernel("trial").unwrap().check(&launch).map_err(|f| f.kind)
    };
    let (bounded, one) = (ptx(""), Launch::new(1, 1));
    let free = bounded.replace(".maxntid 256, 1, 1", "");
    let shared = |dynamic_shared, shared_limit| Launch { dynamic_shared, shared_limit, ..one };
    for (ptx, within, beyond) in [
        (&bounded, Launch::new(1, 256), Launch::new(1, 257)),
        (&free, Launch::new(1, 1024), Launch { block: [32, 33, 1], ..one }),
        (&free, Launch { block: [1, 1, 64], ..one }, Launch { block: [1, 1, 65], ..one }),
        (&free, one, Launch::new(0, 1)),
        (&free, one, Launch::new(1, 0)),
        (&free, Launch::new((1 << 31) - 1, 1), Launch::new(1 << 31, 1)),
        (&free, Launch { grid: [1, 65_535, 1], ..one }, Launch { grid: [1, 65_536, 1], ..one }),
        (&free, shared(45_056, 49_152), shared(45_057, 49_152)),
        (&free, shared(61_440, 65_536), shared(61_441, 65_536)),
    ] {
        assert_eq!(
            (check(ptx, within), check(ptx, beyond)),
            (Ok(()), Err(LaunchLimit)),
            "{beyond:?}"
        );
    }
    let too_static = free.replace("tile[4096]", "tile[49153]");
    assert_eq!(check(&too_static, shared(0, 65_536)), Err(LaunchLimit));
    let too_many_parameters = free.replace(".u64 input", ".align 8 .b8 input[4096]");
    assert_eq!(check(&too_many_parameters, one), Err(LaunchLimit));
}
