//! Where a group's ranks are, and what carries their data.

use super::communicator::Host;
use super::hosts::mpi;
use super::{Communicator, Route, Transport};
use crate::{Error, Result};

impl Communicator {
    /// This rank's number among the ranks of its host, from 0.
    pub fn local_rank(&self) -> usize {
        self.span().map_or(self.rank(), |span| span.hosts().place_of(self.rank()))
    }

    /// The number of ranks on this rank's host.
    pub fn local_size(&self) -> usize {
        self.span().map_or(self.size(), |span| span.hosts().mates(self.rank()).len())
    }

    /// The number of hosts.
    pub fn hosts(&self) -> usize {
        self.span().map_or(1, |span| span.hosts().count())
    }

    /// The number of the host that a rank is on, from 0. A host's ranks are in the same order
    /// locally as in the group.
    #[cfg(any(feature = "cuda", feature = "train"))]
    pub(crate) fn host_of(&self, rank: usize) -> usize {
        self.span().map_or(0, |span| span.hosts().team_of(rank))
    }

    #[cfg(feature = "train")]
    pub(crate) fn asked_transport(&self) -> Transport {
        self.config.transport
    }

    /// What carries the host's data, or the GPU's once one is attached.
    pub fn route(&self) -> Route {
        #[cfg(feature = "cuda")]
        if let Some(route) = self.gpu.route() {
            return route.clone();
        }
        let hosts = self.hosts();
        let (transport, reason) = match self.span().map(|span| span.without_mpi()) {
            None => (Transport::Shm, "all ranks are on one host".into()),
            Some(None) if hosts == 1 => (Transport::Mpi, "it was asked for".into()),
            Some(None) => (Transport::Mpi, format!("the ranks are on {hosts} hosts")),
            Some(Some(why)) => {
                (Transport::Shm, format!("only small messages go between the {hosts} hosts: {why}"))
            }
        };
        Route { transport, reason, is_fallback: false }
    }

    /// Refuses, with the cure, a group that can carry only small messages of the host's data, or
    /// whose [`Config::transport`](super::Config::transport) cannot carry it.
    pub fn check_bulk(&self) -> Result<()> {
        let (asked, hosts) = (self.config.transport, self.hosts());
        let refusal = match (asked, self.span().map(|span| span.without_mpi())) {
            (Transport::Peer | Transport::Nccl, _) => format!(
                "the transport {asked} carries only GPUs' data: use `--device cuda`, or \
                 `--transport auto`"
            ),
            (Transport::Shm, Some(_)) => format!(
                "the transport shm stays within a host, and the ranks are on {hosts}: use \
                 `--transport auto`"
            ),
            (_, Some(Some(why))) => format!("CPU ranks on {hosts} hosts need MPI, but {why}"),
            (Transport::Mpi, None) if self.size() > 1 => {
                let why = mpi::obstacle(self.rank(), self.size(), asked);
                let why = why.unwrap_or("this group was formed for one host without it".into());
                format!("the transport mpi cannot be used: {why}")
            }
            _ => return Ok(()),
        };
        Err(Error::input(refusal))
    }

    fn span(&self) -> Option<&super::hosts::Span> {
        match &self.host {
            Host::Spanning(span) => Some(span),
            Host::Alone(_) | Host::Shared(_) => None,
        }
    }
}
