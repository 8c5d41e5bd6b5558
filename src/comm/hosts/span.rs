//! One rank's end of a lane that spans hosts: the life of a call, and how it fails.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::control::{Attendant, Control};
use super::ledger::Turn;
use super::message::Topic;
use super::mpi::{self, Look, Wire};
use super::parcel::{Parcel, Scratch};
use super::roster::Roster;
use super::teams::{Team, Teams};
use crate::comm::agreement::{self, Entries};
use crate::comm::call::{Call, Counts, Kind};
use crate::comm::id::digest;
use crate::comm::shm::{Lane, Watch, peer_error};
use crate::error::ensure;
use crate::{Error, Result};

/// The largest call that the control link carries. All of it passes through rank 0.
const SMALL_BYTES: usize = 1 << 20;

/// The call that ends the forming of a group.
pub(super) const FIRST_TURN: Turn = Turn { lane: 0, sequence: 1 };

pub(in crate::comm) struct Span {
    pub(super) rank: usize,
    roster: Arc<Roster>,
    pub(super) team: Arc<Team>,
    /// The lane between the ranks of this rank's team.
    pub local: Lane,
    wire: Option<Wire>,
    attendant: Arc<Attendant>,
    /// The call in progress, or else the next one.
    turn: Turn,
    timeout: Duration,
    pub(super) parcel: Parcel,
    /// The chunks of a round, in order of their agents.
    pub(super) packed: Scratch,
    sent_bytes: u64,
    waited: Duration,
}

impl Span {
    pub(super) fn open(
        rank: usize,
        roster: Arc<Roster>,
        team: Team,
        local: Lane,
        attendant: Attendant,
        timeout: Duration,
    ) -> Result<Self> {
        let (uses_mpi, fail_locally) = (roster.without_mpi().is_none(), local.failer());
        attendant.control.ledger().on_failure(move |error| {
            fail_locally(error);
            if uses_mpi {
                mpi::note_failure();
            }
        });
        let mut span = Self {
            rank,
            roster,
            team: Arc::new(team),
            local,
            wire: None,
            attendant: Arc::new(attendant),
            turn: FIRST_TURN,
            timeout,
            parcel: Parcel::default(),
            packed: Scratch::default(),
            sent_bytes: 0,
            waited: Duration::ZERO,
        };
        span.defer_to_rank_0();
        span.call(Call::bare(Kind::Barrier), Counts::None, 0, |span| {
            if uses_mpi {
                mpi::close_at_exit(span.control());
                span.wire = Some(span.in_mpi(Wire::open)?);
            }
            Ok(())
        })?;
        span.waited = Duration::ZERO;
        Ok(span)
    }

    pub fn duplicate(&mut self) -> Result<Self> {
        self.call(Call::bare(Kind::Duplicate), Counts::None, 0, |span| {
            let wire = span.wire.as_ref().map(|wire| span.in_mpi(|look| wire.duplicate(look)));
            let Turn { lane, sequence } = span.turn;
            let mut copy = Self {
                roster: Arc::clone(&span.roster),
                team: Arc::clone(&span.team),
                wire: wire.transpose()?,
                local: span.local.duplicate()?,
                attendant: Arc::clone(&span.attendant),
                turn: Turn { lane: digest(format_args!("{lane} {sequence}")) as u64, sequence: 1 },
                parcel: Parcel::default(),
                packed: Scratch::default(),
                sent_bytes: 0,
                waited: Duration::ZERO,
                ..*span
            };
            copy.defer_to_rank_0();
            Ok(copy)
        })
    }

    /// Has rank 0, which sees every host, say who is to blame when a wait within this one times out.
    fn defer_to_rank_0(&mut self) {
        let (control, lane, timeout) = (Arc::clone(self.control()), self.turn.lane, self.timeout);
        self.local.set_judge(move || control.time_out(lane, timeout));
    }

    pub fn size(&self) -> usize {
        self.roster.members.len()
    }

    pub fn hosts(&self) -> &Teams {
        &self.roster.hosts
    }

    /// Why MPI does not carry the data, with the cure.
    pub fn without_mpi(&self) -> Option<String> {
        self.roster.without_mpi()
    }

    pub fn sent_bytes(&self) -> u64 {
        self.sent_bytes + self.local.sent_bytes()
    }

    pub fn waited(&self) -> Duration {
        self.waited
    }

    pub fn abort(&self, error: &Error) {
        self.control().fail(error);
    }

    #[cfg(feature = "cuda")]
    pub fn sentry(&self) -> crate::comm::shm::Sentry {
        self.local.sentry().with(Arc::<Control>::clone(self.control()))
    }

    fn control(&self) -> &Arc<Control> {
        &self.attendant.control
    }

    /// Runs `body`, which moves this many bytes between hosts, once every rank has made the same
    /// call. Any error fails the group first.
    pub fn call<T>(
        &mut self,
        call: Call,
        counts: Counts,
        bytes: usize,
        body: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let attempt = || {
            self.control().check(self.turn)?;
            self.agree(call, counts)?;
            // In an all-to-all, the others may have bytes to move when this rank has none.
            let moves = bytes > 0 || call.kind == Kind::AllToAll && !call.on_gpu;
            ensure!(
                self.wire.is_some() || bytes <= SMALL_BYTES,
                "{call} moves {bytes} bytes between hosts, and more than {SMALL_BYTES} need MPI, \
                 but {}",
                self.without_mpi().unwrap_or_default()
            );
            let value = body(self)?;
            if moves && self.wire.is_none() && self.rank == 0 {
                // The others' messages pass through this process, which may exit after this call.
                let turn = self.turn;
                self.control()
                    .wait(turn, self.timeout, |it| it.all_finished(turn).then_some(()))?;
            }
            Ok(value)
        };
        let value = { attempt }().map_err(|error| self.control().fail(&error))?;
        self.control().report(Topic::Reached, self.turn.lane, self.turn.finished());
        self.turn.sequence += 1;
        Ok(value)
    }

    /// Every rank tells rank 0 its call, and rank 0 compares them and lets all go on.
    fn agree(&mut self, call: Call, counts: Counts) -> Result<()> {
        let (start, control, turn) = (Instant::now(), self.control(), self.turn);
        let lists: [&[usize]; 2] = match counts {
            Counts::Shares(shares) => [shares, &[]],
            Counts::Pairs { send, receive } => [send, receive],
            Counts::None | Counts::Own(_) => [&[], &[]],
        };
        let words = call.encode().into_iter().chain(lists.concat().into_iter().map(|it| it as u64));
        let entry = words.flat_map(u64::to_le_bytes).collect();
        if self.rank == 0 {
            control.report(Topic::Reached, turn.lane, turn.entered());
            let others = (1..self.size()).map(|rank| self.receive(rank));
            let entries = Letters([Ok(entry)].into_iter().chain(others).collect::<Result<_>>()?);
            agreement::check(&entries, call, counts, turn.sequence)?;
            (1..self.size()).for_each(|rank| control.post(turn, rank, Vec::new()));
        } else {
            control.post(turn, 0, entry);
            self.receive(0)?;
        }
        self.waited += start.elapsed();
        Ok(())
    }

    fn receive(&self, from: usize) -> Result<Vec<u8>> {
        self.control().wait(self.turn, self.timeout, |it| it.take_mail(self.turn.lane, from))
    }

    /// Sends and receives the parcel's messages.
    pub(super) fn exchange(&mut self) -> Result<()> {
        let mut parcel = std::mem::take(&mut self.parcel);
        match &self.wire {
            Some(wire) => self.in_mpi(|look| wire.exchange(&mut parcel, look)),
            None => self.exchange_by_mail(&mut parcel),
        }?;
        self.sent_bytes += parcel.sends.iter().map(|(_, part)| part.len() as u64).sum::<u64>();
        self.parcel = parcel;
        Ok(())
    }

    fn exchange_by_mail(&self, parcel: &mut Parcel) -> Result<()> {
        for (to, part) in &parcel.sends {
            self.control().post(self.turn, *to, parcel.outgoing[part.clone()].to_vec());
        }
        for (from, part) in &parcel.receives {
            let letter = self.receive(*from)?;
            if letter.len() != part.len() {
                return Err(peer_error(format!("rank {from} sent a garbled message")));
            }
            parcel.incoming[part.clone()].copy_from_slice(&letter);
        }
        Ok(())
    }

    /// Runs a wait in MPI. MPI's own error for a lost rank names none, so the control link's is better.
    fn in_mpi<T>(&self, wait: impl FnOnce(Look) -> Result<T>) -> Result<T> {
        let mut watch = Watch::start();
        wait(&mut || self.control().look_round(self.turn, &mut watch, self.timeout))
            .map_err(|error| self.control().explain(self.turn, &error))
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        if !self.attendant.is_forked() {
            self.control().report(Topic::Left, self.turn.lane, self.turn.entered() - 1);
        }
    }
}

/// Every rank's entry, as it was sent: the call's two words, and then its lists of counts.
struct Letters(Vec<Vec<u8>>);

impl Letters {
    fn word(&self, rank: usize, index: usize) -> u64 {
        self.0[rank].as_chunks().0.get(index).map_or(u64::MAX, |&word| u64::from_le_bytes(word))
    }
}

impl Entries for Letters {
    fn ranks(&self) -> usize {
        self.0.len()
    }

    fn words(&self, rank: usize) -> [u64; 2] {
        [self.word(rank, 0), self.word(rank, 1)]
    }

    fn count(&self, rank: usize, other: usize) -> u64 {
        self.word(rank, 2 + other)
    }

    fn expected(&self, rank: usize, other: usize) -> u64 {
        self.word(rank, 2 + self.ranks() + other)
    }
}
