//! What spans are about: layers, and buckets that several of them share.

use super::Cost;
use crate::Result;
use crate::error::ensure;
use crate::plan::SyncMode;

/// A layer or a bucket of one [`Recording`](super::Recording).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label(pub(super) u32);

/// A layer's name, and what is known of how its replicas are kept in step.
#[derive(Clone, Debug)]
pub struct Layer {
    pub(super) name: String,
    pub(super) sync: SyncMode,
    pub(super) cheaper: Option<(SyncMode, u64)>,
}

impl Layer {
    /// A layer whose gradient is summed over the ranks, if it has one.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), sync: SyncMode::Dense, cheaper: None }
    }

    /// The same, in another mode.
    #[must_use]
    pub fn with_sync(self, sync: SyncMode) -> Self {
        Self { sync, ..self }
    }

    /// The same, with a mode for findings to recommend, and the bytes that it would send in a step.
    #[must_use]
    pub fn with_cheaper(self, sync: SyncMode, bytes: u64) -> Self {
        Self { cheaper: Some((sync, bytes)), ..self }
    }
}

#[derive(Clone, Debug)]
enum Subject {
    Layer(Layer),
    /// Its layers, each with its fraction.
    Bucket(Vec<(Label, f64)>),
}

#[derive(Clone, Debug, Default)]
pub(super) struct Subjects(Vec<Subject>);

/// Where a label's [`Cost`] lies in a table. The first row is for spans that have none.
pub(super) fn row(label: Option<Label>) -> usize {
    label.map_or(0, |label| label.0 as usize + 1)
}

impl Subjects {
    pub fn rows(&self) -> usize {
        self.0.len() + 1
    }

    pub fn add_layer(&mut self, layer: Layer) -> Label {
        self.add(Subject::Layer(layer))
    }

    pub fn add_bucket(&mut self, layers: &[(Label, u64)]) -> Result<Label> {
        let total: f64 = layers.iter().map(|&(_, size)| size as f64).sum();
        ensure!(total > 0.0, "a bucket needs a layer whose size is more than 0");
        ensure!(
            layers.iter().all(|&(label, _)| self.layer(label).is_some()),
            "a bucket holds only layers that this recording's add_layer gave"
        );
        let fractions = layers.iter().map(|&(label, size)| (label, size as f64 / total));
        Ok(self.add(Subject::Bucket(fractions.collect())))
    }

    fn add(&mut self, subject: Subject) -> Label {
        self.0.push(subject);
        Label(self.0.len() as u32 - 1)
    }

    fn layer(&self, label: Label) -> Option<&Layer> {
        match self.0.get(label.0 as usize)? {
            Subject::Layer(layer) => Some(layer),
            Subject::Bucket(_) => None,
        }
    }

    /// A bucket goes by its largest layer.
    pub fn name(&self, label: Label) -> String {
        match &self.0[label.0 as usize] {
            Subject::Layer(layer) => layer.name.clone(),
            Subject::Bucket(layers) => {
                let largest = layers.iter().max_by(|a, b| a.1.total_cmp(&b.1));
                let name = largest.map(|&(label, _)| self.name(label)).unwrap_or_default();
                match layers.len() {
                    1 => name,
                    count => format!("{name} and {} more", count - 1),
                }
            }
        }
    }

    /// Each layer's cost, with its share of its buckets'.
    pub fn by_layer(&self, mut costs: Vec<Cost>) -> Vec<(&Layer, Cost)> {
        for (at, subject) in self.0.iter().enumerate() {
            let (Subject::Bucket(layers), bucket) = (subject, costs[at + 1]) else { continue };
            for &(label, fraction) in layers {
                costs[row(Some(label))].add(&bucket, fraction);
            }
        }
        let layer = |at: usize| Some((self.layer(Label(at as u32))?, costs[at + 1]));
        (0..self.0.len()).filter_map(layer).collect()
    }
}
