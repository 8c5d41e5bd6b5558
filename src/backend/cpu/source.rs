//! Where an operand's elements lie, and what they count as.

use std::marker::PhantomData;

use super::vector::{Vector, prefetch};
use crate::tensor::Float;

/// Whether a type has fewer bits than the `f32` in which kernels compute.
pub const fn is_narrow<T: Float>() -> bool {
    size_of::<T>() < size_of::<f32>()
}

/// A pointer to `W`s that count as `T`s. The two differ for weights, which are rounded on use.
#[derive(Clone, Copy)]
pub struct Source<W, T = W>(*const W, PhantomData<T>);

impl<W: Float, T: Float> Source<W, T> {
    #[inline(always)]
    pub fn new(first: *const W) -> Self {
        Self(first, PhantomData)
    }

    #[inline(always)]
    pub fn address(self) -> *const W {
        self.0
    }

    /// So many elements on. The result need not be valid until it is read.
    #[inline(always)]
    pub fn add(self, count: usize) -> Self {
        Self::new(self.0.wrapping_add(count))
    }

    #[inline(always)]
    pub fn offset(self, count: isize) -> Self {
        Self::new(self.0.wrapping_offset(count))
    }

    #[inline(always)]
    pub fn prefetch(self) {
        prefetch(self.0);
    }

    /// # Safety
    ///
    /// The element is valid.
    #[inline(always)]
    pub unsafe fn get(self) -> f32 {
        // SAFETY: as the caller promises.
        let value = unsafe { *self.0 }.to_f32();
        if const { size_of::<W>() > size_of::<T>() } { T::from_f32(value).to_f32() } else { value }
    }

    /// # Safety
    ///
    /// As for [`Vector::load_up_to`].
    #[inline(always)]
    pub unsafe fn load<V: Vector>(self, left: usize) -> V {
        // SAFETY: as the caller promises.
        unsafe {
            let values = V::load_up_to(self.0, left);
            if const { size_of::<W>() > size_of::<T>() } { values.rounded::<T>() } else { values }
        }
    }
}

impl<T: Float> Source<T> {
    /// Elements that count as what they are.
    #[inline(always)]
    pub fn exact(first: *const T) -> Self {
        Self::new(first)
    }
}

/// The start of some workspace, as `len` elements of a type that is no wider than `f32`.
pub fn room_for<T: Float>(workspace: &mut [f32], len: usize) -> &mut [T] {
    &mut bytemuck::cast_slice_mut(workspace)[..len]
}
