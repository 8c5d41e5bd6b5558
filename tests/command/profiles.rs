//! Findings of planted causes, and the files of `--profile`.

use std::collections::BTreeMap;
use std::time::Duration;

use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use super::Place;
use super::interruptions::{self, Running};

const TRAIN: &str = "train --model small.toml --data data.safetensors";

/// A busy machine is a cause too, and may outweigh the planted one in a run.
const TRIES: usize = 3;

/// The finding that has these fields, and the event with findings that `run` returned it in.
#[track_caller]
fn finding(fields: &Value, mut run: impl FnMut() -> Value) -> (Value, Value) {
    let is_it = |it: &&Value| fields.as_object().unwrap().iter().all(|(key, is)| it[key] == *is);
    let mut others = Vec::new();
    for _ in 0..TRIES {
        let event = run();
        match event["findings"].as_array().unwrap().iter().find(is_it) {
            Some(found) => return (found.clone(), event),
            None => others.push(event["findings"].to_string()),
        }
    }
    panic!("no {fields} in {others:#?}")
}

fn report(place: &Place) -> String {
    String::from_utf8(place.get("out/report.html")).unwrap()
}

/// Each rank's slices of a category, as their step, start and end.
fn slices(place: &Place, category: &str) -> BTreeMap<u64, Vec<(u64, f64, f64)>> {
    let trace: Value = serde_json::from_slice(&place.get("out/trace.json")).unwrap();
    let mut ranks = BTreeMap::<_, Vec<_>>::new();
    for event in trace["traceEvents"].as_array().unwrap().iter().filter(|it| it["cat"] == category)
    {
        let [start, len] = ["ts", "dur"].map(|key| event[key].as_f64().unwrap());
        let slice = (event["args"]["step"].as_u64().unwrap(), start, start + len);
        ranks.entry(event["pid"].as_u64().unwrap()).or_default().push(slice);
    }
    ranks
}

/// For each rank.
fn traced_steps(place: &Place) -> Vec<Vec<u64>> {
    slices(place, "step").values().map(|steps| steps.iter().map(|it| it.0).collect()).collect()
}

#[test]
fn a_wide_layer_under_dense_is_named_with_its_bytes_and_its_cure() {
    let place = Place::new();
    let layers = "[{ type = 'linear', out_features = 1024, name = 'wide' }, { type = 'linear', out_features = 1 }]";
    place.put("wide.toml", format!("input = [4096]\nloss = 'mse'\nlayer = {layers}"));
    let train = "train --model wide.toml --ranks 2 --batch 2 --steps 12 --optimizer sgd --lr 1e-6 --sync dense";
    let planted = json!({ "kind": "communication", "layer": "wide", "bound": "bandwidth" });
    let (found, summary) = finding(&planted, || place.run(train).pop().unwrap());
    let message = found["message"].as_str().unwrap();
    assert!(message.starts_with("wide sends 17 MB a step, which takes "), "{message}");
    assert!(message.contains("% of it. --sync ") && message.ends_with(" kB."), "{message}");

    // The layers' bytes are the transport's, but for the loss.
    let layers = summary["by_layer"].as_array().unwrap();
    let sent: u64 = layers.iter().map(|layer| layer["bytes"].as_u64().unwrap()).sum();
    assert!(summary["sent_bytes_per_step"].as_u64().unwrap().abs_diff(sent) <= 64, "{summary}");
    assert_eq!([&layers[0]["layer"], &layers[1]["layer"]], ["wide", "1"]);
    assert_eq!(summary["by_rank"].as_array().unwrap().len(), 2);
    assert!(summary["another_rank"]["verdict"].as_str().unwrap().contains("3 ranks are predicted"));
    let line = "% communication: wide sends 17 MB a step";
    assert!((0..TRIES).any(|_| place.text(train)[0].contains(line)));
}

#[test]
fn a_rank_that_is_paused_again_and_again_is_named() {
    let place = Place::new();
    let layers = "{ type = 'conv2d', out_channels = 32, kernel_size = 3, padding = 1 }, ".repeat(3);
    place.put("model.toml", format!("input = [1, 48, 48]\nloss = 'mse'\nlayer = [{layers}]"));
    place.put("plan.json", r#"{"plan": []}"#);
    let train =
        "train --model model.toml --plan plan.json --threads 1 --lr 1e-6 --ranks 2 --batch 8";
    finding(&json!({ "kind": "straggler", "rank": 1 }), || {
        let mut run = Running::of(place.command(&format!("{train} --steps 1000000 --profile out")));
        for pause in 1..=12 {
            run.wait_for_step(3 * pause);
            // Rank 1 is most likely computing by now.
            std::thread::sleep(Duration::from_millis(2));
            kill_process(run.rank(1), Signal::STOP).unwrap();
            std::thread::sleep(Duration::from_millis(250));
            kill_process(run.rank(1), Signal::CONT).unwrap();
        }
        kill_process(run.pid(), Signal::INT).unwrap();
        let (status, events) = run.end();
        let [.., findings, error] = &events[..] else { panic!("{events:?}") };
        assert_eq!((status, &error["message"]), (Some(130), &json!("interrupted by SIGINT")));
        findings.clone()
    });
    assert!(
        report(&place).contains("Rank 1 is late") && report(&place).contains("was stopped after")
    );
}

#[test]
fn huge_images_for_a_tiny_model_blame_the_data() {
    let place = Place::new();
    place.put_images();
    let huge = image::GrayImage::from_fn(1200, 900, |x, y| image::Luma([(x * y % 251) as u8]));
    for class in ["dark", "light, very"] {
        huge.save(place.path(&format!("images/train/{class}/a.png"))).unwrap();
    }
    let run = || place.run("train --model grey.toml --data images/train --steps 12").pop().unwrap();
    let (found, _) = finding(&json!({ "kind": "data" }), run);
    assert!(found["share"].as_f64().unwrap() > 0.5);
}

#[test]
fn a_checkpoint_every_fourth_step_has_that_period() {
    let flags =
        "--steps 18 --checkpoint kept --checkpoint-every 4 --save w --profile out --ranks 2";
    finding(&json!({ "kind": "periodic_spike", "phase": "save", "period": 4 }), || {
        let place = Place::new();
        let summary = place.run(&format!("{TRAIN} {flags}")).pop().unwrap();
        for saves in slices(&place, "save").values() {
            assert_eq!(Vec::from_iter(saves.iter().map(|it| it.0)), [4, 8, 12, 16, 18, 18]);
        }
        summary
    });
}

#[test]
fn a_trace_has_every_step_of_every_rank_on_one_clock_and_changes_no_result() {
    let place = Place::new();
    let train = format!("{TRAIN} --steps 150 --ranks 3 --sync dense --accumulate 2");
    place.run(&format!("{train} --save plain"));
    place.run(&format!("{train} --save out/profiled --profile out"));
    assert!(place.get("plain") == place.get("out/profiled"));
    assert_eq!(traced_steps(&place), vec![Vec::from_iter(1..=150); 3]);
    // No rank can end a step before all have begun it.
    let ranks = slices(&place, "step");
    let is_possible =
        |&at: &usize| ranks.values().all(|a| ranks.values().all(|b| a[at].1 < b[at].2));
    assert!((0..150).filter(is_possible).count() > 140);
    assert!(!report(&place).contains("id=warning"));
}

#[test]
fn a_folder_that_cannot_be_written_is_refused_before_training() {
    let place = Place::new();
    place.put("taken/trace.json/file", "");
    place.put_images();
    for (flags, words) in [
        ("--profile small.toml", "small.toml: this is a file, but --profile takes a folder"),
        ("--profile small.toml/out", "small.toml/out: cannot create it"),
        ("--profile /proc/out", "/proc/out: cannot create it"),
        ("--profile /proc", "/proc/report.html: cannot write it"),
        ("--profile taken", "taken/trace.json: this is a folder"),
        ("--profile=", "--profile"),
        ("--profile out --save out/trace.json", "--profile writes that file"),
        ("--profile out --data missing", "missing"),
        ("--model grey.toml --data images --profile images/train/out", "would be read as a class"),
    ] {
        place.refuses(&format!("{TRAIN} {flags}"), &[words]);
    }
    assert!(!place.path("images/train/out").exists());
    place.fails(&format!("{TRAIN} --profile new --data missing"), 2, &["missing"]);
    assert!(!place.path("new").exists());
}

#[test]
fn a_run_that_fails_leaves_its_profile() {
    let place = Place::new();
    for ranks in [1, 2] {
        let flags = format!("--optimizer sgd --lr 1e30 --steps 99 --ranks {ranks} --profile out");
        let events = place.fails(&format!("{TRAIN} {flags}"), 1, &["not finite"]);
        // The step whose loss is not finite has no event, and the start has.
        assert_eq!(traced_steps(&place), vec![Vec::from_iter(1..events.len() as u64); ranks]);
        assert!(report(&place).contains("The run failed: the loss at step"));
    }
}

#[test]
fn a_run_that_is_killed_leaves_its_profile() {
    let place = interruptions::place();
    for rank in [1, 0] {
        let mut run = Running::start(&place, "--steps 1000000000 --ranks 2 --profile out");
        run.wait_for_step(20);
        kill_process(run.rank(rank), Signal::KILL).unwrap();
        assert_eq!(run.end().0, Some(1));
        assert!(report(&place).contains(&format!("The run failed: rank {rank} (pid ")));
        assert!(traced_steps(&place).iter().all(|steps| steps.len() >= 19));
    }
    // With no rank left to write, there is the profile of the run's start.
    let mut run = Running::start(&place, "--steps 1000000000 --profile out");
    run.wait_for_step(20);
    drop(run);
    assert!(report(&place).contains("the run goes on, or was killed"));
    assert!(traced_steps(&place)[0].starts_with(&[1]));
}
