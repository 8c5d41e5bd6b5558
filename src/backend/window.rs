//! A window sliding over channels-last images, seen as a matrix that is never stored.
//!
//! It has one row for each position of the window, and one column for each tap and channel. The
//! forward pass and the weight gradient slide it over X; the input gradient slides it over dY.

use std::ops::Range;

use crate::ops::Conv2d;

/// How a window moves down or across an image.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    /// The image's pixels along this axis.
    pub size: usize,
    pub positions: usize,
    /// The pixels between positions.
    pub step: usize,
    /// The pixel under the first tap of the first position. It is negative in the padding.
    pub origin: isize,
    pub taps: usize,
    /// The pixels between taps.
    pub tap_step: usize,
}

impl Axis {
    #[inline(always)]
    pub fn pixel(&self, position: usize, tap: usize) -> isize {
        self.origin + (position * self.step + tap * self.tap_step) as isize
    }

    #[inline(always)]
    pub fn holds(&self, position: usize, tap: usize) -> bool {
        (self.pixel(position, tap) as usize) < self.size
    }

    /// The positions at which this tap is inside the image.
    pub fn positions_inside(&self, tap: usize) -> Range<usize> {
        self.inside(self.pixel(0, tap), self.step, self.positions)
    }

    /// The taps that are inside the image at this position.
    #[inline(always)]
    pub fn taps_inside(&self, position: usize) -> Range<usize> {
        self.inside(self.pixel(position, 0), self.tap_step, self.taps)
    }

    /// Which of `count` pixels, `step` apart from `first` on, are inside the image.
    #[inline(always)]
    fn inside(&self, first: isize, step: usize, count: usize) -> Range<usize> {
        let reaching = |pixel: isize| ((pixel - first).max(0) as usize).div_ceil(step).min(count);
        reaching(0)..reaching(self.size as isize)
    }
}

/// One position of a window.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    pub image: usize,
    pub y: usize,
    pub x: usize,
}

impl Position {
    /// The `index`-th position, in grids of `[height, width]`.
    #[inline(always)]
    pub fn at(index: usize, [height, width]: [usize; 2]) -> Self {
        let line = index / width;
        Self { image: line / height, y: line % height, x: index % width }
    }

    /// Moves on by `count`, which must not pass the end of the line.
    #[inline(always)]
    pub fn advance(&mut self, count: usize, [height, width]: [usize; 2]) {
        self.x += count;
        if self.x == width {
            (self.x, self.y) = (0, self.y + 1);
            if self.y == height {
                (self.y, self.image) = (0, self.image + 1);
            }
        }
    }
}

/// Consecutive columns that belong to one tap, and so lie together in the image.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub tap: [usize; 2],
    pub channel: usize,
    pub column: usize,
    pub len: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub images: usize,
    pub down: Axis,
    pub across: Axis,
    /// The channels that the window reads: one group's.
    pub channels: usize,
    /// The elements between pixels: all groups' channels.
    pub pixel_stride: usize,
}

impl Window {
    /// The window of a convolution over its input.
    pub fn over_input(conv: &Conv2d) -> Self {
        let [down, across] = [0, 1].map(|axis| Axis {
            size: conv.input[axis],
            positions: conv.output[axis],
            step: conv.stride[axis],
            origin: -(conv.padding[axis] as isize),
            taps: conv.kernel[axis],
            tap_step: conv.dilation[axis],
        });
        let channels = conv.in_channels / conv.groups;
        Self { images: conv.batch, down, across, channels, pixel_stride: conv.in_channels }
    }

    #[inline(always)]
    pub fn grid(&self) -> [usize; 2] {
        [self.down.positions, self.across.positions]
    }

    pub fn rows(&self) -> usize {
        self.images * self.down.positions * self.across.positions
    }

    pub fn columns(&self) -> usize {
        self.down.taps * self.across.taps * self.channels
    }

    /// The offset of a tap's first channel. In the padding it is meaningless, and may be negative.
    #[inline(always)]
    pub fn offset(&self, at: Position, [tap_y, tap_x]: [usize; 2]) -> isize {
        let line = (at.image * self.down.size) as isize + self.down.pixel(at.y, tap_y);
        let pixel = line * self.across.size as isize + self.across.pixel(at.x, tap_x);
        pixel * self.pixel_stride as isize
    }

    /// Whether neighbouring taps across lie end to end in the image, with all their channels.
    #[inline(always)]
    pub fn taps_adjoin(&self) -> bool {
        self.across.tap_step == 1 && self.channels == self.pixel_stride
    }

    /// The same matrix with each row of taps as one, and the positions across at which that holds.
    pub fn joined(&self) -> Option<(Self, Range<usize>)> {
        let Self { across, channels, .. } = *self;
        let last = across.taps.checked_sub(1)?;
        let clear = across.positions_inside(0).start..across.positions_inside(last).end;
        let joined =
            Self { across: Axis { taps: 1, ..across }, channels: across.taps * channels, ..*self };
        self.taps_adjoin().then_some((joined, clear))
    }

    /// Cuts a range of columns wherever the tap changes.
    #[inline(always)]
    pub fn runs(&self, columns: Range<usize>) -> impl Iterator<Item = Run> {
        let (channels, taps_across) = (self.channels, self.across.taps.max(1));
        let first_tap = columns.start / channels;
        let mut next = Run {
            tap: [first_tap / taps_across, first_tap % taps_across],
            channel: columns.start % channels,
            column: columns.start,
            len: 0,
        };
        std::iter::from_fn(move || {
            let run = Run { len: (channels - next.channel).min(columns.end - next.column), ..next };
            let [y, x] = run.tap;
            next.tap = if x + 1 == taps_across { [y + 1, 0] } else { [y, x + 1] };
            (next.channel, next.column) = (0, run.column + run.len);
            (run.len > 0).then_some(run)
        })
    }
}
