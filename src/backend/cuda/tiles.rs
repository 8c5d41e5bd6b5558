//! Choosing a product's tile, and the parts of its sum, by its shape.
//!
//! A large tile loads the fewest bytes for its arithmetic, but may leave multiprocessors idle. Splitting
//! K fills them, at the price of writing and adding the parts. So each way gets an estimate of the
//! busiest multiprocessor's cycles, and the lowest wins. Only sizes and the model of GPU go into it,
//! so the same call always gives the same bits. The figures are reasoned, and not tuned.

use super::call::Call;
use super::product::Tiling;
use super::split_sum::Work;
use super::tensor::Format;

/// What a multiprocessor gets from the level-2 cache in a cycle, while all the others do too.
const BYTES_PER_CYCLE: f64 = 32.0;
/// Starting `split_sum`, and waiting for its loads: a little over two microseconds.
const SPLIT_CYCLES: f64 = 4000.0;
/// How much longer a block takes on its own. Each scheduler then has one warp, and nothing to run
/// while that waits for a barrier or its fragments.
const ALONE: f64 = 1.5;

/// How tiles are chosen. A check fixes them, so that small shapes reach every kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Tiles {
    #[default]
    ByShape,
    Large,
    Small,
}

/// A kernel, and how its blocks divide a product.
#[derive(Clone, Copy)]
pub struct Choice<K> {
    pub kernel: K,
    pub tiling: Tiling,
    pub splits: usize,
}

impl<K> Choice<K> {
    pub fn blocks(&self) -> usize {
        self.tiling.blocks(self.splits)
    }
}

/// A multiprocessor's multiply-adds in a cycle, with the kernels that every GPU runs.
pub fn rate(precision: Format) -> f64 {
    match precision {
        Format::F32 => 96.0,
        Format::Tf32 => 512.0,
        Format::F16 | Format::Bf16 => 1024.0,
    }
}

impl Call<'_> {
    /// Chooses between a kernel with large tiles and one with small ones, which both do `rate`
    /// multiply-adds in a cycle.
    pub fn choose<K: Copy>(
        &self,
        [large, small]: [(K, Tiling); 2],
        rate: f64,
        output_len: usize,
    ) -> Choice<K> {
        match self.tiles {
            Tiles::Large => return self.filling(large, output_len),
            Tiles::Small => return self.filling(small, output_len),
            Tiles::ByShape => {}
        }
        // No split, and then those that give a multiprocessor one block, two, and so on.
        let ways = [large, small].into_iter().flat_map(|(kernel, tiling)| {
            let work = tiling.work();
            (0..=work.resident).map(move |resident| {
                let splits = self.splits(Work { resident, ..work }, output_len);
                Choice { kernel, tiling, splits }
            })
        });
        let timed = ways.map(|way| (self.cycles(&way, rate, output_len), way));
        timed.min_by(|a, b| a.0.total_cmp(&b.0)).expect("each kernel can go unsplit").1
    }

    /// This kernel, with as many parts as all run at once.
    pub fn filling<K>(&self, (kernel, tiling): (K, Tiling), output_len: usize) -> Choice<K> {
        Choice { kernel, tiling, splits: self.splits(tiling.work(), output_len) }
    }

    fn cycles<K>(&self, way: &Choice<K>, rate: f64, output_len: usize) -> f64 {
        let (work, multiprocessors) = (way.tiling.work(), self.multiprocessors());
        let [rows, columns, depth] = way.tiling.tile.map(f64::from);
        let loading = (rows + columns) * depth * self.precision.bytes() as f64 / BYTES_PER_CYCLE;
        let step = loading.max(rows * columns * depth / rate);
        let moving = |sums: f64| sums * size_of::<f32>() as f64 / BYTES_PER_CYCLE;
        let block = work.steps.div_ceil(way.splits) as f64 * step + moving(rows * columns);
        let product = match way.blocks().div_ceil(multiprocessors) {
            1 if work.resident > 1 => ALONE * block,
            blocks => blocks as f64 * block,
        };
        if way.splits == 1 {
            return product;
        }
        let each = ((way.splits + 1) * output_len) as f64 / multiprocessors as f64;
        product + SPLIT_CYCLES + moving(each)
    }
}
