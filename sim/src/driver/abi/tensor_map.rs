//! Tensor maps.

use std::slice;

use super::in_context;
use crate::TensorMap;
use crate::driver::{Code, Error};

/// The bytes of each `CUtensorMapDataType` that is copied as it is.
const ELEMENT_BYTES: [u32; 10] = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2];
const MOST_PROMOTION: u32 = 3;

#[unsafe(no_mangle)]
unsafe extern "C" fn cuTensorMapEncodeTiled(
    map: *mut [u8; TensorMap::BYTES],
    element: u32,
    rank: u32,
    address: u64,
    sizes: *const u64,
    strides: *const u64,
    sides: *const u32,
    steps: *const u32,
    interleave: u32,
    swizzle: u32,
    promotion: u32,
    fill: u32,
) -> Code {
    in_context("cuTensorMapEncodeTiled", |driver, _| {
        let rank = rank as usize;
        if driver.settings.architecture.number < 90 {
            return Err(Error::Fault(Code::NotSupported, "this GPU has no tensor maps".into()));
        } else if map.is_null() || !map.addr().is_multiple_of(TensorMap::ALIGNMENT) {
            return Err(Error::invalid("the map must start on a multiple of 64 bytes"));
        } else if [sizes, strides, sides.cast(), steps.cast()].iter().any(|it| it.is_null()) {
            return Err(Error::invalid("a pointer is null"));
        } else if !(1..=5).contains(&rank) || promotion > MOST_PROMOTION {
            return Err(Error::invalid("the rank or the promotion is out of range"));
        }
        // SAFETY: the caller gives an element for each axis, and a stride for each but the first.
        let ([sizes, strides], [sides, steps]) = unsafe {
            (
                [slice::from_raw_parts(sizes, rank), slice::from_raw_parts(strides, rank - 1)],
                [slice::from_raw_parts(sides, rank), slice::from_raw_parts(steps, rank)],
            )
        };
        let is_plain = (interleave, fill) == (0, 0) && steps.iter().all(|&step| step == 1);
        let bytes = ELEMENT_BYTES.get(element as usize).filter(|_| is_plain && swizzle <= 3);
        let bytes = bytes.ok_or_else(|| Error::unsupported("this kind of tensor map"))?;
        let made = TensorMap::new((address, *bytes), sizes, strides, sides, 16 << swizzle);
        // SAFETY: the caller has room for a map there.
        unsafe { map.write(made.map_err(Error::invalid)?.to_bytes()) };
        Ok(())
    })
}
