//! Numbering a dataset's named classes, so that a number means what it does to the model.

use std::collections::HashMap;
use std::path::Path;

use super::folder::{self, ImageFolder};
use super::input::some_of;
use super::{Task, labels};
use crate::error::ensure;
use crate::{Error, Result};

/// What a dataset is opened for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role<'a> {
    Training,
    /// `classes` are the training set's names, or else the starting weights'.
    Evaluation {
        classes: Option<&'a [String]>,
    },
    Prediction,
}

/// The names of the classes, and each image's class number.
pub(super) fn of_images(
    found: &mut ImageFolder,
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
    warnings.extend(found.skip_loose());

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
    let by_name: HashMap<_, _> = names.iter().zip(0_u32..).collect();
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

/// The names of classes that come numbered, as `own` lists them. If the model knows them all, its
/// numbers replace those in `labels`.
pub(super) fn of_numbered(
    own: Vec<String>,
    labels: &mut [u32],
    role: Role,
    task: &Task,
    warnings: &mut Vec<String>,
    path: &Path,
) -> Vec<String> {
    let (known, outcome) = match role {
        Role::Evaluation { classes } => (classes, "are taken by number for the model's"),
        _ => (task.classes.as_deref(), "replace those of the weights"),
    };
    let Some(known) = known.filter(|&known| known != own) else { return own };
    let by_name: HashMap<_, _> = known.iter().zip(0_u32..).collect();
    let numbers: Option<Vec<_>> = own.iter().map(|name| by_name.get(name)).collect();
    let Some(numbers) = numbers else {
        let (place, names, known) = (path.display(), some_of(&own), some_of(known));
        warnings.push(format!("{place}: its classes, {names}, {outcome}, {known}"));
        return own;
    };
    labels.iter_mut().for_each(|label| *label = *numbers[*label as usize]);
    known.to_vec()
}
