//! A view of the group's health for another thread, while the rank's own waits for its GPU.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::group::{EVERY_LANE, Group, NO_LANE};
use super::lane::Lane;
use super::layout::Member;
use super::peer_error;
use crate::{Error, Result};

#[derive(Clone)]
pub(in crate::comm) struct Sentry {
    group: Arc<Group>,
    others: Option<Arc<dyn OtherHosts>>,
}

/// What a [`Sentry`] needs of a group that spans hosts. Its failures reach this host by themselves.
pub(in crate::comm) trait OtherHosts: Send + Sync {
    fn pulses(&self) -> Vec<u32>;
    /// An error if a rank has gone with a lane still open.
    fn death(&self) -> Option<Error>;
    fn tell(&self, failure: &Error);
}

impl Lane {
    pub fn sentry(&self) -> Sentry {
        Sentry { group: Arc::clone(&self.group), others: None }
    }
}

impl Sentry {
    pub fn with(self, others: Arc<dyn OtherHosts>) -> Self {
        Self { others: Some(others), ..self }
    }

    /// Shows that this rank runs.
    pub fn pulse(&self) {
        self.member(self.group.rank).pulse.fetch_add(1, Relaxed);
    }

    /// For each rank of the group, a number that changes for as long as it pulses.
    pub fn pulses(&self) -> Vec<u32> {
        match &self.others {
            Some(others) => others.pulses(),
            None => {
                (0..self.group.size).map(|rank| self.member(rank).pulse.load(Relaxed)).collect()
            }
        }
    }

    /// The group's failure, if there has been one.
    pub fn check(&self) -> Result<()> {
        match self.group.header().failed_lane.load(Acquire) {
            NO_LANE => Ok(()),
            _ => Err(self.group.failure()),
        }
    }

    /// As [`Self::check`], but first fails the group if a rank has died. One that left in order has
    /// finished its GPU's work, and is not needed.
    pub fn look(&self) -> Result<()> {
        self.check()?;
        if let Some(error) = self.others.as_ref().and_then(|others| others.death()) {
            return Err(self.fail(&error));
        }
        // In this order, since a rank closes its lanes and then drops its mark.
        let died = |&rank: &usize| self.has_gone(rank) && self.member(rank).lanes.load(Acquire) > 0;
        let Some(rank) = (0..self.group.size).find(died) else { return Ok(()) };
        let (pid, rank) = (self.member(rank).pid.load(Relaxed), self.group.names[rank]);
        let message = format!("rank {rank} (pid {pid}) died while the others still needed it");
        Err(self.fail(&peer_error(message)))
    }

    /// Whether the process of a rank of this host, by its local number, holds nothing of the group.
    pub fn has_gone(&self, local_rank: usize) -> bool {
        !self.group.file.is_marked(local_rank)
    }

    /// Fails every lane of the group, and returns its first failure.
    pub fn fail(&self, error: &Error) -> Error {
        self.group.fail(error, EVERY_LANE);
        let first = self.group.failure();
        self.others.iter().for_each(|others| others.tell(&first));
        first
    }

    fn member(&self, rank: usize) -> &Member {
        &self.group.header().members[rank]
    }
}
