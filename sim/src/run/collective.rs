//! Instructions that the lanes of a warp execute together.

use super::access::{addresses, check_alignment};
use super::warp::Warp;
use super::{Machine, Step, fault, traffic};
use crate::program::{Address, Collective, CollectiveKind, Shuffle, ShuffleMode, window};
use crate::registers::{ALL, LANES, Mask, Register, Registers, each, first, lanes};
use crate::{FaultKind, products, ptx::Space};

impl Warp {
    /// The lanes that those in `mask` must still wait for.
    #[inline]
    pub(super) fn absent(&self, members: Option<Register>, mask: Mask) -> Step<Mask> {
        let Some(members) = members else {
            if self.live != ALL {
                let message = format!("it needs 32 lanes, but lane {} is gone", first(!self.live));
                return fault(first(mask), FaultKind::DivergentBarrier, message);
            }
            return Ok(!mask);
        };
        let (members, mut wanted) = (self.registers.row(members), 0);
        for lane in lanes(mask) {
            if members[lane] >> lane & 1 == 0 {
                let message = format!("the mask {:#010x} leaves out its own lane", members[lane]);
                return fault(lane, FaultKind::DivergentBarrier, message);
            }
            wanted |= members[lane];
        }
        Ok(wanted & self.live & !mask)
    }
}

impl Machine<'_> {
    pub(super) fn collective(
        &mut self,
        warp: &mut Warp,
        collective: &Collective,
        at: usize,
        mask: Mask,
    ) -> Step {
        let members =
            |warp: &Warp| collective.members.map_or([ALL; LANES], |m| *warp.registers.row(m));
        match collective.kind {
            CollectiveKind::Barrier => {
                self.block.order.synchronize_warp(warp.first_thread, mask, &members(warp))?;
            }
            CollectiveKind::Vote(ref vote) => vote(&mut warp.registers, mask),
            CollectiveKind::Shuffle(ref operands) => {
                let members = members(warp);
                shuffle(&mut warp.registers, operands, mask, &members)?;
            }
            CollectiveKind::LoadMatrices { ref to, space, address, transpose } => {
                let start = if space.is_none() { window(Space::Shared) } else { 0 };
                let address = Address { offset: address.offset - start as i64, ..address };
                self.load_matrices(warp, to, address, transpose, at)?;
            }
            CollectiveKind::StoreMatrices { ref from, address } => {
                self.store_matrices(warp, from, address, at)?;
            }
            CollectiveKind::Elect([lane, is_chosen]) => {
                let chosen = members(warp).map(|members| first(members & mask));
                warp.registers.set(lane, mask, chosen.map(|chosen| chosen as u32));
                warp.registers.set(is_chosen, mask, each(|lane| chosen[lane] == lane));
            }
            CollectiveKind::Mma(ref operands) => products::mma(&mut warp.registers, operands),
        }
        Ok(())
    }

    /// Each lane gives the address of a row of eight 16-bit elements, and each eight rows are a
    /// matrix. A register receives one, or its transpose, two elements to a lane in row order.
    fn load_matrices(
        &mut self,
        warp: &mut Warp,
        to: &[Register],
        address: Address,
        transpose: bool,
        at: usize,
    ) -> Step {
        let (rows, mask) = (addresses(&warp.registers, address), ALL >> (LANES - 8 * to.len()));
        check_alignment(&rows, mask, 16)?;
        for (index, &register) in to.iter().enumerate() {
            let mut matrix = [[0u16; 8]; 8];
            for (row, lane) in matrix.iter_mut().zip(8 * index..) {
                // The row goes to several lanes, so it counts as read by two.
                let thread = warp.first_thread + lane;
                *row = bytemuck::cast(self.block.shared.load::<16>(
                    &self.block.order,
                    &[thread, thread ^ 1],
                    rows[lane],
                )?);
            }
            if transpose {
                matrix =
                    std::array::from_fn(|row| std::array::from_fn(|column| matrix[column][row]));
            }
            warp.registers.set::<u32>(register, ALL, bytemuck::cast(matrix));
        }
        self.tally.traffic[at].shared += traffic::passes::<16>(&rows, mask);
        Ok(())
    }

    /// Undoes [`Self::load_matrices`]. Each word counts as written by the lane that held it.
    fn store_matrices(&mut self, warp: &Warp, from: &[Register], at: Address, site: usize) -> Step {
        let (rows, mask) = (addresses(&warp.registers, at), ALL >> (LANES - 8 * from.len()));
        check_alignment(&rows, mask, 16)?;
        for (rows, &register) in rows.chunks(8).zip(from) {
            for (lane, word) in warp.registers.row(register).iter().enumerate() {
                let (thread, address) =
                    (warp.first_thread + lane, rows[lane / 4] + lane as u64 % 4 * 4);
                self.block.shared.store(
                    &self.block.order,
                    thread,
                    address,
                    &word.to_le_bytes(),
                    false,
                )?;
            }
        }
        self.tally.traffic[site].shared += traffic::passes::<16>(&rows, mask);
        Ok(())
    }
}

fn shuffle(
    registers: &mut Registers,
    operands: &Shuffle,
    mask: Mask,
    members: &[Mask; LANES],
) -> Step {
    let (steps, bounds) = (registers.row(operands.lane), registers.row(operands.bounds));
    let sources = each(|lane| {
        let (step, own) = (steps[lane] as i32 & 31, lane as i32);
        let (clamp, segment) = (bounds[lane] as i32 & 31, bounds[lane] as i32 >> 8 & 31);
        let bound = own & segment | clamp & !segment;
        let source = match operands.mode {
            ShuffleMode::Up => return (own - step >= bound).then(|| (own - step) as usize),
            ShuffleMode::Down => own + step,
            ShuffleMode::Butterfly => own ^ step,
            ShuffleMode::Index => own & segment | step & !segment,
        };
        (source <= bound).then_some(source as usize)
    });
    for lane in lanes(mask) {
        if let Some(source) = sources[lane].filter(|s| (mask & members[lane]) >> s & 1 == 0) {
            let message = format!("it reads lane {source}, which does not take part");
            return fault(lane, FaultKind::DivergentBarrier, message);
        }
    }
    let values = *registers.row(operands.value);
    registers.set(operands.to, mask, each(|lane| values[sources[lane].unwrap_or(lane)]));
    if let Some(in_range) = operands.in_range {
        registers.set(in_range, mask, sources.map(|source| source.is_some()));
    }
    Ok(())
}
