//! Python's pickles of protocols 2 to 5, parsed as data: a call is recorded, and never made.
//!
//! Objects refer to each other by number, so neither depth nor a cycle can cause recursion. Strings
//! stay in the file.

mod machine;
mod numpy;

use std::sync::Arc;

use super::input::{InputFile, damaged};
use crate::Result;

/// Longer than any key, class name or name of a function.
const MAX_WORD_BYTES: u64 = 1024;

/// An object's place in its pickle's list.
pub(super) type Id = usize;

/// A string's bytes in the file.
#[derive(Clone, Copy)]
struct Span {
    offset: u64,
    len: u64,
}

enum Object {
    /// `None` or a float.
    Other,
    /// An integer or a boolean.
    Int(i64),
    /// `bytes`, `bytearray`, or Python 2's `str`.
    Bytes(Span),
    /// In UTF-8.
    Text(Span),
    Function(Function),
    /// A list or a tuple.
    List(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    Call {
        function: Function,
        arguments: Id,
        state: Option<Id>,
    },
}

/// All that a pickle of arrays and strings names.
#[derive(Clone, Copy, PartialEq)]
enum Function {
    Reconstruct,
    FromBuffer,
    Ndarray,
    Dtype,
    Scalar,
    /// How Python 3 spells `bytes` in protocol 2: as text to encode in Latin-1.
    Encode,
    /// And empty ones.
    Bytes,
}

/// A parsed file that holds a dictionary.
pub(super) struct Pickle {
    file: Arc<InputFile>,
    objects: Vec<Object>,
    root: Id,
}

impl Pickle {
    pub fn parse(file: InputFile) -> Result<Self> {
        let (objects, root) = machine::run(&file)?;
        Ok(Self { file: Arc::new(file), objects, root })
    }

    /// The value of a key, be that text or bytes.
    pub fn get(&self, key: &str) -> Result<Option<Id>> {
        let Object::Dict(entries) = &self.objects[self.root] else {
            return Err(damaged("it holds no dictionary"));
        };
        for &[name, value] in entries.as_chunks().0.iter().rev() {
            if self.word(name).is_ok_and(|name| name == key) {
                return Ok(Some(value));
            }
        }
        Ok(None)
    }

    pub fn list(&self, id: Id) -> Result<&[Id]> {
        match &self.objects[id] {
            Object::List(items) => Ok(items),
            _ => Err(damaged("a list is something else")),
        }
    }

    /// A short string, be it text or bytes.
    pub fn word(&self, id: Id) -> Result<String> {
        let bytes = match self.objects[id] {
            Object::Text(span) => read_word(&self.file, span)?,
            _ => self.short_bytes(id)?,
        };
        String::from_utf8(bytes).map_err(|_| damaged("a name is not UTF-8"))
    }

    fn short_bytes(&self, id: Id) -> Result<Vec<u8>> {
        let (span, is_encoded) = self.bytes(id)?;
        let bytes = read_word(&self.file, span)?;
        if is_encoded { latin1(bytes) } else { Ok(bytes) }
    }

    /// Where some bytes are, and whether they must pass through [`latin1`].
    fn bytes(&self, id: Id) -> Result<(Span, bool)> {
        if let Object::Bytes(span) = self.objects[id] {
            return Ok((span, false));
        }
        match self.call(id) {
            Some((Function::Bytes, [], _)) => return Ok((Span { offset: 0, len: 0 }, false)),
            Some((Function::Encode, &[text, codec], _)) => {
                if let [&Object::Text(text), &Object::Text(codec)] =
                    [text, codec].map(|id| &self.objects[id])
                    && read_word(&self.file, codec)? == b"latin1"
                {
                    return Ok((text, true));
                }
            }
            _ => {}
        }
        Err(damaged("a string is something else"))
    }

    /// A call's function, its arguments, and the state that its result was given.
    fn call(&self, id: Id) -> Option<(Function, &[Id], &[Id])> {
        let Object::Call { function, arguments, state } = self.objects[id] else { return None };
        let state = state.map_or(Some(&[][..]), |state| self.list(state).ok())?;
        Some((function, self.list(arguments).ok()?, state))
    }
}

fn read_word(file: &InputFile, span: Span) -> Result<Vec<u8>> {
    if span.len > MAX_WORD_BYTES {
        return Err(damaged(format!("a name claims {} bytes", span.len)));
    }
    let mut bytes = vec![0; span.len as usize];
    file.read_at(span.offset, &mut bytes)?;
    Ok(bytes)
}

/// Turns UTF-8 into one byte for each character, in place.
fn latin1(mut bytes: Vec<u8>) -> Result<Vec<u8>> {
    let (mut read, mut written) = (0, 0);
    while read < bytes.len() {
        let (byte, len) = match bytes[read..] {
            [byte @ ..0x80, ..] => (byte, 1),
            [lead @ (0xc2 | 0xc3), last @ 0x80..0xc0, ..] => (lead << 6 | last & 0x3f, 2),
            _ => return Err(damaged("its bytes are not Latin-1")),
        };
        bytes[written] = byte;
        (read, written) = (read + len, written + 1);
    }
    bytes.truncate(written);
    bytes.shrink_to_fit();
    Ok(bytes)
}
