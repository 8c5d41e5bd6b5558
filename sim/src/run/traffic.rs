//! What one access by a warp costs: sectors of global memory, or passes over the shared banks.

use super::access::Addresses;
use crate::Traffic;
use crate::registers::{LANES, Mask, lanes};

const SECTOR: u64 = 32;
/// 32 banks of 4 bytes: what shared memory serves in one pass.
const BANK_ROW: usize = 128;

/// The sectors that aligned accesses of `bytes` touch, against those that their bytes would fill.
pub(super) fn sectors(addresses: &Addresses, mask: Mask, bytes: usize) -> Traffic {
    if mask == 0 {
        return Traffic::default();
    }
    let mut sorted = [0; LANES];
    let sorted = &mut sorted[..mask.count_ones() as usize];
    sorted.iter_mut().zip(lanes(mask)).for_each(|(slot, lane)| *slot = addresses[lane]);
    sorted.sort_unstable();
    let (mut distinct, mut cost) = (1, 1);
    for pair in sorted.windows(2) {
        distinct += u64::from(pair[0] != pair[1]);
        cost += u64::from(pair[0] / SECTOR != pair[1] / SECTOR);
    }
    Traffic { requests: 1, cost, least: (distinct * bytes as u64).div_ceil(SECTOR) }
}

/// The passes that aligned accesses of `N` bytes take.
///
/// Lanes are served in groups that ask for at most 128 bytes: the whole warp, halves for 8 bytes,
/// and quarters for 16. A group takes a pass for each different word in its busiest bank.
pub(super) fn passes<const N: usize>(addresses: &Addresses, mask: Mask) -> Traffic {
    let unit = N.max(4);
    let group = BANK_ROW / unit;
    let mut traffic = Traffic { requests: 1, cost: 0, least: 0 };
    for start in (0..LANES).step_by(group) {
        let members = mask & (Mask::MAX >> (LANES - group)) << start;
        let units = || lanes(members).map(|lane| addresses[lane] as u32 / unit as u32);
        let (mut in_bank, mut conflict) = ([0; LANES], false);
        units().for_each(|unit| in_bank[unit as usize % group] = unit);
        units().for_each(|unit| conflict |= in_bank[unit as usize % group] != unit);
        traffic.least += u64::from(members != 0);
        traffic.cost += if conflict { busiest_bank(units(), group) } else { (members != 0).into() };
    }
    traffic
}

fn busiest_bank(units: impl Iterator<Item = u32>, banks: usize) -> u64 {
    let mut units: Vec<_> = units.collect();
    units.sort_unstable();
    units.dedup();
    let mut counts = [0; LANES];
    units.iter().for_each(|&unit| counts[unit as usize % banks] += 1);
    counts.into_iter().fold(0, u64::max)
}
