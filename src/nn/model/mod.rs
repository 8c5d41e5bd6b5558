//! Model files: a network's layers, loss and training settings, in TOML.

mod augment;
mod builtin;
mod chain;
mod layer;
mod readers;
mod settings;
mod suggest;
mod table;
#[cfg(test)]
mod tests;
mod text;

use std::io;
use std::path::Path;

pub(crate) use layer::{LayerKind, LayerSpec};
pub use settings::{OptimizerKind, RateSchedule, Settings};

use crate::data::Augmentation;
use crate::ops::{self, Activation, Loss};
use crate::tensor::Shape;
use crate::{Error, Result};
use builtin::BUILTINS;
use table::{Document, Table};

const LOSSES: [(&str, Loss); 4] = [
    ("bce_with_logits", Loss::BceWithLogits),
    ("bce", Loss::Bce),
    ("cross_entropy", Loss::CrossEntropy),
    ("mse", Loss::Mse),
];

/// The keys at the top of a file.
const KEYS: [&str; 5] = ["input", "loss", "augment", "train", "layer"];

/// A checked description of a network. It holds no weights, so it is small whatever it describes.
///
/// ```
/// use gradwire::nn::Model;
///
/// let text = r#"
///     input = [1, 8, 8]
///     loss = "cross_entropy"
///     layer = [{ type = "flatten" }, { type = "linear", out_features = 10 }]
/// "#;
/// assert_eq!(Model::parse(text, "digits.toml")?.parameters(), 650);
/// assert_eq!(Model::open("discriminator")?.parameters(), 138_905_153);
/// # Ok::<(), gradwire::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Model {
    /// The file's path or the built-in name, for messages.
    pub(crate) origin: String,
    pub(crate) input: Shape,
    /// Never empty. [`Self::all_layers`] also has those inside residuals.
    pub(crate) layers: Vec<LayerSpec>,
    /// The loss, and the line that names it.
    pub(crate) loss: Option<(Loss, usize)>,
    pub(crate) augment: Augmentation,
    settings: Settings,
}

impl Model {
    /// The built-in model of this name, or else the model file at this path.
    pub fn open(name_or_path: impl AsRef<Path>) -> Result<Self> {
        let path = name_or_path.as_ref();
        let origin = path.display().to_string();
        if let Some(source) = builtin::source(&origin) {
            return Self::parse(source, &origin);
        }
        match text::read(path) {
            Ok(text) => Self::parse(&text, &origin),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Error::input(format!(
                "\"{origin}\" is neither a model file nor a built-in model; {}",
                suggest::advice(&origin, "built-in models", &suggest::names(&BUILTINS))
            ))),
            Err(error) => Err(Error::input(format!("{origin}: {error}"))),
        }
    }

    /// Reads the text of a model file. Errors name `origin` as the file.
    pub fn parse(text: &str, origin: &str) -> Result<Self> {
        let text = text::tidy(text).map_err(|error| error.at(origin))?;
        let document = Document::parse(&text, origin)?;
        let top = document.top();
        top.allow_only(&KEYS, |key| match key {
            _ if settings::KEYS.contains(&key) => Some("belongs in the [train] table".into()),
            _ => None,
        })?;
        let loss = match top.get("loss") {
            Some(loss) => Some((loss.choice("losses", &LOSSES)?, loss.line())),
            None => None,
        };
        let settings = match top.get("train") {
            Some(train) => Settings::parse(&train.table()?.called("[train]"))?,
            None => Settings::default(),
        };
        let input = parse_input(&top)?;
        let augment = augment::parse(&top, input)?;
        let layers = chain::parse(&top.require("layer", chain::EXAMPLE)?, input)?;
        Ok(Self { origin: origin.into(), input, layers, loss, augment, settings })
    }

    /// The model file of a built-in model: `discriminator`, `fashion`, `vgg11`, `vgg13`, `vgg16`,
    /// `vgg19`, `resnet18`, `resnet34`, `resnet50` or `resnet101`.
    pub fn builtin_source(name: &str) -> Result<&'static str> {
        builtin::source(name).ok_or_else(|| {
            suggest::unknown("built-in model", name, "built-in models", &suggest::names(&BUILTINS))
        })
    }

    /// The number of weights and biases. Running statistics are not among them.
    pub fn parameters(&self) -> u64 {
        self.all_layers().map(LayerSpec::parameters).sum()
    }

    /// Each convolution, in order, over `batch` images.
    pub fn convolutions(&self, batch: usize) -> Result<Vec<ops::Conv2d>> {
        let resize = |layer: &LayerSpec| match layer.kind {
            LayerKind::Conv2d { op, .. } => Some(
                op.with_batch(batch)
                    .map_err(|error| error.at(layer::title(&layer.name)).at(&self.origin)),
            ),
            _ => None,
        };
        self.all_layers().filter_map(resize).collect()
    }

    /// The file's `[train]` table.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Every layer at any depth, in the file's order.
    pub(crate) fn all_layers(&self) -> impl Iterator<Item = &LayerSpec> {
        layer::walk(&self.layers)
    }

    pub(crate) fn batch_norms(&self) -> impl Iterator<Item = (&str, ops::BatchNorm)> {
        self.all_layers().filter_map(|layer| match layer.kind {
            LayerKind::BatchNorm2d(op) => Some((layer.name.as_str(), op)),
            _ => None,
        })
    }

    /// The setting that decides how many outputs the model has.
    pub(crate) fn output_setting(&self) -> String {
        let setting = |layer: &LayerSpec| match layer.kind {
            LayerKind::Conv2d { op, .. } if op.out_channels == self.output().len() => {
                Some(format!("out_channels of layer {:?}", layer.name))
            }
            LayerKind::Linear { .. } => Some(format!("out_features of layer {:?}", layer.name)),
            _ => None,
        };
        let sets_width = |layer: &&LayerSpec| {
            use LayerKind::{Conv2d, Linear, Residual};
            matches!(layer.kind, Conv2d { .. } | Linear { .. } | Residual { .. })
        };
        let new = || "out_features of a new linear layer, after a flatten at the end,".to_owned();
        self.layers.iter().rfind(sets_width).and_then(setting).unwrap_or_else(new)
    }

    /// The shape of the last layer's result, for one sample.
    pub(crate) fn output(&self) -> Shape {
        self.layers.last().map_or(self.input, |layer| layer.output)
    }

    /// The loss, if the model can be trained with it. Prediction needs none of this to hold.
    pub(crate) fn training_loss(&self) -> Result<Loss> {
        let Some((loss, line)) = self.loss else {
            return Err(Error::input(format!(
                "{}: training needs a loss; add a line such as loss = \"cross_entropy\" at the \
                 top of the file (the losses are {})",
                self.origin,
                suggest::list(&suggest::names(&LOSSES))
            )));
        };
        if self.parameters() == 0 {
            return Err(Error::input(format!(
                "{}: the model has no parameters to train; add a linear or conv2d layer",
                self.origin
            )));
        }
        let fault = match (loss, self.output()) {
            (Loss::CrossEntropy, image @ Shape::Image { .. }) => format!(
                "cross_entropy needs one score for each class, but the model ends in an image of \
                 {image}; add a flatten layer, and a linear layer with one output for each class"
            ),
            (Loss::CrossEntropy, Shape::Features(1)) => "cross_entropy of a single output is \
                always 0; use loss = \"bce_with_logits\", or give the last layer one output for \
                each class"
                .into(),
            (Loss::Bce, _) if !self.ends_in_sigmoid() => "bce needs probabilities, but the model \
                does not end in a sigmoid; use loss = \"bce_with_logits\", or add a sigmoid layer"
                .into(),
            _ => return Ok(loss),
        };
        Err(Error::input(format!("{}:{line}: {fault}", self.origin)))
    }

    pub(crate) fn ends_in_sigmoid(&self) -> bool {
        // A pool of probabilities gives probabilities.
        let keeps_range =
            |kind: &LayerKind| matches!(kind, LayerKind::Flatten | LayerKind::Pool2d(_));
        let last = self.layers.iter().rfind(|layer| !keeps_range(&layer.kind));
        last.is_some_and(|layer| layer.kind == LayerKind::Activation(Activation::Sigmoid))
    }
}

fn parse_input(top: &Table) -> Result<Shape> {
    const EXPECTED: &str = "the shape of one sample, [channels, height, width] or [features]";
    let value = top.require("input", "input = [3, 32, 32] at the top of the file")?;
    let dims = value.items(EXPECTED)?.map(|dim| dim.whole()).collect::<Result<Vec<usize>>>()?;
    if dims.contains(&0) {
        return Err(value.error(format!("input {dims:?} is empty; no size may be 0")));
    }
    ops::elements("an input", &dims).map_err(|error| value.error(error))?;
    match dims[..] {
        [features] => Ok(Shape::Features(features)),
        [channels, height, width] => Ok(Shape::Image { channels, height, width }),
        _ => Err(value.mismatch(EXPECTED)),
    }
}

/// Advice for a top-level key that was written below a table's header, and so fell into the table.
fn misplaced(key: &str) -> Option<String> {
    KEYS.contains(&key).then(|| "belongs at the top of the file, above the first table".into())
}
