//! Who is in a group, and on which host.

use std::fmt::Write;

use super::mpi;
use super::teams::Teams;
use crate::Result;
use crate::comm::id::digest;
use crate::comm::{Transport, VERSION};
use crate::error::ensure;
use crate::sys::host;

/// What a rank says of itself at the rendezvous.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Member {
    pub version: String,
    pub size: usize,
    pub pid: u32,
    /// The same for ranks that can share memory.
    pub host: u128,
    pub host_name: String,
    pub transport: String,
    /// Why it cannot use MPI, with the cure.
    pub without_mpi: Option<String>,
}

impl Member {
    pub fn this(rank: usize, size: usize, transport: Transport) -> Self {
        Self {
            version: VERSION.into(),
            size,
            pid: std::process::id(),
            host: digest(format_args!("{}", host::identity())),
            host_name: host::name().replace(char::is_control, "?"),
            transport: transport.to_string(),
            without_mpi: mpi::obstacle(rank, size, transport),
        }
    }

    /// One line. The version comes first, and always will.
    pub fn encode(&self) -> String {
        let Self { version, size, pid, host, host_name, transport, without_mpi } = self;
        let without_mpi = without_mpi.as_deref().unwrap_or("");
        format!("{version}\t{size}\t{pid}\t{host}\t{host_name}\t{transport}\t{without_mpi}")
    }

    pub fn decode(line: &str) -> Option<Self> {
        let [version, size, pid, host, host_name, transport, without_mpi] =
            Vec::from_iter(line.split('\t')).try_into().ok()?;
        Some(Self {
            version: version.into(),
            size: size.parse().ok()?,
            pid: pid.parse().ok()?,
            host: host.parse().ok()?,
            host_name: host_name.into(),
            transport: transport.into(),
            without_mpi: (!without_mpi.is_empty()).then(|| without_mpi.into()),
        })
    }

    /// Reads what `rank` says of itself, and checks it against this, which is rank 0.
    pub fn admit(&self, rank: usize, line: &str) -> Result<Self> {
        let version = line.split('\t').next().unwrap_or("");
        let other = Self::decode(line).filter(|_| version == self.version);
        let other =
            other.ok_or_else(|| crate::comm::version_error(rank, version, &self.version))?;
        ensure!(
            other.size == self.size && rank < self.size,
            "rank {rank} joined a group of {}, but rank 0 made one of {}: give every rank the \
             same size",
            other.size,
            self.size
        );
        ensure!(
            other.transport == self.transport,
            "rank {rank} asks for the transport {}, but rank 0 for {}: give every rank the same",
            other.transport,
            self.transport
        );
        Ok(other)
    }
}

/// The members by rank, and how they fall into hosts.
pub(super) struct Roster {
    /// Random, and so the start of names that no other group has.
    pub nonce: u128,
    pub members: Vec<Member>,
    pub hosts: Teams,
}

impl Roster {
    pub fn new(nonce: u128, members: Vec<Member>) -> Self {
        let hosts = Teams::by(members.iter().map(|member| member.host));
        Self { nonce, members, hosts }
    }

    pub fn encode(&self) -> String {
        self.members.iter().fold(self.nonce.to_string(), |mut text, member| {
            let _ = write!(text, "\n{}", member.encode());
            text
        })
    }

    pub fn decode(text: &str) -> Option<Self> {
        let mut lines = text.split('\n');
        let nonce = lines.next()?.parse().ok()?;
        Some(Self::new(nonce, lines.map(Member::decode).collect::<Option<_>>()?))
    }

    pub fn describe(&self, rank: usize) -> String {
        describe(rank, &self.members[rank])
    }

    /// Why the group cannot use MPI, with the cure.
    pub fn without_mpi(&self) -> Option<String> {
        let (rank, why) = (self.members.iter().enumerate())
            .find_map(|(rank, member)| Some((rank, member.without_mpi.as_ref()?)))?;
        let alike = self.members.iter().all(|member| member.without_mpi.as_ref() == Some(why));
        Some(if alike { why.clone() } else { format!("on rank {rank}, {why}") })
    }
}

pub(super) fn describe(rank: usize, member: &Member) -> String {
    format!("rank {rank} (pid {} on {})", member.pid, member.host_name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_that_differs_is_refused_with_both_sides() {
        let first = Member::this(0, 4, Transport::Auto);
        assert_eq!(first.admit(3, &first.encode()).unwrap(), first);
        for (line, words) in [
            ("9.9.9\ta later format".into(), format!("9.9.9, but rank 0 runs {VERSION}")),
            (Member { size: 5, ..first.clone() }.encode(), "of 5, but rank 0 made one of 4".into()),
            (Member::this(3, 4, Transport::Nccl).encode(), "nccl, but rank 0 for auto".into()),
        ] {
            let error = first.admit(3, &line).unwrap_err().to_string();
            assert!(error.starts_with("rank 3 ") && error.contains(&words), "{error}");
        }
    }
}
