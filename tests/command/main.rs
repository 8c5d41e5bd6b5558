//! The `gradwire` command, as its users run it.

mod bad_input;
mod bench;
mod checkpoints;
mod doctor;
mod faults;
mod interruptions;
mod memory;
mod plan;
mod plan_files;
mod profiles;
mod runs;

use std::path::PathBuf;
use std::process::{Command, Output};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

/// Three features in, and two classes out.
const SMALL: &str = r#"
input = [3]
loss = "cross_entropy"
layer = [
  { type = "linear", out_features = 8 },
  { type = "relu" },
  { type = "linear", out_features = 2 },
]
"#;

/// A folder to run in, with `small.toml` and seven samples for it in `data.safetensors`.
struct Place(tempfile::TempDir);

impl Place {
    fn new() -> Self {
        let place = Self(tempfile::tempdir().unwrap());
        place.put("small.toml", SMALL);
        place.put_data("data.safetensors", 1.0, &[0.0, 1.0, 1.0, 0.0, 1.0, 0.0, 0.0]);
        place
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn put(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    fn get(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    fn put_tensors(&self, name: &str, tensors: &[(&str, &[usize], &[f32])]) {
        let views = tensors.iter().map(|&(name, shape, values)| {
            (
                name,
                TensorView::new(Dtype::F32, shape.to_vec(), bytemuck::cast_slice(values)).unwrap(),
            )
        });
        self.put(name, safetensors::serialize(views, None).unwrap());
    }

    fn put_data(&self, name: &str, scale: f32, y: &[f32]) {
        let x: Vec<f32> = (0..3 * y.len()).map(|at| scale * (at as f32).sin()).collect();
        self.put_tensors(name, &[("x", &[y.len(), 3], &x), ("y", &[y.len()], y)]);
    }

    /// Adds `grey.toml`, and a split of dark and light PNGs for it in `images`.
    fn put_images(&self) {
        let layers = r#"layer = [{ type = "flatten" }, { type = "linear", out_features = 1 }]"#;
        self.put("grey.toml", format!("input = [1, 2, 2]\nloss = \"bce_with_logits\"\n{layers}"));
        for (name, level) in [
            ("train/dark/a", 10),
            ("train/light, very/a", 250),
            ("test/dark/b", 0),
            ("test/light, very/b", 255),
        ] {
            let name = format!("images/{name}.png");
            self.put(&name, "");
            image::GrayImage::from_pixel(3, 5, image::Luma([level]))
                .save(self.path(&name))
                .unwrap();
        }
    }

    /// What a command that succeeds writes to standard output and to standard error.
    #[track_caller]
    fn text(&self, arguments: &str) -> [String; 2] {
        let output = self.command(arguments).output().unwrap();
        let text = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(output.status.success(), "{arguments}: {text:?}");
        text
    }

    /// Every value in a safetensors file, in order of name.
    fn values(&self, name: &str) -> Vec<f32> {
        let bytes = self.get(name);
        let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
        tensors.sort_by(|a, b| a.0.cmp(&b.0));
        let bytes = tensors.iter().flat_map(|(_, tensor)| tensor.data().as_chunks().0);
        bytes.map(|&bytes| f32::from_le_bytes(bytes)).collect()
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gradwire"));
        let mut words = arguments.split_whitespace();
        let subcommand = words.next().unwrap();
        command.arg(subcommand).current_dir(self.0.path());
        // These tests are of the CPU, even where a GPU would be the default. A later flag wins.
        if ["train", "predict", "plan", "bench"].contains(&subcommand) {
            command.args(["--device", "cpu"]);
        }
        command.args(words);
        command
    }

    /// The events of a command that succeeds.
    #[track_caller]
    fn run(&self, arguments: &str) -> Vec<Value> {
        let output = self.command(arguments).arg("--json").output().unwrap();
        assert!(
            output.status.success(),
            "{arguments}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        let events = events(&output);
        assert_eq!(events.last().unwrap()["event"], "summary");
        events
    }

    /// The events of a command that fails with this status, and says all these words once.
    #[track_caller]
    fn fails(&self, arguments: &str, status: i32, words: &[&str]) -> Vec<Value> {
        let output = self.command(arguments).arg("--json").output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(status), "{arguments}: {stderr}");
        assert_eq!(stderr.matches("error:").count(), 1, "{arguments}: {stderr}");
        let events = events(&output);
        let message = events.last().unwrap()["message"].as_str().unwrap();
        for word in words {
            assert!(message.contains(word) && stderr.contains(word), "{arguments}: {message}");
        }
        events
    }

    /// Checks that a command is refused before it starts work, on one rank and on several.
    #[track_caller]
    fn refuses(&self, arguments: &str, words: &[&str]) {
        for ranks in [1, 3] {
            let events = self.fails(&format!("{arguments} --ranks {ranks}"), 2, words);
            assert_eq!(events.len(), 1, "{arguments}: {events:?}");
        }
    }
}

fn events(output: &Output) -> Vec<Value> {
    let lines = std::str::from_utf8(&output.stdout).unwrap().lines();
    lines.map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// One field of each event of a kind.
fn column(events: &[Value], kind: &str, field: &str) -> Vec<f64> {
    let of_kind = events.iter().filter(|event| event["event"] == kind);
    of_kind.map(|event| event[field].as_f64().unwrap()).collect()
}
