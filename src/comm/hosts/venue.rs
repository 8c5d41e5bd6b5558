//! Where the ranks of several hosts meet: rank 0's host, and a short range of ports.

use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, ToSocketAddrs};
use std::ops::RangeInclusive;

use crate::sys::{host, tcp};
use crate::{Error, Result};

pub(in crate::comm) const VARIABLE: &str = "GRADWIRE_RENDEZVOUS";

/// Clear of the ports after 29500 that people give to torchrun, and below those that the system
/// hands out.
const FIRST_PORT: u16 = 29700;
/// How many groups can be forming on one host at once.
const PORTS: u16 = 16;
/// The most addresses of one host that are worth trying.
const ADDRESSES: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::comm) struct Venue {
    /// Names or addresses, all of one host.
    names: Vec<String>,
    first_port: u16,
}

impl Venue {
    pub fn on(host: &str) -> Self {
        Self { names: vec![host.trim_matches(['[', ']']).into()], first_port: FIRST_PORT }
    }

    /// This host, by its addresses, since its name may mean nothing or loopback elsewhere.
    pub fn here() -> Result<Self> {
        let addresses = host::addresses().map_err(|error| {
            Error::runtime(format!("cannot list this host's addresses: {error}"))
        })?;
        let names = Vec::from_iter(addresses.iter().take(ADDRESSES).map(IpAddr::to_string));
        Ok(if names.is_empty() { Self::loopback() } else { Self { names, first_port: FIRST_PORT } })
    }

    pub fn loopback() -> Self {
        Self::on(&Ipv4Addr::LOCALHOST.to_string())
    }

    pub fn from_environment() -> Result<Option<Self>> {
        let text = std::env::var_os(VARIABLE).unwrap_or_default();
        if text.is_empty() {
            return Ok(None);
        }
        text.to_str().and_then(|text| Self::parse(text.trim())).map(Some).ok_or_else(|| {
            Error::input(format!(
                "{VARIABLE} is {text:?}: set it to rank 0's host, as HOST or HOST:PORT"
            ))
        })
    }

    /// Reads `NAME[,NAME…][:PORT]`, in which an IPv6 address needs brackets unless it is all.
    pub fn parse(text: &str) -> Option<Self> {
        if text.parse::<Ipv6Addr>().is_ok() {
            return Some(Self::on(text));
        }
        let (names, first_port) = match text.rsplit_once(':') {
            Some((names, port)) if !text.ends_with(']') => (names, port.parse().ok()?),
            _ => (text, FIRST_PORT),
        };
        let name = |text: &str| match text.strip_prefix('[') {
            Some(rest) => Some(rest.strip_suffix(']')?.parse::<Ipv6Addr>().ok()?.to_string()),
            None => {
                let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
                (!text.is_empty() && text.bytes().all(plain)).then(|| text.to_owned())
            }
        };
        let names = names.split(',').map(name).collect::<Option<_>>()?;
        (first_port != 0).then_some(Self { names, first_port })
    }

    pub(super) fn ports(&self) -> RangeInclusive<u16> {
        self.first_port..=self.first_port.saturating_add(PORTS - 1)
    }

    /// Takes the first free port, which becomes the first to try.
    pub(super) fn listen(&mut self) -> Result<TcpListener> {
        let (first, last) = self.ports().into_inner();
        let only_here = self.names == Self::loopback().names;
        let mut obstacle = io::ErrorKind::AddrInUse.into();
        for port in self.ports() {
            let listener = match only_here {
                true => tcp::listen_at((Ipv4Addr::LOCALHOST, port).into()),
                false => tcp::listen(port),
            };
            match listener {
                Ok(listener) => {
                    self.first_port = port;
                    return Ok(listener);
                }
                Err(error) => obstacle = error,
            }
        }
        Err(Error::runtime(format!(
            "rank 0 cannot listen on any port from {first} to {last}: {obstacle}; choose others \
             with {VARIABLE}=HOST:PORT"
        )))
    }

    /// The host's addresses, or why it has none.
    pub(super) fn resolve(&self) -> Result<Vec<IpAddr>, String> {
        let (mut addresses, mut obstacle) = (Vec::new(), String::new());
        for name in &self.names {
            match (name.as_str(), 0).to_socket_addrs() {
                Ok(found) => addresses.extend(found.map(|address| address.ip())),
                Err(error) => obstacle = format!("{name} does not resolve ({error})"),
            }
        }
        addresses.dedup();
        addresses.truncate(ADDRESSES);
        if addresses.is_empty() { Err(obstacle) } else { Ok(addresses) }
    }

    pub(super) fn host(&self) -> String {
        let bracketed = |name: &String| match name.contains(':') {
            true => format!("[{name}]"),
            false => name.clone(),
        };
        Vec::from_iter(self.names.iter().map(bracketed)).join(",")
    }
}

impl fmt::Display for Venue {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host(), self.first_port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_read_and_printed() {
        for (text, printed) in [
            ("node-1.ib", "node-1.ib:29700"),
            ("10.0.0.1:65535", "10.0.0.1:65535"),
            ("fd00::1", "[fd00::1]:29700"),
            ("[fd00::1]", "[fd00::1]:29700"),
            ("10.0.0.1,[fd00::1]:7", "10.0.0.1,[fd00::1]:7"),
        ] {
            let venue = Venue::parse(text).unwrap();
            assert_eq!(venue.to_string(), printed);
            assert!(!venue.ports().is_empty());
            assert_eq!(Venue::parse(printed), Some(venue));
        }
        for text in ["", ":5", "a:", "a:0", "a:65536", "a b", "tcp://a:1", "[a]:1", "a,,b"] {
            assert_eq!(Venue::parse(text), None, "{text}");
        }
    }
}
