//! The module as the trainer uses it, on files that the tests write.

mod arrays;
mod augment;
mod cifar;
mod damage;
mod fixtures;
mod generated;
mod images;
mod labels;
mod loader;
mod output;
mod readers;
mod weights;

use std::path::Path;

use super::dataset::Scratch;
use super::{Batch, Dataset, Loader, Loading, Schedule, Task, open_training};
use crate::ops::Loss;
use crate::tensor::Shape;
use crate::{ErrorKind, Result};

fn task(input: Shape, outputs: usize, loss: Loss) -> Task {
    let last_layer = "out_features of layer \"7\"".to_owned();
    let (memory, loading) = (64 << 20, Loading::default());
    Task { input, outputs, loss, last_layer, classes: None, seed: 0, memory, loading }
}

fn image(channels: usize, height: usize, width: usize) -> Shape {
    Shape::Image { channels, height, width }
}

fn open(path: &Path, task: &Task) -> Result<Dataset> {
    Ok(open_training(Some(path), None, task)?.0)
}

fn open_prediction(path: &Path, input: Shape, memory: u64) -> Result<Dataset> {
    super::open_prediction(path, input, memory, &Loading::default())
}

fn in_order(batch: usize, steps: u64) -> Schedule {
    Schedule { batch, accumulate: 1, rank: 0, ranks: 1, shuffle: None, steps }
}

/// The whole dataset as one batch.
fn load(dataset: &Dataset) -> Result<Batch> {
    let mut loader = Loader::start(dataset.clone(), in_order(dataset.len(), 1))?;
    let Batch { rows, step_rows, part, x, classes, values } = loader.next()?;
    let (x, classes, values) = (x.clone(), classes.clone(), values.clone());
    Ok(Batch { rows: *rows, step_rows: *step_rows, part: part.clone(), x, classes, values })
}

/// The same, read on this thread, whose allocations can be watched.
fn load_here(dataset: &Dataset) -> Result<Batch> {
    let (mut batch, mut scratch) = (dataset.empty_batch(dataset.len())?, Scratch::new(dataset)?);
    dataset.resize(&mut batch, dataset.len());
    (0..dataset.len()).try_for_each(|row| dataset.read(row, 0, &mut batch, row, &mut scratch))?;
    Ok(batch)
}

/// Asserts an input error whose message holds each of `parts`.
#[track_caller]
fn refused<T>(result: Result<T>, parts: &[&str]) {
    let Err(error) = result else { panic!("accepted, where {parts:?} was expected") };
    assert_eq!(error.kind(), ErrorKind::Input, "{error}");
    for part in parts {
        assert!(error.to_string().contains(part), "{part:?} is not in: {error}");
    }
}
