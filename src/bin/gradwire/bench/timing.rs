//! How many runs are timed, and their median.

use std::time::{Duration, Instant};

use gradwire::Result;
use gradwire::comm::Communicator;

/// The limits on the number of runs that fill a time.
const FEWEST: u64 = 3;
pub const MOST: u64 = 10_001;

#[derive(Clone, Copy)]
pub enum Effort {
    /// Runs for about this long. A fifth as much goes first, untimed, so that pages are mapped and
    /// the processor is at speed.
    Time(Duration),
    /// This many runs, after an untimed one.
    Runs(u64),
}

impl Effort {
    pub const FULL: Self = Self::Time(Duration::from_secs(1));
    /// For each of a sweep's many rows.
    pub const BRIEF: Self = Self::Time(Duration::from_millis(100));

    /// Calls `round` for the times of some runs: one, then a warm-up, and then those that count.
    /// All ranks agree on how many.
    pub fn median_ms(
        self,
        comm: &mut Communicator,
        mut round: impl FnMut(&mut Communicator, usize) -> Result<Vec<Duration>>,
    ) -> Result<f64> {
        let mut start = Instant::now();
        let mut times = round(comm, 1)?;
        match self {
            Self::Runs(runs) => times = round(comm, runs as usize)?,
            Self::Time(time) => {
                for (budget, least) in [(time / 5, 1), (time, FEWEST)] {
                    let fit = budget.div_duration_f64(start.elapsed()) * times.len() as f64;
                    let mut runs = [(fit as u64).clamp(least, MOST)];
                    comm.broadcast(&mut runs, 0)?;
                    start = Instant::now();
                    times = round(comm, runs[0] as usize)?;
                }
            }
        }
        times.sort();
        Ok(times[times.len() / 2].as_secs_f64() * 1e3)
    }
}

pub fn by_the_clock(runs: usize, mut job: impl FnMut() -> Result<()>) -> Result<Vec<Duration>> {
    let mut times = Vec::with_capacity(runs);
    for _ in 0..runs {
        let start = Instant::now();
        job()?;
        times.push(start.elapsed());
    }
    Ok(times)
}
