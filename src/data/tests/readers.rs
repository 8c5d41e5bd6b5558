//! Seeded damage to a run's model, weights or plan gives an error that names the file, or a run, and
//! never a huge allocation.

use std::fs;

use super::fixtures::Folder;
use super::*;
use crate::comm::Communicator;
use crate::data::damage::{alter, largest_allocation};
use crate::nn::Model;
use crate::random::Random;
use crate::train::{TrainOptions, train};

/// Room for the kernels' own buffers, and far less than a length of four bytes can claim.
const MAX_ALLOCATION: usize = 16 << 20;

const MODEL: &str = r#"input = [1, 4, 4]
loss = "cross_entropy"
augment = [
  { type = "random_choice", p = [1, 3], transforms = [
    { type = "random_crop", size = 4, padding = [1, 2], padding_mode = "reflect" },
    { type = "random_resized_crop", size = 4, scale = [0.7, 1.0], ratio = [1.0, 1.0] },
  ] },
  { type = "random_rotation", degrees = 20, fill = 0.5 },
  { type = "normalize", mean = [0.5], std = [0.2] },
]
layer = [
  { type = "conv2d", out_channels = 2, kernel_size = 3 },
  { type = "flatten" },
  { type = "linear", out_features = 3 },
]
"#;

const PLAN: &str = r#"{"format": 1, "ranks": 1, "batch": 32, "scatter_from": 4096,
"plan": [{"layer": "0", "sync": "dense"}, {"layer": "2", "sync": "factors", "parameters": 27}],
"algorithms": [{"from": 0, "algorithm": "tree"}, {"from": 1000, "algorithm": "ring"}]}"#;

/// Has `read` try each truncation of a file, and many alterations.
fn survive(path: &Path, rounds: u64, read: impl Fn() -> Result<()>) {
    read().unwrap();
    let bytes = fs::read(path).unwrap();
    let cut = (0..bytes.len()).map(|len| bytes[..len].to_vec());
    let mut errors = 0;
    for damaged in cut.chain((0..rounds).map(|round| alter(&bytes, Random::new(round, "file")))) {
        // To overwrite a file makes ext4 wait for the disk, and to make a new one does not.
        fs::remove_file(path).unwrap();
        fs::write(path, &damaged).unwrap();
        let (outcome, largest) = largest_allocation(&read);
        assert!(largest <= MAX_ALLOCATION, "{largest} bytes for {}", damaged.escape_ascii());
        if outcome.is_err() {
            errors += 1;
            refused(outcome, &[path.to_str().unwrap()]);
        }
    }
    assert!(errors > rounds / 2 + bytes.len() as u64 / 2);
    fs::write(path, bytes).unwrap();
}

fn survive_damage(rounds: u64) {
    let folder = Folder::new();
    let (source, plan) = (folder.put("model.toml", MODEL), folder.put("plan.json", PLAN));
    survive(&source, rounds, || {
        let model = Model::open(&source)?;
        let loading = Loading { augment: model.augment, threads: 1 };
        let task = Task { loading, ..task(model.input, 3, Loss::CrossEntropy) };
        let mut loader = Loader::start(open_training(None, None, &task)?.0, in_order(16, 1))?;
        loader.next().map(drop)
    });

    let (model, weights) = (Model::open(&source).unwrap(), folder.join("weights.safetensors"));
    let run = |init: Option<&Path>, save: Option<&Path>| {
        let [plan, init, save] = [Some(&*plan), init, save].map(|it| it.map(Path::to_owned));
        let mut options = TrainOptions { plan, init, save, threads: Some(1), ..Default::default() };
        options.settings.steps = Some(0);
        train(&model, &options, &mut Communicator::single(), |_| Ok(())).map(drop)
    };
    run(None, Some(&weights)).unwrap();
    survive(&weights, rounds, || run(Some(&weights), None));
    survive(&plan, rounds, || run(None, None));
}

#[test]
fn damaged_models_weights_and_plans_run_or_are_refused() {
    survive_damage(300);
}

#[test]
#[ignore = "slow"]
fn many_damaged_models_weights_and_plans_run_or_are_refused() {
    survive_damage(10_000);
}
