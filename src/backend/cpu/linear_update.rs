//! `dX = dZ · W`, and an optimizer's step for the gradient `dZᵀ · X`, which is never stored whole.
//!
//! With few rows, one pass over the weights does both (`linear_update_thin`). With many, dX is a
//! product, and the gradient is another that ends in the step (`product::update`). Either way each
//! gradient is a chain of multiply-adds down the rows, in blocks that only their number decides.

use super::column_sums::BAND;
use super::linear::product;
use super::linear_update_thin::{self, Pass};
use super::optimizer::{AHEAD, Step, Sweep, Target};
use super::pool::{blocks, share};
use super::product::{Lhs, Rhs};
use super::vector::MAX_LANES;
use super::{Cpu, Engine};
use crate::Result;
use crate::backend::checks;
use crate::ops::{Factors, LinearUpdate, Trainable};
use crate::tensor::Float;

impl Cpu<'_> {
    /// A linear layer's backward pass and its update at once, with no weight gradient in memory.
    ///
    /// It takes step number `step`, counted from 1, at the learning rate `lr`. `dx`, if wanted, comes
    /// from the weights as they were before. AVX2 and AVX-512 give the same new weights.
    ///
    /// ```
    /// use gradwire::Cpu;
    /// use gradwire::ops::{Factors, LinearUpdate, Optimizer, Sgd, Trainable};
    ///
    /// let op = LinearUpdate::new(1, 2, 1, Optimizer::sgd(Sgd::default())?)?;
    /// let (x, dz, mut weight, mut dx) = ([1.0, 2.0], [4.0], [3.0, 5.0], [0.0; 2]);
    /// let layer = Trainable::new(&mut weight[..], &mut []);
    /// Cpu::new(1)?.linear_update(&op, 1, 0.25, Factors::new(&x, &dz), layer, Some(&mut dx))?;
    /// assert_eq!((dx, weight), ([12.0, 20.0], [2.0, 3.0]));
    /// # Ok::<(), gradwire::Error>(())
    /// ```
    pub fn linear_update(
        &mut self,
        op: &LinearUpdate,
        step: u64,
        lr: f64,
        factors: Factors<&[f32]>,
        layer: Trainable<&mut [f32]>,
        dx: Option<&mut [f32]>,
    ) -> Result<()> {
        self.linear_update_as(op, step, lr, factors, layer, dx)
    }

    pub(crate) fn linear_update_as<T: Float, U: Float>(
        &mut self,
        op: &LinearUpdate,
        step: u64,
        lr: f64,
        factors: Factors<&[T]>,
        layer: Trainable<&mut [f32]>,
        dx: Option<&mut [U]>,
    ) -> Result<()> {
        checks::linear_update(op, factors, &layer, dx.as_ref().map(|dx| dx.len()))?;
        let step = Step::new("linear_update", &op.optimizer, step, lr)?;
        let LinearUpdate { rows, in_features: ins, out_features: outs, .. } = *op;
        let (Factors { x, dz }, Trainable { weight, state, bias }) = (factors, layer);
        let dx = dx.unwrap_or_default();
        let (engine, scratch, _) = self.prepare(0)?;

        if linear_update_thin::suits(op) {
            let target = Target::new(step, weight, state);
            // SAFETY: every slice has the length that `op` gives it, as checked.
            unsafe { Pass::new(op, factors, target, dx.len()).run(engine, dx, scratch) };
        } else {
            let (a, b) = ((&dz[op.dx_first * outs..], Lhs::Rows(outs)), (&*weight, Rhs::Rows(ins)));
            // SAFETY: dZ has dX's rows, which may be none, and W is [outs, ins], as checked.
            unsafe { engine.multiply(&product([dx.len() / ins, ins, outs], a, b, dx), scratch) };
            let (a, b) = ((dz, Lhs::Columns(outs)), (x, Rhs::Rows(ins)));
            let (gradient, target) =
                (product([outs, ins, rows], a, b, &mut []), Target::new(step, weight, state));
            // SAFETY: dZ is [rows, outs], X is [rows, ins] and W is [outs, ins], as checked.
            unsafe { gradient.update(engine, &target, scratch) };
        }
        if let Some([bias, state]) = bias {
            // SAFETY: the bias has `outs` elements, with their state, as checked.
            unsafe { update_bias(engine, dz, outs, &Target::new(step, bias, state)) };
        }
        Ok(())
    }

    /// The workspace that [`Self::linear_update`] needs, in elements. It does not grow with the layer.
    pub fn linear_update_workspace(&self, _op: &LinearUpdate) -> usize {
        self.workspace_len(0)
    }
}

/// Threads share the columns of dZ and not its rows, so their number does not change the sums.
///
/// # Safety
///
/// The target has `outs` weights.
unsafe fn update_bias(engine: &Engine, dz: &[impl Float], outs: usize, target: &Target) {
    let parts = engine.stream_parts(dz.len() + 2 * outs).min(outs.div_ceil(MAX_LANES));
    engine.pool.run(parts, &|part| {
        let [mut total, mut block] = [[0.0; BAND]; 2];
        for band in blocks(share(outs, MAX_LANES, parts, part), BAND) {
            let (total, block) = (&mut total[..band.len()], &mut block[..band.len()]);
            engine.sum_rows(
                0..dz.len() / outs,
                |row| &dz[row * outs..][band.clone()],
                total,
                block,
            );
            let sweep = Sweep { target, first: band.start, gradients: total, ahead: AHEAD };
            // SAFETY: the band is within the bias, and is this thread's alone.
            unsafe { engine.isa.run(sweep) };
        }
    });
}
