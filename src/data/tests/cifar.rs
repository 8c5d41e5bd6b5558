use std::fs;
use std::process::Command;

use super::fixtures::*;
use super::*;
use crate::data::damage::{alter, largest_allocation};
use crate::data::is_read_from;
use crate::random::Random;

const NAMES: [&str; 3] = ["ship", "cat", "frog"];

/// Each form's folder, the ending of its batches, and their writer.
type Form = (&'static str, &'static str, fn(&[u8], &[u8]) -> Vec<u8>);
const BINARY: Form = ("cifar-10-batches-bin", ".bin", cifar_binary);
const PICKLED: Form = ("cifar-10-batches-py", "", cifar_pickle);

fn classifier() -> Task {
    task(image(3, 32, 32), 3, Loss::CrossEntropy)
}

/// Training batches of 2 images each, and a test batch of 3. Image `i` is of class `i % 3`.
fn cifar((name, ending, write): Form, batches: usize) -> Folder {
    let folder = Folder::new();
    let put = |stem: &str, first: usize, len: usize| {
        let labels: Vec<_> = (first..first + len).map(|index| (index % 3) as u8).collect();
        folder.put(&format!("{name}/{stem}{ending}"), write(&cifar_pixels(first, len), &labels));
    };
    (0..batches).for_each(|batch| put(&format!("data_batch_{}", batch + 1), 2 * batch, 2));
    put("test_batch", 100, 3);
    match ending {
        "" => folder.put(&format!("{name}/batches.meta"), cifar_meta(&NAMES)),
        _ => {
            folder.put(&format!("{name}/batches.meta.txt"), "\u{feff}ship\r\ncat \r\nfrog\r\n\r\n")
        }
    };
    folder.put(&format!("{name}/readme.html"), "<html>");
    folder.put("cifar-10-python.tar.gz", gzip(b"tar"));
    folder
}

fn scaled(first: usize, images: usize) -> Vec<f32> {
    cifar_pixels(first, images).into_iter().map(|level| f32::from(level) / 255.0).collect()
}

#[test]
fn both_forms_load_in_order_from_their_folder_or_its_parent() {
    for form in [BINARY, PICKLED] {
        let folder = cifar(form, 11);
        for path in [folder.path(), &folder.join(form.0)] {
            let (training, test) = open_training(Some(path), None, &classifier()).unwrap();
            assert_eq!(training.class_names().unwrap(), NAMES);
            assert!(training.warnings().is_empty());
            let (training, test) = (load(&training).unwrap(), load(&test.unwrap()).unwrap());
            assert_eq!(training.x, scaled(0, 22));
            assert!(training.classes.into_iter().eq((0..22).map(|index| index % 3)));
            assert_eq!((test.x, test.classes), (scaled(100, 3), vec![1, 2, 0]));
            let unlabelled = open_prediction(path, Shape::Features(3072), 0).unwrap();
            assert_eq!(load(&unlabelled).unwrap().x, scaled(100, 3));
            assert!(is_read_from(&folder.join(&format!("{}/test_batch{}", form.0, form.1)), path));
        }
    }
}

#[test]
fn missing_batches_are_named() {
    for form @ (name, ending, _) in [BINARY, PICKLED] {
        let folder = cifar(form, 5);
        let remove =
            |stem| fs::remove_file(folder.join(&format!("{name}/{stem}{ending}"))).unwrap();
        remove("test_batch");
        refused(open_prediction(folder.path(), image(3, 32, 32), 0), &["test_batch", "missing"]);
        remove("data_batch_5");
        let (training, test) = open_training(Some(folder.path()), None, &classifier()).unwrap();
        assert!(test.is_none());
        assert!(training.warnings()[0].contains(&format!("data_batch_5{ending} is missing")));
        for stem in ["data_batch_3", "data_batch_1"] {
            remove(stem);
            refused(open(folder.path(), &classifier()), &[&format!("{stem}{ending} is missing")]);
        }
    }
}

#[test]
fn classes_take_the_numbers_that_the_model_knows() {
    let folder = cifar(BINARY, 5);
    let with = |names: &[&str]| {
        let classes = Some(names.iter().map(|&name| name.to_owned()).collect());
        open_training(Some(folder.path()), None, &Task { classes, ..classifier() }).unwrap()
    };
    let (training, test) = with(&["cat", "frog", "ship"]);
    assert_eq!(training.class_names().unwrap(), ["cat", "frog", "ship"]);
    assert_eq!(load(&training).unwrap().classes[..3], [2, 0, 1]);
    assert_eq!(load(&test.unwrap()).unwrap().classes, [0, 1, 2]);
    let (training, _) = with(&["a", "b", "c"]);
    assert_eq!(training.class_names().unwrap(), NAMES);
    assert!(training.warnings()[0].contains("replace those of the weights"));
}

#[test]
fn what_does_not_fit_gets_its_cure() {
    let folder = cifar(BINARY, 5);
    let grey = task(image(1, 28, 28), 3, Loss::CrossEntropy);
    refused(open(folder.path(), &grey), &["set input = [3, 32, 32]"]);
    refused(open(folder.path(), &Task { outputs: 2, ..classifier() }), &["layer \"7\" to 3"]);
    let batch = |bytes: &[u8]| folder.put("cifar-10-batches-bin/data_batch_2.bin", bytes);
    let path = batch(&cifar_binary(&cifar_pixels(0, 2), &[0, 7]));
    refused(open(&path, &classifier()), &["one batch", "give the folder"]);
    refused(open(folder.path(), &classifier()), &["data_batch_2.bin: label 7 of sample 1"]);
    batch(&[0; 2 * 3074]);
    refused(open(folder.path(), &classifier()), &["data_batch_2.bin", "CIFAR-100"]);

    let folder = Folder::new();
    folder.put("cifar-100-python/train", b"\x80\x02}.");
    for path in [folder.path(), &folder.join("cifar-100-python")] {
        refused(open(path, &classifier()), &["CIFAR-100", "numpy.savez"]);
    }
}

#[test]
fn the_command_for_an_archive_unpacks_it() {
    let (source, folder) = (cifar(PICKLED, 5), Folder::new());
    let archive = folder.put("it's $(here)/cifar-10-python.tar.gz", "");
    let mut tar = Command::new("tar");
    tar.arg("-czf").arg(&archive).arg("-C").arg(source.path()).arg(PICKLED.0);
    assert!(tar.status().unwrap().success());
    refused(open(&archive, &classifier()), &["still packed"]);
    let parent = archive.parent().unwrap();
    let message = open(parent, &classifier()).err().unwrap().to_string();
    let (_, command) = message.split_once("run: ").unwrap();
    assert!(Command::new("sh").args(["-c", command]).status().unwrap().success());
    assert_eq!(open(parent, &classifier()).unwrap().len(), 10);
}

/// Loads the training set with `bytes` as one of its files. An error must name the folder.
fn attempt(folder: &Folder, name: &str, bytes: &[u8]) -> Result<Batch> {
    // To overwrite a file makes ext4 wait for the disk, and to make a new one does not.
    fs::remove_file(folder.join(name)).unwrap();
    folder.put(name, bytes);
    let task = Task { memory: 1 << 40, ..classifier() };
    let (loaded, largest) = largest_allocation(|| load_here(&open(folder.path(), &task)?));
    assert!(largest <= 8 << 20, "{name} allocates {largest} bytes");
    if let Err(error) = &loaded {
        refused::<()>(Err(error.clone()), &[folder.path().to_str().unwrap()]);
    }
    loaded
}

#[test]
fn pickles_that_are_not_plain_data_are_refused() {
    let folder = cifar(PICKLED, 1);
    let cases: [(&[u8], &str); 9] = [
        (b"\x80\x02cos\ngetcwd\n)R.", "calls \"os.getcwd\""),
        (b"\x80\x04\x8c\x02os\x8c\x06getcwd\x93)R.", "never executed"),
        (b"(dp0\n.", "protocol=4"),
        (b"\x80\x02]q\x00h\x00a.", "no dictionary"),
        (b"\x80\x02}U\x04data]q\x00h\x00as.", "not a NumPy array"),
        (b"\x80\x02}r\xff\xff\xff\xff.", "no \"data\""),
        (b"\x80\x04\x8e\xff\xff\xff\xff\xff\xff\xff\xff.", "past its 12 bytes"),
        (&[b"\x80\x02N", &[0x85; 60_000][..], b"."].concat(), "no dictionary"),
        (&[b"\x80\x02", &[b']'; 1 << 20][..], b"."].concat(), "far more objects"),
    ];
    for (bytes, part) in cases {
        refused(attempt(&folder, "cifar-10-batches-py/data_batch_1", bytes), &["batch_1: ", part]);
    }
}

/// Damage falls on a file's first and last bytes, since only pixels lie between.
fn survive_damage(rounds: u64) {
    let files = [
        (BINARY, "data_batch_1.bin", 16),
        (BINARY, "batches.meta.txt", 16),
        (PICKLED, "data_batch_1", 180),
        (PICKLED, "batches.meta", 40),
    ];
    for (form, name, head) in files {
        let (folder, name) = (cifar(form, 1), format!("{}/{name}", form.0));
        let bytes = fs::read(folder.join(&name)).unwrap();
        let tail = bytes.len() - 4;
        for len in (0..head).chain(tail..bytes.len()) {
            let is_refused = attempt(&folder, &name, &bytes[..len]).is_err();
            assert!(is_refused || name.ends_with(".txt"), "{name} cut to {len} bytes");
        }
        let mut errors = 0;
        for round in 0..rounds {
            let random = Random::new(round, &name);
            let altered = match round % 8 {
                0 => [&bytes[..tail], &alter(&bytes[tail..], random)].concat(),
                _ => [&alter(&bytes[..head], random), &bytes[head..]].concat(),
            };
            errors += u64::from(attempt(&folder, &name, &altered).is_err());
        }
        assert!(errors > rounds / 4, "{name}: {errors} errors");
    }
}

#[test]
fn damaged_batches_load_or_are_refused() {
    survive_damage(500);
}

#[test]
#[ignore = "slow"]
fn many_damaged_batches_load_or_are_refused() {
    survive_damage(10_000);
}
