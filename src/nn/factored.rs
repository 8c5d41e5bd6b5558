//! A linear layer whose weight gradient `dZᵀ · X` is never stored or sent: `factors` and `shard`.
//!
//! Each rank collects the columns of X and dZ that meet its weights, for all ranks' samples, and
//! keeps them until the step's last part. One pass then gives dX and applies the update.
//!
//! | a rank holds | forward | backward |
//! |---|---|---|
//! | all of W | its own rows | gather X and dZ |
//! | a slice of the inputs | swap X for a slice; sum the partial Y | gather dZ; swap dX back |
//! | a slice of the outputs | gather X; swap Y back | swap dZ for a slice; sum the partial dX |

use std::ops::Range;

use super::bucket::{Bucket, Turn};
use super::factor_store::{Kept, Transit, to_slice};
use super::{Capacity, Exchange, Rank, Rows};
use crate::Result;
use crate::backend::{Backend, Sink};
use crate::ops::{Factors, Linear, LinearUpdate, Optimizer, Parameters, Slices, Trainable};
use crate::profile::Phase;

#[derive(Debug)]
pub(crate) struct Factored {
    /// The whole layer, for one sample.
    pub op: Linear,
    pub bias: bool,
    pub holding: Holding,
    /// The inputs and the outputs of this rank's weights. One of them is 0 if it has none.
    pub sides: [usize; 2],
    /// Its biases. Where ranks sum partial results, rank 0's alone adds them.
    biases: usize,
}

/// What a rank holds of the weight.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Holding {
    Whole,
    Inputs(Slices),
    Outputs(Slices),
}

/// The buffers around a layer's backward pass. Each starts with this rank's rows.
pub(super) struct Around<'a, B: Backend> {
    pub x: &'a B::Buffer<B::Float>,
    pub y: &'a B::Buffer<B::Float>,
    pub dy: &'a B::Buffer<B::Float>,
    /// Not wanted of an input that no parameter has shaped.
    pub dx: Option<&'a mut B::Buffer<B::Float>>,
}

/// A layer's bucket, and what updates it.
pub(super) struct Learning<'a, B: Backend> {
    pub bucket: &'a Bucket,
    pub weights: &'a mut B::Buffer<f32>,
    pub state: &'a mut B::Buffer<f32>,
    pub optimizer: Optimizer,
    /// Only a step's last part has it, and updates.
    pub pace: Option<&'a B::Buffer<f64>>,
}

const KEEPS: &str = "a layer keeps its factors wherever there are several ranks";

impl Factored {
    pub fn whole(op: Linear, bias: bool) -> Self {
        let (sides, biases) = ([op.in_features, op.out_features], usize::from(bias));
        Self { op, bias, holding: Holding::Whole, sides, biases: biases * op.out_features }
    }

    /// Cut along the wider side, which leaves the narrower to be gathered and summed.
    pub fn sharded(op: Linear, bias: bool, rank: usize, ranks: usize) -> Self {
        let (ins, outs) = (op.in_features, op.out_features);
        let slices = Slices::new(ins.max(outs), ranks);
        let own = slices.of(rank).len();
        let (holding, sides, biases) = match ins >= outs {
            true => (Holding::Inputs(slices), [own, outs], if rank == 0 { outs } else { 0 }),
            false => (Holding::Outputs(slices), [ins, own], own),
        };
        Self { op, bias, holding, sides, biases: if bias { biases } else { 0 } }
    }

    /// The weights and the biases that this rank holds.
    pub fn held(&self) -> [usize; 2] {
        [self.sides[0] * self.sides[1], self.biases]
    }

    /// How the weight and the bias are cut, if they are.
    pub fn tensor_slices(&self) -> Option<[Slices; 2]> {
        let (ins, outs) = (self.op.in_features, self.op.out_features);
        match self.holding {
            Holding::Whole => None,
            Holding::Inputs(slices) => Some([slices, Slices { width: outs, len: outs }]),
            Holding::Outputs(slices) => {
                Some([Slices { width: outs * ins, len: slices.len * ins }, slices])
            }
        }
    }

    pub fn workspace_bytes<B: Backend>(
        &self,
        backend: &B,
        capacity: Capacity,
        optimizer: Option<Optimizer>,
    ) -> Result<usize> {
        let rows = match self.holding {
            Holding::Whole => capacity.share,
            Holding::Inputs(_) | Holding::Outputs(_) => capacity.part(),
        };
        let Some(product) = self.product(rows)? else { return Ok(0) };
        let [ins, outs] = self.sides;
        let update = |it| LinearUpdate::new(capacity.step(), ins, outs, it)?.with_dx_rows(0..rows);
        let update = optimizer.map(update).transpose()?;
        let updating = update.map_or(0, |op| backend.linear_update_workspace_bytes(&op));
        Ok(backend.linear_workspace_bytes(&product).max(updating))
    }

    /// This rank's weights as a layer with no activation, if it has any.
    fn product(&self, rows: usize) -> Result<Option<Linear>> {
        let [ins, outs] = self.sides;
        (ins * outs > 0).then(|| Linear::new(rows, ins, outs)).transpose()
    }

    /// The forward pass of a sharded layer. Every rank calls this.
    pub(super) fn forward<B: Exchange>(
        &self,
        rank: &mut Rank<'_, B>,
        rows: &Rows,
        (kept, transit): (Option<&mut Kept<B>>, &mut Transit<B>),
        parameters: Parameters<B::View<'_, f32>>,
        (x, y): (B::View<'_, B::Float>, B::ViewMut<'_, B::Float>),
    ) -> Result<()> {
        let (Kept { x: kept, .. }, [ins, outs]) = (kept.expect(KEEPS), self.sides);
        let (all, place) = (rows.part.len(), scaled(&rows.part, ins));
        let product = self.product(all)?;
        match self.holding {
            Holding::Whole => unreachable!("a whole layer's forward pass is its stage's"),
            Holding::Inputs(slices) => {
                let to = B::view_mut(kept, place.clone());
                to_slice(rank, rows, slices, &mut transit.split, (x, to))?;
                let partial = B::view_mut(&mut transit.partial, 0..all * outs);
                rank.timed(Phase::Compute, |backend| match product {
                    Some(op) => {
                        backend.linear_partial(&op, B::view(kept, place), parameters, partial)
                    }
                    None => backend.zero(partial),
                })?;
                transit.sum_up(rank, rows, outs, self.op.activation, y)
            }
            Holding::Outputs(slices) => {
                rank.gather_rows(rows, ins, x, B::view_mut(kept, place.clone()))?;
                if let Some(op) = product {
                    let op = Linear { activation: self.op.activation, ..op };
                    let slice = B::view_mut(&mut transit.slice, 0..all * outs);
                    rank.timed(Phase::Compute, |backend| {
                        backend.linear_forward(&op, B::view(kept, place), parameters, slice)
                    })?;
                }
                transit.slice_to_rows(rank, rows, slices, y)
            }
        }
    }

    /// Collects a part's factors and gives its dX. Every rank calls this.
    pub(super) fn backward<B: Exchange>(
        &self,
        rank: &mut Rank<'_, B>,
        rows: &Rows,
        (kept, transit): (Option<&mut Kept<B>>, &mut Transit<B>),
        Around { x, y, dy, dx }: Around<'_, B>,
        learning: Learning<'_, B>,
    ) -> Result<()> {
        let (own, all, [ins, outs]) = (rows.own().len(), rows.part.len(), self.sides);
        let (inward, outward) = (0..own * self.op.in_features, 0..own * self.op.out_features);
        let mut dz = dy;
        if let Some(op) = self.op.activation {
            let [y, dy] = [y, dy].map(|buffer| B::view(buffer, outward.clone()));
            let to = B::view_mut(&mut transit.dz, outward.clone());
            rank.timed(Phase::Compute, |it| it.activation_gradient_at_output(op, y, dy, to))?;
            dz = &transit.dz;
        }
        let dx = dx.map(|dx| B::view_mut(dx, inward.clone()));
        let Some(kept) = kept else {
            return self.learn(rank, rows, [x, dz], learning, dx.map(Sink::Finished));
        };

        let (dz, to) = (B::view(dz, outward), B::view_mut(&mut kept.dz, scaled(&rows.part, outs)));
        match self.holding {
            Holding::Outputs(slices) => to_slice(rank, rows, slices, &mut transit.split, (dz, to))?,
            Holding::Whole | Holding::Inputs(_) => rank.gather_rows(rows, outs, dz, to)?,
        }
        match self.holding {
            Holding::Whole => {
                let to = B::view_mut(&mut kept.x, scaled(&rows.part, ins));
                rank.gather_rows(rows, ins, B::view(x, inward), to)?;
                self.learn(rank, rows, [&kept.x, &kept.dz], learning, dx.map(Sink::Finished))
            }
            Holding::Inputs(slices) => {
                let slice = dx.is_some().then(|| B::view_mut(&mut transit.slice, 0..all * ins));
                self.learn(rank, rows, [&kept.x, &kept.dz], learning, slice.map(Sink::Finished))?;
                dx.map_or(Ok(()), |dx| transit.slice_to_rows(rank, rows, slices, dx))
            }
            Holding::Outputs(_) => {
                let term = dx.is_some().then(|| B::view_mut(&mut transit.partial, 0..all * ins));
                self.learn(rank, rows, [&kept.x, &kept.dz], learning, term.map(Sink::Partial))?;
                dx.map_or(Ok(()), |dx| transit.sum_up(rank, rows, ins, None, dx))
            }
        }
    }

    /// This rank's pass over its weights, given the step's factors so far.
    fn learn<B: Exchange>(
        &self,
        rank: &mut Rank<'_, B>,
        rows: &Rows,
        [x, dz]: [&B::Buffer<B::Float>; 2],
        Learning { bucket, weights, state, optimizer, pace }: Learning<'_, B>,
        dx: Option<Sink<'_, B>>,
    ) -> Result<()> {
        let [ins, outs] = self.sides;
        let wanted = match self.holding {
            Holding::Whole => rows.own(),
            Holding::Inputs(_) | Holding::Outputs(_) => rows.part.clone(),
        };
        match (self.product(wanted.len())?, pace, dx) {
            (Some(_), Some(pace), dx) => {
                let so_far = rows.part.end;
                let op = LinearUpdate::new(so_far, ins, outs, optimizer)?.with_dx_rows(wanted)?;
                let factors =
                    Factors::new(B::view(x, 0..so_far * ins), B::view(dz, 0..so_far * outs));
                let moments = optimizer.state_len(1);
                let op = LinearUpdate { moment_gap: bucket.turns[0].gaps(moments), ..op };
                let (weight, bias) = by_turn::<B>(weights, bucket, |turn| turn.own.clone());
                let (state, bias_state) = by_turn::<B>(state, bucket, |turn| turn.state(moments));
                let layer = Trainable { weight, state, bias: bias.zip(bias_state).map(Into::into) };
                rank.timed(Phase::Update, |backend| {
                    backend.linear_update(&op, B::view(pace, 0..2), factors, layer, dx)
                })
            }
            (Some(op), None, Some(dx)) => rank.timed(Phase::Compute, |backend| {
                let (dz, weight) =
                    (B::view(dz, scaled(&wanted, outs)), B::view(weights, 0..ins * outs));
                backend.linear_input_gradient(&op, dz, weight, dx)
            }),
            (None, _, Some(Sink::Partial(term))) => rank.timed(Phase::Compute, |it| it.zero(term)),
            _ => Ok(()),
        }
    }
}

/// The elements of some rows of this width.
fn scaled(rows: &Range<usize>, width: usize) -> Range<usize> {
    rows.start * width..rows.end * width
}

/// The part of a buffer that `range` gives for the weight's turn, and for the bias's if it has one.
fn by_turn<'a, B: Backend>(
    buffer: &'a mut B::Buffer<f32>,
    bucket: &Bucket,
    range: impl Fn(&Turn) -> Range<usize>,
) -> (B::ViewMut<'a, f32>, Option<B::ViewMut<'a, f32>>) {
    let weight = range(&bucket.turns[0]);
    let Some(bias) = bucket.turns.get(1).map(range) else {
        return (B::view_mut(buffer, weight), None);
    };
    let (padded, bias) = B::split(B::view_mut(buffer, 0..bias.end), bias.start);
    (B::split(padded, weight.end).0, Some(bias))
}
