//! Agreeing that a run stops early, when the caller of any rank asks for that.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Result;
use crate::comm::{Communicator, Reduction};

pub(super) struct Stop {
    flag: Option<Arc<AtomicBool>>,
    /// Whether any rank has a flag.
    is_watched: bool,
}

impl Stop {
    /// Every rank calls this.
    pub fn new(comm: &mut Communicator, flag: Option<Arc<AtomicBool>>) -> Result<Self> {
        Ok(Self { is_watched: on_any_rank(comm, flag.is_some())?, flag })
    }

    /// Whether the run stops here. Every rank calls this, and gets the same answer. Only the hosts
    /// meet, so a GPU works on meanwhile.
    pub fn agreed(&self, comm: &mut Communicator) -> Result<bool> {
        on_any_rank(comm, self.flag.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed)))
    }

    /// The same, but with no meeting in a run that nothing can stop.
    pub fn agreed_if_watched(&self, comm: &mut Communicator) -> Result<bool> {
        Ok(self.is_watched && self.agreed(comm)?)
    }
}

fn on_any_rank(comm: &mut Communicator, holds: bool) -> Result<bool> {
    let mut holds = [u8::from(holds)];
    comm.all_reduce(&mut holds, Reduction::Max)?;
    Ok(holds == [1])
}
