//! The weight gradient, whose products at the points sum over the tiles.
//!
//! A thread takes a block of X's tiles to the points. For each stack of dY's channels it does the
//! same, multiplies that by each of X's stacks, and adds the result's taps to dW. Where filters are
//! few, threads may share the tiles, and then each but the first has a dW of its own.

use std::ops::Range;

use super::super::Engine;
use super::super::column_sums::add_to;
use super::super::pool::{Shared, blocks};
use super::super::product::{SCRATCH_LEN, even_block};
use super::cost::{Cuts, Form};
use super::filters::{Filters, Gradient};
use super::lines::{Input, OutputGradient};
use super::points::{Multiply, Stack, WIDTH};
use super::tiles::{Images, Spread};
use super::{MOST_TILES, Room, has_few_filters};

/// The output channels of one product, whose sums then leave the level-2 cache to its operands.
const BAND: usize = 32;

pub struct WeightGradient {
    pub form: Form,
    pub tiles: usize,
    pub x: Images,
    pub dy: Images,
}

// SAFETY: threads only read the images.
unsafe impl Sync for WeightGradient {}

/// One thread's share.
struct Task {
    outs: Range<usize>,
    ins: Range<usize>,
    dw: *mut f32,
    inputs: Stack,
    outputs: Stack,
    sums: Stack,
}

impl WeightGradient {
    /// # Safety
    ///
    /// The images are valid, `dw` and the room are this layer's, and `N` is the form's.
    pub unsafe fn run<const N: usize>(
        &self,
        engine: &Engine,
        room: Room<'_>,
        dw: &mut [f32],
        accumulate: bool,
    ) {
        const { assert!(Stack::len(N * N, MOST_TILES + BAND + 2, WIDTH) <= SCRATCH_LEN) };
        let (outs, ins, len) = (self.dy.channels, self.x.channels, dw.len());
        let may_cut = [has_few_filters(outs, ins), true, true];
        let cuts = Cuts::choose(&engine.pool, self.form, [self.tiles, outs, ins], may_cut);
        let Room { scratch, points, points_len, common } = room;
        let partials = &mut common[..(cuts.counts[0] - 1) * len];
        let [scratch, points, whole, partial] =
            [scratch, points, &mut *dw, &mut *partials].map(|it| Shared(it.as_mut_ptr()));

        engine.pool.run(cuts.parts(), &|part| {
            let ([tiles, outs, ins], layer) = (cuts.task(part), part % cuts.counts[0]);
            let rows = even_block(tiles.len(), MOST_TILES, 2);
            let outputs = Stack::new(scratch.get().wrapping_add(part * SCRATCH_LEN), N * N, rows);
            let task = Task {
                outs,
                ins,
                dw: match layer {
                    0 => whole.get(),
                    _ => partial.get().wrapping_add((layer - 1) * len),
                },
                inputs: Stack::new(points.get().wrapping_add(part * points_len), N * N, rows),
                outputs,
                sums: Stack::new(outputs.nth(1).point(0), N * N, BAND),
            };
            for block in blocks(tiles.clone(), rows) {
                let add = block.start > tiles.start || (accumulate && layer == 0);
                let next = block.end..tiles.end.min(block.end + rows);
                // SAFETY: the stacks are this thread's, and so are these filters of this dW.
                unsafe { self.block::<N>(engine, [block, next], &task, add) };
            }
        });

        if !partials.is_empty() {
            let parts = engine.stream_parts(partials.len());
            engine.pool.split(parts, len, [dw], |_, range, [sums]| {
                partials.chunks(len).for_each(|partial| add_to(sums, &partial[range.clone()]));
            });
        }
    }

    unsafe fn block<const N: usize>(
        &self,
        engine: &Engine,
        [tiles, next]: [Range<usize>; 2],
        task: &Task,
        add: bool,
    ) {
        let (isa, &Task { inputs, outputs, sums, .. }) = (engine.isa, task);
        let (data, in_channels) = (task.dw.cast_const(), self.x.channels);
        // SAFETY: the caller promises the tiles and the task.
        unsafe {
            isa.run(Spread::<Input<N>>::new(&self.x, tiles.clone(), task.ins.clone(), inputs));
            for panel in blocks(task.outs.clone(), WIDTH) {
                let spread = Spread::<OutputGradient<N>>::new;
                isa.run(spread(&self.dy, tiles.clone(), panel.clone(), outputs));
                let mut ahead = match panel.end < task.outs.end {
                    true => self.dy.wanted(&tiles, panel.end),
                    false => self.x.all_wanted(&next),
                };
                let mut products_left = task.ins.len().div_ceil(WIDTH) * panel.len().div_ceil(BAND);
                for (index, ins) in blocks(task.ins.clone(), WIDTH).enumerate() {
                    for outs in blocks(panel.clone(), BAND) {
                        let filters = Filters { data, in_channels, outs, ins: ins.clone() };
                        isa.run(Multiply::<true> {
                            a: outputs.at(0, filters.outs.start - panel.start),
                            b: inputs.nth(index),
                            c: sums,
                            sizes: [filters.outs.len(), ins.len(), tiles.len()],
                            add: false,
                            wanted: [filters.wanted(), ahead.take(products_left)],
                        });
                        isa.run(Gradient::<N> { from: sums, filters, add });
                        products_left -= 1;
                    }
                }
            }
        }
    }
}
