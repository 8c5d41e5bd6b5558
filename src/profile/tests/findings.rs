//! Communication, stragglers and data.

use super::*;
use crate::plan::SyncMode;
use crate::profile::{Cause, Finding};

#[track_caller]
fn only(analysis: Analysis) -> Finding {
    assert_eq!(analysis.findings.len(), 1, "{:#?}", analysis.findings);
    analysis.findings[0].clone()
}

fn communication(layer: &str, is_latency_bound: bool) -> Cause {
    Cause::Communication { layer: Some(layer.to_owned()), is_latency_bound }
}

fn sending(layer: Layer, share: f64) -> Analysis {
    let mut run = Run::new(2);
    let (small, large) = (run.layer("features.0"), run.recording.add_layer(layer));
    let bucket = run.recording.add_bucket(&[(large, 134_218_752)]).ok();
    run.steps(5, |_, step| {
        step.work(Phase::Compute, &[1000.0 * (1.0 - share); 2]);
        step.collective(bucket, 536_875_008, 1000.0 * share).collective(small, 1 << 20, 0.0);
    })
}

#[test]
fn a_large_gradient_names_its_layer_and_the_mode_that_sends_less() {
    let layer = || Layer::new("classifier.0");
    let finding = only(sending(layer().with_cheaper(SyncMode::Shard, 530_000), 0.11));
    assert_eq!(
        finding.message,
        "classifier.0 sends 537 MB a step, which takes 11% of it. --sync shard would send 0.5 MB."
    );
    assert_eq!(finding.cause, communication("classifier.0", false));
    assert_near(finding.share, 0.11);

    let cure = |layer| only(sending(layer, 0.2)).message;
    assert!(cure(layer().with_cheaper(SyncMode::Dense, 1)).contains("A larger --batch"));
    assert!(cure(layer().with_cheaper(SyncMode::Shard, 1 << 30)).contains("A larger --batch"));
    assert!(
        cure(layer().with_sync(SyncMode::Shard)).contains("Under shard that grows with the batch")
    );
}

#[test]
fn communication_is_reported_from_5_percent() {
    assert_eq!(kinds(&sending(Layer::new("a"), 0.05)), ["communication"]);
    assert!(sending(Layer::new("a"), 0.049).findings.is_empty());
}

#[test]
fn layers_that_each_send_little_count_together() {
    let mut run = Run::new(2);
    let layers = ["a", "b", "c"].map(|name| run.layer(name).unwrap());
    let bucket = run.recording.add_bucket(&[(layers[0], 2), (layers[1], 3), (layers[2], 1)]).ok();
    let finding = only(run.steps(5, |_, step| {
        step.work(Phase::Compute, &[94.0; 2]).collective(bucket, 60_000_000, 6.0);
    }));
    assert_eq!(finding.cause, communication("b", false));
    let fact =
        "3 layers send 60 MB a step between them, which takes 6% of it. b takes most, with 30 MB.";
    assert!(finding.message.starts_with(fact), "{}", finding.message);
}

#[test]
fn many_small_collectives_are_bound_by_latency() {
    let mut run = Run::new(4);
    let norms: Vec<_> = (0..40).map(|at| run.layer(&format!("bn{at}"))).collect();
    let head = run.layer("head");
    let analysis = run.steps(5, |_, step| {
        for &norm in norms.iter().chain(&norms[7..8]) {
            step.work(Phase::Compute, &[0.07; 4]).collective(norm, 3 * 1032, 0.02);
        }
        step.collective(head, 5 << 20, 0.41);
    });
    let causes: Vec<_> = analysis.findings.iter().map(|it| it.cause.clone()).collect();
    assert_eq!(causes, [communication("bn7", true), communication("head", false)]);
    let message = &analysis.findings[0].message;
    assert!(message.starts_with("41 small collectives a step take 20% of it"), "{message}");
    assert!(message.contains("At 20.0 µs a call, that is bound by latency"), "{message}");
}

#[test]
fn a_rank_that_stalls_again_and_again_is_named_and_the_link_is_not() {
    let mut run = Run::new(3);
    let layer = run.layer("a");
    let finding = only(run.steps(41, |number, step| {
        let stall = if [3, 4, 11, 17, 26, 33, 35, 40].contains(&number) { 50.0 } else { 0.0 };
        step.work(Phase::Compute, &[10.0, 10.0 + stall, 10.0]);
        // Two stalls fall inside the collective, where they hold up every rank.
        step.collective(layer, 1 << 20, if number % 19 == 0 { 50.0 } else { 0.0 });
    }));
    assert_eq!(finding.cause, Cause::Straggler { rank: Some(1) });
    assert_near(finding.share, 400.0 / 900.0);
    let fact =
        "Rank 1 is late, and the others wait for it 44% of the step. It loses the time in compute.";
    assert!(finding.message.starts_with(fact), "{}", finding.message);
}

#[test]
fn with_batches_of_varying_length_the_slow_rank_varies() {
    for (seed, ranks) in (0..20).zip([2, 3, 8].into_iter().cycle()) {
        let mut random = uniform(seed);
        let analysis = Run::new(ranks).steps(60, |_, step| {
            let lengths: Vec<_> = (0..ranks).map(|_| 16.0 + 240.0 * random()).collect();
            step.work(Phase::Compute, &lengths).meet();
        });
        let finding = only(analysis);
        assert_eq!(finding.cause, Cause::Straggler { rank: None });
        assert!(finding.message.starts_with("The slow rank varies"), "{}", finding.message);
    }
}

#[test]
fn a_stragglers_message_says_where_it_loses_the_time() {
    let message = |build: fn(&mut Step)| {
        let analysis = Run::new(3).steps(9, |_, step| {
            build(step);
            step.work(Phase::Compute, &[10.0; 3]).meet();
        });
        assert_eq!(analysis.findings[0].cause.kind(), "straggler");
        analysis.findings[0].message.clone()
    };
    assert!(
        message(|step| _ = step.work(Phase::Data, &[0.0, 0.0, 9.0])).contains("waiting for data")
    );
    assert!(message(|step| _ = step.idle(&[9.0, 0.0, 0.0])).contains("between the timed parts"));
    let uneven =
        message(|step| step.work(Phase::Compute, &[10.0, 10.0, 0.0]).samples = vec![2, 2, 1]);
    assert!(
        uneven.contains("from 1 to 2 samples a step. Choose a --batch that 3 ranks"),
        "{uneven}"
    );
}

#[test]
fn neither_jitter_nor_one_stall_is_a_finding() {
    let mut random = uniform(2);
    let analysis = Run::new(2).steps(30, |number, step| {
        step.work(Phase::Data, &[if number == 9 { 400.0 } else { 0.1 }, 0.1]);
        step.work(Phase::Compute, &[(); 2].map(|()| 10.0 + 2.0 * random())).meet();
    });
    assert_eq!(analysis.findings, []);
}

#[test]
fn ranks_that_take_turns_at_being_slow_must_lose_more_than_one_that_always_is() {
    let run = |slow: f64, takes_turns: bool| {
        kinds(&Run::new(2).steps(21, |number, step| {
            let times = if takes_turns && number % 2 == 0 { [slow, 10.0] } else { [10.0, slow] };
            step.work(Phase::Compute, &times).meet();
        }))
    };
    let found = [run(12.0, false), run(13.0, false), run(14.0, true), run(15.0, true)];
    assert_eq!(found.map(|kinds| kinds == ["straggler"]), [false, true, false, true]);
}

#[test]
fn slow_loading_is_one_finding_though_ranks_wait_for_each_other_too() {
    let mut random = uniform(3);
    let finding = only(Run::new(2).steps(60, |_, step| {
        step.work(Phase::Data, &[(); 2].map(|()| 100.0 * random()));
        step.work(Phase::Compute, &[1.0; 2]).meet();
    }));
    assert_eq!(finding.cause, Cause::Data);
    assert!(finding.message.starts_with("Loading holds the step back"));
}

#[test]
fn findings_come_largest_first_and_share_the_step_with_recurring_saves() {
    let mut run = Run::new(2);
    let layer = run.layer("a");
    let analysis = run.steps(12, |number, step| {
        step.save = if number % 3 == 0 { 300.0 } else { 0.0 };
        step.work(Phase::Data, &[20.0; 2]).work(Phase::Compute, &[74.0, 44.0]);
        step.collective(layer, 1 << 20, 6.0);
    });
    assert_eq!(kinds(&analysis), ["periodic_spike", "straggler", "data", "communication"]);
    for (finding, share) in analysis.findings.iter().zip([0.5, 0.15, 0.1, 0.03]) {
        assert_near(finding.share, share);
    }
}

#[test]
fn weights_that_are_sent_again_are_replication_and_not_communication() {
    let mut run = Run::new(1);
    let finding = only(run.steps(8, |_, step| {
        let start = step.clocks[0];
        step.spans[0].push(Span::replication(ms(start)..ms(start + 30.0)).sending(555_620_612));
        step.idle(&[30.0]).work(Phase::Compute, &[70.0]);
    }));
    assert_eq!(finding.cause, Cause::Replication { bytes: 555_620_612 });
    assert_near(finding.share, 0.3);
    assert!(finding.message.starts_with("556 MB of weights are sent"), "{}", finding.message);
}

#[test]
fn cures_for_pytorch_name_no_flag() {
    let mut run = Run::new(2);
    run.recording = run.recording.with_audience(crate::profile::Audience::PyTorch);
    let layers = [run.layer("dense"), run.layer("norm")];
    let wide = run.recording.add_layer(Layer::new("wide").with_cheaper(SyncMode::Factors, 500_000));
    let analysis = run.steps(12, |_, step| {
        step.work(Phase::Data, &[20.0, 20.0]).work(Phase::Compute, &[10.0, 90.0]);
        step.collective(Some(wide), 1 << 29, 15.0).collective(layers[0], 1 << 29, 15.0);
        step.collective(layers[1], 8, 15.0).save = 15.0;
    });
    let messages: Vec<_> = analysis.findings.iter().map(|it| it.message.as_str()).collect();
    for cure in
        ["gw.DistributedDataParallel", "no_sync", "num_workers", "batch_sampler", "torch.save"]
    {
        assert!(messages.iter().any(|it| it.contains(cure)), "{cure}: {messages:#?}");
    }
    assert!(!messages.concat().contains("--"), "{messages:#?}");
}
