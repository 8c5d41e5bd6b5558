//! Seeded damage to a file of each format gives an error that names it, or else a whole batch,
//! and never a huge allocation.

use safetensors::Dtype;

use super::fixtures::*;
use super::*;
use crate::data::damage::{alter, largest_allocation};
use crate::random::Random;

/// A decoder may believe a header that claims as many pixels as deflate could pack into its file.
const MAX_ALLOCATION: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Promise {
    /// Whatever loads has the original's values.
    Checksummed,
    /// Altered values cannot be told from real ones.
    Unchecked,
}

struct Case {
    name: &'static str,
    bytes: Vec<u8>,
    promise: Promise,
}

fn cases() -> Vec<Case> {
    use Promise::{Checksummed, Unchecked};
    let values = floats(&counting(12));
    let y = npy("|u1", false, &[2], &[0, 1]);
    let npz = |fortran, options| {
        zip(&[("x.npy", &npy("<f4", fortran, &[2, 2, 3], &values)), ("y.npy", &y)], options)
    };
    let tensors =
        safetensors(&[("x", Dtype::F32, &[2, 2, 3], &values), ("y", Dtype::U8, &[2], &[0, 1])]);
    let images = idx(&[2, 2, 3], &values[..12]);
    let mut cases = vec![
        ("data.npz", npz(false, stored()), Checksummed),
        ("data.npz", npz(false, deflated().large_file(true)), Checksummed),
        ("data.npz", npz(true, deflated()), Checksummed),
        ("data.safetensors", tensors, Unchecked),
        ("idx/train-images-idx3-ubyte.gz", gzip(&images), Checksummed),
        ("idx/train-images-idx3-ubyte", images, Unchecked),
    ];
    cases.extend(
        IMAGE_FORMATS.map(|format| ("images/a/1.png", encode(noise(9, 7), format), Unchecked)),
    );
    cases.into_iter().map(|(name, bytes, promise)| Case { name, bytes, promise }).collect()
}

/// Writes `bytes` as the case's file, and loads the dataset that it belongs to.
fn attempt(folder: &Folder, case: &Case, bytes: &[u8]) -> Option<(Vec<f32>, Vec<u32>)> {
    // To overwrite a file makes ext4 wait for the disk, and to make a new one does not.
    let _ = std::fs::remove_file(folder.join(case.name));
    folder.put(case.name, bytes);
    let dataset = folder.join(case.name.split('/').next().unwrap());
    // A blank WebP of any size takes a few bytes, so only the memory that is left can bound one.
    let memory = if case.bytes.starts_with(b"RIFF") { MAX_ALLOCATION as u64 } else { 1 << 40 };
    let task = Task { memory, ..task(image(1, 2, 3), 2, Loss::CrossEntropy) };
    let (loaded, largest) = largest_allocation(|| load_here(&open(&dataset, &task)?));
    assert!(largest <= MAX_ALLOCATION, "{} allocates {largest} bytes: {bytes:?}", case.name);
    match loaded {
        Ok(batch) => {
            assert_eq!((batch.x.len(), batch.classes.len()), (6 * batch.rows, batch.rows));
            Some((batch.x, batch.classes))
        }
        error => {
            refused(error, &[dataset.to_str().unwrap()]);
            None
        }
    }
}

fn prepare(case: &Case) -> (Folder, (Vec<f32>, Vec<u32>)) {
    let folder = Folder::new();
    folder.put("idx/train-labels-idx1-ubyte", idx(&[2], &[0, 1]));
    let original = attempt(&folder, case, &case.bytes).unwrap();
    (folder, original)
}

#[test]
fn no_truncation_is_misread() {
    for case in cases() {
        let (folder, original) = prepare(&case);
        for len in 0..case.bytes.len() {
            // An image may lose its last few bytes and none of its pixels.
            if let Some(loaded) = attempt(&folder, &case, &case.bytes[..len]) {
                assert!(case.name.ends_with(".png"), "{} cut to {len} bytes", case.name);
                assert_eq!(loaded, original, "an image cut to {len} bytes");
            }
        }
    }
}

fn survive_alterations(rounds: u64) {
    for case in cases() {
        let (folder, original) = prepare(&case);
        for round in 0..rounds {
            let altered = alter(&case.bytes, Random::new(round, case.name));
            let loaded = attempt(&folder, &case, &altered);
            if let (Some(loaded), Promise::Checksummed) = (loaded, case.promise) {
                assert_eq!(loaded, original, "{} in round {round}", case.name);
            }
        }
    }
}

#[test]
fn altered_files_load_or_are_refused() {
    survive_alterations(300);
}

#[test]
#[ignore = "slow"]
fn many_altered_files_load_or_are_refused() {
    survive_alterations(10_000);
}

/// The zip's checksum stops damage to the archive from ever reaching the array's header.
#[test]
fn altered_numpy_headers_in_a_sound_archive_load_or_are_refused() {
    let case = &cases()[0];
    let (folder, _) = prepare(case);
    let y = npy("|u1", false, &[2], &[0, 1]);
    let mut errors = 0;
    for round in 0..1000 {
        let x = alter(&npy("|u1", round % 2 == 0, &[2, 2, 3], &[7; 12]), Random::new(round, "npy"));
        let archive = zip(&[("x.npy", &x), ("y.npy", &y)], stored());
        errors += usize::from(attempt(&folder, case, &archive).is_none());
    }
    assert!(errors > 500);
}
