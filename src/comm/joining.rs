//! The ways to form a group.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::communicator::Host;
use super::hosts::{self, Rendezvous, VARIABLE, Venue, mpi};
use super::id::digest;
use super::shm::{self, Lane};
use super::{Communicator, Config, Launcher, MAX_RANKS, Transport, UniqueId};
use crate::error::ensure;
use crate::{Error, Result, sys};

impl Communicator {
    /// Joins the group called `id` as `rank` of `size`, and waits for the others. They must be
    /// processes or threads of the same user on this host, unless the id is from
    /// [`UniqueId::generate_for_hosts`].
    ///
    /// ```
    /// use gradwire::comm::{Communicator, Config, UniqueId};
    ///
    /// let (id, config) = (UniqueId::generate()?, Config::default());
    /// std::thread::scope(|scope| {
    ///     scope.spawn(|| Communicator::join(&id, 1, 2, &config)?.barrier());
    ///     Communicator::join(&id, 0, 2, &config)?.barrier()
    /// })?;
    /// # Ok::<(), gradwire::Error>(())
    /// ```
    pub fn join(id: &UniqueId, rank: usize, size: usize, config: &Config) -> Result<Self> {
        check_group(size, config)?;
        ensure!(rank < size, "there is no rank {rank} in a group of {size}: ranks count from 0");
        match &id.venue {
            _ if size == 1 => Ok(Self::alone(config)),
            Some(venue) => Self::meet(id.key, Rendezvous::At(venue.clone()), (rank, size), config),
            None => {
                let lane =
                    shm::join(id, rank, &Vec::from_iter(0..size), config.timeout, &|| Ok(()));
                Ok(Self::over(lane?, config))
            }
        }
    }

    /// Joins the group of the torchrun, mpirun or srun that started this process, and waits for the
    /// others. Gives `None` if no launcher did. Each call makes a new group, so every rank must
    /// make as many.
    ///
    /// ```no_run
    /// use gradwire::comm::{Communicator, Config};
    ///
    /// let joined = Communicator::from_launcher(&Config::default())?;
    /// let mut comm = joined.unwrap_or_else(Communicator::single);
    /// comm.barrier()?;
    /// # Ok::<(), gradwire::Error>(())
    /// ```
    pub fn from_launcher(config: &Config) -> Result<Option<Self>> {
        static GROUPS: AtomicU64 = AtomicU64::new(0);
        let Some(launcher) = Launcher::detect()? else { return Ok(None) };
        let (rank, size) = (launcher.rank(), launcher.size());
        check_group(size, config)?;
        let key = digest(format_args!("{} {}", launcher.job, GROUPS.fetch_add(1, Relaxed)));
        Ok(Some(match rendezvous(&launcher, config)? {
            Some(rendezvous) => Self::meet(key, rendezvous, (rank, size), config)?,
            None => {
                let id = UniqueId::local(digest(format_args!("{key} {}", sys::host::user())));
                Self::join(&id, rank, size, config)?
            }
        }))
    }

    /// A group of one, whose collectives only copy.
    pub fn single() -> Self {
        Self::alone(&Config::default())
    }

    /// A whole group, in order of rank, to hand out to threads.
    pub fn local_group(size: usize, config: &Config) -> Result<Vec<Self>> {
        check_group(size, config)?;
        if size == 1 {
            return Ok(vec![Self::alone(config)]);
        }
        let lanes = shm::local_group(size, config.timeout)?;
        Ok(lanes.into_iter().map(|lane| Self::over(lane, config)).collect())
    }

    fn alone(config: &Config) -> Self {
        Self::new(0, 1, config, Host::Alone(Arc::default()))
    }

    fn over(lane: Lane, config: &Config) -> Self {
        Self::new(lane.rank(), lane.size(), config, Host::Shared(Box::new(lane)))
    }

    fn meet(key: u128, at: Rendezvous, place: (usize, usize), config: &Config) -> Result<Self> {
        Ok(Self::new(place.0, place.1, config, hosts::join(key, at, place, config)?))
    }
}

/// Where a launcher's ranks meet, or `None` if they need no network.
fn rendezvous(launcher: &Launcher, config: &Config) -> Result<Option<Rendezvous>> {
    let without_mpi = mpi::obstacle(launcher.rank(), launcher.size(), config.transport);
    if launcher.size() == 1 || launcher.one_host {
        let asked = config.transport == Transport::Mpi && launcher.size() > 1;
        let through_mpi = asked && without_mpi.is_none();
        return Ok(through_mpi.then(|| Rendezvous::ThroughMpi(Venue::loopback())));
    }
    let named = Venue::from_environment()?;
    // mpirun passes its environment only to the ranks of its own host, so that cannot decide.
    if launcher.name() == "mpirun" && without_mpi.is_none() {
        return Ok(Some(Rendezvous::ThroughMpi(named.map_or_else(Venue::here, Ok)?)));
    }
    if let Some(venue) = named {
        return Ok(Some(Rendezvous::At(venue)));
    }
    match (&launcher.first_host, without_mpi) {
        (Some(host), _) => Ok(Some(Rendezvous::At(Venue::on(host)))),
        (None, None) => Ok(Some(Rendezvous::ThroughMpi(Venue::here()?))),
        (None, Some(why)) => Err(Error::input(format!(
            "the ranks are on several hosts, and {} does not name rank 0's: set {VARIABLE} to it \
             on every rank (mpirun needs -x for that); MPI could find it, and CPU ranks need MPI anyway, but {why}",
            launcher.name()
        ))),
    }
}

fn check_group(size: usize, config: &Config) -> Result<()> {
    ensure!((1..=MAX_RANKS).contains(&size), "a group has 1 to {MAX_RANKS} ranks, not {size}");
    ensure!(!config.timeout.is_zero(), "the timeout must be more than zero");
    Ok(())
}
