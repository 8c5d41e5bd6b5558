//! Telling a live importer from one that is dying.
//!
//! An importer holds a lock on a file. A dying process loses its locks one by one, so the program
//! may learn of the death, and rightly free its memory, while that lock is still held.

use std::time::{Duration, Instant};
use std::{fs, thread};

use super::wait::GRACE;
use crate::Memory;

/// Linux's `PF_EXITING`, and where the flags lie in `stat` after the command's name.
const EXITING: u32 = 4;
const FLAGS_FIELD: usize = 6;

pub fn has_live_importer(memory: &Memory, address: u64) -> bool {
    let start = Instant::now();
    while memory.is_imported(address) {
        if !is_a_holder_dying() || start.elapsed() > GRACE {
            // The holder may have finished dying since the last look.
            return memory.is_imported(address);
        }
        thread::sleep(Duration::from_millis(1));
    }
    false
}

/// Whether any process that holds an importer's kind of lock has begun to exit.
fn is_a_holder_dying() -> bool {
    fs::read_to_string("/proc/locks").unwrap_or_default().lines().any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        matches!(fields[..], [_, "FLOCK", _, "READ", process, ..] if is_dying(process))
    })
}

fn is_dying(process: &str) -> bool {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).unwrap_or_default();
    let flags =
        stat.rsplit_once(')').and_then(|(_, rest)| rest.split_whitespace().nth(FLAGS_FIELD));
    flags.and_then(|flags| flags.parse::<u32>().ok()).is_some_and(|flags| flags & EXITING != 0)
}
