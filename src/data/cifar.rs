//! CIFAR-10's batches: binary records of a label and its pixels, or pickled dictionaries.
//!
//! An image is 32×32 bytes of red, then of green, then of blue.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::array::{Array, Storage};
use super::budget::Budget;
use super::folder::{Entry, list};
use super::input::{Format, InputFile, damaged};
use super::pickle::Pickle;
use super::quote;
use super::scalar::{Encoding, Scalar};
use crate::error::ensure;
use crate::{Error, Result};

pub(super) const SHAPE: [usize; 3] = [3, 32, 32];
const PIXELS: usize = SHAPE[0] * SHAPE[1] * SHAPE[2];

/// The training batches of the published set.
const BATCHES: u32 = 5;

/// Room for thousands of class names.
const MAX_NAMES_BYTES: u64 = 1 << 20;

const AGAIN: &str = "unpack the archive again";

const CIFAR_100: &str = "this is CIFAR-100, whose files are not read; load it in Python, and save \
                         it with numpy.savez(\"data.npz\", x=samples, y=labels)";

/// How one of the two forms names its files.
#[derive(Clone, Copy, PartialEq)]
struct Form {
    folder: &'static str,
    ending: &'static str,
    names: &'static str,
}

const BINARY: Form =
    Form { folder: "cifar-10-batches-bin", ending: ".bin", names: "batches.meta.txt" };
const PICKLED: Form = Form { folder: "cifar-10-batches-py", ending: "", names: "batches.meta" };

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Training(u32),
    Test,
}

impl Form {
    fn part(self, name: &str) -> Option<Part> {
        let stem = name.strip_suffix(self.ending)?;
        let number = || stem.strip_prefix("data_batch_")?.parse().ok().map(Part::Training);
        if stem == "test_batch" { Some(Part::Test) } else { number() }
    }
}

/// Whether a file of this name is one of a CIFAR-10 folder's.
pub(super) fn is_member(name: &str) -> bool {
    [BINARY, PICKLED].iter().any(|form| form.part(name).is_some() || name == form.names)
}

/// What to do about a file or folder that is CIFAR's by its name, and cannot be read as it is.
pub(super) fn advice(path: &Path) -> Option<String> {
    let name = path.file_name()?.to_str()?;
    let is_archive = [".tar.gz", ".tgz", ".tar"].iter().any(|ending| name.ends_with(ending));
    if name.starts_with("cifar-100") {
        Some(CIFAR_100.to_owned())
    } else if name.starts_with("cifar-10") && is_archive && path.is_file() {
        // By itself, tar would take a name with a colon for a remote file.
        let path = std::path::absolute(path).ok()?;
        let [archive, folder] = [&path, path.parent()?].map(quote::for_shell);
        Some(format!(
            "CIFAR-10 is still packed; give the folder once you have run: tar -xf {archive} -C {folder}"
        ))
    } else if BINARY.part(name).or(PICKLED.part(name)).is_some() && path.is_file() {
        Some("this is one batch of CIFAR-10; give the folder that holds it".to_owned())
    } else {
        None
    }
}

/// The batches of one folder, in order.
pub(super) struct CifarFolder {
    pub folder: PathBuf,
    form: Form,
    files: Vec<(Part, PathBuf)>,
}

/// The images of one file.
pub(super) struct Records {
    pub path: PathBuf,
    pub len: usize,
    /// Bytes, in rows that each end in an image.
    array: Array,
    row_len: usize,
}

impl Records {
    pub fn read(&self, index: usize, out: &mut [f32], scratch: &mut Vec<u8>) -> Result<()> {
        self.array.read((index + 1) * self.row_len - PIXELS, out, scratch)
    }
}

impl CifarFolder {
    /// Looks in `folder`, and then in the subfolders that the two archives unpack to.
    pub fn find(folder: &Path) -> Result<Option<Self>> {
        for folder in [folder.to_owned(), folder.join(BINARY.folder), folder.join(PICKLED.folder)] {
            if !folder.is_dir() {
                continue;
            }
            let entries = list(&folder, |entry| !entry.is_folder && is_member(&entry.name()))?;
            for form in [BINARY, PICKLED] {
                let part = |entry: &Entry| Some((form.part(&entry.name())?, entry.path.clone()));
                let mut files: Vec<_> = entries.iter().filter_map(part).collect();
                files.sort();
                if !files.is_empty() {
                    return Ok(Some(Self { folder, form, files }));
                }
            }
        }
        Ok(None)
    }

    pub fn has_test_split(&self) -> bool {
        self.files.iter().any(|(part, _)| *part == Part::Test)
    }

    pub fn test_files(&self) -> Result<Vec<&Path>> {
        match self.files.last() {
            Some((Part::Test, path)) => Ok(vec![path]),
            _ => Err(self.missing("test_batch")),
        }
    }

    /// A gap in their numbers is an error. A set may be cut short on purpose, so that only warns.
    pub fn training_files(&self, warnings: &mut Vec<String>) -> Result<Vec<&Path>> {
        let mut next = 1;
        let mut paths = Vec::new();
        for (part, path) in &self.files {
            match *part {
                Part::Training(number) if number <= next => next = number + 1,
                _ => break,
            }
            paths.push(path.as_path());
        }
        if paths.is_empty() || self.files.get(paths.len()).is_some_and(|it| it.0 != Part::Test) {
            return Err(self.missing(&format!("data_batch_{next}")));
        }
        if next <= BATCHES {
            warnings.push(format!(
                "{}: data_batch_{next}{} is missing, so training uses {} of CIFAR-10's {BATCHES} \
                 batches; for all of them, {AGAIN}",
                self.folder.display(),
                self.form.ending,
                paths.len()
            ));
        }
        Ok(paths)
    }

    fn missing(&self, stem: &str) -> Error {
        Error::input(format!("{stem}{} is missing; {AGAIN}", self.form.ending))
            .at(self.folder.display())
    }

    /// The classes' names by number, if the folder has their file.
    pub fn class_names(&self) -> Result<Option<Vec<String>>> {
        let path = self.folder.join(self.form.names);
        let read = || {
            let file = open(&path)?;
            ensure!(
                file.len <= MAX_NAMES_BYTES,
                "it is past the limit of 1 MiB for names; {AGAIN}"
            );
            let names = if self.form == BINARY { lines(&file)? } else { pickled_names(file)? };
            ensure!(!names.is_empty(), "it names no class; {AGAIN}, or remove it");
            Ok(names)
        };
        path.exists().then(read).transpose().map_err(|error| error.at(path.display()))
    }

    /// Opens a batch. Given `labels`, it adds its own, each of which must be below `classes`.
    pub fn read(
        &self,
        path: &Path,
        labels: Option<&mut Vec<u32>>,
        classes: Option<usize>,
        budget: &mut Budget,
    ) -> Result<Records> {
        let read = || {
            let (array, own) = match self.form {
                BINARY => binary(open(path)?, labels.is_some())?,
                _ => pickled(open(path)?, labels.is_some(), budget)?,
            };
            let most = classes.map_or(u32::MAX, |classes| classes as u32 - 1);
            let is_odd = |label: &f64| label.fract() != 0.0 || !(0.0..=most.into()).contains(label);
            if let Some(sample) = own.iter().position(is_odd) {
                let known = classes.map(|count| format!(" of the {count} in {}", self.form.names));
                return Err(Error::input(format!(
                    "label {} of sample {sample} is no class{}; {AGAIN}",
                    own[sample],
                    known.unwrap_or_default()
                )));
            }
            if let Some(labels) = labels {
                labels.extend(own.iter().map(|&label| label as u32));
            }
            let len = array.shape[0];
            Ok(Records { path: path.to_owned(), len, row_len: array.len() / len, array })
        };
        read().map_err(|error| error.at(path.display()))
    }
}

fn open(path: &Path) -> Result<InputFile> {
    let file = InputFile::open(path)?;
    match file.format()? {
        format @ Format::LfsPointer => Err(format.not_data(path)),
        _ => Ok(file),
    }
}

fn binary(file: InputFile, labelled: bool) -> Result<(Array, Vec<f64>)> {
    const RECORD: u64 = 1 + PIXELS as u64;
    if !file.len.is_multiple_of(RECORD) {
        // Its records have a second label.
        ensure!(!file.len.is_multiple_of(RECORD + 1), "{CIFAR_100}");
        return Err(damaged(format!("its {} bytes are not whole records of {RECORD}", file.len)));
    }
    let len = (file.len / RECORD) as usize;
    let (mut labels, mut stream) = (Vec::new(), file.stream());
    for _ in (0..len).take_while(|_| labelled) {
        let mut record = [0; RECORD as usize];
        stream.read_exact(&mut record).map_err(damaged)?;
        labels.push(record[0].into());
    }
    let encoding = Encoding { scalar: Scalar::U8, big_endian: false };
    let storage = Storage::File { file: Arc::new(file), offset: 0 };
    Ok((Array { shape: vec![len, RECORD as usize], encoding, storage }, labels))
}

fn pickled(file: InputFile, labelled: bool, budget: &mut Budget) -> Result<(Array, Vec<f64>)> {
    let pickle = Pickle::parse(file)?;
    let entry = |key| pickle.get(key)?.ok_or_else(|| damaged(format!("it has no {key:?}")));
    let array = pickle.array(entry("data")?, budget).map_err(|error| error.at("\"data\""))?;
    let sample = array.shape.get(1..).unwrap_or_default();
    ensure!(
        (sample == [PIXELS] || sample == SHAPE) && array.len() > 0,
        "its \"data\" has shape {:?}; save [N, {PIXELS}], each image as planes of red, green and \
         blue",
        array.shape
    );
    ensure!(array.encoding.scalar == Scalar::U8, "its \"data\" is not bytes; save it as uint8");
    if !labelled {
        return Ok((array, Vec::new()));
    }
    ensure!(pickle.get("labels")?.is_some() || pickle.get("fine_labels")?.is_none(), "{CIFAR_100}");
    let labels = pickle.numbers(entry("labels")?, array.shape[0], budget);
    Ok((array, labels.map_err(|error| error.at("\"labels\""))?))
}

fn pickled_names(file: InputFile) -> Result<Vec<String>> {
    let pickle = Pickle::parse(file)?;
    let names = pickle.get("label_names")?.ok_or_else(|| damaged("it has no \"label_names\""))?;
    pickle.list(names)?.iter().map(|&name| pickle.word(name)).collect()
}

/// A text file's lines that are not blank.
fn lines(file: &InputFile) -> Result<Vec<String>> {
    let text = String::from_utf8(file.head(usize::MAX)?).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| Error::input("it is not UTF-8 text; save it as that"))?;
    let lines = text.trim_start_matches('\u{feff}').split(['\n', '\r']).map(str::trim);
    Ok(lines.filter(|line| !line.is_empty()).map(str::to_owned).collect())
}
