//! Sums in the host's memory: the communicator's own buffers, and ordinary ones.

use std::ops::DerefMut;
use std::time::Duration;

use gradwire::comm::{Communicator, Reduction};
use gradwire::tensor::Float;
use gradwire::{Cpu, Result};

use super::{Buffer, Place};
use crate::bench::timing::by_the_clock;
use crate::trial::Pattern;

pub struct Host;

impl Place for Host {
    fn gpu(&self) -> Option<&str> {
        None
    }

    fn room(&self, comm: &Communicator) -> Result<u64> {
        Ok(Cpu::free_memory().unwrap_or(u64::MAX) / (2 * comm.local_size() as u64))
    }

    fn buffers<T: Float>(
        &self,
        comm: &mut Communicator,
        len: usize,
    ) -> Result<Vec<Box<dyn Buffer>>> {
        Ok(vec![Box::new(comm.alloc::<T>(len)?), Box::new(vec![T::zeroed(); len])])
    }
}

impl<T: Float, B: DerefMut<Target = [T]>> Buffer for B {
    fn time(&mut self, comm: &mut Communicator, len: usize, runs: usize) -> Result<Vec<Duration>> {
        by_the_clock(runs, || comm.all_reduce(&mut self[..len], Reduction::Sum))
    }

    fn wrong(
        &mut self,
        comm: &mut Communicator,
        len: usize,
        terms: &Pattern,
        sums: &Pattern,
    ) -> Result<u64> {
        let data = &mut self[..len];
        data.iter_mut().zip(terms.values(0)).for_each(|(to, term)| *to = term);
        comm.all_reduce(data, Reduction::Sum)?;
        let wrong = sums.wrong(0, data);
        data.fill(T::zeroed());
        Ok(wrong)
    }
}
