//! Sectors, bank conflicts and loops are counted as worked out by hand.

use gradwire_sim::Traffic;

use crate::run;

fn traffic(cost: u64, least: u64) -> Traffic {
    Traffic { requests: 1, cost, least }
}

#[test]
fn sectors_against_the_fewest_possible() {
    for (stride, offset, expected) in [
        (4, 0, traffic(4, 4)),
        (4, 4, traffic(5, 4)),
        (-4, 124, traffic(4, 4)),
        (8, 0, traffic(8, 4)),
        (128, 0, traffic(32, 4)),
        (0, 0, traffic(1, 1)),
    ] {
        let body = format!(
            "mad.wide.s32 %d1, %t, {stride}, %in;
            ld.global.u32 %r0, [%d1+{offset}]; st.global.u32 [%d1+{offset}], %r0;"
        );
        let totals = run(32, &body).counters.totals;
        assert_eq!((totals.global_loads, totals.global_stores), (expected, expected), "{body}");
    }
}

#[test]
fn bank_conflicts_by_size_and_stride() {
    let fill = "mad.lo.u32 %r1, %t, 124, %slot; mov.u32 %r2, 0;
        FILL: add.u32 %r3, %r1, %r2; st.shared.u32 [%r3], 0;
        add.u32 %r2, %r2, 4; setp.lt.u32 %p1, %r2, 128; @%p1 bra FILL; bar.sync 0;";
    let matrices = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r4, %r5, %r6, %r7}";
    for (load, stride, expected) in [
        ("ld.shared.u32 %r4", 4, traffic(1, 1)),
        ("ld.shared.u32 %r4", 0, traffic(1, 1)),
        ("ld.shared.u32 %r4", 8, traffic(2, 1)),
        ("ld.shared.u32 %r4", 12, traffic(1, 1)),
        ("ld.shared.u32 %r4", 128, traffic(32, 1)),
        ("ld.shared.u16 %h4", 2, traffic(1, 1)),
        ("ld.shared.u64 %d4", 8, traffic(2, 2)),
        ("ld.shared.u64 %d4", 16, traffic(4, 2)),
        ("ld.shared.v2.u64 {%d4, %d5}", 16, traffic(4, 4)),
        (matrices, 64, traffic(16, 4)),
        (matrices, 80, traffic(4, 4)),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r4}", 128, traffic(8, 1)),
    ] {
        let body = format!("{fill} mad.lo.u32 %r1, %t, {stride}, tile; {load}, [%r1];");
        let totals = run(32, &body).counters.totals;
        assert_eq!(totals.shared_loads, expected, "{load} by {stride}");
        assert_eq!(totals.shared_stores.excess(), 32 * 31);
    }
}

#[test]
fn a_copy_counts_on_both_sides_and_zero_fill_reads_nothing() {
    let body = "mad.lo.u32 %r1, %t, 32, tile; mad.wide.u32 %d1, %t, 16, %in;
        setp.ge.u32 %p1, %t, 8; cp.async.cg.shared.global [%r1], [%d1], 16, %p1;";
    let totals = run(32, body).counters.totals;
    assert_eq!((totals.global_loads, totals.shared_stores), (traffic(4, 4), traffic(8, 4)));
    assert_eq!(totals.async_copies, 1);
}

#[test]
fn the_main_loop_is_told_from_the_rest() {
    let body = "mov.u32 %r1, 0; mad.wide.u32 %d1, %t, 64, %in;
        TILE: mov.u32 %r2, 0; ld.global.u32 %r0, [%d1]; fma.rn.f32 %r4, %r0, %r0, %r0;
        MAIN: ld.global.u32 %r0, [%from]; mov.u32 %r3, 0; bar.sync 0;
        INNER: fma.rn.f32 %r4, %r0, %r0, %r4;
        add.u32 %r3, %r3, 1; setp.lt.u32 %p1, %r3, 7; @%p1 bra INNER;
        add.u32 %r2, %r2, 1; setp.lt.u32 %p1, %r2, 5; @%p1 bra MAIN;
        add.u32 %r1, %r1, 1; setp.lt.u32 %p1, %r1, 3; @%p1 bra TILE;";
    let counters = run(64, body).counters;
    let shape: Vec<_> = counters.loops.iter().map(|l| (l.parent, l.most_trips)).collect();
    assert_eq!(shape, [(None, 3), (Some(0), 5), (Some(1), 7)]);
    assert_eq!(counters.main_loop(), Some(1));
    let (main, trips) = (counters.loops[1].totals, 2 * 3 * 5);
    assert_eq!((main.global_loads.requests, main.global_loads.excess()), (trips, 0));
    assert_eq!((main.multiply_adds, main.barriers), (trips * 7 * 32, trips));
    let sites: Vec<_> =
        counters.sites.iter().map(|s| (s.loops.clone(), s.totals.global_loads.excess())).collect();
    assert_eq!(sites, [(vec![0], 2 * 3 * 28), (vec![0, 1], 0)]);
}
