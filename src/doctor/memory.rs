//! A tensor as the bytes of an allocation, with sentinels round it.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::job::Tensor;
use crate::tensor::{DType, bf16, f16};

/// Repeated, this is a NaN in every type, so a kernel that uses a sentinel spoils its result. It is
/// not the NaN that arithmetic makes.
const SENTINEL: u8 = 0xff;
/// The bytes on each side. A multiple of any alignment that a kernel looks for.
const GUARD: usize = 1024;

/// The room that a call is given.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Room {
    /// Sentinels on each side, which show a stray write on any hardware.
    Guarded,
    /// Each tensor ends its allocation, and the workspace has just the size that was asked for. A
    /// memory checker then sees a stray read, even one whose value is dropped.
    Tight,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub dtype: DType,
    /// The tensor's bytes, among the allocation's.
    pub span: Range<usize>,
    len: usize,
    words: Vec<u64>,
}

impl Block {
    /// Places a tensor `offset` bytes past an aligned address.
    pub fn new(tensor: &Tensor, offset: usize, room: Room) -> Self {
        let guard = if room == Room::Guarded { GUARD } else { 0 };
        let span = guard + offset..guard + offset + tensor.values.len() * tensor.dtype.size();
        let len = span.end + guard;
        let words = vec![u64::from_ne_bytes([SENTINEL; 8]); len.div_ceil(8)];
        let mut block = Self { dtype: tensor.dtype, span, len, words };
        match tensor.dtype {
            DType::F16 => block.fill(&tensor.values, f16::from_f32),
            DType::Bf16 => block.fill(&tensor.values, bf16::from_f32),
            DType::F64 => block.fill(&tensor.values, f64::from),
            DType::U32 => block.fill(&tensor.values, |class| class as u32),
            _ => block.fill(&tensor.values, |value| value),
        }
        block
    }

    fn fill<T: Pod>(&mut self, values: &[f32], convert: impl Fn(f32) -> T) {
        self.get_mut().iter_mut().zip(values).for_each(|(to, &from)| *to = convert(from));
    }

    /// The values of an output.
    pub fn values(&self) -> Vec<f32> {
        match self.dtype {
            DType::F16 => self.get::<f16>().iter().map(|value| value.to_f32()).collect(),
            DType::Bf16 => self.get::<bf16>().iter().map(|value| value.to_f32()).collect(),
            DType::F64 => self.get::<f64>().iter().map(|&value| value as f32).collect(),
            _ => self.get().to_vec(),
        }
    }

    pub fn get<T: Pod>(&self) -> &[T] {
        cast_slice(&self.allocation()[self.span.clone()])
    }

    pub fn get_mut<T: Pod>(&mut self) -> &mut [T] {
        let span = self.span.clone();
        cast_slice_mut(&mut self.allocation_mut()[span])
    }

    /// An output, unless it is empty.
    pub fn wanted<T: Pod>(&mut self) -> Option<&mut [T]> {
        (!self.span.is_empty()).then(|| self.get_mut())
    }

    pub fn allocation(&self) -> &[u8] {
        &cast_slice(&self.words)[..self.len]
    }

    pub fn allocation_mut(&mut self) -> &mut [u8] {
        &mut cast_slice_mut(&mut self.words)[..self.len]
    }

    /// The index, counted from the tensor's first element, of a sentinel that has changed.
    pub fn broken_sentinel(&self) -> Option<isize> {
        let mut outside = (0..self.span.start).chain(self.span.end..self.len);
        let byte = outside.find(|&byte| self.allocation()[byte] != SENTINEL)?;
        Some((byte as isize - self.span.start as isize).div_euclid(self.dtype.size() as isize))
    }
}
