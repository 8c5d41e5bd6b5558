//! From a rendezvous to a rank's first lane.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use super::control::Attendant;
use super::ledger::Ledger;
use super::mpi::{self, Wire};
use super::parcel::Parcel;
use super::roster::Member;
use super::span::{FIRST_TURN, Span};
use super::teams::{Team, Teams};
use super::venue::Venue;
use super::{Met, caller, reception};
use crate::Result;
use crate::comm::communicator::Host;
use crate::comm::id::digest;
use crate::comm::shm::{self, Watch, peer_error, timeout_error};
use crate::comm::{Config, Transport, UniqueId};

/// Room for the text of any venue of addresses.
const VENUE_BYTES: usize = 512;

pub(in crate::comm) enum Rendezvous {
    /// Every rank knows this venue.
    At(Venue),
    /// Rank 0's counts, and MPI tells it to the others.
    ThroughMpi(Venue),
}

pub(in crate::comm) fn join(
    key: u128,
    rendezvous: Rendezvous,
    (rank, size): (usize, usize),
    config: &Config,
) -> Result<Host> {
    let own = Member::this(rank, size, config.transport);
    let may_use_mpi = own.without_mpi.is_none();
    let formed = meet(key, rendezvous, rank, own, config.timeout);
    formed.and_then(|met| settle(met, rank, config)).inspect_err(|_| {
        if may_use_mpi {
            mpi::note_failure();
        }
    })
}

fn meet(
    key: u128,
    rendezvous: Rendezvous,
    rank: usize,
    own: Member,
    timeout: Duration,
) -> Result<Met> {
    let through_mpi = matches!(rendezvous, Rendezvous::ThroughMpi(_));
    let (Rendezvous::At(mut venue) | Rendezvous::ThroughMpi(mut venue)) = rendezvous;
    let listener: Option<TcpListener> = (rank == 0).then(|| venue.listen()).transpose()?;
    if through_mpi {
        venue = announce(&venue, rank, own.size, timeout)?;
    }
    match listener {
        Some(listener) => reception::receive(listener, key, own, timeout),
        None => caller::call(&venue, key, rank, &own, timeout),
    }
}

/// Gives every rank the venue of rank 0.
fn announce(venue: &Venue, rank: usize, size: usize, timeout: Duration) -> Result<Venue> {
    let mut watch = Watch::start();
    let mut look = || match watch.tick() {
        Some(elapsed) if elapsed >= timeout => {
            Err(timeout_error(timeout, &[], "start MPI, which cannot say who is missing"))
        }
        _ => Ok(()),
    };
    let mut parcel = Parcel::default();
    if rank == 0 {
        let part = parcel.outgoing.push(format!("{:VENUE_BYTES$}", venue.to_string()).as_bytes());
        (1..size).for_each(|other| parcel.send(other, part.clone()));
    } else {
        parcel.expect(0, VENUE_BYTES);
    }
    Wire::open(&mut look)?.exchange(&mut parcel, &mut look)?;
    let text = if rank == 0 { &parcel.outgoing } else { &parcel.incoming };
    Venue::parse(String::from_utf8_lossy(text).trim())
        .ok_or_else(|| peer_error("rank 0 sent a garbled address".into()))
}

/// Starts the control link, and shares memory with the ranks of this host.
fn settle(Met { roster, links }: Met, rank: usize, config: &Config) -> Result<Host> {
    let roster = Arc::new(roster);
    let attendant = Attendant::start(rank, Ledger::new(rank, Arc::clone(&roster), links))?;
    let control = Arc::clone(&attendant.control);

    // Asked for on one host, MPI carries everything.
    let apart = config.transport == Transport::Mpi
        && roster.hosts.count() == 1
        && roster.without_mpi().is_none();
    let label = |rank| if apart { rank } else { roster.hosts.team_of(rank) };
    let teams = Teams::by((0..roster.members.len()).map(label));
    let id = UniqueId::local(digest(format_args!("{} {}", roster.nonce, teams.team_of(rank))));
    let (mates, timeout) = (teams.mates(rank), config.timeout);
    let local = shm::join(&id, teams.place_of(rank), mates, timeout, &|| control.check(FIRST_TURN))
        .map_err(|error| control.fail(&error))?;
    if teams.count() == 1 {
        // The ranks have turned out to share memory, and need nothing else.
        return Ok(Host::Shared(Box::new(local)));
    }
    let team = Team::new(teams, rank);
    Span::open(rank, roster, team, local, attendant, timeout).map(Box::new).map(Host::Spanning)
}
