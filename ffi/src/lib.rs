//! gradwire's C ABI, over its public Rust API. `scripts/bindings` makes `include/gradwire.h` from this
//! crate, so its documentation is written for C, and the rules at the head of that header are every
//! function's conditions of safety.

#![allow(non_camel_case_types, clippy::missing_safety_doc)]

/// Refuses the call as bad input, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::status::refusal(format!($($message)+)));
        }
    };
}

#[macro_use]
mod handle;
#[macro_use]
mod call;
#[macro_use]
mod operand;

// In the order of the header.
mod status;

mod device;
#[cfg(feature = "cuda")]
mod gpu;
mod memory;

mod kernels;

mod comm;

mod collectives;

mod planner;

mod finding;
mod profile;

mod event;
mod options;
mod trainer;
