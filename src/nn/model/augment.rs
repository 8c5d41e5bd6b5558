//! The `augment` list of a model file, in torchvision's argument names and defaults.

use super::table::{Table, Value};
use crate::Result;
use crate::data::augment::{
    Augmentation, Crop, Interpolation, Normalize, PaddingMode, PerChannel, ResizedCrop, Rotation,
    Transform,
};
use crate::tensor::Shape;

const LIST: &str = "a list of tables, such as [{ type = \"random_horizontal_flip\" }]";

/// torchvision's defaults.
const DEFAULT_SCALE: [f64; 2] = [0.08, 1.0];
const DEFAULT_RATIO: [f64; 2] = [3.0 / 4.0, 4.0 / 3.0];
const DEFAULT_FLIP: f64 = 0.5;

/// How to read one `type` of transform, for samples of some shape.
#[derive(Clone, Copy)]
struct Reader {
    /// Its keys, beside `type`.
    keys: &'static [&'static str],
    read: fn(&Table, Shape) -> Result<Transform>,
}

const CROP_KEYS: &[&str] = &["size", "padding", "pad_if_needed", "fill", "padding_mode"];
const RESIZED_CROP_KEYS: &[&str] = &["size", "scale", "ratio", "interpolation", "antialias"];
const ROTATION_KEYS: &[&str] = &["degrees", "interpolation", "expand", "center", "fill"];

const TYPES: [(&str, Reader); 6] = [
    ("random_crop", Reader { keys: CROP_KEYS, read: crop }),
    ("random_resized_crop", Reader { keys: RESIZED_CROP_KEYS, read: resized_crop }),
    ("random_choice", Reader { keys: &["transforms", "p"], read: choice }),
    ("random_horizontal_flip", Reader { keys: &["p"], read: flip }),
    ("random_rotation", Reader { keys: ROTATION_KEYS, read: rotation }),
    ("normalize", Reader { keys: &["mean", "std"], read: normalize }),
];

pub(super) fn parse(top: &Table, input: Shape) -> Result<Augmentation> {
    let Some(list) = top.get("augment") else { return Ok(Augmentation::default()) };
    let transforms = list.items(LIST)?.map(|item| transform(&item, input));
    transforms.collect::<Result<_>>().map(Augmentation)
}

/// The TOML parser's limit on nesting bounds the recursion through choices.
fn transform(item: &Value, input: Shape) -> Result<Transform> {
    let table = item.table()?.called("augment");
    let kind = table.require("type", "one, such as type = \"random_horizontal_flip\"")?;
    let word = kind.text()?;
    if ["to_tensor", "ToTensor", "resize", "Resize"].contains(&word) {
        return Err(kind.error(format!(
            "{word} is not needed, since images are read at the size of the model's input and \
             divided by 255; remove it"
        )));
    }
    let reader = kind.choice("types", &TYPES)?;
    let table = table.called(format!("augment: {word}"));
    table.allow_only(&[&["type"], reader.keys].concat(), |key| match key {
        "inplace" => Some("is chosen automatically; remove it".into()),
        _ => super::misplaced(key),
    })?;
    (reader.read)(&table, input)
}

fn crop(table: &Table, input: Shape) -> Result<Transform> {
    let [height, width] = size(table, input)?;
    // The sample is never smaller than the crop.
    table.optional("pad_if_needed", Value::flag)?;
    let mode = table.optional("padding_mode", |it| it.choice("modes", &PaddingMode::NAMES))?;
    let mode = mode.unwrap_or(PaddingMode::Constant);
    let padding = table.optional("padding", padding)?.unwrap_or_default();
    let limits = [width, height, width, height].map(|len| mode.limit(len));
    if let Some((side, most)) = padding.into_iter().zip(limits).find(|it| it.0 as usize > it.1) {
        return Err(table.error(format!(
            "padding {side} is more than this padding_mode can mirror of a {height}×{width} \
             input; make it {most} at most"
        )));
    }
    Ok(Transform::Crop(Crop { padding, mode, fill: fill(table, input)? }))
}

fn padding(value: &Value) -> Result<[u32; 4]> {
    const EXPECTED: &str = "a whole number, [across, down] or [left, top, right, bottom]";
    match one_or_more(value, Value::whole)?[..] {
        [all] => Ok([all; 4]),
        [across, down] => Ok([across, down, across, down]),
        [left, top, right, bottom] => Ok([left, top, right, bottom]),
        _ => Err(value.mismatch(EXPECTED)),
    }
}

fn resized_crop(table: &Table, input: Shape) -> Result<Transform> {
    size(table, input)?;
    table.optional("interpolation", |it| it.choice("supported ones", &[("bilinear", ())]))?;
    if table.optional("antialias", Value::flag)? == Some(false) {
        return Err(table.error("antialias cannot be turned off; remove it"));
    }
    let scale = table.optional("scale", range)?.unwrap_or(DEFAULT_SCALE);
    if scale[0] < 0.0 || scale[0] > 1.0 || scale[1] == 0.0 {
        return Err(table.error(format!(
            "scale {scale:?} is the crop's share of the area; keep it between 0 and 1"
        )));
    }
    let ratio = table.optional("ratio", range)?.unwrap_or(DEFAULT_RATIO);
    if ratio[0] <= 0.0 {
        return Err(table.error(format!(
            "ratio {ratio:?} is the crop's width over its height; keep it above 0"
        )));
    }
    Ok(Transform::ResizedCrop(ResizedCrop { scale, ratio }))
}

fn choice(table: &Table, input: Shape) -> Result<Transform> {
    let list = table.require("transforms", LIST)?;
    let option = |item: Value| match transform(&item, input)? {
        Transform::Normalize(_) => Err(item.error(
            "normalize also applies to evaluation, so it cannot be left to chance; move it out \
             of the choice",
        )),
        other => Ok(other),
    };
    let options = list.items(LIST)?.map(option).collect::<Result<Vec<_>>>()?;
    if options.is_empty() {
        return Err(list.error("transforms is empty; list some, or remove the choice"));
    }
    let weights = table.optional("p", |it| one_or_more(it, finite))?;
    let weights = weights.unwrap_or_else(|| vec![1.0; options.len()]);
    let sum: f64 = weights.iter().sum();
    if weights.len() != options.len() || weights.iter().any(|&p| p < 0.0) || sum == 0.0 {
        return Err(table.error(format!(
            "p must hold a weight for each of the {} transforms, none negative and not all 0",
            options.len()
        )));
    }
    let options = options.into_iter().zip(weights).filter(|&(_, weight)| weight > 0.0);
    Ok(Transform::Choice(options.map(|(option, weight)| (option, weight / sum)).collect()))
}

fn flip(table: &Table, input: Shape) -> Result<Transform> {
    sides(table, input)?;
    let p = table.optional("p", |value| match value.number()? {
        p @ 0.0..=1.0 => Ok(p),
        _ => Err(value.mismatch("a probability, from 0 to 1")),
    })?;
    Ok(Transform::Flip(p.unwrap_or(DEFAULT_FLIP)))
}

fn rotation(table: &Table, input: Shape) -> Result<Transform> {
    let [height, width] = sides(table, input)?;
    if table.optional("expand", Value::flag)? == Some(true) {
        return Err(table.error("expand would change the size of the model's input; remove it"));
    }
    let value = table.require("degrees", "it, such as degrees = 20")?;
    let degrees = match one_or_more(&value, finite)?[..] {
        [most] if most >= 0.0 => [-most, most],
        [least, most] if least <= most => [least, most],
        _ => return Err(value.mismatch("a number that is not negative, or [least, most]")),
    };
    let interpolation =
        table.optional("interpolation", |it| it.choice("supported ones", &Interpolation::NAMES))?;
    let center = table.optional("center", |value| numbers(value, "[x, y]"))?;
    Ok(Transform::Rotation(Rotation {
        degrees,
        interpolation: interpolation.unwrap_or(Interpolation::Nearest),
        center: center.unwrap_or([width as f64 / 2.0, height as f64 / 2.0]),
        fill: fill(table, input)?,
    }))
}

fn normalize(table: &Table, input: Shape) -> Result<Transform> {
    let mean = per_channel(&table.require("mean", "it, such as mean = [0.5]")?, input)?;
    let value = table.require("std", "it, such as std = [0.5]")?;
    let std = per_channel(&value, input)?;
    if std.0.iter().any(|&std| std < f32::MIN_POSITIVE) {
        return Err(value.mismatch("above 0"));
    }
    Ok(Transform::Normalize(Normalize { mean, std }))
}

/// The height and width of the samples, for a transform that needs images.
fn sides(table: &Table, input: Shape) -> Result<[usize; 2]> {
    match input {
        Shape::Image { height, width, .. } => Ok([height, width]),
        Shape::Features(_) => Err(table.error(format!(
            "it needs an image, but the model's input is {input}; set input = [channels, height, \
             width] and start with a flatten layer, or remove it"
        ))),
    }
}

/// A crop's size, which must be the input's because evaluation does not crop.
fn size(table: &Table, input: Shape) -> Result<[usize; 2]> {
    let sides = sides(table, input)?;
    let edit = format!("size = {sides:?}");
    let value = table.require("size", &edit)?;
    let size = match one_or_more(&value, Value::whole)?[..] {
        [side] => [side; 2],
        [height, width] => [height, width],
        _ => return Err(value.mismatch("a whole number or [height, width]")),
    };
    if size != sides {
        return Err(value.error(format!(
            "size {size:?} differs from the model's input {input}; set {edit}, or change input"
        )));
    }
    Ok(size)
}

fn fill(table: &Table, input: Shape) -> Result<PerChannel> {
    let fill = table.optional("fill", |value| per_channel(value, input))?;
    Ok(fill.unwrap_or(PerChannel(vec![0.0])))
}

fn per_channel(value: &Value, input: Shape) -> Result<PerChannel> {
    let (values, channels) = (one_or_more(value, finite)?, input.dims()[0]);
    if values.len() != 1 && values.len() != channels {
        let each = format!("one number, or a list of {channels} for the input {input}");
        return Err(value.mismatch(&each));
    }
    Ok(PerChannel(values.into_iter().map(|value| value as f32).collect()))
}

fn range(value: &Value) -> Result<[f64; 2]> {
    const EXPECTED: &str = "[least, most]";
    let range = numbers(value, EXPECTED)?;
    if range[0] <= range[1] { Ok(range) } else { Err(value.mismatch(EXPECTED)) }
}

fn numbers(value: &Value, expected: &str) -> Result<[f64; 2]> {
    let [first, second] = value.pair(expected)?;
    Ok([finite(&first)?, finite(&second)?])
}

fn finite(value: &Value) -> Result<f64> {
    let number = value.number()?;
    if (number as f32).is_finite() { Ok(number) } else { Err(value.mismatch("a finite f32")) }
}

/// The items of a list, or a value by itself.
fn one_or_more<'a, T>(value: &Value<'a>, read: impl Fn(&Value<'a>) -> Result<T>) -> Result<Vec<T>> {
    match value.items("") {
        Ok(items) => items.map(|item| read(&item)).collect(),
        Err(_) => Ok(vec![read(value)?]),
    }
}
