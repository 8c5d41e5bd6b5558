//! Seeded data for a case, and the reference's answers for it.

use super::job::{Arithmetic, Call, Tensor};
use super::judge::Machine;
use super::memory::{Block, Room};
use crate::random::Random;
use crate::tensor::DType;
use crate::{Cpu, Result};

pub struct Maker<'a> {
    pub arithmetic: Arithmetic,
    /// Whether values are quarters. Their products are sixteenths, so sums of up to 2²⁰ of them are
    /// exact in any order, whether the hardware rounds or truncates.
    pub exact: bool,
    random: Random,
    reference: &'a mut Cpu<'static>,
}

impl<'a> Maker<'a> {
    pub fn new(
        case: &str,
        arithmetic: Arithmetic,
        exact: bool,
        reference: &'a mut Cpu<'static>,
    ) -> Self {
        Self { arithmetic, exact, random: Random::new(0, case), reference }
    }

    /// A sequence that nothing has drawn from.
    pub fn fresh(&mut self) -> Random {
        self.random = self.random.fork(0);
        self.random.fork(1)
    }

    /// Values from −1 to 1, whose signs are independent.
    pub fn values(&mut self, len: usize) -> impl Iterator<Item = f32> + use<> {
        let (random, exact) = (self.fresh(), self.exact);
        (0..len as u64).map(move |at| match exact {
            true => random.below(at, 9) as f32 / 4.0 - 1.0,
            false => 2.0 * random.unit(at) - 1.0,
        })
    }

    /// An activation or its gradient, in the subject's type.
    pub fn activation(&mut self, name: &'static str, len: usize) -> Tensor {
        Tensor::new(name, self.arithmetic.dtype, self.values(len))
    }

    /// A weight or the like, which is always `f32`.
    pub fn parameter(&mut self, name: &'static str, len: usize) -> Tensor {
        Tensor::new(name, DType::F32, self.values(len))
    }

    /// An output in the subject's type.
    pub fn result(&self, name: &'static str, len: usize) -> Tensor {
        Tensor::poisoned(name, self.arithmetic.dtype, len)
    }

    /// A parameter's gradient, before a call that adds to it or replaces it.
    pub fn gradient(&mut self, name: &'static str, len: usize, accumulate: bool) -> Tensor {
        if accumulate { self.parameter(name, len) } else { Tensor::poisoned(name, DType::F32, len) }
    }

    /// An operand as the subject's products see it.
    pub fn factor(&self, tensor: &Tensor) -> Tensor {
        tensor.map(|value| self.arithmetic.factor(value))
    }

    /// The outputs of the reference's `f32` kernel.
    pub fn answer(
        &mut self,
        call: Call,
        inputs: &[Tensor],
        outputs: &[Tensor],
    ) -> Result<Vec<Vec<f32>>> {
        let [inputs, mut outputs] = [inputs, outputs].map(|tensors| {
            let block = |tensor: &Tensor| Block::new(&tensor.widened(), 0, Room::Tight);
            tensors.iter().map(block).collect::<Vec<_>>()
        });
        self.reference.run(&call, &inputs, &mut outputs, Room::Guarded)?;
        Ok(outputs.iter().map(Block::values).collect())
    }
}
