//! An array in C order, of any number type, in a file or in memory.

use std::io::Read;
use std::sync::Arc;

use super::input::{InputFile, damaged};
use super::scalar::{Encoding, Float, Scalar};
use crate::error::ensure;
use crate::{Error, Result};

/// Bytes converted at a time: enough to hide a system call, and few enough to stay in cache.
pub(super) const CHUNK_BYTES: usize = 64 << 10;

/// NumPy's own limit on an array's dimensions.
pub(super) const MAX_DIMS: usize = 64;

#[derive(Clone)]
pub(super) enum Storage {
    File { file: Arc<InputFile>, offset: u64 },
    Memory(Arc<Vec<u8>>),
}

/// Its maker has checked, with [`byte_len`], that `storage` holds all of `shape`.
#[derive(Clone)]
pub(super) struct Array {
    pub shape: Vec<usize>,
    pub encoding: Encoding,
    pub storage: Storage,
}

impl Array {
    pub fn of_classes(classes: &[u32]) -> Self {
        let bytes = classes.iter().flat_map(|class| class.to_le_bytes()).collect();
        Self {
            shape: vec![classes.len()],
            encoding: Encoding { scalar: Scalar::U32, big_endian: false },
            storage: Storage::Memory(Arc::new(bytes)),
        }
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Fills `out` with the elements from `start` on. `scratch` grows to [`CHUNK_BYTES`] at most.
    pub fn read<T: Float>(&self, start: usize, out: &mut [T], scratch: &mut Vec<u8>) -> Result<()> {
        ensure!(
            start.checked_add(out.len()).is_some_and(|end| end <= self.len()),
            "cannot read {} values from position {start} of shape {:?}",
            out.len(),
            self.shape
        );
        let size = self.encoding.scalar.size();
        match &self.storage {
            Storage::Memory(bytes) => {
                T::decode(self.encoding, &bytes[start * size..][..out.len() * size], out);
            }
            Storage::File { file, offset } => {
                let mut position = offset + (start * size) as u64;
                for chunk in out.chunks_mut(CHUNK_BYTES / size) {
                    scratch.resize(chunk.len() * size, 0);
                    file.read_at(position, scratch)?;
                    T::decode(self.encoding, scratch, chunk);
                    position += scratch.len() as u64;
                }
            }
        }
        Ok(())
    }
}

/// The bytes of an array whose shape comes from a header, and so may be anything.
pub(super) fn byte_len(shape: &[usize], scalar: Scalar) -> Result<u64> {
    ensure!(
        shape.len() <= MAX_DIMS,
        "an array has over {MAX_DIMS} dimensions; the file is damaged"
    );
    let elements = crate::ops::elements("an array", shape).map_err(|_| {
        Error::input(format!("its header claims an impossible shape, {shape:?}; it is damaged"))
    })?;
    Ok(elements as u64 * scalar.size() as u64)
}

/// An empty vector with room for `len` elements.
pub(super) fn reserve<T>(len: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(len).map_err(|_| {
        Error::runtime(format!("cannot allocate {} bytes", len.saturating_mul(size_of::<T>())))
    })?;
    Ok(vector)
}

/// The last `len` bytes of a compressed stream. Memory is touched only as real bytes arrive.
pub(super) fn unpack(mut stream: impl Read, len: u64) -> Result<Vec<u8>> {
    let mut bytes = reserve(len as usize)?;
    stream.by_ref().take(len).read_to_end(&mut bytes).map_err(damaged)?;
    if (bytes.len() as u64) < len {
        let held = bytes.len();
        return Err(damaged(format!("its header claims {len} bytes of data, and it holds {held}")));
    }
    expect_end(stream)?;
    Ok(bytes)
}

/// Reads past the last byte, which is when a decompressor compares its checksum.
pub(super) fn expect_end(mut stream: impl Read) -> Result<()> {
    match stream.read(&mut [0]).map_err(damaged)? {
        0 => Ok(()),
        _ => Err(damaged("it holds more data than its header claims")),
    }
}
