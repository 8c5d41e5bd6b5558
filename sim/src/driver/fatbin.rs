//! Reads nvcc's fatbins: a header, then PTX or machine code for each architecture.
//!
//! NVIDIA does not document the format. These offsets are those of nvcc 12 and 13's output.

use std::io::Read;

use super::{Code, Error, Result};

pub const MAGIC: [u8; 4] = 0xba55_ed50u32.to_le_bytes();
/// The bytes of the file's header, which are enough for [`size`].
pub const HEADER: usize = 16;
/// The bytes of an entry's header that hold the fields read here.
const ENTRY_HEADER: usize = 64;
const KIND_PTX: usize = 1;
const KIND_MACHINE_CODE: usize = 2;
const FLAG_LZ4: usize = 0x2000;
const FLAG_ZSTD: usize = 0x8000;
/// Marks a target such as `sm_90a`, which runs on nothing else.
const FLAG_SPECIFIC: usize = 0x10_0000;
/// More PTX than this is taken for a damaged header.
const MOST_TEXT: usize = 1 << 30;

/// The code for one architecture.
pub struct Entry<'a> {
    kind: usize,
    /// Such as 80.
    pub architecture: u32,
    flags: usize,
    compressed_size: usize,
    plain_size: usize,
    payload: &'a [u8],
}

fn damaged(what: impl std::fmt::Display) -> Error {
    Error::Fault(Code::InvalidImage, format!("the fatbin is damaged: {what}"))
}

/// A little-endian field of a header whose length has been checked.
fn field(header: &[u8], offset: usize, len: usize) -> usize {
    header[offset..offset + len].iter().rfold(0, |value, &byte| value << 8 | usize::from(byte))
}

/// The bytes of the fatbin that starts with this header.
pub fn size(header: &[u8; HEADER]) -> usize {
    field(header, 6, 2).saturating_add(field(header, 8, 8))
}

pub fn entries(fatbin: &[u8]) -> Result<Vec<Entry<'_>>> {
    let short = || damaged("it ends too soon");
    let header = fatbin.first_chunk().ok_or_else(short)?;
    let mut rest = fatbin.get(field(header, 6, 2)..size(header)).ok_or_else(short)?;
    let mut entries = Vec::new();
    while !rest.is_empty() {
        let header = rest.get(..ENTRY_HEADER).ok_or_else(short)?;
        let (header_size, payload_size) = (field(header, 4, 4), field(header, 8, 8));
        if header_size < ENTRY_HEADER {
            return Err(damaged(format!("an entry's header has only {header_size} bytes")));
        }
        let body = rest.get(header_size..).ok_or_else(short)?;
        let (payload, next) = body.split_at_checked(payload_size).ok_or_else(short)?;
        entries.push(Entry {
            kind: field(header, 0, 2),
            architecture: field(header, 28, 4) as u32,
            flags: field(header, 40, 8),
            compressed_size: field(header, 16, 4),
            plain_size: field(header, 56, 8),
            payload,
        });
        rest = next;
    }
    Ok(entries)
}

impl Entry<'_> {
    pub fn is_ptx(&self) -> bool {
        self.kind == KIND_PTX
    }

    /// PTX runs on any later GPU, and machine code on later GPUs of the same major version.
    pub fn runs_on(&self, gpu: u32) -> bool {
        let native = self.kind == KIND_MACHINE_CODE && self.architecture / 10 == gpu / 10;
        let specific = self.flags & FLAG_SPECIFIC != 0;
        let new_enough = if specific { gpu == self.architecture } else { gpu >= self.architecture };
        new_enough && (native || self.is_ptx())
    }

    /// The text of a PTX entry.
    pub fn text(&self) -> Result<String> {
        let compressed = self.payload.get(..self.compressed_size);
        let compressed = compressed.filter(|_| self.plain_size <= MOST_TEXT);
        let compressed = compressed.ok_or_else(|| damaged("an entry's sizes are wrong"))?;
        let bytes = if self.flags & FLAG_ZSTD != 0 {
            let decoder = ruzstd::decoding::StreamingDecoder::new(compressed).map_err(damaged)?;
            let mut bytes = Vec::with_capacity(self.plain_size);
            decoder.take(self.plain_size as u64).read_to_end(&mut bytes).map_err(damaged)?;
            bytes
        } else if self.flags & FLAG_LZ4 != 0 {
            lz4_flex::block::decompress(compressed, self.plain_size).map_err(damaged)?
        } else {
            self.payload.to_vec()
        };
        String::from_utf8(bytes).map_err(damaged)
    }
}
