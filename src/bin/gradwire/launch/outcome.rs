//! How each rank ended, and which ending caused the others.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use gradwire::{Error, ErrorKind};
use signal_hook::consts::SIGKILL;

use super::{Failure, signals};

/// A failing rank's last words.
pub(super) enum Report {
    Error(Error),
    Panic(String),
    Interrupted(Failure),
}

impl Report {
    pub fn encode(&self) -> String {
        match self {
            Self::Error(error) => match error.kind() {
                ErrorKind::Input => format!("input {error}"),
                ErrorKind::Peer => format!("peer {error}"),
                _ => format!("runtime {error}"),
            },
            Self::Panic(message) => format!("panic {message}"),
            Self::Interrupted(Failure { status, message }) => format!("signal {status} {message}"),
        }
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let text = String::from_utf8_lossy(bytes);
        let (tag, message) = text.split_once(' ')?;
        let kind = match tag {
            "panic" => return Some(Self::Panic(message.into())),
            "signal" => {
                let (status, message) = message.split_once(' ')?;
                let failure = Failure { status: status.parse().ok()?, message: message.into() };
                return Some(Self::Interrupted(failure));
            }
            "input" => ErrorKind::Input,
            "peer" => ErrorKind::Peer,
            _ => ErrorKind::Runtime,
        };
        Some(Self::Error(Error::new(kind, message)))
    }
}

pub(super) enum Ending {
    Running,
    Succeeded,
    /// Its job returned an error.
    Failed(Error),
    /// A signal ended it, after a checkpoint or at once.
    Interrupted(Failure),
    /// It ended in another way, which this tells.
    Crashed(String),
}

impl Ending {
    pub fn new(status: ExitStatus, report: Option<Report>) -> Self {
        Self::Crashed(match (report, status.signal()) {
            (Some(Report::Error(error)), _) => return Self::Failed(error),
            (Some(Report::Interrupted(failure)), _) => return Self::Interrupted(failure),
            (None, _) if status.success() => return Self::Succeeded,
            (Some(Report::Panic(message)), _) if message.is_empty() => "panicked".into(),
            (Some(Report::Panic(message)), _) => message,
            (None, Some(SIGKILL)) => "was killed by SIGKILL; if the system ran out of memory, \
                                      use fewer ranks or a smaller batch"
                .into(),
            (None, Some(signal)) => format!("was killed by {}", signals::name(signal)),
            (None, None) => format!("exited with status {}", status.code().unwrap_or(1)),
        })
    }
}

/// The one failure to report, given each rank's process id and ending.
pub(super) fn root_cause(endings: &[(u32, Ending)]) -> Option<Failure> {
    let mut errors = Vec::new();
    for (rank, (pid, ending)) in endings.iter().enumerate() {
        match ending {
            Ending::Crashed(how) => {
                return Some(Failure::runtime(format!("rank {rank} (pid {pid}) {how}")));
            }
            Ending::Interrupted(failure) => return Some(failure.clone()),
            Ending::Failed(error) => errors.push((rank, error, error.to_string())),
            Ending::Running | Ending::Succeeded => {}
        }
    }
    // An abort reaches the other ranks as "rank N: " and the message.
    let is_echo = |text: &str| {
        errors.iter().any(|(rank, _, cause)| text.contains(&format!("rank {rank}: {cause}")))
    };
    let (rank, error, text) = (errors.iter())
        .min_by_key(|(_, error, text)| (is_echo(text), error.kind() == ErrorKind::Peer))?;
    let all_alike = endings.iter().all(|(_, ending)| match ending {
        Ending::Failed(other) => other.to_string() == *text,
        // Every rank reads the same input, and this one has yet to reach the fault.
        Ending::Running => error.kind() == ErrorKind::Input,
        _ => false,
    });
    let mut failure = Failure::from((*error).clone());
    if !all_alike && error.kind() != ErrorKind::Peer && !text.starts_with("rank ") {
        failure.message = format!("rank {rank}: {text}");
    }
    Some(failure)
}

#[cfg(test)]
mod tests {
    use super::*;
    use ErrorKind::{Input, Peer, Runtime};

    fn failed(kind: ErrorKind, message: &str) -> Ending {
        let words = Report::Error(Error::new(kind, message)).encode();
        Ending::new(ExitStatus::from_raw(1 << 8), Report::decode(words.as_bytes()))
    }

    fn cause<const N: usize>(endings: [Ending; N]) -> (u8, String) {
        let failure = root_cause(&Vec::from_iter((411..).zip(endings))).unwrap();
        (failure.status, failure.message)
    }

    #[test]
    fn a_crash_outranks_the_errors_that_it_causes() {
        let killed = Ending::new(ExitStatus::from_raw(SIGKILL), None);
        let (status, message) = cause([failed(Peer, "rank 1 died"), killed]);
        assert_eq!(status, 1);
        assert!(message.starts_with("rank 1 (pid 412) was killed by SIGKILL"), "{message}");
    }

    #[test]
    fn an_error_of_every_rank_names_none() {
        let bad = || failed(Input, "x.npz: empty");
        assert_eq!(cause([bad(), bad()]), (2, "x.npz: empty".into()));
        assert_eq!(cause([Ending::Running, bad()]), (2, "x.npz: empty".into()));
    }

    #[test]
    fn an_error_of_one_rank_names_it_once() {
        let expected = (1, "rank 1: disk full".to_owned());
        let echo = failed(Runtime, "saving: rank 1: disk full");
        assert_eq!(cause([echo, failed(Runtime, "disk full")]), expected);
        assert_eq!(cause([Ending::Running, failed(Runtime, "disk full")]), expected);
        assert_eq!(cause([failed(Peer, "rank 1 left"), failed(Runtime, "disk full")]), expected);
    }

    #[test]
    fn success_has_no_cause() {
        assert_eq!(root_cause(&[(411, Ending::new(ExitStatus::from_raw(0), None))]), None);
    }
}
