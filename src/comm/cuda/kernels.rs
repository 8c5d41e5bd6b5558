//! The engine that launches gradwire's own kernels, over inboxes on the GPUs or on the host.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::engine::{Engine, Stall, Watched, Work};
use super::inboxes::{Inboxes, Layout, MOST_RANKS};
use super::plan::{Plan, Planner, Speed};
use crate::Result;
use crate::backend::cuda::driver::MappedWords;
use crate::backend::cuda::params::{FIRST_STALL, LEDGER_WORDS, Links, STALL_ABANDONED};
use crate::comm::Communicator;
use crate::cuda::{Buffer, Device, Stream};

/// A block's threads that wait for peers: one each way for each rank.
const WATCHERS: usize = 2 * MOST_RANKS;

pub(super) struct Kernels {
    planner: Planner,
    links: Links,
    /// Every launch writes it. So the calls of one lane run in order on any streams, and dropping
    /// it waits for them all, which is why it comes before the memory that they use.
    ledger: Buffer<u64>,
    _inboxes: Inboxes,
    signals: Arc<Signals>,
}

impl Kernels {
    pub fn new(device: &Device, rank: usize, inboxes: Inboxes) -> Result<Self> {
        let layout @ Layout { blocks, ranks: size } = inboxes.layout;
        let ledger = device.zeros(blocks * LEDGER_WORDS as usize)?;
        let signals = MappedWords::new(device, FIRST_STALL as usize + blocks * WATCHERS)?;
        let mut links = Links {
            counters: Layout::COUNTERS as u64,
            slots: layout.slots() as u64,
            signals: signals.address(),
            rank: rank as u32,
            size: size as u32,
            ..Links::default()
        };
        for (link, address) in links.inboxes.iter_mut().zip(&inboxes.addresses) {
            *link = address.clone()?;
        }
        let speed = if inboxes.are_on_gpus() { Speed::PEER } else { Speed::HOST };
        let (planner, signals) =
            (Planner { rank, size, blocks, speed }, Arc::new(Signals(signals)));
        Ok(Self { planner, links, ledger, _inboxes: inboxes, signals })
    }
}

impl Engine for Kernels {
    fn run(&mut self, _: &mut Communicator, stream: &mut Stream, work: Work<'_>) -> Result<u64> {
        let Plan { kernel, launch, mut params, sent_bytes } =
            self.planner.plan(&work.call, work.counts);
        params.links = Links { ledger: stream.output(&self.ledger.view_mut())?, ..self.links };
        params.output = stream.output(&work.output)?;
        params.input = work.input.map_or(Ok(params.output), |input| stream.input(input))?;
        // SAFETY: the plan's shares and length are those of the arrays, as the call's checks found.
        // Every rank agreed on the call, and the inboxes and signals outlive the ledger.
        unsafe { stream.launch(kernel, launch, &params) }?;
        Ok(sent_bytes)
    }

    fn watched(&self) -> Option<Arc<dyn Watched>> {
        Some(self.signals.clone())
    }
}

/// The abort flag, which the host writes, and then the word of each watcher, which that writes.
struct Signals(MappedWords);

impl Signals {
    fn stalls(&self) -> impl Iterator<Item = u64> {
        self.0.words()[FIRST_STALL as usize..].iter().map(|word| word.load(Acquire))
    }
}

impl Watched for Signals {
    fn stall(&self) -> Result<Option<Stall>> {
        // A watcher's counts only grow, so their sum changes whenever one's wait ends.
        let waiting = self.stalls().enumerate().filter(|&(_, count)| count != 0);
        let stalls =
            waiting.map(|(watcher, place)| Stall { place, peer: Some(watcher % MOST_RANKS) });
        Ok(stalls.reduce(|all, one| Stall { place: all.place.wrapping_add(one.place), ..all }))
    }

    fn abort(&self) {
        self.0.words()[0].store(1, Release);
    }

    fn has_abandoned(&self) -> bool {
        self.0.words()[0].load(Acquire) != 0 && self.stalls().any(|word| word == STALL_ABANDONED)
    }
}
