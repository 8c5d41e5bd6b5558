//! Unique ids: a random name, with every other byte made from it, so that all 128 must arrive.

use std::ffi::c_char;
use std::hash::{BuildHasher, RandomState};

use crate::error::{Result, invalid};
use crate::sys::ncclUniqueId;

pub fn generate() -> ncclUniqueId {
    spell(RandomState::new().hash_one(std::process::id()))
}

pub fn name(id: &ncclUniqueId) -> Result<u64> {
    let name = u64::from_le_bytes(std::array::from_fn(|at| id.internal[at] as u8));
    if spell(name).internal != id.internal {
        return Err(invalid("the unique id is not the 128 bytes that ncclGetUniqueId gave"));
    }
    Ok(name)
}

fn spell(name: u64) -> ncclUniqueId {
    let bytes = name.to_le_bytes();
    ncclUniqueId { internal: std::array::from_fn(|at| (bytes[at % 8] ^ (at / 8) as u8) as c_char) }
}
