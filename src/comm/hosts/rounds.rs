//! The collectives across hosts, in rounds of one chunk for each rank.
//!
//! Every rank has an agent on each host. To reduce, a host first combines its own ranks' chunks at
//! the owners' agents, and each agent sends one partial result to its owner. To gather, an owner
//! sends its chunk once to each agent, which shares it on its host. An all-reduce is one after the
//! other, so between two hosts the buffer crosses once each way, and only the owner adds up a
//! chunk, so all get the same bits.

use std::ops::Range;

use super::span::Span;
use crate::Result;
use crate::comm::Reduction;
use crate::comm::call::{Call, Counts, Kind};
use crate::comm::reduce::{self, partial_size, partial_type};
use crate::comm::schedule::{Part, Schedule, share};
use crate::comm::shm::Arrays;
use crate::tensor::DType;

/// The bytes of all chunks in a round, which bounds a lane's memory.
const ROUND_BYTES: usize = 16 << 20;
/// The most bytes in a chunk: enough to hide a network's latency.
const CHUNK_BYTES: usize = 1 << 20;
/// A smaller share of an all-reduce is not worth messages of its own.
const LEAST_SHARE: usize = 1024;

/// Each rank's chunk in one round.
type Chunks<'a> = &'a dyn Fn(usize) -> Part;

fn bytes(part: Part, width: usize) -> Range<usize> {
    part.start * width..part.end * width
}

impl Span {
    pub fn all_reduce(&mut self, call: Call, data: &mut [u8]) -> Result<()> {
        self.call(call, Counts::None, data.len(), |span| {
            let (schedule, width) = (span.schedule(call.dtype), call.dtype.size());
            for start in (0..call.count).step_by(schedule.chunk * schedule.size) {
                let round = (call.count - start).min(schedule.chunk * schedule.size);
                let owners = if round <= LEAST_SHARE { 1 } else { schedule.size };
                let edge = |owner: usize| start + round * owner.min(owners) / owners;
                let chunks = |owner| edge(owner)..edge(owner + 1);
                let partials = span.collect(call, data, &chunks)?;
                span.finish(call, &partials, &mut data[bytes(chunks(span.rank), width)]);
                span.spread(data, width, &chunks)?;
            }
            Ok(())
        })
    }

    pub fn reduce_scatter(
        &mut self,
        call: Call,
        input: &[u8],
        output: &mut [u8],
        counts: &[usize],
    ) -> Result<()> {
        self.call(call, Counts::Shares(counts), input.len(), |span| {
            let (schedule, width) = (span.schedule(call.dtype), call.dtype.size());
            for offset in schedule.offsets(counts) {
                let chunks = |owner| schedule.chunk_of(share(counts, owner), offset);
                let partials = span.collect(call, input, &chunks)?;
                let own = schedule.chunk_of(0..counts[span.rank], offset);
                span.finish(call, &partials, &mut output[bytes(own, width)]);
            }
            Ok(())
        })
    }

    /// `output` holds this rank's own share already.
    pub fn all_gather(&mut self, call: Call, output: &mut [u8], counts: &[usize]) -> Result<()> {
        self.call(call, Counts::Shares(counts), output.len(), |span| {
            span.spread_shares(call.dtype, output, counts)
        })
    }

    pub fn broadcast(&mut self, call: Call, data: &mut [u8]) -> Result<()> {
        self.call(call, Counts::None, data.len(), |span| {
            let mut counts = vec![0; span.size()];
            counts[call.root] = call.count;
            span.spread_shares(call.dtype, data, &counts)
        })
    }

    /// Leaves this rank's own share for the caller to copy.
    pub fn all_to_all(
        &mut self,
        call: Call,
        (input, send): (&[u8], &[usize]),
        (output, receive): (&mut [u8], &[usize]),
    ) -> Result<()> {
        let len = input.len().max(output.len());
        self.call(call, Counts::Pairs { send, receive }, len, |span| {
            let (schedule, width) = (span.schedule(call.dtype), call.dtype.size());
            let team = span.team.clone();
            let mates = team.teams.mates(span.rank);
            let others = Vec::from_iter((0..span.size()).filter(|rank| !mates.contains(rank)));
            let longest = others.iter().map(|&rank| send[rank].max(receive[rank])).max();
            for offset in schedule.offsets(longest.as_slice()) {
                let chunk =
                    |counts, rank| bytes(schedule.chunk_of(share(counts, rank), offset), width);
                span.parcel.clear();
                for &rank in &others {
                    let part = span.parcel.outgoing.push(&input[chunk(send, rank)]);
                    span.parcel.send(rank, part);
                    span.parcel.expect(rank, chunk(receive, rank).len());
                }
                span.exchange()?;
                for (rank, part) in &span.parcel.receives {
                    output[chunk(receive, *rank)]
                        .copy_from_slice(&span.parcel.incoming[part.clone()]);
                }
            }
            let arrays = Arrays::of_bytes(input, output, width);
            span.local.run(call, Counts::None, arrays, |schedule, run| {
                let parts = |mate| (share(send, mates[mate]), share(receive, mates[mate]));
                schedule.swap_with_each(&parts, run)
            })
        })
    }

    fn schedule(&self, dtype: DType) -> Schedule {
        let chunk = (ROUND_BYTES / self.size()).min(CHUNK_BYTES) / partial_size(dtype);
        Schedule { rank: self.rank, size: self.size(), chunk }
    }

    /// Brings each host's partial result for this rank's chunk, and returns where they lie in the
    /// parcel's incoming bytes, in order of host.
    fn collect(&mut self, call: Call, input: &[u8], chunks: Chunks) -> Result<Vec<Range<usize>>> {
        let (width, partial) = (call.dtype.size(), partial_type(call.dtype));
        let Self { team, parcel, packed, local, rank, .. } = self;
        parcel.clear();
        packed.resize(0);
        for &owner in team.clients.iter().flatten() {
            let part = packed.grow(chunks(owner).len() * partial.size());
            reduce::widen(call.dtype, &input[bytes(chunks(owner), width)], &mut packed[part]);
        }
        if local.size() == 1 {
            std::mem::swap(packed, &mut parcel.outgoing);
        } else {
            let counts = team.loads(|owner| chunks(owner).len());
            parcel.outgoing.resize(counts[local.rank()] * partial.size());
            let average = call.reduction == Reduction::Average;
            let reduction = if average { Reduction::Sum } else { call.reduction };
            let total = counts.iter().sum();
            let call = Call { reduction, ..Call::new(Kind::ReduceScatter, partial, total) };
            let arrays = Arrays::of_bytes(packed, &mut parcel.outgoing, partial.size());
            local.run(call, Counts::None, arrays, |it, run| it.reduce_scatter(&counts, run))?;
        }

        let (mut start, mut own) = (0, 0..0);
        for &owner in &team.clients[local.rank()] {
            let part = start..start + chunks(owner).len() * partial.size();
            start = part.end;
            if owner == *rank { own = part } else { parcel.send(owner, part) }
        }
        let partials = (0..team.teams.count()).map(|host| match team.teams.agent(host, *rank) {
            agent if agent == *rank => parcel.incoming.push(&parcel.outgoing[own.clone()]),
            agent => parcel.expect(agent, own.len()),
        });
        let partials = partials.collect();
        self.exchange().map(|()| partials)
    }

    fn finish(&self, call: Call, partials: &[Range<usize>], output: &mut [u8]) {
        let partials = partials.iter().map(|part| &self.parcel.incoming[part.clone()]);
        reduce::finish(call.dtype, call.reduction, self.size(), partials, output);
    }

    fn spread_shares(&mut self, dtype: DType, data: &mut [u8], counts: &[usize]) -> Result<()> {
        let schedule = self.schedule(dtype);
        schedule.offsets(counts).try_for_each(|offset| {
            self.spread(data, dtype.size(), &|owner| {
                schedule.chunk_of(share(counts, owner), offset)
            })
        })
    }

    /// Copies each rank's chunk of `data` from that rank to all.
    fn spread(&mut self, data: &mut [u8], width: usize, chunks: Chunks) -> Result<()> {
        let chunk = |owner| bytes(chunks(owner), width);
        let Self { team, parcel, local, rank, .. } = self;
        parcel.clear();
        let own = parcel.outgoing.push(&data[chunk(*rank)]);
        let agents = (0..team.teams.count()).map(|host| team.teams.agent(host, *rank));
        agents.filter(|agent| agent != rank).for_each(|agent| parcel.send(agent, own.clone()));
        for &owner in &team.clients[local.rank()] {
            match owner == *rank {
                true => parcel.incoming.push(&data[chunk(owner)]),
                false => parcel.expect(owner, chunk(owner).len()),
            };
        }
        self.exchange()?;

        let Self { team, parcel, packed, local, .. } = self;
        let counts = team.loads(|owner| chunk(owner).len());
        packed.resize(counts.iter().sum());
        if local.size() > 1 {
            let call = Call::new(Kind::AllGather, DType::U8, packed.len());
            let arrays = Arrays::of_bytes(&parcel.incoming, packed, 1);
            local.run(call, Counts::None, arrays, |it, run| it.all_gather(&counts, run))?;
        }
        for (agent, owners) in team.clients.iter().enumerate() {
            let mut rest = match agent == local.rank() {
                true => &parcel.incoming[..],
                false => &packed[share(&counts, agent)],
            };
            for part in owners.iter().map(|&owner| chunk(owner)) {
                let (first, after) = rest.split_at(part.len());
                data[part].copy_from_slice(first);
                rest = after;
            }
        }
        Ok(())
    }
}
