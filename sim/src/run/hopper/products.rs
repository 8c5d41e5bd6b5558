//! `wgmma`. Each warp does its 16 rows of a product as it starts it, but may not touch the sums until
//! it has waited. A wait holds until all four warps have committed the group, and then vouches for all.

use std::collections::VecDeque;

use super::WARPGROUP;
use crate::FaultKind;
use crate::hopper::Product;
use crate::products::{self, Chunks};
use crate::registers::{ALL, LANES, Mask, first};
use crate::run::block::Block;
use crate::run::clocks::{Engine, Job};
use crate::run::warp::Warp;
use crate::run::{Machine, Step, fault};
use crate::tensor_map::swizzled;

/// The elements in a chunk of 16 bytes, and the rows in a swizzle's pattern.
const EIGHT: usize = 8;

#[derive(Default)]
pub(super) struct Warpgroup {
    warps: [Member; 4],
    /// The instruction and descriptors of each product that only some of its warps have started.
    started: VecDeque<(usize, [u64; 2])>,
}

#[derive(Default)]
struct Member {
    /// How many of the warpgroup's `started` it has started.
    ahead: usize,
    committed: u32,
    awaited: u32,
    fences: u32,
    /// By row of registers.
    sums: Vec<Sum>,
}

#[derive(Clone, Copy, Default)]
struct Sum {
    /// The number, from 1, of the last group of products that wrote it.
    group: u32,
    /// The fences that there had been when another instruction last used it.
    fences: u32,
}

impl Member {
    fn sum(&mut self, row: u32) -> &mut Sum {
        self.sums.resize(self.sums.len().max(row as usize + 1), Sum::default());
        &mut self.sums[row as usize]
    }
}

/// Where a matrix lies in shared memory.
struct Descriptor {
    start: u32,
    leading: u32,
    stride: u32,
    /// The bytes of a swizzled row.
    span: u32,
}

impl Descriptor {
    fn parse(bits: u64) -> Step<Self> {
        const FIELDS: u64 = 0xc000_3fff_3fff_3fff;
        if bits & !FIELDS != 0 || bits >> 62 == 0 {
            let message = format!("descriptor {bits:#018x} needs a swizzle, and no base offset");
            return fault(0, FaultKind::InvalidPtx, message);
        }
        let [start, leading, stride] = [0, 16, 32].map(|at| (bits >> at & 0x3fff) as u32 * 16);
        Ok(Self { start, leading, stride, span: 256 >> (bits >> 62) })
    }

    /// The address of the chunk that starts with an element. A line is a row of A or a column of B.
    fn address(&self, line: u32, k: u32, transposed: bool) -> u64 {
        let Self { start, leading, stride, span } = *self;
        let (row, along) = if transposed { (k, 2 * line) } else { (line, 2 * k) };
        let offset = row / 8 * stride + row % 8 * span + along / span * leading + along % span;
        swizzled(start + offset, span).into()
    }
}

impl Block {
    fn member(&mut self, warp: &Warp) -> &mut Member {
        &mut self.unit.warpgroups[warp.first_thread / WARPGROUP].warps
            [warp.first_thread / LANES % 4]
    }

    /// Reads some lines of an operand, in the order that [`Chunks`] describes.
    fn read_operand(
        &mut self,
        (descriptor, transposed): (u64, bool),
        lines: std::ops::Range<usize>,
        (witnesses, job): (&[usize], Job),
    ) -> Step<Chunks> {
        let (descriptor, mut chunks) = (Descriptor::parse(descriptor)?, Vec::new());
        chunks.reserve(2 * lines.len());
        for first_line in lines.step_by(EIGHT) {
            for index in 0..Product::DEPTH {
                let (line, k) =
                    if transposed { (0, index) } else { (index / 2, index % 2 * EIGHT) };
                let address = descriptor.address((first_line + line) as u32, k as u32, transposed);
                let bytes = self.shared.engine_load(&self.order, witnesses, address, job)?;
                chunks.push(bytemuck::cast(bytes));
            }
        }
        Ok(Chunks { chunks, transposed })
    }
}

impl Machine<'_> {
    /// Notes that an instruction other than a product uses registers that hold sums.
    #[inline(never)]
    pub(in crate::run) fn touch_sums(&mut self, warp: &Warp, rows: &[u32], mask: Mask) -> Step {
        let member = self.block.member(warp);
        let (awaited, fences) = (member.awaited, member.fences);
        for &row in rows {
            let sum = member.sum(row);
            if sum.group > awaited {
                let message = "a product may still be writing this register";
                return fault(first(mask), FaultKind::UnfinishedProduct, message);
            }
            sum.fences = fences;
        }
        Ok(())
    }

    pub(super) fn fence_products(&mut self, warp: &Warp) {
        self.block.member(warp).fences += 1;
    }

    pub(super) fn commit_products(&mut self, warp: &Warp) {
        self.block.member(warp).committed += 1;
        self.block.unit.has_changed = true;
    }

    pub(super) fn wait_for_products(&mut self, warp: &Warp, newest: u32) -> Step<bool> {
        let (index, count) = (
            warp.first_thread / WARPGROUP,
            self.block.member(warp).committed.saturating_sub(newest),
        );
        if self.block.unit.warpgroups[index].warps.iter().any(|other| other.committed < count) {
            return Ok(false);
        }
        let member = self.block.member(warp);
        member.awaited = member.awaited.max(count);
        let clocks = self.block.order.clocks_mut();
        let job = clocks.job(Engine::Products(index), count);
        clocks.finish(warp.first_thread, ALL, job);
        Ok(true)
    }

    pub(super) fn start_product(&mut self, warp: &mut Warp, product: &Product, at: usize) -> Step {
        let descriptors = self.agree(warp, product, at)?;
        let member = self.block.member(warp);
        let (group, fences) = (member.committed + 1, member.fences);
        for register in &product.sums {
            let sum = member.sum(register.row);
            if sum.fences == fences {
                let message = "no wgmma.fence has come since its sums' registers were last used";
                return fault(0, FaultKind::MissingFence, message);
            }
            sum.group = group;
        }

        let clocks = self.block.order.clocks_mut();
        let job = clocks.start(Engine::Products(warp.first_thread / WARPGROUP), group);
        let reader = (&clocks.witnesses(warp.first_thread, ALL)[..], job);
        let top = warp.first_thread % WARPGROUP / LANES * Product::WARP_ROWS;
        let [a, b] = [0, 1].map(|index| (descriptors[index], product.transposed[index]));
        let a = self.block.read_operand(a, top..top + Product::WARP_ROWS, reader)?;
        let b = self.block.read_operand(b, 0..product.columns(), reader)?;
        products::wgmma(&mut warp.registers, product, &a, &b);
        Ok(())
    }

    /// The descriptors, which all the warpgroup's threads must give to the same instruction.
    fn agree(&mut self, warp: &Warp, product: &Product, at: usize) -> Step<[u64; 2]> {
        let [a, b] = product.descriptors.map(|register| warp.registers.bits(register));
        let (own, place) = ((at, [a[0], b[0]]), warp.first_thread / LANES % 4);
        let Warpgroup { warps, started } =
            &mut self.block.unit.warpgroups[warp.first_thread / WARPGROUP];
        if started.len() == warps[place].ahead {
            started.push_back(own);
        }
        if started[warps[place].ahead] != own || a != [a[0]; LANES] || b != [b[0]; LANES] {
            let message = "the warpgroup's threads do not start the same product";
            return fault(0, FaultKind::DivergentBarrier, message);
        }
        warps[place].ahead += 1;
        if warps.iter().all(|member| member.ahead > 0) {
            started.pop_front();
            warps.iter_mut().for_each(|member| member.ahead -= 1);
        }
        Ok(own.1)
    }
}
