//! The name by which the ranks of a group find each other.

use std::fmt;
use std::str::FromStr;

use super::hosts::Venue;
use crate::error::ensure;
use crate::{Error, Result, sys};

/// The name of one group. One process generates it, and passes its text to the others.
///
/// ```
/// use gradwire::comm::UniqueId;
///
/// let id = UniqueId::generate()?;
/// assert_eq!(id.to_string().parse::<UniqueId>()?, id);
/// # Ok::<(), gradwire::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct UniqueId {
    pub(super) key: u128,
    /// Where rank 0 listens, if the ranks may be on several hosts.
    pub(super) venue: Option<Venue>,
}

impl UniqueId {
    /// Makes a random id for a group on one host, which opens no port. Use each for one group.
    pub fn generate() -> Result<Self> {
        sys::socket::random_name()
            .map(Self::local)
            .map_err(|error| Error::runtime(format!("cannot generate a group id: {error}")))
    }

    /// Makes a random id for a group on any hosts. It holds this host's addresses, so rank 0 must
    /// run here, unless `GRADWIRE_RENDEZVOUS` names rank 0's host.
    pub fn generate_for_hosts() -> Result<Self> {
        let venue = Venue::from_environment()?.map_or_else(Venue::here, Ok)?;
        Ok(Self { venue: Some(venue), ..Self::generate()? })
    }

    pub(super) fn local(key: u128) -> Self {
        Self { key, venue: None }
    }
}

/// A key that depends only on the text, in every version. It is FNV-1a, and hides nothing.
pub(super) fn digest(text: fmt::Arguments) -> u128 {
    const START: u128 = 0x6c62_272e_07bb_0142_62b8_2175_6295_c58d;
    const PRIME: u128 = (1 << 88) + 0x13b;
    text.to_string().bytes().fold(START, |hash, byte| (hash ^ u128::from(byte)).wrapping_mul(PRIME))
}

impl fmt::Display for UniqueId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:032x}", self.key)?;
        self.venue.as_ref().map_or(Ok(()), |venue| write!(formatter, "@{venue}"))
    }
}

impl FromStr for UniqueId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (digits, venue) = match text.trim().split_once('@') {
            Some((digits, venue)) => (digits, Some(Venue::parse(venue))),
            None => (text.trim(), None),
        };
        ensure!(
            digits.len() == 32
                && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
                && venue != Some(None),
            "{text:?} is not a group id: pass the 32 hexadecimal digits that `UniqueId` prints, \
             and all that follows them"
        );
        let key = u128::from_str_radix(digits, 16);
        Ok(Self {
            key: key.map_err(|error| Error::input(error.to_string()))?,
            venue: venue.flatten(),
        })
    }
}
