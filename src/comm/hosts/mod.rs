//! Groups that span hosts.
//!
//! The ranks meet at rank 0 over TCP, and keep those connections as the control link: it carries
//! each call's agreement, failures and signs of life. Each host's ranks share memory. Between
//! hosts, data goes by MPI, and without MPI a little of it may go by the control link.

mod caller;
mod control;
mod forming;
mod ledger;
mod link;
mod message;
pub(super) mod mpi;
mod parcel;
mod reception;
mod roster;
mod rounds;
mod span;
mod teams;
mod venue;

use std::time::Duration;

pub(super) use forming::{Rendezvous, join};
pub(super) use span::Span;
pub(super) use venue::{VARIABLE, Venue};

use self::link::Link;
use self::message::{Message, Topic};
use self::roster::Roster;
use super::id::digest;

/// How long rank 0 gets to say who is to blame, before it is blamed itself.
const ANSWER: Duration = Duration::from_secs(1);

/// What a rendezvous leaves a rank with.
struct Met {
    roster: Roster,
    /// By the rank at the other end.
    links: Vec<Option<Link>>,
}

/// Tells a job's rendezvous from others, without giving its key to whoever calls.
fn banner(key: u128) -> Message {
    let mark = (digest(format_args!("{key} banner")) >> 64) as u64;
    Message::with_text(Topic::Banner, 0, mark.to_string())
}
