//! Recognising a dataset's format, and fitting it to a model.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::array::Array;
use super::budget::Budget;
use super::dataset::{Contents, Dataset, Samples, Targets};
use super::folder::{self, ImageFolder};
use super::generated::Generated;
use super::idx::{self, IdxFolder};
use super::image::{self, ImageShape};
use super::input::{Format, InputFile, some_of};
use super::npz::Npz;
use super::{Loading, Task, TensorFile, labels};
use crate::error::ensure;
use crate::tensor::Shape;
use crate::{Error, Result};

/// The training set, generated if there is no `data`, and the evaluation set: `eval`, or else the
/// test split of `data`. Every label of both is checked against `task`.
pub(crate) fn open_training(
    data: Option<&Path>,
    eval: Option<&Path>,
    task: &Task,
) -> Result<(Dataset, Option<Dataset>)> {
    let Task { input, seed, memory, ref loading, .. } = *task;
    let mut opener = Opener { input, task: Some(task), loading, budget: Budget::new(memory) };
    let data = data.map(Layout::of).transpose()?;
    let eval = eval.map(Layout::of).transpose()?;
    let mut training = match &data {
        Some(data) => opener.open(data, Role::Training)?,
        None => Generated::contents(task)?,
    };
    training.warnings.extend(loading.augment.doubts(training.samples.are_pixels()));
    let training = Dataset::new(training, loading.clone(), seed);
    let role = Role::Evaluation { classes: training.class_names().or(task.classes.as_deref()) };
    let evaluation = eval.or(data.filter(Layout::has_test_split));
    let evaluation = evaluation.map(|layout| opener.open_held_out(&layout, role)).transpose()?;
    Ok((training, evaluation))
}

/// Samples with no targets: a file of arrays, one image, a folder of images, or a test split.
pub(crate) fn open_prediction(
    path: &Path,
    input: Shape,
    memory: u64,
    loading: &Loading,
) -> Result<Dataset> {
    let mut opener = Opener { input, task: None, loading, budget: Budget::new(memory) };
    opener.open_held_out(&Layout::of(path)?, Role::Prediction)
}

/// Whether an existing `file` is the data at `path`, or an image or IDX file inside it.
pub(crate) fn is_read_from(file: &Path, path: &Path) -> bool {
    let (Ok(file), Ok(path)) = (file.canonicalize(), path.canonicalize()) else { return false };
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let is_sample = folder::is_image(&file) || idx::role(&name).is_some();
    file.is_file() && (file == path || is_sample && file.starts_with(path))
}

/// What a path holds.
enum Layout {
    File(PathBuf),
    Idx(IdxFolder),
    Images(PathBuf),
    Split { train: PathBuf, test: Option<PathBuf> },
}

impl Layout {
    fn of(path: &Path) -> Result<Self> {
        ensure!(!path.as_os_str().is_empty(), "the data path is empty; give a file or a folder");
        Ok(if !path.is_dir() {
            Self::File(path.to_owned())
        } else if let Some(folder) = IdxFolder::find(path)? {
            Self::Idx(folder)
        } else if let Some((train, test)) = folder::split(path)? {
            Self::Split { train, test }
        } else {
            Self::Images(path.to_owned())
        })
    }

    fn has_test_split(&self) -> bool {
        match self {
            Self::Idx(folder) => folder.has(idx::TEST),
            Self::Split { test, .. } => test.is_some(),
            Self::File(_) | Self::Images(_) => false,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Role<'a> {
    Training,
    /// `classes` are the training set's names, or else the starting weights'.
    Evaluation {
        classes: Option<&'a [String]>,
    },
    Prediction,
}

struct Opener<'a> {
    input: Shape,
    /// None if no labels are needed.
    task: Option<&'a Task>,
    loading: &'a Loading,
    budget: Budget,
}

impl Opener<'_> {
    fn open_held_out(&mut self, layout: &Layout, role: Role) -> Result<Dataset> {
        let loading = Loading { augment: self.loading.augment.for_evaluation(), ..*self.loading };
        Ok(Dataset::new(self.open(layout, role)?, loading, 0))
    }

    fn open(&mut self, layout: &Layout, role: Role) -> Result<Contents> {
        let is_training = role == Role::Training;
        match layout {
            Layout::File(path) => self.file(path),
            Layout::Idx(folder) => {
                self.idx(folder, if is_training { idx::TRAIN } else { idx::TEST })
            }
            Layout::Images(folder) => self.image_folder(folder, role),
            Layout::Split { train, .. } if is_training => self.image_folder(train, role),
            Layout::Split { test: Some(test), .. } => self.image_folder(test, role),
            Layout::Split { train, test: None } => {
                let message =
                    "there is no test or val folder beside it; to use it, give its own path";
                Err(Error::input(message).at(train.display()))
            }
        }
    }

    fn file(&mut self, path: &Path) -> Result<Contents> {
        let place = |error: Error| error.at(path.display());
        let file = Arc::new(InputFile::open(path).map_err(place)?);
        let format = file.format().map_err(place)?;
        if format == Format::Image && self.task.is_none() {
            return self.images(path, vec![path.to_owned()]);
        }
        let (x, y) = self.x_and_y(&file, format).map_err(place)?;
        let mut contents = self.array(path, x, false)?;
        if let Some(y) = y {
            self.label(&mut contents, path, y)?;
        }
        Ok(contents)
    }

    fn x_and_y(&mut self, file: &Arc<InputFile>, format: Format) -> Result<(Array, Option<Array>)> {
        let labelled = self.task.is_some();
        let pair = |names: Vec<String>, read: &mut dyn FnMut(&str) -> Result<Array>| {
            for wanted in ["x", "y"].into_iter().take(1 + usize::from(labelled)) {
                ensure!(
                    names.iter().any(|name| name == wanted),
                    "there is no array {wanted:?}, and the file holds {}; save the samples as x \
                     and their labels as y, as in numpy.savez(\"data.npz\", x=samples, y=labels)",
                    some_of(&names)
                );
            }
            let mut read = |name| read(name).map_err(|error| error.at(format!("array {name:?}")));
            Ok((read("x")?, labelled.then(|| read("y")).transpose()?))
        };
        match format {
            Format::Safetensors => {
                let tensors = TensorFile::parse(Arc::clone(file))?;
                pair(tensors.names().map(str::to_owned).collect(), &mut |name| tensors.array(name))
            }
            Format::Zip => {
                let mut npz = Npz::open(file)?;
                pair(npz.names().to_vec(), &mut |name| npz.array(name, &mut self.budget))
            }
            other => Err(other.not_data()),
        }
    }

    fn idx(&mut self, folder: &IdxFolder, split: &str) -> Result<Contents> {
        let images = folder.file(split, "images")?;
        let labels = self.task.map(|_| folder.file(split, "labels")).transpose()?;
        let x = idx::read(images, &mut self.budget).map_err(|error| error.at(images.display()))?;
        let mut contents = self.array(images, x, true)?;
        if let Some(labels) = labels {
            let y =
                idx::read(labels, &mut self.budget).map_err(|error| error.at(labels.display()))?;
            self.label(&mut contents, labels, y)?;
        }
        Ok(contents)
    }

    fn array(&self, path: &Path, x: Array, pixels: bool) -> Result<Contents> {
        check_shape(&x.shape, self.input).map_err(|error| error.at(path.display()))?;
        let len = x.shape[0];
        Ok(self.unlabelled(len, Samples::Array { path: path.to_owned(), array: x, pixels }))
    }

    fn images(&self, place: &Path, paths: Vec<PathBuf>) -> Result<Contents> {
        let shape = ImageShape::new(self.input).map_err(|error| error.at(place.display()))?;
        let memory = self.budget.left() / self.loading.threads.max(1) as u64;
        image::check_all(&paths, memory)?;
        Ok(self.unlabelled(paths.len(), Samples::Images { paths, shape, memory }))
    }

    fn unlabelled(&self, len: usize, samples: Samples) -> Contents {
        let (input, targets) = (self.input, Targets::None);
        Contents { len, input, samples, targets, class_names: None, warnings: Vec::new() }
    }

    fn label(&mut self, contents: &mut Contents, path: &Path, y: Array) -> Result<()> {
        if let Some(task) = self.task {
            let Contents { len, targets, warnings, .. } = contents;
            *targets = labels::targets(y, *len, path, task, &mut self.budget, warnings)
                .map_err(|error| error.at(path.display()))?;
        }
        Ok(())
    }

    fn image_folder(&mut self, path: &Path, role: Role) -> Result<Contents> {
        let found = ImageFolder::scan(path)?;
        let mut warnings = found.warnings();
        let Some(task) = self.task else {
            let nested = found.classes.into_iter().flat_map(|class| class.images);
            let paths = found.loose.into_iter().chain(nested).collect();
            return Ok(Contents { warnings, ..self.images(path, paths)? });
        };

        let (names, numbers) = number_classes(&found, role, task, &mut warnings, path)?;
        let paths = found.classes.into_iter().flat_map(|class| class.images).collect();
        let mut contents =
            Contents { warnings, class_names: Some(names), ..self.images(path, paths)? };
        self.label(&mut contents, path, Array::of_classes(&numbers))?;
        Ok(contents)
    }
}

/// The names of the classes, and each image's class number.
fn number_classes(
    found: &ImageFolder,
    role: Role,
    task: &Task,
    warnings: &mut Vec<String>,
    path: &Path,
) -> Result<(Vec<String>, Vec<u32>)> {
    let place = path.display();
    ensure!(
        found.classes.iter().any(|class| !class.images.is_empty()),
        "{place}: its images have no classes; put them in one subfolder for each class{}",
        if role == Role::Training { "" } else { ", or give --eval a folder that has them" }
    );
    warnings.extend(folder::skipped(&found.loose, "image(s) that are in no class folder"));

    let own: Vec<_> = found.classes.iter().map(|class| class.name.clone()).collect();
    let names = match (role, &task.classes) {
        (Role::Evaluation { classes: Some(names) }, _) => names.to_vec(),
        (_, Some(known)) if own.iter().all(|name| known.contains(name)) => known.clone(),
        (_, known) => {
            warnings.extend(known.as_ref().map(|known| {
                let (own, known) = (some_of(&own), some_of(known));
                format!("{place}: its classes, {own}, replace those of the weights, {known}")
            }));
            warnings.extend(doubt(found, role).map(|doubt| format!("{place}: {doubt}")));
            own
        }
    };
    let by_name: std::collections::HashMap<_, _> = names.iter().zip(0_u32..).collect();
    ensure!(by_name.len() == names.len(), "{place}: class names are not valid UTF-8; rename them");
    let mut numbers = Vec::new();
    for class in &found.classes {
        let folder = class.folder.display();
        if class.images.is_empty() {
            // To skip it would renumber the classes after it.
            ensure!(
                role != Role::Training,
                "{folder}: this class has no PNG, JPEG, BMP or WebP images; add some, or remove it"
            );
            continue;
        }
        let number = by_name.get(&class.name).ok_or_else(|| {
            Error::input(format!(
                "{folder}: the model is trained on no such class, only {}; rename or remove it",
                some_of(&names)
            ))
        })?;
        numbers.extend(std::iter::repeat_n(number, class.images.len()));
    }
    labels::check_class_count(names.len(), &some_of(&names), task).map_err(|e| e.at(place))?;
    Ok((names, numbers))
}

/// Why a folder's classes may not be the ones that its owner means.
fn doubt(found: &ImageFolder, role: Role) -> Option<String> {
    let names = some_of(found.classes.iter().map(|class| &class.name));
    let is_split = |class: &folder::Class| {
        let name = class.name.to_lowercase();
        let mut words = name.split(|c: char| !c.is_alphabetic());
        words.any(|word| word.starts_with("train")) && folder::has_subfolders(&class.folder)
    };
    if role != Role::Training {
        Some(format!("the training data has no class names, so {names} are numbered in that order"))
    } else if found.classes.len() == 1 {
        Some(format!(
            "there is only one class, {names}; if it holds the classes, give its own path"
        ))
    } else if found.classes.iter().any(is_split) {
        Some(format!("{names} are taken as classes; for a split, name them train, and test or val"))
    } else {
        None
    }
}

/// Checks the shape of all the samples, `[N, ...]`, against the model's input.
fn check_shape(shape: &[usize], input: Shape) -> Result<()> {
    ensure!(!shape.is_empty(), "the samples are one number; save an array of shape [N, ...]");
    ensure!(!shape.contains(&0), "the samples have shape {shape:?}, and so are empty; save some");
    let squeeze = |dims: &[usize]| dims.iter().copied().filter(|&dim| dim != 1).collect::<Vec<_>>();
    let (sample, wanted) = (&shape[1..], input.dims());
    let len: usize = sample.iter().product();
    if squeeze(sample) == squeeze(&wanted) || input == Shape::Features(len) {
        return Ok(());
    }
    let is_channels = |dim| matches!(dim, 1 | 3 | 4);
    let cure = match (input, sample) {
        _ if squeeze(shape) == squeeze(&wanted) => "for one sample, save x[None]".to_owned(),
        (Shape::Features(_), _) => format!("set input = [{len}]"),
        (_, &[height, width, 1]) if !is_channels(height) => {
            format!("set input = [1, {height}, {width}]")
        }
        (_, &[height, width, channels])
            if wanted == [channels, height, width]
                || is_channels(channels) && !is_channels(height) =>
        {
            format!(
                "the channels seem to come last, so save x.transpose(0, 3, 1, 2), which fits \
                 input = [{channels}, {height}, {width}]"
            )
        }
        (_, &[_, _, _]) => format!("set input = {sample:?}"),
        (_, &[height, width]) => format!("set input = [1, {height}, {width}]"),
        (Shape::Image { channels, height, width }, _) if len == input.len() => {
            format!("save x.reshape(-1, {channels}, {height}, {width}), or set input = [{len}]")
        }
        _ => format!("set input = [{len}]"),
    };
    let message =
        format!("the samples have shape {shape:?}, and the model's input is {input}; {cure}");
    Err(Error::input(message))
}
