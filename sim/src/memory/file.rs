//! Files in memory, which processes open through each other's descriptors. They have no path, so
//! each goes with the last process that holds it, however that ends.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use rustix::fs::{MemfdFlags, memfd_create};

const PREFIX: &str = "gradwire-sim-";

pub(super) fn create(name: &str) -> io::Result<File> {
    Ok(memfd_create(format!("{PREFIX}{name}"), MemfdFlags::CLOEXEC)?.into())
}

/// Opens a process's descriptor, if it is of a file that was created under that name.
pub(super) fn open(process: u32, descriptor: i32, name: &str) -> io::Result<File> {
    let path = format!("/proc/{process}/fd/{descriptor}");
    if fs::read_link(&path)? != Path::new(&format!("/memfd:{PREFIX}{name} (deleted)")) {
        return Err(io::ErrorKind::NotFound.into());
    }
    File::options().read(true).write(true).open(path)
}

/// Opens the file of that name among all of a process's descriptors.
pub(super) fn find(process: u32, name: &str) -> io::Result<File> {
    fs::read_dir(format!("/proc/{process}/fd"))?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .find_map(|descriptor| open(process, descriptor, name).ok())
        .ok_or(io::ErrorKind::NotFound.into())
}
