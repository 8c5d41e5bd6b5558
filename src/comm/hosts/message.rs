//! What travels on a control link. The header and the first three kinds must never change, so
//! that any two versions can tell each other that they differ.

use std::time::Duration;

use crate::{Error, ErrorKind};

const MAGIC: u64 = u64::from_le_bytes(*b"gradwire");
const HEADER_WORDS: usize = 6;
pub(super) const HEADER_BYTES: usize = HEADER_WORDS * 8;

const ERRORS: [ErrorKind; 3] = [ErrorKind::Input, ErrorKind::Runtime, ErrorKind::Peer];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Topic {
    /// Rank 0's first words, by which a caller knows its own job's rendezvous.
    Banner,
    /// The caller's answer: the job's key, and who it is.
    Hello,
    /// The group has failed, with this error.
    Failure,
    /// Every rank has come, and the body lists them.
    Welcome,
    /// Bytes for one rank, on one lane.
    Mail,
    /// The rank has got to this stage of a lane.
    Reached,
    /// The rank has dropped a lane at this stage.
    Left,
    /// The rank's link has closed.
    Died,
    /// The rank has waited out its timeout on a lane, and asks rank 0 who is to blame.
    Stalled,
    /// The rank's process is running. Rank 0's tells how many it has had from each rank.
    Pulse,
}

impl Topic {
    const ALL: [Self; 10] = {
        use Topic::*;
        [Banner, Hello, Failure, Welcome, Mail, Reached, Left, Died, Stalled, Pulse]
    };
}

/// A field that its topic does not use is zero.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Message {
    pub topic: Topic,
    pub from: usize,
    pub to: usize,
    pub lane: u64,
    pub stage: u64,
    pub body: Vec<u8>,
}

/// The bytes are not gradwire's.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Garbled;

impl Message {
    pub fn new(topic: Topic, from: usize) -> Self {
        Self { topic, from, to: 0, lane: 0, stage: 0, body: Vec::new() }
    }

    pub fn with_text(topic: Topic, from: usize, text: String) -> Self {
        Self { body: text.into_bytes(), ..Self::new(topic, from) }
    }

    pub fn failure(from: usize, error: &Error) -> Self {
        /// As much of an error as the ranks of one host pass on.
        const LONGEST: usize = 16 << 10;
        let kind = ERRORS.iter().position(|&kind| kind == error.kind()).unwrap_or(1);
        let body =
            [kind as u8].into_iter().chain(error.to_string().bytes().take(LONGEST)).collect();
        Self { body, ..Self::new(Topic::Failure, from) }
    }

    pub fn stalled(from: usize, timeout: Duration) -> Self {
        Self::with_text(Topic::Stalled, from, timeout.as_micros().to_string())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// The error in a [`Topic::Failure`].
    pub fn error(&self) -> Error {
        let (&kind, text) = self.body.split_first().unwrap_or((&1, &[]));
        let kind = ERRORS.get(usize::from(kind)).unwrap_or(&ErrorKind::Runtime);
        Error::new(*kind, String::from_utf8_lossy(text))
    }

    /// The timeout in a [`Topic::Stalled`].
    pub fn timeout(&self) -> Duration {
        Duration::from_micros(self.text().parse().unwrap_or(0))
    }

    pub fn encode(&self, bytes: &mut impl Extend<u8>) {
        let (topic, ranks) = (self.topic as u64, self.from as u64 | (self.to as u64) << 32);
        let header = [MAGIC, topic, ranks, self.lane, self.stage, self.body.len() as u64];
        bytes.extend(header.into_iter().flat_map(u64::to_le_bytes));
        bytes.extend(self.body.iter().copied());
    }

    /// The message at the start of `bytes`, once it is whole. Its body is at most `limit` long.
    pub fn decode(bytes: &[u8], limit: usize) -> Result<Option<Self>, Garbled> {
        if bytes.iter().zip(MAGIC.to_le_bytes()).any(|(&byte, expected)| byte != expected) {
            return Err(Garbled);
        }
        let Some(header) = bytes.as_chunks().0.first_chunk::<HEADER_WORDS>() else {
            return Ok(None);
        };
        let [_, topic, ranks, lane, stage, len] = header.map(u64::from_le_bytes);
        let &topic =
            Topic::ALL.get(topic as usize).filter(|_| len <= limit as u64).ok_or(Garbled)?;
        let (from, to) = (ranks as u32 as usize, (ranks >> 32) as usize);
        let body = bytes[HEADER_BYTES..].get(..len as usize);
        Ok(body.map(|body| Self { topic, from, to, lane, stage, body: body.to_vec() }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_read_once_it_is_whole() {
        for topic in Topic::ALL {
            let message =
                Message { topic, from: 255, to: 3, lane: 9, stage: 1 << 40, body: vec![7; 5] };
            let mut bytes = Vec::new();
            message.encode(&mut bytes);
            for len in 0..bytes.len() {
                assert_eq!(Message::decode(&bytes[..len], 5), Ok(None));
            }
            assert_eq!(Message::decode(&bytes, 4), Err(Garbled));
            assert_eq!(Message::decode(&bytes, 5), Ok(Some(message)));
        }
        assert_eq!(Message::decode(b"GET /", 5), Err(Garbled));
    }
}
