//! Whom each stretch of time is counted to.

use super::*;
use crate::ErrorKind;
use crate::profile::PhaseTimes;

fn span(phase: Phase, start: u32, end: u32) -> Span {
    Span::new(phase, ms(start.into())..ms(end.into()))
}

fn milliseconds(times: PhaseTimes) -> Vec<u64> {
    times.by_phase().map(|(_, time)| (time.as_secs_f64() * 1e3).round() as u64).collect()
}

/// The same step twice, since the first is set apart.
fn of_spans(mut recording: Recording, ranks: &[&[Span]]) -> Analysis {
    let steps: Vec<_> =
        ranks.iter().map(|spans| RankStep::new(ms(0.0)..ms(100.0), spans)).collect();
    (1..=2).for_each(|number| recording.add_step(number, None, &steps).unwrap());
    analyze(&recording)
}

#[test]
fn waiting_is_kept_apart_from_moving_bytes_in_each_collective() {
    // Each rank is the late one once, so their sums alone would show no wait.
    let spans = |first, second| {
        let sum = |start, end| span(Phase::Communication, start, end);
        [
            span(Phase::Compute, 0, first),
            sum(first, 32),
            span(Phase::Compute, 32, second),
            sum(second, 70),
        ]
    };
    let analysis = of_spans(Recording::new(2).unwrap(), &[&spans(10, 66), &spans(30, 46)]);
    for &times in &analysis.ranks {
        assert_eq!(milliseconds(times), [0, 44, 0, 6, 20]);
    }
    // Nothing is a remainder: the last 30 ms are in no part.
    assert_near(analysis.step.as_secs_f64(), 0.1);
    assert!(analysis.caveat().unwrap().starts_with("30% of the step is outside its timed parts"));
}

#[test]
fn what_computation_hides_costs_nothing() {
    let spans = |sent| {
        [
            span(Phase::Compute, 0, sent),
            span(Phase::Communication, sent, 60).in_background(),
            span(Phase::Compute, sent, sent + 15),
            span(Phase::Update, 60, 80).in_background(),
            span(Phase::Compute, 70, 75),
            span(Phase::Update, 75, 90),
        ]
    };
    let analysis = of_spans(Recording::new(2).unwrap(), &[&spans(10), &spans(40)]);
    // Rank 0 hides half of its wait, and rank 1 three quarters of the transfer.
    assert_eq!(milliseconds(analysis.ranks[0]), [0, 30, 25, 20, 15]);
    assert_eq!(milliseconds(analysis.ranks[1]), [0, 60, 25, 5, 0]);
    assert_near(analysis.hidden_communication.as_secs_f64(), 0.0075);

    let hidden = [span(Phase::Compute, 0, 100), span(Phase::Communication, 5, 95).in_background()];
    assert_eq!(of_spans(Recording::new(2).unwrap(), &[&hidden, &hidden]).findings, []);
}

/// Against a count of each millisecond by itself.
#[test]
fn every_moment_counts_at_most_once() {
    let phases = [Phase::Data, Phase::Compute, Phase::Update, Phase::Communication];
    for seed in 0..300 {
        let mut random = uniform(seed);
        let mut below = |limit: u32| (random() * f64::from(limit)) as u32;
        let mut drawn: Vec<_> =
            (0..12).map(|_| (below(80), below(20), below(4), below(2) == 1)).collect();
        drawn.sort_unstable();
        let mut expected = vec![0; 5];
        for moment in 0..100 {
            let covering = drawn.iter().filter(|it| (it.0..it.0 + it.1).contains(&moment));
            covering.min_by_key(|it| it.3).inspect(|it| expected[it.2 as usize] += 1);
        }
        let made = |&(start, len, phase, is_background): &(u32, u32, u32, bool)| Span {
            is_background,
            ..span(phases[phase as usize], start, start + len)
        };
        let analysis =
            of_spans(Recording::new(1).unwrap(), &[&Vec::from_iter(drawn.iter().map(made))]);
        assert_eq!(milliseconds(analysis.times), expected, "{drawn:?}");
    }
}

#[test]
fn layers_share_their_bucket_and_need_not_be_timed_in_every_step() {
    let mut recording = Recording::new(1).unwrap();
    let [a, b] = ["a", "b"].map(|name| recording.add_layer(Layer::new(name)));
    let bucket = recording.add_bucket(&[(a, 1), (b, 3)]).unwrap();
    let end = [
        span(Phase::Communication, 60, 80).of(bucket).sending(400),
        span(Phase::Update, 80, 88).of(bucket),
    ];
    let detailed =
        [span(Phase::Compute, 0, 50).of(a), span(Phase::Compute, 50, 60).of(b), end[0], end[1]];
    let plain = [span(Phase::Compute, 0, 60), end[0], end[1]];
    for number in 0..100 {
        let spans = if number % 40 == 0 { &detailed[..] } else { &plain };
        recording.add_step(number, None, &[RankStep::new(ms(0.0)..ms(88.0), spans)]).unwrap();
    }
    let layers = analyze(&recording).layers;
    let found: Vec<_> =
        layers.iter().map(|it| (&*it.layer, milliseconds(it.times), it.sent_bytes)).collect();
    assert_eq!(found, [("a", vec![0, 50, 2, 5, 0], 100), ("b", vec![0, 10, 6, 15, 0], 300)]);
}

#[test]
fn a_save_within_a_step_is_no_part_of_its_time() {
    let spans = [span(Phase::Compute, 0, 30), span(Phase::Save, 30, 120)];
    assert_near(of_spans(Recording::new(1).unwrap(), &[&spans]).step.as_secs_f64(), 0.03);
}

#[test]
fn spans_that_make_no_sense_are_refused_and_change_nothing() {
    let foreign = Recording::new(1).unwrap().add_layer(Layer::new("a"));
    let (mut recording, good) = (Recording::new(2).unwrap(), span(Phase::Compute, 5, 9));
    for (spans, words) in [
        (vec![span(Phase::Data, 3, 2)], "step 7: rank 1's span 0 ends before it starts"),
        (vec![good, span(Phase::Data, 0, 1)], "rank 1's span 1 starts before the one before it"),
        (vec![good.of(foreign)], "another recording's label"),
        (
            vec![span(Phase::Communication, 0, 1)],
            "rank 1 has 1 spans of communication, but rank 0 has 0",
        ),
    ] {
        let steps = [std::slice::from_ref(&good), &spans]
            .map(|spans| RankStep::new(ms(0.0)..ms(9.0), spans));
        let error = recording.add_step(7, None, &steps).unwrap_err();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains(words), "{error}");
    }
    assert!(recording.add_step(1, None, &[]).is_err() && Recording::new(0).is_err());
    assert!(recording.add_bucket(&[(foreign, 1)]).is_err() && recording.add_bucket(&[]).is_err());
    assert_eq!(analyze(&recording).first_steps, 0);
}
