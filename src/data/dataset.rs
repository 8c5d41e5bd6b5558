//! Samples and their targets, whatever format they came in.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use super::Loading;
use super::array::{Array, CHUNK_BYTES, reserve};
use super::augment::{Canvas, Window};
use super::cifar::Records;
use super::generated::Generated;
use super::image::{Decoder, ImageShape};
use super::paths::Paths;
use crate::Result;
use crate::error::ensure;
use crate::random::Random;
use crate::tensor::Shape;

/// One rank's share of one part of a step. Each vector's length is what is filled.
#[derive(Debug)]
pub(crate) struct Batch {
    pub rows: usize,
    /// The number of samples in this step's whole global batch.
    pub step_rows: usize,
    /// The place of the part, of which this is a share, in that batch.
    pub part: Range<usize>,
    /// `rows` samples, each in PyTorch's C, H, W order.
    pub x: Vec<f32>,
    /// One class number for each row.
    pub classes: Vec<u32>,
    /// One target for each row and output.
    pub values: Vec<f32>,
}

/// At least one sample, checked against a model. Clones share the data.
#[derive(Clone)]
pub(crate) struct Dataset {
    contents: Arc<Contents>,
    loading: Loading,
    /// Forks by epoch and sample into augmentation's random numbers.
    random: Random,
}

pub(super) struct Contents {
    pub len: usize,
    pub input: Shape,
    pub samples: Samples,
    pub targets: Targets,
    pub class_names: Option<Vec<String>>,
    pub warnings: Vec<String>,
}

pub(super) enum Samples {
    /// `pixels` are divided by 255.
    Array {
        path: PathBuf,
        array: Array,
        pixels: bool,
    },
    /// `memory` bounds the decoding of one image.
    Images {
        paths: Paths,
        shape: ImageShape,
        memory: u64,
    },
    /// Pixels, in several files.
    Cifar(Vec<Records>),
    Generated(Generated),
}

impl Samples {
    /// Whether the values lie between 0 and 1.
    pub fn are_pixels(&self) -> bool {
        !matches!(self, Self::Array { pixels: false, .. } | Self::Generated(_))
    }
}

pub(super) enum Targets {
    None,
    Classes(Vec<u32>),
    /// `width` values for each sample. They stay in their file, since they can be as large as `x`.
    Values {
        path: PathBuf,
        array: Array,
        width: usize,
        are_classes: bool,
    },
    /// The generated task's `width` values, each 0 or 1.
    Generated {
        task: Generated,
        width: usize,
    },
}

/// What one thread keeps between samples.
pub(super) struct Scratch {
    bytes: Vec<u8>,
    decoder: Decoder,
    canvas: Canvas,
}

impl Scratch {
    pub fn bytes(dataset: &Dataset) -> u64 {
        CHUNK_BYTES as u64 + dataset.loading.augment.canvas_bytes(dataset.contents.input)
    }

    pub fn new(dataset: &Dataset) -> Result<Self> {
        let canvas = dataset.loading.augment.canvas(dataset.contents.input)?;
        Ok(Self { bytes: reserve(CHUNK_BYTES)?, decoder: Decoder::default(), canvas })
    }
}

impl Dataset {
    pub(super) fn new(contents: Contents, loading: Loading, seed: u64) -> Self {
        Self { contents: Arc::new(contents), loading, random: Random::new(seed, "augment") }
    }

    pub fn len(&self) -> usize {
        self.contents.len
    }

    /// The names of the classes by number, if the data has them. The model may have more outputs.
    pub fn class_names(&self) -> Option<&[String]> {
        self.contents.class_names.as_deref()
    }

    /// An image's path, or else the index.
    pub fn sample_name(&self, index: usize) -> String {
        match &self.contents.samples {
            Samples::Images { paths, .. } if index < paths.len() => {
                paths.get(index).display().to_string()
            }
            _ => index.to_string(),
        }
    }

    /// Whether accuracy means anything.
    pub fn has_classes(&self) -> bool {
        match self.contents.targets {
            Targets::None => false,
            Targets::Classes(_) => true,
            Targets::Values { are_classes, .. } => are_classes,
            Targets::Generated { task, .. } => task.has_classes(),
        }
    }

    /// What was skipped or looks mistaken, for the user to see.
    pub fn warnings(&self) -> &[String] {
        &self.contents.warnings
    }

    /// Whether the samples are numbers from a file, which unlike pixels can be NaN.
    pub fn is_array(&self) -> bool {
        matches!(self.contents.samples, Samples::Array { .. })
    }

    /// Reads some samples, and refuses the first that is damaged or not finite.
    pub fn verify(&self, samples: impl Iterator<Item = usize>) -> Result<()> {
        // A crop could hide the fault.
        let plain = Self { loading: Loading::default(), ..self.clone() };
        let (mut batch, mut scratch) = (self.empty_batch(1)?, Scratch::new(&plain)?);
        self.resize(&mut batch, 1);
        for index in samples {
            plain.read(index, 0, &mut batch, 0, &mut scratch)?;
            if let Samples::Array { path, .. } = &self.contents.samples {
                ensure!(
                    batch.x.iter().all(|value| value.is_finite()),
                    "{}: sample {index} holds a value that is not finite in f32; correct or remove it",
                    path.display()
                );
            }
        }
        Ok(())
    }

    /// The elements that one row takes in `x`, `classes` and `values`.
    fn widths(&self) -> [usize; 3] {
        let x = self.contents.input.len();
        match self.contents.targets {
            Targets::None => [x, 0, 0],
            Targets::Classes(_) => [x, 1, 0],
            Targets::Values { width, .. } | Targets::Generated { width, .. } => [x, 0, width],
        }
    }

    pub(super) fn threads(&self) -> usize {
        self.loading.threads
    }

    pub(super) fn bytes_per_row(&self) -> u64 {
        (self.widths().iter().sum::<usize>() * size_of::<f32>()) as u64
    }

    /// A batch with room for `rows`.
    pub(super) fn empty_batch(&self, rows: usize) -> Result<Batch> {
        let [x, classes, values] = self.widths().map(|width| width.saturating_mul(rows));
        let (x, classes, values) = (reserve(x)?, reserve(classes)?, reserve(values)?);
        Ok(Batch { rows: 0, step_rows: 0, part: 0..0, x, classes, values })
    }

    pub(super) fn resize(&self, batch: &mut Batch, rows: usize) {
        let [x, classes, values] = self.widths();
        batch.rows = rows;
        batch.x.resize(rows * x, 0.0);
        batch.classes.resize(rows * classes, 0);
        batch.values.resize(rows * values, 0.0);
    }

    /// Puts sample `index`, as `epoch` sees it, in a batch's `row`.
    pub(super) fn read(
        &self,
        index: usize,
        epoch: u64,
        batch: &mut Batch,
        row: usize,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let len = self.contents.input.len();
        let x = &mut batch.x[row * len..][..len];
        let mut draw = self.loading.augment.draw(self.random.fork(epoch).fork(index as u64));
        match &self.contents.samples {
            Samples::Array { path, array, pixels } => {
                let read = array.read(index * x.len(), x, &mut scratch.bytes);
                read.map_err(|error| error.at(path.display()))?;
                if *pixels {
                    scale_pixels(x);
                }
            }
            Samples::Images { paths, shape, memory } => {
                let crop = draw.take_first_crop();
                let window = |height, width| match crop {
                    Some((crop, random)) => crop.window(random, height, width),
                    None => Window { top: 0, left: 0, height, width },
                };
                scratch.decoder.read(&paths.get(index), *shape, *memory, window, x)?;
            }
            Samples::Cifar(files) => {
                let (mut file, mut record) = (0, index);
                while record >= files[file].len {
                    (file, record) = (file + 1, record - files[file].len);
                }
                let read = files[file].read(record, x, &mut scratch.bytes);
                read.map_err(|error| error.at(files[file].path.display()))?;
                scale_pixels(x);
            }
            Samples::Generated(task) => task.sample(index, x),
        }
        draw.apply(x, &mut scratch.canvas);
        match &self.contents.targets {
            Targets::None => {}
            Targets::Classes(classes) => batch.classes[row] = classes[index],
            Targets::Values { path, array, width, .. } => {
                let values = &mut batch.values[row * width..][..*width];
                let read = array.read(index * width, values, &mut scratch.bytes);
                read.map_err(|error| error.at(path.display()))?;
            }
            Targets::Generated { task, width } => {
                task.targets(index, &mut batch.values[row * width..][..*width]);
            }
        }
        Ok(())
    }
}

fn scale_pixels(pixels: &mut [f32]) {
    pixels.iter_mut().for_each(|pixel| *pixel /= 255.0);
}
