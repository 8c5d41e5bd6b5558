//! `random_rotation`: a turn to the left by a random angle, sampled as Pillow's `rotate` does.

use super::resized_crop::Tap;
use super::{Canvas, PerChannel, Plane, uniform};
use crate::random::Random;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rotation {
    pub degrees: [f64; 2],
    pub interpolation: Interpolation,
    /// Across and down from the top left corner, in pixels.
    pub center: [f64; 2],
    pub fill: PerChannel,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Interpolation {
    Nearest,
    Bilinear,
}

impl Interpolation {
    pub const NAMES: [(&str, Self); 2] = [("nearest", Self::Nearest), ("bilinear", Self::Bilinear)];
}

impl Rotation {
    pub(super) fn apply(&self, random: Random, sample: &mut [f32], canvas: &mut Canvas) {
        let Canvas { plane, spare, .. } = canvas;
        let (Plane { height, width }, area) = (*plane, plane.len());
        spare.clear();
        spare.extend_from_slice(sample);
        for (channel, pixels) in sample.chunks_exact_mut(area).enumerate() {
            pixels.fill(self.fill.of(channel));
        }

        let (sin, cos) = uniform(random, 0, self.degrees).to_radians().sin_cos();
        let [center_x, center_y] = self.center;
        let channels = sample.len() / area;
        for row in 0..height {
            // The point that turns into the middle of the row's first pixel.
            let (across, down) = (0.5 - center_x, row as f64 + 0.5 - center_y);
            let mut x = center_x + cos * across - sin * down;
            let mut y = center_y + sin * across + cos * down;
            for target in row * width..(row + 1) * width {
                if (0.0..width as f64).contains(&x) && (0.0..height as f64).contains(&y) {
                    let starts = (0..channels).map(|channel| channel * area);
                    if self.interpolation == Interpolation::Nearest {
                        let source = y as i64 as usize * width + x as i64 as usize;
                        starts.for_each(|start| sample[start + target] = spare[start + source]);
                    } else {
                        let (x, y) = (Tap::at(x, width), Tap::at(y, height));
                        for start in starts {
                            let line = |row: usize| x.of(&spare[start + row * width..]);
                            sample[start + target] = y.mix(line(y.first), line(y.second));
                        }
                    }
                }
                (x, y) = (x + cos, y + sin);
            }
        }
    }
}
