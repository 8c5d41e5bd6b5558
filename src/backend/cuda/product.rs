//! What the launchers of the tiled product share: its tiles, and how blocks divide it.

use std::fmt;

use super::call::Call;
use super::params::{Product, TILE_DEPTH_BYTES, TILE_NARROW, TILE_WIDE};
use super::split_sum::Work;
use super::tensor::{Format, Tensor};
use super::tiles::{Choice, rate};

/// From this size on, a half-empty wide tile wastes less than narrow tiles would.
const ALWAYS_WIDE: usize = 512;

/// How one kernel's blocks divide a batch of products.
#[derive(Clone, Copy)]
pub struct Tiling {
    /// `[m, n, k]`, each under 2^31.
    pub sizes: [usize; 3],
    pub batch: usize,
    /// A block's rows and columns, and the depth of one trip of its loop.
    pub tile: [u32; 3],
    /// The blocks that a multiprocessor runs at once.
    pub resident: usize,
}

impl Tiling {
    fn counts(&self) -> [usize; 3] {
        [0, 1, 2].map(|axis| self.sizes[axis].div_ceil(self.tile[axis] as usize))
    }

    pub fn work(&self) -> Work {
        let [down, across, steps] = self.counts();
        Work { blocks: self.batch * down * across, steps, resident: self.resident }
    }

    pub fn blocks(&self, splits: usize) -> usize {
        self.work().blocks * splits
    }

    pub fn param(&self, splits: usize) -> Product {
        let [m, n, k] = self.sizes.map(|size| size as u32);
        let [tiles_down, tiles_across, _] = self.counts().map(|count| count as u32);
        Product { m, n, k, tiles_down, tiles_across, splits: splits as u32 }
    }
}

/// One of an operation's tiled kernels. It displays as its part of the kernel's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// Pipelined, with a square tile.
    Wide(Format),
    /// Pipelined, with a tile of half as many channels.
    Narrow(Format),
    /// Pipelined, with a square tile of half the side.
    Small(Format),
    /// For any alignment.
    Elements,
}

impl Kernel {
    /// The kernel of large tiles that suits this many channels.
    pub fn for_channels(precision: Format, channels: usize) -> Self {
        let last_is_narrow = (1..=TILE_NARROW as usize).contains(&(channels % TILE_WIDE as usize));
        if last_is_narrow && channels < ALWAYS_WIDE {
            Self::Narrow(precision)
        } else {
            Self::Wide(precision)
        }
    }

    /// `narrow` and `elements` are those kernels' rows and columns.
    pub fn tiling(self, sizes: [usize; 3], batch: usize, [narrow, elements]: Sides) -> Tiling {
        let ([rows, columns], format) = match self {
            Self::Wide(format) => ([TILE_WIDE; 2], format),
            Self::Narrow(format) => (narrow, format),
            Self::Small(format) => ([TILE_NARROW; 2], format),
            Self::Elements => (elements, Format::F32),
        };
        // Registers allow two blocks with large tiles, and four with small ones.
        let resident = if rows.max(columns) == TILE_WIDE { 2 } else { 4 };
        let tile = [rows, columns, TILE_DEPTH_BYTES / format.bytes() as u32];
        Tiling { sizes, batch, tile, resident }
    }
}

/// The rows and columns of an operation's narrow tile, and of its tile for any alignment.
pub type Sides = [[u32; 2]; 2];

impl fmt::Display for Kernel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Wide(format) => write!(formatter, "{}_wide", format.name()),
            Self::Narrow(format) => write!(formatter, "{}_narrow", format.name()),
            Self::Small(format) => write!(formatter, "{}_small", format.name()),
            Self::Elements => formatter.write_str("elements"),
        }
    }
}

impl Call<'_> {
    /// Divides a batch of products for this kernel or, if it is pipelined and they suit the shape
    /// better, for small tiles.
    pub fn divide(
        &self,
        kernel: Kernel,
        (sizes, batch): ([usize; 3], usize),
        sides: Sides,
        output_len: usize,
    ) -> Choice<Kernel> {
        let kernels = [kernel, Kernel::Small(self.precision)];
        let kernels = kernels.map(|kernel| (kernel, kernel.tiling(sizes, batch, sides)));
        match kernel {
            Kernel::Elements => self.filling(kernels[0], output_len),
            _ => self.choose(kernels, rate(self.precision), output_len),
        }
    }

    /// Whether the pipelined kernels can copy these operands, whose contiguous runs and strides are
    /// `counts`. One that must be [narrowed](Self::narrowed) first will be aligned then.
    pub fn can_pipeline(&self, operands: [Tensor; 2], counts: &[usize]) -> bool {
        self.precision.fills_chunks(counts)
            && operands.iter().all(|&it| it.starts_on_chunk() || self.is_too_wide(it))
    }

    pub fn is_too_wide(&self, operand: Tensor) -> bool {
        operand.format.bytes() > self.precision.bytes()
    }
}
