//! One clock for all ranks, which may be on hosts whose own clocks have nothing in common.

use std::time::{Duration, Instant};

use crate::Result;
use crate::comm::{Communicator, gather};

/// Some are likely to be undisturbed.
const ROUNDS: usize = 8;

/// The moment that rank 0 gives as `origin`, by this rank's clock. Every rank calls this.
///
/// No rank leaves a collective before another has entered it. Each round so bounds the difference
/// between two clocks from both sides, and the result is off by less than the fastest round takes.
pub(super) fn common_origin(comm: &mut Communicator, origin: Instant) -> Result<Instant> {
    let now = || origin.elapsed().as_nanos() as i64;
    let (mut least, mut most, mut before) = (i64::MIN, i64::MAX, None);
    let mut left = 0;
    for _ in 0..ROUNDS {
        let entered = now();
        let [first_entered, first_left_before] = gather(comm, [entered, left])?[0];
        left = now();
        least = least.max(first_entered - left);
        if let Some(entered_before) = before.replace(entered) {
            most = most.min(first_left_before - entered_before);
        }
    }
    let ahead = if comm.rank() == 0 { 0 } else { least.midpoint(most) };
    let shift = Duration::from_nanos(ahead.unsigned_abs());
    Ok(if ahead > 0 { origin.checked_sub(shift) } else { origin.checked_add(shift) }
        .unwrap_or(origin))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::comm::Config;

    #[test]
    fn ranks_whose_origins_differ_get_rank_0s() {
        let (start, group) =
            (Instant::now(), Communicator::local_group(3, &Config::default()).unwrap());
        let origins = [100, 0, 300].map(|seconds| start - Duration::from_secs(seconds));
        std::thread::scope(|scope| {
            for (mut comm, origin) in group.into_iter().zip(origins) {
                scope.spawn(move || {
                    let found = common_origin(&mut comm, origin).unwrap();
                    assert!(found.max(origins[0]) - found.min(origins[0]) <= start.elapsed());
                });
            }
        });
    }
}
