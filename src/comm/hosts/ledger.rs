//! What one rank knows of the others, and how each message changes that.
//!
//! Rank 0 has a link to every rank, and passes on what the others need to know. Each of them has
//! a link to rank 0 alone.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::link::Link;
use super::message::{Message, Topic};
use super::roster::Roster;
use crate::Error;
use crate::comm::shm::{peer_error, timeout_error};

/// How often a rank tells rank 0 that it is running.
pub(super) const PULSE: Duration = Duration::from_millis(250);
/// The bounds on how long a rank must have been silent to count as stopped or cut off.
const SILENCE: [Duration; 2] = [Duration::from_millis(700), Duration::from_secs(5)];

/// A place in a lane's order of calls.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    pub lane: u64,
    /// The call's number, from 1.
    pub sequence: u64,
}

impl Turn {
    /// The stage of a rank that is in this call.
    pub fn entered(self) -> u64 {
        2 * self.sequence - 1
    }

    pub fn finished(self) -> u64 {
        2 * self.sequence
    }
}

/// What is known of one rank on one lane.
#[derive(Clone, Default)]
struct Seat {
    stage: u64,
    left: bool,
    mail: VecDeque<Vec<u8>>,
}

type Listener = Box<dyn Fn(&Error) + Send>;

pub(super) struct Ledger {
    rank: usize,
    roster: Arc<Roster>,
    /// By the rank at the other end.
    pub links: Vec<Option<Link>>,
    lanes: HashMap<u64, Vec<Seat>>,
    dead: Vec<bool>,
    /// How many pulses rank 0 has had from each rank.
    pulses: Vec<u32>,
    pub failure: Option<Error>,
    /// Fails the calls in this host's shared memory too.
    on_failure: Option<Listener>,
}

impl Ledger {
    pub fn new(rank: usize, roster: Arc<Roster>, links: Vec<Option<Link>>) -> Self {
        let (lanes, dead) = (HashMap::new(), vec![false; roster.members.len()]);
        let pulses = vec![0; dead.len()];
        Self { rank, roster, links, lanes, dead, pulses, failure: None, on_failure: None }
    }

    pub fn on_failure(&mut self, tell: impl Fn(&Error) + Send + 'static) {
        self.failure.iter().for_each(&tell);
        self.on_failure = Some(Box::new(tell));
    }

    fn seats(&mut self, lane: u64) -> &mut [Seat] {
        self.lanes.entry(lane).or_insert_with(|| vec![Seat::default(); self.dead.len()])
    }

    /// Reads and writes whatever the links allow.
    pub fn serve(&mut self) {
        for peer in 0..self.links.len() {
            while let Some(link) = &mut self.links[peer] {
                link.flush();
                match link.receive() {
                    Ok(None) => break,
                    Ok(Some(message)) if message.from.max(message.to) < self.dead.len() => {
                        self.note(message);
                    }
                    _ => self.bury(peer),
                }
            }
        }
    }

    /// Sends a message of this rank's own.
    pub fn say(&mut self, message: Message) {
        match self.rank {
            0 => self.note(message),
            _ => self.send(0, &message),
        }
    }

    fn send(&mut self, peer: usize, message: &Message) {
        if let Some(Some(link)) = self.links.get_mut(peer) {
            link.send(message);
        }
    }

    /// On rank 0, tells every other rank.
    fn spread(&mut self, message: &Message) {
        self.links.iter_mut().skip(1).flatten().for_each(|link| link.send(message));
    }

    fn note(&mut self, message: Message) {
        let Message { topic, from, to, lane, stage, .. } = message;
        if matches!(topic, Topic::Mail | Topic::Reached | Topic::Left) {
            let seat = &mut self.seats(lane)[from];
            seat.stage = seat.stage.max(stage);
        }
        match topic {
            Topic::Mail if to == self.rank => self.seats(lane)[from].mail.push_back(message.body),
            Topic::Mail => self.send(to, &message),
            // Nobody could tell the others how far rank 0 had got when it died.
            Topic::Reached if from == 0 && stage.is_multiple_of(2) => self.spread(&message),
            Topic::Left => {
                self.spread(&message);
                self.seats(lane)[from].left = true;
                if self.seats(lane).iter().all(|seat| seat.left) {
                    self.lanes.remove(&lane);
                }
            }
            Topic::Died => {
                self.spread(&message);
                self.dead[from] = true;
            }
            Topic::Stalled => {
                let error = self.blame(lane, message.timeout());
                self.fail(error);
            }
            Topic::Failure => self.fail(message.error()),
            Topic::Pulse => self.note_pulse(message),
            _ => {}
        }
    }

    fn note_pulse(&mut self, mut pulse: Message) {
        if self.rank != 0 {
            let counts = self.pulses.iter_mut().zip(pulse.body.as_chunks().0);
            return counts.for_each(|(count, &bytes)| *count = u32::from_le_bytes(bytes));
        }
        self.pulses[pulse.from] = self.pulses[pulse.from].wrapping_add(1);
        if pulse.from == 0 {
            pulse.body = self.pulses.iter().copied().flat_map(u32::to_le_bytes).collect();
            self.spread(&pulse);
        }
    }

    /// For each rank, a number that changes for as long as it is not known to be silent.
    #[cfg(feature = "cuda")]
    pub fn pulses(&mut self) -> Vec<u32> {
        // Without rank 0 there is no news of the others, which is not their fault.
        let first = self.links[0].as_ref();
        if self.rank != 0 && first.is_none_or(|link| link.heard.elapsed() > 2 * PULSE) {
            self.pulses[1..].iter_mut().for_each(|count| *count = count.wrapping_add(1));
        }
        self.pulses.clone()
    }

    /// Notes that a link has closed. That is a failure only for a call that needs the rank.
    fn bury(&mut self, peer: usize) {
        self.links[peer] = None;
        let stages = self.lanes.iter().map(|(&lane, seats)| (lane, seats[peer].stage));
        for (lane, stage) in Vec::from_iter(stages) {
            self.spread(&Message { lane, stage, ..Message::new(Topic::Reached, peer) });
        }
        self.note(Message::new(Topic::Died, peer));
    }

    /// Fails the group on every host. The first failure stays.
    pub fn fail(&mut self, error: Error) {
        if self.failure.is_none() {
            let message = Message::failure(self.rank, &error);
            self.links.iter_mut().flatten().for_each(|link| link.send(&message));
            self.on_failure.iter().for_each(|tell| tell(&error));
            self.failure = Some(error);
        }
    }

    pub fn take_mail(&mut self, lane: u64, from: usize) -> Option<Vec<u8>> {
        self.seats(lane)[from].mail.pop_front()
    }

    /// On rank 0, whether every rank has finished a call.
    pub fn all_finished(&mut self, turn: Turn) -> bool {
        self.seats(turn.lane)[1..].iter().all(|seat| seat.stage >= turn.finished())
    }

    /// An error if a rank has gone without finishing a call.
    pub fn lost(&mut self, turn: Turn) -> Option<Error> {
        (0..self.dead.len()).find_map(|rank| {
            let (dead, &Seat { left, stage, .. }) = (self.dead[rank], &self.seats(turn.lane)[rank]);
            let fate = if left { "left the group" } else { "died" };
            ((dead || left) && stage < turn.finished()).then(|| self.loss(rank, fate))
        })
    }

    /// An error if a rank has gone with a lane still open.
    #[cfg(feature = "cuda")]
    pub fn death(&self) -> Option<Error> {
        let open = |rank: usize| self.lanes.values().any(|seats| !seats[rank].left);
        let rank = (0..self.dead.len()).find(|&rank| self.dead[rank] && open(rank))?;
        Some(self.loss(rank, "died"))
    }

    fn loss(&self, rank: usize, fate: &str) -> Error {
        peer_error(format!(
            "{} {fate} while the others still needed it",
            self.roster.describe(rank)
        ))
    }

    /// On rank 0, names the ranks that hold up a call: the silent, or else the furthest behind.
    fn blame(&mut self, lane: u64, timeout: Duration) -> Error {
        let limit = (timeout / 2).clamp(SILENCE[0], SILENCE[1]);
        let silent = |&rank: &usize| {
            self.links[rank].as_ref().is_some_and(|link| link.heard.elapsed() > limit)
        };
        let silent = Vec::from_iter((0..self.links.len()).filter(silent));
        if !silent.is_empty() {
            return self.silence_error(timeout, &silent);
        }
        let seats = self.seats(lane);
        let least = seats.iter().map(|seat| seat.stage).min().unwrap_or(0);
        let late = Vec::from_iter((0..seats.len()).filter(|&rank| seats[rank].stage == least));
        let sequence = least / 2 + 1;
        if least.is_multiple_of(2) && late.len() < seats.len() {
            return timeout_error(timeout, &late, &format!("enter collective {sequence}"));
        }
        peer_error(format!(
            "timed out after {timeout:?} in collective {sequence}, though every rank is running: \
             check that MPI uses a network that joins the hosts, or raise the timeout"
        ))
    }

    pub fn silence_error(&self, timeout: Duration, ranks: &[usize]) -> Error {
        let names = Vec::from_iter(ranks.iter().map(|rank| format!("rank {rank}"))).join(", ");
        peer_error(format!(
            "timed out after {timeout:?} waiting for {names} to answer: it has stopped, or the \
             network to {} is cut",
            self.roster.members[ranks[0]].host_name
        ))
    }
}
