//! Files that have no name until they are whole, and what stops a file from being replaced.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Access, AtFlags, CWD};

/// Opens a new file in `folder` that vanishes with the process, unless [`give_name`] is called.
/// Gives nothing where the system or the file system has no such files, or on any other failure.
#[cfg(target_os = "linux")]
pub(crate) fn create_unnamed(folder: &Path) -> Option<File> {
    use rustix::fs::{Mode, OFlags};
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(folder, flags, Mode::from_raw_mode(0o666)).ok()?);
    // Naming it goes through /proc, which may not be mounted.
    Path::new(&descriptor_path(&file)).exists().then_some(file)
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn create_unnamed(_folder: &Path) -> Option<File> {
    None
}

/// Links a file from [`create_unnamed`] at `path`, which must not exist.
pub(crate) fn give_name(file: &File, path: &Path) -> io::Result<()> {
    Ok(rustix::fs::linkat(CWD, descriptor_path(file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
}

fn descriptor_path(file: &File) -> String {
    format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file))
}

/// Whether this process may write to `path`, asked without opening it.
pub(crate) fn check_writable(path: &Path) -> io::Result<()> {
    Ok(rustix::fs::access(path, Access::WRITE_OK)?)
}

/// Whether a sticky folder, such as /tmp, keeps this process from replacing another user's file.
pub(crate) fn is_held_by_owner(file: &Metadata, folder: &Metadata) -> bool {
    const STICKY: u32 = 0o1000;
    let user = rustix::process::geteuid().as_raw();
    folder.mode() & STICKY != 0 && ![0, file.uid(), folder.uid()].contains(&user)
}

/// Whether `path` is mounted by itself, as a container's single-file volume is.
#[cfg(target_os = "linux")]
pub(crate) fn is_mount_point(path: &Path) -> bool {
    use rustix::fs::{StatxAttributes, StatxFlags};
    rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::empty())
        .is_ok_and(|status| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn is_mount_point(_path: &Path) -> bool {
    false
}
