//! `cp.async`. The bytes move at once, but any use of them is a fault until the thread that
//! started the copy has waited for it. Other threads need a barrier after that wait too.

use std::cmp::Ordering;

use super::access::{Addresses, addresses, check_alignment};
use super::block::Block;
use super::global::{Bytes, Lanes};
use super::warp::Warp;
use super::{Machine, Step, fault, traffic};
use crate::FaultKind;
use crate::program::{AsyncCopy, Coherence, SourceBytes};
use crate::registers::{LANES, Mask, each, first, lanes};

/// A warp's copies that have not been waited for.
#[derive(Default)]
pub(super) struct Copies {
    pending: Vec<Pending>,
    /// How many groups each lane has committed.
    committed: [u32; LANES],
}

struct Pending {
    mask: Mask,
    to: Addresses,
    bytes: usize,
    /// For each lane, the number of the group that it belongs to.
    group: [u32; LANES],
}

impl Copies {
    pub fn clear(&mut self) {
        self.pending.clear();
        self.committed = [0; LANES];
    }

    pub fn commit(&mut self, mask: Mask) {
        lanes(mask).for_each(|lane| self.committed[lane] += 1);
    }
}

impl Machine<'_> {
    pub(super) fn start_copy(
        &mut self,
        warp: &mut Warp,
        copy: &AsyncCopy,
        at: usize,
        mask: Mask,
    ) -> Step {
        match copy.bytes {
            4 => self.copy::<4>(warp, copy, at, mask),
            8 => self.copy::<8>(warp, copy, at, mask),
            _ => self.copy::<16>(warp, copy, at, mask),
        }
    }

    fn copy<const N: usize>(
        &mut self,
        warp: &mut Warp,
        copy: &AsyncCopy,
        at: usize,
        mask: Mask,
    ) -> Step {
        let registers = &warp.registers;
        let (to, from) = (addresses(registers, copy.to), addresses(registers, copy.from));
        let counts = match copy.source_bytes {
            SourceBytes::Count(count) => *registers.row(count),
            SourceBytes::NoneIf(skip) => {
                each(|i| if registers.row(skip)[i] == 0 { N as u32 } else { 0 })
            }
        };
        let reading = lanes(mask).fold(0, |all, lane| all | Mask::from(counts[lane] != 0) << lane);
        check_alignment(&to, mask, N)?;
        check_alignment(&from, reading, N)?;
        let (mut data, mut left) = (Bytes::default(), reading);
        while left != 0 {
            let (lane, len) = (first(left), counts[first(left)] as usize);
            let alike = lanes(left).filter(|&other| counts[other] == counts[lane]);
            let mask = alike.fold(0, |all, lane| all | 1 << lane);
            let part = Lanes { first_thread: warp.first_thread, mask, addresses: &from, len };
            let (global, block, coherence) =
                (&mut self.global, &mut self.block, Coherence::Ordered);
            match len.cmp(&N) {
                Ordering::Equal => {
                    global.load(block, Lanes { len: N, ..part }, coherence, &mut data)?
                }
                Ordering::Less => global.load(block, part, coherence, &mut data)?,
                Ordering::Greater => {
                    return fault(lane, FaultKind::Trap, format!("it reads {len} bytes of {N}"));
                }
            }
            left &= !mask;
        }
        let Block { shared, order, .. } = &mut self.block;
        for lane in lanes(mask) {
            shared.store(order, warp.first_thread + lane, to[lane], &data[lane][..N], true)?;
        }
        self.tally.traffic[at].global += traffic::sectors(&from, reading, N);
        self.tally.traffic[at].shared += traffic::passes::<N>(&to, mask);
        warp.copies.pending.push(Pending { mask, to, bytes: N, group: warp.copies.committed });
        Ok(())
    }

    /// Waits for all committed groups but the `newest` or, with none, for every copy.
    pub(super) fn finish_copies(&mut self, warp: &mut Warp, newest: Option<u32>, mask: Mask) {
        let Copies { pending, committed } = &mut warp.copies;
        pending.retain_mut(|copy| {
            for lane in lanes(copy.mask & mask) {
                if newest.is_none_or(|newest| committed[lane] - copy.group[lane] > newest) {
                    self.block.shared.complete(
                        &self.block.order,
                        warp.first_thread + lane,
                        copy.to[lane],
                        copy.bytes,
                    );
                    copy.mask &= !(1 << lane);
                }
            }
            copy.mask != 0
        });
    }
}
