//! The simulator's count of the bytes on each link shows each algorithm's own pattern.

use std::fs;

use gradwire::comm::Reduction;
use gradwire::tensor::bf16;
use serde_json::Value;

use crate::ALGORITHMS;
use crate::job::{Job, Rank, Ranks, Way};

/// Whole units for each of 2, 3, 4 or 8 ranks, and an even number of equal chunks for the trees.
const LEN: usize = 24 * 1024;
const BYTES: u64 = 4 * LEN as u64;

/// The data that the GPU `from` stored to each GPU in its runs of `kernel`, and then to the host.
fn stored(ranks: &Ranks, kernel: &str, from: usize) -> Vec<Vec<u64>> {
    let size = ranks.0.len();
    let files = fs::read_dir(ranks.reports()).unwrap();
    let text: String =
        files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    let records = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let runs =
        records.filter(|it| it["event"] == "run" && it["kernel"] == kernel && it["device"] == from);
    runs.map(|run| {
        let mut bytes = vec![0; size + 1];
        for link in run["links"].as_array().unwrap() {
            let to = link["gpu"].as_u64().map_or(size, |gpu| gpu as usize);
            assert!(to == size || link["loaded"] == 0, "{kernel} read from a peer");
            bytes[to] += link["stored"].as_u64().unwrap();
        }
        bytes
    })
    .collect()
}

/// Checks the one run of `kernel` on each GPU against `expected(from, to)`.
#[track_caller]
fn check(ranks: &Ranks, kernel: &str, run: usize, expected: impl Fn(usize, usize) -> u64) {
    let size = ranks.0.len();
    for from in 0..size {
        let expected: Vec<_> = (0..size).map(|to| expected(from, to)).chain([0]).collect();
        assert_eq!(stored(ranks, kernel, from)[run], expected, "{kernel} from {from} of {size}");
    }
}

/// Runs each collective, and leaves what `sent_bytes` says of each beside the simulator's reports.
fn run_each(rank: &mut Rank) {
    let Rank { comm, device, stream } = rank;
    let (mut whole, mut other) = (device.zeros::<f32>(LEN).unwrap(), device.zeros(LEN).unwrap());
    let mut halves = device.zeros::<bf16>(LEN).unwrap();
    let (share, counts) = (LEN / comm.size(), vec![LEN / comm.size(); comm.size()]);
    for algorithm in ALGORITHMS {
        comm.set_algorithm(algorithm);
        comm.on(stream).all_reduce(whole.view_mut(), Reduction::Sum).unwrap();
        comm.on(stream).all_reduce(halves.view_mut(), Reduction::Sum).unwrap();
    }
    let mut calls = comm.on(stream);
    let own = other.view_mut().slice(..share).unwrap();
    calls.reduce_scatter(whole.view(), own, &counts, Reduction::Sum).unwrap();
    calls.all_gather(other.view().slice(..share).unwrap(), whole.view_mut(), &counts).unwrap();
    calls.all_to_all(whole.view(), other.view_mut(), &counts, &counts).unwrap();
    calls.broadcast(whole.view_mut(), 1).unwrap();
    stream.synchronize().unwrap();
}

const KERNELS: [&str; 7] = [
    "all_reduce_ring",
    "all_reduce_tree",
    "all_reduce_one_shot",
    "reduce_scatter",
    "all_gather",
    "all_to_all",
    "broadcast",
];

/// Runs them, and checks that each rank's `sent_bytes` is what the simulator counted.
fn count(job: &Job, check: impl FnOnce(&Ranks)) {
    let note = |rank: usize| {
        std::path::Path::new(&std::env::var("GRADWIRE_SIM_REPORT").unwrap())
            .join(format!("{rank}.sent"))
    };
    let body = |rank: &mut Rank| {
        let before = rank.comm.sent_bytes();
        run_each(rank);
        fs::write(note(rank.comm.rank()), format!("{}\n", rank.comm.sent_bytes() - before))
            .unwrap();
    };
    job.supervise(body, |ranks| {
        ranks.finish(None);
        for from in 0..ranks.0.len() {
            let runs = KERNELS.iter().flat_map(|kernel| stored(ranks, kernel, from));
            let counted: u64 = runs.flatten().sum();
            assert_eq!(fs::read_to_string(note(from)).unwrap(), format!("{counted}\n"), "{from}");
        }
        check(ranks);
    });
}

#[test]
fn each_algorithm_has_its_own_pattern() {
    for size in [2, 3, 4, 8] {
        count(&Job::over(Way::Peer, size, &[]), |ranks| {
            let n = size as u64;
            let to_next =
                |bytes: u64| move |from, to| if to == (from + 1) % size { bytes } else { 0 };
            let to_all = |bytes: u64| move |from, to| if to != from { bytes } else { 0 };
            check(ranks, "all_reduce_ring", 0, to_next(BYTES * 2 * (n - 1) / n));
            check(ranks, "all_reduce_one_shot", 0, to_all(BYTES));
            check(ranks, "reduce_scatter", 0, to_next(BYTES * (n - 1) / n));
            check(ranks, "all_gather", 0, to_next(BYTES * (n - 1) / n));
            check(ranks, "all_to_all", 0, to_all(BYTES / n));
            // The chain from rank 1 ends at rank 0.
            check(ranks, "broadcast", 0, |from, to| to_next(BYTES)(from, to) * from.min(1) as u64);

            // Half of the array crosses each edge of each tree, once each way.
            let is_edge = |a: usize, b: usize| a != b && (a.max(b) - 1) / 2 == a.min(b);
            let trees =
                |a, b| u64::from(is_edge(a, b)) + u64::from(is_edge(size - 1 - a, size - 1 - b));
            check(ranks, "all_reduce_tree", 0, |from, to| trees(from, to) * BYTES / 2);
            let sent = |from| stored(ranks, "all_reduce_tree", from)[0].iter().sum::<u64>();
            assert!((0..size).all(|from| sent(from) <= 2 * BYTES));

            // In bf16, partial sums travel as f32: all hops of the first half but its first.
            let (narrow, wide) = (BYTES / 2 / n, BYTES / n);
            check(ranks, "all_reduce_ring", 1, to_next(n * narrow + (n - 2) * wide));
            check(ranks, "all_reduce_one_shot", 1, to_all(BYTES / 2));
        });
    }
}

#[test]
fn staging_touches_only_the_host() {
    count(&Job::over(Way::Pinned, 3, &[]), |ranks| {
        for from in 0..3 {
            assert_eq!(stored(ranks, "all_reduce_ring", from)[0], [0, 0, 0, BYTES * 4 / 3]);
        }
    });
}
