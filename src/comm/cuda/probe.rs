//! Sends known words over each link between the GPUs of a host, and sees whether they arrive.

#![allow(unsafe_code)]

use std::fmt;

use super::inboxes::{Inboxes, PROBE_BYTES};
use super::roster::{Roster, gather_text};
use crate::Result;
use crate::backend::cuda::driver::Launch;
use crate::backend::cuda::params::{PROBE_WORDS, ProbeParams};
use crate::comm::Communicator;
use crate::cuda::Device;

/// The golden ratio's fraction, whose multiples change every bit.
const STEP: u32 = 0x9e37_79b9;
const LOST: &str = "peer access is advertised, but bytes written through it do not arrive";

/// A link on which one rank's GPU cannot write to another's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerFault {
    /// The rank that writes.
    pub from: usize,
    /// The rank whose memory it is.
    pub to: usize,
    /// The driver's refusal, or that the bytes were lost.
    pub reason: String,
}

impl PeerFault {
    /// Whether the driver allows the link, so that NCCL too would trust it.
    pub(super) fn is_silent(&self) -> bool {
        self.reason == LOST
    }
}

impl fmt::Display for PeerFault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "from rank {} to rank {}, {}", self.from, self.to, self.reason)
    }
}

/// The links that fail, on every host, in order of their ranks. This is a collective.
pub(super) fn probe(
    comm: &mut Communicator,
    device: &Device,
    roster: &Roster,
    inboxes: &Inboxes,
) -> Result<Vec<PeerFault>> {
    let own = comm.local_rank();
    let first = |writer: usize| 1 + writer as u32 * PROBE_WORDS;
    let peers = || (0..roster.local.len()).filter(move |&peer| peer != own);
    let mut params = ProbeParams { first: first(own), step: STEP, ..ProbeParams::default() };
    // Each line is a rank and a reason.
    let mut refusals = String::new();
    for peer in peers() {
        match &inboxes.addresses[peer] {
            Ok(inbox) => params.targets[peer] = inbox + (own * PROBE_BYTES) as u64,
            Err(error) => refusals += &format!("{} {error}\n", roster.local[peer]),
        }
    }
    let launch = Launch { blocks: roster.local.len() as u32, threads: PROBE_WORDS / 4 };
    let mut stream = device.stream()?;
    // SAFETY: each target is this rank's own part of an inbox that outlives the wait below.
    unsafe { stream.launch("link_probe", launch, &params) }?;
    stream.synchronize()?;
    // Once this returns, every probe has finished.
    let refusals = gather_text(comm, &refusals)?;

    let words = inboxes.probed_words()?;
    let has_arrived = |peer: usize| {
        let expected = (0..PROBE_WORDS).map(|at| (first(peer) + at).wrapping_mul(STEP));
        expected.eq(words.chunks(PROBE_WORDS as usize).nth(peer).into_iter().flatten().copied())
    };
    let lost = peers().filter(|&peer| !has_arrived(peer));
    let lost: String = lost.map(|peer| format!("{} {LOST}\n", roster.local[peer])).collect();
    let losses = gather_text(comm, &lost)?;

    let mut faults: Vec<_> = lines(&refusals)
        .map(|(from, to, reason)| PeerFault { from, to, reason })
        .chain(lines(&losses).map(|(to, from, reason)| PeerFault { from, to, reason }))
        .collect();
    // Bytes that were never sent are lost too. The sort keeps the refusal first.
    faults.sort_by_key(|fault| (fault.from, fault.to));
    faults.dedup_by_key(|fault| (fault.from, fault.to));
    Ok(faults)
}

/// Each line's author, rank and reason.
fn lines(texts: &[String]) -> impl Iterator<Item = (usize, usize, String)> {
    texts.iter().enumerate().flat_map(|(author, text)| {
        text.lines().filter_map(move |line| {
            let (rank, reason) = line.split_once(' ')?;
            Some((author, rank.parse().ok()?, reason.to_owned()))
        })
    })
}
