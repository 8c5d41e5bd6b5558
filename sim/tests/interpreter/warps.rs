//! Lanes that branch apart, and instructions that move values between lanes.

use gradwire_sim::Launch;

use crate::{assert_each, launch, ptx, run};

#[test]
fn lanes_leave_a_loop_at_different_times() {
    let body = "mov.u32 %r0, 0; mov.u32 %r1, 0;
        LOOP: setp.ge.u32 %p1, %r1, %t; @%p1 bra DONE;
        add.u32 %r1, %r1, 1; add.u32 %r0, %r0, %r1; bra.uni LOOP; DONE:";
    assert_each(45, body, |t| t * (t + 1) / 2);
}

#[test]
fn lanes_meet_again_however_the_code_is_laid_out() {
    let body = "and.b32 %r1, %t, 3; mov.u32 %r0, 0; setp.eq.u32 %p1, %r1, 0; @!%p1 bra LOOP;
        JOIN: st.global.u32 [%to], %r0; ret;
        LOOP: add.u32 %r0, %r0, 1; setp.eq.u32 %p1, %r0, %r1; @%p1 bra JOIN; bra LOOP;";
    let outcome = run(32, body);
    assert_eq!(outcome.output[..8], [0, 1, 2, 3, 0, 1, 2, 3]);
    assert_eq!(outcome.counters.totals.global_stores.requests, 1);
}

#[test]
fn a_table_of_branches() {
    let body = "and.b32 %r1, %t, 1; mov.u32 %r0, 10;
        TABLE: .branchtargets EVEN, ODD; brx.idx %r1, TABLE; EVEN: mov.u32 %r0, 20; ODD:";
    assert_each(32, body, |t| [20, 10][t as usize % 2]);
}

#[test]
fn braces_hide_outer_registers() {
    assert_each(1, "mov.u32 %r0, 1; { .reg .b32 %r0; mov.u32 %r0, 2; }", |_| 1);
}

#[test]
fn threads_and_blocks_are_numbered_along_x_first() {
    let body = "mov.u32 %r1, %ctaid.y; mad.lo.u32 %r1, %r1, %nctaid.x, %ctaid.x;
        mad.lo.u32 %r1, %r1, %ntid.z, %tid.z; mad.lo.u32 %r1, %r1, %ntid.y, %tid.y;
        mad.lo.u32 %r1, %r1, %ntid.x, %t;
        mad.wide.u32 %d1, %r1, 4, %out; st.global.u32 [%d1], %laneid;";
    let shape = Launch { grid: [2, 3, 1], block: [5, 4, 3], ..Launch::new(1, 1) };
    let expected: Vec<_> = (0..360).map(|thread| thread % 60 % 32).collect();
    assert_eq!(launch(&ptx(body), &shape).unwrap().output[..360], expected);
}

#[test]
fn shuffles_stay_within_their_segments() {
    let shuffle = |form: &str| format!("shfl.sync.{form}, -1;");
    assert_each(32, &shuffle("bfly.b32 %r0, %t, 5, 31"), |t| t ^ 5);
    assert_each(32, &shuffle("down.b32 %r0, %t, 3, 31"), |t| if t < 29 { t + 3 } else { t });
    assert_each(32, &shuffle("down.b32 %r0, %t, 3, 0x181f"), |t| if t % 8 < 5 { t + 3 } else { t });
    assert_each(32, &shuffle("up.b32 %r0, %t, 2, 0x1800"), |t| if t % 8 >= 2 { t - 2 } else { t });
    assert_each(32, &shuffle("idx.b32 %r0, %t, 9, 0x181f"), |t| t / 8 * 8 + 1);
    let in_range = shuffle("up.b32 %r1|%p1, %t, 2, 0") + "selp.u32 %r0, 1, 0, %p1;";
    assert_each(32, &in_range, |t| (t >= 2).into());
}

#[test]
fn votes() {
    assert_each(32, "setp.lt.u32 %p1, %t, 5; vote.sync.ballot.b32 %r0, %p1, -1;", |_| 0x1f);
    for (mode, expected) in [("any", [1, 1, 0]), ("all", [1, 0, 0]), ("uni", [1, 0, 1])] {
        let body = format!(
            "setp.lt.u32 %p1, %t, 40; vote.sync.{mode}.pred %p2, %p1, -1; selp.u32 %r0, 1, 0, %p2;"
        );
        assert_each(96, &body, |t| expected[t as usize / 32]);
    }
}

#[test]
fn a_short_copy_is_filled_with_zeros() {
    let body = "mad.lo.u32 %r1, %t, 16, tile; cp.async.cg.shared.global [%r1], [%in+16], 16, 8;
        cp.async.wait_all; bar.sync 0; ld.shared.u32 %r0, [%slot];";
    assert_each(32, body, |t| [4, 5, 0, 0][t as usize % 4]);
}

#[test]
fn a_generic_address_reaches_a_different_space_in_each_lane() {
    let body = ".local .b32 own; st.local.u32 [own], 50; st.shared.u32 [%slot], 60;
        and.b32 %r1, %t, 3; mov.u64 %d1, %from;
        setp.eq.u32 %p1, %r1, 1; @%p1 cvta.local.u64 %d1, own;
        setp.eq.u32 %p1, %r1, 2; cvt.u64.u32 %d2, %slot; @%p1 cvta.shared.u64 %d1, %d2;
        setp.eq.u32 %p1, %r1, 3; @%p1 cvta.const.u64 %d1, table+4; ld.u32 %r0, [%d1];";
    assert_each(32, body, |t| [t, 50, 60, 263][t as usize % 4]);
}

#[test]
fn dynamic_shared_memory_follows_the_static() {
    let body = "st.shared.u32 [tile], 1; st.shared.u32 [dynamic+4], 2;
        ld.shared.u32 %r0, [tile+4100]; st.global.u32 [%out], %r0;";
    let with = |dynamic_shared| launch(&ptx(body), &Launch { dynamic_shared, ..Launch::new(1, 1) });
    assert_eq!(with(8).unwrap().output[0], 2);
    assert!(with(4).is_err());
}
