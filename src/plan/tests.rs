use std::time::Duration;

use proptest::prelude::*;

use super::SyncMode::{Dense, Factors, Shard};
use super::*;
use crate::comm::Algorithm;
use crate::ops::{Adam, BatchNorm, Conv2d, Optimizer, Sgd};

const GIGABIT: f64 = 1e9 / 8.0;

fn adam() -> Optimizer {
    Optimizer::adam(Adam::default()).unwrap()
}

/// 100 GFLOP/s and 20 GB/s for each rank.
fn machine(gigabits: f64) -> Figures {
    Figures::new(100e9, 20e9).unwrap().with_link_bandwidth(gigabits * GIGABIT).unwrap()
}

/// Linear layers from each width to the next.
fn chain(widths: &[usize], ranks: usize, batch: usize) -> Planner {
    let layer = |(at, pair): (usize, &[usize])| Layer::linear(&at.to_string(), pair[0], pair[1]);
    let layers = widths.windows(2).enumerate().map(|it| layer(it).unwrap());
    Planner::new(layers, ranks, batch, adam()).unwrap()
}

fn modes(plan: &Plan) -> Vec<SyncMode> {
    plan.layers().iter().map(|layer| layer.sync).collect()
}

fn forecast(planner: &Planner, figures: &Figures) -> Forecast {
    planner.forecast(&planner.plan(figures).unwrap(), figures).unwrap()
}

#[track_caller]
fn assert_near(time: Duration, seconds: f64) {
    assert!((time.as_secs_f64() / seconds - 1.0).abs() < 0.02, "{time:?} is not {seconds} s");
}

#[test]
fn a_curve_is_straight_between_its_points_and_bounded_beyond_them() {
    let curve = Curve(vec![[1.0, 4.0], [4.0, 7.0], [16.0, 19.0]]);
    assert_eq!([0.0, 2.0, 10.0, 32.0].map(|x| curve.amount(x)), [4.0, 5.0, 13.0, 35.0]);
    assert_eq!([0.0, 2.0, 99.0].map(|x| curve.rate(x)), [4.0, 5.5, 19.0]);
    let noisy = Curve(vec![[1.0, 9.0], [2.0, 2.0], [4.0, 5.0], [8.0, 8.0], [16.0, 40.0]]);
    assert_eq!(
        Vec::from_iter(noisy.smoothed().0.iter().map(|it| it[1])),
        [2.0, 2.0, 5.0, 8.0, 16.0]
    );
    // A last point that noise has put too low, and one that it has put too high.
    assert_eq!(Curve(vec![[1.0, 9.0], [2.0, 8.0]]).amount(4.0), 12.0);
    assert_eq!(Curve(vec![[1.0, 1.0], [2.0, 8.0]]).amount(4.0), 16.0);
}

#[test]
fn times_follow_the_bound_that_holds() {
    let (figures, weights) = (machine(8.0), 4096.0 * 4096.0);
    let step =
        |ranks, batch, mode| forecast(&chain(&[4096; 2], ranks, batch).with_sync(mode), &figures);
    // Forward reads the weight, and the fused pass reads and writes three arrays.
    assert_near(step(1, 1, Factors).step, 7.0 * 4.0 * weights / 20e9);
    assert_near(step(4, 1, Shard).step, 7.0 * 4.0 * weights / 20e9 / 4.0);
    // Two products, of which `factors` repeats one on each rank.
    assert_near(step(1, 8192, Factors).step, 2.0 * 2.0 * 8192.0 * weights / 100e9);
    let shared = step(2, 8192, Factors);
    assert_near(shared.step - shared.communication, 1.5 * 2.0 * 8192.0 * weights / 100e9);
    assert_near(step(4, 4, Dense).communication, 1.5 * 4.0 * weights / 1e9);
}

#[test]
fn each_batch_norm_waits_for_the_link_each_way_in_each_part() {
    let figures = machine(100.0).with_link_latency(Duration::from_millis(1)).with_overlap(true);
    let op = BatchNorm::new(4, 8).unwrap();
    let step = |count: usize, ranks, parts| {
        let layers = (0..count).map(|at| Layer::batch_norm(&at.to_string(), &op));
        let planner = Planner::new(layers, ranks, 8, adam()).unwrap();
        let planner = planner.with_accumulate(parts).unwrap();
        planner.forecast(&planner.plain(&figures).unwrap(), &figures).unwrap()
    };
    for parts in [1, 2] {
        let [few, more] = [1, 11].map(|count| step(count, 2, parts));
        // On a network of two, a gather takes one step and an all-reduce two.
        assert_near(more.communication - few.communication, 10.0 * parts as f64 * 3e-3);
        assert_eq!(more.sent_bytes - few.sent_bytes, 10 * (parts as u64 * (17 * 8 + 64) + 64));
    }
    assert_eq!(step(11, 1, 1).communication, Duration::ZERO);
}

#[test]
fn buckets_close_once_they_are_long_enough() {
    let packed = buckets::pack([5, 20, 100, 33, 1].into_iter().enumerate(), 36);
    let found: Vec<_> = packed.into_iter().map(|it| (it.layers, it.len)).collect();
    assert_eq!(
        found,
        [(vec![(0, 0), (1, 16)], 48), (vec![(2, 0)], 112), (vec![(3, 0), (4, 48)], 64)]
    );
}

#[test]
fn the_choice_follows_the_batch_and_the_link() {
    let choice = |widths: &[usize], ranks, batch, figures: &Figures| {
        modes(&chain(widths, ranks, batch).plan(figures).unwrap())[0]
    };
    assert_eq!(choice(&[131_072, 1024], 2, 2, &machine(10.0)), Shard);
    assert_eq!(choice(&[512, 512], 8, 65_536, &machine(10.0)), Dense);
    // On a link of long latency, two calls beat the four that a shard with dX needs.
    let distant = machine(1.0).with_link_latency(Duration::from_millis(20));
    assert_eq!(modes(&chain(&[4096, 2048, 2048], 2, 2).plan(&distant).unwrap())[1], Factors);
}

#[test]
fn bytes_are_those_of_the_design() {
    let bytes = |widths: &[usize], mode, ranks, batch| {
        let plan = chain(widths, ranks, batch).with_sync(mode).plan(&machine(10.0)).unwrap();
        plan.layers().last().unwrap().bytes / 4
    };
    assert_eq!(bytes(&[4096, 1024], Dense, 4, 8), (4096 * 1024 + 1024) * 3 / 2);
    assert_eq!(bytes(&[4096, 1024], Factors, 4, 8), 6 * (4096 + 1024));
    // Three quarters of its own two rows of the wide side, and six rows of the narrow one twice.
    assert_eq!(bytes(&[4096, 1024], Shard, 4, 8), 2 * 3072 + 2 * 6 * 1024);
    assert_eq!(bytes(&[1, 4096, 1024], Shard, 4, 8), 2 * 2 * 3072 + 2 * 6 * 1024);
    assert_eq!(bytes(&[1024, 4096], Shard, 4, 8), 2 * 2 * 3072 + 6 * 1024);
    assert_eq!(SyncMode::ALL.map(|mode| bytes(&[4096, 1024], mode, 1, 8)), [0; 3]);
}

#[test]
fn one_rank_keeps_factors_only_while_they_are_smaller_than_the_gradient() {
    let mode = |batch, parts| {
        let planner = chain(&[256, 256], 1, batch).with_accumulate(parts).unwrap();
        modes(&planner.plan(&machine(1.0)).unwrap())[0]
    };
    assert_eq!([mode(4096, 1), mode(120, 2), mode(136, 2)], [Factors, Factors, Dense]);
}

#[test]
fn a_gpu_hides_buckets_behind_the_backward_pass() {
    let conv = Conv2d::builder([1, 512, 32, 32], 512, [3, 3]).padding([1, 1]).build().unwrap();
    let layers = (0..8).map(|at| Layer::conv2d(&at.to_string(), &conv));
    let planner = Planner::new(layers, 4, 16, adam()).unwrap();
    let [cpu, gpu] = [false, true].map(|it| forecast(&planner, &machine(10.0).with_overlap(it)));
    // Only the first layer's bucket has nothing left to hide behind.
    assert_near(gpu.communication, cpu.communication.as_secs_f64() / 8.0);
    assert!(gpu.step < cpu.step && gpu.sent_bytes == cpu.sent_bytes);
}

#[test]
fn buckets_take_the_algorithm_that_suits_their_length() {
    let figures = Figures { link: link::Link::nominal(crate::comm::Speed::CORES), ..machine(1.0) };
    let planner = chain(&[8, 8], 64, 64);
    let plain = planner.plain(&figures).unwrap().buckets;
    let expected = [Algorithm::OneShot, Algorithm::Tree, Algorithm::Ring].map(Reduce::AllReduce);
    assert_eq!([16, 1 << 12, 1 << 24].map(|len| plain.reduce(len)), expected);
    let chosen = planner.plan(&figures).unwrap().buckets;
    assert_eq!([16, 1 << 24].map(|len| chosen.reduce(len)), [expected[0], Reduce::Scatter]);
    let forced = planner.with_algorithm(Algorithm::Tree).plan(&figures).unwrap().buckets;
    assert_eq!([16, 1 << 24].map(|len| forced.reduce(len)), [expected[1]; 2]);
}

#[test]
fn ranks_that_round_differently_never_repeat_an_update() {
    let alike = machine(1.0).with_link_latency(Duration::from_millis(20));
    let unlike = Figures { are_alike: false, ..alike.clone() };
    let planner = chain(&[4096, 2048, 2048], 2, 2);
    assert!(modes(&planner.plan(&alike).unwrap()).contains(&Factors));
    assert!(!modes(&planner.plan(&unlike).unwrap()).contains(&Factors));
    let refusal = planner.with_sync(Factors).plan(&unlike).unwrap_err().to_string();
    assert!(refusal.contains("layer \"0\"") && refusal.contains("shard"), "{refusal}");
}

#[test]
fn leaner_plans_run_from_the_fastest_to_the_leanest() {
    // At this batch a shard sends more than the gradient would, and still holds less.
    let (figures, planner) = (machine(10.0), chain(&[8192; 2], 4, 10_240));
    let asked = planner.plain(&figures).unwrap();
    let leaner = planner.leaner(&asked, &figures).unwrap();
    assert_eq!(leaner.iter().map(modes).collect::<Vec<_>>(), [[Dense], [Shard]]);
    assert_eq!(leaner[0].buckets.reduce(8192 * 8192), Reduce::Scatter);
    let memory = |plan| planner.forecast(plan, &figures).unwrap().memory_bytes;
    assert!(memory(&asked) > memory(&leaner[0]) && memory(&leaner[0]) > memory(&leaner[1]));
    assert_eq!(planner.leaner(&leaner[1], &figures).unwrap(), []);
}

#[test]
fn nonsense_is_refused() {
    let layers = || [Layer::linear("a", 2, 2).unwrap()];
    for (ranks, batch) in [(0, 1), (MAX_RANKS + 1, 1), (1, 0)] {
        assert!(Planner::new(layers(), ranks, batch, adam()).is_err());
    }
    assert!(Layer::linear("a", 0, 1).unwrap_err().to_string().starts_with("layer \"a\""));
    assert!(chain(&[2, 2], 1, 1).with_accumulate(0).is_err());
    for rate in [0.0, -1.0, f64::NAN, f64::INFINITY] {
        assert!(Figures::new(rate, 1.0).is_err() && Figures::new(1.0, rate).is_err());
        assert!(machine(1.0).with_link_bandwidth(rate).is_err());
    }
    let (figures, planner) = (machine(1.0), chain(&[2, 2, 2], 2, 2));
    for widths in [&[2, 2][..], &[2; 4]] {
        let other = chain(widths, 2, 2).plan(&figures).unwrap();
        assert!(planner.forecast(&other, &figures).is_err());
    }
}

#[test]
fn the_largest_sizes_overflow_nothing() {
    let layers = [Layer::linear("a", 1 << 22, 1 << 22).unwrap(), Layer::elementwise("b", !0, !0)];
    let planner = Planner::new(layers, MAX_RANKS, usize::MAX, adam()).unwrap();
    let slowest = Figures::new(1.0, 1.0).unwrap().with_link_latency(Duration::MAX);
    assert_eq!(forecast(&planner.with_accumulate(7).unwrap(), &slowest).step, Duration::MAX);
    let empty = Planner::new([], 3, 1, adam()).unwrap();
    assert_eq!(forecast(&empty, &machine(1.0)).step, Duration::ZERO);
}

proptest! {
    #[test]
    fn no_forced_plan_is_predicted_to_beat_the_chosen_one(
        widths in prop::collection::vec(1usize..20_000, 2..6),
        (ranks, batch, parts) in (2usize..40, 1usize..5000, 1usize..4),
        (gigabits, overlaps, is_sgd) in (0.1..400.0, any::<bool>(), any::<bool>()),
    ) {
        let optimizer = if is_sgd { Optimizer::sgd(Sgd::default()).unwrap() } else { adam() };
        let layers = widths.windows(2).map(|it| Layer::linear("a", it[0], it[1]).unwrap());
        let planner = Planner::new(layers, ranks, batch, optimizer)?.with_accumulate(parts)?;
        let figures = machine(gigabits).with_overlap(overlaps);
        let chosen = forecast(&planner, &figures);
        prop_assert!(chosen.communication < chosen.step);
        for mode in SyncMode::ALL {
            prop_assert!(chosen.step <= forecast(&planner.clone().with_sync(mode), &figures).step);
        }
    }
}

#[test]
fn winograd_s_method_shortens_only_the_convs_that_take_it() {
    let direct = machine(10.0);
    let fast = Figures { has_winograd: true, ..direct.clone() };
    let share = |stride| {
        let op = Conv2d::builder([1, 256, 16, 16], 256, [3, 3]).padding([1, 1]);
        let op = op.stride([stride; 2]).build().unwrap();
        let seconds = |it: &Figures| it.conv(figures::Kernel::Forward, &op, 32.0);
        seconds(&fast) / seconds(&direct)
    };
    // It has a quarter of the multiplications, and transforms besides.
    assert!((0.25..0.5).contains(&share(1)), "{}", share(1));
    assert_eq!(share(2), 1.0);
}
