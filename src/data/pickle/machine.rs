//! The stack machine that a pickle's opcodes drive, as far as plain data and arrays need it.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};

use super::{Function, Id, MAX_WORD_BYTES, Object, Span, read_word};
use crate::data::input::{InputFile, damaged};
use crate::error::ensure;
use crate::{Error, Result};

/// An opcode adds at most one object and one entry to the stack, the marks or the memo, so this
/// bounds them all, to a few megabytes or about the file's size. A sample of CIFAR-10 earns 48
/// opcodes, and its label and name take 12 at most.
const BYTES_PER_OPCODE: u64 = 64;
const FREE_OPCODES: u64 = 1 << 16;

/// Every object of a pickle, and the one that it gives.
pub(super) fn run(file: &InputFile) -> Result<(Vec<Object>, Id)> {
    let mut machine = Machine {
        file,
        stream: file.stream(),
        position: 0,
        objects: Vec::new(),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: HashMap::new(),
    };
    ensure!(
        matches!(machine.read()?, [0x80, 2..=5]),
        "this is not a pickle of protocol 2 to 5; copy it again, or save it with \
         pickle.dump(batch, file, protocol=4)"
    );
    for _ in 0..FREE_OPCODES + file.len / BYTES_PER_OPCODE {
        match machine.read()? {
            [b'.'] => return machine.pop().map(|root| (machine.objects, root)),
            [opcode] => machine.step(opcode)?,
        }
    }
    Err(Error::input("it holds far more objects than arrays need; save the pixels as one array"))
}

struct Machine<'a> {
    file: &'a InputFile,
    stream: BufReader<&'a File>,
    position: u64,
    objects: Vec<Object>,
    stack: Vec<Id>,
    /// Heights of the stack.
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

impl Machine<'_> {
    /// The comments give the opcodes' names in Python's `pickletools`.
    fn step(&mut self, opcode: u8) -> Result<()> {
        let object = match opcode {
            b'N' => Object::Other,
            b'G' => self.read::<8>().map(|_| Object::Other)?, // BINFLOAT
            0x88 | 0x89 => Object::Int((opcode == 0x88).into()), // NEWTRUE, NEWFALSE
            b'K' => Object::Int(self.unsigned(1)? as i64),    // BININT1
            b'M' => Object::Int(self.unsigned(2)? as i64),    // BININT2
            b'J' => self.signed(4)?,                          // BININT
            0x8a => self.unsigned(1).and_then(|len| self.signed(len))?, // LONG1
            b'U' | b'C' => Object::Bytes(self.span(1)?),      // SHORT_BINSTRING, SHORT_BINBYTES
            b'T' | b'B' => Object::Bytes(self.span(4)?),      // BINSTRING, BINBYTES
            0x8e | 0x96 => Object::Bytes(self.span(8)?),      // BINBYTES8, BYTEARRAY8
            0x8c => Object::Text(self.span(1)?),              // SHORT_BINUNICODE
            b'X' => Object::Text(self.span(4)?),              // BINUNICODE
            0x8d => Object::Text(self.span(8)?),              // BINUNICODE8
            b'}' => Object::Dict(Vec::new()),
            b']' | b')' => Object::List(Vec::new()),
            0x85..=0x87 => Object::List(self.pop_last(usize::from(opcode - 0x84))?), // TUPLE1 to 3
            b't' => Object::List(self.pop_to_mark()?),                               // TUPLE
            b'c' => function(&self.line()?, &self.line()?)?,                         // GLOBAL
            0x93 => self.stack_global()?,
            b'R' => self.reduce()?,
            _ => return self.rearrange(opcode),
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }

    /// The opcodes that make no object.
    fn rearrange(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            b'(' => self.marks.push(self.stack.len()),
            0x95 => drop(self.read::<8>()?), // FRAME
            // BINPUT, LONG_BINPUT, MEMOIZE
            b'q' | b'r' | 0x94 => {
                let key = match opcode {
                    0x94 => self.memo.len() as u64,
                    _ => self.unsigned(if opcode == b'q' { 1 } else { 4 })?,
                };
                self.memo.insert(key, self.top()?);
            }
            // BINGET, LONG_BINGET
            b'h' | b'j' => {
                let key = self.unsigned(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or_else(|| self.malformed())?);
            }
            // APPEND, SETITEM, APPENDS, SETITEMS, BUILD
            b'a' | b's' | b'e' | b'u' | b'b' => {
                let items = match opcode {
                    b'e' | b'u' => self.pop_to_mark()?,
                    _ => self.pop_last(if opcode == b's' { 2 } else { 1 })?,
                };
                let target = self.top()?;
                match (opcode, &mut self.objects[target]) {
                    (b'a' | b'e', Object::List(list)) => list.extend(items),
                    (b's' | b'u', Object::Dict(dict)) if items.len() % 2 == 0 => dict.extend(items),
                    (b'b', Object::Call { state, .. }) => *state = Some(items[0]),
                    _ => return Err(self.malformed()),
                }
            }
            _ => {
                let place = self.position - 1;
                return Err(damaged(format!(
                    "plain data has no opcode {opcode:#04x}, at byte {place}"
                )));
            }
        }
        Ok(())
    }

    fn stack_global(&mut self) -> Result<Object> {
        let (name, module) = (self.pop()?, self.pop()?);
        match [module, name].map(|id| &self.objects[id]) {
            [&Object::Text(module), &Object::Text(name)] => {
                function(&read_word(self.file, module)?, &read_word(self.file, name)?)
            }
            _ => Err(self.malformed()),
        }
    }

    fn reduce(&mut self) -> Result<Object> {
        let (arguments, callee) = (self.pop()?, self.pop()?);
        match self.objects[callee] {
            Object::Function(function) => Ok(Object::Call { function, arguments, state: None }),
            _ => Err(self.malformed()),
        }
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().ok_or_else(|| self.malformed())
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().ok_or_else(|| self.malformed())
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<Id>> {
        let start = self.stack.len().checked_sub(count).ok_or_else(|| self.malformed())?;
        Ok(self.stack.drain(start..).collect())
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_last(count.ok_or_else(|| self.malformed())?)
    }

    fn malformed(&self) -> Error {
        damaged(format!("its pickle is malformed before byte {}", self.position))
    }

    fn read<const LEN: usize>(&mut self) -> Result<[u8; LEN]> {
        let mut bytes = [0; LEN];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.check_room(bytes.len() as u64)?;
        self.position += bytes.len() as u64;
        self.stream.read_exact(bytes).map_err(damaged)
    }

    fn check_room(&self, len: u64) -> Result<()> {
        match len <= self.file.len.saturating_sub(self.position) {
            true => Ok(()),
            false => Err(damaged(format!("its pickle goes on past its {} bytes", self.file.len))),
        }
    }

    /// A little-endian number of `len` bytes.
    fn unsigned(&mut self, len: u64) -> Result<u64> {
        let mut bytes = [0; 8];
        self.fill(bytes.get_mut(..len as usize).ok_or_else(|| damaged("a number is too large"))?)?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn signed(&mut self, len: u64) -> Result<Object> {
        let (bits, spare) = (self.unsigned(len)?, 64 - 8 * len.clamp(1, 8));
        Ok(Object::Int((bits << spare) as i64 >> spare))
    }

    /// Passes over a string that follows its length.
    fn span(&mut self, length_bytes: u64) -> Result<Span> {
        let len = self.unsigned(length_bytes)?;
        self.check_room(len)?;
        self.stream.seek_relative(len as i64).map_err(damaged)?;
        self.position += len;
        Ok(Span { offset: self.position - len, len })
    }

    fn line(&mut self) -> Result<Vec<u8>> {
        let mut line = Vec::new();
        let mut stream = self.stream.by_ref().take(MAX_WORD_BYTES);
        self.position += stream.read_until(b'\n', &mut line).map_err(damaged)? as u64;
        if line.pop() == Some(b'\n') { Ok(line) } else { Err(self.malformed()) }
    }
}

fn function(module: &[u8], name: &[u8]) -> Result<Object> {
    let path = String::from_utf8_lossy(&[module, name].join(&b'.')).into_owned();
    // NumPy 2 renamed its core.
    Ok(Object::Function(match path.replace("numpy._core.", "numpy.core.").as_str() {
        "numpy.core.multiarray._reconstruct" => Function::Reconstruct,
        "numpy.core.multiarray.scalar" => Function::Scalar,
        "numpy.core.numeric._frombuffer" => Function::FromBuffer,
        "numpy.ndarray" => Function::Ndarray,
        "numpy.dtype" => Function::Dtype,
        "_codecs.encode" => Function::Encode,
        "__builtin__.bytes" | "builtins.bytes" => Function::Bytes,
        _ => {
            return Err(Error::input(format!(
                "its pickle calls {path:?}, and pickles are never executed; save only lists, \
                 strings, numbers and NumPy arrays in a plain dict"
            )));
        }
    }))
}
