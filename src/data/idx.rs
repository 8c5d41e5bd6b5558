//! IDX files, plain or gzipped, in a folder laid out as MNIST is.
//!
//! A file is two zero bytes, a type, a number of dimensions, each dimension as 32 bits, and then
//! the elements. All are big-endian.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flate2::bufread::MultiGzDecoder;

use super::array::{Array, Storage, byte_len, unpack};
use super::budget::{Budget, MAX_DEFLATE_RATIO};
use super::folder::{Entry, list};
use super::input::{Format, InputFile, damaged};
use super::scalar::{Encoding, Scalar};
use crate::{Error, Result};

pub(super) const TRAIN: &str = "train";
pub(super) const TEST: &str = "t10k";

/// The IDX files of one folder.
pub(super) struct IdxFolder {
    folder: PathBuf,
    files: Vec<Entry>,
}

impl IdxFolder {
    /// Looks in `folder`, and in its subfolder `raw`, where torchvision keeps the files.
    pub fn find(folder: &Path) -> Result<Option<Self>> {
        for folder in [folder.to_owned(), folder.join("raw")] {
            if !folder.is_dir() {
                continue;
            }
            let files = list(&folder, |entry| !entry.is_folder && role(&entry.name()).is_some())?;
            if !files.is_empty() {
                return Ok(Some(Self { folder, files }));
            }
        }
        Ok(None)
    }

    pub fn has(&self, split: &str) -> bool {
        self.files.iter().any(|entry| role(&entry.name()).is_some_and(|role| role.0 == split))
    }

    /// The file of a split's `images` or `labels`. A plain file sorts before its gzipped copy.
    pub fn file(&self, split: &str, content: &str) -> Result<&Path> {
        let found = self.files.iter().find(|entry| role(&entry.name()) == Some((split, content)));
        found.map(|entry| entry.path.as_path()).ok_or_else(|| {
            let dims = if content == "images" { 3 } else { 1 };
            Error::input(format!("{split}-{content}-idx{dims}-ubyte is missing; add it or its .gz"))
                .at(self.folder.display())
        })
    }
}

/// The split and content of a name such as `train-images-idx3-ubyte.gz`.
pub(super) fn role(name: &str) -> Option<(&'static str, &'static str)> {
    let name = name.strip_suffix(".gz").unwrap_or(name);
    let (split, rest) = name.split_once('-')?;
    let split = [TRAIN, TEST].into_iter().find(|&known| known == split)?;
    let content = ["images", "labels"].into_iter().find(|content| rest.starts_with(content))?;
    let ending = rest[content.len()..].trim_start_matches(['-', '.']);
    let is_idx = ending.is_empty() || ending.starts_with("idx") && !ending.contains('.');
    is_idx.then_some((split, content))
}

pub(super) fn read(path: &Path, budget: &mut Budget) -> Result<Array> {
    let file = InputFile::open(path)?;
    let format = file.format()?;
    if format == Format::LfsPointer {
        return Err(format.not_data(path));
    }
    if format == Format::Gzip {
        let mut stream = MultiGzDecoder::new(file.stream());
        let (shape, encoding) = header(&mut stream)?;
        let bytes = byte_len(&shape, encoding.scalar)?;
        if bytes > file.len.saturating_mul(MAX_DEFLATE_RATIO) {
            return Err(damaged(format!("its header claims {bytes} bytes, more than it can hold")));
        }
        budget.spend(
            bytes,
            "unpacking it",
            "unpack it with gunzip, so that it is read in place",
        )?;
        let storage = Storage::Memory(Arc::new(unpack(stream, bytes)?));
        return Ok(Array { shape, encoding, storage });
    }
    let (shape, encoding) = header(&mut file.stream())?;
    let offset = 4 + 4 * shape.len() as u64;
    let claimed = offset + byte_len(&shape, encoding.scalar)?;
    if claimed != file.len {
        let held = file.len;
        return Err(damaged(format!("its header claims {claimed} bytes, and it holds {held}")));
    }
    Ok(Array { shape, encoding, storage: Storage::File { file: Arc::new(file), offset } })
}

fn header(stream: &mut impl Read) -> Result<(Vec<usize>, Encoding)> {
    let mut word = || {
        let mut bytes = [0; 4];
        stream.read_exact(&mut bytes).map(|()| bytes).map_err(damaged)
    };
    let signature = word()?;
    let scalar = match signature {
        [0, 0, 0x08, _] => Scalar::U8,
        [0, 0, 0x09, _] => Scalar::I8,
        [0, 0, 0x0b, _] => Scalar::I16,
        [0, 0, 0x0c, _] => Scalar::I32,
        [0, 0, 0x0d, _] => Scalar::F32,
        [0, 0, 0x0e, _] => Scalar::F64,
        _ => return Err(damaged("it does not start as a big-endian IDX file does")),
    };
    let dims = (0..signature[3]).map(|_| Ok(u32::from_be_bytes(word()?) as usize));
    Ok((dims.collect::<Result<_>>()?, Encoding { scalar, big_endian: true }))
}
