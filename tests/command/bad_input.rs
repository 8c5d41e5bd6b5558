//! Bad input ends with status 2 and its cause, before training.

use super::{Place, SMALL};

const TRAIN: &str = "train --model small.toml";

#[test]
fn wrong_flags() {
    let place = Place::new();
    for (flags, words) in [
        ("--batch 0", "batch must be at least 1"),
        ("--lr -1e-3", "lr -0.001"),
        ("--lr nan", "lr NaN"),
        ("--betas 0.9", "2 numbers"),
        ("--steps 1 --epochs 1", "cannot be used with"),
        ("--optimizer adan", "adam"),
        ("--threads 0", "threads must be from 1"),
        ("--timeout 0", "seconds above 0"),
        ("--transport tcp", "nccl"),
        ("--transport nccl", "--device cuda"),
        ("--transport peer", "--device cuda"),
        ("--device gpu", "cuda:N"),
        ("--device cuda:-1", "cuda:N"),
        ("--dtype f16", "bf16"),
        ("--bach 3", "--bach"),
    ] {
        place.refuses(&format!("{TRAIN} {flags}"), &[words]);
    }
    place.fails("train --ranks 0", 2, &["--ranks"]);
    assert_eq!(place.command("model vgg99").output().unwrap().status.code(), Some(2));
}

#[test]
#[cfg(all(target_os = "linux", not(feature = "cuda")))]
fn a_build_without_cuda_gives_the_command_that_adds_it() {
    const BUILD: &str = "cargo install --path . --features cuda";
    let place = Place::new();
    place.refuses(&format!("{TRAIN} --device cuda"), &[BUILD, "--device cpu"]);

    // This build only asks whether the driver loads, so any library can play its part.
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let library = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();
    std::os::unix::fs::symlink(library, place.path("libcuda.so.1")).unwrap();
    for (flags, hints) in [("--device auto", 1), ("--device auto --ranks 2", 1), ("", 0)] {
        let mut command = place.command(&format!("{TRAIN} --steps 1 {flags}"));
        let output = command.env("LD_LIBRARY_PATH", place.path("")).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{stderr}");
        assert_eq!(stderr.matches(BUILD).count(), hints, "{flags}: {stderr}");
    }
}

#[test]
#[cfg(not(any(feature = "cuda", feature = "mpi")))]
fn a_build_without_cuda_or_mpi_refuses_several_hosts_with_the_cure() {
    let place = Place::new();
    let variables = [("RANK", "0"), ("SIZE", "2"), ("LOCAL_SIZE", "1")]
        .map(|(name, value)| (format!("OMPI_COMM_WORLD_{name}"), value));
    let output = place.command(TRAIN).envs(variables).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(2) && stderr.contains("--features mpi"), "{stderr}");
}

#[test]
fn a_wrong_model_file() {
    let place = Place::new();
    place.refuses("train --model missing.toml", &["missing.toml", "discriminator"]);
    place.put("typo.toml", SMALL.replace("out_features = 8", "out_feature = 8"));
    place.refuses("train --model typo.toml", &["typo.toml:5", "out_features"]);
    let conv = r#"layer = [{ name = "c", type = "conv2d", out_channels = 1, kernel_size = 5 }]"#;
    place.put("big.toml", format!("input = [1, 4, 4]\nloss = \"mse\"\n{conv}"));
    let cause = r#"big.toml:3: layer "c": kernel_size 5 is larger than its padded 4×4 input"#;
    place.refuses("train --model big.toml", &[cause]);
}

#[test]
fn data_that_does_not_fit_the_model() {
    let place = Place::new();
    place.put_data("ten.safetensors", 1.0, &[0.0, 9.0]);
    for flag in ["--data", "--eval"] {
        let cure = r#"out_features of layer "2" to 10"#;
        place.refuses(&format!("{TRAIN} {flag} ten.safetensors"), &["ten.safetensors", cure]);
    }
    place.put_tensors("wide.safetensors", &[("x", &[1, 4], &[0.0; 4]), ("y", &[1], &[0.0])]);
    place
        .refuses(&format!("{TRAIN} --data wide.safetensors"), &["wide.safetensors", "input = [4]"]);
}

#[test]
fn damaged_data_files() {
    let place = Place::new();
    let whole = place.get("data.safetensors");
    place.put("empty.safetensors", "");
    place.put("cut.safetensors", &whole[..whole.len() - 5]);
    place.put("boast.safetensors", [&(90_000_000_u64).to_le_bytes(), &whole[8..]].concat());
    place.put(
        "idx/train-images-idx3-ubyte",
        [0, 0, 8, 3, 255, 255, 255, 255, 0, 0, 0, 1, 0, 0, 0, 3, 7],
    );
    place.put("idx/train-labels-idx1-ubyte", [0, 0, 8, 1, 255, 255, 255, 255, 0]);
    for name in ["missing.npz", "empty.safetensors", "cut.safetensors", "boast.safetensors", "idx"]
    {
        place.refuses(&format!("{TRAIN} --data {name}"), &[name]);
    }
}

#[test]
fn faults_deep_in_the_evaluation_set() {
    let place = Place::new();
    place.put_data("nan.safetensors", f32::NAN, &[0.0]);
    place.refuses(&format!("{TRAIN} --eval nan.safetensors"), &["nan.safetensors: sample 0"]);
    place.put_images();
    let mut image = place.get("images/test/dark/b.png");
    image[40..50].fill(0xff);
    place.put("images/test/dark/b.png", image);
    place.refuses("train --model grey.toml --data images", &["images/test/dark/b.png"]);
}

#[test]
fn cures_for_images_are_edits_that_work() {
    let place = Place::new();
    place.put_images();
    let grey = String::from_utf8(place.get("grey.toml")).unwrap();
    place.put("last.toml", grey.replace("[1, 2, 2]", "[8, 9, 1]"));
    place.refuses("train --model last.toml --data images", &["input = [1, 8, 9]"]);
    place.put(
        "conv.toml",
        grey.replace(
            r#""flatten" }, { type = "linear", out_features"#,
            r#""conv2d", kernel_size = 1, out_channels"#,
        ),
    );
    place.refuses("train --model conv.toml --data images", &["a new linear layer"]);
}

#[test]
fn streams_that_cannot_be_shared() {
    let place = Place::new();
    place.fails("train --model /dev/stdin --ranks 2", 2, &["save the model to a file"]);
    place.refuses(&format!("{TRAIN} --save /dev/stdout"), &["would spoil it"]);
    place.run(&format!("{TRAIN} --save /dev/null"));
}

#[test]
fn weights_of_another_model() {
    let place = Place::new();
    place.run("train --model fashion --steps 0 --save fashion.safetensors");
    let words = ["fashion.safetensors", "small.toml", "\"5.bias\"", "[16, 1, 3, 3]", "[8, 3]"];
    place.refuses(&format!("{TRAIN} --init fashion.safetensors"), &words);
    let predict = "predict --model small.toml --data data.safetensors --out out.csv";
    place.refuses(&format!("{predict} --init data.safetensors"), &["it lacks \"0.weight\""]);

    place.run(&format!("{TRAIN} --steps 0 --save w.safetensors"));
    let whole = place.get("w.safetensors");
    place.put("w.safetensors", [&whole[..whole.len() - 4], &f32::NAN.to_le_bytes()].concat());
    place.refuses(&format!("{TRAIN} --init w.safetensors"), &["w.safetensors", "not a finite"]);
}

#[test]
fn an_output_that_cannot_or_must_not_be_written() {
    let place = Place::new();
    place.put("folder/file", "");
    for path in ["no/such/folder/w.safetensors", "folder", "folder/file/w.safetensors"] {
        place.refuses(&format!("{TRAIN} --save {path}"), &[path]);
    }
    let data = place.get("data.safetensors");
    place.refuses(
        &format!("{TRAIN} --data data.safetensors --save ./data.safetensors"),
        &["destroy"],
    );
    place.refuses(&format!("{TRAIN} --save small.toml"), &["destroy"]);
    place.run(&format!("{TRAIN} --steps 0 --save w.safetensors"));
    let predict = "predict --model small.toml --init w.safetensors --data data.safetensors";
    place.refuses(&format!("{predict} --out w.safetensors"), &["destroy"]);
    assert_eq!(place.get("data.safetensors"), data);
    place.put_images();
    place.refuses(
        "train --model grey.toml --data images --save images/test/dark/b.png",
        &["destroy"],
    );
}
