//! One of a model's tensors: its name and shape in files, and where and how a rank holds it.

use std::ops::Range;

use crate::random::Random;

/// The elements that pass between host and device at once, so that no tensor is held twice.
const PIECE_LEN: usize = 1 << 18;

#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    pub name: String,
    /// As PyTorch has it. A conv's `[out, in, kh, kw]` is held as `[out, kh, kw, in]`.
    pub shape: Vec<usize>,
    /// The inputs of each of its layer's outputs.
    pub fan_in: usize,
    pub placement: Placement,
}

/// Which of a tensor's elements a rank holds, and where.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Placement {
    /// All of them, on every rank, from `offset` in a bucket.
    Whole { bucket: usize, offset: usize },
}

/// Elements that are consecutive both in PyTorch's order and in a bucket.
pub(crate) struct Piece {
    pub first: usize,
    pub bucket: usize,
    pub range: Range<usize>,
}

impl Tensor {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The pieces that this rank holds, in order. Each is whole filters.
    pub fn pieces(&self) -> impl Iterator<Item = Piece> + use<> {
        let Placement::Whole { bucket, offset } = self.placement;
        let [channels, taps] = self.filter();
        let (len, size) = (self.len(), PIECE_LEN.next_multiple_of(channels * taps));
        let piece = move |first: usize| Piece {
            first,
            bucket,
            range: offset + first..offset + len.min(first + size),
        };
        (0..len).step_by(size).map(piece)
    }

    /// PyTorch's default for conv and linear layers: uniform within `±1/√fan_in`. A value depends
    /// on the seed, the name and its index alone, so any rank can draw any piece.
    pub fn initialize(&self, seed: u64, first: usize, values: &mut [f32]) {
        let (random, bound) = (Random::new(seed, &self.name), (self.fan_in as f32).sqrt().recip());
        for (index, value) in (first as u64..).zip(values) {
            *value = (2.0 * random.unit(index) - 1.0) * bound;
        }
    }

    /// Reorders a piece from PyTorch's order to the bucket's.
    pub fn to_memory_order(&self, piece: &mut [f32]) {
        transpose_each(self.filter(), piece);
    }

    /// Reorders a piece from the bucket's order to PyTorch's.
    pub fn to_file_order(&self, piece: &mut [f32]) {
        let [channels, taps] = self.filter();
        transpose_each([taps, channels], piece);
    }

    /// The channels and taps of a conv's filter.
    fn filter(&self) -> [usize; 2] {
        match self.shape[..] {
            [_, channels, height, width] => [channels, height * width],
            _ => [1, 1],
        }
    }
}

fn transpose_each([rows, columns]: [usize; 2], matrices: &mut [f32]) {
    if rows == 1 || columns == 1 {
        return;
    }
    let mut old = vec![0.0; rows * columns];
    for matrix in matrices.chunks_exact_mut(rows * columns) {
        old.copy_from_slice(matrix);
        for (column, new_row) in matrix.chunks_exact_mut(rows).enumerate() {
            new_row
                .iter_mut()
                .zip(old[column..].iter().step_by(columns))
                .for_each(|(new, old)| *new = *old);
        }
    }
}
