//! How the kernels of batch norm and the pools reach their operands.

use super::call::Call;
use super::params::Access;
use super::tensor::{CHUNK_BYTES, Format};
use super::{View, ViewMut};
use crate::Result;
use crate::tensor::{Element, Float};

impl Access {
    /// For tensors of `T` at these addresses, of which any may be 0.
    pub fn of<T: Float>(channels: usize, addresses: &[u64]) -> Self {
        let format = Format::of::<T>();
        let aligned = addresses.iter().all(|address| address.is_multiple_of(CHUNK_BYTES as u64));
        Self { format: format as u32, wide: (aligned && format.fills_chunks(&[channels])).into() }
    }

    /// The channels that a thread takes.
    pub fn channels(self) -> usize {
        match self.wide {
            0 => 1,
            _ if self.format == Format::F32 as u32 => CHUNK_BYTES / Format::F32.bytes(),
            _ => CHUNK_BYTES / Format::F16.bytes(),
        }
    }
}

impl Call<'_> {
    /// The address of an input, or 0 for none.
    pub fn optional_input<T: Element>(&mut self, view: Option<View<'_, T>>) -> Result<u64> {
        view.map_or(Ok(0), |view| self.stream.input(view))
    }

    /// The address of an output, or 0 for none.
    pub fn optional_output<T: Element>(&mut self, view: Option<&ViewMut<'_, T>>) -> Result<u64> {
        view.map_or(Ok(0), |view| self.stream.output(view))
    }
}
