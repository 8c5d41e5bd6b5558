//! Recognising a dataset's format, and fitting it to a model.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::array::Array;
use super::budget::Budget;
use super::cifar::{self, CifarFolder};
use super::classes::{self, Role};
use super::dataset::{Contents, Dataset, Samples, Targets};
use super::folder::{self, ImageFolder};
use super::generated::Generated;
use super::idx::{self, IdxFolder};
use super::image::{self, ImageShape};
use super::input::{Format, InputFile, some_of};
use super::npz::Npz;
use super::paths::Paths;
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

/// Whether an existing `file` is the data at `path`, or an image, IDX or CIFAR-10 file inside it.
pub(crate) fn is_read_from(file: &Path, path: &Path) -> bool {
    let (Ok(file), Ok(path)) = (file.canonicalize(), path.canonicalize()) else { return false };
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let is_sample =
        folder::is_image(&file) || idx::role(&name).is_some() || cifar::is_member(&name);
    file.is_file() && (file == path || is_sample && file.starts_with(path))
}

/// Whether a new `folder`, whose path is canonical, would be taken for a class of the data at `path`.
pub(crate) fn would_be_a_class(folder: &Path, path: &Path) -> bool {
    let classes = match Layout::of(path) {
        Ok(Layout::Images(classes) | Layout::Split { train: classes, .. }) => classes,
        _ => return false,
    };
    let is_hidden =
        folder.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    !is_hidden && !folder.exists() && classes.canonicalize().ok().as_deref() == folder.parent()
}

/// What a path holds.
enum Layout {
    File(PathBuf),
    Idx(IdxFolder),
    Cifar(CifarFolder),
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
        } else if let Some(folder) = CifarFolder::find(path)? {
            Self::Cifar(folder)
        } else {
            Self::Images(path.to_owned())
        })
    }

    fn has_test_split(&self) -> bool {
        match self {
            Self::Idx(folder) => folder.has(idx::TEST),
            Self::Cifar(folder) => folder.has_test_split(),
            Self::Split { test, .. } => test.is_some(),
            Self::File(_) | Self::Images(_) => false,
        }
    }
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
            Layout::Cifar(folder) => self.cifar(folder, role),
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
            return self.images(path, Paths::one(path));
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
            other => Err(other.not_data(&file.path)),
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

    fn cifar(&mut self, found: &CifarFolder, role: Role) -> Result<Contents> {
        let (mut warnings, mut labels, mut files) = (Vec::new(), Vec::new(), Vec::new());
        let paths = match role {
            Role::Training => found.training_files(&mut warnings)?,
            _ => found.test_files()?,
        };
        let own = if self.task.is_some() { found.class_names()? } else { None };
        for path in paths {
            let labels = self.task.map(|_| &mut labels);
            files.push(found.read(path, labels, own.as_ref().map(Vec::len), &mut self.budget)?);
        }
        let (path, len) = (&found.folder, files.iter().map(|file| file.len).sum());
        let shape = [&[len], &cifar::SHAPE[..]].concat();
        check_shape(&shape, self.input).map_err(|error| error.at(path.display()))?;
        let class_names = own.zip(self.task).map(|(own, task)| {
            classes::of_numbered(own, &mut labels, role, task, &mut warnings, path)
        });
        let mut contents =
            Contents { warnings, class_names, ..self.unlabelled(len, Samples::Cifar(files)) };
        self.label(&mut contents, path, Array::of_classes(&labels))?;
        Ok(contents)
    }

    fn array(&self, path: &Path, x: Array, pixels: bool) -> Result<Contents> {
        check_shape(&x.shape, self.input).map_err(|error| error.at(path.display()))?;
        let len = x.shape[0];
        Ok(self.unlabelled(len, Samples::Array { path: path.to_owned(), array: x, pixels }))
    }

    fn images(&self, place: &Path, paths: Paths) -> Result<Contents> {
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
        let mut found = ImageFolder::scan(path)?;
        let mut warnings = found.warnings();
        let Some(task) = self.task else {
            return Ok(Contents { warnings, ..self.images(path, found.paths)? });
        };
        let (names, numbers) = classes::of_images(&mut found, role, task, &mut warnings, path)?;
        let mut contents =
            Contents { warnings, class_names: Some(names), ..self.images(path, found.paths)? };
        self.label(&mut contents, path, Array::of_classes(&numbers))?;
        Ok(contents)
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
