//! The name by which the ranks of a group find each other.

use std::fmt;
use std::str::FromStr;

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
pub struct UniqueId(pub(super) u128);

impl UniqueId {
    /// Makes a random id. Use each for one group.
    pub fn generate() -> Result<Self> {
        sys::socket::random_name()
            .map(Self)
            .map_err(|error| Error::runtime(format!("cannot generate a group id: {error}")))
    }
}

impl fmt::Display for UniqueId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:032x}", self.0)
    }
}

impl FromStr for UniqueId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits = text.trim();
        ensure!(
            digits.len() == 32 && digits.bytes().all(|digit| digit.is_ascii_hexdigit()),
            "{text:?} is not a group id: pass the 32 hexadecimal digits that `UniqueId` prints"
        );
        u128::from_str_radix(digits, 16).map(Self).map_err(|error| Error::input(error.to_string()))
    }
}
