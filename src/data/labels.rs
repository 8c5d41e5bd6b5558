//! Checking every label against the model, and saying which edit would fit the data.

use std::path::Path;

use super::Task;
use super::array::{Array, CHUNK_BYTES, reserve};
use super::budget::Budget;
use super::dataset::Targets;
use crate::error::ensure;
use crate::ops::Loss;
use crate::{Error, Result};

/// How far class probabilities may sum from 1 unremarked: bf16 rounds them by up to 0.4%.
const SUM_TOLERANCE: f64 = 0.01;

/// Turns the labels `y` of `samples` samples, read from `path`, into targets for `task`.
pub(super) fn targets(
    y: Array,
    samples: usize,
    path: &Path,
    task: &Task,
    budget: &mut Budget,
    warnings: &mut Vec<String>,
) -> Result<Targets> {
    ensure!(
        y.shape.first() == Some(&samples),
        "there are {samples} samples, but the labels have shape {:?}; give one label or one row of \
         targets for each sample",
        y.shape
    );
    let Task { outputs, last_layer, loss, .. } = task;
    let width = y.len() / samples;
    ensure!(width > 0, "the labels have shape {:?}, and so are empty; save them again", y.shape);
    ensure!(
        width == 1 || width == *outputs,
        "the labels have shape {:?}, which is {width} targets for each sample, and the model gives \
         {outputs}; set {last_layer} to {width}, or save class numbers of shape [{samples}]",
        y.shape
    );
    let survey = Survey::of(&y, width)?;

    if *loss == Loss::CrossEntropy && width == 1 {
        survey.check_classes(task)?;
        budget.spend(4 * samples as u64, "the list of labels", "use fewer samples")?;
        let mut classes = reserve(samples)?;
        scan(&y, |_, class| classes.push(class as u32))?;
        return Ok(Targets::Classes(classes));
    }
    ensure!(
        width == *outputs,
        "there is one label for each sample, but the model gives {outputs} outputs and its loss is \
         not cross_entropy; {}",
        survey.cure_for_one_label(task)
    );
    if *loss != Loss::Mse {
        survey.check_probabilities(task)?;
    }
    if let (Loss::CrossEntropy, Some(Label { sample, value })) = (loss, survey.odd_sum) {
        warnings.push(format!(
            "{}: the class probabilities of sample {sample} sum to {value:.3}, not 1; if a sample \
             can be in several classes, set loss = \"bce_with_logits\"",
            path.display()
        ));
    }
    let are_classes =
        *loss != Loss::Mse || width == 1 && survey.classes().is_some_and(|n| n <= 2.0);
    Ok(Targets::Values { path: path.to_owned(), array: y, width, are_classes })
}

/// Checks that the model can tell `count` class folders apart.
pub(super) fn check_class_count(count: usize, names: &str, task: &Task) -> Result<()> {
    let fits = match task.loss {
        Loss::CrossEntropy => count <= task.outputs,
        Loss::Mse => task.outputs == 1,
        Loss::Bce | Loss::BceWithLogits => task.outputs == 1 && count <= 2,
    };
    ensure!(
        fits,
        "its {count} class folders ({names}) do not fit the model's loss and {} output(s); {}",
        task.outputs,
        cure_for_classes(count as f64, task)
    );
    Ok(())
}

/// The edits that fit a model to class numbers below `count`.
fn cure_for_classes(count: f64, task: &Task) -> String {
    let Task { outputs, last_layer, .. } = task;
    let set_loss = match task.loss {
        Loss::CrossEntropy if count == 2.0 => {
            return format!("set {last_layer} to 2, or set loss = \"bce_with_logits\"");
        }
        Loss::CrossEntropy => return format!("set {last_layer} to {count}"),
        Loss::Bce => "loss = \"cross_entropy\", with no sigmoid at the end",
        Loss::BceWithLogits | Loss::Mse => "loss = \"cross_entropy\"",
    };
    if count <= 2.0 {
        format!("set {last_layer} to 1, or set {set_loss}")
    } else if count <= *outputs as f64 {
        format!("set {set_loss}")
    } else {
        format!("set {last_layer} to {count}, and set {set_loss}")
    }
}

#[derive(Clone, Copy)]
struct Label {
    sample: usize,
    value: f64,
}

impl Label {
    fn error(self, fault: &str, cure: &str) -> Error {
        let Self { sample, value } = self;
        // Most labels were f32, whose 0.1 would print as 0.10000000149011612.
        let is_short = f64::from(value as f32) == value && value.fract() != 0.0;
        let value = if is_short { (value as f32).to_string() } else { value.to_string() };
        Error::input(format!("label {value} of sample {sample} {fault}; {cure}"))
    }
}

/// What one pass over finite labels found.
struct Survey {
    width: usize,
    lowest: Label,
    highest: Label,
    fraction: Option<Label>,
    /// The first sample whose targets do not sum to 1, and their sum.
    odd_sum: Option<Label>,
}

impl Survey {
    fn of(y: &Array, width: usize) -> Result<Self> {
        let [lowest, highest] = [f64::MAX, f64::MIN].map(|value| Label { sample: 0, value });
        let mut survey = Self { width, lowest, highest, fraction: None, odd_sum: None };
        let mut not_finite = None;
        let mut sum = 0.0;
        scan(y, |position, value| {
            let label = Label { sample: position / width, value };
            if !(value as f32).is_finite() {
                not_finite.get_or_insert(label);
            }
            if value < survey.lowest.value {
                survey.lowest = label;
            }
            if value > survey.highest.value {
                survey.highest = label;
            }
            if value.fract() != 0.0 {
                survey.fraction.get_or_insert(label);
            }
            sum += value;
            if position % width == width - 1 {
                if (sum - 1.0).abs() > SUM_TOLERANCE {
                    survey.odd_sum.get_or_insert(Label { value: sum, ..label });
                }
                sum = 0.0;
            }
        })?;
        match not_finite {
            Some(label) => {
                Err(label.error("is not finite in f32", "correct or remove that sample"))
            }
            None => Ok(survey),
        }
    }

    /// The number of classes, if the labels are class numbers.
    fn classes(&self) -> Option<f64> {
        let are_classes = self.width == 1 && self.fraction.is_none() && self.lowest.value >= 0.0;
        are_classes.then_some(self.highest.value + 1.0)
    }

    fn check_classes(&self, task: &Task) -> Result<()> {
        if let Some(label) = self.fraction {
            let cure = match task.outputs {
                1 => "to predict a quantity, set loss = \"mse\"".to_owned(),
                _ => format!(
                    "to predict a quantity, set {} to 1, and set loss = \"mse\"",
                    task.last_layer
                ),
            };
            return Err(label.error("is not a whole class number, as cross_entropy needs", &cure));
        }
        if self.lowest.value < 0.0 {
            let cure = "number the classes from 0, and remove samples that have none";
            return Err(self.lowest.error("is negative", cure));
        }
        if self.highest.value >= task.outputs.min(u32::MAX as usize) as f64 {
            let mut cure = cure_for_classes(self.highest.value + 1.0, task);
            if self.lowest.value == 1.0 && self.highest.value == task.outputs as f64 {
                cure += ", or number the classes from 0 and not from 1";
            }
            let fault = format!("is out of range for the model's {} output(s)", task.outputs);
            return Err(self.highest.error(&fault, &cure));
        }
        Ok(())
    }

    fn check_probabilities(&self, task: &Task) -> Result<()> {
        let label = match (self.lowest, self.highest) {
            (_, highest) if highest.value > 1.0 => highest,
            (lowest, _) if lowest.value < 0.0 => lowest,
            _ => return Ok(()),
        };
        let cure = match self.classes() {
            Some(count) => format!("{}; or use labels 0 and 1", cure_for_classes(count, task)),
            None => "bring the labels within 0 and 1, or set loss = \"mse\"".to_owned(),
        };
        Err(label.error("is out of range for this loss, which takes 0 to 1", &cure))
    }

    fn cure_for_one_label(&self, task: &Task) -> String {
        let one_output = format!("set {} to 1", task.last_layer);
        match self.classes() {
            Some(count) if count > 2.0 && task.loss == Loss::Mse => {
                format!(
                    "for classes, {}; for a quantity, {one_output}",
                    cure_for_classes(count, task)
                )
            }
            Some(count) => cure_for_classes(count, task),
            None => one_output,
        }
    }
}

/// Calls `visit` with each element's position and value.
fn scan(y: &Array, mut visit: impl FnMut(usize, f64)) -> Result<()> {
    const CHUNK: usize = CHUNK_BYTES / size_of::<f64>();
    let (mut values, mut scratch) = (Vec::new(), Vec::new());
    for start in (0..y.len()).step_by(CHUNK) {
        values.resize(CHUNK.min(y.len() - start), 0.0);
        y.read(start, &mut values, &mut scratch)?;
        values.iter().enumerate().for_each(|(offset, &value)| visit(start + offset, value));
    }
    Ok(())
}
