//! The calls by which NumPy rebuilds its arrays and numbers, read as those.

use std::sync::Arc;

use super::{Function, Id, Object, Pickle, latin1};
use crate::data::array::{Array, Storage, byte_len, reserve};
use crate::data::budget::Budget;
use crate::data::input::damaged;
use crate::data::npy::{self, Header, unpack_fortran};
use crate::data::scalar::{Encoding, Float};
use crate::{Error, Result};

const IN_PLACE: &str = "save it in C order with pickle's protocol 4, which is read in place";

impl Pickle {
    /// An array in C order stays in the file, unless Python 3 spelled its bytes as text.
    pub fn array(&self, id: Id, budget: &mut Budget) -> Result<Array> {
        let (shape, dtype, fortran_order, data) = match self.call(id) {
            Some((Function::Reconstruct, _, &[_, shape, dtype, is_fortran, data])) => {
                (shape, dtype, self.integer(is_fortran)? != 0, data)
            }
            Some((Function::FromBuffer, &[data, dtype, shape, order], _)) => {
                (shape, dtype, self.word(order)? == "F", data)
            }
            _ => return Err(Error::input("it is not a NumPy array; save numpy.array of it")),
        };
        let dim = |&dim: &Id| usize::try_from(self.integer(dim)?).map_err(damaged);
        let shape = self.list(shape)?.iter().map(dim).collect::<Result<Vec<_>>>()?;
        let encoding = self.encoding(dtype)?;
        let len = byte_len(&shape, encoding.scalar)?;
        let expect = |held: u64| match held == len {
            true => Ok(()),
            false => Err(damaged(format!("an array claims {len} bytes, and holds {held}"))),
        };

        let (span, is_encoded) = self.bytes(data)?;
        if !is_encoded && !fortran_order {
            expect(span.len)?;
            let storage = Storage::File { file: Arc::clone(&self.file), offset: span.offset };
            return Ok(Array { shape, encoding, storage });
        }
        budget.spend(span.len, "unpacking it", IN_PLACE)?;
        let mut bytes = reserve(span.len as usize)?;
        bytes.resize(span.len as usize, 0);
        self.file.read_at(span.offset, &mut bytes)?;
        if is_encoded {
            bytes = latin1(bytes)?;
        }
        expect(bytes.len() as u64)?;
        if fortran_order {
            let header = Header { shape: shape.clone(), encoding, fortran_order, len: 0 };
            bytes = unpack_fortran(&bytes[..], &header, len)?;
        }
        Ok(Array { shape, encoding, storage: Storage::Memory(Arc::new(bytes)) })
    }

    /// A list or an array of exactly `len` numbers.
    pub fn numbers(&self, id: Id, len: usize, budget: &mut Budget) -> Result<Vec<f64>> {
        let expect = |held: usize| match held == len {
            true => Ok(()),
            false => Err(damaged(format!("there are {held} of them, for {len} samples"))),
        };
        if let Object::List(items) = &self.objects[id] {
            expect(items.len())?;
            return items.iter().map(|&item| self.number(item)).collect();
        }
        let array = self.array(id, budget)?;
        expect(array.len())?;
        let mut numbers = vec![0.0; len];
        array.read(0, &mut numbers, &mut Vec::new())?;
        Ok(numbers)
    }

    fn number(&self, id: Id) -> Result<f64> {
        let Some((Function::Scalar, &[dtype, data], _)) = self.call(id) else {
            return Ok(self.integer(id)? as f64);
        };
        let (encoding, bytes) = (self.encoding(dtype)?, self.short_bytes(data)?);
        if bytes.len() != encoding.scalar.size() {
            return Err(damaged("a number has the wrong size"));
        }
        let mut number = [0.0];
        f64::decode(encoding, &bytes, &mut number);
        Ok(number[0])
    }

    fn integer(&self, id: Id) -> Result<i64> {
        match self.objects[id] {
            Object::Int(integer) => Ok(integer),
            _ => Err(damaged("a whole number is something else")),
        }
    }

    fn encoding(&self, dtype: Id) -> Result<Encoding> {
        match self.call(dtype) {
            Some((Function::Dtype, &[code, ..], &[_, order, ..])) => {
                npy::encoding(&(self.word(order)? + &self.word(code)?))
            }
            _ => Err(damaged("an array has no type")),
        }
    }
}
