//! The shape of one sample.

use std::fmt;

/// The shape of one sample, in PyTorch's order whatever the layout in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Features(usize),
    Image { channels: usize, height: usize, width: usize },
}

impl Shape {
    /// The number of elements. Model files are checked so that this cannot overflow.
    pub fn len(self) -> usize {
        match self {
            Self::Features(features) => features,
            Self::Image { channels, height, width } => channels * height * width,
        }
    }

    pub fn dims(self) -> Vec<usize> {
        match self {
            Self::Features(features) => vec![features],
            Self::Image { channels, height, width } => vec![channels, height, width],
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}", self.dims())
    }
}
