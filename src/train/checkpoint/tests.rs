use std::fs;

use tempfile::TempDir;

use super::*;
use crate::ErrorKind;
use crate::data::damage::{alter, largest_allocation};
use crate::random::Random;
use crate::train::terms::checksum;
use crate::train::{TrainOptions, train};

const MODEL: &str = include_str!("../../../tests/fixtures/checkpoint-1/model.toml");
const FIXTURE: &[u8] =
    include_bytes!("../../../tests/fixtures/checkpoint-1/checkpoint-000000003.safetensors");
const STEP: u64 = 3;
/// Far more than reading the fixture needs, and far less than a damaged length could ask for.
const MOST_BYTES: usize = 4 << 20;

fn folder_with(bytes: &[u8]) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = path_of(folder.path(), STEP);
    fs::write(&path, bytes).unwrap();
    (folder, path)
}

/// The losses and the warnings of a run that resumes in `folder`.
fn resume(folder: &Path, steps: u64) -> Result<(Vec<f64>, Vec<String>)> {
    let checkpoint = Some(folder.to_owned());
    let mut options =
        TrainOptions { checkpoint, resume: true, threads: Some(1), ..Default::default() };
    options.settings.steps = Some(steps);
    let (model, mut losses, mut warnings) = (Model::parse(MODEL, "m.toml")?, vec![], vec![]);
    train(&model, &options, &mut Communicator::single(), |event| {
        match event {
            Event::Step(step) => losses.push(step.loss),
            Event::Warning(warning) => warnings.push(warning.to_owned()),
            _ => {}
        }
        Ok(())
    })?;
    Ok((losses, warnings))
}

#[test]
fn a_file_of_format_1_is_continued() {
    let (losses, warnings) = resume(folder_with(FIXTURE).0.path(), 8).unwrap();
    assert_eq!(warnings, [""; 0]);
    // Other kernels wrote it, so the bits may differ.
    let (expected, _) = resume(tempfile::tempdir().unwrap().path(), 8).unwrap();
    assert_eq!((losses.len(), expected.len()), (5, 8));
    for (loss, expected) in losses.iter().zip(&expected[STEP as usize..]) {
        assert!((loss - expected).abs() < 1e-5, "{loss} is not {expected}");
    }
}

#[test]
fn no_truncated_or_altered_file_passes() {
    let (_folder, path) = folder_with(FIXTURE);
    assert!(file::open(&path).is_ok());
    let random = Random::new(0, "checkpoints");
    let truncated = (0..FIXTURE.len()).step_by(7).map(|len| FIXTURE[..len].to_vec());
    let flipped = (0..64).chain(FIXTURE.len() - 8..FIXTURE.len()).map(|at| {
        let mut bytes = FIXTURE.to_vec();
        bytes[at] ^= 1 << (at % 8);
        bytes
    });
    let altered = (0..1000).map(|trial| alter(FIXTURE, random.fork(trial)));
    let longer = [FIXTURE, &[0]].concat();
    for bytes in truncated.chain(flipped).chain(altered).chain([longer]).filter(|it| it != FIXTURE)
    {
        // A file that is written over is flushed by some file systems, which is slow.
        fs::remove_file(&path).and_then(|()| fs::write(&path, &bytes)).unwrap();
        let (outcome, largest) = largest_allocation(|| file::open(&path).map(drop));
        match outcome.unwrap_err() {
            Fault::Damaged(_) => {}
            Fault::Refused(error) => {
                assert!(error.to_string().contains("it has format"), "{error}")
            }
        }
        assert!(largest < MOST_BYTES);
    }
}

/// As another program might write it, so that the parser and the loader see the damage.
#[test]
fn an_altered_file_with_a_right_checksum_is_used_or_refused() {
    let (random, mut refused) = (Random::new(0, "resealed"), 0);
    for trial in 0..400 {
        let mut bytes = alter(&FIXTURE[..FIXTURE.len() - 4], random.fork(trial));
        bytes.extend(checksum(&bytes).to_le_bytes());
        let (folder, path) = folder_with(&bytes);
        if matches!(file::open(&path), Err(Fault::Damaged(_))) {
            continue;
        }
        let (outcome, largest) = largest_allocation(|| resume(folder.path(), STEP));
        if let Err(error) = outcome {
            assert_eq!(error.kind(), ErrorKind::Input, "trial {trial}: {error}");
            assert!(error.to_string().contains("checkpoint-000000003"), "trial {trial}: {error}");
            refused += 1;
        }
        assert!(largest < MOST_BYTES, "trial {trial}: {largest}");
        assert_eq!(fs::read(&path).unwrap(), bytes);
    }
    assert!((100..400).contains(&refused), "{refused}");
}
