//! The task that stands in for data: a fixed pattern for each class, under noise.
//!
//! Each channel or feature has a level that depends on the class, which survives pooling. An image
//! adds a slow wave, which survives strides. Over the classes, both average to about zero.

use std::f32::consts::TAU;

use super::Task;
use super::dataset::{Contents, Samples, Targets};
use crate::Result;
use crate::error::ensure;
use crate::ops::Loss;
use crate::random::Random;
use crate::tensor::Shape;

const SAMPLES: usize = 1024;

/// Few enough that a few dozen small batches show each class many times.
const MAX_CLASSES: usize = 10;

/// Noise is uniform within this distance, a quarter of the wave's height.
const NOISE: f32 = 0.25;

/// The most cycles of a wave across an image.
const MAX_CYCLES: usize = 3;

#[derive(Clone, Copy)]
pub(super) struct Generated {
    input: Shape,
    classes: usize,
    has_classes: bool,
    patterns: Random,
    noise: Random,
    flips: Random,
}

impl Generated {
    pub fn contents(task: &Task) -> Result<Contents> {
        let by_class = task.loss == Loss::CrossEntropy;
        ensure!(
            !by_class || task.outputs > 1,
            "cross_entropy of one output is always 0; set {} to 2, or set \
             loss = \"bce_with_logits\"",
            task.last_layer
        );
        let generated = Self {
            input: task.input,
            classes: if by_class { task.outputs.min(MAX_CLASSES) } else { 2 },
            has_classes: task.loss != Loss::Mse || task.outputs == 1,
            patterns: Random::new(task.seed, "generated patterns"),
            noise: Random::new(task.seed, "generated noise"),
            flips: Random::new(task.seed, "generated targets"),
        };
        let targets = if by_class {
            Targets::Classes((0..SAMPLES).map(|index| generated.class(index) as u32).collect())
        } else {
            Targets::Generated { task: generated, width: task.outputs }
        };
        Ok(Contents {
            len: SAMPLES,
            input: task.input,
            samples: Samples::Generated(generated),
            targets,
            class_names: None,
            warnings: Vec::new(),
        })
    }

    pub fn has_classes(self) -> bool {
        self.has_classes
    }

    fn class(self, index: usize) -> usize {
        index % self.classes
    }

    /// The first target is the class. Each other one is the class or its opposite.
    pub fn targets(self, index: usize, out: &mut [f32]) {
        for (output, target) in out.iter_mut().enumerate() {
            let flip = if output == 0 { 0 } else { self.flips.below(output as u64, 2) };
            *target = (self.class(index) ^ flip) as f32;
        }
    }

    pub fn sample(self, index: usize, out: &mut [f32]) {
        let class = self.class(index);
        match self.input {
            Shape::Image { height, width, .. } if height * width > 1 => {
                for (channel, plane) in out.chunks_exact_mut(height * width).enumerate() {
                    self.draw(class, channel, plane, width);
                }
            }
            _ => {
                for (feature, value) in out.iter_mut().enumerate() {
                    *value = self.level(class, feature);
                }
            }
        }
        let noise = self.noise.fork(index as u64);
        for (position, value) in out.iter_mut().enumerate() {
            *value += NOISE * (2.0 * noise.unit(position as u64) - 1.0);
        }
    }

    /// The classes are evenly spaced over `[-1, 1]`, turned by a different amount in each channel.
    fn level(self, class: usize, channel: usize) -> f32 {
        let place = (class + self.patterns.below(channel as u64, self.classes)) % self.classes;
        2.0 * place as f32 / (self.classes - 1) as f32 - 1.0
    }

    /// Half of the level, plus a wave across times a wave down.
    fn draw(self, class: usize, channel: usize, plane: &mut [f32], width: usize) {
        let random = self.patterns.fork(channel as u64).fork(class as u64);
        let wave = |axis: u64, position: usize, len: usize| {
            let cycles = (1 + random.below(2 * axis, MAX_CYCLES)) as f32;
            (TAU * (cycles * position as f32 / len as f32 + random.unit(2 * axis + 1))).cos()
        };
        let level = 0.5 * self.level(class, channel);
        let height = plane.len() / width;
        // The first row holds the wave across until the others are made from it.
        let (first, rest) = plane.split_at_mut(width);
        first.iter_mut().enumerate().for_each(|(x, value)| *value = wave(0, x, width));
        for (y, row) in rest.chunks_exact_mut(width).enumerate() {
            let down = wave(1, y + 1, height);
            row.iter_mut().zip(&*first).for_each(|(value, across)| *value = level + across * down);
        }
        let down = wave(1, 0, height);
        first.iter_mut().for_each(|value| *value = level + *value * down);
    }
}
