//! What a rank's lanes have in common: the file, who is alive, and the first failure.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use super::heap::Heap;
use super::layout::{Header, LaneMemory, MESSAGE_BYTES, PROTOCOL};
use super::{memory_error, peer_error};
use crate::comm::{VERSION, version_error};
use crate::error::ensure;
use crate::sys::shared::{GRANULE, Mapping, SharedFile};
use crate::{Error, ErrorKind, Result};

/// Where the first lane lies in the file.
pub(super) const FIRST_LANE: u64 = GRANULE as u64;
/// Values of [`Header::failed_lane`] that name no single lane.
pub(super) const NO_LANE: u64 = 0;
pub(super) const EVERY_LANE: u64 = 1;

const KINDS: [ErrorKind; 3] = [ErrorKind::Input, ErrorKind::Runtime, ErrorKind::Peer];

/// One rank's membership of a group.
pub(super) struct Group {
    pub rank: usize,
    pub size: usize,
    /// What messages call each rank: its number among the ranks of all hosts.
    pub names: Vec<usize>,
    pub file: SharedFile,
    pub heap: Heap,
    header: Mapping,
}

impl Group {
    /// Makes a group's file, and takes rank 0 in it.
    pub fn create(names: &[usize]) -> Result<Self> {
        let size = names.len();
        let file = SharedFile::create().map_err(memory_error)?;
        let end = FIRST_LANE + LaneMemory::bytes(size) as u64;
        file.grow(end).map_err(memory_error)?;
        let group = Self::map(file, 0, names)?;
        group.header().protocol.store(PROTOCOL, Relaxed);
        for (shared, byte) in group.header().version.iter().zip(VERSION.bytes()) {
            shared.store(byte, Relaxed);
        }
        group.header().size.store(size as u64, Relaxed);
        group.header().end.store(end, Relaxed);
        group.claim_rank()?;
        Ok(group)
    }

    /// Takes a rank in the group that rank 0 made. A rank that does not fit fails the group.
    pub fn enter(file: SharedFile, rank: usize, names: &[usize]) -> Result<Self> {
        let group = Self::map(file, rank, names)?;
        let admitted = group.check_version(VERSION).and_then(|()| group.claim_rank());
        admitted.inspect_err(|error| group.fail(error, EVERY_LANE))?;
        Ok(group)
    }

    fn check_version(&self, own: &str) -> Result<()> {
        let bytes = self.header().version.iter().map(|byte| byte.load(Relaxed));
        let first = match self.header().protocol.load(Relaxed) {
            PROTOCOL => bytes.take_while(|&byte| byte != 0).map(char::from).collect(),
            _ => String::from("an earlier one"),
        };
        if first == own { Ok(()) } else { Err(version_error(self.rank, own, &first)) }
    }

    fn map(file: SharedFile, rank: usize, names: &[usize]) -> Result<Self> {
        let header = file.map(0, GRANULE).map_err(memory_error)?;
        let (size, names) = (names.len(), names.to_vec());
        Ok(Self { rank, size, names, file, heap: Heap::default(), header })
    }

    fn claim_rank(&self) -> Result<()> {
        let (rank, size, expected) = (self.rank, self.size, self.header().size.load(Relaxed));
        ensure!(
            size as u64 == expected,
            "rank {rank} joined a group of {size}, but rank 0 made one of {expected}: \
             give every rank the same size"
        );
        let member = &self.header().members[rank];
        ensure!(
            member.claimed.swap(1, Relaxed) == 0,
            "rank {rank} joined twice: give each member its own rank, and each group its own id"
        );
        self.file.mark(rank).map_err(memory_error)?;
        member.pid.store(std::process::id(), Release);
        Ok(())
    }

    pub fn header(&self) -> &Header {
        // SAFETY: the mapping is page-aligned and long enough, and a header holds only atomics.
        unsafe { &*self.header.base().cast() }
    }

    /// The process of a rank that has joined.
    pub fn pid(&self, rank: usize) -> Option<u32> {
        Some(self.header().members[rank].pid.load(Acquire)).filter(|&pid| pid != 0)
    }

    /// Reserves zeroed bytes in the file. No place is used twice, so a stale one cannot mislead.
    pub fn reserve(&self, bytes: usize) -> Result<u64> {
        let offset = self.header().end.fetch_add(bytes as u64, Relaxed);
        self.file.grow(offset + bytes as u64).map_err(memory_error)?;
        Ok(offset)
    }

    /// Records a failure in a lane. The first message stays.
    pub fn fail(&self, error: &Error, lane: u64) {
        let Header { failure, failed_lane, .. } = self.header();
        if failure.claimed.swap(1, Relaxed) == 0 {
            let message = error.to_string();
            for (shared, byte) in failure.message.iter().zip(message.bytes()) {
                shared.store(byte, Relaxed);
            }
            failure.len.store(message.len().min(MESSAGE_BYTES) as u32, Relaxed);
            let kind = KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(1);
            failure.kind.store(kind as u32 + 1, Release);
        }
        if failed_lane.compare_exchange(NO_LANE, lane, SeqCst, SeqCst).is_err_and(|it| it != lane) {
            failed_lane.store(EVERY_LANE, SeqCst);
        }
    }

    /// The first failure, once there has been one.
    pub fn failure(&self) -> Error {
        /// Milliseconds to wait for a message whose writer may have been killed.
        const PATIENCE: usize = 1000;
        let failure = &self.header().failure;
        for _ in 0..PATIENCE {
            if let Some(&kind) = KINDS.get((failure.kind.load(Acquire) as usize).wrapping_sub(1)) {
                let bytes = failure.message.iter().take(failure.len.load(Relaxed) as usize);
                let bytes: Vec<u8> = bytes.map(|byte| byte.load(Relaxed)).collect();
                return Error::new(kind, String::from_utf8_lossy(&bytes));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        peer_error("a rank failed, and was stopped before it could say why".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_of_another_version_is_refused_with_both_and_fails_the_group() {
        let first = Group::create(&[0, 1]).unwrap();
        first.header().version[0].store(b'9', Relaxed);
        let refusal = Group::enter(first.file.share(), 1, &[0, 1]).err().unwrap().to_string();
        let both = format!("version {VERSION}, but rank 0 runs 9{}:", &VERSION[1..]);
        assert!(refusal.starts_with("rank 1 ") && refusal.contains(&both), "{refusal}");
        assert_eq!(first.failure().to_string(), refusal);
    }
}
