//! The keys of each type of layer.

use super::layer::LayerKind;
use super::table::{Table, Value};
use crate::Result;
use crate::ops::{self, Activation, BatchNorm, Pool2d};
use crate::tensor::Shape;

/// PyTorch's default for `negative_slope`.
const DEFAULT_SLOPE: f64 = 0.01;

/// How to read one `type` of layer.
#[derive(Clone, Copy)]
pub(super) struct Reader {
    /// Its keys, beside `type` and `name`.
    pub keys: &'static [&'static str],
    /// A residual has none, since its lists are read as the model's own is.
    pub read: Option<Read>,
}

/// Gives a layer and its output's shape, from its table and its input's shape.
type Read = fn(&Table, Shape) -> Result<(LayerKind, Shape)>;

const fn reader(keys: &'static [&'static str], read: Read) -> Reader {
    Reader { keys, read: Some(read) }
}

const CONV2D_KEYS: &[&str] =
    &["out_channels", "kernel_size", "stride", "padding", "dilation", "groups", "bias"];
const POOL_KEYS: &[&str] = &["kernel_size", "stride", "padding"];

pub(super) const TYPES: [(&str, Reader); 11] = [
    ("conv2d", reader(CONV2D_KEYS, conv2d)),
    ("linear", reader(&["out_features", "bias"], linear)),
    ("batch_norm2d", reader(&["eps", "momentum"], batch_norm2d)),
    ("leaky_relu", reader(&["negative_slope"], leaky_relu)),
    ("relu", reader(&[], relu)),
    ("sigmoid", reader(&[], sigmoid)),
    ("max_pool2d", reader(POOL_KEYS, max_pool2d)),
    ("avg_pool2d", reader(POOL_KEYS, avg_pool2d)),
    ("adaptive_avg_pool2d", reader(&["output_size"], adaptive_avg_pool2d)),
    ("flatten", reader(&[], flatten)),
    ("residual", Reader { keys: &["body", "shortcut"], read: None }),
];

/// Finishes a sentence that starts with a key which this layer does not take.
pub(super) fn explain(key: &str) -> Option<String> {
    let fixed = |value: &str| {
        format!(
            "is always {value}, as by default in PyTorch, and nothing else is supported; remove it"
        )
    };
    match key {
        "in_channels" | "in_features" | "num_features" => {
            Some("is inferred from the layer before; remove it".into())
        }
        "inplace" => Some("is chosen automatically; remove it".into()),
        "affine" | "track_running_stats" | "count_include_pad" => Some(fixed("true")),
        "ceil_mode" | "return_indices" => Some(fixed("false")),
        _ if super::settings::KEYS.contains(&key) => Some("belongs in the [train] table".into()),
        _ => super::misplaced(key),
    }
}

/// The shape of a batch of one image, for a layer of type `kind`.
fn image(table: &Table, kind: &str, input: Shape) -> Result<[usize; 4]> {
    match input {
        Shape::Image { channels, height, width } => Ok([1, channels, height, width]),
        Shape::Features(features) => Err(table.error(format!(
            "{kind} needs an image, but its input is {features} features; put it before any \
             flatten or linear layer, and give the model an input of [channels, height, width]"
        ))),
    }
}

fn conv2d(table: &Table, input: Shape) -> Result<(LayerKind, Shape)> {
    let shape = image(table, "conv2d", input)?;
    let out_channels = table.require("out_channels", "it, such as out_channels = 64")?.whole()?;
    let kernel = table.require("kernel_size", "it, such as kernel_size = 3")?.sizes()?;
    let stride = table.optional("stride", Value::sizes)?.unwrap_or([1, 1]);
    let dilation = table.optional("dilation", Value::sizes)?.unwrap_or([1, 1]);
    let padding = table.optional("padding", |value| padding(value, kernel, stride, dilation))?;
    let op = ops::Conv2d::builder(shape, out_channels, kernel)
        .stride(stride)
        .padding(padding.unwrap_or([0, 0]))
        .dilation(dilation)
        .groups(table.optional("groups", Value::whole)?.unwrap_or(1))
        .build()
        .map_err(|error| table.error(error))?;
    let [_, channels, height, width] = op.output_shape();
    Ok((LayerKind::Conv2d { op, bias: bias(table)? }, Shape::Image { channels, height, width }))
}

/// Sizes, or one of PyTorch's two words.
fn padding(
    value: &Value,
    kernel: [usize; 2],
    stride: [usize; 2],
    dilation: [usize; 2],
) -> Result<[usize; 2]> {
    if !value.is_text() {
        return value.sizes();
    }
    let keeps_size = value.choice("words it takes", &[("valid", false), ("same", true)])?;
    if !keeps_size {
        return Ok([0, 0]);
    }
    if stride != [1, 1] {
        return Err(value.error("padding \"same\" needs a stride of 1; give it as a number"));
    }
    let taps = kernel.map(|size| size.saturating_sub(1));
    if (0..2).any(|axis| taps[axis] % 2 == 1 && dilation[axis] % 2 == 1) {
        return Err(value.error(
            "padding \"same\" would add more on one side than on the other; use an odd \
             kernel_size, or give the padding as a number",
        ));
    }
    Ok([0, 1].map(|axis| taps[axis].saturating_mul(dilation[axis]) / 2))
}

fn linear(table: &Table, input: Shape) -> Result<(LayerKind, Shape)> {
    let Shape::Features(in_features) = input else {
        return Err(table.error(format!(
            "linear needs features, but its input is an image of {input}; add a layer with \
             type = \"flatten\" before it"
        )));
    };
    let out_features = table.require("out_features", "it, such as out_features = 10")?.whole()?;
    let op = ops::Linear::new(1, in_features, out_features).map_err(|error| table.error(error))?;
    Ok((LayerKind::Linear { op, bias: bias(table)? }, Shape::Features(out_features)))
}

fn bias(table: &Table) -> Result<bool> {
    Ok(table.optional("bias", Value::flag)?.unwrap_or(true))
}

fn batch_norm2d(table: &Table, input: Shape) -> Result<(LayerKind, Shape)> {
    let [_, channels, height, width] = image(table, "batch_norm2d", input)?;
    let (eps, momentum) =
        (table.optional("eps", Value::number)?, table.optional("momentum", Value::number)?);
    let op = BatchNorm::new(height * width, channels)
        .and_then(|op| eps.into_iter().try_fold(op, BatchNorm::with_eps))
        .and_then(|op| momentum.into_iter().try_fold(op, BatchNorm::with_momentum));
    Ok((LayerKind::BatchNorm2d(op.map_err(|error| table.error(error))?), input))
}

fn max_pool2d(table: &Table, input: Shape) -> Result<(LayerKind, Shape)> {
    let (shape, [kernel, stride, padding]) = (image(table, "max_pool2d", input)?, window(table)?);
    pool(table, Pool2d::max(shape, kernel, stride, padding))
}

fn avg_pool2d(table: &Table, input: Shape) -> Result<(LayerKind, Shape)> {
    let (shape, [kernel, stride, padding]) = (image(table, "avg_pool2d", input)?, window(table)?);
    pool(table, Pool2d::average(shape, kernel, stride, padding))
}

fn adaptive_avg_pool2d(table: &Table, input: Shape) -> Result<(LayerKind, Shape)> {
    let shape = image(table, "adaptive_avg_pool2d", input)?;
    let size = table.require("output_size", "it, such as output_size = 1")?.sizes()?;
    pool(table, Pool2d::adaptive_average(shape, size))
}

/// A pool's kernel, stride and padding.
fn window(table: &Table) -> Result<[[usize; 2]; 3]> {
    let kernel = table.require("kernel_size", "it, such as kernel_size = 2")?.sizes()?;
    let stride = table.optional("stride", Value::sizes)?.unwrap_or(kernel);
    Ok([kernel, stride, table.optional("padding", Value::sizes)?.unwrap_or([0, 0])])
}

fn pool(table: &Table, op: Result<Pool2d>) -> Result<(LayerKind, Shape)> {
    let op = op.map_err(|error| table.error(error))?;
    let [_, channels, height, width] = op.output_shape();
    Ok((LayerKind::Pool2d(op), Shape::Image { channels, height, width }))
}

fn leaky_relu(table: &Table, input: Shape) -> Result<(LayerKind, Shape)> {
    let slope = table.optional("negative_slope", Value::number)?.unwrap_or(DEFAULT_SLOPE);
    if !(slope as f32).is_finite() {
        return Err(table.error(format!("negative_slope {slope:?} must be a finite f32")));
    }
    Ok((LayerKind::Activation(Activation::LeakyRelu(slope as f32)), input))
}

fn relu(_: &Table, input: Shape) -> Result<(LayerKind, Shape)> {
    Ok((LayerKind::Activation(Activation::Relu), input))
}

fn sigmoid(_: &Table, input: Shape) -> Result<(LayerKind, Shape)> {
    Ok((LayerKind::Activation(Activation::Sigmoid), input))
}

fn flatten(_: &Table, input: Shape) -> Result<(LayerKind, Shape)> {
    Ok((LayerKind::Flatten, Shape::Features(input.len())))
}
