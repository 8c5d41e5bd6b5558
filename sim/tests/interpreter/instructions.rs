//! Single instructions at their edges, against values worked out from the PTX manual.

use crate::run;

/// Each case is a body and what it leaves in `%d0`, `%r0` or `%h0`: the first that it names.
#[track_caller]
fn check(cases: &[(&str, u64)]) {
    for &(body, expected) in cases {
        let stores = [("%d0", "u64"), ("%r0", "u32"), ("%h0", "u16")];
        let (result, of) = stores.iter().find(|(name, _)| body.contains(name)).unwrap();
        let store = format!("st.global.u64 [%out], 0; st.global.{of} [%out], {result};");
        let output = run(1, &format!("{body}; {store}")).output;
        let found = u64::from(output[1]) << 32 | u64::from(output[0]);
        assert_eq!(found, expected, "{body} gave {found:#x}");
    }
}

#[test]
fn integers() {
    check(&[
        ("add.s64 %d0, 0xffffffff, 1", 1 << 32),
        ("mul.hi.s32 %r0, -2, 3", 0xffff_ffff),
        ("mul.hi.u32 %r0, -2, 3", 2),
        ("mul.hi.u64 %d0, -1, 5", 4),
        ("mul.wide.s32 %d0, -2, 3", -6i64 as u64),
        ("mul.wide.u16 %r0, 0xffff, 2", 0x1_fffe),
        ("div.s32 %r0, -7, 2", 0xffff_fffd),
        ("rem.s32 %r0, -7, 2", 0xffff_ffff),
        ("min.s16 %h0, -1, 1", 0xffff),
        ("min.u32 %r0, -1, 1", 1),
        ("abs.s32 %r0, -9", 9),
        ("shl.b32 %r0, 1, 32", 0),
        ("mov.u32 %r1, 40; shr.s32 %r0, -8, %r1", 0xffff_ffff),
        ("shr.u32 %r0, -8, 28", 15),
    ]);
}

#[test]
fn bit_fields() {
    check(&[
        ("bfe.u32 %r0, 0xabcd, 4, 8", 0xbc),
        ("bfe.s32 %r0, 0xabcd, 4, 8", 0xffff_ffbc),
        ("bfe.s32 %r0, -1, 4, 0", 0),
        ("bfe.s32 %r0, 0x80000000, 28, 8", 0xffff_fff8),
        ("bfi.b32 %r0, 0x112, 0xffffff, 8, 8", 0xff_12ff),
        ("prmt.b32 %r0, 0x83020100, 0x07060504, 0xb740", 0xff07_0400),
        ("lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x68", 0x68),
        ("shf.l.wrap.b32 %r0, 0xf0000000, 1, 36", 0x1f),
        ("shf.r.clamp.b32 %r0, 5, 6, 36", 6),
        ("clz.b64 %r0, 1", 63),
        ("bfind.u32 %r0, 0x28", 5),
        ("bfind.shiftamt.u32 %r0, 0x28", 26),
        ("bfind.shiftamt.u32 %r0, 0", 0xffff_ffff),
        ("popc.b32 %r0, 0xf1", 5),
        ("brev.b32 %r0, 1", 1 << 31),
        ("mov.b64 %d0, {1, 2}", 0x2_0000_0001),
        ("mov.b32 {_, %h0}, 0x12345678", 0x1234),
    ]);
}

#[test]
fn loads_extend_by_their_type() {
    let stored = |load: &str| format!("st.shared.v2.u16 [tile], {{0x8001, 0xfffe}}; {load}");
    check(&[
        (&stored("ld.shared.s8 %r0, [tile+1]"), 0xffff_ff80),
        (&stored("ld.shared.u16 %r0, [tile+2]"), 0xfffe),
        (&stored("ld.shared.s32 %d0, [tile]"), 0xffff_ffff_fffe_8001),
        (&stored("ld.shared.v4.u8 {%h1, %h2, %h0, %h3}, [tile]"), 0xfe),
    ]);
}

#[test]
fn arithmetic_rounds_once_in_each_direction() {
    check(&[
        // (1 + 2⁻²³)² − (1 + 2⁻²²) is 2⁻⁴⁶ only if the product is not rounded.
        ("fma.rn.f32 %r0, 0f3F800001, 0f3F800001, 0fBF800002", 0x2880_0000),
        ("fma.rm.f32 %r0, 0f3F800000, 0f3F800000, 0f80800000", 0x3f7f_ffff),
        ("add.rp.f32 %r0, 0f3F800000, 0f00800000", 0x3f80_0001),
        ("add.rz.f32 %r0, 0fBF800000, 0f00800000", 0xbf7f_ffff),
        ("sub.rm.f32 %r0, 0f3F800000, 0f3F800000", 0x8000_0000),
        ("mul.rz.f32 %r0, 0f7F000000, 0f40800000", 0x7f7f_ffff),
        ("div.rn.f64 %d0, 0d3FF0000000000000, 0d4008000000000000", 0x3fd5_5555_5555_5555),
        ("ex2.approx.ftz.f32 %r0, 0f40400000", 0x4100_0000),
        ("add.f16x2 %r0, 0x3c004000, 0x3c004000", 0x4000_4400),
        ("fma.rn.bf16 %h0, 0x4000, 0x4040, 0x3f80", 0x40e0),
    ]);
}

#[test]
fn denormals_zeros_and_nans() {
    check(&[
        ("mul.f32 %r0, 0f80800000, 0f3F000000", 0x8040_0000),
        ("mul.ftz.f32 %r0, 0f80800000, 0f3F000000", 0x8000_0000),
        ("fma.rn.ftz.f32 %r0, 0f00400000, 0f7F000000, 0f00000000", 0),
        ("sub.f32 %r0, 0f7F800000, 0f7F800000", 0x7fff_ffff),
        ("max.f32 %r0, 0f7FC00000, 0fBF800000", 0xbf80_0000),
        ("max.NaN.f32 %r0, 0fBF800000, 0f7FC00000", 0x7fff_ffff),
        ("min.f32 %r0, 0f00000000, 0f80000000", 0x8000_0000),
        ("copysign.f32 %r0, 0fBF800000, 0f40000000", 0xc000_0000),
        ("cvt.sat.f32.f32 %r0, 0f7FC00000", 0),
        ("cvt.sat.f32.f32 %r0, 0f40000000", 0x3f80_0000),
    ]);
}

#[test]
fn comparisons() {
    for (comparison, expected) in [
        ("lt.s32 %p1, -1, 0", 1),
        ("lt.u32 %p1, -1, 0", 0),
        ("hs.u64 %p1, 0x100000000, 1", 1),
        ("ne.f32 %p1, 0f7FC00000, 0f00000000", 0),
        ("neu.f32 %p1, 0f7FC00000, 0f00000000", 1),
        ("geu.f32 %p1, 0fBF800000, 0f00000000", 0),
        ("nan.f64 %p1, 0d7FF8000000000000, 0d0000000000000000", 1),
        ("gt.f32 %p1, 0f00000001, 0f00000000", 1),
        ("gt.ftz.f32 %p1, 0f00000001, 0f00000000", 0),
        ("eq.and.u32 %p1, 1, 1, %p1", 0),
    ] {
        let body = format!("mov.pred %p1, 0; setp.{comparison}; selp.u32 %r0, 1, 0, %p1");
        check(&[(&body, expected)]);
    }
}

#[test]
fn conversions() {
    check(&[
        ("cvt.s64.s32 %d0, 0x80000000", 0xffff_ffff_8000_0000),
        ("cvt.u64.u32 %d0, -1", 0xffff_ffff),
        ("cvt.s32.s8 %r0, 0x180", 0xffff_ff80),
        ("cvt.rzi.s32.f32 %r0, 0fBFE00000", 0xffff_ffff),
        ("cvt.rni.s32.f32 %r0, 0f40200000", 2),
        ("cvt.rzi.u32.f32 %r0, 0fBF800000", 0),
        ("cvt.rzi.s32.f32 %r0, 0f7F000000", 0x7fff_ffff),
        ("cvt.rmi.f32.f32 %r0, 0fBF000000", 0xbf80_0000),
        ("cvt.rn.f32.u64 %r0, 0x8000008000000001", 0x5f00_0001),
        ("cvt.rz.f32.s32 %r0, 0x7fffffff", 0x4eff_ffff),
        ("cvt.f64.f32 %d0, 0f3FC00000", 0x3ff8_0000_0000_0000),
        ("cvt.rn.bf16.f32 %h0, 0f3F808000", 0x3f80),
        ("cvt.rn.bf16.f32 %h0, 0f3F818000", 0x3f82),
        ("cvt.rn.f16.f32 %h0, 0f477FF000", 0x7c00),
        ("cvt.rn.f16.f64 %h0, 0d3FF0020000000001", 0x3c01),
        ("cvt.rn.f16x2.f32 %r0, 0f3F800000, 0f40000000", 0x3c00_4000),
        ("cvt.f32.f16 %r0, 1", 0x3380_0000),
        ("cvt.rna.tf32.f32 %r0, 0fBF801000", 0xbf80_2000),
        ("cvt.rna.tf32.f32 %r0, 0f3F800FFF", 0x3f80_0000),
    ]);
}

#[test]
fn tensor_cores_truncate_an_operand_that_was_not_rounded() {
    let body = "mov.b32 %r1, 0f3F801FFF; mov.b32 %r2, 0;
        mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32
            {%r0, _, _, _}, {%r1, %r1, %r1, %r1}, {%r1, %r1}, {%r2, %r2, %r2, %r2};";
    crate::assert_each(32, body, |_| 8f32.to_bits());
}
