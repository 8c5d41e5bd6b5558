//! Periods, noise, saves and slow starts.

use super::*;
use crate::profile::Cause;

/// From a report of StyleGAN2-ADA, whose gradient penalty runs in every fourth step.
const REPORTED: [f64; 16] = [
    3.30, 0.85, 0.77, 7.11, 0.77, 0.76, 0.77, 7.06, 0.78, 0.78, 0.77, 7.10, 0.79, 0.78, 0.80, 7.12,
];

fn periods(analysis: &Analysis) -> Vec<(u64, Option<Phase>)> {
    let period = |cause: &Cause| match *cause {
        Cause::PeriodicSpike { period, phase } => Some((period, phase)),
        _ => None,
    };
    analysis.findings.iter().filter_map(|finding| period(&finding.cause)).collect()
}

#[test]
fn the_reported_times_have_period_4_and_one_slow_first_step() {
    let analysis = of_times(&REPORTED);
    assert_eq!((analysis.first_steps, analysis.steps), (1, 15));
    assert_near(analysis.first_time.as_secs_f64(), 3.30);
    assert_near(analysis.step.as_secs_f64(), 37.01 / 15.0);
    assert_eq!((kinds(&analysis).len(), periods(&analysis)), (1, vec![(4, Some(Phase::Compute))]));
    let finding = &analysis.findings[0];
    assert_near(finding.share, (28.39 / 4.0 - 8.62 / 11.0) / 4.0 / (37.01 / 15.0));
    let fact =
        "Every 4th step takes 7.10 s where the others take 784 ms, which costs 64% of the time.";
    assert!(finding.message.starts_with(fact), "{}", finding.message);
}

#[test]
fn a_period_is_found_at_any_place_and_through_noise_and_a_stray_stall() {
    let mut random = uniform(1);
    for period in [2, 3, 4, 5, 7, 16, 100, 700] {
        for place in [0, 1, period - 1] {
            let rise = |at: usize| if at % period == place { period as f64 / 3.0 } else { 0.0 };
            let mut times: Vec<_> =
                (0..6 * period + 9).map(|at| 1.0 + rise(at) + 0.1 * random()).collect();
            times[period + (place + 1) % period] += period as f64 / 4.0;
            let found = periods(&of_times(&times));
            assert_eq!(found, [(period as u64, Some(Phase::Compute))], "at {place}");
        }
    }
    // Three spikes do, as when the first step is one of four.
    let times =
        Vec::from_iter((0..16).map(|at| if at % 4 == 0 { 7.0 } else { 0.8 } + 0.02 * random()));
    assert_eq!(periods(&of_times(&times)), [(4, Some(Phase::Compute))]);
}

#[test]
fn a_period_is_found_on_a_machine_whose_speed_wanders() {
    let mut random = uniform(2);
    for period in [2, 3, 4, 10] {
        let times = (0..20 * period).map(|at| {
            let slowness = 2.0 + (at as f64 / 7.0).sin() + 0.2 * random();
            slowness * if at % period == 1 { 1.8 } else { 1.0 }
        });
        let found = periods(&of_times(&Vec::from_iter(times)));
        assert_eq!(found, [(period as u64, Some(Phase::Compute))]);
    }
}

#[test]
fn noise_has_no_period() {
    let mut mistakes = Vec::new();
    for seed in 0..100 {
        let mut random = uniform(seed);
        for len in [8, 16, 40, 200] {
            for kind in ["uniform", "normal", "exponential", "heavy tail", "stalls", "drift"] {
                let mut draw = |at: usize| match (kind, random(), random()) {
                    ("uniform", u, _) => 0.5 + u,
                    ("normal", u, v) => {
                        1.0 + 0.1 * (-2.0 * u.ln()).sqrt() * (std::f64::consts::TAU * v).cos()
                    }
                    ("exponential", u, _) => 1.0 - u.ln(),
                    ("heavy tail", u, _) => u.powf(-0.5),
                    ("stalls", u, v) => 1.0 + 0.02 * v + if u < 0.15 { 8.0 * v } else { 0.0 },
                    (_, u, _) => 1.0 + 0.05 * u + f64::from(at > len * 2 / 3),
                };
                let times: Vec<_> = (0..len).map(&mut draw).collect();
                mistakes.extend(periods(&of_times(&times)).first().map(|_| (kind, len, seed)));
            }
        }
    }
    // Now and then a short run's few stalls are alike and evenly spaced, which is all that a period is.
    let is_chance = |&(kind, len, _): &(&str, _, _)| {
        len <= 40 && !["uniform", "normal", "drift"].contains(&kind)
    };
    assert!(mistakes.len() <= 2 && mistakes.iter().all(is_chance), "of 2,400: {mistakes:?}");
}

#[test]
fn the_phase_that_grows_is_named_even_if_only_one_rank_has_it() {
    for phase in [Some(Phase::Data), Some(Phase::Update), None] {
        let analysis = Run::new(3).steps(30, |number, step| {
            let times = [0.0, 0.0, if number % 5 == 0 { 8.0 } else { 0.0 }];
            match phase {
                Some(phase) => step.work(phase, &times),
                None => step.idle(&times),
            };
            step.work(Phase::Compute, &[10.0; 3]).meet();
        });
        assert_eq!(periods(&analysis), [(5, phase)]);
    }
}

#[test]
fn neither_a_cheap_spike_nor_an_epochs_short_batch_is_a_finding() {
    assert_eq!(
        periods(&of_times(&Vec::from_iter((0..200).map(|at| 1.0 + f64::from(at % 25 == 3))))),
        []
    );
    let analysis = Run::new(1).steps(20, |number, step| {
        step.samples[0] = if number % 2 == 0 { 2 } else { 8 };
        step.work(Phase::Compute, &[step.samples[0] as f64]);
    });
    assert_eq!(periods(&analysis), []);
}

#[test]
fn saves_have_their_period_however_the_run_ends() {
    let saving = |steps: u64, every: u64, save: f64| {
        Run::new(2).steps(steps, |number, step| {
            step.save = if number % every == 0 || number == steps { save } else { 0.0 };
            step.work(Phase::Compute, &[10.0; 2]).meet();
        })
    };
    for (steps, every) in [(16, 4), (10, 4), (8, 4), (5, 1), (12_001, 4000)] {
        let analysis = saving(steps, every, 10.0 * every as f64);
        assert_eq!(periods(&analysis), [(every, Some(Phase::Save))]);
        let saved = (steps - steps % every) as f64 / steps as f64;
        assert_near(analysis.findings[0].share, saved / (1.0 + saved));
        assert_near(analysis.step.as_secs_f64(), 0.01);
    }
    assert_eq!(
        saving(16, 4, 33.3).findings[0].message,
        "Every 4th step ends with a save of 33.3 ms, which takes 45% of the time. Save to a faster \
         disk, or less often: for checkpoints, --checkpoint-every 140."
    );
    // Only the last, no two gaps alike, and too little.
    for (steps, every, save) in [(10, 100, 500.0), (5, 4, 500.0), (40, 4, 2.0)] {
        assert_eq!(periods(&saving(steps, every, save)), []);
    }
}

#[test]
fn best_weights_that_stop_improving_have_no_period_and_shrink_no_share() {
    let analysis = Run::new(1).steps(600, |number, step| {
        step.save = if [2, 4, 6, 8, 14, 40, 102].contains(&number) { 11.5 } else { 0.0 };
        step.work(Phase::Data, &[0.4]).work(Phase::Compute, &[0.4]);
    });
    assert_eq!(kinds(&analysis), ["data"]);
    assert_near(analysis.findings[0].share, 0.5);
}

#[test]
fn slow_first_steps_are_set_apart_and_blame_nothing() {
    let analysis = Run::new(2).steps(20, |number, step| {
        let start = [900.0, 300.0, 30.0].get(number as usize - 1).copied().unwrap_or(0.0);
        step.work(Phase::Data, &[start, 0.0]).work(Phase::Compute, &[10.0; 2]).meet();
    });
    assert_eq!((analysis.first_steps, analysis.steps, kinds(&analysis)), (3, 17, vec![]));
    assert_near(analysis.first_time.as_secs_f64(), 1.26);
    assert_near(analysis.step.as_secs_f64(), 0.01);
    for (times, apart) in [(&[][..], 0), (&[5.0], 1), (&[5.0, 1.0], 1), (&[1.0; 9], 1)] {
        let analysis = of_times(times);
        assert_eq!((analysis.first_steps, kinds(&analysis)), (apart, vec![]));
    }
}
