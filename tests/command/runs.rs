//! Runs that succeed.

use super::{Place, SMALL, column};

const TRAIN: &str = "train --model small.toml --data data.safetensors";

#[test]
fn json_has_its_fixed_fields() {
    let flags = "--eval data.safetensors --batch 3 --steps 7 --ranks 2 --sync dense";
    let events = Place::new().run(&format!("{TRAIN} {flags}"));
    let (start, summary) = (&events[0], events.last().unwrap());
    assert_eq!(start["event"], "start");
    assert_eq!((start["parameters"].as_u64(), start["device"].as_str()), (Some(50), Some("cpu")));
    assert_ne!(start["pids"][0].as_u64().unwrap(), start["pids"][1].as_u64().unwrap());
    assert_eq!(column(&events, "step", "step"), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]);
    assert_eq!(column(&events, "eval", "step"), [3.0, 6.0, 7.0]);
    assert_eq!(summary["eval"]["accuracy"].as_f64(), column(&events, "eval", "accuracy").pop());
    assert_eq!(
        summary["plan"].to_string(),
        r#"[{"layer":"0","sync":"dense"},{"layer":"2","sync":"dense"}]"#
    );
    // Between two ranks, each gradient crosses once. Alignment and the loss add a little.
    assert!((200..=300).contains(&summary["sent_bytes_per_step"].as_u64().unwrap()), "{summary}");
    assert!(
        summary["peak_rss_mib"].as_u64().unwrap() > 0
            && summary["samples_per_s"].as_f64().unwrap() > 0.0
    );
    for phase in ["data", "compute", "update", "communication", "waiting"] {
        assert!(summary["time_ms"][phase].as_f64().unwrap() >= 0.0, "{summary}");
    }
}

#[test]
fn any_number_of_ranks_gives_one_result_and_a_repeat_gives_the_same_bits() {
    let place = Place::new();
    let train = |steps: u32, ranks: u32| {
        let flags = "--batch 4 --optimizer sgd --lr 0.05 --momentum 0.5 --save w.safetensors";
        place.run(&format!("train --model fashion {flags} --steps {steps} --ranks {ranks}"));
        (place.values("w.safetensors"), place.get("w.safetensors"))
    };
    let (start, alone) = (train(0, 1).0, train(3, 1).0);
    let distance =
        |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
    for ranks in [1, 2, 3, 5] {
        let (values, bytes) = train(3, ranks);
        assert!(distance(&values, &alone) < 1e-4 * distance(&alone, &start), "{ranks} ranks");
        assert!(bytes == train(3, ranks).1, "{ranks} ranks gave other bits the second time");
    }
}

/// `y = w·x` from `w = 0`, so that a step of SGD at rate 1 leaves minus the mean gradient.
fn one_weight(place: &Place, x: &[f32], y: &[f32]) -> &'static str {
    let layer = r#"layer = [{ type = "linear", out_features = 1, bias = false }]"#;
    place.put("one.toml", format!("input = [1]\nloss = \"mse\"\n{layer}"));
    place.put_tensors("zero.safetensors", &[("0.weight", &[1, 1], &[0.0])]);
    place.put_tensors("one.safetensors", &[("x", &[x.len(), 1], x), ("y", &[y.len()], y)]);
    "train --model one.toml --data one.safetensors --init zero.safetensors --optimizer sgd"
}

#[test]
fn the_gradient_is_the_mean_over_samples_and_not_over_ranks() {
    // The samples' gradients are 4, 0, 0 and 0.
    let place = Place::new();
    let train = one_weight(&place, &[1.0; 4], &[-2.0, 0.0, 0.0, 0.0]);
    for flags in ["--ranks 2", "--ranks 3", "--ranks 5", "--ranks 2 --accumulate 3"] {
        place.run(&format!("{train} --lr 1 --batch 4 --save w.safetensors {flags}"));
        assert_eq!(place.values("w.safetensors"), [-1.0], "{flags}");
    }
}

#[test]
fn an_epoch_uses_each_sample_once() {
    // Each sample's loss is its own power of 4, so a sum of them tells which were used.
    let place = Place::new();
    let train = one_weight(&place, &[1.0; 5], &[1.0, 2.0, 4.0, 8.0, 16.0]);
    let losses = column(
        &place.run(&format!("{train} --lr 0 --batch 2 --epochs 4 --ranks 2")),
        "step",
        "loss",
    );
    let totals: Vec<f64> = losses.chunks(3).map(|it| 2.0 * it[0] + 2.0 * it[1] + it[2]).collect();
    assert_eq!(totals, [341.0; 4]);
    assert!(losses.chunks(3).any(|epoch| epoch != &losses[..3]), "epochs are shuffled");
    let ordered = place.run(&format!("{train} --lr 0 --batch 2 --no-shuffle --ranks 2"));
    assert_eq!(column(&ordered, "step", "loss"), [2.5, 40.0, 256.0]);
}

#[test]
fn flags_win_over_the_file() {
    let place = Place::new();
    place.put("small.toml", format!("{SMALL}\n[train]\nsteps = 5\nbatch = 2\n"));
    let steps = |flags: &str| column(&place.run(&format!("{TRAIN} {flags}")), "step", "step").len();
    assert_eq!([steps(""), steps("--epochs 1"), steps("--epochs 2 --batch 100")], [5, 4, 2]);
}

#[test]
fn a_printed_model_learns_the_generated_task() {
    let place = Place::new();
    place.put("printed.toml", place.command("model fashion").output().unwrap().stdout);
    let losses =
        column(&place.run("train --model printed.toml --steps 40 --ranks 2"), "step", "loss");
    assert!(losses[39] < losses[0] / 4.0, "{losses:?}");
}

#[test]
fn class_names_go_from_folders_through_weights_to_predictions() {
    let place = Place::new();
    place.put_images();
    let events = place.run(
        "train --model grey.toml --data images --steps 60 --lr 0.1 --ranks 3 --save w.safetensors",
    );
    assert_eq!(events.last().unwrap()["eval"]["accuracy"], 1.0);
    for ranks in [1, 3] {
        place.run(&format!("predict --model grey.toml --init w.safetensors --data images --out p.csv --ranks {ranks}"));
        let rows: Vec<csv::StringRecord> = csv::Reader::from_path(place.path("p.csv"))
            .unwrap()
            .records()
            .map(Result::unwrap)
            .collect();
        assert_eq!(rows.iter().map(|row| &row[1]).collect::<Vec<_>>(), ["dark", "light, very"]);
        assert!(rows[0][0].ends_with("dark/b.png") && rows[0][2].parse::<f64>().unwrap() > 0.5);
    }
}

#[test]
fn saved_class_names_number_a_later_folder() {
    let place = Place::new();
    place.put_images();
    let train = "train --model grey.toml --lr 0.1";
    let [stdout, _] = place.text(&format!("{train} --data images --steps 60 --save w.safetensors"));
    assert!(stdout.contains("classes: dark, light, very"), "{stdout}");
    let light = place.get("images/test/light, very/b.png");
    place.put("one/light, very/c.png", &light);
    place.put("other/white/c.png", &light);
    let train = format!("{train} --init w.safetensors");
    for flags in ["--eval one --steps 0", "--data one --eval images --steps 1"] {
        assert_eq!(column(&place.run(&format!("{train} {flags}")), "eval", "accuracy"), [1.0]);
    }
    place.refuses(&format!("{train} --eval other --steps 0"), &["other/white", "no such class"]);
    assert!(
        place.text(&format!("{train} --data other"))[1].contains("replace those of the weights")
    );
}

#[test]
fn likely_mistakes_get_a_warning() {
    let place = Place::new();
    let [stdout, stderr] =
        place.text("train --model small.toml --eval data.safetensors --save w.safetensors");
    assert!(
        stdout.contains("1,024 generated samples") && stderr.contains("no --data"),
        "{stdout}{stderr}"
    );
    place.put_data("nan.safetensors", f32::NAN, &[0.0]);
    let predict =
        "predict --model small.toml --init w.safetensors --data nan.safetensors --out p.csv";
    assert!(place.text(predict)[1].contains("sample 0, at least, is not finite"));
    place.put("small.toml", SMALL.replace("= 2 },", "= 2 }, { type = \"sigmoid\" }"));
    assert!(place.text(TRAIN)[1].contains("ends in a sigmoid"));
}

#[test]
#[cfg(target_os = "linux")]
fn a_terminal_gets_a_bar() {
    use std::io::Read;

    use rustix::pty::{self, OpenptFlags};

    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let screen = pty::openpt(flags).unwrap();
    pty::unlockpt(&screen).unwrap();
    let terminal = pty::ioctl_tiocgptpeer(&screen, flags).unwrap();
    let place = Place::new();
    let mut command = place.command(&format!("{TRAIN} --steps 3 --ranks 2"));
    command.env("TERM", "xterm").stdout(std::process::Stdio::null()).stderr(terminal);
    let mut child = command.spawn().unwrap();
    drop(command);
    let mut shown = Vec::new();
    // A terminal that has been closed ends in an error.
    let _ = std::fs::File::from(screen).read_to_end(&mut shown);
    assert!(child.wait().unwrap().success());
    let shown = String::from_utf8_lossy(&shown);
    assert!(
        ["█", "2/3", "loss", "samples/s", "left"].iter().all(|it| shown.contains(it)),
        "{shown}"
    );
}

#[test]
fn text_shows_progress_warnings_and_a_summary() {
    let [stdout, stderr] =
        Place::new().text(&format!("{TRAIN} --steps 3 --ranks 2 --momentum 0.9"));
    assert_eq!(stderr.matches("warning: momentum is ignored").count(), 1, "{stderr}");
    let progress = stderr.lines().last().unwrap();
    assert!(
        ["step 3/3", "loss", "samples/s", "left"].iter().all(|word| progress.contains(word)),
        "{progress}"
    );
    assert_eq!(stdout.matches("transport shm: ").count(), 1, "{stdout}");
    assert_eq!(stdout.matches("3 steps").count(), 1, "{stdout}");
}

#[test]
fn the_environment_caps_the_kernels() {
    let place = Place::new();
    let run = |cap: &str| {
        place.command(&format!("{TRAIN} --json")).env("GRADWIRE_CPU", cap).output().unwrap()
    };
    assert_eq!(super::events(&run("portable"))[0]["kernels"], "portable");
    assert_eq!(run("sse9").status.code(), Some(2));
}

#[test]
fn the_environment_turns_winograd_and_amx_off() {
    let place = Place::new();
    let conv = r#"{ type = "conv2d", out_channels = 64, kernel_size = 3, padding = 1 }"#;
    place.put("conv.toml", format!("input = [64, 8, 8]\nloss = 'mse'\nlayer = [{conv}]"));
    let train = "train --model conv.toml --device cpu --batch 8 --steps 1 --save saved.safetensors";
    let weights = |switch: &str| {
        let output = place.command(train).env("GRADWIRE_WINOGRAD", switch).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        place.get("saved.safetensors")
    };
    assert!(weights("") == weights("1") && weights("") != weights("0"));

    let doctor = "doctor --device cpu --only worked --json";
    let output = place.command(doctor).env("GRADWIRE_AMX", "0").output().unwrap();
    assert_eq!(super::events(&output)[0]["amx"], false);
    for variable in ["GRADWIRE_WINOGRAD", "GRADWIRE_AMX"] {
        let output = place.command(train).env(variable, "off").output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains(variable), "{output:?}");
    }
}
