//! What the host function does: one message to each rank that a group of calls involves, and one
//! from it. A message says what its sender means, and then holds the bytes of each call.

use crate::call::{Call, Kind};
use crate::communicator::Communicator;
use crate::error::{Result, misuse};
use crate::reduce::Reducer;

/// What comes over a broken link, in every byte.
const JUNK: u8 = 0x5a;

/// Fills `output` with each call's result, from each call's `input`. Collectives come first.
pub fn trade(comm: &Communicator, calls: &[Call], input: &[u8], output: &mut [u8]) -> Result<()> {
    let (rank, size, peers) = (comm.rank, comm.size, comm.peers()?);
    let mut messages: Vec<_> = (0..size).map(|to| compose(comm, calls, input, to)).collect();
    peers.mesh.swap(&mut messages, &comm.aborted)?;

    let mut bodies: Vec<&[u8]> = vec![&[]; size];
    for (peer, message) in messages.iter_mut().enumerate() {
        let Some(message) = message else { continue };
        let end = message.iter().position(|&byte| byte == 0).unwrap_or_default();
        let (heading, body) = message.split_at_mut(end + 1);
        let (ours, theirs) = (Meaning::of(calls, peer), String::from_utf8_lossy(&heading[..end]));
        if ours.mirrored().to_string() != theirs {
            return Err(misuse(&format!(
                "rank {rank} has {ours}, but rank {peer} has {theirs}; counts must match, and \
                 sends and receives that wait for each other must be in one group"
            )));
        }
        if peers.broken[peer] {
            body.fill(JUNK);
        }
        bodies[peer] = body;
    }

    let mut rest = output;
    for call in calls {
        let result = rest.split_off_mut(..call.extents(rank, size).1).unwrap();
        let sends = |from: usize| match call.kind {
            Kind::Recv { peer } => peer == from,
            _ => call.is_collective() && call.feeds(from, rank),
        };
        let terms: Vec<_> = (0..size)
            .filter(|&from| sends(from))
            .map(|from| bodies[from].split_off(..call.bytes()).unwrap())
            .collect();
        match call.kind {
            Kind::AllReduce { op } | Kind::ReduceScatter { op } | Kind::Reduce { op, .. } => {
                Reducer::new(call.datatype, op)?.reduce(&terms, result);
            }
            _ => result.copy_from_slice(&terms.concat()),
        }
    }
    Ok(())
}

fn compose(comm: &Communicator, calls: &[Call], mut input: &[u8], to: usize) -> Option<Vec<u8>> {
    let meaning = Meaning::of(calls, to);
    if meaning == Meaning::default() {
        return None;
    }
    let mut message = format!("{meaning}\0").into_bytes();
    for call in calls {
        let bytes = input.split_off(..call.extents(comm.rank, comm.size).0).unwrap();
        if call.feeds(comm.rank, to) {
            let share = if matches!(call.kind, Kind::ReduceScatter { .. }) { to } else { 0 };
            message.extend(&bytes[share * call.bytes()..][..call.bytes()]);
        }
    }
    Some(message)
}

/// The part of a group that concerns one peer.
#[derive(Clone, Default, PartialEq)]
struct Meaning {
    collectives: Vec<String>,
    sends: Vec<String>,
    receives: Vec<String>,
}

impl Meaning {
    fn of(calls: &[Call], other: usize) -> Self {
        let mut meaning = Self::default();
        for call in calls {
            let elements = format!("{} of type {}", call.count, call.datatype);
            match call.kind {
                Kind::Send { peer } if peer == other => meaning.sends.push(elements),
                Kind::Recv { peer } if peer == other => meaning.receives.push(elements),
                Kind::Send { .. } | Kind::Recv { .. } => {}
                kind => meaning.collectives.push(format!("{kind:?} on {elements}")),
            }
        }
        meaning
    }

    /// What the peer must mean.
    fn mirrored(&self) -> Self {
        let Self { collectives, sends, receives } = self.clone();
        Self { collectives, sends: receives, receives: sends }
    }
}

impl std::fmt::Display for Meaning {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [collectives, sends, receives] =
            [&self.collectives, &self.sends, &self.receives].map(|list| list.join(", "));
        write!(out, "collectives [{collectives}], sends [{sends}] and receives [{receives}]")
    }
}
