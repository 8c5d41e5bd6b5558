//! The best evaluation so far, whose weights `--save-best` keeps.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use flate2::CrcReader;
use serde::{Deserialize, Serialize};

use super::Evaluation;
use super::options::free_name;
use crate::{Error, Result};

/// An evaluation as a checkpoint keeps it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Best {
    step: u64,
    /// As text, since a JSON number may be read back a bit off, and would then break a tie.
    loss: String,
    accuracy: Option<String>,
    /// Tells the set that was scored from others.
    pub set: String,
    /// The checksum of the file that its weights went to.
    pub file: Option<u32>,
}

impl Best {
    pub fn new(evaluation: Evaluation, set: String, file: Option<u32>) -> Self {
        let Evaluation { step, loss, accuracy } = evaluation;
        Self {
            step,
            loss: loss.to_string(),
            accuracy: accuracy.map(|it| it.to_string()),
            set,
            file,
        }
    }

    pub fn evaluation(&self) -> Option<Evaluation> {
        let accuracy = self.accuracy.as_deref().map(str::parse).transpose().ok()?;
        Some(Evaluation { step: self.step, loss: self.loss.parse().ok()?, accuracy })
    }
}

/// By accuracy, or by loss where there is none. Of equals, the earlier stays.
pub(super) fn beats(new: Evaluation, old: Evaluation) -> bool {
    match new.accuracy.zip(old.accuracy) {
        Some((new, old)) => new > old,
        None => new.loss < old.loss,
    }
}

/// Gives the file at `path`, if there is one, a second name that outlasts its replacement.
pub(super) fn keep_old(path: &Path) -> Result<Option<PathBuf>> {
    let Some(file) = path.canonicalize().ok().filter(|file| file.is_file()) else {
        return Ok(None);
    };
    let old = free_name(path, "old");
    fs::hard_link(&file, &old).or_else(|_| fs::copy(&file, &old).map(drop)).map_err(|error| {
        let cure = "move it away, and resume";
        Error::runtime(format!("cannot keep it as {}: {error}; {cure}", old.display()))
            .at(path.display())
    })?;
    Ok(Some(old))
}

/// None unless `path` is a regular file that can be read.
pub(super) fn checksum_of_file(path: &Path) -> Option<u32> {
    let mut reader = CrcReader::new(path.is_file().then(|| File::open(path))?.ok()?);
    io::copy(&mut reader, &mut io::sink()).ok()?;
    Some(reader.crc().sum())
}
