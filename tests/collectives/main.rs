//! The collectives, through their public interface.

mod faults;
#[cfg(all(feature = "mpi", target_os = "linux"))]
mod hosts;
mod processes;
mod resources;
mod results;

use std::time::Duration;

use gradwire::comm::{Algorithm, Communicator, Config};

const ALGORITHMS: [Algorithm; 4] =
    [Algorithm::Auto, Algorithm::Ring, Algorithm::Tree, Algorithm::OneShot];

/// Settings under which a hang fails a test in good time.
fn config(algorithm: Algorithm) -> Config {
    let mut config = Config::default();
    config.algorithm = algorithm;
    config.timeout = Duration::from_secs(60);
    config
}

/// Runs `body` on a thread for each rank, and returns the results in order of rank.
fn on_threads<R: Send>(
    size: usize,
    config: &Config,
    body: impl Fn(Communicator) -> R + Sync,
) -> Vec<R> {
    let group = Communicator::local_group(size, config).unwrap();
    std::thread::scope(|scope| {
        let threads: Vec<_> = group.into_iter().map(|comm| scope.spawn(|| body(comm))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Well-mixed bits that depend only on the two numbers.
fn noise(rank: usize, index: usize) -> u64 {
    let mixed = ((rank as u64 + 1) << 40 | index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 24
}

#[track_caller]
fn assert_mentions(error: &gradwire::Error, words: &[&str]) {
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is not in {error:?}");
    }
}
