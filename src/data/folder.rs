//! Finding the images in a folder, and their classes.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fs;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::cifar;
use super::input::{some_of, unreadable};
use super::paths::Paths;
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

/// A folder's entries in bytewise order: those that `keep` wants, once it has seen each in any
/// order. It sees no clutter.
pub(super) fn list(folder: &Path, mut keep: impl FnMut(&Entry) -> bool) -> Result<Vec<Entry>> {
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
        let entry = Entry { path, is_folder, is_broken_link: kind.is_none() };
        if keep(&entry) {
            entries.push(entry);
        }
    }
    entries.sort_unstable_by(|a, b| a.path.as_os_str().cmp(b.path.as_os_str()));
    Ok(entries)
}

/// The training and test folders, if `folder` is a split and not a set of classes.
pub(super) fn split(folder: &Path) -> Result<Option<(PathBuf, Option<PathBuf>)>> {
    let folders = list(folder, |entry| entry.is_folder)?;
    let find = |name: &str| Some(folders.iter().find(|entry| entry.name() == name)?.path.clone());
    let test = find("test").or_else(|| find("val"));
    let is_split = |train: &PathBuf| test.is_some() || folders.len() == 1 && has_subfolders(train);
    Ok(find("train").filter(is_split).map(|train| (train, test)))
}

pub(super) fn has_subfolders(folder: &Path) -> bool {
    list(folder, |entry| entry.is_folder).is_ok_and(|folders| !folders.is_empty())
}

/// A subfolder, and the places of its images at any depth, in bytewise order of path.
pub(super) struct Class {
    pub name: String,
    pub folder: PathBuf,
    pub images: Range<usize>,
}

/// All the images under one folder.
pub(super) struct ImageFolder {
    /// Those that are in no subfolder, and then each class's.
    pub paths: Paths,
    /// How many are in no subfolder.
    pub loose: usize,
    pub classes: Vec<Class>,
    not_read: Skipped,
    broken_links: Skipped,
}

impl ImageFolder {
    /// Fails if there is no image at all.
    pub fn scan(folder: &Path) -> Result<Self> {
        let (paths, (not_read, broken_links)) = (Paths::under(folder), Default::default());
        let mut found = Self { paths, loose: 0, classes: Vec::new(), not_read, broken_links };
        let above = ancestors(folder)?;
        let subfolders = found.take_files(folder)?;
        found.loose = found.paths.sort_from(0).len();
        for entry in subfolders {
            // A link to a folder above would bring in every other class, and then loop.
            let mut seen = above.clone();
            if seen.contains(&identity(&entry.path)?) {
                continue;
            }
            seen.extend(ancestors(&entry.path)?);
            let first = found.paths.len();
            found.walk(&entry.path, &mut seen)?;
            let (name, images) = (entry.name().into_owned(), found.paths.sort_from(first));
            found.classes.push(Class { name, folder: entry.path, images });
        }
        if found.paths.len() == 0 {
            return Err(found.no_images(folder)?.at(folder.display()));
        }
        Ok(found)
    }

    fn walk(&mut self, folder: &Path, seen: &mut HashSet<Identity>) -> Result<()> {
        for entry in self.take_files(folder)? {
            if seen.insert(identity(&entry.path)?) {
                self.walk(&entry.path, seen)?;
            }
        }
        Ok(())
    }

    /// Notes a folder's own files, and gives its subfolders.
    fn take_files(&mut self, folder: &Path) -> Result<Vec<Entry>> {
        list(folder, |entry| {
            if entry.has_extension(&READ) {
                self.paths.push(&entry.path);
            } else if entry.has_extension(&NOT_READ) {
                self.not_read.add(&entry.path);
            } else if entry.is_broken_link {
                self.broken_links.add(&entry.path);
            }
            entry.is_folder
        })
    }

    /// Leaves out the images that are in no subfolder, with a warning if there are any.
    pub fn skip_loose(&mut self) -> Option<String> {
        let skipped = Skipped { first: Some(self.paths.get(0)), count: self.loose };
        self.paths.skip(self.loose);
        for class in &mut self.classes {
            class.images = class.images.start - self.loose..class.images.end - self.loose;
        }
        self.loose = 0;
        skipped.warning("image(s) that are in no class folder")
    }

    pub fn warnings(&self) -> Vec<String> {
        let not_read =
            "image(s) in formats that are not read; convert them to PNG, JPEG, BMP or WebP";
        [(&self.not_read, not_read), (&self.broken_links, "link(s) that lead nowhere")]
            .into_iter()
            .filter_map(|(skipped, what)| skipped.warning(what))
            .collect()
    }

    fn no_images(&self, folder: &Path) -> Result<Error> {
        let entries = list(folder, |_| true)?;
        let paths = entries.iter().map(|entry| entry.path.as_path());
        if let Some(advice) = std::iter::once(folder).chain(paths).find_map(cifar::advice) {
            return Ok(Error::input(advice));
        }
        let arrays = entries.iter().find(|entry| entry.has_extension(&["npz", "safetensors"]));
        let cure = match (self.warnings().into_iter().next(), arrays) {
            (Some(warning), _) => warning,
            (None, Some(file)) => format!("to read {}, give its own path", file.path.display()),
            (None, None) => format!(
                "it holds {}; give a folder of images, of train-* and t10k-* files, or of \
                 CIFAR-10's data_batch_* files",
                some_of(entries.iter().map(Entry::name))
            ),
        };
        Ok(Error::input(format!("there are no PNG, JPEG, BMP, WebP or IDX files here; {cure}")))
    }
}

/// Files that are left out.
#[derive(Default)]
struct Skipped {
    first: Option<PathBuf>,
    count: usize,
}

impl Skipped {
    fn add(&mut self, path: &Path) {
        self.count += 1;
        if self.first.as_deref().is_none_or(|first| path < first) {
            self.first = Some(path.to_owned());
        }
    }

    fn warning(&self, what: &str) -> Option<String> {
        let first = self.first.as_ref().filter(|_| self.count > 0)?.display();
        let more = if self.count > 1 { " and others" } else { "" };
        Some(format!("{first}{more}: skipped {} {what}", self.count))
    }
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
