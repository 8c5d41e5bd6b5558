//! What stands for the GPU in a build without the feature `cuda`: the way to get one that has it.

use super::{Precision, Work};
use crate::comm::Communicator;
use crate::train::Observer;
use crate::{Error, Result};

pub(super) enum Device {}

impl Device {
    pub fn ordinal(&self) -> usize {
        match *self {}
    }
}

pub(super) fn count() -> Result<usize> {
    Err(not_built())
}

pub(super) fn uuid(_: usize) -> Result<u128> {
    Err(not_built())
}

pub(super) fn open(_: usize) -> Result<Device> {
    Err(not_built())
}

pub(super) fn run<W: Work>(
    device: Device,
    _: Precision,
    _: &mut Communicator,
    _: W,
    _: &mut Observer<'_>,
) -> Result<W::Output> {
    match device {}
}

fn not_built() -> Error {
    Error::input(
        "this build of gradwire has no CUDA back end; in its source folder, build one with \
         `scripts/with-cuda cargo install --path . --features cuda`",
    )
}
