//! What `bench` and `doctor` share to try a collective: where it runs, and values with known sums.

use gradwire::comm::{Algorithm, Communicator, Transport};
use gradwire::tensor::Float;

pub const ALGORITHMS: [Algorithm; 3] = [Algorithm::Ring, Algorithm::Tree, Algorithm::OneShot];

/// Whether the choice of algorithm means anything. NCCL makes its own, and MPI has one schedule.
pub fn has_algorithms(comm: &Communicator) -> bool {
    comm.hosts() == 1 && !matches!(comm.route().transport, Transport::Nccl | Transport::Mpi)
}

/// Whether `--ranks` starts more ranks than there are GPUs, and no flag insists on those. The host's
/// memory can still be tried then.
#[cfg(feature = "cuda")]
pub fn lacks_gpus(group: &crate::args::Group, comm: &mut Communicator) -> gradwire::Result<bool> {
    let is_free = group.device == gradwire::train::Device::Auto
        && !matches!(group.transport, Transport::Peer | Transport::Nccl)
        && std::env::var_os("GRADWIRE_SHARE_GPU").is_none_or(|value| value != "1");
    let too_few = || gradwire::cuda::Device::count().is_ok_and(|count| count < comm.local_size());
    let mut lacks = [u32::from(is_free && group.ranks.is_some() && too_few())];
    comm.all_reduce(&mut lacks, gradwire::comm::Reduction::Max)?;
    Ok(lacks == [1])
}

/// Endless values that every type holds exactly, and whose sums `f32` does. Most of those sums need
/// rounding to a half type, so rounding on the way shows.
pub struct Pattern(Vec<f32>);

impl Pattern {
    /// A prime, so that a chunk in the wrong place does not match.
    const PERIOD: u64 = 4093;

    /// Whole numbers from 1 to 256, which differ from one rank or seed to another.
    pub fn of(rank: usize, seed: usize) -> Self {
        let value = |at: u64| {
            let key = ((seed as u64) << 32 | (rank as u64) << 16 | at).wrapping_add(1);
            let mixed = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
            ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 56) as f32 + 1.0
        };
        Self((0..Self::PERIOD).map(value).collect())
    }

    pub fn sum(ranks: usize, seed: usize) -> Self {
        let mut sum = Self::of(0, seed);
        for rank in 1..ranks {
            sum.0.iter_mut().zip(Self::of(rank, seed).0).for_each(|(sum, term)| *sum += term);
        }
        sum
    }

    pub fn values<T: Float>(&self, start: usize) -> impl Iterator<Item = T> {
        let first = start % self.0.len();
        self.0[first..].iter().chain(self.0.iter().cycle()).map(|&value| T::from_f32(value))
    }

    /// How many of `found` differ from the values from `start` on.
    pub fn wrong<T: Float>(&self, start: usize, found: &[T]) -> u64 {
        let pairs = found.iter().zip(self.values::<T>(start));
        pairs.filter(|(found, right)| found.to_f32() != right.to_f32()).count() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_place_rank_seed_or_element_shows() {
        let pattern = Pattern::of(1, 2);
        let mut values: Vec<f32> = pattern.values(5).take(10_000).collect();
        assert_eq!(pattern.wrong(5, &values), 0);
        assert!(pattern.wrong(5 + 4096, &values) > 9_900);
        assert!(Pattern::of(2, 2).wrong(5, &values) > 9_900);
        assert!(Pattern::of(1, 3).wrong(5, &values) > 9_900);
        values[9_999] = f32::NAN;
        assert_eq!(pattern.wrong(5, &values), 1);
    }
}
