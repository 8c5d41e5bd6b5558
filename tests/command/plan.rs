//! `gradwire plan`, and the figures that it shares with `train`.

use std::net::TcpListener;
use std::process::{Output, Stdio};

use serde_json::Value;

use super::{Place, events};

/// Cut by inputs and by outputs, in widths that no rank count here divides.
pub const MIXED: &str = r#"
input = [1, 9, 9]
loss = "mse"
layer = [
  { name = "conv", type = "conv2d", out_channels = 5, kernel_size = 3 },
  { type = "flatten" },
  { name = "narrow", type = "linear", out_features = 31 },
  { type = "relu" },
  { name = "wide", type = "linear", out_features = 301 },
]
"#;

fn summary(place: &Place, arguments: &str) -> Value {
    place.run(arguments).pop().unwrap()
}

fn sync_of<'a>(summary: &'a Value, layer: &str) -> &'a str {
    let mut entries = summary["plan"].as_array().unwrap().iter();
    entries.find(|entry| entry["layer"] == layer).unwrap()["sync"].as_str().unwrap()
}

#[test]
fn parts_too_small_to_share_are_blamed() {
    // With all cores for each rank, one rank's figures stand for both sides, whatever the load.
    let cores = std::thread::available_parallelism().unwrap();
    let group = format!("--ranks 64 --threads {cores} --link-gbps 1e6 --link-latency-us 0");
    let plan = summary(&Place::new(), &format!("plan --batch 64 --accumulate 64 {group}"));
    let verdict = plan["verdict"].as_str().unwrap();
    assert!(verdict.contains("idle") && verdict.contains("--accumulate"), "{verdict}");
}

#[test]
fn ranks_that_stand_for_other_hosts_do_not_crowd_this_one() {
    let cores = std::thread::available_parallelism().unwrap();
    let flags = format!("--ranks 64 --batch 64 --threads {cores} --link-gbps 100");
    let plan = summary(&Place::new(), &format!("plan --model small.toml {flags}"));
    assert_eq!(plan["figures"]["measured_ranks"], 1);
}

#[test]
fn a_plan_is_not_saved_over() {
    let place = Place::new();
    place.put("plan.json", "{}");
    place.fails("train --model small.toml --plan plan.json --save plan.json", 2, &["destroy"]);
}

#[test]
fn a_slow_link_shards_the_discriminator_and_a_thousand_ranks_need_no_model() {
    let place = Place::new();
    let plan = |flags: &str| summary(&place, &format!("plan --model discriminator {flags}"));
    let number = |value: &Value| value.as_f64().unwrap();
    let slow = plan("--ranks 2 --batch 2 --link-gbps 0.01 --link-latency-us 50");
    assert_eq!((sync_of(&slow, "classifier.0"), sync_of(&slow, "features.7")), ("shard", "dense"));
    assert_eq!(slow["plan"][8]["bytes"], 4 * (131_072 + 2 * 1024));
    assert!(number(&slow["sent_bytes_per_step"]) < 20e6, "{slow}");
    assert!(number(&slow["all_reduce"]["sent_bytes_per_step"]) > 555e6, "{slow}");
    // Ten megabits a second are 1,250 bytes a millisecond.
    let moving = number(&slow["sent_bytes_per_step"]) / 1250.0;
    assert!((1.0..1.01).contains(&(number(&slow["communication_ms"]) / moving)), "{slow}");
    let speedup = 2.0 * number(&slow["one_rank_ms"]) / number(&slow["step_ms"]);
    assert!((number(&slow["speedup"]) / speedup - 1.0).abs() < 1e-6, "{slow}");
    let fast = plan("--ranks 2 --batch 2 --link-gbps 100 --link-latency-us 50");
    assert!(number(&fast["speedup"]) > number(&slow["speedup"]));
    let hopeless = plan("--ranks 2 --batch 2 --link-gbps 0.00001");
    let verdict = hopeless["verdict"].as_str().unwrap();
    assert!(verdict.contains("do not help") && verdict.contains("the link"), "{verdict}");

    // Its weights alone would take 16 TB.
    let layer = r#"layer = [{ type = "linear", out_features = 2000000 }]"#;
    place.put("vast.toml", format!("input = [2000000]\nloss = \"mse\"\n{layer}"));
    let vast = summary(&place, "plan --model vast.toml --ranks 1024 --batch 3 --link-gbps 10");
    assert_eq!((sync_of(&vast, "0"), vast["ranks"].as_u64()), ("shard", Some(1024)));
    assert!((44_000.0..47_000.0).contains(&number(&vast["memory_mib"])), "{vast}");

    let [text, _] = place.text("plan --ranks 8 --batch 8 --link-gbps 0.01");
    for words in ["classifier.0  shard", "plain all-reduce", "0.01 Gbit/s (as described)"] {
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn planned_bytes_are_what_the_transport_counts() {
    let place = Place::new();
    place.put("mixed.toml", MIXED);
    for (modes, scatter_from, flags) in [
        (["shard", "shard"], "null", "--ranks 3 --batch 8 --accumulate 2"),
        (["shard", "factors"], "0", "--ranks 5 --batch 4"),
        (["factors", "dense"], "null", "--ranks 4 --batch 16 --algorithm tree"),
        (["dense", "dense"], "null", "--ranks 3 --batch 2 --algorithm one-shot"),
        (["dense", "shard"], "null", "--ranks 2 --batch 1 --algorithm ring"),
    ] {
        let [narrow, wide] = modes;
        let plan = format!(
            r#"{{"plan": [{{"layer": "narrow", "sync": "{narrow}"}},
                {{"layer": "wide", "sync": "{wide}"}}], "scatter_from": {scatter_from}}}"#
        );
        place.put("plan.json", plan);
        let run =
            place.run(&format!("train --model mixed.toml --plan plan.json --steps 2 {flags}"));
        let layers = run[0]["plan"].as_array().unwrap().iter();
        let planned: u64 = layers.map(|layer| layer["bytes"].as_u64().unwrap()).sum();
        let sent = run.last().unwrap()["sent_bytes_per_step"].as_u64().unwrap();
        // The loss adds 16 bytes for each peer, and shares of a bucket are whole elements.
        assert!((planned..planned + 80).contains(&sent), "{flags}: {planned} against {sent}");
    }
}

#[test]
fn figures_are_measured_once_and_train_runs_what_plan_prints() {
    let place = Place::new();
    let run = |arguments: &str, cache: &str| {
        let mut command = place.command(&format!("{arguments} --model fashion --json"));
        let output = command.env("GRADWIRE_CACHE", place.path(cache)).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        assert!(output.status.success(), "{stderr}");
        (events(&output), stderr)
    };
    run("train --steps 1", "cache");
    assert!(!place.path("cache").exists(), "one rank has nothing to measure");
    let first = run("plan --ranks 2", "cache").0;
    assert_eq!(first, run("plan --ranks 2", "cache").0);
    if first[0]["figures"]["measured_ranks"] == 2 {
        assert_eq!(run("train --ranks 2 --steps 1", "cache").0[0]["plan"], first[0]["plan"]);
    }

    // No folder can be made inside a file.
    let (_, warning) = run("train --ranks 2 --steps 1", "small.toml/cache");
    assert_eq!(warning.matches("set GRADWIRE_CACHE").count(), 1, "{warning}");
}

#[test]
#[ignore = "measures three times"]
fn damaged_figures_and_old_ones_are_measured_again() {
    let place = Place::new();
    let figures = |flags: &str| {
        let mut command = place.command(&format!("plan --model fashion --json {flags}"));
        let output = command.env("GRADWIRE_CACHE", place.path("cache")).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        events(&output)[0]["figures"].clone()
    };
    let (first, second) = (figures(""), figures("--measure"));
    assert!(first != second && second == figures(""));
    for file in place.path("cache").read_dir().unwrap() {
        std::fs::write(file.unwrap().path(), "{\n}").unwrap();
    }
    let third = figures("");
    assert!(third != second && third == figures(""));
}

/// Runs two ranks as a launcher might, each with its own kernels and flags.
pub fn launch(place: &Place, ranks: [(&str, &str); 2]) -> [Output; 2] {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let children = [0, 1].map(|rank| {
        let (kernels, flags) = ranks[rank];
        let mut command = place.command(&format!("train --model small.toml --timeout 60 {flags}"));
        command.envs([
            ("WORLD_SIZE", "2"),
            ("MASTER_ADDR", "127.0.0.1"),
            ("GRADWIRE_CPU", kernels),
        ]);
        command.env("LOCAL_WORLD_SIZE", "2");
        command.env("RANK", rank.to_string()).env("MASTER_PORT", port.to_string());
        command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
    });
    children.map(|child| child.wait_with_output().unwrap())
}

/// What each of them says as it fails.
pub fn refusals(place: &Place, ranks: [(&str, &str); 2]) -> [String; 2] {
    launch(place, ranks).map(|output| {
        assert_eq!(output.status.code(), Some(2), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    })
}

#[test]
#[cfg(target_arch = "x86_64")]
fn ranks_that_round_differently_are_refused_factors() {
    if !is_x86_feature_detected!("avx2") {
        return;
    }
    let place = Place::new();
    place
        .put("p.json", r#"{"plan":[{"layer":"0","sync":"shard"},{"layer":"2","sync":"factors"}]}"#);
    for refusal in refusals(&place, [("avx2", "--plan p.json"), ("portable", "--plan p.json")]) {
        assert!(refusal.contains("layer \"2\"") && refusal.contains("GRADWIRE_CPU"), "{refusal}");
    }
}

#[test]
fn bad_flags_are_refused() {
    let place = Place::new();
    for (flags, word) in [
        ("--ranks 0", "1 to 1024"),
        ("--ranks 1025", "1 to 1024"),
        ("--batch 0", "batch"),
        ("--link-gbps 0", "gigabits"),
        ("--link-gbps nan", "gigabits"),
        ("--link-latency-us -1", "microseconds"),
        ("--sync ring", "shard"),
        ("--out nowhere/plan.json", "nowhere"),
        ("--out small.toml", "destroy"),
        ("--dtype f16", "bf16"),
    ] {
        place.fails(&format!("plan --model small.toml {flags}"), 2, &[word]);
    }
}

#[cfg(feature = "cuda")]
mod gpu {
    use super::*;

    #[test]
    fn one_gpu_plans_for_many() {
        let flags = "--device cuda --ranks 64 --batch 64 --link-gbps 0.001";
        let plan = summary(&Place::new(), &format!("plan --model discriminator {flags}"));
        assert_eq!(
            (plan["device"].as_str(), sync_of(&plan, "classifier.0")),
            (Some("cuda"), "shard")
        );
        // A slice of its one sample each way, and the other 63 samples' results and gradients.
        assert_eq!(plan["plan"][8]["bytes"], 4 * 2 * 63 * (2048 + 1024));
        assert!(plan["speedup"].as_f64() > plan["all_reduce"]["speedup"].as_f64(), "{plan}");
    }
}
