//! Each collective against a plain loop over what every rank holds.

use std::fmt::Debug;

use gradwire::comm::Reduction;
use gradwire::cuda::{Buffer, View, ViewMut};
use gradwire::tensor::{Element, bf16, f16};

use crate::ALGORITHMS;
use crate::job::Rank;

/// An element type, with the reference's arithmetic in f64.
pub trait Value: Element + PartialEq {
    fn of(value: f64) -> Self;
}

macro_rules! values {
    ($($convert:expr => $($type:ty),+;)+) => {$($(
        impl Value for $type {
            fn of(value: f64) -> Self {
                $convert(value)
            }
        }
    )+)+};
}

values! {
    |value| value as Self => f32, f64;
    |value| Self::from_f32(value as f32) => f16, bf16;
    |value| value as i64 as Self => u8, i16, i64;
}

/// Well-mixed bits that depend only on the two numbers.
pub fn noise(rank: usize, index: usize) -> u64 {
    let mixed = ((rank as u64 + 1) << 40 | index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 24
}

/// An integer that every type holds. Sums of them are exact in f32, but not in bf16, so a partial
/// sum that is rounded shows.
pub fn term(rank: usize, index: usize) -> f64 {
    (noise(rank, index) % 256) as f64
}

fn terms<T: Value>(rank: usize, indices: std::ops::Range<usize>) -> Vec<T> {
    indices.map(|index| T::of(term(rank, index))).collect()
}

fn reduced<T: Value>(size: usize, reduction: Reduction, indices: std::ops::Range<usize>) -> Vec<T> {
    let divisor = if reduction == Reduction::Average { size as f64 } else { 1.0 };
    indices.map(|at| T::of((0..size).map(|rank| term(rank, at)).sum::<f64>() / divisor)).collect()
}

/// Values on the GPU between sentinels. They are aligned on rank 0, and differently on the others.
pub struct Array<T: Value> {
    buffer: Buffer<T>,
    start: usize,
    len: usize,
}

impl<T: Value> Array<T> {
    const SENTINEL: f64 = 77.0;
    const MARGIN: usize = 16;

    pub fn new(rank: &mut Rank, values: &[T]) -> Self {
        let (start, len) = (Self::MARGIN + rank.comm.rank() % 3, values.len());
        let mut all = vec![T::of(Self::SENTINEL); start + len + Self::MARGIN];
        all[start..start + len].copy_from_slice(values);
        let mut buffer = rank.device.zeros(all.len()).unwrap();
        rank.stream.upload(&all, buffer.view_mut()).unwrap();
        Self { buffer, start, len }
    }

    fn blank(rank: &mut Rank, len: usize) -> Self {
        Self::new(rank, &vec![T::of(55.0); len])
    }

    pub fn view(&self) -> View<'_, T> {
        self.buffer.view().slice(self.start..self.start + self.len).unwrap()
    }

    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        self.buffer.view_mut().slice(self.start..self.start + self.len).unwrap()
    }

    #[track_caller]
    pub fn read(&self, rank: &mut Rank) -> Vec<T> {
        let mut all = vec![T::of(0.0); self.buffer.len()];
        rank.stream.download(self.buffer.view(), &mut all).unwrap();
        let values = all.drain(self.start..self.start + self.len).collect();
        assert!(all.iter().all(|&margin| margin == T::of(Self::SENTINEL)), "a margin was written");
        values
    }

    #[track_caller]
    pub fn check(&self, rank: &mut Rank, expected: &[T], case: impl Debug) {
        let values = self.read(rank);
        let same =
            bytemuck::cast_slice::<T, u8>(&values) == bytemuck::cast_slice::<T, u8>(expected);
        let wrong = || values.iter().zip(expected).enumerate().find(|(_, (got, want))| got != want);
        assert!(same, "{:?}, {} {case:?}: {:?}", rank.comm, T::DTYPE, wrong());
    }
}

/// Each algorithm's sum or average. They take turns by length, so that both meet every size.
pub fn all_reduce<T: Value>(rank: &mut Rank, len: usize) {
    for (index, algorithm) in ALGORITHMS.into_iter().enumerate() {
        let reduction =
            [Reduction::Sum, Reduction::Average][(index + len + size_of::<T>() / 4) % 2];
        let mut data = Array::<T>::new(rank, &terms(rank.comm.rank(), 0..len));
        rank.comm.set_algorithm(algorithm);
        rank.comm.on(&mut rank.stream).all_reduce(data.view_mut(), reduction).unwrap();
        let expected = reduced(rank.comm.size(), reduction, 0..len);
        data.check(rank, &expected, (algorithm, reduction, len));
    }
}

/// Uneven shares of up to `len`, with an empty one from three ranks on.
fn shares(size: usize, len: usize, turn: usize) -> Vec<usize> {
    (0..size).map(|rank| [len, len / 3, 0, len / 2][(rank + turn) % 4]).collect()
}

pub fn reduce_scatter<T: Value>(rank: &mut Rank, len: usize) {
    let (own, size) = (rank.comm.rank(), rank.comm.size());
    let (counts, reduction) = (shares(size, len, 0), [Reduction::Average, Reduction::Sum][len % 2]);
    let values = terms::<T>(own, 0..counts.iter().sum());
    let (input, mut output) = (Array::new(rank, &values), Array::blank(rank, counts[own]));
    let mut calls = rank.comm.on(&mut rank.stream);
    calls.reduce_scatter(input.view(), output.view_mut(), &counts, reduction).unwrap();
    let start = counts[..own].iter().sum();
    let expected = reduced(size, reduction, start..start + counts[own]);
    output.check(rank, &expected, ("reduce_scatter", len));
    input.check(rank, &values, ("reduce_scatter's input", len));
}

/// The collectives that only move data.
pub fn moves<T: Value>(rank: &mut Rank, len: usize) {
    let (own, size) = (rank.comm.rank(), rank.comm.size());
    let counts = shares(size, len, 0);
    let expected: Vec<T> = (0..size).flat_map(|from| terms(from, 0..counts[from])).collect();
    let input = Array::<T>::new(rank, &terms(own, 0..counts[own]));
    let mut output = Array::blank(rank, expected.len());
    rank.comm.on(&mut rank.stream).all_gather(input.view(), output.view_mut(), &counts).unwrap();
    output.check(rank, &expected, ("all_gather", len));

    // Ranks differ in their longest message, so they launch different grids.
    let sent = |from: usize| shares(size, len / (1 + from % 3 * 5), from);
    let message = |from: usize, to: usize| terms::<T>(from * size + to, 0..sent(from)[to]);
    let received: Vec<_> = (0..size).map(|from| sent(from)[own]).collect();
    let expected: Vec<T> = (0..size).flat_map(|from| message(from, own)).collect();
    let input = Array::new(rank, &(0..size).flat_map(|to| message(own, to)).collect::<Vec<_>>());
    let mut output = Array::blank(rank, expected.len());
    let mut calls = rank.comm.on(&mut rank.stream);
    calls.all_to_all(input.view(), output.view_mut(), &sent(own), &received).unwrap();
    output.check(rank, &expected, ("all_to_all", len));

    let root = (len + 1) % size;
    let mut data = Array::<T>::new(rank, &terms(own, 0..len));
    rank.comm.on(&mut rank.stream).broadcast(data.view_mut(), root).unwrap();
    data.check(rank, &terms(root, 0..len), ("broadcast", len));
}

/// Every collective in every type that it treats apart.
pub fn everything(rank: &mut Rank, len: usize) {
    all_reduce::<f32>(rank, len);
    all_reduce::<f16>(rank, len);
    all_reduce::<bf16>(rank, len);
    all_reduce::<f64>(rank, len);
    reduce_scatter::<f32>(rank, len);
    reduce_scatter::<f16>(rank, len);
    reduce_scatter::<bf16>(rank, len);
    moves::<u8>(rank, len);
    moves::<i64>(rank, len);
}

/// Sums that depend on their order have the same bits on every rank, and are right up to rounding.
pub fn same_bits(rank: &mut Rank, len: usize) {
    let (own, size) = (rank.comm.rank(), rank.comm.size());
    let value = |rank: usize, at: usize| match at % 5 {
        0 => [1e8, -1e8, 1.0][(rank + at) % 3],
        _ => (noise(rank, at) % (1 << 24)) as f32 / 4096.0 - 2048.0,
    };
    for algorithm in ALGORITHMS {
        let mut data = Array::new(rank, &(0..len).map(|at| value(own, at)).collect::<Vec<f32>>());
        rank.comm.set_algorithm(algorithm);
        rank.comm.on(&mut rank.stream).all_reduce(data.view_mut(), Reduction::Sum).unwrap();
        let mut first = data.read(rank);
        rank.comm.broadcast(&mut first, 0).unwrap();
        data.check(rank, &first, (algorithm, "rank 0's bits"));
        for (at, &sum) in first.iter().enumerate() {
            let terms = (0..size).map(|rank| f64::from(value(rank, at)));
            let bound = terms.clone().map(f64::abs).sum::<f64>() * size as f64 / f64::from(1 << 24);
            assert!((f64::from(sum) - terms.sum::<f64>()).abs() <= bound, "{algorithm} at {at}");
        }
    }
}

/// Queues `calls` of every kind without waiting, so that each meets the last one's slots and counters.
pub fn back_to_back(rank: &mut Rank, calls: usize) {
    const BATCH: usize = 100;
    let (own, size) = (rank.comm.rank(), rank.comm.size());
    for batch in (0..calls).step_by(BATCH) {
        // Now and then a call is long enough for a second block.
        let len = |call| if call % 37 == 0 { 5003 } else { 1 + noise(9, call) as usize % 40 };
        let mut places = Vec::new();
        for call in batch..batch + BATCH {
            let start = places.last().map_or(batch, |last: &std::ops::Range<usize>| last.end);
            places.push(start..start + len(call));
        }
        let mut data = Array::<f32>::new(rank, &terms(own, batch..places[BATCH - 1].end));
        let mut expected = Vec::new();
        for (call, place) in (batch..).zip(places) {
            let part = data.view_mut().slice(place.start - batch..place.end - batch).unwrap();
            let (choice, root) = (noise(8, call) as usize % 4, call % size);
            if let Some(&algorithm) = ALGORITHMS.get(choice) {
                rank.comm.set_algorithm(algorithm);
                rank.comm.on(&mut rank.stream).all_reduce(part, Reduction::Sum).unwrap();
                expected.extend(reduced::<f32>(size, Reduction::Sum, place));
            } else {
                rank.comm.on(&mut rank.stream).broadcast(part, root).unwrap();
                expected.extend(terms::<f32>(root, place));
            }
        }
        data.check(rank, &expected, ("calls from", batch));
    }
}
