//! Counts by instruction while a kernel runs, and sums them into [`Counters`] at its end.

use crate::hopper::Hopper;
use crate::program::{CollectiveKind, Operation, Program};
use crate::registers::LANES;
use crate::{Counters, Loop, Site, Totals, Traffic};

#[derive(Clone, Copy, Default)]
pub(super) struct SiteTraffic {
    pub global: Traffic,
    pub shared: Traffic,
}

pub(super) struct Tally {
    pub executions: Vec<u64>,
    pub traffic: Vec<SiteTraffic>,
    /// For each loop.
    pub most_trips: Vec<u64>,
}

impl Tally {
    pub fn new(program: &Program) -> Self {
        Self {
            executions: vec![0; program.instructions.len()],
            traffic: vec![SiteTraffic::default(); program.instructions.len()],
            most_trips: vec![0; program.flow.loops.len()],
        }
    }

    pub fn counters(&self, program: &Program) -> Counters {
        let loops = program.flow.loops.iter().zip(&self.most_trips).map(|(found, &most_trips)| {
            let line = program.origins[found.header].line;
            Loop { line, parent: found.parent, most_trips, totals: Totals::default() }
        });
        let mut counters = Counters { loops: loops.collect(), ..Counters::default() };
        for at in (0..self.executions.len()).filter(|&at| self.executions[at] > 0) {
            let totals = self.totals(at, &program.instructions[at].operation);
            let loops = program.flow.loops_around(at);
            counters.totals += totals;
            loops.iter().for_each(|&index| counters.loops[index].totals += totals);
            if self.traffic[at].global.requests + self.traffic[at].shared.requests > 0 {
                let origin = &program.origins[at];
                let (line, opcode) = (origin.line, origin.opcode.to_string());
                counters.sites.push(Site { line, opcode, loops, totals });
            }
        }
        counters
    }

    fn totals(&self, at: usize, operation: &Operation) -> Totals {
        let (count, SiteTraffic { global, shared }) = (self.executions[at], self.traffic[at]);
        let plain = Totals { instructions: count, ..Totals::default() };
        match operation {
            Operation::MultiplyAdd(_) => Totals { multiply_adds: count * LANES as u64, ..plain },
            Operation::Load(_) => Totals { global_loads: global, shared_loads: shared, ..plain },
            Operation::Store(_) => Totals { global_stores: global, shared_stores: shared, ..plain },
            Operation::AsyncCopy(_) => {
                Totals { async_copies: count, global_loads: global, shared_stores: shared, ..plain }
            }
            Operation::Barrier => Totals { barriers: count, ..plain },
            Operation::Collective(collective) => match &collective.kind {
                CollectiveKind::Mma(mma) => {
                    Totals { mma: count, multiply_adds: count * mma.multiply_adds(), ..plain }
                }
                CollectiveKind::StoreMatrices { .. } => Totals { shared_stores: shared, ..plain },
                _ => Totals { shared_loads: shared, ..plain },
            },
            Operation::Hopper(hopper) => match &**hopper {
                Hopper::Product(product) => {
                    Totals { wgmma: count, multiply_adds: count * product.multiply_adds(), ..plain }
                }
                Hopper::CopyBox(copy) if copy.barrier.is_some() => {
                    Totals { box_copies: count, global_loads: global, ..plain }
                }
                Hopper::CopyBox(_) => Totals { box_copies: count, global_stores: global, ..plain },
                _ => plain,
            },
            _ => plain,
        }
    }
}
