//! Tensor maps, which the driver makes and `cp.async.bulk.tensor` reads, and their swizzles.
//!
//! NVIDIA keeps the contents of the 128 bytes to itself, so these are the simulator's own.

use bytemuck::{Pod, Zeroable};

const MAGIC: u64 = u64::from_le_bytes(*b"sim tmap");
const MOST_RANK: usize = 5;

/// A tensor in global memory, and the box in which it is copied. The first axis is contiguous.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TensorMap {
    magic: u64,
    pub(crate) address: u64,
    /// Axes beyond the rank have a size of 1, as the box has.
    pub(crate) sizes: [u64; MOST_RANK],
    /// In bytes.
    pub(crate) strides: [u64; MOST_RANK],
    pub(crate) sides: [u32; MOST_RANK],
    pub(crate) rank: u32,
    /// The bytes within which chunks are permuted. 16 means none.
    pub(crate) span: u32,
    unused: u32,
}

impl TensorMap {
    /// The bytes of a map, which must start on a multiple of [`Self::ALIGNMENT`].
    pub const BYTES: usize = size_of::<Self>();
    /// In the host's memory and in the device's.
    pub const ALIGNMENT: usize = 64;

    /// Makes the checks of `cuTensorMapEncodeTiled`. `strides` are in bytes, from the second axis on,
    /// and `span` is the swizzle's bytes, or 16 for none.
    pub fn new(
        (address, element_bytes): (u64, u32),
        sizes: &[u64],
        strides: &[u64],
        sides: &[u32],
        span: u32,
    ) -> Result<Self, String> {
        let require = |holds: bool, rule: &str| holds.then_some(()).ok_or(rule.to_owned());
        let rank = sizes.len();
        require((1..=MOST_RANK).contains(&rank), "the rank must be from 1 to 5")?;
        require(address.is_multiple_of(16), "the address must be a multiple of 16")?;
        let in_range = sizes.iter().all(|size| (1..=1 << 32).contains(size));
        require(in_range, "each size must be from 1 to 2^32")?;
        let aligned = strides.iter().all(|&stride| stride.is_multiple_of(16) && stride < 1 << 40);
        require(aligned, "each stride must be a multiple of 16, and under 2^40")?;
        let in_range = sides.iter().all(|side| (1..=256).contains(side));
        require(in_range, "each side of the box must be from 1 to 256")?;
        let row_bytes = sides[0] * element_bytes;
        require(row_bytes.is_multiple_of(16), "a row of the box must be a multiple of 16 bytes")?;
        require(span == 16 || row_bytes <= span, "a row of the box must fit within the swizzle")?;

        let (ones, rank) = ([1; MOST_RANK], rank as u32);
        let mut map = Self { magic: MAGIC, address, sizes: ones, rank, span, ..Self::zeroed() };
        (map.sides, map.strides[0]) = ([1; MOST_RANK], element_bytes.into());
        map.sizes[..sizes.len()].copy_from_slice(sizes);
        map.sides[..sizes.len()].copy_from_slice(sides);
        map.strides[1..sizes.len()].copy_from_slice(strides);
        let nests = |axis: usize| {
            map.sizes[axis] == 1
                || map.strides[axis] >= map.strides[axis - 1].saturating_mul(map.sizes[axis - 1])
        };
        require((1..sizes.len()).all(nests), "each stride must span the axis before it")?;
        Ok(map)
    }

    /// As a kernel's parameter.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        bytemuck::cast(self)
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        bytemuck::try_pod_read_unaligned(bytes).ok().filter(|map: &Self| map.magic == MAGIC)
    }
}

/// Where a chunk of 16 bytes lies in shared memory. Its place among those of a span is flipped by as
/// many bits of its address, from bit 7 up.
#[inline]
pub(crate) fn swizzled(address: u32, span: u32) -> u32 {
    address ^ (address >> 3 & (span - 16))
}
