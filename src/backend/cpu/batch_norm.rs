//! `y = activation(z)`, where `z = (x − mean) · scale + bias + addend`, and the way back.
//!
//! Each call is one pass, bound by memory, in which threads share the pixels. Without an addend, the
//! way back finds the sign of `z` from `x` again, and so does not read `y`.

use std::ops::Range;

use super::channels::{BAND, BLOCK_ROWS, Band, Totals, block_sums, lanewise, vectors};
use super::isa::Kernel;
use super::pool::{Shared, blocks, share};
use super::vector::Vector;
use super::{Cpu, Engine};
use crate::Result;
use crate::backend::checks;
use crate::ops::{Activation, BatchNorm, Gradients, Normalized};
use crate::tensor::Float;

type Input<'a, T> = Normalized<&'a [T], &'a [f32]>;

impl Cpu<'_> {
    /// Normalises, adds and activates, with one rounding. [`BatchNorm`] has an example.
    pub fn batch_norm_forward<T: Float>(
        &mut self,
        op: &BatchNorm,
        input: Normalized<&[T], &[f32]>,
        addend: Option<&[T]>,
        y: &mut [T],
    ) -> Result<()> {
        checks::batch_norm_forward(op, &input, addend.map(<[T]>::len), y.len())?;
        let (engine, y) = (&self.engine, Shared(y.as_mut_ptr()));
        engine.patches(op, &|band, rows| {
            let patch = Patch::new(op, input, band, rows);
            // SAFETY: the lengths are checked, and no two patches share an element of `y`.
            unsafe { engine.isa.run(Forward { patch, addend, y: y.get() }) }
        });
        Ok(())
    }

    /// Sums over this rank's pixels: each channel's `Σ dz · x̂`, and then each one's `Σ dz`, where
    /// `dz` is the gradient before the activation and `x̂` is the normalised input.
    ///
    /// They are also this rank's part of the weight's and the bias's gradients.
    pub fn batch_norm_sums<T: Float>(
        &mut self,
        op: &BatchNorm,
        input: Normalized<&[T], &[f32]>,
        dy: &[T],
        sums: &mut [f32],
        gradients: Option<Gradients<&mut [f32]>>,
    ) -> Result<()> {
        checks::batch_norm_sums(op, &input, [dy.len(), sums.len()], gradients.as_ref())?;
        let (engine, scratch, _) = self.prepare(0)?;
        for band in blocks(0..op.channels, BAND) {
            let totals = engine.band_totals([op.pixels, band.len()], scratch, |rows, totals| {
                let patch = Patch::new(op, input, band.clone(), rows);
                // SAFETY: the lengths are checked.
                unsafe { engine.isa.run(Sums { patch, dy, totals }) }
            });
            engine.pool.split(1, 1, [&mut *sums], |_, _, [sums]| {
                for (at, channel) in band.clone().enumerate() {
                    let inverse = f64::from(input.statistics[op.channels + channel]);
                    sums[channel] = (totals[0][at] * inverse) as f32;
                    sums[op.channels + channel] = totals[1][at] as f32;
                }
            });
        }
        if let Some(Gradients { weight, bias, accumulate }) = gradients {
            engine.pool.split(1, 1, [weight, bias.unwrap_or_default()], |_, _, gradients| {
                for (gradient, sums) in gradients.into_iter().zip(sums.chunks(op.channels)) {
                    for (gradient, &sum) in gradient.iter_mut().zip(sums) {
                        *gradient = if accumulate { *gradient + sum } else { sum };
                    }
                }
            });
        }
        Ok(())
    }

    /// Writes the gradients of the input and of the addend. `sums` are the totals, over all ranks,
    /// of [`Self::batch_norm_sums`].
    pub fn batch_norm_backward<T: Float>(
        &mut self,
        op: &BatchNorm,
        input: Normalized<&[T], &[f32]>,
        dy: &[T],
        sums: &[f32],
        dx: Option<&mut [T]>,
        d_addend: Option<&mut [T]>,
    ) -> Result<()> {
        let lens = [&dx, &d_addend].map(|result| result.as_deref().map(<[T]>::len));
        checks::batch_norm_backward(op, &input, [dy.len(), sums.len()], lens)?;
        let results = [dx, d_addend].map(|to| to.map(|to| Shared(to.as_mut_ptr())));
        let engine = &self.engine;
        engine.patches(op, &|band, rows| {
            let patch = Patch::new(op, input, band, rows);
            let [dx, d_addend] = results.map(|to| to.map(|to| to.get()));
            // SAFETY: the lengths are checked, and no two patches share an element of a result.
            unsafe { engine.isa.run(Backward { patch, dy, sums, dx, d_addend }) }
        });
        Ok(())
    }
}

impl Engine {
    /// Calls `work` with each band of channels, for each thread's rows.
    fn patches(&self, op: &BatchNorm, work: &(dyn Fn(Range<usize>, Range<usize>) + Sync)) {
        let parts = self.stream_parts(op.len());
        self.pool.run(parts, &|part| {
            for band in blocks(0..op.channels, BAND) {
                work(band, share(op.pixels, 1, parts, part));
            }
        });
    }
}

/// Some rows of a band, and the arithmetic that both ways must share bit for bit.
///
/// Its unsafe methods need a processor with `V`, tensors of the operation's length, and the `at`
/// and `lanes` of one of the band's [`vectors`], at the `offset` that they have in one of the rows.
struct Patch<'a, T> {
    op: &'a BatchNorm,
    input: Input<'a, T>,
    band: Range<usize>,
    rows: Range<usize>,
    negated_mean: Band,
    scale: Band,
    bias: Band,
}

impl<'a, T: Float> Patch<'a, T> {
    fn new(op: &'a BatchNorm, input: Input<'a, T>, band: Range<usize>, rows: Range<usize>) -> Self {
        let Normalized { parameters, statistics, .. } = input;
        let (means, inverses) = statistics.split_at(op.channels);
        Self {
            op,
            input: Normalized { y: input.y.filter(|_| op.needs_output()), ..input },
            negated_mean: Band::of(band.clone(), |at| -means[at]),
            scale: Band::of(band.clone(), |at| parameters.weight[at] * inverses[at]),
            bias: Band::of(band.clone(), |at| parameters.bias.map_or(0.0, |bias| bias[at])),
            band,
            rows,
        }
    }

    #[inline(always)]
    fn offset(&self, row: usize, at: usize) -> usize {
        row * self.op.channels + self.band.start + at
    }

    /// Calls `body([offset, at, lanes])` for each vector.
    #[inline(always)]
    fn each<V: Vector>(&self, body: impl Fn([usize; 3])) {
        let width = self.band.len();
        for row in self.rows.clone() {
            let first = self.offset(row, 0);
            vectors::<V>(
                width,
                #[inline(always)]
                |at, lanes| body([first + at, at, lanes]),
            );
        }
    }

    /// `x − mean`, and `z` without the addend.
    #[inline(always)]
    unsafe fn normalize<V: Vector>(&self, [offset, at, lanes]: [usize; 3]) -> [V; 2] {
        // SAFETY: passed on to the caller.
        unsafe {
            let x = V::load_up_to(self.input.x.as_ptr().add(offset), lanes);
            let centered = x.add(self.negated_mean.get(at));
            [centered, centered.mul_add(self.scale.get(at), self.bias.get(at))]
        }
    }

    /// `dz`, and `x − mean`.
    #[inline(always)]
    unsafe fn back<V: Vector>(&self, dy: &[T], place: [usize; 3]) -> [V; 2] {
        let [offset, _, lanes] = place;
        // SAFETY: passed on to the caller.
        unsafe {
            let [centered, mut z] = self.normalize(place);
            if let Some(y) = self.input.y {
                z = V::load_up_to(y.as_ptr().add(offset), lanes);
            }
            [self.rectify(z, V::load_up_to(dy.as_ptr().add(offset), lanes)), centered]
        }
    }

    /// `value` times the activation's slope at `z`.
    #[inline(always)]
    unsafe fn rectify<V: Vector>(&self, z: V, value: V) -> V {
        // SAFETY: passed on to the caller.
        unsafe {
            match self.op.activation {
                None => value,
                Some(Activation::LeakyRelu(slope)) => {
                    let leaked = value.mul(V::splat(slope));
                    lanewise([z, value, leaked], |[z, all, some]| if z > 0.0 { all } else { some })
                }
                Some(_) => lanewise([z, value], |[z, all]| if z <= 0.0 { 0.0 } else { all }),
            }
        }
    }
}

/// Every tensor has the operation's length, and no other thread uses this patch of `y`.
struct Forward<'a, T> {
    patch: Patch<'a, T>,
    addend: Option<&'a [T]>,
    y: *mut T,
}

impl<T: Float> Kernel for Forward<'_, T> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Self { ref patch, addend, y } = self;
        patch.each::<V>(
            #[inline(always)]
            // SAFETY: the kernel's conditions.
            |place @ [offset, _, lanes]| unsafe {
                let [_, mut z] = patch.normalize::<V>(place);
                if let Some(addend) = addend {
                    z = z.add(V::load_up_to(addend.as_ptr().add(offset), lanes));
                }
                patch.rectify(z, z).store_up_to(y.add(offset), lanes);
            },
        );
    }
}

/// Adds `Σ dz · (x − mean)` and `Σ dz` to `totals`. Every tensor has the operation's length.
struct Sums<'a, T> {
    patch: Patch<'a, T>,
    dy: &'a [T],
    totals: &'a mut Totals,
}

impl<T: Float> Kernel for Sums<'_, T> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Self { ref patch, dy, totals } = self;
        let (width, mut block) = (patch.band.len(), [Band::ZERO; 2]);
        for rows in blocks(patch.rows.clone(), BLOCK_ROWS) {
            // SAFETY: the kernel's conditions.
            unsafe {
                block_sums(
                    rows,
                    width,
                    &mut block,
                    #[inline(always)]
                    |row, at, lanes| patch.back::<V>(dy, [patch.offset(row, at), at, lanes]),
                );
            }
            for (totals, Band(sums)) in totals.iter_mut().zip(&block) {
                for (total, &sum) in totals.iter_mut().zip(&sums[..width]) {
                    *total += f64::from(sum);
                }
            }
        }
    }
}

/// Every tensor has the operation's length, and no other thread uses this patch of the results.
struct Backward<'a, T> {
    patch: Patch<'a, T>,
    dy: &'a [T],
    sums: &'a [f32],
    dx: Option<*mut T>,
    d_addend: Option<*mut T>,
}

impl<T: Float> Kernel for Backward<'_, T> {
    type Output = ();

    /// `dx = scale · dz + slope · (x − mean) + base`. The last two flow through the statistics.
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Self { ref patch, dy, sums, dx, d_addend } = self;
        let (channels, statistics) = (patch.op.channels, patch.input.statistics);
        let (band, share) = (&patch.band, statistics[2 * channels]);
        let scale = |at: usize| patch.scale.0[at - band.start];
        let slope = Band::of(band.clone(), |at| {
            -scale(at) * (sums[at] * share * statistics[channels + at])
        });
        let base = Band::of(band.clone(), |at| -scale(at) * (sums[channels + at] * share));
        patch.each::<V>(
            #[inline(always)]
            // SAFETY: the kernel's conditions.
            |place @ [offset, at, lanes]| unsafe {
                let [dz, centered] = patch.back::<V>(dy, place);
                if let Some(d_addend) = d_addend {
                    dz.store_up_to(d_addend.add(offset), lanes);
                }
                if let Some(dx) = dx {
                    let through = centered.mul_add(slope.get(at), base.get(at));
                    dz.mul_add(patch.scale.get(at), through).store_up_to(dx.add(offset), lanes);
                }
            },
        );
    }
}
