//! `gradwire bench all-reduce`: one size, or a sweep of sizes and algorithms. Every result is checked.

#[cfg(feature = "cuda")]
mod gpu;
mod host;
mod table;

use std::time::Duration;

use clap::{Args, value_parser};
use gradwire::comm::{Algorithm, Communicator, Reduction};
use gradwire::tensor::{Float, bf16};
use gradwire::train::Precision;
use gradwire::{Error, ErrorKind, Result};
use indicatif::BinaryBytes;

use super::require;
use super::timing::{self, Effort};
use crate::args::Group;
use crate::launch::Failure;
use crate::output::Output;
use crate::trial::{ALGORITHMS, Pattern, has_algorithms};
use table::{Figures, Row, Table};

/// Each size of a sweep is this many times the one before.
const FACTOR: usize = 4;

#[derive(Args)]
pub struct Sizes {
    /// Each rank's buffer, such as 4096 or 64M [default: a sweep of sizes and algorithms]
    #[arg(long, value_name = "N", value_parser = bytes)]
    bytes: Option<usize>,
    /// The sweep's first size. Each is four times the one before
    #[arg(long, value_name = "N", value_parser = bytes, default_value = "8", conflicts_with = "bytes")]
    min_bytes: usize,
    /// The sweep's limit. It stops sooner if memory is short
    #[arg(long, value_name = "N", value_parser = bytes, default_value = "128M", conflicts_with = "bytes")]
    max_bytes: usize,
    /// The calls that are timed for each figure [default: as many as fill a fixed time]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=timing::MOST))]
    runs: Option<u64>,
}

/// Where the sums are made.
trait Place {
    /// The GPU's model, or none for the CPU.
    fn gpu(&self) -> Option<&str>;
    /// The most bytes that a rank's message can have there.
    fn room(&self, comm: &Communicator) -> Result<u64>;
    /// Each kind of memory that is to be timed. This is a collective.
    fn buffers<T: Float>(
        &self,
        comm: &mut Communicator,
        len: usize,
    ) -> Result<Vec<Box<dyn Buffer>>>;
}

/// Zeros, which stay zeros however often the first `len` are summed.
trait Buffer {
    fn time(&mut self, comm: &mut Communicator, len: usize, runs: usize) -> Result<Vec<Duration>>;
    /// Sums `terms` once, and counts the results that are not `sums`.
    fn wrong(
        &mut self,
        comm: &mut Communicator,
        len: usize,
        terms: &Pattern,
        sums: &Pattern,
    ) -> Result<u64>;
}

pub fn run(sizes: &Sizes, group: &Group, output: Output) -> Result<(), Failure> {
    match group.dtype {
        Precision::Bf16 => launch::<bf16>(sizes, group, output),
        _ => launch::<f32>(sizes, group, output),
    }
}

fn launch<T: Float>(sizes: &Sizes, group: &Group, output: Output) -> Result<(), Failure> {
    sizes.check(size_of::<T>())?;
    group.launch(|comm| {
        require(comm.size() > 1, "an all-reduce needs --ranks 2 or more")?;
        #[cfg(feature = "cuda")]
        if !crate::trial::lacks_gpus(group, comm)?
            && let Some(device) = group.gpu(comm)?
        {
            return sweep::<T>(comm, &device, sizes, group.algorithm, output);
        }
        // Its refusal tells how to get a build with CUDA.
        #[cfg(not(feature = "cuda"))]
        group.device.resolve(comm)?;
        comm.check_bulk()?;
        sweep::<T>(comm, &host::Host, sizes, group.algorithm, output)
    })
}

fn sweep<T: Float>(
    comm: &mut Communicator,
    place: &impl Place,
    sizes: &Sizes,
    asked: Algorithm,
    output: Output,
) -> Result<()> {
    // No rank allocates until all have looked.
    let mut room = [place.room(comm)?];
    comm.all_reduce(&mut room, Reduction::Min)?;
    let (list, is_sweep) = (sizes.within(room[0])?, sizes.bytes.is_none());
    let largest = list[list.len() - 1];
    let mut buffers = place.buffers::<T>(comm, largest / size_of::<T>())?;

    let mut algorithms = vec![asked];
    if is_sweep && asked == Algorithm::Auto && has_algorithms(comm) {
        algorithms.extend(ALGORITHMS);
    }
    let usual = if is_sweep { Effort::BRIEF } else { Effort::FULL };
    let effort = sizes.runs.map_or(usual, Effort::Runs);
    let mut table = Table::new(comm, place.gpu(), T::DTYPE, is_sweep, output);
    table.start(is_sweep && largest <= sizes.max_bytes / FACTOR)?;

    let cases = list.iter().flat_map(|&bytes| algorithms.iter().map(move |&it| (bytes, it)));
    for (seed, (bytes, algorithm)) in cases.enumerate() {
        comm.set_algorithm(algorithm);
        let (terms, sums) = (Pattern::of(comm.rank(), seed), Pattern::sum(comm.size(), seed));
        let (len, mut figures) = (bytes / size_of::<T>(), Vec::new());
        for buffer in &mut buffers {
            let ms = effort.median_ms(comm, |comm, runs| buffer.time(comm, len, runs))?;
            let mut wrong = [buffer.wrong(comm, len, &terms, &sums)?];
            comm.all_reduce(&mut wrong, Reduction::Sum)?;
            figures.push(Figures { ms, wrong: wrong[0] });
        }
        table.add(Row { bytes, algorithm, figures })?;
    }
    // An error ends the other ranks, so rank 0 must have printed its rows by then.
    comm.barrier()?;
    table.finish()
}

impl Sizes {
    fn check(&self, width: usize) -> Result<()> {
        let (flag, first) =
            self.bytes.map_or(("--min-bytes", self.min_bytes), |bytes| ("--bytes", bytes));
        require(
            first > 0 && first.is_multiple_of(width),
            &format!("{flag} must be a multiple of {width}, above 0"),
        )?;
        require(
            self.min_bytes <= self.max_bytes,
            &format!("--max-bytes must be at least --min-bytes, which is {}", self.min_bytes),
        )
    }

    /// The sizes to time. The first must fit, and a sweep leaves half the room to others.
    fn within(&self, room: u64) -> Result<Vec<usize>> {
        let first = self.bytes.unwrap_or(self.min_bytes);
        if first as u64 > room {
            let message = format!(
                "a message of {} does not fit: there is room for {} of memory on each rank; use a \
                 smaller size",
                BinaryBytes(first as u64),
                BinaryBytes(room)
            );
            return Err(Error::new(ErrorKind::Input, message));
        }
        let limit = (self.bytes.unwrap_or(self.max_bytes) as u64).min(room / 2);
        let next = |bytes: &usize| bytes.checked_mul(FACTOR).filter(|&next| next as u64 <= limit);
        Ok(std::iter::successors(Some(first), next).collect())
    }
}

fn bytes(text: &str) -> Result<usize, &'static str> {
    let upper = text.to_ascii_uppercase();
    let suffixed = |(suffix, shift)| Some((upper.strip_suffix(suffix)?, shift));
    let (digits, shift) =
        [('K', 10), ('M', 20), ('G', 30)].into_iter().find_map(suffixed).unwrap_or((&upper, 0));
    let count = digits.parse::<usize>().ok().and_then(|count| count.checked_mul(1 << shift));
    count.ok_or("give a whole number of bytes, or one with K, M or G after it")
}

#[cfg(test)]
mod tests {
    use gradwire::comm::Config;

    use super::*;

    /// Sums rank 0's terms twice, and rank 1's never.
    struct Echo(Vec<f32>);

    impl Buffer for Echo {
        fn time(
            &mut self,
            comm: &mut Communicator,
            len: usize,
            runs: usize,
        ) -> Result<Vec<Duration>> {
            self.0.time(comm, len, runs)
        }

        fn wrong(
            &mut self,
            comm: &mut Communicator,
            len: usize,
            _: &Pattern,
            sums: &Pattern,
        ) -> Result<u64> {
            self.0.wrong(comm, len, &Pattern::of(0, 0), sums)
        }
    }

    struct Faulty;

    impl Place for Faulty {
        fn gpu(&self) -> Option<&str> {
            None
        }

        fn room(&self, _: &Communicator) -> Result<u64> {
            Ok(u64::MAX)
        }

        fn buffers<T: Float>(
            &self,
            _: &mut Communicator,
            len: usize,
        ) -> Result<Vec<Box<dyn Buffer>>> {
            Ok(vec![Box::new(vec![0.0_f32; len]), Box::new(Echo(vec![0.0; len]))])
        }
    }

    #[test]
    fn a_wrong_sum_is_a_failure() {
        let sizes = &Sizes { bytes: Some(8), min_bytes: 8, max_bytes: 8, runs: Some(1) };
        std::thread::scope(|scope| {
            for mut comm in Communicator::local_group(2, &Config::default()).unwrap() {
                scope.spawn(move || {
                    let output = Output { json: true };
                    let ended = sweep::<f32>(&mut comm, &Faulty, sizes, Algorithm::Ring, output);
                    let error = ended.unwrap_err();
                    assert_eq!(error.kind(), ErrorKind::Runtime);
                    assert!(error.to_string().contains("(ring, over shm) left 4 elements wrong"));
                });
            }
        });
    }
}
