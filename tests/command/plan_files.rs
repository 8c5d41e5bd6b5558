//! `plan --out` and `train --plan`.

use super::Place;
use super::plan::{MIXED, launch, refusals};

#[test]
fn a_saved_plan_runs_as_printed_and_measures_nothing() {
    let place = Place::new();
    place.put("mixed.toml", MIXED);
    let flags = "--model mixed.toml --batch 4";
    place.run(&format!("plan {flags} --ranks 2 --sync shard --out plan.json"));
    let train = |more: &str| {
        let mut command =
            place.command(&format!("train {flags} --steps 2 --plan plan.json {more}"));
        let output = command.env("GRADWIRE_CACHE", place.path("cache")).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap())
    };
    let [text, notes] = train("--ranks 2");
    assert!(text.contains("plan: shard for narrow, wide; dense for conv"), "{text}");
    assert!(!notes.contains("warning"), "{notes}");
    let [_, notes] = train("--ranks 3 --batch 5");
    assert!(
        notes.contains("made for --ranks 2") && notes.contains("made for --batch 4"),
        "{notes}"
    );
    assert!(!place.path("cache").exists());

    place.put("other.toml", MIXED.replace("301", "302"));
    place.refuses("train --model other.toml --plan plan.json", &["another model", "\"wide\""]);
    place.refuses(&format!("train {flags} --plan plan.json --sync dense"), &["--plan", "--sync"]);
}

#[test]
fn a_bad_plan_is_refused_with_its_fault() {
    let place = Place::new();
    place.put("mixed.toml", MIXED);
    let plan = |entries: &[(&str, &str)], rest: &str| {
        let entry = |(layer, sync): &(_, _)| format!(r#"{{"layer":"{layer}","sync":"{sync}"}}"#);
        format!(r#"{{"plan":[{}]{rest}}}"#, Vec::from_iter(entries.iter().map(entry)).join(","))
    };
    let good = [("narrow", "shard"), ("wide", "dense")];
    let bands = r#","algorithms":[{"from":9,"algorithm":"ring"},{"from":0,"algorithm":"tree"}]"#;
    for (contents, words) in [
        (String::new(), "not a plan"),
        ("[1, 2]".into(), "not a plan"),
        (plan(&good, "")[..30].into(), "not a plan"),
        (plan(&good, "") + &" ".repeat(17 << 20), "limit of 16 MiB"),
        (plan(&good, r#","format":2,"new":0"#), "format 2"),
        (plan(&good, r#","scatter_form":0"#), "scatter_from"),
        (plan(&good, r#","scatter_from":-1"#), "not a plan"),
        (plan(&good, bands), "rising order"),
        (plan(&good[..1], ""), "no entry for the linear layer \"wide\""),
        (plan(&[good[0], good[1], good[0]], ""), "twice"),
        (plan(&[good[0], good[1], ("1", "dense")], ""), "no layer \"1\""),
        (plan(&[good[0], good[1], ("conv", "factors")], ""), "\"conv\" cannot be factors"),
        (plan(&[good[0], ("wide", "auto")], ""), "use dense, factors or shard"),
    ] {
        place.put("p.json", contents);
        place.fails("train --model mixed.toml --plan p.json", 2, &["p.json: ", words]);
    }
    place.refuses("train --model mixed.toml --plan missing.json", &["missing.json"]);
    place.refuses("train --model mixed.toml --plan .", &["plain file"]);
}

#[test]
fn ranks_with_different_plans_are_refused() {
    let place = Place::new();
    let plan = r#"{"plan":[{"layer":"0","sync":"shard"},{"layer":"2","sync":"dense"}]}"#;
    place.put("a.json", plan);
    place.put("b.json", plan.replace("dense", "shard"));
    for (first, second, words) in [
        ("--plan a.json", "--plan b.json", "layer \"2\": rank 0 has dense, but rank 1 has shard"),
        ("--sync shard", "", "--sync: rank 0 has shard, but rank 1 has auto"),
    ] {
        for refusal in refusals(&place, [("portable", first), ("portable", second)]) {
            assert!(refusal.contains(words), "{refusal}");
        }
    }
}

#[test]
fn one_rank_that_asks_for_auto_undoes_a_forced_plan_for_all() {
    let place = Place::new();
    let runs = [("--sync dense", "--sync dense", true), ("", "--sync auto", false)];
    for (steps, (first, second, forced)) in (1..).zip(runs) {
        let flags =
            [first, second].map(|it| format!("--checkpoint kept --resume --steps {steps} {it}"));
        for output in launch(&place, [("portable", &flags[0]), ("portable", &flags[1])]) {
            assert!(output.status.success(), "{output:?}");
        }
        assert_eq!(place.has_forced_plan(steps), forced);
    }
}
