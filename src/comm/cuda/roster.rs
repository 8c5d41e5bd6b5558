//! What the ranks tell each other about their GPUs.

use std::sync::OnceLock;

use bytemuck::{Pod, Zeroable};

use crate::comm::{Communicator, Transport, gather};
use crate::cuda::Device;
use crate::error::ensure;
use crate::{Error, Result, sys};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Card {
    pub gpu: [u64; 2],
    /// Random, since ranks in different containers can have the same process id.
    pub process: [u64; 2],
    /// The GPU's number in that process.
    pub ordinal: u64,
    pub multiprocessors: u64,
    transport: u64,
}

pub(super) struct Roster {
    /// By rank.
    pub cards: Vec<Card>,
    /// The ranks of this host, by their local numbers.
    pub local: Vec<usize>,
    pub own: Card,
}

impl Roster {
    pub fn gather(comm: &mut Communicator, device: &Device) -> Result<Self> {
        let own = Card {
            gpu: bytemuck::cast(device.uuid()),
            process: bytemuck::cast(process_name()?),
            ordinal: device.ordinal() as u64,
            multiprocessors: device.multiprocessors() as u64,
            transport: comm.config.transport as u64,
        };
        let cards = gather(comm, own)?;
        let asked = |rank: usize| Transport::ALL[cards[rank].transport as usize];
        for rank in 1..cards.len() {
            let (first, other) = (asked(0), asked(rank));
            ensure!(
                first == other,
                "rank 0 asks for the transport {first}, but rank {rank} for {other}: give every \
                 rank the same"
            );
        }
        let host = comm.host_of(comm.rank());
        let local = (0..comm.size()).filter(|&rank| comm.host_of(rank) == host).collect();
        Ok(Self { cards, local, own })
    }

    /// Two ranks that are threads on one GPU. Their streams may share a hardware queue, so neither's
    /// kernels can wait for the other's.
    pub fn sharing_a_context(&self) -> Option<(usize, usize)> {
        self.first_alike(|card| (card.process, card.gpu))
    }

    /// Whether any two ranks are threads of one process.
    pub fn has_threads(&self) -> bool {
        self.first_alike(|card| card.process).is_some()
    }

    /// The first two ranks that have the same key.
    pub fn first_alike<K: PartialEq>(&self, key: impl Fn(&Card) -> K) -> Option<(usize, usize)> {
        self.cards.iter().enumerate().find_map(|(second, card)| {
            Some((self.cards[..second].iter().position(|other| key(other) == key(card))?, second))
        })
    }

    pub fn fewest_multiprocessors(&self) -> usize {
        self.cards.iter().map(|card| card.multiprocessors as usize).min().unwrap_or(0)
    }
}

fn process_name() -> Result<u128> {
    static NAME: OnceLock<u128> = OnceLock::new();
    let fresh = sys::socket::random_name()
        .map_err(|error| Error::runtime(format!("cannot get a random number: {error}")))?;
    Ok(*NAME.get_or_init(|| fresh))
}

/// Every rank's text, in order of rank.
pub(super) fn gather_text(comm: &mut Communicator, own: &str) -> Result<Vec<String>> {
    let counts = gather(comm, own.len())?;
    let mut bytes = vec![0; counts.iter().sum()];
    comm.all_gather(own.as_bytes(), &mut bytes, &counts)?;
    let mut rest = &bytes[..];
    let texts = counts.iter().filter_map(|&count| rest.split_off(..count));
    Ok(texts.map(|text| String::from_utf8_lossy(text).into_owned()).collect())
}
