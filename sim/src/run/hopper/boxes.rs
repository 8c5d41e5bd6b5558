//! `cp.async.bulk.tensor`: a box of a tensor, to or from swizzled shared memory.

use crate::hopper::BoxCopy;
use crate::program::{Coherence, window};
use crate::ptx::Space;
use crate::registers::{LANES, Mask, lanes};
use crate::run::access::{addresses, check_alignment};
use crate::run::block::Block;
use crate::run::clocks::Engine;
use crate::run::engines::CHUNK;
use crate::run::global::{Bytes, Lanes};
use crate::run::warp::Warp;
use crate::run::{Machine, Step, fault};
use crate::tensor_map::swizzled;
use crate::{FaultKind, TensorMap, Traffic};

const SECTOR: u64 = 32;
/// Where a box may start in shared memory. A swizzle's pattern spans eight rows, and a box that starts
/// within one is permuted in a way that no layout describes, so the simulator asks for that much.
const ALIGNMENT: u32 = 128;

/// 16 bytes of a box.
#[derive(Clone, Copy)]
struct Piece {
    shared: u64,
    global: u64,
    /// How many of them, from the first, are inside the tensor.
    len: usize,
}

/// The pieces of the box at a corner, in order, and what its rows cost in global memory.
fn pieces(map: &TensorMap, corner: [i64; 5], shared: u32) -> (Vec<Piece>, Traffic) {
    let element = map.strides[0] as i64;
    let (row_bytes, left) = (i64::from(map.sides[0]) * element, corner[0] * element);
    let width = map.sizes[0] as i64 * element;
    let (mut pieces, mut sectors, mut bytes) = (Vec::new(), 0, 0);
    for row in 0..map.sides[1..].iter().product::<u32>() {
        let (mut rest, mut start, mut is_inside) = (row, map.address, true);
        for (axis, corner) in corner.into_iter().enumerate().skip(1) {
            let index = corner + i64::from(rest % map.sides[axis]);
            rest /= map.sides[axis];
            is_inside &= (0..map.sizes[axis] as i64).contains(&index);
            start = start.wrapping_add(map.strides[axis].wrapping_mul(index as u64));
        }
        let mut last_sector = None;
        for along in (left..left + row_bytes).step_by(CHUNK) {
            let len =
                if is_inside && along >= 0 { (width - along).clamp(0, CHUNK as i64) } else { 0 };
            let global = start.wrapping_add_signed(along);
            let shared = swizzled(shared + (pieces.len() * CHUNK) as u32, map.span).into();
            pieces.push(Piece { shared, global, len: len as usize });
            if len > 0 {
                sectors += u64::from(last_sector.replace(global / SECTOR) != Some(global / SECTOR));
                bytes += len as u64;
            }
        }
    }
    (pieces, Traffic { requests: 1, cost: sectors, least: bytes.div_ceil(SECTOR) })
}

impl Machine<'_> {
    pub(super) fn copy_boxes(
        &mut self,
        warp: &Warp,
        copy: &BoxCopy,
        at: usize,
        mask: Mask,
    ) -> Step {
        for lane in lanes(mask) {
            self.copy_box(warp, copy, at, lane).map_err(|mut fault| {
                fault.lane = lane;
                fault
            })?;
        }
        Ok(())
    }

    fn copy_box(&mut self, warp: &Warp, copy: &BoxCopy, at: usize, lane: usize) -> Step {
        let (registers, thread) = (&warp.registers, warp.first_thread + lane);
        let map = self.tensor_map(registers.bits(copy.map)[lane])?;
        let shared = addresses(registers, copy.shared);
        check_alignment(&shared, 1 << lane, ALIGNMENT.max(8 * map.span) as usize)?;
        let mut corner = [0; 5];
        for (index, &register) in corner.iter_mut().zip(&copy.corner) {
            *index = (registers.row(register)[lane] as i32).into();
        }
        let element = map.strides[0];
        if copy.corner.len() != map.rank as usize {
            return fault(lane, FaultKind::Trap, format!("the tensor has {} axes", map.rank));
        } else if map.span > 16 && u64::from(map.sides[0]) * element != u64::from(map.span) {
            return fault(
                lane,
                FaultKind::InvalidPtx,
                "the simulator needs rows that fill the swizzle",
            );
        } else if !(corner[0] as u64).wrapping_mul(element).is_multiple_of(CHUNK as u64) {
            return fault(
                lane,
                FaultKind::Misaligned,
                "the box does not start on a multiple of 16 bytes",
            );
        } else if copy.barrier.is_none() && corner.iter().any(|&index| index < 0) {
            return fault(lane, FaultKind::OutOfBounds, "a store cannot start before its tensor");
        }
        let (pieces, traffic) = pieces(&map, corner, shared[lane] as u32);
        self.tally.traffic[at].global += traffic;

        let job = match copy.barrier {
            Some(barrier) => {
                let barrier = addresses(registers, barrier)[lane];
                self.block.start_load(thread, barrier, pieces.len() * CHUNK)?
            }
            None => {
                let group = self.block.unit.committed_stores.get(&thread).unwrap_or(&0) + 1;
                self.block.order.clocks_mut().start(Engine::Stores(thread), group)
            }
        };
        for pieces in pieces.chunks(LANES) {
            let mut data = Bytes::default();
            if copy.barrier.is_some() {
                self.move_pieces(warp, pieces, &mut data, true)?;
            }
            let Block { shared, order, .. } = &mut self.block;
            for (piece, data) in pieces.iter().zip(&mut data) {
                match copy.barrier {
                    Some(_) => shared.engine_store(order, thread, piece.shared, data, job)?,
                    None => *data = shared.engine_load(order, &[thread], piece.shared, job)?,
                }
            }
            if copy.barrier.is_none() {
                self.move_pieces(warp, pieces, &mut data, false)?;
            }
        }
        Ok(())
    }

    /// Loads or stores what is inside the tensor, as if the warp's lanes each took a piece. The engine
    /// need not see what threads have stored in this launch, just as the read-only cache need not.
    fn move_pieces(
        &mut self,
        warp: &Warp,
        pieces: &[Piece],
        data: &mut Bytes,
        loads: bool,
    ) -> Step {
        let mut addresses = [0; LANES];
        addresses.iter_mut().zip(pieces).for_each(|(address, piece)| *address = piece.global);
        let of_len = |len: usize| {
            pieces.iter().enumerate().fold(0, |all, (at, it)| all | Mask::from(it.len == len) << at)
        };
        let ragged = pieces.iter().map(|piece| piece.len).find(|len| (1..CHUNK).contains(len));
        for len in [CHUNK].into_iter().chain(ragged) {
            let (first_thread, mask) = (warp.first_thread, of_len(len));
            let part = Lanes { first_thread, mask, addresses: &addresses, len };
            if loads {
                self.global.load(&mut self.block, part, Coherence::ReadOnly, data)?;
            } else {
                self.global.store(&mut self.block, part, Coherence::Ordered, data)?;
            }
        }
        Ok(())
    }

    /// The simulator reads maps only from a kernel's parameters.
    fn tensor_map(&self, address: u64) -> Step<TensorMap> {
        let offset = address.wrapping_sub(window(Space::Parameter)) as usize;
        if !offset.is_multiple_of(TensorMap::ALIGNMENT) {
            return fault(0, FaultKind::Misaligned, "a tensor map must start on a multiple of 64");
        }
        let bytes = self.parameters.get(offset..).and_then(|rest| rest.get(..TensorMap::BYTES));
        bytes.and_then(TensorMap::from_bytes).map_or_else(
            || fault(0, FaultKind::Trap, format!("no parameter at {address:#x} is a tensor map")),
            Ok,
        )
    }

    pub(super) fn wait_for_stores(&mut self, thread: usize, newest: u32) {
        let Some(committed) = self.block.unit.committed_stores.get(&thread) else { return };
        let clocks = self.block.order.clocks_mut();
        let job = clocks.job(Engine::Stores(thread), committed.saturating_sub(newest));
        clocks.finish(thread, 1, job);
    }
}
