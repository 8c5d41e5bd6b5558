//! `normalize`: `(x - mean) / std` in each channel.

use super::{PerChannel, Plane};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Normalize {
    pub mean: PerChannel,
    /// Positive.
    pub std: PerChannel,
}

impl Normalize {
    pub(super) fn apply(&self, sample: &mut [f32], plane: Plane) {
        for (channel, pixels) in sample.chunks_exact_mut(plane.len()).enumerate() {
            let (mean, std) = (self.mean.of(channel), self.std.of(channel));
            pixels.iter_mut().for_each(|pixel| *pixel = (*pixel - mean) / std);
        }
    }
}
