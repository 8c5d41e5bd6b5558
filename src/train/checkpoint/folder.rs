//! The folder of checkpoints, which one run owns at a time. Only rank 0 touches it.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::file;
use super::record::Record;
use crate::data::OutputFile;
use crate::error::ensure;
use crate::train::options::free_name;
use crate::{Error, Result};

/// The newest, and two to fall back on.
const KEPT: usize = 3;
/// A file and not the folder itself, since NFS shares only the locks of files that are open to write.
const LOCK_NAME: &str = ".gradwire.lock";
/// A run that was killed holds its lock until the system has taken its memory back.
const LOCK_PATIENCE: Duration = Duration::from_secs(3);
const LOCK_POLL: Duration = Duration::from_millis(20);

pub(super) struct Folder {
    path: PathBuf,
    /// None on a file system that has no locks.
    lock: Option<File>,
    /// Whether this run made it.
    is_new: bool,
}

/// Where `folder` keeps the checkpoint of a step.
pub(super) fn path_of(folder: &Path, step: u64) -> PathBuf {
    folder.join(format!("checkpoint-{step:09}.safetensors"))
}

/// Undoes [`path_of`].
pub(in crate::train) fn step_of(folder: &Path, path: &Path) -> Option<u64> {
    let name = path.file_name()?.to_str()?;
    let step = name.strip_prefix("checkpoint-")?.strip_suffix(".safetensors")?.parse().ok()?;
    (path == path_of(folder, step)).then_some(step)
}

impl Folder {
    /// Creates the folder if need be, locks it, and proves that it can be written.
    pub fn open(path: &Path) -> Result<Self> {
        ensure!(
            !path.as_os_str().is_empty(),
            "the --checkpoint path is empty; give a folder's name"
        );
        let open = || {
            ensure!(
                path.is_dir() || !path.exists(),
                "this is a file, but --checkpoint takes a folder; choose another name"
            );
            let is_new = !path.exists();
            fs::create_dir_all(path).map_err(unusable)?;
            Ok(Self { path: path.to_owned(), lock: lock(&path.join(LOCK_NAME))?, is_new })
        };
        let folder = open().map_err(|error| error.at(path.display()))?;
        OutputFile::check(&path.join(LOCK_NAME))?;
        Ok(folder)
    }

    pub fn is_locked(&self) -> bool {
        self.lock.is_some()
    }

    /// The steps that have a checkpoint, newest first.
    pub fn steps(&self) -> Result<Vec<u64>> {
        let step = |path: PathBuf| step_of(&self.path, &path).filter(|_| path.is_file());
        let mut steps: Vec<u64> = self.entries()?.into_iter().filter_map(step).collect();
        steps.sort_unstable_by(|a, b| b.cmp(a));
        Ok(steps)
    }

    /// Renames a damaged checkpoint, so that it is neither replaced nor counted among those kept.
    pub fn set_aside(&self, step: u64) -> Result<PathBuf> {
        let path = path_of(&self.path, step);
        let aside = free_name(&path, "damaged");
        fs::rename(&path, &aside).map_err(|error| unusable(error).at(path.display()))?;
        Ok(aside)
    }

    /// Removes what killed runs left of checkpoints. Other drafts may be those of a run that lives.
    pub fn remove_leftovers(&self) -> Result<()> {
        for path in self.entries()? {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let is_draft =
                name.starts_with(".gradwire-") && name.ends_with(".tmp") && path.is_file();
            // The first bytes of a draft reach the disk together, and a probe has only one.
            let is_blank = || path.metadata().is_ok_and(|draft| draft.len() <= 1);
            if is_draft && (is_blank() || matches!(file::format(&path), Ok(Some(_)))) {
                // One that stays costs only its space.
                let _ = fs::remove_file(&path);
            }
        }
        Ok(())
    }

    /// Removes all but the newest few checkpoints of this model, once `newest` is safe on the disk.
    pub fn prune(&self, newest: &Record) -> Result<()> {
        let is_older_one = |&step: &u64| {
            let header = file::header(&path_of(&self.path, step));
            header.is_ok_and(|(_, it)| {
                it.step == step && it.model.differences(&newest.model).next().is_none()
            })
        };
        let older = self.steps()?.into_iter().filter(|&step| step < newest.step);
        for step in older.filter(is_older_one).skip(KEPT - 1) {
            // One that stays costs only its space.
            let _ = fs::remove_file(path_of(&self.path, step));
        }
        Ok(())
    }

    fn entries(&self) -> Result<Vec<PathBuf>> {
        let paths = fs::read_dir(&self.path).and_then(|it| it.map(|it| Ok(it?.path())).collect());
        paths.map_err(|error| unusable(error).at(self.path.display()))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // While it is still held. If it stays, the next run takes it over.
        let _ = fs::remove_file(self.path.join(LOCK_NAME));
        // A refused run leaves no empty folder, which among images would count as a class.
        if self.is_new {
            let _ = fs::remove_dir(&self.path);
        }
    }
}

fn lock(path: &Path) -> Result<Option<File>> {
    let start = Instant::now();
    loop {
        let file = File::options().create(true).append(true).open(path).map_err(unusable)?;
        match file.try_lock() {
            // The run before may have removed this file between its opening and its locking.
            Ok(()) if is_at(&file, path) => return Ok(Some(file)),
            Ok(()) | Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(_)) => return Ok(None),
        }
        ensure!(
            start.elapsed() < LOCK_PATIENCE,
            "another run is using this folder; end that one, or give another --checkpoint folder"
        );
        std::thread::sleep(LOCK_POLL);
    }
}

fn is_at(file: &File, path: &Path) -> bool {
    let [open, named] = [file.metadata(), path.metadata()].map(|it| it.ok().map(|it| it.ino()));
    open.is_some() && open == named
}

fn unusable(error: io::Error) -> Error {
    Error::input(format!(
        "cannot keep checkpoints there: {error}; check its permissions and its disk, or give \
         another --checkpoint folder"
    ))
}
