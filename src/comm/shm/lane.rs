//! One rank's end of a lane: the life of a call, and how it fails.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use super::group::{EVERY_LANE, Group, NO_LANE};
use super::heap::{Block, RegionPlan, check_fits};
use super::layout::{LaneMemory, Seat};
use super::transfer::Traffic;
use super::wait::Patience;
use crate::comm::call::{Call, Counts, Kind};
use crate::tensor::DType;
use crate::{Error, Result};

pub(in crate::comm) struct Lane {
    pub(super) group: Arc<Group>,
    pub(super) memory: LaneMemory,
    /// The number of the call in progress, or else of the next one.
    pub(super) sequence: u64,
    pub(super) traffic: Traffic,
    pub(super) patience: Patience,
    pub(super) waited: Duration,
}

impl Lane {
    pub(super) fn open(group: Arc<Group>, offset: u64, timeout: Duration) -> Result<Self> {
        let memory = LaneMemory::map(&group.file, offset, group.size)?;
        let (traffic, patience) = (Traffic::new(group.size), Patience::new(timeout, group.size));
        group.header().members[group.rank].lanes.fetch_add(1, Release);
        Ok(Self { group, memory, sequence: 1, traffic, patience, waited: Duration::ZERO })
    }

    pub fn rank(&self) -> usize {
        self.group.rank
    }

    pub fn size(&self) -> usize {
        self.group.size
    }

    pub fn sent_bytes(&self) -> u64 {
        self.traffic.sent_bytes
    }

    pub fn waited(&self) -> Duration {
        self.waited
    }

    pub(super) fn seat(&self) -> &Seat {
        self.memory.seat(self.rank())
    }

    /// The ranks of `ranks` but for this one.
    pub(super) fn others(
        &self,
        ranks: std::ops::Range<usize>,
    ) -> impl Iterator<Item = usize> + use<> {
        let own = self.rank();
        ranks.filter(move |&rank| rank != own)
    }

    /// Runs `body` once every rank has made the same call. Any error fails the group first, so a
    /// rank never walks away from a call without its peers knowing.
    pub(super) fn call<T>(
        &mut self,
        call: Call,
        counts: Counts,
        body: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let attempt = || {
            self.check()?;
            self.agree(call, counts)?;
            let value = body(self)?;
            // A peer that gave up has its buffer back, and may have changed it while this rank
            // read it. It failed the group before that, so looking now exposes any torn read.
            fence(Acquire);
            self.check().map(|()| value)
        };
        let value = { attempt }().inspect_err(|error| self.abort(error))?;
        self.seat().progress.0.finished.store(self.sequence, Release);
        self.sequence += 1;
        Ok(value)
    }

    /// Fails the group from this rank's current call on. Peers that are still in the call before
    /// it have all they need from this rank, and finish.
    pub fn abort(&self, error: &Error) {
        self.memory.not_first_void().fetch_max(!self.sequence, SeqCst);
        self.group.fail(error, self.memory.offset);
        fence(SeqCst);
        self.wake_all();
    }

    /// A way for another thread to fail every lane of the group.
    pub fn failer(&self) -> impl Fn(&Error) + Send + use<> {
        let group = Arc::downgrade(&self.group);
        move |error| group.upgrade().iter().for_each(|group| group.fail(error, EVERY_LANE))
    }

    /// Fails the group, and returns its first failure, which may be the cause of this one.
    pub(super) fn give_up(&self, error: &Error) -> Error {
        self.abort(error);
        self.group.failure()
    }

    /// Returns the group's failure, if it reaches the current call.
    pub(super) fn check(&self) -> Result<()> {
        let failed = self.group.header().failed_lane.load(Acquire);
        let spared = || self.sequence < !self.memory.not_first_void().load(Acquire);
        match failed == NO_LANE || failed == self.memory.offset && spared() {
            true => Ok(()),
            false => Err(self.group.failure()),
        }
    }

    pub fn barrier(&mut self) -> Result<()> {
        self.meet(Call::bare(Kind::Barrier), Counts::None)
    }

    /// A call that only agrees.
    pub fn meet(&mut self, call: Call, counts: Counts) -> Result<()> {
        self.call(call, counts, |_| Ok(()))
    }

    pub fn alloc(&mut self, dtype: DType, bytes: usize) -> Result<Block> {
        let call = Call::new(Kind::Alloc, dtype, 0);
        let plan = self.call(call, Counts::Own(bytes as u64), |lane| {
            let lengths = (0..lane.size()).map(|rank| lane.own_count(rank));
            check_fits(lengths.clone().fold(0, u64::saturating_add))?;
            Ok(RegionPlan::new(lengths.map(|len| len as usize), lane.rank()))
        })?;
        self.extend_file(call, plan.bytes, |lane, offset| {
            lane.group.heap.add(&lane.group.file, offset, plan)
        })
    }

    pub fn duplicate(&mut self) -> Result<Self> {
        self.extend_file(
            Call::bare(Kind::Duplicate),
            LaneMemory::bytes(self.size()),
            |lane, offset| Self::open(Arc::clone(&lane.group), offset, lane.patience.timeout),
        )
    }

    /// Has rank 0 reserve bytes in the file, and returns once every rank has mapped them.
    pub(super) fn extend_file<T>(
        &mut self,
        call: Call,
        bytes: usize,
        map: impl FnOnce(&Self, u64) -> Result<T>,
    ) -> Result<T> {
        let (rank, name) = (self.rank(), self.group.names[self.rank()]);
        let name_rank = |error: Error| error.at(format_args!("rank {name}"));
        let reserved = if rank == 0 { self.group.reserve(bytes) } else { Ok(0) };
        let offset = reserved.map_err(|error| self.give_up(&name_rank(error)))?;
        let mapped = self.call(call, Counts::Own(offset), |lane| {
            map(lane, lane.own_count(0)).map_err(name_rank)
        })?;
        self.call(call, Counts::None, |_| Ok(mapped))
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        // A forked child's copy does not speak for the rank.
        if self.group.pid(self.rank()) == Some(std::process::id()) {
            self.seat().progress.0.left.store(1, Release);
            self.memory.leave();
            self.group.header().members[self.rank()].lanes.fetch_sub(1, Release);
        }
    }
}
