//! The other ranks' side of the rendezvous. They try each address and port of the venue, and say
//! nothing until they see their own job's banner.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::link::Link;
use super::message::{Message, Topic};
use super::roster::{Member, Roster};
use super::venue::{VARIABLE, Venue};
use super::{ANSWER, Met, banner};
use crate::comm::shm::{Watch, peer_error, timeout_error};
use crate::sys::{host, tcp};
use crate::{Error, Result};

const POLL: Duration = Duration::from_millis(10);
/// The head start of each port over the next, so that most calls end before they trouble others.
const STAGGER: Duration = Duration::from_millis(30);
/// The least and the most time between two calls to one port. It grows with the wait.
const RETRY: [Duration; 2] = [Duration::from_millis(20), Duration::from_millis(500)];
/// How long to hold a call that gets no answer. The system's own repeats come ever more seldom.
const SILENCE: Duration = Duration::from_secs(10);

struct Attempt {
    address: SocketAddr,
    link: Option<Link>,
    next: Instant,
}

struct Caller<'a> {
    venue: &'a Venue,
    banner: Message,
    attempts: Vec<Attempt>,
    start: Instant,
    next_lookup: Instant,
    /// The latest news of the first port, or of the lookup.
    obstacle: String,
}

/// Finds rank 0, and waits until it has all the ranks.
pub(super) fn call(
    venue: &Venue,
    key: u128,
    rank: usize,
    own: &Member,
    timeout: Duration,
) -> Result<Met> {
    let (start, mut watch) = (Instant::now(), Watch::start());
    let (attempts, obstacle) = Default::default();
    let mut caller =
        Caller { venue, banner: banner(key), attempts, start, next_lookup: start, obstacle };
    let mut link = loop {
        if let Some(link) = caller.try_all() {
            break link;
        }
        if watch.tick().is_some_and(|elapsed| elapsed >= timeout) {
            return Err(caller.timed_out(timeout));
        }
        let links = caller.attempts.iter().filter_map(|attempt| attempt.link.as_ref());
        tcp::wait(links.map(Link::interest), POLL);
    };
    drop(caller);
    link.trust();
    link.send(&Message::with_text(Topic::Hello, rank, format!("{key:032x}\n{}", own.encode())));
    let roster = await_welcome(&mut link, rank, watch, timeout)?;
    let roster = Roster::decode(&roster).filter(|roster| roster.members.get(rank) == Some(own));
    let roster = roster.ok_or_else(|| peer_error("rank 0 sent a garbled list of ranks".into()))?;
    Ok(Met { roster, links: vec![Some(link)] })
}

fn await_welcome(
    link: &mut Link,
    rank: usize,
    mut watch: Watch,
    timeout: Duration,
) -> Result<String> {
    let mut asked = false;
    loop {
        match link.receive() {
            Ok(Some(message)) if message.topic == Topic::Welcome => return Ok(message.text()),
            Ok(Some(message)) if message.topic == Topic::Failure => return Err(message.error()),
            Ok(_) => tcp::wait([link.interest()].into_iter(), POLL),
            Err(_) => return Err(peer_error("rank 0 died while the others were joining".into())),
        }
        match watch.tick().and_then(|elapsed| elapsed.checked_sub(timeout)) {
            Some(over) if over > ANSWER => return Err(timeout_error(timeout, &[0], "answer")),
            Some(_) if !asked => {
                link.send(&Message::stalled(rank, timeout));
                asked = true;
            }
            _ => link.flush(),
        }
    }
}

impl Caller<'_> {
    fn try_all(&mut self) -> Option<Link> {
        let now = Instant::now();
        let retry = now + ((now - self.start) / 4).clamp(RETRY[0], RETRY[1]);
        if self.attempts.is_empty() && now >= self.next_lookup {
            // A scheduler may publish the name only once rank 0 has started.
            self.next_lookup = retry;
            match self.venue.resolve() {
                Ok(addresses) => self.plan(&addresses),
                Err(why) => self.obstacle = why,
            }
        }
        for (index, attempt) in self.attempts.iter_mut().enumerate() {
            match attempt.advance(&self.banner, now) {
                Ok(None) => {}
                Ok(found) => return found,
                Err(why) => {
                    (attempt.link, attempt.next) = (None, retry);
                    if index == 0 {
                        self.obstacle = format!("{}: {why}", attempt.address);
                    }
                }
            }
        }
        None
    }

    fn plan(&mut self, addresses: &[IpAddr]) {
        let now = Instant::now();
        for (turn, port) in (0..).zip(self.venue.ports()) {
            self.attempts.extend(addresses.iter().map(|&address| Attempt {
                address: SocketAddr::new(address, port),
                link: None,
                next: now + STAGGER * turn,
            }));
        }
        self.obstacle = "nothing answers, as when a firewall is in the way".into();
    }

    fn timed_out(&self, timeout: Duration) -> Error {
        let (host, (first, last)) = (self.venue.host(), self.venue.ports().into_inner());
        let loopback = |attempt: &Attempt| attempt.address.ip().is_loopback();
        let why = match self.attempts.first() {
            Some(attempt) if self.attempts.iter().all(loopback) => format!(
                "on {}, that is the loopback address {}, which reaches no other host",
                host::name(),
                attempt.address.ip()
            ),
            _ => self.obstacle.clone(),
        };
        peer_error(format!(
            "timed out after {timeout:?} waiting for rank 0 to open the group on {host}, at a port \
             from {first} to {last}: {why}; if rank 0 is running, set {VARIABLE} to an address of \
             its host that every host reaches"
        ))
    }
}

impl Attempt {
    /// Gives the link once rank 0 has answered on it, or says why it will not.
    fn advance(&mut self, banner: &Message, now: Instant) -> Result<Option<Link>, String> {
        if self.link.is_none() && now >= self.next {
            let link = tcp::dial(self.address).and_then(Link::new);
            self.link = Some(link.map_err(|error| error.to_string())?);
        }
        let Some(link) = &mut self.link else { return Ok(None) };
        match link.receive() {
            Ok(Some(message)) if message == *banner => Ok(self.link.take()),
            Ok(Some(_)) => Err("another job is there".into()),
            Ok(None) if link.heard.elapsed() > SILENCE => Err("no answer".into()),
            Ok(None) => Ok(None),
            Err(error) if error.raw_os_error().is_some() => Err(error.to_string()),
            Err(_) => Err("another program is there".into()),
        }
    }
}
