//! A device's global memory, which knows of each byte whether it was ever written.

use std::ops::Range;

use crate::{Fault, FaultKind};

/// Where device 0's addresses start: above 32 bits, so that a truncated pointer faults.
const FIRST_ADDRESS: u64 = 1 << 56;
/// The span of each device's addresses. None is used twice, so a stale pointer faults.
const DEVICE_SPAN: u64 = 1 << 48;
/// The least hole after each allocation, so that an overrun does not land in the next.
const GAP: u64 = 1 << 24;
/// The alignment that CUDA promises. Allocations get this and no more.
const ALIGNMENT: u64 = 256;
/// What the host sees in bytes that were never written: a NaN in every floating-point type.
const UNWRITTEN: u8 = 0xff;
/// Bytes for each word of the written-map. An aligned access by a thread lies within one.
const CHUNK: usize = 16;

/// The pages of both vectors stay untouched until used, so a large idle allocation is free.
struct Allocation {
    base: u64,
    bytes: Vec<u8>,
    written: Vec<u16>,
}

impl Allocation {
    #[inline]
    fn holds(&self, address: u64, len: usize) -> bool {
        let offset = address.wrapping_sub(self.base);
        offset <= self.bytes.len() as u64 && len <= self.bytes.len() - offset as usize
    }

    fn is_written(&self, offset: usize) -> bool {
        self.written[offset / CHUNK] >> (offset % CHUNK) & 1 == 1
    }

    fn mark_written(&mut self, range: Range<usize>) {
        for (chunk, bits) in chunks(range) {
            self.written[chunk] |= bits;
        }
    }

    /// The offsets in a range that were never written.
    fn unwritten(&self, range: Range<usize>) -> impl Iterator<Item = usize> {
        chunks(range.clone())
            .filter(|&(chunk, bits)| self.written[chunk] & bits != bits)
            .flat_map(|(chunk, _)| chunk * CHUNK..(chunk + 1) * CHUNK)
            .filter(move |offset| range.contains(offset) && !self.is_written(*offset))
    }
}

/// The bits of the written-map for `len` bytes at `offset`, which lie within one chunk.
#[inline]
fn bits(offset: usize, len: usize) -> u16 {
    (((1u32 << len) - 1) << (offset % CHUNK)) as u16
}

/// The words of the written-map that a range touches, each with the bits that it covers.
fn chunks(range: Range<usize>) -> impl Iterator<Item = (usize, u16)> {
    (range.start / CHUNK..range.end.div_ceil(CHUNK)).map(move |chunk| {
        let start = range.start.max(chunk * CHUNK);
        (chunk, bits(start, range.end.min((chunk + 1) * CHUNK) - start))
    })
}

/// The global memory of one device.
pub struct Memory {
    /// In order of address.
    allocations: Vec<Allocation>,
    next: u64,
    used: usize,
    /// The allocation that a kernel used last, which it will most likely use next.
    recent: usize,
}

impl Memory {
    /// Empty memory. Devices with different ordinals never share an address.
    pub fn new(device: usize) -> Self {
        let next = FIRST_ADDRESS + device as u64 * DEVICE_SPAN;
        Self { allocations: Vec::new(), next, used: 0, recent: 0 }
    }

    /// Allocates bytes that count as never written, and gives their address.
    pub fn allocate(&mut self, len: usize) -> u64 {
        let base = self.next + ALIGNMENT;
        self.next = (base + len as u64 + GAP).next_multiple_of(GAP);
        self.used += len;
        let written = vec![0; len.div_ceil(CHUNK)];
        self.allocations.push(Allocation { base, bytes: vec![0; len], written });
        base
    }

    /// Frees the allocation that starts at `address`.
    pub fn free(&mut self, address: u64) -> Result<(), Fault> {
        let index = self.allocations.binary_search_by_key(&address, |a| a.base).map_err(|_| {
            Fault::new(FaultKind::OutOfBounds, format!("no allocation starts at {address:#x}"))
        })?;
        self.used -= self.allocations.remove(index).bytes.len();
        Ok(())
    }

    /// The bytes in all live allocations.
    pub fn used(&self) -> usize {
        self.used
    }

    /// The addresses of the allocation that holds `address`.
    pub fn allocation(&self, address: u64) -> Option<Range<u64>> {
        let Allocation { base, bytes, .. } = &self.allocations[self.find(address, 1).ok()?];
        Some(*base..base + bytes.len() as u64)
    }

    /// Checks that `len` bytes at `address` lie within one allocation.
    pub fn check(&self, address: u64, len: usize) -> Result<(), Fault> {
        self.find(address, len).map(drop)
    }

    /// Copies from the host.
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        self.overwrite(address, bytes.len())?.copy_from_slice(bytes);
        Ok(())
    }

    /// Sets `count` elements to `pattern`.
    pub fn fill(&mut self, address: u64, pattern: &[u8], count: usize) -> Result<(), Fault> {
        let bytes = self.overwrite(address, pattern.len().saturating_mul(count))?;
        match pattern {
            [] => {}
            [first, rest @ ..] if rest.iter().all(|byte| byte == first) => bytes.fill(*first),
            _ => bytes.chunks_exact_mut(pattern.len()).for_each(|e| e.copy_from_slice(pattern)),
        }
        Ok(())
    }

    /// Copies to the host. Bytes that were never written arrive as 0xff.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        let (allocation, range) = self.span(address, bytes.len())?;
        bytes.copy_from_slice(&allocation.bytes[range.clone()]);
        allocation.unwritten(range.clone()).for_each(|at| bytes[at - range.start] = UNWRITTEN);
        Ok(())
    }

    /// Checks that each of `len` bytes at `address` has been written.
    pub fn check_written(&self, address: u64, len: usize) -> Result<(), Fault> {
        let (allocation, range) = self.span(address, len)?;
        allocation.unwritten(range).next().map_or(Ok(()), |offset| {
            let size = allocation.bytes.len();
            let message = format!("nothing has written byte {offset} of a {size}-byte allocation");
            Err(Fault::new(FaultKind::Uninitialized, message))
        })
    }

    /// Copies within the device. A copy of a byte that was never written counts as never written.
    pub fn copy(&mut self, to: u64, from: u64, len: usize) -> Result<(), Fault> {
        let (source, range) = self.span(from, len)?;
        let bytes = source.bytes[range.clone()].to_vec();
        let holes: Vec<_> = source.unwritten(range.clone()).map(|at| at - range.start).collect();
        self.write(to, &bytes)?;
        let (target, start) = self.locate(to, len)?;
        for offset in holes.into_iter().map(|hole| start + hole) {
            target.written[offset / CHUNK] &= !bits(offset, 1);
        }
        Ok(())
    }

    /// One thread's load of up to 16 bytes, which the caller has found to be aligned.
    #[inline(always)]
    pub(crate) fn load(&mut self, address: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        let (allocation, offset) = self.locate(address, bytes.len())?;
        let wanted = bits(offset, bytes.len());
        if allocation.written[offset / CHUNK] & wanted != wanted {
            return self.check_written(address, bytes.len());
        }
        bytes.copy_from_slice(&allocation.bytes[offset..offset + bytes.len()]);
        Ok(())
    }

    /// One thread's store of up to 16 bytes, which the caller has found to be aligned.
    /// Says whether it changed them.
    #[inline(always)]
    pub(crate) fn store(&mut self, address: u64, bytes: &[u8]) -> Result<bool, Fault> {
        let (allocation, offset) = self.locate(address, bytes.len())?;
        allocation.written[offset / CHUNK] |= bits(offset, bytes.len());
        let target = &mut allocation.bytes[offset..offset + bytes.len()];
        let changed = target != bytes;
        target.copy_from_slice(bytes);
        Ok(changed)
    }

    fn overwrite(&mut self, address: u64, len: usize) -> Result<&mut [u8], Fault> {
        let (allocation, offset) = self.locate(address, len)?;
        allocation.mark_written(offset..offset + len);
        Ok(&mut allocation.bytes[offset..offset + len])
    }

    fn span(&self, address: u64, len: usize) -> Result<(&Allocation, Range<usize>), Fault> {
        let allocation = &self.allocations[self.find(address, len)?];
        let offset = (address - allocation.base) as usize;
        Ok((allocation, offset..offset + len))
    }

    #[inline(always)]
    fn locate(&mut self, address: u64, len: usize) -> Result<(&mut Allocation, usize), Fault> {
        if !self.allocations.get(self.recent).is_some_and(|a| a.holds(address, len)) {
            self.recent = self.find(address, len)?;
        }
        let allocation = &mut self.allocations[self.recent];
        let offset = (address - allocation.base) as usize;
        Ok((allocation, offset))
    }

    fn find(&self, address: u64, len: usize) -> Result<usize, Fault> {
        let after = self.allocations.partition_point(|a| a.base <= address);
        match after.checked_sub(1) {
            Some(index) if self.allocations[index].holds(address, len) => Ok(index),
            _ => Err(self.out_of_bounds(address, len)),
        }
    }

    #[cold]
    fn out_of_bounds(&self, address: u64, len: usize) -> Fault {
        let near = self.allocations.iter().find(|a| {
            (a.base - GAP / 2..a.base + a.bytes.len() as u64 + GAP / 2).contains(&address)
        });
        let message = match near {
            Some(Allocation { base, bytes, .. }) => {
                let (offset, size) = (address.wrapping_sub(*base) as i64, bytes.len());
                format!("{len} bytes at offset {offset} of a {size}-byte allocation")
            }
            None => format!("{len} bytes at {address:#x}, which no live allocation is near"),
        };
        Fault::new(FaultKind::OutOfBounds, message)
    }
}
