//! A warp's use of flags: noticing that it spins on them, and seeded delays round them.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::thread;
use std::time::Duration;

use super::global::{Bytes, Lanes};
use super::warp::Warp;
use super::{Machine, Step};
use crate::program::{Coherence, Scoped};
use crate::registers::lanes;

/// One access to a flag in this many lets the other warps and blocks go first.
const YIELD_ODDS: u32 = 4;
/// One in so many holds up the whole device, for up to so many microseconds.
const PAUSES: [(u32, u64); 2] = [(32, 100), (2048, 5000)];

/// What a warp has seen of flags since its block's last barrier.
#[derive(Default)]
pub(super) struct Polls {
    /// For each instruction, a digest of the addresses and values that it loaded last.
    seen: Vec<(usize, u64)>,
    /// The loads in this turn that saw nothing new.
    pub repeats: u32,
    /// Whether the lanes that are running must now give way.
    pub yields: bool,
}

impl Polls {
    pub fn clear(&mut self) {
        self.seen.clear();
    }

    /// Notes a load, and says whether it saw anything new.
    fn note(&mut self, at: usize, part: Lanes, data: &Bytes) -> bool {
        let mix = |digest: u64, word: u64| {
            (digest ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
        };
        let digest = lanes(part.mask).fold(part.mask.into(), |digest, lane| {
            mix(mix(digest, part.addresses[lane]), bytemuck::pod_read_unaligned(&data[lane][..8]))
        });
        match self.seen.iter_mut().find(|(other, _)| *other == at) {
            Some((_, last)) => std::mem::replace(last, digest) != digest,
            None => {
                self.seen.push((at, digest));
                true
            }
        }
    }
}

/// The source of a launch's delays, which differ from those of other devices and launches.
pub(super) fn delays(seed: u64, device: usize, launch: u32) -> fastrand::Rng {
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    fastrand::Rng::with_seed(hasher.hash_one((seed, device, launch)))
}

impl Machine<'_> {
    /// A load that a spin may be made of: of a flag, or a small volatile one.
    #[inline(never)]
    pub(super) fn poll(
        &mut self,
        warp: &mut Warp,
        (at, part): (usize, Lanes),
        coherence: Coherence,
        data: &mut Bytes,
    ) -> Step {
        let others_can_write = self.global.watch(part)?;
        match coherence {
            Coherence::Flag(scoped) => self.global.load_flags(part, scoped, data)?,
            _ => self.global.load(&mut self.block, part, coherence, data)?,
        }
        if others_can_write {
            self.block.trips = 0;
        }
        if !warp.polls.note(at, part, data) {
            warp.polls.repeats += 1;
            warp.polls.yields = warp.polls.repeats >= self.patience;
            return Ok(());
        }
        self.progress = true;
        if let Coherence::Flag(scoped) = coherence {
            self.global.receive(&mut self.block, part, scoped)?;
            self.delay(warp);
        }
        Ok(())
    }

    #[inline(never)]
    pub(super) fn signal(
        &mut self,
        warp: &mut Warp,
        part: Lanes,
        scoped: Scoped,
        data: &Bytes,
    ) -> Step {
        self.delay(warp);
        self.global.store_flags(&mut self.block, part, scoped, data)?;
        self.delay(warp);
        Ok(())
    }

    fn delay(&mut self, warp: &mut Warp) {
        let Some(random) = &mut self.delays else { return };
        if random.u32(..YIELD_ODDS) == 0 {
            (warp.polls.yields, self.progress) = (true, true);
        }
        for (odds, longest) in PAUSES {
            if random.u32(..odds) == 0 {
                thread::sleep(Duration::from_micros(random.u64(..longest)));
            }
        }
    }
}
