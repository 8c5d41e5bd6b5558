//! The collectives on GPUs' memory, through their public interface.
//!
//! The tests in `gpu` run on whatever driver is there. The others start simulators of their own.

mod checks;
mod faults;
mod gpu;
mod job;
mod links;
mod results;
mod routes;

use gradwire::comm::Algorithm;

const ALGORITHMS: [Algorithm; 3] = [Algorithm::Ring, Algorithm::Tree, Algorithm::OneShot];

#[track_caller]
fn assert_mentions(text: &impl ToString, words: &[&str]) {
    let text = text.to_string();
    for word in words {
        assert!(text.contains(word), "{word:?} is not in {text:?}");
    }
}
