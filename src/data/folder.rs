//! Finding the images in a folder, and their classes.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::input::{some_of, unreadable};
use crate::{Error, Result};

const READ: [&str; 7] = ["png", "jpg", "jpeg", "jpe", "jfif", "bmp", "webp"];

/// Images that are not read, and so earn a warning where other files are passed over.
const NOT_READ: [&str; 23] = [
    "gif", "tif", "tiff", "ppm", "pgm", "pbm", "pnm", "heic", "heif", "avif", "jxl", "jp2", "tga",
    "ico", "svg", "psd", "exr", "hdr", "dcm", "dng", "cr2", "nef", "arw",
];

/// What archivers, file servers and Python leave behind, apart from names that start with a dot.
const CLUTTER: [&str; 4] = ["__MACOSX", "__pycache__", "@eaDir", "lost+found"];

pub(super) struct Entry {
    pub path: PathBuf,
    /// A folder, or a link to one.
    pub is_folder: bool,
    is_broken_link: bool,
}

impl Entry {
    pub fn name(&self) -> Cow<'_, str> {
        self.path.file_name().unwrap_or_default().to_string_lossy()
    }

    fn has_extension(&self, among: &[&str]) -> bool {
        !self.is_folder && has_extension(&self.path, among)
    }
}

fn has_extension(path: &Path, among: &[&str]) -> bool {
    let extension = path.extension().unwrap_or_default();
    among.iter().any(|known| extension.eq_ignore_ascii_case(known))
}

/// Whether a file of this name is read as an image.
pub(super) fn is_image(path: &Path) -> bool {
    has_extension(path, &READ)
}

/// A folder's entries in bytewise order, without clutter.
pub(super) fn list(folder: &Path) -> Result<Vec<Entry>> {
    let fail = |error| unreadable(error).at(folder.display());
    let mut entries = Vec::new();
    for entry in fs::read_dir(folder).map_err(fail)? {
        let entry = entry.map_err(fail)?;
        let name = entry.file_name();
        if name.as_bytes().starts_with(b".") || CLUTTER.iter().any(|&clutter| name == clutter) {
            continue;
        }
        let (path, kind) = (entry.path(), entry.file_type().map_err(fail)?);
        let kind = match kind.is_symlink() {
            true => fs::metadata(&path).ok().map(|target| target.file_type()),
            false => Some(kind),
        };
        let is_folder = kind.is_some_and(|kind| kind.is_dir());
        entries.push(Entry { path, is_folder, is_broken_link: kind.is_none() });
    }
    entries.sort_unstable_by(|a, b| a.path.as_os_str().cmp(b.path.as_os_str()));
    Ok(entries)
}

/// The training and test folders, if `folder` is a split and not a set of classes.
pub(super) fn split(folder: &Path) -> Result<Option<(PathBuf, Option<PathBuf>)>> {
    let mut folders = list(folder)?;
    folders.retain(|entry| entry.is_folder);
    let find = |name: &str| Some(folders.iter().find(|entry| entry.name() == name)?.path.clone());
    let test = find("test").or_else(|| find("val"));
    let is_split = |train: &PathBuf| test.is_some() || folders.len() == 1 && has_subfolders(train);
    Ok(find("train").filter(is_split).map(|train| (train, test)))
}

pub(super) fn has_subfolders(folder: &Path) -> bool {
    list(folder).is_ok_and(|entries| entries.iter().any(|entry| entry.is_folder))
}

/// A subfolder, and its images at any depth in bytewise order of path.
pub(super) struct Class {
    pub name: String,
    pub folder: PathBuf,
    pub images: Vec<PathBuf>,
}

/// All the images under one folder.
#[derive(Default)]
pub(super) struct ImageFolder {
    /// Images that are in no subfolder.
    pub loose: Vec<PathBuf>,
    pub classes: Vec<Class>,
    not_read: Vec<PathBuf>,
    broken_links: Vec<PathBuf>,
}

impl ImageFolder {
    /// Fails if there is no image at all.
    pub fn scan(folder: &Path) -> Result<Self> {
        let mut found = Self::default();
        let mut loose = Vec::new();
        let above = ancestors(folder)?;
        for entry in list(folder)? {
            if !entry.is_folder {
                found.sort_file(entry, &mut loose);
                continue;
            }
            // A link to a folder above would bring in every other class, and then loop.
            let mut seen = above.clone();
            if seen.contains(&identity(&entry.path)?) {
                continue;
            }
            seen.extend(ancestors(&entry.path)?);
            let mut images = Vec::new();
            found.walk(&entry.path, &mut seen, &mut images)?;
            images.sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
            found.classes.push(Class {
                name: entry.name().into_owned(),
                folder: entry.path,
                images,
            });
        }
        found.loose = loose;
        if found.loose.is_empty() && found.classes.iter().all(|class| class.images.is_empty()) {
            return Err(found.no_images(folder)?.at(folder.display()));
        }
        Ok(found)
    }

    fn walk(
        &mut self,
        folder: &Path,
        seen: &mut HashSet<Identity>,
        images: &mut Vec<PathBuf>,
    ) -> Result<()> {
        for entry in list(folder)? {
            if !entry.is_folder {
                self.sort_file(entry, images);
            } else if seen.insert(identity(&entry.path)?) {
                self.walk(&entry.path, seen, images)?;
            }
        }
        Ok(())
    }

    fn sort_file(&mut self, entry: Entry, images: &mut Vec<PathBuf>) {
        if entry.has_extension(&READ) {
            images.push(entry.path);
        } else if entry.has_extension(&NOT_READ) {
            self.not_read.push(entry.path);
        } else if entry.is_broken_link {
            self.broken_links.push(entry.path);
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let not_read =
            "image(s) in formats that are not read; convert them to PNG, JPEG, BMP or WebP";
        [(&self.not_read, not_read), (&self.broken_links, "link(s) that lead nowhere")]
            .into_iter()
            .filter_map(|(paths, what)| skipped(paths, what))
            .collect()
    }

    fn no_images(&self, folder: &Path) -> Result<Error> {
        let entries = list(folder)?;
        let arrays = entries.iter().find(|entry| entry.has_extension(&["npz", "safetensors"]));
        let cure = match (self.warnings().into_iter().next(), arrays) {
            (Some(warning), _) => warning,
            (None, Some(file)) => format!("to read {}, give its own path", file.path.display()),
            (None, None) => format!(
                "it holds {}; give a folder of images or of train-* and t10k-* files",
                some_of(entries.iter().map(Entry::name))
            ),
        };
        Ok(Error::input(format!("there are no PNG, JPEG, BMP, WebP or IDX files here; {cure}")))
    }
}

/// A warning about files that are left out, if there are any.
pub(super) fn skipped(paths: &[PathBuf], what: &str) -> Option<String> {
    let more = if paths.len() > 1 { " and others" } else { "" };
    Some(format!("{}{more}: skipped {} {what}", paths.first()?.display(), paths.len()))
}

/// A folder's device and inode, which are the same by any path.
type Identity = (u64, u64);

fn identity(folder: &Path) -> Result<Identity> {
    let metadata = fs::metadata(folder).map_err(|error| unreadable(error).at(folder.display()))?;
    Ok((metadata.dev(), metadata.ino()))
}

/// A folder and all that truly hold it.
fn ancestors(folder: &Path) -> Result<HashSet<Identity>> {
    let real = fs::canonicalize(folder).map_err(|error| unreadable(error).at(folder.display()))?;
    real.ancestors().map(identity).collect()
}
