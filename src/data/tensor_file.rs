//! Reading safetensors: a 64-bit length, a JSON header of that length, then the tensors' bytes.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::{self, MapAccess, Visitor};

use super::array::{Array, Storage, byte_len};
use super::input::{Format, InputFile, damaged};
use super::scalar::{Encoding, Scalar};
use crate::{Error, Result};

/// The format's own limit.
pub(super) const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The header's one key that is not a tensor.
pub(super) const METADATA_KEY: &str = "__metadata__";

/// An open safetensors file whose header agrees with its size.
pub(crate) struct TensorFile {
    file: Arc<InputFile>,
    header: Header,
    data_start: u64,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let file = InputFile::open(path)?;
            match file.format()? {
                Format::Safetensors => Self::parse(Arc::new(file)),
                other => Err(other.not_weights(path)),
            }
        };
        open().map_err(|error| error.at(path.display()))
    }

    pub(super) fn parse(file: Arc<InputFile>) -> Result<Self> {
        let mut length = [0; 8];
        file.read_at(0, &mut length)?;
        let (length, held) = (u64::from_le_bytes(length), file.len);
        if length > held - 8 {
            return Err(damaged(format!("its header claims {length} bytes, and it holds {held}")));
        }
        if length > MAX_HEADER_BYTES {
            return Err(damaged(format!("a header of {length} bytes is past the limit of 100 MB")));
        }
        let mut text = vec![0; length as usize];
        file.read_at(8, &mut text)?;
        let header: Header = serde_json::from_slice(&text)
            .map_err(|error| damaged(format!("in its header, {error}")))?;
        header.check(held - 8 - length)?;
        Ok(Self { file, header, data_start: 8 + length })
    }

    /// The tensors' names, in bytewise order.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.header.tensors.keys().map(String::as_str)
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.header.tensors.get(name).map(|tensor| tensor.shape.as_slice())
    }

    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.header.metadata.get(key).map(String::as_str)
    }

    /// Renames tensors that were saved from inside PyTorch's wrappers, by dropping `module.` and
    /// `_orig_mod.` from their fronts until `is_wanted` knows the name. The rest keep their names.
    pub fn unwrap_names(&mut self, is_wanted: impl Fn(&str) -> bool) {
        fn unwrap(name: &str) -> Option<&str> {
            name.strip_prefix("module.").or_else(|| name.strip_prefix("_orig_mod."))
        }
        let tensors = &mut self.header.tensors;
        for saved in tensors.keys().cloned().collect::<Vec<_>>() {
            let mut candidates = std::iter::successors(Some(saved.as_str()), |name| unwrap(name));
            if let Some(name) = candidates.find(|name| is_wanted(name))
                && !tensors.contains_key(name)
                && let Some(tensor) = tensors.remove(&saved)
            {
                tensors.insert(name.to_owned(), tensor);
            }
        }
    }

    /// Fills `out` with a tensor's elements from `start` on, whatever their type.
    pub fn read_f32(&self, name: &str, start: usize, out: &mut [f32]) -> Result<()> {
        self.array(name)
            .and_then(|array| array.read(start, out, &mut Vec::new()))
            .map_err(|error| error.at(format!("{}: tensor {name:?}", self.file.path.display())))
    }

    /// A tensor that holds one whole number, 0 or more, in any type.
    pub fn read_count(&self, name: &str) -> Result<i64> {
        let read = || {
            let (array, mut count) = (self.array(name)?, [-1.0_f64]);
            if array.shape.iter().all(|&size| size == 1) {
                array.read(0, &mut count, &mut Vec::new())?;
            }
            match count[0] >= 0.0 && count[0].fract() == 0.0 {
                true => Ok(count[0] as i64),
                false => Err(Error::input("it must be one whole number, 0 or more; remove it")),
            }
        };
        read().map_err(|error| error.at(format!("{}: tensor {name:?}", self.file.path.display())))
    }

    pub(super) fn array(&self, name: &str) -> Result<Array> {
        let tensor = self.header.tensors.get(name).ok_or_else(|| Error::input("it is missing"))?;
        let scalar = tensor.scalar().ok_or_else(|| {
            Error::input(format!("the type {:?} is not read; save it as float32", tensor.dtype))
        })?;
        let offset = self.data_start + tensor.data_offsets.0;
        Ok(Array {
            shape: tensor.shape.clone(),
            encoding: Encoding { scalar, big_endian: false },
            storage: Storage::File { file: Arc::clone(&self.file), offset },
        })
    }
}

#[derive(Deserialize)]
struct Tensor {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: (u64, u64),
}

impl Tensor {
    fn scalar(&self) -> Option<Scalar> {
        Some(match self.dtype.as_str() {
            "BOOL" => Scalar::Bool,
            "U8" => Scalar::U8,
            "U16" => Scalar::U16,
            "U32" => Scalar::U32,
            "U64" => Scalar::U64,
            "I8" => Scalar::I8,
            "I16" => Scalar::I16,
            "I32" => Scalar::I32,
            "I64" => Scalar::I64,
            "F16" => Scalar::F16,
            "BF16" => Scalar::Bf16,
            "F32" => Scalar::F32,
            "F64" => Scalar::F64,
            _ => return None,
        })
    }
}

#[derive(Default)]
struct Header {
    tensors: BTreeMap<String, Tensor>,
    metadata: BTreeMap<String, String>,
}

impl Header {
    /// The tensors must tile the `held` bytes of data exactly, as the format demands.
    fn check(&self, held: u64) -> Result<()> {
        let mut tensors: Vec<_> = self.tensors.iter().collect();
        tensors.sort_by_key(|(_, tensor)| tensor.data_offsets);
        let mut claimed = 0;
        for (name, tensor) in tensors {
            let (start, end) = tensor.data_offsets;
            if start != claimed || end < start {
                return Err(damaged(format!("tensor {name:?} overlaps another or leaves a gap")));
            }
            // A type that is not read is refused only if that tensor is asked for.
            let scalar = tensor.scalar();
            let bytes = byte_len(&tensor.shape, scalar.unwrap_or(Scalar::U8))?;
            if scalar.is_some() && bytes != end - start {
                return Err(damaged(format!(
                    "tensor {name:?} of shape {:?} needs {bytes} bytes, and has {}",
                    tensor.shape,
                    end - start
                )));
            }
            claimed = end;
        }
        if claimed != held {
            let cause = format!("its header claims {claimed} bytes of data, and it holds {held}");
            return Err(damaged(cause));
        }
        Ok(())
    }
}

/// Written out, so that a name given twice is an error and a large header is not held twice.
impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a table of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA_KEY {
                self.metadata = map.next_value::<Option<_>>()?.unwrap_or_default();
            } else if self.tensors.insert(name.clone(), map.next_value()?).is_some() {
                return Err(de::Error::custom(format!("tensor {name:?} is named twice")));
            }
        }
        Ok(self)
    }
}
