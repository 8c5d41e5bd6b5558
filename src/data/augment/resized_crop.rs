//! `random_resized_crop`: a window of random area and shape, stretched to the model's input.

use super::{Canvas, Plane, uniform};
use crate::random::Random;

/// The windows that torchvision draws before it settles for a central one.
const ATTEMPTS: u64 = 10;

/// Both ranges are in order, and `ratio` is positive.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ResizedCrop {
    /// The window's share of the area.
    pub scale: [f64; 2],
    /// Its width over its height.
    pub ratio: [f64; 2],
}

/// At least one pixel, and all inside the picture.
#[derive(Clone, Copy)]
pub(in crate::data) struct Window {
    pub top: usize,
    pub left: usize,
    pub height: usize,
    pub width: usize,
}

/// Two neighbouring pixels, and the weight of the second.
#[derive(Clone, Copy)]
pub(super) struct Tap {
    pub first: usize,
    pub second: usize,
    weight: f32,
}

impl Tap {
    /// For a point among `len` pixels, of which pixel `i` spans `i..i + 1`.
    pub fn at(point: f64, len: usize) -> Self {
        let point = (point - 0.5).clamp(0.0, (len - 1) as f64);
        let first = point as usize;
        Self { first, second: (first + 1).min(len - 1), weight: (point - first as f64) as f32 }
    }

    /// For pixel `index`, when `from` pixels are stretched to `to`.
    fn stretching(index: usize, from: usize, to: usize) -> Self {
        Self::at((index as f64 + 0.5) * from as f64 / to as f64, from)
    }

    pub fn mix(self, first: f32, second: f32) -> f32 {
        first + self.weight * (second - first)
    }

    pub fn of(self, row: &[f32]) -> f32 {
        self.mix(row[self.first], row[self.second])
    }
}

impl ResizedCrop {
    pub(in crate::data) fn window(self, random: Random, height: usize, width: usize) -> Window {
        let round = |side: f64| side.round_ties_even() as usize;
        for random in (0..ATTEMPTS).map(|attempt| random.fork(attempt)) {
            let area = (height * width) as f64 * uniform(random, 0, self.scale);
            let ratio = uniform(random, 1, self.ratio.map(f64::ln)).exp();
            let (h, w) = (round((area / ratio).sqrt()), round((area * ratio).sqrt()));
            if (1..=height).contains(&h) && (1..=width).contains(&w) {
                let (top, left) = (random.below(2, height - h + 1), random.below(3, width - w + 1));
                return Window { top, left, height: h, width: w };
            }
        }
        let ratio = (width as f64 / height as f64).clamp(self.ratio[0], self.ratio[1]);
        let h = round(width as f64 / ratio).clamp(1, height);
        let w = round(height as f64 * ratio).clamp(1, width);
        Window { top: (height - h) / 2, left: (width - w) / 2, height: h, width: w }
    }

    /// Here the window only ever grows, for which an antialiased filter is plainly bilinear.
    pub(super) fn apply(self, random: Random, sample: &mut [f32], canvas: &mut Canvas) {
        let Canvas { plane, spare, taps } = canvas;
        let Plane { height, width } = *plane;
        let window = self.window(random, height, width);
        taps.clear();
        taps.extend((0..width).map(|x| Tap::stretching(x, window.width, width)));
        for pixels in sample.chunks_exact_mut(plane.len()) {
            spare.clear();
            for row in pixels.chunks_exact(width).skip(window.top).take(window.height) {
                spare.extend(taps.iter().map(|tap| tap.of(&row[window.left..])));
            }
            for (y, row) in pixels.chunks_exact_mut(width).enumerate() {
                let tap = Tap::stretching(y, window.height, height);
                let sources = spare[tap.first * width..].iter().zip(&spare[tap.second * width..]);
                for (pixel, (&above, &below)) in row.iter_mut().zip(sources) {
                    *pixel = tap.mix(above, below);
                }
            }
        }
    }
}
