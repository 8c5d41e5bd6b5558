//! Runs that do not fit in memory.

use super::{Place, SMALL};

#[test]
fn a_run_that_needs_more_memory_than_there_is() {
    let place = Place::new();
    place.put("huge.toml", SMALL.replace("out_features = 8", "out_features = 4_000_000_000_000"));
    place.refuses(
        "train --model huge.toml",
        &["huge.toml", "of memory", "leanest", "layer \"0\"", "smaller"],
    );
    let conv =
        r#"layer = [{ type = "conv2d", out_channels = 4096, kernel_size = 1, padding = 2000 }]"#;
    place.put(
        "wide.toml",
        format!("input = [1, 1, 1]\nloss = \"mse\"\n{conv}").replace("4096", "409600"),
    );
    place.refuses("train --model wide.toml", &["of memory", "activations"]);
}

#[cfg(target_os = "linux")]
mod limited {
    use std::process::Command;

    use serde_json::Value;

    use super::*;

    fn linear(inputs: usize, outputs: usize) -> String {
        let layer = format!("{{ name = \"big\", type = \"linear\", out_features = {outputs} }}");
        format!("input = [{inputs}]\nloss = \"mse\"\nlayer = [{layer}]")
    }

    /// Trains with this much address space, and gives the exit status and the last event.
    fn train(place: &Place, mib: usize, flags: &str) -> (i32, Value, String) {
        let script = format!(
            "ulimit -v {} && exec \"$0\" train --device cpu --threads 1 --json {flags}",
            mib << 10
        );
        let mut shell = Command::new("sh");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_gradwire")]).current_dir(place.path(""));
        shell.env("GRADWIRE_CACHE", place.path("cache"));
        let output = shell.output().unwrap();
        let last = crate::events(&output).pop().unwrap();
        (output.status.code().unwrap(), last, String::from_utf8(output.stderr).unwrap())
    }

    #[track_caller]
    fn assert_refused(place: &Place, mib: usize, flags: &str, words: &[&str]) {
        let (status, _, stderr) = train(place, mib, flags);
        assert!(status == 2 && words.iter().all(|it| stderr.contains(it)), "{flags}: {stderr}");
    }

    #[test]
    fn a_limit_on_address_space_counts_as_the_memory_there_is() {
        let place = Place::new();
        place.put("targets.toml", linear(1, 65536));
        assert_refused(&place, 1750, "--batch 1", &["layer \"classifier.0\""]);
        assert_refused(&place, 1750, "--model targets.toml --batch 1024", &["activations"]);
        let conv = r#"{ type = "conv2d", out_channels = 60_000_000_000_000, kernel_size = 1 }"#;
        place.put("vast.toml", format!("input = [3, 1, 1]\nloss = \"mse\"\nlayer = [{conv}]"));
        assert_refused(&place, 1750, "--model vast.toml --ranks 2", &["layer \"0\""]);
    }

    #[test]
    fn measuring_the_machine_leaves_a_run_its_memory() {
        let flags = "--model fashion --steps 2 --batch 2 --ranks 2";
        let (status, _, stderr) = train(&Place::new(), 330, flags);
        assert_eq!(status, 0, "{stderr}");
    }

    /// The weight is 256 MiB. A dense rank also maps its peer's gradient.
    #[test]
    fn a_forced_plan_that_cannot_fit_names_the_layer_and_a_plan_that_does() {
        let place = Place::new();
        place.put("big.toml", linear(8192, 8192));
        place.put("plan.json", r#"{"plan": [{"layer": "big", "sync": "dense"}]}"#);
        let run = "--model big.toml --batch 2 --ranks 2";
        for (forced, mode) in [
            ("--sync dense", "as dense"),
            ("--sync factors", "768 MiB as factors"),
            ("--plan plan.json", "as dense"),
        ] {
            let words = ["layer \"big\"", mode, "384 MiB as shard", "use --sync shard"];
            assert_refused(&place, 900, &format!("{run} {forced}"), &words);
        }
        let (status, summary, _) = train(&place, 900, &format!("{run} --sync shard --steps 1"));
        assert_eq!((status, &summary["plan"][0]["sync"]), (0, &"shard".into()));
    }

    #[test]
    fn a_checkpoints_forced_plan_that_no_longer_fits_gives_way_for_good() {
        let place = Place::new();
        place.put("big.toml", linear(8192, 8192));
        let run = "--model big.toml --batch 2 --ranks 2 --optimizer sgd --checkpoint kept --resume";
        let (status, _, stderr) = train(&place, 8000, &format!("{run} --sync dense --steps 1"));
        assert!(status == 0 && place.has_forced_plan(1), "{stderr}");
        let (status, _, stderr) = train(&place, 900, &format!("{run} --steps 2"));
        assert!(status == 0 && stderr.contains("takes a leaner one"), "{stderr}");
        assert!(!place.has_forced_plan(2));
    }

    /// The batch's factors take 1 GiB, where the gradient takes 8 MiB.
    #[test]
    fn factors_that_are_kept_for_many_parts_count() {
        let place = Place::new();
        place.put("wide.toml", linear(1 << 21, 1));
        let run = "--model wide.toml --batch 128 --accumulate 128";
        let words = ["layer \"big\"", "1.0 GiB as factors", "use --sync dense"];
        assert_refused(&place, 900, &format!("{run} --sync factors"), &words);
        let (status, summary, _) = train(&place, 900, &format!("{run} --steps 0"));
        assert_eq!((status, &summary["plan"][0]["sync"]), (0, &"dense".into()));
    }
}
