//! Users' files: datasets and their loader, weights, and output that is replaced atomically.
//!
//! Files are read with `pread`, never mapped, so one that shrinks gives an error and not a signal.

mod array;
pub(crate) mod augment;
mod budget;
mod cifar;
mod classes;
#[cfg(test)]
pub(crate) mod damage;
mod dataset;
mod folder;
mod generated;
mod idx;
mod image;
mod input;
mod labels;
mod loader;
mod npy;
mod npz;
mod open;
mod output;
mod paths;
mod pickle;
mod quote;
mod scalar;
mod schedule;
mod tensor_file;
mod tensor_writer;
#[cfg(test)]
mod tests;
mod torch;

pub(crate) use augment::Augmentation;
pub(crate) use dataset::{Batch, Dataset};
pub(crate) use loader::Loader;
pub(crate) use open::{is_read_from, open_prediction, open_training, would_be_a_class};
pub(crate) use output::OutputFile;
pub(crate) use schedule::Schedule;
pub(crate) use tensor_file::TensorFile;
pub(crate) use tensor_writer::TensorWriter;

use crate::ops::Loss;
use crate::tensor::Shape;

/// What a model asks of its data.
#[derive(Clone, Debug)]
pub(crate) struct Task {
    pub input: Shape,
    /// The number of values that the model gives for one sample.
    pub outputs: usize,
    pub loss: Loss,
    /// The setting that decides `outputs`, for cures: `out_features of layer "7"`.
    pub last_layer: String,
    /// The class names that the starting weights were saved with, by number.
    pub classes: Option<Vec<String>>,
    /// The seed of the generated task and of augmentation.
    pub seed: u64,
    /// The bytes that this rank may spend on data.
    pub memory: u64,
    pub loading: Loading,
}

/// How a dataset's loaders work.
#[derive(Clone, Debug, Default)]
pub(crate) struct Loading {
    /// All of it for a training set, and what evaluation keeps of it for any other.
    pub augment: Augmentation,
    /// The most threads of a loader. It always has one.
    pub threads: usize,
}
