//! Rank 0's side of the rendezvous: it admits its own job's ranks, and ignores all else.

use std::collections::VecDeque;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::link::Link;
use super::message::{Message, Topic};
use super::roster::{Member, Roster, describe};
use super::{Met, banner};
use crate::comm::shm::{Watch, peer_error, timeout_error};
use crate::error::ensure;
use crate::sys::{socket, tcp};
use crate::{Error, Result};

const POLL: Duration = Duration::from_millis(20);
/// How long rank 0 still answers after a failure, so that ranks on their way learn its cause.
const LINGER: Duration = Duration::from_secs(1);
/// The most callers that may be silent at once. The oldest makes room, and calls again if it is a
/// rank.
const STRANGERS: usize = 128;

struct Reception {
    listener: TcpListener,
    key: u128,
    own: Member,
    strangers: VecDeque<Link>,
    /// By rank, so the first stays empty.
    guests: Vec<Option<(Member, Link)>>,
    failure: Option<(Error, Instant)>,
}

/// Waits for every rank, and tells each who the others are. The port is free again after it.
pub(super) fn receive(
    listener: TcpListener,
    key: u128,
    own: Member,
    timeout: Duration,
) -> Result<Met> {
    let guests = Vec::from_iter((0..own.size).map(|_| None));
    let mut reception =
        Reception { listener, key, own, strangers: VecDeque::new(), guests, failure: None };
    let mut watch = Watch::start();
    loop {
        reception.greet();
        reception.hear_strangers();
        reception.hear_guests();
        if watch.tick().is_some_and(|elapsed| elapsed >= timeout) {
            reception.time_out(timeout);
        }
        match &reception.failure {
            Some((error, since)) if since.elapsed() > LINGER => return Err(error.clone()),
            None if reception.absent().is_empty() => return reception.welcome(),
            _ => reception.sleep(),
        }
    }
}

impl Reception {
    fn absent(&self) -> Vec<usize> {
        (1..self.own.size).filter(|&rank| self.guests[rank].is_none()).collect()
    }

    fn sleep(&self) {
        let guests = self.guests.iter().flatten().map(|(_, link)| link);
        let links = self.strangers.iter().chain(guests).map(Link::interest);
        tcp::wait(links.chain([(self.listener.as_fd(), false)]), POLL);
    }

    fn greet(&mut self) {
        for _ in 0..STRANGERS / 2 {
            let Ok((stream, _)) = self.listener.accept() else { return };
            let Ok(mut link) = Link::new(stream) else { continue };
            link.send(&banner(self.key));
            if self.strangers.len() == STRANGERS {
                self.strangers.pop_front();
            }
            self.strangers.push_back(link);
        }
    }

    fn hear_strangers(&mut self) {
        let password = format!("{:032x}\n", self.key);
        for mut link in std::mem::take(&mut self.strangers) {
            match link.receive() {
                Ok(None) => self.strangers.push_back(link),
                Ok(Some(hello)) if hello.topic == Topic::Hello => {
                    if let Some(line) = hello.text().strip_prefix(&password) {
                        self.admit(hello.from, line, link);
                    }
                }
                Ok(Some(_)) | Err(_) => {}
            }
        }
    }

    fn admit(&mut self, rank: usize, line: &str, mut link: Link) {
        let member = self.own.admit(rank, line).and_then(|member| {
            ensure!(
                rank != 0 && self.guests[rank].is_none(),
                "rank {rank} joined twice: give each member its own rank, and each group its own id"
            );
            Ok(member)
        });
        let refusal = match (member, &self.failure) {
            (Ok(member), None) => {
                link.trust();
                self.guests[rank] = Some((member, link));
                return;
            }
            (_, Some((error, _))) => error.clone(),
            (Err(error), None) => error,
        };
        link.send(&Message::failure(0, &refusal));
        self.fail(refusal);
    }

    fn hear_guests(&mut self) {
        for rank in 1..self.own.size {
            let Some((member, link)) = &mut self.guests[rank] else { continue };
            match link.receive() {
                Ok(Some(message)) if message.topic == Topic::Stalled => {
                    self.time_out(message.timeout());
                }
                Ok(_) => {}
                Err(_) => {
                    let who = describe(rank, member);
                    self.guests[rank] = None;
                    self.fail(peer_error(format!("{who} died while the others were joining")));
                }
            }
        }
    }

    fn time_out(&mut self, timeout: Duration) {
        let absent = self.absent();
        if let (false, Ok(address)) = (absent.is_empty(), self.listener.local_addr()) {
            let task =
                format!("join the group at port {} of {}", address.port(), self.own.host_name);
            self.fail(timeout_error(timeout, &absent, &task));
        }
    }

    fn fail(&mut self, error: Error) {
        if self.failure.is_none() {
            for (_, link) in self.guests.iter_mut().flatten() {
                link.send(&Message::failure(0, &error));
            }
            self.failure = Some((error, Instant::now()));
        }
    }

    fn welcome(self) -> Result<Met> {
        let nonce = socket::random_name()
            .map_err(|error| Error::runtime(format!("cannot name the group: {error}")))?;
        let (members, mut links): (Vec<_>, Vec<_>) =
            self.guests.into_iter().map(Option::unzip).unzip();
        let members = [self.own].into_iter().chain(members.into_iter().flatten());
        let roster = Roster::new(nonce, members.collect());
        let welcome = Message::with_text(Topic::Welcome, 0, roster.encode());
        links.iter_mut().flatten().for_each(|link| link.send(&welcome));
        Ok(Met { roster, links })
    }
}
