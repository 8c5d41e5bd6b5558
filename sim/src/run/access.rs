//! A warp's loads and stores, in every state space.

use super::global::{Bytes, Lanes};
use super::warp::Warp;
use super::{Machine, Step, fault, traffic};
use crate::FaultKind;
use crate::program::{Access, Address, Coherence, WINDOW_BITS, window};
use crate::ptx::Space;
use crate::registers::{Extension, LANES, Mask, Registers, each, first, lanes};

pub(super) type Addresses = [u64; LANES];

/// What each lane moves: up to 16 bytes.
type Data = [[u32; 4]; LANES];

/// Calls a method that is generic over the bytes that each lane moves.
macro_rules! sized {
    ($bytes:expr, $machine:ident.$method:ident($($argument:expr),*)) => {
        match $bytes {
            1 => $machine.$method::<1>($($argument),*),
            2 => $machine.$method::<2>($($argument),*),
            4 => $machine.$method::<4>($($argument),*),
            8 => $machine.$method::<8>($($argument),*),
            _ => $machine.$method::<16>($($argument),*),
        }
    };
}

/// The part of an access that falls in one state space.
struct Request {
    at: usize,
    space: Space,
    mask: Mask,
    addresses: Addresses,
    coherence: Coherence,
}

impl Request {
    /// Takes out of `mask` the lanes whose addresses are in the same state space as the first's.
    #[inline]
    fn take(access: &Access, registers: &Registers, at: usize, mask: &mut Mask) -> Step<Self> {
        let (addresses, coherence) = (addresses(registers, access.address), access.coherence);
        check_alignment(&addresses, *mask, access.bytes())?;
        let start = addresses[first(*mask)] >> WINDOW_BITS << WINDOW_BITS;
        let windows: &[Space] = match access.space {
            None => &[Space::Shared, Space::Local, Space::Parameter, Space::Constant],
            Some(Space::Global) => &[Space::Constant],
            Some(_) => &[],
        };
        let inside = windows.iter().copied().find(|&space| window(space) == start);
        if let (Some(space), None) = (access.space, inside) {
            return Ok(Self { at, space, mask: std::mem::take(mask), addresses, coherence });
        }
        let alike = lanes(*mask).filter(|&lane| (addresses[lane] ^ start) >> WINDOW_BITS == 0);
        let taken = alike.fold(0, |taken, lane| taken | 1 << lane);
        *mask &= !taken;
        let space = inside.unwrap_or(Space::Global);
        let addresses = addresses.map(|address| address.wrapping_sub(window(space)));
        Ok(Self { at, space, mask: taken, addresses, coherence })
    }
}

impl Machine<'_> {
    pub(super) fn load(&mut self, warp: &mut Warp, access: &Access, at: usize, mask: Mask) -> Step {
        let (mut data, mut left) = (Data::default(), mask);
        while left != 0 {
            let request = Request::take(access, &warp.registers, at, &mut left)?;
            sized!(access.bytes(), self.read(warp, &request, &mut data))?;
        }
        let (size, extension) = (access.element.bytes(), Extension::of(access.element));
        for (index, &register) in access.registers.iter().enumerate() {
            let (word, shift) = (index * size / 4 % 4, index * size % 4 * 8);
            if size == 4 && !register.wide {
                warp.registers.set(register, mask, each(|lane| data[lane][word]));
            } else {
                let bits = each(|lane| {
                    let pair = u64::from(data[lane][word]) | u64::from(data[lane][word | 1]) << 32;
                    extension.apply(pair >> shift)
                });
                warp.registers.set_bits(register, mask, bits);
            }
        }
        Ok(())
    }

    pub(super) fn store(
        &mut self,
        warp: &mut Warp,
        access: &Access,
        at: usize,
        mask: Mask,
    ) -> Step {
        let (mut data, mut left, size) = (Data::default(), mask, access.element.bytes());
        let ones = u64::MAX >> (64 - 8 * size);
        for (index, &register) in access.registers.iter().enumerate() {
            let (word, shift) = (index * size / 4 % 4, index * size % 4 * 8);
            for (data, bits) in data.iter_mut().zip(warp.registers.bits(register)) {
                let bits = (bits & ones) << shift;
                data[word] |= bits as u32;
                data[word | 1] |= (bits >> 32) as u32;
            }
        }
        while left != 0 {
            let request = Request::take(access, &warp.registers, at, &mut left)?;
            sized!(access.bytes(), self.write(warp, &request, &data))?;
        }
        Ok(())
    }

    fn read<const N: usize>(
        &mut self,
        warp: &mut Warp,
        request: &Request,
        data: &mut Data,
    ) -> Step {
        let Request { at, space, mask, ref addresses, coherence } = *request;
        let data: &mut Bytes = bytemuck::cast_mut(data);
        match space {
            Space::Global => {
                let part = Lanes { first_thread: warp.first_thread, mask, addresses, len: N };
                if N <= 8 && matches!(coherence, Coherence::Volatile | Coherence::Flag(_)) {
                    self.poll(warp, (at, part), coherence, data)?;
                } else {
                    self.global.load(&mut self.block, part, coherence, data)?;
                }
                self.tally.traffic[at].global += traffic::sectors(addresses, mask, N);
            }
            Space::Shared => {
                for lane in lanes(mask) {
                    let thread = warp.first_thread + lane;
                    let bytes = self.block.shared.load::<N>(
                        &self.block.order,
                        &[thread],
                        addresses[lane],
                    )?;
                    data[lane][..N].copy_from_slice(&bytes);
                }
                self.tally.traffic[at].shared += traffic::passes::<N>(addresses, mask);
            }
            // The usual load of a parameter is the same in every lane.
            Space::Parameter if addresses.iter().fold(0, |odd, a| odd | a ^ addresses[0]) == 0 => {
                let offset = request.within(first(mask), N, self.parameters.len())?;
                let bytes = &self.parameters[offset..offset + N];
                data.iter_mut().for_each(|data| data[..N].copy_from_slice(bytes));
            }
            _ => {
                let local = self.program.layout.local_bytes;
                for lane in lanes(mask) {
                    let bytes = match space {
                        Space::Local => &warp.local[lane * local..][..local],
                        Space::Parameter => self.parameters,
                        _ => &self.program.layout.constants,
                    };
                    let offset = request.within(lane, N, bytes.len())?;
                    data[lane][..N].copy_from_slice(&bytes[offset..offset + N]);
                }
            }
        }
        Ok(())
    }

    fn write<const N: usize>(&mut self, warp: &mut Warp, request: &Request, data: &Data) -> Step {
        let Request { at, space, mask, ref addresses, coherence } = *request;
        let bytes = |lane: usize| &bytemuck::bytes_of(&data[lane])[..N];
        match space {
            Space::Global => {
                let part = Lanes { first_thread: warp.first_thread, mask, addresses, len: N };
                let data = bytemuck::cast_ref(data);
                if let Coherence::Flag(scoped) = coherence {
                    self.signal(warp, part, scoped, data)?;
                } else {
                    self.progress = true;
                    self.global.store(&mut self.block, part, coherence, data)?;
                }
                self.tally.traffic[at].global += traffic::sectors(addresses, mask, N);
            }
            Space::Shared => {
                for lane in lanes(mask) {
                    let thread = warp.first_thread + lane;
                    self.block.shared.store(
                        &self.block.order,
                        thread,
                        addresses[lane],
                        bytes(lane),
                        false,
                    )?;
                }
                self.tally.traffic[at].shared += traffic::passes::<N>(addresses, mask);
            }
            Space::Local => {
                let local = self.program.layout.local_bytes;
                for lane in lanes(mask) {
                    let offset = lane * local + request.within(lane, N, local)?;
                    warp.local[offset..offset + N].copy_from_slice(bytes(lane));
                }
            }
            _ => return fault(first(mask), FaultKind::OutOfBounds, "this memory is read-only"),
        }
        Ok(())
    }
}

impl Request {
    /// A lane's offset in a state space of `size` bytes.
    #[inline]
    fn within(&self, lane: usize, len: usize, size: usize) -> Step<usize> {
        let offset = self.addresses[lane] as usize;
        if offset < size && len <= size - offset {
            return Ok(offset);
        }
        let (offset, space) = (offset as isize, format!("{:?}", self.space).to_lowercase());
        let message = format!("{len} bytes at offset {offset} of {size} {space} bytes");
        fault(lane, FaultKind::OutOfBounds, message)
    }
}

/// Each lane's address. One in a 32-bit register wraps round at 32 bits.
#[inline]
pub(super) fn addresses(registers: &Registers, Address { base, offset }: Address) -> Addresses {
    if base.wide {
        let base = registers.get::<u64>(base);
        each(|lane| base[lane].wrapping_add_signed(offset))
    } else {
        let base = registers.row(base);
        each(|lane| base[lane].wrapping_add(offset as u32).into())
    }
}

#[inline]
pub(super) fn check_alignment(addresses: &Addresses, mask: Mask, bytes: usize) -> Step {
    let low_bits = bytes as u64 - 1;
    if addresses.iter().fold(0, |all, address| all | address) & low_bits == 0 {
        return Ok(());
    }
    lanes(mask).find(|&lane| addresses[lane] & low_bits != 0).map_or(Ok(()), |lane| {
        let message = format!("address {:#x} is not a multiple of {bytes}", addresses[lane]);
        fault(lane, FaultKind::Misaligned, message)
    })
}
