//! The checks of operands' lengths, which are the same on every back end.

use crate::Result;
use crate::error::ensure;
use crate::ops::{
    BatchNorm, Conv2d, Factors, Gemm, Gradients, Linear, LinearUpdate, Loss, Normalized, Objective,
    Optimizer, Pool2d, Saved, Trainable,
};

/// A view of memory on any device.
pub trait Len {
    fn len(&self) -> usize;
}

impl<T> Len for &[T] {
    fn len(&self) -> usize {
        <[T]>::len(self)
    }
}

impl<T> Len for &mut [T] {
    fn len(&self) -> usize {
        <[T]>::len(self)
    }
}

/// A view's length alone, so that views of two types can be checked together.
pub struct Count(pub usize);

impl Len for Count {
    fn len(&self) -> usize {
        self.0
    }
}

/// Checks each operand's length: its name, what it has, and what the operation needs.
pub fn lens(operation: &str, operands: &[(&str, usize, usize)]) -> Result<()> {
    for &(name, len, needed) in operands {
        ensure!(len == needed, "{operation}: {name} has {len} elements, but must have {needed}");
    }
    Ok(())
}

pub fn gemm(op: &Gemm, [a, b, c]: [usize; 3]) -> Result<()> {
    for (name, len, operand) in [("A", a, op.a), ("B", b, op.b), ("C", c, op.c)] {
        ensure!(
            len >= operand.span,
            "gemm: {name} has {len} elements, but its sizes and strides need {}",
            operand.span
        );
    }
    Ok(())
}

/// For any pass: the tensors may be values or gradients.
pub fn conv2d(
    name: &str,
    op: &Conv2d,
    [input, weight, output]: [usize; 3],
    bias: Option<usize>,
) -> Result<()> {
    lens(
        name,
        &[
            ("the input side", input, op.input_len()),
            ("the weight", weight, op.weight_len()),
            ("the output side", output, op.output_len()),
            ("the bias", bias.unwrap_or(op.out_channels), op.out_channels),
        ],
    )
}

pub fn linear(name: &str, op: &Linear, saved: Saved<impl Len, impl Len>) -> Result<()> {
    let Saved { x, parameters, y } = saved;
    let Linear { batch, in_features: ins, out_features: outs, .. } = *op;
    lens(
        name,
        &[
            ("x", x.len(), batch * ins),
            ("the weight", parameters.weight.len(), outs * ins),
            ("the bias", parameters.bias.map_or(outs, |bias| bias.len()), outs),
            ("y", y.len(), batch * outs),
        ],
    )
}

pub fn linear_backward(
    op: &Linear,
    saved: Saved<impl Len, impl Len>,
    dy: impl Len,
    dx: Option<&impl Len>,
    gradients: Option<&Gradients<impl Len>>,
) -> Result<()> {
    const NAME: &str = "linear_backward";
    let Linear { batch, in_features: ins, out_features: outs, .. } = *op;
    linear(NAME, op, saved)?;
    let dx_len = dx.map_or(batch * ins, Len::len);
    lens(NAME, &[("dy", dy.len(), batch * outs), ("dx", dx_len, batch * ins)])?;
    gradients.map_or(Ok(()), |Gradients { weight, bias, .. }| {
        let weight = ("the weight's gradient", weight.len(), outs * ins);
        lens(NAME, &[weight, ("the bias's gradient", bias.as_ref().map_or(outs, Len::len), outs)])
    })
}

pub fn linear_update(
    op: &LinearUpdate,
    Factors { x, dz }: Factors<impl Len>,
    Trainable { weight, state, bias }: &Trainable<impl Len>,
    dx: Option<usize>,
) -> Result<()> {
    const NAME: &str = "linear_update";
    let LinearUpdate { rows, in_features: ins, out_features: outs, optimizer, dx_rows, .. } = *op;
    lens(
        NAME,
        &[
            ("x", x.len(), rows * ins),
            ("dz", dz.len(), rows * outs),
            ("the weight", weight.len(), outs * ins),
            ("the weight's state", state.len(), optimizer.state_len(outs * ins) + op.moment_gap),
            ("dx", dx.unwrap_or(dx_rows * ins), dx_rows * ins),
        ],
    )?;
    bias.as_ref().map_or(Ok(()), |[bias, state]| {
        let state = ("the bias's state", state.len(), optimizer.state_len(outs));
        lens(NAME, &[("the bias", bias.len(), outs), state])
    })
}

pub fn activation_forward([x, y]: [usize; 2]) -> Result<()> {
    lens("activation_forward", &[("y", y, x)])
}

pub fn activation_backward([x, dy, dx]: [usize; 3]) -> Result<()> {
    lens("activation_backward", &[("dy", dy, x), ("dx", dx, x)])
}

pub fn batch_norm_moments(op: &BatchNorm, [x, moments]: [usize; 2]) -> Result<()> {
    lens("batch_norm_moments", &[("x", x, op.len()), ("the moments", moments, op.moments_len())])
}

/// The number of ranks whose moments these are.
pub fn batch_norm_ranks(op: &BatchNorm, moments: usize) -> Result<usize> {
    let each = op.moments_len();
    ensure!(
        moments > 0 && moments.is_multiple_of(each),
        "batch_norm_statistics: the moments have {moments} elements, but must have {each} for \
         each rank"
    );
    Ok(moments / each)
}

/// For any call that makes statistics.
pub fn batch_norm_statistics(
    name: &str,
    op: &BatchNorm,
    [x, running]: [Option<usize>; 2],
    statistics: usize,
) -> Result<()> {
    let both = 2 * op.channels;
    lens(
        name,
        &[
            ("x", x.unwrap_or(op.len()), op.len()),
            ("the running statistics", running.unwrap_or(both), both),
            ("the statistics", statistics, op.statistics_len()),
        ],
    )
}

fn normalized(name: &str, op: &BatchNorm, input: &Normalized<impl Len, impl Len>) -> Result<()> {
    let Normalized { x, parameters, statistics, y } = input;
    lens(
        name,
        &[
            ("x", x.len(), op.len()),
            ("the weight", parameters.weight.len(), op.channels),
            ("the bias", parameters.bias.as_ref().map_or(op.channels, Len::len), op.channels),
            ("the statistics", statistics.len(), op.statistics_len()),
            ("y", y.as_ref().map_or(op.len(), Len::len), op.len()),
        ],
    )
}

pub fn batch_norm_forward(
    op: &BatchNorm,
    input: &Normalized<impl Len, impl Len>,
    addend: Option<usize>,
    y: usize,
) -> Result<()> {
    const NAME: &str = "batch_norm_forward";
    normalized(NAME, op, input)?;
    ensure!(
        op.adds == addend.is_some(),
        "{NAME}: give an addend if, and only if, the layer was made `with_addend(true)`"
    );
    lens(NAME, &[("the addend", addend.unwrap_or(op.len()), op.len()), ("y", y, op.len())])
}

/// What both backward calls take.
fn batch_norm_way_back(
    name: &str,
    op: &BatchNorm,
    input: &Normalized<impl Len, impl Len>,
    [dy, sums]: [usize; 2],
) -> Result<()> {
    normalized(name, op, input)?;
    ensure!(
        input.y.is_some() || !op.needs_output(),
        "{name}: a layer with an addend and an activation needs y; add it `with_output`"
    );
    lens(name, &[("dy", dy, op.len()), ("the sums", sums, 2 * op.channels)])
}

pub fn batch_norm_sums(
    op: &BatchNorm,
    input: &Normalized<impl Len, impl Len>,
    [dy, sums]: [usize; 2],
    gradients: Option<&Gradients<impl Len>>,
) -> Result<()> {
    const NAME: &str = "batch_norm_sums";
    batch_norm_way_back(NAME, op, input, [dy, sums])?;
    gradients.map_or(Ok(()), |Gradients { weight, bias, .. }| {
        let weight = ("the weight's gradient", weight.len(), op.channels);
        let bias = bias.as_ref().map_or(op.channels, Len::len);
        lens(NAME, &[weight, ("the bias's gradient", bias, op.channels)])
    })
}

pub fn batch_norm_backward(
    op: &BatchNorm,
    input: &Normalized<impl Len, impl Len>,
    [dy, sums]: [usize; 2],
    results: [Option<usize>; 2],
) -> Result<()> {
    const NAME: &str = "batch_norm_backward";
    batch_norm_way_back(NAME, op, input, [dy, sums])?;
    ensure!(
        op.adds || results[1].is_none(),
        "{NAME}: only a layer that was made `with_addend(true)` has an addend's gradient"
    );
    let [dx, d_addend] = results.map(|len| len.unwrap_or(op.len()));
    lens(NAME, &[("dx", dx, op.len()), ("the addend's gradient", d_addend, op.len())])
}

pub fn pool2d_forward(op: &Pool2d, [x, y]: [usize; 2]) -> Result<()> {
    lens("pool2d_forward", &[("x", x, op.input_len()), ("y", y, op.output_len())])
}

pub fn pool2d_backward(op: &Pool2d, [x, dy, dx]: [usize; 3]) -> Result<()> {
    let (input, output) = (op.input_len(), op.output_len());
    lens("pool2d_backward", &[("x", x, input), ("dy", dy, output), ("dx", dx, input)])
}

pub fn add([a, b, y]: [usize; 3]) -> Result<()> {
    lens("add", &[("b", b, a), ("y", y, a)])
}

pub fn add_to([from, to]: [usize; 2]) -> Result<()> {
    lens("add_to", &[("the sum", to, from)])
}

pub fn loss(op: &Objective, outputs: usize, gradient: Option<usize>) -> Result<()> {
    let len = op.samples * op.outputs;
    lens("loss", &[("outputs", outputs, len), ("the gradient", gradient.unwrap_or(len), len)])
}

pub fn target_values(op: &Objective, len: usize) -> Result<()> {
    lens("loss", &[("targets", len, op.samples * op.outputs)])
}

pub fn target_classes(op: &Objective, len: usize) -> Result<()> {
    ensure!(
        op.loss == Loss::CrossEntropy,
        "loss: only cross-entropy takes class numbers; give {:?} a value for each output",
        op.loss
    );
    lens("loss", &[("targets", len, op.samples)])
}

pub fn update(op: &Optimizer, [weights, gradients, state]: [usize; 3]) -> Result<()> {
    lens(
        "update",
        &[("gradients", gradients, weights), ("the state", state, op.state_len(weights))],
    )
}
