//! What stands for MPI in a build without it.

use std::sync::Arc;

use super::Look;
use crate::comm::hosts::control::Control;
use crate::comm::hosts::parcel::Parcel;
use crate::{Error, Result};

pub(in crate::comm::hosts) enum Wire {}

impl Wire {
    pub fn open(_: Look) -> Result<Self> {
        Err(Error::input("this gradwire was built without MPI: build it with `--features mpi`"))
    }

    pub fn duplicate(&self, _: Look) -> Result<Self> {
        match *self {}
    }

    pub fn exchange(&self, _: &mut Parcel, _: Look) -> Result<()> {
        match *self {}
    }
}

pub(in crate::comm::hosts) fn close_at_exit(_: &Arc<Control>) {}

pub(in crate::comm::hosts) fn note_failure() {}
