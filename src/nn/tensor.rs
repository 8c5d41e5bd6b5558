//! One of a model's tensors: its name and shape in files, and where and how a rank holds it.

use std::ops::Range;

use crate::ops::Slices;
use crate::random::Random;

/// The elements that pass between host and device at once, so that no tensor is held twice.
const PIECE_LEN: usize = 1 << 18;

#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    pub name: String,
    /// As PyTorch has it. A conv's `[out, in, kh, kw]` is held as `[out, kh, kw, in]`.
    pub shape: Vec<usize>,
    pub role: Role,
    pub placement: Placement,
}

/// What a tensor is to its layer, which decides how it starts and whether it is trained.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// The weight or bias of a conv or linear layer, each of whose outputs has this many inputs.
    Product {
        fan_in: usize,
    },
    /// Batch norm's weight.
    Scale,
    /// Batch norm's bias.
    Shift,
    RunningMean,
    RunningVariance,
}

/// Which of a tensor's elements a rank holds, and where.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Placement {
    pub bucket: usize,
    pub offset: usize,
    /// Taken as rows of this width, the tensor is cut into a slice of columns for each rank.
    /// Without that, every rank holds it whole.
    pub slices: Option<Slices>,
    pub rank: usize,
}

/// Elements that are consecutive in PyTorch's order.
pub(crate) struct Piece {
    pub all: Range<usize>,
    /// Where those that this rank holds lie in the tensor's bucket.
    pub held: Range<usize>,
}

impl Tensor {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// A linear layer's weight.
    pub fn is_matrix(&self) -> bool {
        self.shape.len() == 2
    }

    /// Running statistics are not, and have no gradient or optimizer state.
    pub fn is_trained(&self) -> bool {
        !matches!(self.role, Role::RunningMean | Role::RunningVariance)
    }

    pub fn is_whole(&self) -> bool {
        self.placement.slices.is_none()
    }

    /// The same cut on every rank, in order. Each piece is whole filters.
    pub fn pieces(&self) -> impl Iterator<Item = Piece> + use<> {
        let [channels, taps] = self.filter();
        let (len, size) = (self.len(), PIECE_LEN.next_multiple_of(channels * taps));
        let (offset, (width, own)) = (self.placement.offset, self.columns(self.placement.rank));
        let place = move |index: usize| {
            offset + index / width * own.len() + (index % width).clamp(own.start, own.end)
                - own.start
        };
        (0..len).step_by(size).map(move |first| {
            let all = first..len.min(first + size);
            Piece { held: place(all.start)..place(all.end), all }
        })
    }

    /// The runs of a piece that `rank` holds, in PyTorch's order. It holds them end to end.
    pub fn runs(&self, piece: &Piece, rank: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let ((width, own), Range { start, end }) = (self.columns(rank), piece.all.clone());
        let run = move |row: usize| {
            (row * width + own.start).max(start)..(row * width + own.end).min(end)
        };
        (start / width..end.div_ceil(width)).map(run).filter(|run| !run.is_empty())
    }

    /// The width of a row, and the columns that `rank` holds.
    fn columns(&self, rank: usize) -> (usize, Range<usize>) {
        match self.placement.slices {
            Some(slices) => (slices.width, slices.of(rank)),
            None => (self.len(), 0..self.len()),
        }
    }

    /// PyTorch's defaults, which for conv and linear layers are uniform within `±1/√fan_in`. A value
    /// depends on the seed, the name and its index alone, so any rank can draw any piece.
    pub fn initialize(&self, seed: u64, first: usize, values: &mut [f32]) {
        let fan_in = match self.role {
            Role::Product { fan_in } => fan_in,
            Role::Scale | Role::RunningVariance => return values.fill(1.0),
            Role::Shift | Role::RunningMean => return values.fill(0.0),
        };
        let (random, bound) = (Random::new(seed, &self.name), (fan_in as f32).sqrt().recip());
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_cover_a_tensor_once_and_fill_their_buckets_in_order() {
        // Rows shorter and longer than a piece, and a rank with no columns.
        for (rows, width, ranks) in [(700, 1001, 3), (2, PIECE_LEN + 5, 2), (3, 4, 5)] {
            let (slices, mut owners) = (Slices::new(width, ranks), vec![None; rows * width]);
            for rank in 0..ranks {
                let placement = Placement { bucket: 0, offset: 16, slices: Some(slices), rank };
                let (shape, role) = (vec![rows, width], Role::Product { fan_in: width });
                let tensor = Tensor { name: String::new(), shape, role, placement };
                let mut next = 16;
                for piece in tensor.pieces() {
                    assert_eq!(piece.held.start, next);
                    for index in tensor.runs(&piece, rank).flatten() {
                        assert_eq!(owners[index].replace(rank), None);
                        next += 1;
                    }
                    assert_eq!(piece.held.end, next);
                }
            }
            let expected = (0..rows * width).map(|index| Some(index % width / slices.len));
            assert!(owners.into_iter().eq(expected));
        }
    }
}
