//! The paths of many files under one folder, in little more memory than their own letters.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub(super) struct Paths {
    /// What every path starts with.
    root: PathBuf,
    /// The rest of each path, ended by a zero byte.
    text: Vec<u8>,
    starts: Vec<usize>,
}

impl Paths {
    pub fn under(root: &Path) -> Self {
        Self { root: root.to_owned(), text: Vec::new(), starts: Vec::new() }
    }

    pub fn one(path: &Path) -> Self {
        let mut paths = Self::under(path);
        paths.push(path);
        paths
    }

    /// Adds a path that was made by joining names to the root.
    pub fn push(&mut self, path: &Path) {
        self.starts.push(self.text.len());
        self.text.extend_from_slice(&path.as_os_str().as_bytes()[self.root.as_os_str().len()..]);
        self.text.push(0);
    }

    pub fn len(&self) -> usize {
        self.starts.len()
    }

    pub fn get(&self, index: usize) -> PathBuf {
        let mut path = self.root.clone().into_os_string();
        path.push(OsStr::from_bytes(rest(&self.text, self.starts[index])));
        path.into()
    }

    /// Puts the paths from `first` on in bytewise order, and gives their places.
    pub fn sort_from(&mut self, first: usize) -> Range<usize> {
        // The zero byte sorts a path before the longer ones that start with it.
        self.starts[first..].sort_unstable_by_key(|&start| &self.text[start..]);
        first..self.len()
    }

    /// Drops the first `count` paths.
    pub fn skip(&mut self, count: usize) {
        self.starts.drain(..count);
    }
}

fn rest(text: &[u8], start: usize) -> &[u8] {
    text[start..].split(|&byte| byte == 0).next().unwrap_or_default()
}
