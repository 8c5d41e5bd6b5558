//! How the blocks of a batch norm share its matrix of pixels by channels.

use super::call::Call;
use super::driver::Params;
use super::params::{Access, BLOCK_THREADS, STRIP_BLOCKS, STRIP_COLUMNS, STRIP_ROWS, Strips};
use super::tensor::{CHUNK_BYTES, WARP, check_sizes};
use crate::Result;
use crate::ops::BatchNorm;

/// The most rows for one thread with which a sum is not split. A few trips to memory take less
/// time than the second launch would.
const MOST_UNSPLIT_ROWS: usize = 4 * STRIP_ROWS as usize;
/// The most rows for one thread of a pass that sums nothing: enough to pay for reading its
/// channels' numbers, and few enough for the last blocks to end together.
const MOST_PASS_ROWS: usize = 4 * STRIP_ROWS as usize;
/// A cache line of wide accesses. Wider strips would only leave more partial sums.
const LINE_THREADS: usize = 128 / CHUNK_BYTES;
/// A 32-byte sector of wide accesses, which is the least that memory delivers.
const SECTOR_THREADS: usize = 32 / CHUNK_BYTES;

impl Strips {
    /// One block for each strip, in which up to `most_across` threads stand side by side.
    fn unsplit(op: &BatchNorm, access: Access, most_across: usize) -> Self {
        const { assert!(LINE_THREADS * CHUNK_BYTES / 2 <= STRIP_COLUMNS as usize) };
        let threads = op.channels / access.channels();
        let across = threads.next_power_of_two().min(most_across);
        Self {
            access,
            rows: op.pixels as u32,
            columns: op.channels as u32,
            threads_across: across as u32,
            blocks_across: threads.div_ceil(across) as u32,
            splits: 1,
            rows_each: op.pixels as u32,
            partials: 0,
        }
    }

    fn widest(name: &str, op: &BatchNorm, access: Access) -> Result<Self> {
        // The statistics' offsets are 32-bit too.
        let sizes = [("the number of pixels", op.pixels), ("2 · channels + 1", op.moments_len())];
        check_sizes(name, &sizes)?;
        Ok(Self::unsplit(op, access, if access.wide == 0 { WARP } else { LINE_THREADS }))
    }

    /// The rows that a block takes at once.
    fn step(&self) -> usize {
        (BLOCK_THREADS / self.threads_across) as usize
    }

    /// The rows that a thread has in an unsplit strip.
    fn steps(&self) -> usize {
        (self.rows as usize).div_ceil(self.step())
    }

    /// Gives each thread this many rows, but at least as many as it has in flight.
    fn split(self, steps_each: usize) -> Self {
        let rows_each = steps_each.max(STRIP_ROWS as usize) * self.step();
        let splits = (self.rows as usize).div_ceil(rows_each).max(1);
        Self { splits: splits as u32, rows_each: rows_each as u32, ..self }
    }

    pub fn blocks(&self) -> usize {
        self.blocks_across as usize * self.splits as usize
    }
}

impl Call<'_> {
    /// The parts into which each strip can be split, while all blocks still run at once.
    fn room(&self, strips: &Strips) -> usize {
        (self.multiprocessors() * STRIP_BLOCKS as usize / strips.blocks_across as usize).max(1)
    }

    /// For a pass that writes each element.
    pub fn pass_strips(&self, name: &str, op: &BatchNorm, access: Access) -> Result<Strips> {
        let strips = Strips::widest(name, op, access)?;
        let steps_each = strips.steps().div_ceil(self.room(&strips));
        // Whole waves of blocks, so that none runs nearly empty.
        Ok(strips.split(steps_each.div_ceil(steps_each.div_ceil(MOST_PASS_ROWS).max(1))))
    }

    /// For a pass that sums down the columns. A short one is not split, but cut into thinner strips.
    pub fn sum_strips(&self, name: &str, op: &BatchNorm, access: Access) -> Result<Strips> {
        let strips = Strips::widest(name, op, access)?;
        if access.wide != 0 {
            let mut across = LINE_THREADS;
            while across > SECTOR_THREADS
                && Strips::unsplit(op, access, across).steps() > STRIP_ROWS as usize
                && Strips::unsplit(op, access, across / 2).blocks() <= self.multiprocessors()
            {
                across /= 2;
            }
            let thin = Strips::unsplit(op, access, across);
            if thin.steps() <= MOST_UNSPLIT_ROWS {
                return Ok(thin);
            }
        }
        if strips.steps() <= MOST_UNSPLIT_ROWS {
            return Ok(strips);
        }
        let splits = self.room(&strips).min(self.partials_len / (2 * op.channels)).max(1);
        Ok(Strips {
            partials: self.partials.address,
            ..strips.split(strips.steps().div_ceil(splits))
        })
    }

    /// Launches a sum, and then `total`, with a warp for each channel, if the sum is split.
    ///
    /// # Safety
    ///
    /// As for [`Self::launch`], and `strips` are those of `params`.
    pub unsafe fn launch_sum<P: Params>(
        &mut self,
        [sum, total]: [&str; 2],
        strips: &Strips,
        params: &P,
    ) -> Result<()> {
        let blocks = (strips.columns as usize).div_ceil(BLOCK_THREADS as usize / WARP);
        // SAFETY: passed on to the caller, and `sum_strips` saw that the parts fit.
        unsafe {
            self.launch(sum, strips.blocks(), params)?;
            if strips.splits > 1 { self.launch(total, blocks, params) } else { Ok(()) }
        }
    }
}
