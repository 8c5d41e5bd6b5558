//! The messages of one round between hosts. They lie in the lane's own memory, never in the
//! caller's, which a transport could otherwise still touch after a failure.

use std::ops::{Deref, DerefMut, Range};

/// Bytes that are aligned for every element type, and keep their memory from round to round.
#[derive(Default)]
pub(super) struct Scratch {
    words: Vec<u64>,
    len: usize,
}

impl Scratch {
    /// Sets the length. What the bytes then hold is unspecified.
    pub fn resize(&mut self, len: usize) {
        let words = len.div_ceil(size_of::<u64>());
        if words > self.words.len() {
            self.words.resize(words, 0);
        }
        self.len = len;
    }

    /// Adds room for `len` bytes at the end, and returns where it is.
    pub fn grow(&mut self, len: usize) -> Range<usize> {
        self.resize(self.len + len);
        self.len - len..self.len
    }

    /// Adds these bytes at the end, and returns where they are.
    pub fn push(&mut self, bytes: &[u8]) -> Range<usize> {
        let part = self.grow(bytes.len());
        self[part.clone()].copy_from_slice(bytes);
        part
    }
}

impl Deref for Scratch {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len]
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len]
    }
}

/// At most one message to and from each rank, and no empty one.
#[derive(Default)]
pub(super) struct Parcel {
    pub outgoing: Scratch,
    pub incoming: Scratch,
    /// A rank, and a part of `outgoing`.
    pub sends: Vec<(usize, Range<usize>)>,
    /// A rank, and a part of `incoming`.
    pub receives: Vec<(usize, Range<usize>)>,
}

impl Parcel {
    pub fn clear(&mut self) {
        self.outgoing.resize(0);
        self.incoming.resize(0);
        self.sends.clear();
        self.receives.clear();
    }

    pub fn send(&mut self, to: usize, part: Range<usize>) {
        if !part.is_empty() {
            self.sends.push((to, part));
        }
    }

    /// Makes room for `len` bytes from a rank, and returns where they will be.
    pub fn expect(&mut self, from: usize, len: usize) -> Range<usize> {
        let part = self.incoming.grow(len);
        if len > 0 {
            self.receives.push((from, part.clone()));
        }
        part
    }
}
