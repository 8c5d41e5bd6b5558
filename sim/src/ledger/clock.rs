//! Vector clocks: which accesses of which blocks, on any device, are known to be over.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// A device, among those of all processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Device {
    pub id: u32,
    /// What a fault calls it.
    pub ordinal: usize,
}

impl Device {
    pub fn new(ordinal: usize) -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        // Linux keeps process ids within 22 bits.
        Self { id: std::process::id() << 10 | (MADE.fetch_add(1, Relaxed) % 1024), ordinal }
    }
}

/// A block of one launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Actor {
    pub device: u32,
    pub launch: u32,
    pub block: u32,
}

/// The accesses that an actor made before some time, and all those of its device's older launches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Point {
    pub actor: Actor,
    /// With one, only that thread's accesses.
    pub thread: Option<u16>,
    pub before: u32,
}

/// Points in order, of which none implies another.
#[derive(Clone, Default)]
pub(crate) struct Clock(Vec<Point>);

impl Clock {
    pub fn points(&self) -> &[Point] {
        &self.0
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn join(&mut self, other: &Self) {
        self.extend(other.0.iter().copied());
    }

    pub fn extend(&mut self, points: impl IntoIterator<Item = Point>) {
        let len = self.0.len();
        self.0.extend(points);
        if self.0.len() == len {
            return;
        }
        self.0.sort_by_key(|&Point { actor, thread, before }| {
            (actor.device, Reverse(actor.launch), actor.block, thread, Reverse(before))
        });
        let mut whole_block: Option<Point> = None;
        self.0.dedup_by(|next, kept| {
            whole_block = Some(*kept).filter(|kept| kept.thread.is_none()).or(whole_block);
            let implies = |known: Point| known.actor == next.actor && known.before >= next.before;
            (kept.actor.device == next.actor.device && kept.actor.launch > next.actor.launch)
                || (kept.thread == next.thread && implies(*kept))
                || whole_block.is_some_and(implies)
        });
    }

    /// Whether it includes an access by an actor's thread at some time.
    #[inline]
    pub fn covers(&self, actor: Actor, thread: u16, time: u32) -> bool {
        let key = |actor: Actor| (actor.device, actor.block);
        let first = self.0.partition_point(|point| point.actor.device < actor.device);
        let newest = self.0.get(first).filter(|point| point.actor.device == actor.device);
        if newest.is_none_or(|newest| newest.actor.launch != actor.launch) {
            return newest.is_some_and(|newest| newest.actor.launch > actor.launch);
        }
        let start = self.0.partition_point(|point| key(point.actor) < key(actor));
        let mut points = self.0[start..].iter().take_while(|point| point.actor == actor);
        points.any(|point| time < point.before && point.thread.is_none_or(|only| only == thread))
    }

    /// A clock of one point for each device, which includes the whole of each launch in this one.
    pub fn rounded_up(&self) -> Self {
        let mut rounded = Self::default();
        rounded.extend(self.0.iter().map(|&Point { actor, .. }| {
            let actor = Actor { launch: actor.launch + 1, block: 0, ..actor };
            Point { actor, thread: None, before: 0 }
        }));
        rounded
    }
}
