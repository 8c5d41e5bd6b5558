//! Opening a user's file, and telling its format from its first bytes.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::cifar;
use super::torch::{self, Container};
use crate::error::ensure;
use crate::{Error, Result};

/// Enough of a file to hold every signature, and the name of a zip archive's first member.
const HEAD_BYTES: usize = 320;

/// A regular file that is not empty. Errors leave it to the caller to name the path.
pub(super) struct InputFile {
    pub path: PathBuf,
    pub len: u64,
    file: File,
}

impl InputFile {
    pub fn open(path: &Path) -> Result<Self> {
        // Look before opening: to open a pipe would wait for a writer.
        let metadata = fs::metadata(path).map_err(unreadable)?;
        ensure!(!metadata.is_dir(), "this is a folder; give the path of a file");
        ensure!(metadata.is_file(), "this is a pipe or a device; copy its data to a file first");
        ensure!(metadata.len() > 0, "the file is empty; copy or save it again");
        let file = File::open(path).map_err(unreadable)?;
        Ok(Self { path: path.to_owned(), len: metadata.len(), file })
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(out, offset).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => Error::input(
                "the file became shorter while in use; leave it unchanged during a run",
            ),
            _ => unreadable(error),
        })
    }

    /// Up to `len` bytes from the start.
    pub fn head(&self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len.min(len as u64) as usize];
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    /// A reader from the start, for a decompressor. There is one position, so call this once.
    pub fn stream(&self) -> BufReader<&File> {
        BufReader::with_capacity(super::array::CHUNK_BYTES, &self.file)
    }

    pub fn format(&self) -> Result<Format> {
        Ok(match Format::of(&self.head(HEAD_BYTES)?) {
            Format::Pickle | Format::Text | Format::Unknown if torch::has_extension(&self.path) => {
                Format::Torch(Container::Zip)
            }
            format => format,
        })
    }
}

pub(super) fn unreadable(error: io::Error) -> Error {
    Error::input(match error.kind() {
        io::ErrorKind::NotFound => "there is no such file or folder; check the path".to_owned(),
        _ => format!("cannot read it: {error}; check the path and its permissions"),
    })
}

pub(super) fn damaged(cause: impl Display) -> Error {
    Error::input(format!("the file is truncated or damaged ({cause}); copy or save it again"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    Safetensors,
    Zip,
    Image,
    Torch(Container),
    Pickle,
    Npy,
    Idx,
    Gzip,
    Hdf5,
    LfsPointer,
    Text,
    Unknown,
}

impl Format {
    fn of(head: &[u8]) -> Self {
        let holds = |text: &[u8]| head.windows(text.len()).any(|window| window == text);
        let is_text = |byte: &u8| matches!(byte, b'\t' | b'\n' | b'\r' | b' '..=0xfe);
        match head {
            // First, since a header's length can spell any of the short signatures.
            [_, _, _, _, 0, 0, 0, 0, b'{' | b' ' | b'\n', ..] => Self::Safetensors,
            [b'P', b'K', 3, 4, ..] if holds(b"/data.pkl") => Self::Torch(Container::Zip),
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Self::Zip,
            [0x80, 2..=5, ..] if holds(torch::LEGACY_MAGIC) => Self::Torch(Container::Legacy),
            [0x80, 2..=5, ..] => Self::Pickle,
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Self::Npy,
            [0x89, b'H', b'D', b'F', ..] => Self::Hdf5,
            [0x1f, 0x8b, ..] => Self::Gzip,
            [0, 0, 8..=14, 1..=4, ..] => Self::Idx,
            _ if head.starts_with(b"version https://git-lfs") => Self::LfsPointer,
            _ if head.iter().all(is_text) => Self::Text,
            _ if ::image::guess_format(head).is_ok() => Self::Image,
            [_, _, _, _, _, _, _, _, b'{', ..] => Self::Safetensors,
            _ => Self::Unknown,
        }
    }

    /// What the file is, to follow "this is".
    pub fn description(self) -> &'static str {
        match self {
            Self::Safetensors => "a safetensors file",
            Self::Zip => "a zip or npz archive",
            Self::Image => "an image",
            Self::Torch(_) => "a PyTorch file",
            Self::Pickle => "a Python pickle",
            Self::Npy => "a single NumPy array (.npy)",
            Self::Idx => "a single IDX file",
            Self::Gzip => "a gzip file",
            Self::Hdf5 => "an HDF5 file",
            Self::LfsPointer => "a Git LFS pointer",
            Self::Text => "a text file",
            Self::Unknown => "a damaged file, or one of an unknown format",
        }
    }

    /// The error for a file of this format that was given as weights.
    pub fn not_weights(self, path: &Path) -> Error {
        let cure = match self {
            Self::Torch(container) => torch::convert_weights(path, container),
            Self::Zip if torch::has_extension(path) => torch::convert_weights(path, Container::Zip),
            Self::Zip | Self::Npy | Self::Hdf5 | Self::Pickle => {
                "load its arrays in Python, and save them with safetensors.numpy.save_file({name: \
                 array}, \"weights.safetensors\")"
                    .to_owned()
            }
            Self::Gzip => "unpack it first".to_owned(),
            Self::LfsPointer => "fetch the real file with `git lfs pull`".to_owned(),
            _ => "give a file from --save or from safetensors.torch.save_file".to_owned(),
        };
        Error::input(format!("this is {}, not a safetensors file; {cure}", self.description()))
    }

    /// The error for a file of this format that was given as a dataset.
    pub fn not_data(self, path: &Path) -> Error {
        let advice =
            cifar::advice(path).filter(|_| !matches!(self, Self::LfsPointer | Self::Torch(_)));
        if let Some(advice) = advice {
            return Error::input(advice);
        }
        let cure = match self {
            Self::Torch(container) => &torch::convert_data(path, container),
            Self::Pickle | Self::Npy | Self::Hdf5 | Self::Text => {
                "load it in Python, and save it with numpy.savez(\"data.npz\", x=samples, y=labels)"
            }
            Self::Idx => "give the folder that holds it and its labels",
            Self::Gzip => "if it is an IDX file, give the folder that holds it; if not, unpack it",
            Self::Image => "give a folder with one subfolder of images for each class",
            Self::LfsPointer => "fetch the real file with `git lfs pull`",
            _ => "give a folder of images, IDX files or CIFAR-10, or a safetensors or npz file",
        };
        Error::input(format!("this is {}, not a dataset; {cure}", self.description()))
    }
}

/// The first few of some names, for a message.
pub(super) fn some_of<T: std::fmt::Debug>(names: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 6;
    let mut names = names.into_iter();
    let shown: Vec<_> = names.by_ref().take(SHOWN).map(|name| format!("{name:?}")).collect();
    match names.count() {
        0 if shown.is_empty() => "nothing".to_owned(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
