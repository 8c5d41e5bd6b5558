//! The number types that buffers hold.

use std::fmt;

use half::{bf16, f16};

mod sealed {
    pub trait Sealed {}
}

/// A number type that gradwire can store and send. It cannot be implemented outside this crate.
pub trait Element: sealed::Sealed + bytemuck::Pod + Send + Sync + fmt::Debug {
    /// This type's name at run time.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($variant:ident = $type:ident),+) => {
        /// An [`Element`] type, as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($type), "`")] $variant),+
        }

        impl DType {
            /// The bytes that one element takes.
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>()),+
                }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str(match self {
                    $(Self::$variant => stringify!($type)),+
                })
            }
        }

        $(
            impl sealed::Sealed for $type {}
            impl Element for $type {
                const DTYPE: DType = DType::$variant;
            }
        )+
    };
}

elements!(
    F32 = f32,
    F64 = f64,
    F16 = f16,
    Bf16 = bf16,
    I8 = i8,
    I16 = i16,
    I32 = i32,
    I64 = i64,
    U8 = u8,
    U32 = u32,
    U64 = u64
);
