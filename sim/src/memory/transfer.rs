//! Copies and memsets, which the host asks for.

use std::ops::Range;

use super::{Health, JUNK, Mapping, Memory, Region, hold_still};
use crate::Fault;

/// What the host sees in bytes that were never written: a NaN in every floating-point type.
const UNWRITTEN: u8 = 0xff;
/// The elements that a memset writes at a time.
const FILL_BATCH: usize = 4096;

impl Memory {
    /// Copies from the host.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        self.overwrite(address, bytes.len(), |region, range| region.write(range.start, bytes))
    }

    /// Sets `count` elements to `pattern`.
    pub fn fill(&self, address: u64, pattern: &[u8], count: usize) -> Result<(), Fault> {
        let batch = pattern.repeat(count.min(FILL_BATCH));
        self.overwrite(address, pattern.len().saturating_mul(count), |region, range| {
            for offset in range.clone().step_by(batch.len().max(1)) {
                region.write(offset, &batch[..batch.len().min(range.end - offset)]);
            }
        })
    }

    /// Copies to the host. Bytes that were never written arrive as 0xff.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        self.fetch(address, bytes)?.into_iter().for_each(|hole| bytes[hole].fill(UNWRITTEN));
        Ok(())
    }

    /// Checks that each of `len` bytes at `address` has been written.
    pub fn check_written(&self, address: u64, len: usize) -> Result<(), Fault> {
        let (mapping, range) = self.span(address, len)?;
        mapping.region.check_written(range)
    }

    /// Copies from one address to another. A copy of a byte that was never written counts as never
    /// written.
    pub fn copy(&self, to: u64, from: u64, len: usize) -> Result<(), Fault> {
        self.check(from, len)?;
        let mut bytes = vec![0; len];
        let holes = self.fetch(from, &mut bytes)?;
        holes.iter().for_each(|hole| bytes[hole.clone()].fill(UNWRITTEN));
        self.overwrite(to, len, |region, range| {
            region.write(range.start, &bytes);
            holes.into_iter().flatten().for_each(|at| region.mark_unwritten(range.start + at));
        })
    }

    /// Copies bytes out, and gives the runs of them that were never written.
    fn fetch(&self, address: u64, bytes: &mut [u8]) -> Result<Vec<Range<usize>>, Fault> {
        let (Mapping { region, health, .. }, range) = self.span(address, bytes.len())?;
        let mut holes: Vec<Range<usize>> = Vec::new();
        if health == Health::Broken {
            bytes.fill(JUNK);
            return Ok(holes);
        }
        region.read(range.start, bytes);
        for at in region.unwritten(range.clone()).map(|at| at - range.start) {
            match holes.last_mut() {
                Some(hole) if hole.end == at => hole.end += 1,
                _ => holes.push(at..at + 1),
            }
        }
        Ok(holes)
    }

    fn overwrite(
        &self,
        address: u64,
        len: usize,
        write: impl FnOnce(&Region, Range<usize>),
    ) -> Result<(), Fault> {
        let (Mapping { region, health, .. }, range) = self.span(address, len)?;
        if health == Health::Sound {
            let _still = hold_still();
            if let Some(ledger) = region.ledger.get() {
                ledger.forget(range.clone());
            }
            region.mark_written(range.clone());
            write(&region, range);
        }
        Ok(())
    }

    fn span(&self, address: u64, len: usize) -> Result<(Mapping, Range<usize>), Fault> {
        let mapping = self.find(address, len)?;
        let offset = (address - mapping.base) as usize;
        Ok((mapping, offset..offset + len))
    }
}
