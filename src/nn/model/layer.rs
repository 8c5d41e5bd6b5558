//! The layers of a model file, and the shapes that pass between them.

use std::collections::HashMap;

use super::suggest::{self, UNSUPPORTED};
use super::table::{Table, Value};
use crate::Result;
use crate::ops::{self, Activation};
use crate::tensor::Shape;

/// What a file with no layers should add.
pub(super) const EXAMPLE: &str = "a [[layer]] table for each layer, with keys such as \
                                  type = \"linear\" and out_features = 10";

/// PyTorch's default for `negative_slope`.
const DEFAULT_SLOPE: f64 = 0.01;

/// One checked layer.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LayerSpec {
    /// The prefix of its tensors. No two layers with tensors share one.
    pub name: String,
    pub input: Shape,
    pub output: Shape,
    pub kind: LayerKind,
}

/// What a layer computes. Operations are described for a batch of 1.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum LayerKind {
    Conv2d { op: ops::Conv2d, bias: bool },
    Linear { op: ops::Linear, bias: bool },
    Activation(Activation),
    Flatten,
}

impl LayerSpec {
    /// The number of weights and biases.
    pub fn parameters(&self) -> u64 {
        let (weights, biases, bias) = match self.kind {
            LayerKind::Conv2d { op, bias } => (op.weight_len(), op.out_channels, bias),
            LayerKind::Linear { op, bias } => {
                (op.in_features * op.out_features, op.out_features, bias)
            }
            LayerKind::Activation(_) | LayerKind::Flatten => return 0,
        };
        weights as u64 + if bias { biases as u64 } else { 0 }
    }
}

/// How to read one `type` of layer.
#[derive(Clone, Copy)]
struct Reader {
    /// Its keys, beside `type` and `name`.
    keys: &'static [&'static str],
    /// Gives the layer and its output's shape, from its table and its input's shape.
    read: fn(&Table, Shape) -> Result<(LayerKind, Shape)>,
}

const CONV2D_KEYS: &[&str] =
    &["out_channels", "kernel_size", "stride", "padding", "dilation", "groups", "bias"];

const TYPES: [(&str, Reader); 6] = [
    ("conv2d", Reader { keys: CONV2D_KEYS, read: conv2d }),
    ("linear", Reader { keys: &["out_features", "bias"], read: linear }),
    ("leaky_relu", Reader { keys: &["negative_slope"], read: leaky_relu }),
    ("relu", Reader { keys: &[], read: relu }),
    ("sigmoid", Reader { keys: &[], read: sigmoid }),
    ("flatten", Reader { keys: &[], read: flatten }),
];

const UNSUPPORTED_TYPES: [&str; 5] =
    ["batch_norm2d", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "residual"];

/// How messages refer to a layer.
pub(super) fn title(name: &str) -> String {
    format!("layer {:?}", suggest::excerpt(name))
}

/// Reads a list of layers, each of which takes the result of the one before.
pub(super) fn parse_chain(list: &Value, mut input: Shape) -> Result<Vec<LayerSpec>> {
    let mut layers = Vec::new();
    let mut owners = HashMap::new();
    let mut parameters = 0;
    for (position, item) in list.items("a list of tables, each headed [[layer]]")?.enumerate() {
        let table = item.table()?.called(title(&position.to_string()));
        let given_name = table.optional("name", parse_name)?;
        let name = given_name.map_or_else(|| position.to_string(), String::from);
        let table = table.called(title(&name));
        let (kind, output) = parse_layer(&table, input)?;
        let layer = LayerSpec { name, input, output, kind };

        // An unnamed activation claims no name, so a model can keep the numbers of an
        // `nn.Sequential` from which, say, dropout was left out.
        if (given_name.is_some() || layer.parameters() > 0)
            && let Some(owner) = owners.insert(layer.name.clone(), item)
        {
            return Err(table.error(format!(
                "name is already taken by the layer on line {}; give each layer its own",
                owner.line()
            )));
        }
        parameters += layer.parameters();
        if parameters > ops::MAX_ELEMENTS as u64 {
            return Err(table.error("the model is past the limit of 2^48 parameters; shrink it"));
        }
        input = output;
        layers.push(layer);
    }
    if layers.is_empty() {
        return Err(list.error(format!("the model has no layers; add {EXAMPLE}")));
    }
    Ok(layers)
}

fn parse_name<'a>(value: &Value<'a>) -> Result<&'a str> {
    let name = value.text()?;
    if name.trim().is_empty() {
        Err(value.error("name is empty; remove it to name the layer by its position"))
    } else if name.contains(char::REPLACEMENT_CHARACTER) {
        Err(value.error("name is not valid UTF-8; save the file as UTF-8"))
    } else if name.contains(char::is_control)
        || name.split('.').any(|part| part.is_empty() || part != part.trim())
    {
        Err(value.mismatch("words joined by dots, such as \"features.0\""))
    } else {
        Ok(name)
    }
}

fn parse_layer(table: &Table, input: Shape) -> Result<(LayerKind, Shape)> {
    let explain = |key: &str| match key {
        "in_channels" | "in_features" => {
            Some("is inferred from the layer before; remove it".into())
        }
        "inplace" => Some("is chosen automatically; remove it".into()),
        _ if super::settings::KEYS.contains(&key) => Some("belongs in the [train] table".into()),
        _ => super::misplaced(key),
    };
    let allow = |keys: &[&str]| table.allow_only(&[&["type", "name"], keys].concat(), explain);

    if table.get("type").is_none() {
        // It may be there, misspelt.
        let mut keys: Vec<&str> = TYPES.iter().flat_map(|(_, of)| of.keys).copied().collect();
        keys.sort_unstable();
        keys.dedup();
        allow(&keys)?;
    }
    let kind = table.require("type", "one, such as type = \"linear\"")?;
    let word = kind.text()?;
    if UNSUPPORTED_TYPES.contains(&word) {
        let types = suggest::list(&suggest::names(&TYPES));
        return Err(kind.error(format!("{word} {UNSUPPORTED}; the types are {types}")));
    }
    let reader = kind.choice("types", &TYPES)?;
    allow(reader.keys)?;
    (reader.read)(table, input)
}

fn conv2d(table: &Table, input: Shape) -> Result<(LayerKind, Shape)> {
    let Shape::Image { channels, height, width } = input else {
        return Err(table.error(format!(
            "conv2d needs an image, but its input is {} features; put it before any flatten or \
             linear layer, and give the model an input of [channels, height, width]",
            input.len()
        )));
    };
    let out_channels = table.require("out_channels", "it, such as out_channels = 64")?.whole()?;
    let kernel = table.require("kernel_size", "it, such as kernel_size = 3")?.sizes()?;
    let stride = table.optional("stride", Value::sizes)?.unwrap_or([1, 1]);
    let dilation = table.optional("dilation", Value::sizes)?.unwrap_or([1, 1]);
    let padding = table.optional("padding", |value| padding(value, kernel, stride, dilation))?;
    let op = ops::Conv2d::builder([1, channels, height, width], out_channels, kernel)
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
