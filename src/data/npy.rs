//! The header of a NumPy array, and arrays in Fortran order.
//!
//! The header is a Python literal: `{'descr': '<f4', 'fortran_order': False, 'shape': (3, 4), }`.

use std::io::Read;

use super::array::{CHUNK_BYTES, expect_end, reserve};
use super::input::damaged;
use super::scalar::{Encoding, Scalar};
use crate::{Error, Result};

/// The longest header of format 1.0. Only structured types, which are refused, need more.
const MAX_HEADER_BYTES: usize = u16::MAX as usize;

pub(super) struct Header {
    pub shape: Vec<usize>,
    pub encoding: Encoding,
    pub fortran_order: bool,
    /// The bytes before the first element.
    pub len: u64,
}

impl Header {
    pub fn read(stream: &mut impl Read) -> Result<Self> {
        let mut start = [0; 8];
        stream.read_exact(&mut start).map_err(damaged)?;
        let length_bytes = match start.strip_prefix(b"\x93NUMPY") {
            Some([1, _]) => 2,
            Some([2 | 3, _]) => 4,
            _ => return Err(damaged("it does not start as a NumPy array does")),
        };
        let mut length = [0; 4];
        stream.read_exact(&mut length[..length_bytes]).map_err(damaged)?;
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_HEADER_BYTES {
            return Err(damaged(format!("its header claims to be {length} bytes long")));
        }
        let mut text = vec![0; length];
        stream.read_exact(&mut text).map_err(damaged)?;
        let text = String::from_utf8_lossy(&text).replace('"', "'");

        let malformed = || damaged("its header is malformed");
        let descr = value(&text, "descr").ok_or_else(malformed)?;
        // A structured type is a list, and not a string.
        let descr = descr.strip_prefix('\'').and_then(|rest| rest.split('\'').next());
        let encoding = encoding(descr.unwrap_or("V"))?;
        let fortran_order = match value(&text, "fortran_order") {
            Some(flag) if flag.starts_with("True") => true,
            Some(flag) if flag.starts_with("False") => false,
            _ => return Err(malformed()),
        };
        let shape = value(&text, "shape").and_then(shape).ok_or_else(malformed)?;
        Ok(Self { shape, encoding, fortran_order, len: (8 + length_bytes + length) as u64 })
    }
}

/// The text from a key's value on.
fn value<'a>(header: &'a str, key: &str) -> Option<&'a str> {
    let (_, rest) = header.split_once(&format!("'{key}'"))?;
    Some(rest.trim_start().strip_prefix(':')?.trim_start())
}

fn shape(text: &str) -> Option<Vec<usize>> {
    let (dims, _) = text.strip_prefix('(')?.split_once(')')?;
    // Python 2 wrote long integers as `3L`.
    dims.trim()
        .split_terminator(',')
        .map(|dim| dim.trim().trim_end_matches('L').parse().ok())
        .collect()
}

/// A type as NumPy spells it, such as `<f4`.
pub(super) fn encoding(descr: &str) -> Result<Encoding> {
    let refuse = |what: &str, cure: &str| Err(Error::input(format!("it holds {what}; {cure}")));
    let scalar = match descr.trim_start_matches(['<', '>', '|', '=']) {
        "b1" | "?" => Scalar::Bool,
        "u1" => Scalar::U8,
        "u2" => Scalar::U16,
        "u4" => Scalar::U32,
        "u8" => Scalar::U64,
        "i1" => Scalar::I8,
        "i2" => Scalar::I16,
        "i4" => Scalar::I32,
        "i8" => Scalar::I64,
        "f2" => Scalar::F16,
        "f4" => Scalar::F32,
        "f8" => Scalar::F64,
        code if code.starts_with('O') => {
            let cure = "give the samples one shape, and save numpy.stack(a).astype(\"float32\")";
            return refuse("Python objects, which are never unpickled", cure);
        }
        code if code.starts_with(['U', 'S']) => {
            let cure = "number the classes with numpy.unique(y, return_inverse=True)[1]";
            return refuse("text, not numbers", cure);
        }
        code if code.starts_with('V') => {
            return refuse("records or raw bytes", "save a plain array of float32");
        }
        _ => {
            let what = format!("the type {descr:?}, which is not read");
            return refuse(&what, "save it with .astype(\"float32\")");
        }
    };
    Ok(Encoding { scalar, big_endian: descr.starts_with('>') })
}

/// Reads `len` bytes in Fortran order into C order, a chunk at a time so as to need no second copy.
pub(super) fn unpack_fortran(mut stream: impl Read, header: &Header, len: u64) -> Result<Vec<u8>> {
    let (shape, size, len) = (&header.shape, header.encoding.scalar.size(), len as usize);
    let stride = |axis: usize| size * shape[axis + 1..].iter().product::<usize>();
    let strides: Vec<_> = (0..shape.len()).map(stride).collect();
    let mut bytes = reserve(len)?;
    bytes.resize(len, 0);
    let mut chunk = vec![0; CHUNK_BYTES];
    let mut index = vec![0; shape.len()];
    let mut position = 0;
    for start in (0..len).step_by(CHUNK_BYTES) {
        let chunk = &mut chunk[..CHUNK_BYTES.min(len - start)];
        stream.read_exact(chunk).map_err(damaged)?;
        for element in chunk.chunks_exact(size) {
            bytes[position..][..size].copy_from_slice(element);
            // The first axis turns fastest, and carries into the next.
            for axis in 0..shape.len() {
                index[axis] += 1;
                position += strides[axis];
                if index[axis] < shape[axis] {
                    break;
                }
                index[axis] = 0;
                position -= shape[axis] * strides[axis];
            }
        }
    }
    expect_end(stream)?;
    Ok(bytes)
}
