//! Counter-based random numbers: a value depends on its key and index alone, so any rank or thread
//! can draw any part of a sequence. Seeded runs repeat only while these formulas stay as they are.

/// One endless sequence of random numbers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Random {
    key: u64,
}

impl Random {
    /// The sequence for one purpose, such as a tensor's name, under one seed.
    pub fn new(seed: u64, purpose: &str) -> Self {
        purpose.bytes().fold(Self { key: 0 }.fork(seed), |random, byte| random.fork(byte.into()))
    }

    /// An independent sequence for each `branch`, such as an epoch or a sample.
    pub fn fork(self, branch: u64) -> Self {
        Self { key: self.bits(branch) }
    }

    /// The 64 bits at `index`: SplitMix64's output function.
    #[inline]
    pub fn bits(self, index: u64) -> u64 {
        let z = self.key.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    /// The value at `index`, uniform in `[0, 1)`.
    #[inline]
    pub fn unit(self, index: u64) -> f32 {
        (self.bits(index) >> 40) as u32 as f32 / (1 << 24) as f32
    }

    /// The value at `index`, uniform in `0..bound`.
    #[inline]
    pub fn below(self, index: u64, bound: usize) -> usize {
        ((u128::from(self.bits(index)) * bound as u128) >> 64) as usize
    }
}
