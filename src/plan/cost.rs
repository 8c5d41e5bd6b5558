//! The time of one layer in each mode, on the rank that has most to do.

use super::SyncMode;
use super::figures::Kernel;
use super::layer::Kind;
use super::step::Step;
use super::traffic::Transfer;
use crate::ops::Slices;

/// Seconds of a step. A dense layer's exchange and update are its bucket's.
#[derive(Clone, Copy, Default)]
pub(super) struct Cost {
    /// Everything before the last part's backward pass, which no bucket can overlap.
    pub before: f64,
    pub backward: f64,
    /// What of these two is spent on the link.
    pub link: f64,
}

impl Cost {
    pub fn total(self) -> f64 {
        self.before + self.backward
    }
}

impl Step<'_> {
    pub fn cost(&self, index: usize, mode: SyncMode) -> Cost {
        let transfers = self.transfers(index, mode);
        let mut cost = Cost::default();
        for part in self.parts() {
            let [forward, backward] = self.compute(index, mode, part.rows, part.is_last);
            let [early, late] = transfers.each_ref().map(|transfers| {
                transfers.iter().map(|&it| self.transfer_time(it, part.rows)).sum::<f64>()
            });
            let [split, joined] = transfers.each_ref().map(|it| self.rearrange(it, part.rows));
            cost.before += part.count * (forward + early + split);
            let late_side = if part.is_last { &mut cost.backward } else { &mut cost.before };
            *late_side += part.count * (backward + late + joined);
            cost.link += part.count * (early + late);
        }
        cost
    }

    /// The copies around collectives: of columns into slices and back, and of sums to activations.
    fn rearrange(&self, transfers: &[Transfer], rows: usize) -> f64 {
        let time = |transfer: &Transfer| match *transfer {
            Transfer::ToSlices(Slices { width, .. })
            | Transfer::ToRows(Slices { width, .. })
            | Transfer::Sum(width) => self.figures.pass(self.share(rows, 0) * width as f64),
            Transfer::Gather(_) | Transfer::Moments(_) | Transfer::Totals(_) => 0.0,
        };
        transfers.iter().map(time).sum()
    }

    /// The kernels of a part of `rows`, forward and backward.
    fn compute(&self, index: usize, mode: SyncMode, rows: usize, is_last: bool) -> [f64; 2] {
        let (figures, own) = (self.figures, self.share(rows, 0));
        let for_input = f64::from(self.needs_input_gradient(index));
        match self.layers[index].kind {
            Kind::Linear { inputs, outputs } => {
                let (rows, sides) = match mode {
                    SyncMode::Shard => (rows as f64, self.slice(inputs, outputs)),
                    SyncMode::Dense | SyncMode::Factors => (own, [inputs as f64, outputs as f64]),
                };
                let held = sides[0] * sides[1] / (inputs * outputs) as f64;
                self.linear(mode, rows, sides, [held, for_input], is_last)
            }
            Kind::Conv2d(op) => {
                let time = |kernel| figures.conv(kernel, &op, own);
                let backward =
                    time(Kernel::WeightGradient) + for_input * time(Kernel::InputGradient);
                [time(Kernel::Forward), backward]
            }
            Kind::BatchNorm(op) => {
                // A pass reads one array and writes another. The moments read one, and the sums two.
                let half = |arrays: f64| figures.pass(own * op.len() as f64) * arrays / 2.0;
                let (adds, reads_y) = (f64::from(op.adds), f64::from(op.needs_output()));
                let gradients = for_input * half(3.0 + adds + reads_y);
                [half(1.0) + figures.call + half(2.0 + adds), half(2.0 + reads_y) + gradients]
            }
            Kind::Other { len, .. } => {
                // The backward pass reads two arrays.
                let pass = figures.pass(own * len as f64);
                [pass, if index >= self.first_trained { 1.5 * pass } else { 0.0 }]
            }
        }
    }

    /// `held` is the fraction of the weight that a rank has, and `for_input` is 1 or 0.
    fn linear(
        &self,
        mode: SyncMode,
        rows: f64,
        sides: [f64; 2],
        [held, for_input]: [f64; 2],
        is_last: bool,
    ) -> [f64; 2] {
        let (figures, weights, crowd) = (self.figures, sides[0] * sides[1], held * self.weights);
        let time = |kernel, rows| figures.product(kernel, rows, sides, crowd);
        let plain_input = for_input * time(Kernel::InputGradient, rows);
        let backward = match mode {
            SyncMode::Dense => {
                // Every part but one also reads the gradient that it adds to.
                let adding = if is_last { 0.0 } else { figures.pass(weights) / 2.0 };
                time(Kernel::WeightGradient, rows) + adding + plain_input
            }
            SyncMode::Factors | SyncMode::Shard if is_last => {
                let with_adam = time(Kernel::Fused, self.batch as f64);
                let saving = figures.fused_saving(weights, self.states, crowd);
                let input = time(Kernel::FusedWithInput, rows) - time(Kernel::Fused, rows);
                (with_adam - saving).max(figures.call) + input.clamp(0.0, plain_input)
            }
            SyncMode::Factors | SyncMode::Shard => plain_input,
        };
        [time(Kernel::Forward, rows), backward]
    }

    /// The inputs and outputs of the largest slice.
    pub fn slice(&self, inputs: usize, outputs: usize) -> [f64; 2] {
        let len = Slices::new(inputs.max(outputs), self.ranks).of(0).len();
        (if inputs >= outputs { [len, outputs] } else { [inputs, len] }).map(|side| side as f64)
    }
}
