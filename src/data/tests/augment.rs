//! What does not need torchvision, with which `tests/pytorch/test_augment.py` compares the rest.

use super::fixtures::*;
use super::*;
use crate::nn::Model;

const RECIPE: &str = r#"
    { type = "random_choice", transforms = [
        { type = "random_crop", size = 32, padding = 4 },
        { type = "random_resized_crop", size = 32, scale = [0.7, 1.0], ratio = [1.0, 1.0] },
    ] },
    { type = "random_horizontal_flip" },
    { type = "random_rotation", degrees = 20 },
    { type = "normalize", mean = [0.5, 0.25, 0], std = [0.5, 0.25, 2] },
"#;

fn parse(input: &str, list: &str) -> Result<Model> {
    let text = format!("input = {input}\naugment = [\n{list}]\nlayer = [{{ type = 'flatten' }}]");
    Model::parse(&text, "m.toml")
}

/// A training set of seven copies of one image, and an evaluation set of it alone.
fn copies(list: &str, seed: u64, threads: usize) -> (Dataset, Dataset) {
    let (folder, pixels) = (Folder::new(), cifar_pixels(0, 1));
    for (name, count) in [1, 2, 3, 4, 5].into_iter().zip([3, 1, 1, 1, 1]) {
        let bytes = cifar_binary(&pixels.repeat(count), &vec![0; count]);
        folder.put(&format!("data_batch_{name}.bin"), bytes);
    }
    folder.put("test_batch.bin", cifar_binary(&pixels, &[0]));
    let loading = Loading { augment: parse("[3, 32, 32]", list).unwrap().augment, threads };
    let task = Task { seed, loading, ..task(image(3, 32, 32), 2, Loss::CrossEntropy) };
    let (training, test) = open_training(Some(folder.path()), None, &task).unwrap();
    (training, test.unwrap())
}

/// The samples of the steps after `done`, in the order of the global batches.
fn samples(dataset: &Dataset, schedule: Schedule, done: u64) -> Vec<Vec<f32>> {
    let start = |rank| Loader::start_after(dataset.clone(), Schedule { rank, ..schedule }, done);
    let mut loaders: Vec<_> = (0..schedule.ranks).map(|rank| start(rank).unwrap()).collect();
    let mut samples = Vec::new();
    for _ in 0..(schedule.steps - done) as usize * schedule.accumulate {
        for loader in &mut loaders {
            samples.extend(loader.next().unwrap().x.chunks(3072).map(<[f32]>::to_vec));
        }
    }
    samples
}

#[test]
fn draws_depend_on_the_seed_the_epoch_and_the_sample_alone() {
    let (dataset, _) = copies(RECIPE, 1, 1);
    let two_epochs = samples(&dataset, in_order(7, 2), 0);
    let other_seed = samples(&copies(RECIPE, 2, 1).0, in_order(7, 2), 0);
    let all = [&two_epochs[..], &other_seed].concat();
    assert!((0..28).all(|index| !all[..index].contains(&all[index])));

    let shared = Schedule { ranks: 3, accumulate: 2, ..in_order(4, 4) };
    assert!(samples(&copies(RECIPE, 1, 3).0, shared, 0) == two_epochs);
    assert!(samples(&dataset, shared, 3) == two_epochs[11..]);
    let shuffled = samples(&dataset, Schedule { shuffle: Some(5), ..in_order(7, 1) }, 0);
    assert!(shuffled != two_epochs[..7] && shuffled.iter().all(|it| two_epochs[..7].contains(it)));
}

#[test]
fn evaluation_is_only_normalised() {
    let levels = cifar_pixels(0, 1).into_iter().map(|level| f32::from(level) / 255.0);
    let normalise =
        |(index, x): (usize, f32)| [2.0 * x - 1.0, 4.0 * x - 1.0, x / 2.0][index / 1024];
    let expected: Vec<_> = levels.enumerate().map(normalise).collect();
    assert_eq!(load(&copies(RECIPE, 1, 1).1).unwrap().x, expected);
}

#[test]
fn likely_mistakes_get_a_warning() {
    let warnings = |list| copies(list, 0, 1).0.warnings().join("\n");
    assert_eq!(warnings(RECIPE), "");
    assert!(warnings("{ type = 'random_crop', size = 32 }").contains("changes nothing"));
    assert!(warnings("{ type = 'normalize', mean = 125, std = 63 }").contains("by 255"));
    assert!(warnings("{ type = 'random_rotation', degrees = 5, fill = 128 }").contains("by 255"));
    let after = "{ type = 'normalize', mean = 0.5, std = 0.1 }, \
                 { type = 'random_rotation', degrees = 5, fill = 5 }";
    assert_eq!(warnings(after), "");
}

/// Checkpoints hold this text.
#[test]
fn a_list_displays_every_argument() {
    assert_eq!(
        parse("[3, 32, 32]", RECIPE).unwrap().augment.to_string(),
        "random_choice (random_crop (padding [4, 4, 4, 4], padding_mode constant, fill [0.0]) with \
         p 0.5, random_resized_crop (scale [0.7, 1.0], ratio [1.0, 1.0]) with p 0.5), \
         random_horizontal_flip (p 0.5), random_rotation (degrees [-20.0, 20.0], interpolation \
         nearest, center [16.0, 16.0], fill [0.0]), normalize (mean [0.5, 0.25, 0.0], std [0.5, \
         0.25, 2.0])"
    );
    assert_eq!(parse("[4]", "").unwrap().augment.to_string(), "none");
}

#[test]
fn bad_transforms_are_refused_on_their_line() {
    let cases = [
        ("'RandomCrop'", "did you mean \"random_crop\"?"),
        ("'ToTensor'", "is not needed"),
        ("'random_crop'", "size is missing; add size = [8, 6]"),
        ("'random_crop', size = 8", "set size = [8, 6]"),
        ("'random_crop', size = [8, 6], pading = 1", "did you mean \"padding\"?"),
        ("'random_crop', size = [8, 6], padding = [1, 2, 3]", "[left, top, right, bottom]"),
        ("'random_crop', size = [8, 6], padding = -1", "may not be negative"),
        ("'random_crop', size = [8, 6], padding = 6, padding_mode = 'reflect'", "5 at most"),
        ("'random_resized_crop', size = [8, 6], scale = [1, 0.5]", "[least, most]"),
        ("'random_resized_crop', size = [8, 6], scale = [70, 100]", "between 0 and 1"),
        ("'random_resized_crop', size = [8, 6], ratio = [0, 1]", "above 0"),
        ("'random_resized_crop', size = [8, 6], interpolation = 'bicubic'", "are bilinear"),
        ("'random_horizontal_flip', p = 50", "from 0 to 1"),
        ("'random_horizontal_flip', p = nan", "from 0 to 1"),
        ("'random_rotation', degrees = -5", "not negative"),
        ("'random_rotation', degrees = inf", "finite"),
        ("'random_rotation', degrees = 5, expand = true", "change the size"),
        ("'normalize', mean = [0, 0], std = 1", "a list of 3"),
        ("'normalize', mean = 0, std = [1, 0, 1]", "above 0"),
        ("'random_choice', transforms = []", "is empty"),
        ("'random_choice', transforms = [{ type = 'normalize', mean = 0, std = 1 }]", "move it"),
        ("'random_choice', transforms = [{ type = 'random_horizontal_flip' }], p = 0", "not all 0"),
    ];
    for (keys, part) in cases {
        refused(parse("[3, 8, 6]", &format!("{{ type = {keys} }}")), &["m.toml:3: augment", part]);
    }
    refused(parse("[12]", "{ type = 'random_horizontal_flip' }"), &["needs an image"]);
    let deep = "{ type = 'random_choice', transforms = [".repeat(10_000) + &"] }".repeat(10_000);
    refused(parse("[3, 8, 6]", &deep), &["m.toml"]);
}
