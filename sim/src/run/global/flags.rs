//! Flags, which are the accesses that name a scope, and fences.

use super::data::Bytes;
use super::{Global, Lanes, in_lane, share};
use crate::ledger::Writer;
use crate::memory::JUNK;
use crate::program::Scoped;
use crate::registers::{Mask, first, lanes};
use crate::run::block::Block;
use crate::run::order::Stamp;
use crate::run::{Step, fault};
use crate::{FaultKind, Owner};

const BOTH_SIDES: &str = "and a flag that crosses devices needs `.sys` on both sides";

impl Global<'_> {
    /// Notes a load that may be part of a spin, so that a store by another can end a nap. Says
    /// whether any other device, or the host, could make that store.
    pub fn watch(&mut self, mut left: Lanes) -> Step<bool> {
        let mut watched = false;
        while left.mask != 0 {
            let (index, part) = self.take(&mut left)?;
            self.share_with_guests(index, part)?;
            let window = &mut self.windows[index];
            let Some(ledger) = window.mapping.region.ledger.get() else { continue };
            for lane in lanes(part.mask) {
                window.watch =
                    Some(ledger.watch(window.watch, window.offset(part.addresses[lane])));
            }
            watched = true;
        }
        Ok(watched)
    }

    /// A warp's load of flags. [`Self::receive`] must follow, unless it saw the same as before.
    pub fn load_flags(&mut self, mut left: Lanes, scoped: Scoped, data: &mut Bytes) -> Step {
        while left.mask != 0 {
            let (index, part) = self.take_flags(&mut left, scoped)?;
            let window = &self.windows[index];
            for lane in lanes(part.mask) {
                let (region, offset) =
                    (&window.mapping.region, window.offset(part.addresses[lane]));
                let mut value = [JUNK; 8];
                if !window.is_broken() {
                    in_lane(lane, region.check_written(offset..offset + part.len))?;
                    value = region.load_flag(offset, part.len).to_le_bytes();
                }
                data[lane][..part.len].copy_from_slice(&value[..part.len]);
            }
        }
        Ok(())
    }

    /// Checks who stored the flags that a warp has loaded, and learns what they released.
    pub fn receive(&mut self, block: &mut Block, mut left: Lanes, scoped: Scoped) -> Step {
        while left.mask != 0 {
            let (index, part) = self.take(&mut left)?;
            let window = &self.windows[index];
            let ledger = window.mapping.region.ledger.get().filter(|_| !window.is_broken());
            let Some(ledger) = ledger else { continue };
            for lane in lanes(part.mask) {
                let (offset, thread) = (window.offset(part.addresses[lane]), part.thread(lane));
                let data = ledger.cell(offset, part.len).last_store().filter(|s| !s.is_flag());
                let conflict = data.and_then(|store| self.conflict(block, ledger, store, thread));
                if let Some(store) = conflict.filter(|store| store.foreign) {
                    let did = "stored this flag with no scope";
                    return store.fault(thread, FaultKind::Scope, did, BOTH_SIDES);
                }
                let Some(flag) = ledger.flag(offset) else { continue };
                if let Some(Writer { device, system }) = flag.writer()
                    && device != self.memory.device
                    && !(system && scoped.system)
                {
                    let how = if system { "" } else { " at a narrower scope" };
                    let gpu = device.ordinal;
                    let message = format!("GPU {gpu} stored this flag{how}, {BOTH_SIDES}");
                    return fault(lane, FaultKind::Scope, message);
                }
                if scoped.orders {
                    block.knowledge.acquire(&block.order, thread, &flag.clock());
                } else if self.has_fences {
                    block.knowledge.observe(thread, &flag.clock());
                }
            }
        }
        Ok(())
    }

    /// A warp's store of flags.
    pub fn store_flags(
        &mut self,
        block: &mut Block,
        mut left: Lanes,
        scoped: Scoped,
        data: &Bytes,
    ) -> Step {
        if scoped.orders {
            block.order.tick()?;
        }
        while left.mask != 0 {
            let (index, part) = self.take_flags(&mut left, scoped)?;
            if self.windows[index].is_broken() {
                continue;
            }
            self.share_with_guests(index, part)?;
            for lane in lanes(part.mask) {
                self.send(block, index, (part, lane), scoped)?;
                let window = &self.windows[index];
                let (region, offset) =
                    (&window.mapping.region, window.offset(part.addresses[lane]));
                region.store_flag(offset, part.len, bytemuck::pod_read_unaligned(&data[lane][..8]));
                if let Some(ledger) = region.ledger.get() {
                    ledger.ring(offset);
                }
            }
        }
        Ok(())
    }

    /// A fence at system scope. It acquires for earlier loads and releases for later stores.
    pub fn fence(&mut self, block: &mut Block, first_thread: usize, mask: Mask) -> Step {
        block.order.tick()?;
        let actor = self.actor(block);
        let Block { knowledge, order, .. } = block;
        for thread in lanes(mask).map(|lane| (first_thread + lane) as Stamp) {
            knowledge.acquire_observed(order, thread);
            knowledge.set_fenced(thread, knowledge.release(order, thread, actor, &self.inherited));
        }
        Ok(())
    }

    /// Checks one lane's store of a flag against the ledger, if there is one, and notes it there.
    fn send(
        &mut self,
        block: &mut Block,
        index: usize,
        (part, lane): (Lanes, usize),
        scoped: Scoped,
    ) -> Step {
        let (ticket, window) = (self.ticket(block, index), &self.windows[index]);
        let Some(ledger) = window.mapping.region.ledger.get() else { return Ok(()) };
        let (offset, thread) = (window.offset(part.addresses[lane]), part.thread(lane));
        let Some(flag) = ledger.add_flag(offset) else {
            return fault(lane, FaultKind::LaunchLimit, "this allocation holds too many flags");
        };
        let device = self.memory.device;
        let earlier = flag.claim(Writer { device, system: scoped.system });
        if let Some(other) = earlier.filter(|writer| writer.device != device) {
            let message = format!("GPU {} stores to this flag too", other.device.ordinal);
            return fault(lane, FaultKind::TwoWriters, message);
        }
        let cell = ledger.cell(offset, part.len);
        for (entry, did) in [
            (cell.last_load(), "loaded this flag with no scope"),
            (cell.last_store().filter(|store| !store.is_flag()), "stored this flag with no scope"),
        ] {
            let conflict = entry.and_then(|entry| self.conflict(block, ledger, entry, thread));
            if let Some(conflict) = conflict.filter(|conflict| conflict.foreign) {
                return conflict.fault(thread, FaultKind::Scope, did, BOTH_SIDES);
            }
        }
        cell.note_store(ticket, block.order.now | thread, true);
        let Block { knowledge, order, .. } = &*block;
        if scoped.orders {
            flag.publish(&knowledge.release(order, thread, self.actor(block), &self.inherited));
        } else if let Some(clock) = knowledge.fenced(thread) {
            flag.publish(clock);
        }
        Ok(())
    }

    /// As [`Self::take`], for flags, which need system scope to leave the device.
    fn take_flags<'l>(&mut self, left: &mut Lanes<'l>, scoped: Scoped) -> Step<(usize, Lanes<'l>)> {
        let (index, part) = self.take(left)?;
        let window = &mut self.windows[index];
        window.flags += part.bytes();
        let place = match window.mapping.owner.filter(|_| !scoped.system) {
            Some(Owner::Gpu(ordinal)) => format!("on GPU {ordinal}"),
            Some(Owner::Host) => "in host memory".into(),
            None => return Ok((index, part)),
        };
        fault(first(part.mask), FaultKind::Scope, format!("this flag is {place}, {BOTH_SIDES}"))
    }

    /// Peer access opens every allocation. Each gets a ledger when a peer or a flag touches it.
    fn share_with_guests(&self, index: usize, part: Lanes) -> Step {
        let mapping = &self.windows[index].mapping;
        if mapping.region.ledger.get().is_none() && self.memory.has_guests() {
            share(first(part.mask), mapping)?;
        }
        Ok(())
    }
}
