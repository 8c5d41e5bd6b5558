//! A checkpoint's bytes: a safetensors file whose header opens with the format's number, and whose
//! last tensor is a CRC-32 of every byte before it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use flate2::{CrcReader, CrcWriter};
use serde_json::{Value, json};

use super::record::Record;
use crate::data::{OutputFile, TensorFile};
use crate::train::options::while_running;
use crate::{Error, Result};

const FORMAT: u64 = 1;
/// What follows the header's length, in every format to come. Then come the number and a quote.
const SIGNATURE: &str = r#"{"__metadata__":{"gradwire_checkpoint":""#;
/// The metadata that holds the [`Record`], as JSON.
const RECORD_KEY: &str = "run";
pub(super) const CHECKSUM_TENSOR: &str = "checksum";
/// The header's length, the signature, and any number.
const HEAD_BYTES: u64 = 64;
/// Enough for a read to go at the disk's pace.
const READ_BYTES: usize = 256 << 10;

/// A checkpoint in the making. Dropped unfinished, it leaves nothing behind.
pub(super) struct Writer {
    file: CrcWriter<OutputFile>,
    bytes: Vec<u8>,
    values_left: usize,
}

impl Writer {
    /// The values of `tensors` must follow, in their order.
    pub fn create<'a>(
        path: &Path,
        (record, classes): (&Record, Option<&[String]>),
        counters: &[(&str, i64)],
        tensors: impl Iterator<Item = (String, &'a [usize])>,
    ) -> Result<Self> {
        // Written by hand, since no JSON library promises which key comes first.
        let record = Value::from(serde_json::to_string(record).map_err(while_running)?);
        let mut header = format!(r#"{SIGNATURE}{FORMAT}","format":"pt","{RECORD_KEY}":{record}"#);
        if let Some(names) = classes {
            header += &format!(r#","classes":{}"#, Value::from(Value::from(names).to_string()));
        }
        header.push('}');
        let mut end = 0;
        let mut list = |name: &str, dtype: &str, shape: &[usize], size: usize| {
            let (start, len) = (end, shape.iter().product::<usize>());
            end += len * size;
            let entry = json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] });
            header += &format!(",{}:{entry}", Value::from(name));
            len
        };
        for (name, _) in counters {
            list(name, "I64", &[], size_of::<i64>());
        }
        let values_left =
            tensors.map(|(name, shape)| list(&name, "F32", shape, size_of::<f32>())).sum();
        list(CHECKSUM_TENSOR, "U8", &[size_of::<u32>()], 1);
        header.push('}');
        header += &" ".repeat(header.len().next_multiple_of(8) - header.len());

        let mut bytes = (header.len() as u64).to_le_bytes().to_vec();
        bytes.extend(header.bytes().chain(counters.iter().flat_map(|it| it.1.to_le_bytes())));
        let mut file = CrcWriter::new(OutputFile::create(path).map_err(while_running)?);
        file.write_all(&bytes).map_err(while_running)?;
        Ok(Self { file, bytes, values_left })
    }

    pub fn write(&mut self, values: &[f32]) -> Result<()> {
        self.values_left = self.values_left.wrapping_sub(values.len());
        self.bytes.clear();
        self.bytes.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        self.file.write_all(&self.bytes).map_err(while_running)
    }

    /// Puts the whole file in place, so that it survives a power cut.
    pub fn finish(self) -> Result<()> {
        let (checksum, mut file) = (self.file.crc().sum(), self.file.into_inner());
        if self.values_left != 0 {
            return Err(
                Error::runtime("its values do not fill its tensors").at(file.path().display())
            );
        }
        file.write_all(&checksum.to_le_bytes()).map_err(while_running)?;
        file.commit()
    }
}

/// Why a checkpoint cannot be used.
#[derive(Debug)]
pub(super) enum Fault {
    /// Its bytes are not those that were written, for this reason.
    Damaged(String),
    /// It may well be whole, so nothing may take its place. The error names it.
    Refused(Error),
}

/// Reads the whole file once, and parses nothing but its format's number until its checksum holds.
pub(super) fn open(path: &Path) -> Result<(TensorFile, Record), Fault> {
    let refused = |message| Fault::Refused(Error::input(message).at(path.display()));
    let unreadable = |error| refused(format!("cannot read it: {error}; check its permissions"));
    match format(path).map_err(unreadable)? {
        Some(FORMAT) => {}
        Some(format @ 1..) => {
            return Err(refused(format!(
                "it has format {format}, but this version of gradwire reads {FORMAT}; use a newer one"
            )));
        }
        _ => return Err(Fault::Damaged("it does not start as a checkpoint does".into())),
    }
    if !checksum_holds(path).map_err(unreadable)? {
        return Err(Fault::Damaged("its checksum does not match".into()));
    }
    header(path).map_err(Fault::Refused)
}

/// The header alone, with no look at the checksum.
pub(super) fn header(path: &Path) -> Result<(TensorFile, Record)> {
    let file = TensorFile::open(path)?;
    let record = serde_json::from_str(file.metadata(RECORD_KEY).unwrap_or_default());
    let record = record.map_err(|error| {
        let cure = "another program wrote it, so move it away";
        Error::input(format!("{}: in its record of the run, {error}; {cure}", path.display()))
    })?;
    Ok((file, record))
}

/// None for a file that does not start as a checkpoint.
pub(super) fn format(path: &Path) -> io::Result<Option<u64>> {
    let mut head = Vec::new();
    File::open(path)?.take(HEAD_BYTES).read_to_end(&mut head)?;
    let rest = head.get(size_of::<u64>()..).and_then(|it| it.strip_prefix(SIGNATURE.as_bytes()));
    let number = rest.and_then(|rest| rest.get(..rest.iter().position(|&byte| byte == b'"')?));
    Ok(number.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok()))
}

fn checksum_holds(path: &Path) -> io::Result<bool> {
    let file = File::open(path)?;
    let (mut stated, mut buffer) = (Vec::new(), vec![0; READ_BYTES]);
    let covered = file.metadata()?.len().saturating_sub(size_of::<u32>() as u64);
    let mut reader = CrcReader::new((&file).take(covered));
    loop {
        match reader.read(&mut buffer) {
            Ok(0) => break,
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
    }
    (&file).take(size_of::<u32>() as u64).read_to_end(&mut stated)?;
    Ok(stated == reader.crc().sum().to_le_bytes())
}
