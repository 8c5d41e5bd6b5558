//! Checkpoints: all that a run needs to go on as if it had never stopped. Rank 0 alone reads and
//! writes them, and tells the others what it finds.

mod file;
mod folder;
mod record;
mod tensors;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

pub(super) use folder::step_of;
pub(super) use record::{Record, fingerprint};
use serde::{Deserialize, Serialize};

use self::file::Fault;
use self::folder::{Folder, path_of};
use super::gather::from_first;
use super::options::while_running;
use super::step::Trainer;
use super::{Event, Observer, weights};
use crate::comm::Communicator;
use crate::data::TensorFile;
use crate::error::ensure;
use crate::nn::{Exchange, Model, Rank};
use crate::{Error, Result};

/// A run's folder of checkpoints.
pub(super) struct Checkpoints {
    path: PathBuf,
    survey: Survey,
    /// Rank 0's alone.
    folder: Option<Folder>,
    /// The file to resume from, on rank 0 until it is loaded.
    file: Option<TensorFile>,
}

/// What rank 0 found in the folder.
#[derive(Default, Serialize, Deserialize)]
struct Survey {
    /// The newest whole checkpoint's.
    newest: Option<Record>,
    classes: Option<Vec<String>>,
    /// The steps of those after it, and what is wrong with each.
    damaged: Vec<(u64, String)>,
    is_locked: bool,
}

impl Checkpoints {
    /// Takes the folder for this run, and finds where it resumes. It changes no checkpoint. Every
    /// rank calls this.
    pub fn open(comm: &mut Communicator, path: &Path, resume: bool, model: &Model) -> Result<Self> {
        let folder = (comm.rank() == 0).then(|| Folder::open(path)).transpose()?;
        let found = folder.as_ref().map(|folder| survey(folder, path, resume)).transpose()?;
        let (survey, file) = found.unwrap_or_default();
        let this = Self { path: path.to_owned(), survey: from_first(comm, &survey)?, folder, file };
        if let Some((path, record)) = this.resumed() {
            record.check_model(&path, model)?;
        }
        Ok(this)
    }

    /// The checkpoint that this run continues.
    pub fn resumed(&self) -> Option<(PathBuf, &Record)> {
        self.survey.newest.as_ref().map(|record| (path_of(&self.path, record.step), record))
    }

    /// The class names of the checkpoint that this run continues.
    pub fn class_names(&self) -> Option<Vec<String>> {
        self.survey.classes.clone()
    }

    /// Loads the checkpoint that this run continues, if there is one, and only then tidies the
    /// folder. Every rank calls this, once nothing else can refuse the run.
    pub fn restore<B: Exchange>(
        &mut self,
        rank: &mut Rank<'_, B>,
        trainer: &mut Trainer<'_, B>,
        observe: &mut Observer<'_>,
    ) -> Result<()> {
        let file = self.file.take();
        let instead = match self.resumed() {
            Some((path, record)) => {
                tensors::read(rank, trainer, &path, file.as_ref())?;
                format!("the run goes on from the checkpoint of step {}", record.step)
            }
            None => "no whole checkpoint is left, so the run starts afresh".to_owned(),
        };
        for (step, reason) in &self.survey.damaged {
            let aside = self.folder.as_ref().map(|folder| folder.set_aside(*step)).transpose()?;
            let aside = from_first(rank.comm, &aside.map(|path| path.display().to_string()))?;
            observe(Event::Warning(&format!(
                "{} is damaged ({reason}), and is now {}; {instead}",
                path_of(&self.path, *step).display(),
                aside.unwrap_or_default()
            )))?;
        }
        if !self.survey.is_locked {
            observe(Event::Warning(&format!(
                "{}: its file system has no locks, so see to it that no other run uses this folder",
                self.path.display()
            )))?;
        }
        self.folder.as_ref().map_or(Ok(()), Folder::remove_leftovers)
    }

    /// Returns the new file's path once it is safe on the disk. Every rank calls this, after the
    /// check of its replicas.
    pub fn save<B: Exchange>(
        &self,
        rank: &mut Rank<'_, B>,
        trainer: &Trainer<'_, B>,
        record: &Record,
        classes: Option<&[String]>,
    ) -> Result<PathBuf> {
        let path = path_of(&self.path, record.step);
        tensors::write(rank, trainer, &path, (record, classes))?;
        self.folder
            .as_ref()
            .map_or(Ok(()), |folder| folder.prune(record))
            .map_err(while_running)?;
        rank.comm.barrier()?;
        Ok(path)
    }
}

fn survey(folder: &Folder, path: &Path, resume: bool) -> Result<(Survey, Option<TensorFile>)> {
    let mut survey = Survey { is_locked: folder.is_locked(), ..Survey::default() };
    for step in folder.steps()? {
        ensure!(
            resume,
            "{}: this folder holds checkpoints, up to step {step}; add --resume to continue that \
             run, or give another folder to start a new one",
            path.display()
        );
        let path = path_of(path, step);
        match file::open(&path) {
            Ok((file, record)) => {
                ensure!(
                    record.step == step,
                    "{}: it holds step {}; rename it to that, or move it away",
                    path.display(),
                    record.step
                );
                let classes = weights::class_names(&file);
                return Ok((Survey { newest: Some(record), classes, ..survey }, Some(file)));
            }
            Err(Fault::Damaged(reason)) => survey.damaged.push((step, reason)),
            Err(Fault::Refused(error)) => return Err(error),
        }
    }
    Ok((survey, None))
}

/// For a file that is read as weights: the test of whether a tensor is no part of those. Only a
/// checkpoint has such tensors, and it must be whole.
pub(super) fn extras_of(path: &Path) -> Result<fn(&str) -> bool> {
    if !matches!(file::format(path), Ok(Some(_))) {
        return Ok(|_| false);
    }
    match file::open(path) {
        Ok(_) => Ok(tensors::is_extra),
        Err(Fault::Refused(error)) => Err(error),
        Err(Fault::Damaged(reason)) => Err(Error::input(format!(
            "{}: this checkpoint is damaged ({reason}); use the one before it",
            path.display()
        ))),
    }
}
