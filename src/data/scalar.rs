//! The number types that files hold, and their conversion to floats.

use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scalar {
    Bool,
    U8,
    U16,
    U32,
    U64,
    I8,
    I16,
    I32,
    I64,
    F16,
    Bf16,
    F32,
    F64,
}

impl Scalar {
    pub fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::Bf16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }
}

/// How a file spells each number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Encoding {
    pub scalar: Scalar,
    pub big_endian: bool,
}

/// A type that files are read as: `f32` for arithmetic, and `f64` to check labels exactly.
pub(super) trait Float: Copy {
    /// Fills `out` from `bytes`, which need not be aligned.
    fn decode(encoding: Encoding, bytes: &[u8], out: &mut [Self]);
}

macro_rules! float {
    ($float:ty) => {
        impl Float for $float {
            fn decode(encoding: Encoding, bytes: &[u8], out: &mut [Self]) {
                let big = encoding.big_endian;
                match encoding.scalar {
                    Scalar::Bool => map(big, bytes, out, |[byte]| u8::from(byte != 0).into()),
                    Scalar::U8 => map(big, bytes, out, |b| u8::from_le_bytes(b).into()),
                    Scalar::U16 => map(big, bytes, out, |b| u16::from_le_bytes(b).into()),
                    Scalar::U32 => map(big, bytes, out, |b| u32::from_le_bytes(b) as Self),
                    Scalar::U64 => map(big, bytes, out, |b| u64::from_le_bytes(b) as Self),
                    Scalar::I8 => map(big, bytes, out, |b| i8::from_le_bytes(b).into()),
                    Scalar::I16 => map(big, bytes, out, |b| i16::from_le_bytes(b).into()),
                    Scalar::I32 => map(big, bytes, out, |b| i32::from_le_bytes(b) as Self),
                    Scalar::I64 => map(big, bytes, out, |b| i64::from_le_bytes(b) as Self),
                    Scalar::F16 => map(big, bytes, out, |b| f16::from_le_bytes(b).into()),
                    Scalar::Bf16 => map(big, bytes, out, |b| bf16::from_le_bytes(b).into()),
                    Scalar::F32 => map(big, bytes, out, |b| f32::from_le_bytes(b) as Self),
                    Scalar::F64 => map(big, bytes, out, |b| f64::from_le_bytes(b) as Self),
                }
            }
        }
    };
}

float!(f32);
float!(f64);

fn map<const SIZE: usize, T>(
    big_endian: bool,
    bytes: &[u8],
    out: &mut [T],
    from_little_endian: impl Fn([u8; SIZE]) -> T,
) {
    debug_assert_eq!(bytes.len(), out.len() * SIZE);
    for (value, &(mut element)) in out.iter_mut().zip(bytes.as_chunks::<SIZE>().0) {
        if big_endian {
            element.reverse();
        }
        *value = from_little_endian(element);
    }
}
