//! Winograd's method for 3×3 convolutions of stride 1 in `f32` (Lavin and Gray, 2015).
//!
//! Images are cut into tiles. A tile and a filter are each transformed to a square of points
//! (`lines`), where the convolution is one product for each point and not nine for each pixel. Over
//! all channels, each point has a matrix product of its own (`points`), and those take most of the
//! time. The transforms are bound by the caches, so they work on blocks that stay there.

mod correlate;
mod cost;
mod filters;
mod gradient;
mod lines;
mod points;
mod tiles;

use self::correlate::Correlation;
pub use self::cost::{Form, time_share};
use self::gradient::WeightGradient;
use self::points::{Stack, WIDTH};
use self::tiles::Images;
use super::Engine;
use super::conv::Pass;
use crate::ops::{Conv2d, Parameters};

/// The most tiles in a block. Filters are transformed again for each block, but a larger one would
/// leave the level-2 cache. It decides the order of sums, so it is the same on every processor.
const MOST_TILES: usize = 64;

/// Whether there is room for all of a layer's filters at the points, or for a dW in each thread.
fn has_few_filters(first: usize, second: usize) -> bool {
    first.div_ceil(WIDTH) * second.div_ceil(WIDTH) <= 8
}

/// Which layers a [`Cpu`](super::Cpu) computes by Winograd's method.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    Never,
    WhereFaster,
    /// All that it can, so that small tests reach each form.
    #[cfg(test)]
    Always(Form),
}

impl Policy {
    pub fn form(self, op: &Conv2d) -> Option<Form> {
        match self {
            Self::Never => None,
            Self::WhereFaster => Form::of(op),
            #[cfg(test)]
            Self::Always(form) => Form::fits(op).then_some(form),
        }
    }
}

/// The workspace of one pass.
struct Room<'a> {
    /// `SCRATCH_LEN` for each thread.
    scratch: &'a mut [f32],
    /// A block of tiles in all its channels, for each thread.
    points: &'a mut [f32],
    points_len: usize,
    /// Stored filters, or the threads' own gradients.
    common: &'a mut [f32],
}

/// A thread's room for a block of tiles, in either form of any pass over at most this batch.
fn points_len(op: &Conv2d) -> usize {
    let len = |form: Form| {
        let tiles = form.tiles(op.batch, op.input).max(form.tiles(op.batch, op.output));
        Stack::len(form.points(), tiles.min(MOST_TILES), op.in_channels.max(op.out_channels))
    };
    len(Form::Small).max(len(Form::Large))
}

impl Engine {
    /// What a layer needs beside the threads' scratch, at this batch or a smaller one.
    pub fn winograd_len(&self, op: &Conv2d) -> usize {
        if self.winograd.form(op).is_none() {
            return 0;
        }
        let (ins, outs, threads) = (op.in_channels, op.out_channels, self.pool.threads());
        let stored = Stack::len(Form::Large.points(), WIDTH, ins) * outs.div_ceil(WIDTH);
        let common = stored.max((threads - 1) * op.weight_len());
        threads * points_len(op) + if has_few_filters(ins, outs) { common } else { 0 }
    }
}

impl Pass<'_> {
    pub fn winograd_forward(
        &mut self,
        form: Form,
        x: &[f32],
        Parameters { weight, bias }: Parameters<&[f32]>,
        y: &mut [f32],
    ) {
        let [from, to] = self.tiled(form, x.as_ptr(), y.as_mut_ptr());
        let tiles = form.tiles(self.op.batch, self.op.output);
        self.correlate(&Correlation { form, tiles, from, to, weight, bias, is_backward: false });
    }

    /// It correlates dY with the reversed filters, and its tiles cover dX.
    pub fn winograd_input_gradient(
        &mut self,
        form: Form,
        dy: &[f32],
        weight: &[f32],
        dx: &mut [f32],
    ) {
        let [to, from] = self.tiled(form, dx.as_mut_ptr(), dy.as_ptr());
        let (grid, tiles) = (form.grid(to.size), form.tiles(self.op.batch, to.size));
        let from = Images { origin: to.origin.map(|padding| -2 - padding), grid, ..from };
        let to = Images { origin: [0; 2], grid, ..to };
        let (bias, is_backward) = (None, true);
        self.correlate(&Correlation { form, tiles, from, to, weight, bias, is_backward });
    }

    pub fn winograd_weight_gradient(
        &mut self,
        form: Form,
        [x, dy]: [&[f32]; 2],
        dw: &mut [f32],
        accumulate: bool,
    ) {
        let [x, dy] = self.tiled(form, x.as_ptr(), dy.as_ptr());
        let pass = WeightGradient { form, tiles: form.tiles(self.op.batch, dy.size), x, dy };
        let (engine, room) = (self.engine, self.room());
        // SAFETY: the slices have the operation's lengths, and the room was sized for it.
        unsafe {
            match form {
                Form::Small => pass.run::<4>(engine, room, dw, accumulate),
                Form::Large => pass.run::<6>(engine, room, dw, accumulate),
            }
        }
    }

    fn correlate(&mut self, pass: &Correlation<'_>) {
        let (engine, room) = (self.engine, self.room());
        // SAFETY: the images are slices of the operation's lengths, and the room was sized for it.
        unsafe {
            match pass.form {
                Form::Small => pass.run::<4>(engine, room),
                Form::Large => pass.run::<6>(engine, room),
            }
        }
    }

    /// X and Y, or their gradients, under tiles that cover Y.
    fn tiled(&self, form: Form, input: *const f32, output: *const f32) -> [Images; 2] {
        let op = &self.op;
        let (grid, step) = (form.grid(op.output), form.step());
        let origin = op.padding.map(|padding| -(padding as isize));
        let x =
            Images { data: input, size: op.input, channels: op.in_channels, origin, grid, step };
        [
            x,
            Images {
                data: output,
                size: op.output,
                channels: op.out_channels,
                origin: [0; 2],
                ..x
            },
        ]
    }

    fn room(&mut self) -> Room<'_> {
        let points_len = points_len(&self.op);
        let (points, common) = self.own.split_at_mut(self.engine.pool.threads() * points_len);
        Room { scratch: self.scratch, points, points_len, common }
    }
}
