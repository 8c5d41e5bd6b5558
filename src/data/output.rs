//! Output that replaces a file all at once, or not at all.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::ensure;
use crate::sys;
use crate::{Error, Result};

/// Small writes, such as rows of text, are gathered to this size.
const BUFFER_BYTES: usize = 256 << 10;

/// Linux's own limit on a chain of symbolic links.
const MAX_LINKS: usize = 40;

/// A file in the making. Its path keeps what it had until [`commit`](Self::commit) succeeds.
/// Errors, those of [`Write`] included, name the path.
pub(crate) struct OutputFile {
    path: PathBuf,
    writer: BufWriter<File>,
    /// None for a device or a pipe, which is written as it is.
    draft: Option<Draft>,
    /// A write has failed, so the file has a hole and must not be committed.
    failed: bool,
}

impl OutputFile {
    /// Proves that `path` can be written, and leaves nothing behind.
    pub fn check(path: &Path) -> Result<()> {
        let check = || {
            // A pipe is not opened: that would wait for its reader, and then end its input.
            let Some(target) = file_to_replace(path)? else { return Ok(()) };
            let (mut draft, mut file) = Draft::create(target).map_err(unwritable)?;
            file.write_all(&[0]).and_then(|()| draft.name(&file)).map_err(unwritable)?;
            Ok(())
        };
        check().map_err(|error: Error| error.at(path.display()))
    }

    pub fn create(path: &Path) -> Result<Self> {
        let open = || match file_to_replace(path)? {
            Some(target) => {
                Draft::create(target).map(|(draft, file)| (Some(draft), file)).map_err(unwritable)
            }
            None => Ok((None, File::options().append(true).open(path).map_err(unwritable)?)),
        };
        let (draft, file) = open().map_err(|error| error.at(path.display()))?;
        let writer = BufWriter::with_capacity(BUFFER_BYTES, file);
        Ok(Self { path: path.to_owned(), writer, draft, failed: false })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Puts the file in place, so that it survives a power cut.
    pub fn commit(mut self) -> Result<()> {
        let mut commit = || {
            if self.failed {
                return Err(io::Error::other("an earlier write failed"));
            }
            self.writer.flush()?;
            self.draft.take().map_or(Ok(()), |draft| draft.commit(self.writer.get_ref()))
        };
        commit().map_err(|error| Error::runtime(self.fail(error).to_string()))
    }

    fn fail(&mut self, error: io::Error) -> io::Error {
        if error.kind() == ErrorKind::Interrupted {
            return error;
        }
        self.failed = true;
        io::Error::new(error.kind(), format!("{}: {}", self.path.display(), explain(&error)))
    }
}

impl Write for OutputFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes).map_err(|error| self.fail(error))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush().map_err(|error| self.fail(error))
    }
}

/// The temporary file beside a target. Dropping it removes it.
struct Draft {
    target: PathBuf,
    /// Where the system allows it, there is no name until the file is whole.
    name: Option<PathBuf>,
}

impl Draft {
    fn create(target: PathBuf) -> io::Result<(Self, File)> {
        match sys::file::create_unnamed(folder_of(&target)) {
            Some(file) => Ok((Self { target, name: None }, file)),
            None => Self::create_named(target),
        }
    }

    fn create_named(target: PathBuf) -> io::Result<(Self, File)> {
        let (name, file) = with_free_name(folder_of(&target), |name| File::create_new(name))?;
        let draft = Self { target, name: Some(name) };
        // At once, so that a private file's new contents are never open to others.
        draft.copy_permissions(&file);
        Ok((draft, file))
    }

    fn name(&mut self, file: &File) -> io::Result<PathBuf> {
        let link = |name: &Path| sys::file::give_name(file, name);
        let name = match self.name.take() {
            Some(name) => name,
            None => with_free_name(folder_of(&self.target), link)?.0,
        };
        Ok(self.name.insert(name).clone())
    }

    /// Failures are no reason to lose the file: only root may give one away, and some file
    /// systems have no modes.
    fn copy_permissions(&self, file: &File) {
        use std::os::unix::fs::{MetadataExt, fchown};
        if let Ok(old) = fs::metadata(&self.target) {
            let _ = fchown(file, None, Some(old.gid()));
            let _ = fchown(file, Some(old.uid()), None);
            let _ = file.set_permissions(old.permissions());
        }
    }

    fn commit(mut self, file: &File) -> io::Result<()> {
        self.copy_permissions(file);
        sync(file)?;
        fs::rename(self.name(file)?, &self.target)?;
        self.name = None;
        // A folder may allow writing and not reading, and then cannot be opened.
        File::open(folder_of(&self.target)).map_or(Ok(()), |folder| sync(&folder))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            let _ = fs::remove_file(name);
        }
    }
}

/// Flushes to the disk, on the file systems that can.
fn sync(file: &File) -> io::Result<()> {
    file.sync_all().or_else(|error| match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::Unsupported => Ok(()),
        _ => Err(error),
    })
}

/// Calls `create` with hidden names in `folder` until one is free.
fn with_free_name<T>(
    folder: &Path,
    create: impl Fn(&Path) -> io::Result<T>,
) -> io::Result<(PathBuf, T)> {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    loop {
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let name = folder.join(format!(".gradwire-{}-{number}.tmp", std::process::id()));
        match create(&name) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            result => return Ok((name, result?)),
        }
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The regular file, old or new, that `path` leads to. None for a stream, which is never replaced.
fn file_to_replace(path: &Path) -> Result<Option<PathBuf>> {
    ensure!(!path.as_os_str().is_empty(), "the output path is empty; give a file's name");
    let mut target = path.to_owned();
    let mut is_descriptor = false;
    for _ in 0..MAX_LINKS {
        // /dev/stdout stands for an open stream, even when that is redirected to a regular file.
        is_descriptor |= fs::canonicalize(folder_of(&target)).is_ok_and(|folder| {
            folder == Path::new("/dev/fd") || folder.starts_with("/proc") && folder.ends_with("fd")
        });
        let Ok(next) = fs::read_link(&target) else { break };
        target = folder_of(&target).join(next);
    }
    let last = target.as_os_str().as_bytes().rsplit(|&byte| byte == b'/').next();
    ensure!(!matches!(last, Some(b"" | b"." | b"..")), "this names a folder; add a file's name");

    match fs::metadata(path) {
        Ok(old) => {
            ensure!(!old.is_dir(), "this is a folder; add a file's name");
            ensure!(!old.file_type().is_socket(), "this is a socket; give a file's name");
            sys::file::check_writable(path).map_err(unwritable)?;
            if is_descriptor || !old.is_file() {
                return Ok(None);
            }
            check_replaceable(&target, &old)?;
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let folder = folder_of(&target);
            ensure!(folder.is_dir(), "the folder {} does not exist; create it", folder.display());
        }
        Err(error) => return Err(unwritable(error)),
    }
    Ok(Some(target))
}

fn check_replaceable(target: &Path, old: &Metadata) -> Result<()> {
    ensure!(
        !old.permissions().readonly(),
        "the file is read-only; change its permissions, or choose another path"
    );
    let folder = fs::metadata(folder_of(target)).map_err(unwritable)?;
    ensure!(
        !sys::file::is_held_by_owner(old, &folder),
        "the file is another user's, and only they may replace it; choose another path"
    );
    ensure!(
        !sys::file::is_mount_point(target),
        "the file is a mount point, which cannot be replaced; mount its folder instead"
    );
    Ok(())
}

fn unwritable(error: io::Error) -> Error {
    Error::input(explain(&error))
}

fn explain(error: &io::Error) -> String {
    let cure = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            "free some space, or choose another disk"
        }
        ErrorKind::PermissionDenied => {
            "it or its folder is read-only, so change the permissions or choose another path"
        }
        ErrorKind::NotADirectory => "a part of the path is a file, so choose another path",
        _ => "choose another path",
    };
    format!("cannot write it: {error}; {cure}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_named_draft_is_removed_or_renamed() {
        let folder = tempfile::tempdir().unwrap();
        let target = folder.path().join("out");
        let files = || fs::read_dir(folder.path()).unwrap().count();
        let abandoned = Draft::create_named(target.clone()).unwrap();
        let (draft, mut file) = Draft::create_named(target.clone()).unwrap();
        assert_eq!((files(), target.exists()), (2, false));
        drop(abandoned);
        file.write_all(b"new").unwrap();
        draft.commit(&file).unwrap();
        assert_eq!((files(), fs::read(&target).unwrap()), (1, b"new".to_vec()));
    }
}
