//! The names of a host's GPUs, and which of them a process sees.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::{Code, Settings};

/// The same in every process, as a `DefaultHasher` has fixed keys.
pub fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Settings {
    /// The UUID of one of the host's GPUs.
    pub fn uuid(&self, physical: usize) -> [u8; 16] {
        let half = |index: u8| u128::from(digest((self.host, physical, index)));
        (half(0) << 64 | half(1)).to_be_bytes()
    }

    /// The host's numbers for the GPUs that `CUDA_VISIBLE_DEVICES` leaves, in its order. As in
    /// CUDA, the list ends at the first entry that names no GPU.
    pub fn visible(&self, list: Option<&str>) -> Result<Vec<usize>, Code> {
        let visible: Vec<_> = match list {
            Some(list) => list.split(',').map_while(|entry| self.named(entry.trim())).collect(),
            None => (0..self.gpus).collect(),
        };
        if (1..visible.len()).any(|index| visible[..index].contains(&visible[index])) {
            return Err(Code::InvalidDevice);
        }
        if visible.is_empty() { Err(Code::NoDevice) } else { Ok(visible) }
    }

    /// The GPU with a number, or the only one whose UUID starts as in `GPU-8932f937`.
    fn named(&self, entry: &str) -> Option<usize> {
        let Some(start) = entry.strip_prefix("GPU-") else {
            return entry.parse().ok().filter(|&physical| physical < self.gpus);
        };
        let start = start.replace('-', "").to_lowercase();
        let text = |physical| format!("{:032x}", u128::from_be_bytes(self.uuid(physical)));
        let mut matches = (0..self.gpus).filter(|&physical| text(physical).starts_with(&start));
        matches.next().filter(|_| matches.next().is_none())
    }
}
