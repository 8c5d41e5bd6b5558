//! The arrays that kernels and collectives take.

use std::ffi::c_void;

use gradwire::Result;
use gradwire::tensor::DType;

use crate::status::{gw_bool, unknown};

/// The type of an array's elements: a `GW_DTYPE_*`.
pub type gw_dtype = i32;
/// No array: an optional operand that is left out. Its other fields are 0 too.
pub const GW_DTYPE_NONE: gw_dtype = 0;
/// `float`.
pub const GW_DTYPE_F32: gw_dtype = 1;
/// `double`.
pub const GW_DTYPE_F64: gw_dtype = 2;
/// IEEE half precision.
pub const GW_DTYPE_F16: gw_dtype = 3;
/// bfloat16.
pub const GW_DTYPE_BF16: gw_dtype = 4;
/// `int8_t`.
pub const GW_DTYPE_I8: gw_dtype = 5;
/// `int16_t`.
pub const GW_DTYPE_I16: gw_dtype = 6;
/// `int32_t`.
pub const GW_DTYPE_I32: gw_dtype = 7;
/// `int64_t`.
pub const GW_DTYPE_I64: gw_dtype = 8;
/// `uint8_t`.
pub const GW_DTYPE_U8: gw_dtype = 9;
/// `uint32_t`.
pub const GW_DTYPE_U32: gw_dtype = 10;
/// `uint64_t`.
pub const GW_DTYPE_U64: gw_dtype = 11;

/// An array that a call reads, in the memory of the call's device.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_input {
    /// Aligned to one element. It may be null if there are none.
    pub data: *const c_void,
    /// In elements.
    pub len: usize,
    /// Their type.
    pub dtype: gw_dtype,
}

/// An array that a call writes, and may read first. It overlaps no other operand.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_output {
    /// Aligned to one element. It may be null if there are none.
    pub data: *mut c_void,
    /// In elements.
    pub len: usize,
    /// Their type.
    pub dtype: gw_dtype,
}

/// A layer's parameters, in f32.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_parameters {
    /// In the shape that the layer's descriptor says.
    pub weight: gw_input,
    /// Optional: a value for each output channel or feature.
    pub bias: gw_input,
}

/// Where the gradients of a layer's parameters go, in f32.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_gradients {
    /// In the weight's shape.
    pub weight: gw_output,
    /// Optional.
    pub bias: gw_output,
    /// Whether they are added to what is there, instead of replacing it.
    pub accumulate: gw_bool,
}

impl gw_input {
    /// One that has data but no type is a mistake, and not an absence.
    pub(crate) fn is_given(self) -> bool {
        self.dtype != GW_DTYPE_NONE || !self.data.is_null() || self.len > 0
    }
}

impl gw_output {
    pub(crate) fn is_given(self) -> bool {
        self.as_input().is_given()
    }

    pub(crate) fn as_input(self) -> gw_input {
        gw_input { data: self.data, len: self.len, dtype: self.dtype }
    }
}

/// The type of the operand `name`.
pub(crate) fn dtype_of(name: &str, dtype: gw_dtype) -> Result<DType> {
    ensure!(dtype != GW_DTYPE_NONE, "{name} is needed, but its dtype is GW_DTYPE_NONE");
    Ok(match dtype {
        GW_DTYPE_F32 => DType::F32,
        GW_DTYPE_F64 => DType::F64,
        GW_DTYPE_F16 => DType::F16,
        GW_DTYPE_BF16 => DType::Bf16,
        GW_DTYPE_I8 => DType::I8,
        GW_DTYPE_I16 => DType::I16,
        GW_DTYPE_I32 => DType::I32,
        GW_DTYPE_I64 => DType::I64,
        GW_DTYPE_U8 => DType::U8,
        GW_DTYPE_U32 => DType::U32,
        GW_DTYPE_U64 => DType::U64,
        _ => return Err(unknown(&format!("the dtype of {name}"), dtype, "GW_DTYPE_*")),
    })
}

/// Evaluates `$body` with `$T` as the type of `$dtype`, if that is among the listed ones.
macro_rules! with_type {
    ($dtype:expr, [$($variant:ident $type:ty),+], |$T:ident| $body:expr) => {
        match $dtype {
            $(gradwire::tensor::DType::$variant => {
                #[allow(dead_code)]
                type $T = $type;
                $body
            })+
            other => Err($crate::status::refusal(format!(
                "this call takes {} on this device, but was given {other}",
                [$(gradwire::tensor::DType::$variant.to_string()),+].join(" or ")
            ))),
        }
    };
    ($dtype:expr, floats, |$T:ident| $body:expr) => {
        with_type!(
            $dtype,
            [F32 f32, Bf16 gradwire::tensor::bf16, F16 gradwire::tensor::f16],
            |$T| $body
        )
    };
    ($dtype:expr, all, |$T:ident| $body:expr) => {
        with_type!(
            $dtype,
            [F32 f32, F64 f64, F16 gradwire::tensor::f16, Bf16 gradwire::tensor::bf16, I8 i8,
             I16 i16, I32 i32, I64 i64, U8 u8, U32 u32, U64 u64],
            |$T| $body
        )
    };
}
