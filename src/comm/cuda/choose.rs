//! Picks the first engine that works for every rank, and says why.
//!
//! Each decision rests on what all ranks have been told, so all make the same.

use super::engine::Engine;
use super::inboxes::{Inboxes, MOST_RANKS};
use super::kernels::Kernels;
use super::nccl;
use super::probe::{PeerFault, probe};
use super::relay::Relay;
use super::roster::Roster;
use crate::comm::{Communicator, Route, Transport};
use crate::cuda::Device;
use crate::{Error, Result};

pub(super) struct Choice {
    pub engine: Option<Box<dyn Engine>>,
    pub route: Route,
    pub peer_faults: Vec<PeerFault>,
    pub has_threads: bool,
}

/// An engine and what it is, or why it cannot be had.
pub(super) type Attempt = Result<(Box<dyn Engine>, String), String>;

pub(super) fn choose(comm: &mut Communicator, device: &Device) -> Result<Choice> {
    if comm.size() == 1 {
        let reason = "a lone rank sends nothing".into();
        let route = Route { transport: Transport::Peer, reason, is_fallback: false };
        return Ok(Choice { engine: None, route, peer_faults: Vec::new(), has_threads: false });
    }
    let (asked, roster) = (comm.config.transport, Roster::gather(comm, device)?);
    let candidates: &[Transport] = match asked {
        Transport::Auto if comm.hosts() == 1 => &[Transport::Peer, Transport::Nccl, Transport::Shm],
        Transport::Auto => &[Transport::Nccl, Transport::Mpi],
        _ => &[asked],
    };
    let mut search = Search { comm, device, roster, peer_faults: None };
    let mut refusals = Vec::new();
    for &transport in candidates {
        match search.attempt(transport)? {
            Ok((engine, what)) => {
                let why = match asked {
                    Transport::Auto if !refusals.is_empty() => refusals.join("; "),
                    Transport::Auto if transport == Transport::Peer => "every link works".into(),
                    Transport::Auto => format!("the ranks are on {} hosts", search.comm.hosts()),
                    _ => "it was asked for".into(),
                };
                let (reason, is_fallback) = (format!("{what}, as {why}"), !refusals.is_empty());
                let route = Route { transport, reason, is_fallback };
                let peer_faults = search.peer_faults.unwrap_or_default();
                let has_threads = search.roster.has_threads();
                return Ok(Choice { engine: Some(engine), route, peer_faults, has_threads });
            }
            Err(why) => refusals.push(format!("{transport} cannot be used ({why})")),
        }
    }
    let cure = match asked {
        Transport::Auto => "install NCCL, or name its library in GRADWIRE_NCCL",
        _ => "use the transport auto",
    };
    Err(Error::input(format!("the GPUs have no transport: {}; {cure}", refusals.join("; "))))
}

struct Search<'a> {
    comm: &'a mut Communicator,
    device: &'a Device,
    roster: Roster,
    /// None until peer memory has been probed.
    peer_faults: Option<Vec<PeerFault>>,
}

impl Search<'_> {
    fn attempt(&mut self, transport: Transport) -> Result<Attempt> {
        let hosts = self.comm.hosts();
        match transport {
            Transport::Peer | Transport::Shm if hosts > 1 => {
                Ok(Err(format!("the ranks are on {hosts} hosts")))
            }
            Transport::Peer => self.peer(),
            Transport::Shm => self.shm(),
            Transport::Nccl => self.nccl(),
            Transport::Mpi | Transport::Auto => self.mpi(),
        }
    }

    fn peer(&mut self) -> Result<Attempt> {
        if let Some(why) = self.against_kernels() {
            return Ok(Err(why));
        }
        let inboxes = self.probe_peers()?;
        if let Some(why) = self.peer_faults.as_deref().and_then(summarise) {
            return Ok(Err(why));
        }
        let kernels = Kernels::new(self.comm, self.device, inboxes)?;
        Ok(Ok((Box::new(kernels), "gradwire's kernels over peer memory".into())))
    }

    fn shm(&mut self) -> Result<Attempt> {
        let why = match self.against_kernels() {
            Some(why) => why,
            None => {
                let inboxes = Inboxes::on_host(self.comm, self.device, &self.roster)?;
                let faults = probe(self.comm, self.device, &self.roster, &inboxes)?;
                let Some(why) = summarise(&faults) else {
                    let kernels = Kernels::new(self.comm, self.device, inboxes)?;
                    let what = "gradwire's kernels over pinned host memory".into();
                    return Ok(Ok((Box::new(kernels), what)));
                };
                why
            }
        };
        let what = format!("copies through the host, which block it ({why})");
        Ok(Ok((Box::new(Relay::new(self.device)?), what)))
    }

    fn nccl(&mut self) -> Result<Attempt> {
        // NCCL believes the driver about peer access, so it must be told where that is wrong.
        if self.peer_faults.is_none() && self.most_local_ranks() <= MOST_RANKS {
            self.probe_peers()?;
        }
        let distrust_peers = self.peer_faults.iter().flatten().any(PeerFault::is_silent);
        nccl::open(self.comm, self.device, &self.roster, distrust_peers)
    }

    fn mpi(&mut self) -> Result<Attempt> {
        if self.comm.route().transport != Transport::Mpi {
            return Ok(Err("it needs a build with the feature mpi, started by mpirun".into()));
        }
        let what = "copies through the hosts, which block them".into();
        Ok(Ok((Box::new(Relay::new(self.device)?), what)))
    }

    fn probe_peers(&mut self) -> Result<Inboxes> {
        let inboxes = Inboxes::on_gpus(self.comm, self.device, &self.roster)?;
        self.peer_faults = Some(probe(self.comm, self.device, &self.roster, &inboxes)?);
        Ok(inboxes)
    }

    /// Why gradwire's kernels cannot serve these ranks, wherever their inboxes lie.
    fn against_kernels(&self) -> Option<String> {
        if self.comm.size() > MOST_RANKS {
            return Some(format!("gradwire's kernels take up to {MOST_RANKS} GPUs"));
        }
        let (first, second) = self.roster.sharing_a_context()?;
        Some(format!("ranks {first} and {second} are threads on one GPU"))
    }

    fn most_local_ranks(&self) -> usize {
        let ranks_on =
            |host| (0..self.comm.size()).filter(|&it| self.comm.host_of(it) == host).count();
        (0..self.comm.hosts()).map(ranks_on).max().unwrap_or(0)
    }
}

fn summarise(faults: &[PeerFault]) -> Option<String> {
    let (first, others) = faults.split_first()?;
    Some(match others.len() {
        0 => first.to_string(),
        _ => format!("{} links fail: {first}", faults.len()),
    })
}
