//! A view of the group's health for another thread, while the rank's own waits for its GPU.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::group::{EVERY_LANE, Group, NO_LANE};
use super::lane::Lane;
use super::layout::Member;
use super::peer_error;
use crate::{Error, Result};

#[derive(Clone)]
pub(in crate::comm) struct Sentry(Arc<Group>);

impl Lane {
    pub fn sentry(&self) -> Sentry {
        Sentry(Arc::clone(&self.group))
    }
}

impl Sentry {
    /// Shows that this rank runs.
    pub fn pulse(&self) {
        self.member(self.0.rank).pulse.fetch_add(1, Relaxed);
    }

    /// For each rank of the group, a number that changes for as long as it pulses.
    pub fn pulses(&self) -> Vec<u32> {
        (0..self.0.size).map(|rank| self.member(rank).pulse.load(Relaxed)).collect()
    }

    /// The group's failure, if there has been one.
    pub fn check(&self) -> Result<()> {
        match self.0.header().failed_lane.load(Acquire) {
            NO_LANE => Ok(()),
            _ => Err(self.0.failure()),
        }
    }

    /// As [`Self::check`], but first fails the group if a rank has died. One that left in order has
    /// finished its GPU's work, and is not needed.
    pub fn look(&self) -> Result<()> {
        self.check()?;
        // In this order, since a rank closes its lanes and then drops its mark.
        let died = |&rank: &usize| self.has_gone(rank) && self.member(rank).lanes.load(Acquire) > 0;
        let Some(rank) = (0..self.0.size).find(died) else { return Ok(()) };
        let pid = self.member(rank).pid.load(Relaxed);
        let message = format!("rank {rank} (pid {pid}) died while the others still needed it");
        Err(self.fail(&peer_error(message)))
    }

    /// Whether the process of a rank of this host, by its local number, holds nothing of the group.
    pub fn has_gone(&self, local_rank: usize) -> bool {
        !self.0.file.is_marked(local_rank)
    }

    /// Fails every lane of the group, and returns its first failure.
    pub fn fail(&self, error: &Error) -> Error {
        self.0.fail(error, EVERY_LANE);
        self.0.failure()
    }

    fn member(&self, rank: usize) -> &Member {
        &self.0.header().members[rank]
    }
}
