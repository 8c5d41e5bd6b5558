//! Checkpoints and the best weights: what is kept, what is continued, and what is refused.

use std::collections::BTreeMap;
use std::process::Command;

use safetensors::SafeTensors;
use serde_json::{Value, json};

use super::{Place, SMALL, column};

/// Three steps an epoch.
const TRAIN: &str = "train --model small.toml --data data.safetensors --batch 3 --lr 0.05";
const KEEP: &str = "--checkpoint kept --resume";

pub(super) fn name(step: u64) -> String {
    format!("kept/checkpoint-{step:09}.safetensors")
}

impl Place {
    /// Whether this step's checkpoint says that flags forced its plan.
    pub(super) fn has_forced_plan(&self, step: u64) -> bool {
        let (_, header) = SafeTensors::read_metadata(&self.get(&name(step))).unwrap();
        let run: Value = serde_json::from_str(&header.metadata().as_ref().unwrap()["run"]).unwrap();
        !run["plan"].get("sync").unwrap().is_null()
    }
}

/// Every file in the folder of checkpoints.
fn files(place: &Place) -> BTreeMap<String, Vec<u8>> {
    let names = std::fs::read_dir(place.path("kept"))
        .unwrap()
        .map(|entry| format!("kept/{}", entry.unwrap().file_name().to_str().unwrap()));
    names.map(|name| (name.clone(), place.get(&name))).collect()
}

fn names(place: &Place) -> Vec<String> {
    files(place).into_keys().collect()
}

/// With checkpoints of steps 2, 4 and 5.
fn after_five_steps() -> Place {
    let place = Place::new();
    place.run(&format!("{TRAIN} --checkpoint kept --checkpoint-every 2 --steps 5"));
    assert_eq!(names(&place), [2, 4, 5].map(name));
    place
}

#[test]
fn a_run_in_parts_is_the_run_in_one() {
    let place = Place::new();
    let whole = place.run(&format!("{TRAIN} --steps 14 --save whole"));
    let first = place.run(&format!("{TRAIN} {KEEP} --steps 4"));
    let second = place.run(&format!("{TRAIN} {KEEP} --steps 14 --save parts"));
    assert_eq!((&first[0]["resumed"], &second[0]["resumed"]), (&Value::Null, &json!(4)));
    let losses = |events: &[Value]| column(events, "step", "loss");
    assert_eq!([losses(&first), losses(&second)].concat(), losses(&whole));
    assert_eq!(place.get("parts"), place.get("whole"));
    assert_eq!(column(&second, "checkpoint", "step"), [6.0, 9.0, 12.0, 14.0]);
    assert_eq!(names(&place), [9, 12, 14].map(name));

    // A run that is over only evaluates and saves.
    let again =
        place.run(&format!("{TRAIN} {KEEP} --steps 14 --save again --eval data.safetensors"));
    assert_eq!((losses(&again), column(&again, "eval", "step")), (vec![], vec![14.0]));
    assert_eq!(place.get("again"), place.get("whole"));
}

#[test]
fn a_checkpoint_serves_as_weights_and_wins_over_them() {
    let place = after_five_steps();
    place.run(&format!("{TRAIN} --steps 5 --save five"));
    place.run(&format!("{TRAIN} --steps 0 --init {} --save taken", name(5)));
    assert_eq!(place.get("taken"), place.get("five"));
    place.run(&format!("{TRAIN} --steps 0 --seed 9 --save other"));
    place.run(&format!("{TRAIN} {KEEP} --steps 5 --init other --save resumed"));
    assert_eq!(place.get("resumed"), place.get("five"));
    place.run(&format!("{TRAIN} {KEEP} --steps 5 --init gone"));

    let mut bytes = place.get(&name(5));
    *bytes.iter_mut().nth_back(9).unwrap() ^= 1;
    place.put("flipped", bytes);
    place.refuses(&format!("{TRAIN} --init flipped"), &["flipped: this checkpoint is damaged"]);
}

#[test]
fn the_same_group_takes_the_stored_plan() {
    let place = Place::new();
    let plan = json!([{ "layer": "0", "sync": "dense" }, { "layer": "2", "sync": "shard" }]);
    place.put("plan.json", json!({ "plan": plan, "scatter_from": 0 }).to_string());
    place.run(&format!("{TRAIN} --ranks 3 --plan plan.json --steps 8 --save whole"));
    place.run(&format!("{TRAIN} --ranks 3 --plan plan.json --steps 4 {KEEP}"));
    let events = place.run(&format!("{TRAIN} --ranks 3 --steps 8 {KEEP} --save parts"));
    assert_eq!(events.last().unwrap()["plan"], plan);
    assert_eq!(place.get("parts"), place.get("whole"));
    let alone = place.run(&format!("{TRAIN} --sync factors --steps 9 {KEEP}"));
    assert_eq!(alone[0]["plan"][0]["sync"], "factors");
    let overruled = place.run(&format!("{TRAIN} --sync dense --steps 10 {KEEP}"));
    assert_eq!(overruled[0]["plan"][0]["sync"], "dense");
}

#[test]
fn a_forced_plan_lasts_until_auto_is_asked_for() {
    let place = Place::new();
    let plan = json!([{ "layer": "0", "sync": "dense" }, { "layer": "2", "sync": "factors" }]);
    place.put("plan.json", json!({ "plan": plan }).to_string());
    let runs = ["--sync dense", "--plan plan.json"]
        .map(|forcing| [(forcing, true), ("", true), ("--sync auto", false)]);
    for (steps, (flag, forced)) in (1..).zip(runs.concat()) {
        place.run(&format!("{TRAIN} {flag} --steps {steps} {KEEP}"));
        assert_eq!(place.has_forced_plan(steps), forced, "after step {steps}");
    }
}

#[test]
fn a_damaged_checkpoint_gives_way_to_the_one_before() {
    let place = after_five_steps();
    place.run(&format!("{TRAIN} --steps 7 --save whole"));
    let (mut flipped, cut) = (place.get(&name(5)), place.get(&name(4))[..300].to_vec());
    *flipped.iter_mut().nth_back(9).unwrap() ^= 1;
    place.put(&name(5), &flipped);
    place.put(&name(4), &cut);
    let resume = format!("{TRAIN} {KEEP} --steps 7 --checkpoint-every 5 --save parts");
    let [out, warnings] = place.text(&resume);
    assert!(out.contains("resuming after step 2 of 7"), "{out}");
    for step in [4, 5] {
        assert!(warnings.contains(&format!("warning: {} is damaged", name(step))), "{warnings}");
    }
    assert_eq!(place.get("parts"), place.get("whole"));
    assert_eq!([5, 4].map(|step| place.get(&(name(step) + ".damaged"))), [flipped.clone(), cut]);

    [2, 5, 7].iter().for_each(|&step| place.put(&name(step), ""));
    let [_, warnings] = place.text(&resume);
    assert!(warnings.contains("starts afresh"), "{warnings}");
    assert_eq!(place.get("parts"), place.get("whole"));
    assert_eq!(place.get(&(name(5) + ".damaged")), flipped);
}

#[test]
fn a_run_that_cannot_continue_is_refused_and_changes_nothing() {
    let place = after_five_steps();
    place.put("wider.toml", SMALL.replace("= 8", "= 9"));
    place.put("leaky.toml", SMALL.replace("relu", "leaky_relu"));
    place.put_data("fewer.safetensors", 1.0, &[0.0, 1.0, 1.0, 0.0]);
    // Even this stays where it is.
    place.put(&name(6), "damaged");
    let before = files(&place);
    for (flags, words) in [
        ("--model wider.toml", "another model than wider.toml: the model's layer \"0\" is linear"),
        ("--model leaky.toml", "is relu there, and leaky_relu"),
        ("--batch 4", "--batch was 3, and is now 4"),
        ("--seed 1", "--seed was 0, and is now 1"),
        ("--no-shuffle", "--no-shuffle was false"),
        ("--data fewer.safetensors", "the number of samples was 7, and is now 4"),
        ("--optimizer adamw", "--optimizer was adam, and is now adamw"),
        ("--steps 4", "it is at step 5, past this run's 4"),
    ] {
        place.fails(&format!("{TRAIN} {KEEP} --steps 9 {flags}"), 2, &[&name(5), words]);
    }
    place.refuses(&format!("{TRAIN} {KEEP} --model wider.toml"), &["another model"]);
    place.refuses(&format!("{TRAIN} --checkpoint kept"), &["holds checkpoints", "add --resume"]);
    assert_eq!(files(&place), before);

    let mut newer = place.get(&name(5));
    let number = newer.windows(3).position(|it| it == b"\"1\"").unwrap() + 1;
    newer[number] = b'2';
    place.put(&name(8), &newer);
    place.refuses(&format!("{TRAIN} {KEEP}"), &[&name(8), "format 2", "use a newer one"]);
    assert_eq!(place.get(&name(8)), newer);
    place.put(&name(8), place.get(&name(5)));
    place.fails(&format!("{TRAIN} {KEEP} --steps 9"), 2, &[&name(8), "it holds step 5"]);

    let sgd = format!("{TRAIN} --optimizer sgd --checkpoint sgd --resume");
    place.run(&sgd);
    place.fails(&format!("{sgd} --momentum 0.9"), 2, &["--momentum was off, and is now on"]);
}

#[test]
fn what_may_change_is_told() {
    let place = after_five_steps();
    let [_, quiet] = place.text(&format!("{TRAIN} {KEEP} --steps 6"));
    assert!(!quiet.contains("warning"), "{quiet}");
    place.put_data("scaled.safetensors", 2.0, &[0.0, 1.0, 1.0, 0.0, 1.0, 0.0, 0.0]);
    let changed = format!("{TRAIN} {KEEP} --lr 0.5 --schedule cosine --data scaled.safetensors");
    let [_, warnings] = place.text(&format!("{changed} --steps 7"));
    for words in ["--lr was 0.05 up to step 6, and is 0.5", "--schedule was", "other samples"] {
        assert!(warnings.contains(words), "{warnings}");
    }
    let [_, warnings] = place.text(&format!("{changed} --steps 9"));
    assert!(warnings.contains("length in steps was 7 up to step 7, and is 9"), "{warnings}");
    assert_eq!(warnings.matches("warning").count(), 1, "{warnings}");
}

#[test]
fn only_its_own_files_are_removed() {
    let place = after_five_steps();
    place.put("wider.toml", SMALL.replace("= 8", "= 9"));
    place.run(&format!("{TRAIN} --model wider.toml --steps 1 --checkpoint other --save weights"));
    let foreign = [
        ("kept/.gradwire-1-0.tmp".to_owned(), place.get("weights")),
        (name(1), place.get("other/checkpoint-000000001.safetensors")),
        (name(3), place.get("weights")),
        ("kept/checkpoint-2.safetensors".to_owned(), place.get(&name(2))),
        ("kept/notes.txt".to_owned(), vec![]),
    ];
    foreign.iter().for_each(|(name, bytes)| place.put(name, bytes));
    place.put("kept/.gradwire-1-1.tmp", &place.get(&name(5))[..500]);
    place.put("kept/.gradwire-1-2.tmp", "");
    place.run(&format!("{TRAIN} {KEEP} --steps 12"));
    let own = [6, 9, 12].map(|step| (name(step), place.get(&name(step))));
    assert_eq!(files(&place), foreign.into_iter().chain(own).collect());
}

#[test]
fn a_save_that_fails_keeps_the_last_good_checkpoint() {
    let place = after_five_steps();
    let before = files(&place);
    // No file may pass 512 bytes, which to a writer is a full disk.
    let train = place.command(&format!("{TRAIN} {KEEP} --steps 9"));
    let mut limited = Command::new("sh");
    limited.args(["-c", "trap '' XFSZ; ulimit -f 1; exec \"$@\"", "sh"]).arg(train.get_program());
    let output = limited.args(train.get_args()).current_dir(place.path("")).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{stderr}");
    assert!(stderr.contains(&format!("{}: cannot write it", name(6))), "{stderr}");
    assert_eq!(files(&place), before);

    place.fails(&format!("{TRAIN} {KEEP} --steps 9 --lr 3e38 --eps 0"), 1, &["not finite"]);
    assert_eq!(files(&place), before);
}

#[test]
fn flags_that_cannot_be_met_are_refused() {
    let place = Place::new();
    for (flags, words) in [
        ("--resume", "add --checkpoint DIR"),
        ("--checkpoint-every 3", "add --checkpoint DIR"),
        ("--checkpoint kept --checkpoint-every 0", "at least 1"),
        ("--checkpoint small.toml", "small.toml: this is a file"),
        ("--checkpoint small.toml/kept", "cannot keep checkpoints there"),
        ("--save-best best", "needs an evaluation set"),
        ("--save-best data.safetensors --eval data.safetensors", "would destroy it"),
        ("--save-best w --save ./w --eval data.safetensors", "a file of its own"),
        ("--schedule linear", "constant, step and cosine"),
        ("--checkpoint kept --save ./kept/checkpoint-000000003.safetensors", "a checkpoint's name"),
    ] {
        place.fails(&format!("{TRAIN} {flags}"), 2, &[words]);
        assert!(!place.path("kept").exists());
    }
}

#[test]
fn the_best_weights_outlast_worse_ones_and_a_resume() {
    let place = Place::new();
    // The better the training labels are learnt, the worse these are met.
    place.put_data("opposite.safetensors", 1.0, &[1.0, 0.0, 0.0, 1.0, 0.0, 1.0, 1.0]);
    let train = format!("{TRAIN} --eval opposite.safetensors --save-best best {KEEP}");
    let mut events = place.run(&format!("{train} --steps 21 --checkpoint-every 100"));
    let kept = column(&events, "checkpoint", "step");
    events.extend(place.run(&format!("{train} --steps 60")));
    let accuracies = column(&events, "eval", "accuracy");
    let top = accuracies.iter().copied().fold(0.0, f64::max);
    let step = 3 * (accuracies.iter().position(|&it| it == top).unwrap() + 1);
    assert!(step < 21 && accuracies[19] < top, "{accuracies:?}");
    assert_eq!(column(&events, "best", "step").last(), Some(&(step as f64)));
    assert!(kept.contains(&(step as f64)), "{kept:?}");
    let best = &events.last().unwrap()["best"];
    assert_eq!((&best["step"], &best["accuracy"]), (&json!(step), &json!(top)));
    place.run(&format!("{TRAIN} --steps {step} --save expected"));
    assert_eq!(place.get("best"), place.get("expected"));

    // A record says nothing of another file, or of another set.
    let [_, warnings] = place.text(&format!("{train} --steps 60 --save-best elsewhere"));
    assert!(warnings.contains("starts anew") && place.path("elsewhere").exists(), "{warnings}");
    let other = format!("{train} --steps 60 --save-best elsewhere --eval data.safetensors");
    assert!(place.text(&other)[1].contains("the evaluation set is another"));

    // Weights that no record vouches for may still be the best there are.
    assert!(!place.path("best.old").exists());
    let [_, warnings] = place.text(&format!("{train} --steps 60"));
    assert!(warnings.contains("the earlier weights are now best.old"), "{warnings}");
    assert_eq!(place.get("best.old"), place.get("expected"));
    assert_ne!(place.get("best"), place.get("expected"));
}

#[test]
fn without_classes_the_best_weights_have_the_lowest_loss() {
    let place = Place::new();
    let layer = r#"layer = [{ type = "linear", out_features = 1 }]"#;
    place.put("line.toml", format!("input = [3]\nloss = \"mse\"\n{layer}"));
    place.put_data("high.safetensors", 0.0, &[4.5; 3]);
    place.put_data("middle.safetensors", 0.0, &[2.5; 3]);
    // The bias passes the evaluation's targets on its way.
    let train = "train --model line.toml --data high.safetensors --optimizer sgd --lr 0.1";
    let events =
        place.run(&format!("{train} --steps 12 --eval middle.safetensors --save-best best"));
    let losses = column(&events, "eval", "loss");
    let step = 1 + (0..12).min_by(|&a, &b| losses[a].total_cmp(&losses[b])).unwrap();
    assert!((2..12).contains(&step), "{losses:?}");
    place.run(&format!("{train} --steps {step} --save expected"));
    assert_eq!(place.get("best"), place.get("expected"));
}
