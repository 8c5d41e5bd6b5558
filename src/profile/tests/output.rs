//! The trace and the report.

use serde_json::{Value, json};

use super::*;
use crate::profile::Report;

fn traced(ranks: usize) -> Run {
    Run { recording: Recording::new(ranks).unwrap().with_trace(), now: 0.0 }
}

fn trace(recording: &Recording) -> Value {
    let mut text = Vec::new();
    recording.write_trace(&mut text).unwrap();
    serde_json::from_slice(&text).unwrap()
}

fn slices(trace: &Value) -> impl Iterator<Item = &Value> {
    trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X")
}

#[test]
fn the_trace_has_each_ranks_spans_with_waits_apart_and_names_as_text() {
    let (mut run, name) = (traced(2), "\"}]</title><script>\\\n\u{202e}é");
    let layer = run.layer(name);
    run.steps(3, |_, step| {
        _ = step.work(Phase::Compute, &[1.0, 4.0]).collective(layer, 1 << 20, 2.0)
    });
    let trace = trace(&run.recording);
    let second = slices(&trace).filter(|event| event["args"]["step"] == 2);
    let found: Value = second
        .map(|it| json!([it["pid"], it["name"], it["ts"], it["dur"], it["args"]["layer"]]))
        .collect();
    let expected = json!([
        [0, "step 2", 6000.0, 6000.0, null],
        [0, "compute", 6000.0, 1000.0, null],
        [0, "waiting", 7000.0, 3000.0, name],
        [0, "communication", 10000.0, 2000.0, name],
        [1, "step 2", 6000.0, 6000.0, null],
        [1, "compute", 6000.0, 4000.0, null],
        [1, "communication", 10000.0, 2000.0, name],
    ]);
    assert_eq!(found, expected);

    let page =
        Report::new(&run.recording, name, name).with_warning(name).with_verdict(name).to_string();
    assert!(!page.contains("<script") && !page.contains('\u{202e}'));
    // The title twice, the subtitle, the warning, the verdict, a finding and the layer's row.
    assert_eq!(page.matches(r"&#34;}]&#60;/title&#62;&#60;script&#62;\\n\u{202e}é").count(), 7);
}

#[test]
fn a_long_trace_keeps_whole_steps_from_both_ends() {
    let mut run = traced(2);
    run.steps(1500, |_, step| (0..49).for_each(|_| _ = step.work(Phase::Compute, &[1.0; 2])));
    let trace = trace(&run.recording);
    let numbers: Vec<_> =
        slices(&trace).map(|event| event["args"]["step"].as_u64().unwrap()).collect();
    let expected = (1..=200).chain(701..=1500).flat_map(|number| [number; 100]);
    assert!(numbers.into_iter().eq(expected));
    assert_eq!(trace["otherData"]["steps_left_out"], 500);
}

#[test]
fn any_numbers_make_a_sound_report() {
    let times = [Duration::ZERO, Duration::from_nanos(1), ms(3.0), Duration::MAX];
    let losses = [None, Some(0.0), Some(f64::NAN), Some(-3e38), Some(1e-40), Some(f64::MAX)];
    for (steps, time) in
        [0, 1, 2, 900].into_iter().flat_map(|steps| times.map(|time| (steps, time)))
    {
        for first in 0..losses.len() {
            let mut recording = Recording::new(1).unwrap().with_trace();
            let spans = [Span::new(Phase::Data, Duration::ZERO..time)
                .of(recording.add_layer(Layer::new("")))];
            for at in 0..steps {
                let (number, loss) = ((first * at % 7) as u64, losses[(first + at / 2) % 6]);
                recording
                    .add_step(number, loss, &[RankStep::new(Duration::ZERO..time, &spans)])
                    .unwrap();
            }
            let page = Report::new(&recording, "", "").to_string();
            assert!(
                !page.contains("NaN") && !page.contains("inf"),
                "{steps} steps of {time:?}: {page}"
            );
            assert_eq!(slices(&trace(&recording)).count(), 2 * steps);
        }
    }
}
