//! The forward pass and the input gradient, which differ only in how they read the filters.
//!
//! A thread takes a block of tiles to the points, in all their channels. For each stack of result
//! channels it then multiplies them by the filters' points, and brings the sums back. Where tiles
//! are many and filters few, threads first transform all the filters together. Otherwise each does
//! so a stack at a time, as it needs them, and four times the weights never go to memory.

use std::ops::Range;

use super::super::Engine;
use super::super::pool::{Shared, blocks, share};
use super::super::product::{SCRATCH_LEN, even_block};
use super::cost::{Cuts, Form};
use super::filters::{Backward, Filters, Forward};
use super::lines::Input;
use super::points::{Multiply, Stack, WIDTH, Wanted};
use super::tiles::{Collect, Images, Spread};
use super::{MOST_TILES, Room, has_few_filters};

/// The tiles in a block that reads stored filters: as few as hide their way from the level-3 cache.
const STORED_TILES: usize = 36;

pub struct Correlation<'a> {
    pub form: Form,
    pub tiles: usize,
    pub from: Images,
    pub to: Images,
    pub weight: &'a [f32],
    pub bias: Option<&'a [f32]>,
    /// Whether `from` has the weight's output channels.
    pub is_backward: bool,
}

// SAFETY: threads only read `from`, and each writes its own tiles and channels of `to`.
unsafe impl Sync for Correlation<'_> {}

impl Correlation<'_> {
    /// # Safety
    ///
    /// The images are valid, the room is this layer's, and `N` is the form's.
    pub unsafe fn run<const N: usize>(&self, engine: &Engine, room: Room<'_>) {
        const { assert!(Stack::len(N * N, MOST_TILES + WIDTH + 2, WIDTH) <= SCRATCH_LEN) };
        let (depth, width) = (self.from.channels, self.to.channels);
        let sizes = [self.tiles, depth, width];
        let cuts = Cuts::choose(&engine.pool, self.form, sizes, [true, false, true]);
        let is_stored = has_few_filters(depth, width) && self.tiles > 2 * MOST_TILES;
        let Room { scratch, points, points_len, common, .. } = room;
        let stored = Shared(common.as_mut_ptr());
        let stored = || is_stored.then(|| Stack::new(stored.get(), N * N, WIDTH));

        if is_stored {
            let (deep, wide) = (depth.div_ceil(WIDTH), width.div_ceil(WIDTH));
            let parts = cuts.parts().min(deep * wide);
            engine.pool.run(parts, &|part| {
                let Some(stacks) = stored() else { return };
                for index in share(deep * wide, 1, parts, part) {
                    let filters = self.filters(index % deep * WIDTH, index / deep * WIDTH);
                    // SAFETY: the common room holds every stack, and this one is this thread's.
                    unsafe { self.transform::<N>(engine, filters, stacks.nth(index)) };
                }
            });
        }
        let (scratch, points) = (Shared(scratch.as_mut_ptr()), Shared(points.as_mut_ptr()));
        engine.pool.run(cuts.parts(), &|part| {
            let [tiles, _, columns] = cuts.task(part);
            let most = if is_stored { STORED_TILES } else { MOST_TILES };
            let rows = even_block(tiles.len(), most, 2);
            let own = scratch.get().wrapping_add(part * SCRATCH_LEN);
            let sums = Stack::new(own, N * N, rows);
            let stacks = Stacks {
                inputs: Stack::new(points.get().wrapping_add(part * points_len), N * N, rows),
                filters: stored().unwrap_or(Stack::new(sums.nth(1).point(0), N * N, WIDTH)),
                is_stored,
                sums,
            };
            for block in blocks(tiles.clone(), rows) {
                let next = block.end..tiles.end.min(block.end + rows);
                // SAFETY: the task is this thread's, and so are all but stored stacks.
                unsafe { self.block::<N>(engine, [block, next], columns.clone(), stacks) };
            }
        });
    }

    unsafe fn block<const N: usize>(
        &self,
        engine: &Engine,
        [tiles, next]: [Range<usize>; 2],
        columns: Range<usize>,
        Stacks { inputs, filters, is_stored, sums }: Stacks,
    ) {
        let (isa, depth) = (engine.isa, self.from.channels);
        let deep = depth.div_ceil(WIDTH);
        let mut products_left = columns.len().div_ceil(WIDTH) * deep;
        let mut next = self.from.all_wanted(&next);
        // SAFETY: the caller promises the tiles, the columns and the stacks.
        unsafe {
            isa.run(Spread::<Input<N>>::new(&self.from, tiles.clone(), 0..depth, inputs));
            for panel in blocks(columns, WIDTH) {
                let mut results = self.to.wanted(&tiles, panel.start);
                for (index, depths) in blocks(0..depth, WIDTH).enumerate() {
                    let (b, ahead) = if is_stored {
                        (filters.nth(panel.start / WIDTH * deep + index), next.take(products_left))
                    } else {
                        self.transform::<N>(
                            engine,
                            self.filters(depths.start, panel.start),
                            filters,
                        );
                        (filters, self.wanted_after(&depths, &panel))
                    };
                    isa.run(Multiply::<false> {
                        a: inputs.nth(index),
                        b,
                        c: sums,
                        sizes: [tiles.len(), panel.len(), depths.len()],
                        add: index > 0,
                        wanted: [ahead, results.take(deep - index)],
                    });
                    products_left -= 1;
                }
                let (images, tiles, bias) = (&self.to, tiles.clone(), self.bias);
                isa.run(Collect::<N> { from: sums, images, tiles, channels: panel, bias });
            }
        }
    }

    /// A stack's filters, from these channels of `from` and `to` on.
    fn filters(&self, depth: usize, column: usize) -> Filters {
        let depths = depth..self.from.channels.min(depth + WIDTH);
        let columns = column..self.to.channels.min(column + WIDTH);
        let data = self.weight.as_ptr();
        match self.is_backward {
            true => Filters { data, in_channels: self.to.channels, outs: depths, ins: columns },
            false => Filters { data, in_channels: self.from.channels, outs: columns, ins: depths },
        }
    }

    fn wanted_after(&self, depths: &Range<usize>, panel: &Range<usize>) -> Wanted {
        if depths.end < self.from.channels {
            self.filters(depths.end, panel.start).wanted()
        } else {
            self.filters(0, panel.end % self.to.channels).wanted()
        }
    }

    unsafe fn transform<const N: usize>(&self, engine: &Engine, filters: Filters, to: Stack) {
        // SAFETY: the filters are the weight's, and the caller promises the stack.
        unsafe {
            match self.is_backward {
                true => engine.isa.run(Backward::<N>(filters, to)),
                false => engine.isa.run(Forward::<N>(filters, to)),
            }
        }
    }
}

/// Where a thread keeps a block's points.
#[derive(Clone, Copy)]
struct Stacks {
    inputs: Stack,
    /// All of them if they are stored, and otherwise room for one stack.
    filters: Stack,
    is_stored: bool,
    sums: Stack,
}
