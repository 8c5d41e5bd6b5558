//! Loads and stores of data: every access that names no scope.

use super::crossing::Use;
use super::{Global, Lanes, in_lane};
use crate::memory::{CHUNK, JUNK, bits};
use crate::program::Coherence;
use crate::registers::{LANES, lanes};
use crate::run::Step;
use crate::run::block::Block;

/// What each lane moves, in its first bytes.
pub(in crate::run) type Bytes = [[u8; CHUNK]; LANES];

impl Global<'_> {
    /// A warp's load. It is inlined so that the length is a constant.
    #[inline(always)]
    pub fn load(
        &mut self,
        block: &mut Block,
        mut left: Lanes,
        coherence: Coherence,
        data: &mut Bytes,
    ) -> Step {
        let len = left.len;
        while left.mask != 0 {
            let (index, part) = self.take(&mut left)?;
            let window = &mut self.windows[index];
            window.loaded += part.bytes();
            if window.is_broken() {
                lanes(part.mask).for_each(|lane| data[lane][..len].fill(JUNK));
                continue;
            }
            let region = &*window.mapping.region;
            let written = region.written();
            for lane in lanes(part.mask) {
                let offset = window.offset(part.addresses[lane]);
                if !written.has(offset / CHUNK, bits(offset, len)) {
                    in_lane(lane, region.check_written(offset..offset + len))?;
                }
                region.read(offset, &mut data[lane][..len]);
            }
            if region.ledger.get().is_some() {
                self.cross(block, index, part, Use::Load(coherence))?;
            } else if !window.stores.is_empty() && coherence != Coherence::Volatile {
                for lane in lanes(part.mask) {
                    let span = (window.offset(part.addresses[lane]), len);
                    window.stores.check_load(block, part.thread(lane), span, coherence)?;
                }
            }
        }
        Ok(())
    }

    /// A warp's store.
    #[inline(always)]
    pub fn store(
        &mut self,
        block: &mut Block,
        mut left: Lanes,
        coherence: Coherence,
        data: &Bytes,
    ) -> Step {
        let len = left.len;
        while left.mask != 0 {
            let (index, part) = self.take(&mut left)?;
            let window = &mut self.windows[index];
            window.stored += part.bytes();
            if window.is_broken() {
                continue;
            }
            let shared = window.mapping.region.ledger.get().is_some();
            let recorded = !shared && coherence != Coherence::Volatile;
            if shared {
                self.cross(block, index, part, Use::Store(coherence, data))?;
            } else if recorded {
                window.stores.begin();
            }
            let window = &mut self.windows[index];
            let region = &*window.mapping.region;
            // Neighbouring lanes mark their chunk together, which is far cheaper if they fill it.
            let (written, mut chunk, mut marks) = (region.written(), 0, 0);
            for lane in lanes(part.mask) {
                let (offset, bytes) = (window.offset(part.addresses[lane]), &data[lane][..len]);
                if recorded {
                    let old = &mut [0; CHUNK][..len];
                    region.read(offset, old);
                    window.stores.record(block, part.thread(lane), (offset, len), old != bytes)?;
                }
                region.write(offset, bytes);
                if offset / CHUNK != chunk {
                    written.mark(chunk, marks);
                    (chunk, marks) = (offset / CHUNK, 0);
                }
                marks |= bits(offset, len);
            }
            written.mark(chunk, marks);
        }
        Ok(())
    }
}
