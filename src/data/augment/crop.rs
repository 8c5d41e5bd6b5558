//! `random_crop`: a window of the sample's own size, anywhere in the padded sample.

use super::{Canvas, PerChannel, Plane};
use crate::random::Random;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Crop {
    /// Left, top, right and bottom, each within its mode's [limit](PaddingMode::limit).
    pub padding: [u32; 4],
    pub mode: PaddingMode,
    pub fill: PerChannel,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PaddingMode {
    Constant,
    Edge,
    /// A mirror through the last pixel.
    Reflect,
    /// A mirror beyond the last pixel.
    Symmetric,
}

impl PaddingMode {
    pub const NAMES: [(&str, Self); 4] = [
        ("constant", Self::Constant),
        ("edge", Self::Edge),
        ("reflect", Self::Reflect),
        ("symmetric", Self::Symmetric),
    ];

    /// The most padding beside `len` pixels.
    pub fn limit(self, len: usize) -> usize {
        match self {
            Self::Constant | Self::Edge => usize::MAX,
            Self::Reflect => len - 1,
            Self::Symmetric => len,
        }
    }

    /// The pixel among `len` that shows at `position`, if it is not the fill.
    fn source(self, position: i64, len: usize) -> Option<usize> {
        let last = len as i64 - 1;
        let edge = position.clamp(0, last);
        let source = match self {
            Self::Constant if position != edge => return None,
            Self::Constant | Self::Edge => edge,
            Self::Reflect => 2 * edge - position,
            Self::Symmetric => 2 * edge - position + (position - edge).signum(),
        };
        Some(source as usize)
    }
}

impl Crop {
    pub(super) fn apply(&self, random: Random, sample: &mut [f32], canvas: &mut Canvas) {
        let [left, top, right, bottom] = self.padding.map(i64::from);
        let shift = |index, before: i64, after: i64| {
            random.below(index, (before + after + 1) as usize) as i64 - before
        };
        let (down, across) = (shift(0, top, bottom), shift(1, left, right));

        let plane @ Plane { height, width } = canvas.plane;
        // The columns that come from inside the sample.
        let [start, end] = [0, width as i64].map(|x| (x - across).clamp(0, width as i64) as usize);
        let first = across.clamp(0, width as i64) as usize;
        for (channel, pixels) in sample.chunks_exact_mut(plane.len()).enumerate() {
            let fill = self.fill.of(channel);
            canvas.spare.clear();
            canvas.spare.extend_from_slice(pixels);
            for (y, row) in pixels.chunks_exact_mut(width).enumerate() {
                let Some(y) = self.mode.source(y as i64 + down, height) else {
                    row.fill(fill);
                    continue;
                };
                let source = &canvas.spare[y * width..][..width];
                row[start..end].copy_from_slice(&source[first..][..end - start]);
                for x in (0..start).chain(end..width) {
                    row[x] = self.mode.source(x as i64 + across, width).map_or(fill, |x| source[x]);
                }
            }
        }
    }
}
