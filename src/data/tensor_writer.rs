//! Writing f32 tensors as safetensors, a piece at a time.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use serde_json::{Map, json};

use super::OutputFile;
use super::tensor_file::{MAX_HEADER_BYTES, METADATA_KEY};
use crate::error::ensure;
use crate::{Error, Result};

/// A safetensors file in the making. Dropped unfinished, it leaves the path as it was.
pub(crate) struct TensorWriter {
    file: OutputFile,
    values_left: u64,
}

impl TensorWriter {
    /// Starts a file of tensors with these names and shapes.
    pub fn create(
        path: &Path,
        tensors: &[(String, Vec<usize>)],
        metadata: &BTreeMap<String, String>,
    ) -> Result<Self> {
        Self::create_with_counts(path, &[], tensors, metadata)
    }

    /// The same, and writes these whole numbers first, each as an `I64` with no dimensions.
    pub fn create_with_counts(
        path: &Path,
        counts: &[(&str, i64)],
        tensors: &[(String, Vec<usize>)],
        metadata: &BTreeMap<String, String>,
    ) -> Result<Self> {
        let (header, values) =
            header(counts, tensors, metadata).map_err(|e| e.at(path.display()))?;
        let mut writer = Self { file: OutputFile::create(path)?, values_left: values };
        writer.write_bytes(&(header.len() as u64).to_le_bytes())?;
        writer.write_bytes(header.as_bytes())?;
        counts.iter().try_for_each(|(_, count)| writer.write_bytes(&count.to_le_bytes()))?;
        Ok(writer)
    }

    /// Adds the next values, in the order that the tensors were listed. A piece may span tensors.
    pub fn write(&mut self, values: &[f32]) -> Result<()> {
        let left = self.values_left.checked_sub(values.len() as u64);
        self.values_left = left.ok_or_else(|| {
            Error::runtime("more values were given than its tensors hold").at(self.path())
        })?;
        if cfg!(target_endian = "little") {
            self.write_bytes(bytemuck::cast_slice(values))
        } else {
            values.iter().try_for_each(|value| self.write_bytes(&value.to_le_bytes()))
        }
    }

    /// Puts the whole file in place.
    pub fn finish(self) -> Result<()> {
        match self.values_left {
            0 => self.file.commit(),
            left => Err(Error::runtime(format!("its tensors lack {left} values")).at(self.path())),
        }
    }

    fn write_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|error| Error::runtime(error.to_string()))
    }

    fn path(&self) -> std::path::Display<'_> {
        self.file.path().display()
    }
}

/// The header's text, and the number of values that must follow it.
fn header(
    counts: &[(&str, i64)],
    tensors: &[(String, Vec<usize>)],
    metadata: &BTreeMap<String, String>,
) -> Result<(String, u64)> {
    let mut entries = Map::new();
    if !metadata.is_empty() {
        entries.insert(METADATA_KEY.to_owned(), json!(metadata));
    }
    let mut end = 0_u64;
    for (name, _) in counts {
        let start = end;
        end += size_of::<i64>() as u64;
        let entry = json!({ "dtype": "I64", "shape": [], "data_offsets": [start, end] });
        entries.insert((*name).to_owned(), entry);
    }
    let values_start = end;
    for (name, shape) in tensors {
        ensure!(
            name != METADATA_KEY && !entries.contains_key(name),
            "the tensor name {name:?} is taken; rename its layer"
        );
        let start = end;
        let bytes = (crate::ops::elements(name, shape)? * size_of::<f32>()) as u64;
        end = end.checked_add(bytes).ok_or_else(|| Error::input("the tensors are too large"))?;
        let entry = json!({ "dtype": "F32", "shape": shape, "data_offsets": [start, end] });
        entries.insert(name.clone(), entry);
    }
    let mut text = serde_json::Value::Object(entries).to_string();
    // Padding aligns the data, for readers that map the file.
    text.push_str(&" ".repeat(text.len().next_multiple_of(8) - text.len()));
    ensure!(text.len() as u64 <= MAX_HEADER_BYTES, "its header would pass the limit of 100 MB");
    Ok((text, (end - values_start) / size_of::<f32>() as u64))
}
