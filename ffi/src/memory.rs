//! The caller's arrays as operands: slices on the host, and views on a GPU.

use gradwire::Result;
use gradwire::ops::{Gradients, Normalized, Parameters};
use gradwire::tensor::{Element, Float};

use crate::call::Call;
use crate::operand::{dtype_of, gw_gradients, gw_input, gw_output, gw_parameters};

#[cfg(feature = "cuda")]
pub(crate) use self::on_gpu::OnGpu;

/// Where one call's operands lie.
pub(crate) trait Memory {
    type In<'a, T: Element>
    where
        Self: 'a;
    type Out<'a, T: Element>
    where
        Self: 'a;

    fn input<T: Element>(&self, name: &'static str, it: gw_input) -> Result<Self::In<'_, T>>;

    fn output<T: Element>(&self, name: &'static str, it: gw_output) -> Result<Self::Out<'_, T>>;

    fn parameters(&self, it: gw_parameters) -> Result<Parameters<Self::In<'_, f32>>>;

    fn gradients(&self, it: gw_gradients) -> Result<Gradients<Self::Out<'_, f32>>>;

    fn normalized<T: Float>(
        &self,
        x: gw_input,
        parameters: gw_parameters,
        statistics: gw_input,
    ) -> Result<Normalized<Self::In<'_, T>, Self::In<'_, f32>>>;

    fn optional_input<T: Element>(
        &self,
        name: &'static str,
        it: gw_input,
    ) -> Result<Option<Self::In<'_, T>>> {
        it.is_given().then(|| self.input(name, it)).transpose()
    }

    fn optional_output<T: Element>(
        &self,
        name: &'static str,
        it: gw_output,
    ) -> Result<Option<Self::Out<'_, T>>> {
        it.is_given().then(|| self.output(name, it)).transpose()
    }

    fn optional_gradients(
        &self,
        it: gw_gradients,
    ) -> Result<Option<Gradients<Self::Out<'_, f32>>>> {
        (it.weight.is_given() || it.bias.is_given()).then(|| self.gradients(it)).transpose()
    }
}

/// The groups of operands, whose constructors differ only in name between the memories.
macro_rules! groups {
    ($new:ident, |$x:ident, $parameters:ident, $statistics:ident| $normalized:expr) => {
        fn parameters(&self, it: gw_parameters) -> Result<Parameters<Self::In<'_, f32>>> {
            let weight = Parameters::$new(self.input::<f32>("the weight", it.weight)?);
            let bias = self.optional_input::<f32>("the bias", it.bias)?;
            Ok(bias.into_iter().fold(weight, |weight, bias| weight.with_bias(bias)))
        }

        fn gradients(&self, it: gw_gradients) -> Result<Gradients<Self::Out<'_, f32>>> {
            let weight = Gradients::$new(self.output::<f32>("the weight's gradient", it.weight)?);
            let bias = self.optional_output::<f32>("the bias's gradient", it.bias)?;
            let both = bias.into_iter().fold(weight, |weight, bias| weight.with_bias(bias));
            Ok(both.accumulate(it.accumulate != 0))
        }

        fn normalized<T: Float>(
            &self,
            x: gw_input,
            parameters: gw_parameters,
            statistics: gw_input,
        ) -> Result<Normalized<Self::In<'_, T>, Self::In<'_, f32>>> {
            let ($x, $parameters) = (self.input::<T>("x", x)?, self.parameters(parameters)?);
            let $statistics = self.input::<f32>("statistics", statistics)?;
            Ok($normalized)
        }
    };
}

/// Checks an operand, and gives its address.
fn claim<T: Element>(
    call: &Call,
    name: &'static str,
    it: gw_input,
    writes: bool,
) -> Result<*mut T> {
    let dtype = dtype_of(name, it.dtype)?;
    ensure!(dtype == T::DTYPE, "{name} is {dtype}, but must be {} here", T::DTYPE);
    call.claim(name, it.data.cast::<T>(), it.len, writes)?;
    Ok(if it.len == 0 { std::ptr::dangling_mut() } else { it.data.cast_mut().cast() })
}

pub(crate) struct OnHost<'c>(pub &'c Call);

impl Memory for OnHost<'_> {
    type In<'a, T: Element>
        = &'a [T]
    where
        Self: 'a;
    type Out<'a, T: Element>
        = &'a mut [T]
    where
        Self: 'a;

    fn input<T: Element>(&self, name: &'static str, it: gw_input) -> Result<&[T]> {
        let data = claim(self.0, name, it, false)?;
        // SAFETY: it is the caller's for this call, and no operand that is written overlaps it.
        Ok(unsafe { std::slice::from_raw_parts(data, it.len) })
    }

    #[allow(clippy::mut_from_ref)]
    fn output<T: Element>(&self, name: &'static str, it: gw_output) -> Result<&mut [T]> {
        let data = claim(self.0, name, it.as_input(), true)?;
        // SAFETY: it is the caller's for this call, and no other operand overlaps it.
        Ok(unsafe { std::slice::from_raw_parts_mut(data, it.len) })
    }

    groups!(new, |x, parameters, statistics| Normalized::new(x, parameters, statistics));
}

#[cfg(feature = "cuda")]
mod on_gpu {
    use std::any::Any;
    use std::cell::RefCell;
    use std::ptr::NonNull;

    use gradwire::cuda::{Buffer, Device, View, ViewMut};

    use super::*;

    pub(crate) struct OnGpu<'c> {
        call: &'c Call,
        device: Device,
        /// The buffers that views borrow, each from a `Box`.
        adopted: RefCell<Vec<NonNull<dyn Any>>>,
    }

    impl<'c> OnGpu<'c> {
        pub fn new(call: &'c Call, device: &Device) -> Self {
            Self { call, device: device.clone(), adopted: RefCell::default() }
        }

        #[allow(clippy::mut_from_ref)]
        fn adopt<T: Element>(&self, data: *mut T, len: usize) -> Result<&mut Buffer<T>> {
            let address = if len == 0 { 0 } else { data.addr() as u64 };
            // SAFETY: the caller keeps its memory until the stream is done with it.
            let buffer = unsafe { Buffer::<T>::from_raw(&self.device, address, len) }?;
            let mut buffer = NonNull::from(Box::leak(Box::new(buffer)));
            self.adopted.borrow_mut().push(buffer);
            // SAFETY: the list only touches it when `self` is dropped.
            Ok(unsafe { buffer.as_mut() })
        }
    }

    impl Drop for OnGpu<'_> {
        fn drop(&mut self) {
            for buffer in self.adopted.take() {
                // SAFETY: `adopt` leaked it, and its view borrowed `self`.
                drop(unsafe { Box::from_raw(buffer.as_ptr()) });
            }
        }
    }

    impl Memory for OnGpu<'_> {
        type In<'a, T: Element>
            = View<'a, T>
        where
            Self: 'a;
        type Out<'a, T: Element>
            = ViewMut<'a, T>
        where
            Self: 'a;

        fn input<T: Element>(&self, name: &'static str, it: gw_input) -> Result<View<'_, T>> {
            Ok(self.adopt(claim(self.call, name, it, false)?, it.len)?.view())
        }

        fn output<T: Element>(&self, name: &'static str, it: gw_output) -> Result<ViewMut<'_, T>> {
            Ok(self.adopt(claim(self.call, name, it.as_input(), true)?, it.len)?.view_mut())
        }

        groups!(from, |x, parameters, statistics| Normalized::from((x, parameters, statistics)));
    }
}
