//! Ranks that are real processes: copies of this program that run only the calling test.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use gradwire::ErrorKind;
use gradwire::comm::{Algorithm, Communicator, Config, Reduction, UniqueId};
use rustix::process::{Pid, Signal, kill_process};

use crate::results::{Memory, back_to_back, check_all_reduce, check_the_rest};
use crate::{assert_mentions, config};

const MEMBER: &str = "GRADWIRE_TEST_MEMBER";
const READY: &str = "rank is ready";

/// The processes of one group, which are killed if the test fails.
pub struct Job(Vec<Child>);

impl Job {
    /// Starts `size` ranks that run `body`. In one of those, runs it and exits.
    pub fn start(size: usize, config: &Config, body: impl FnOnce(Communicator)) -> Self {
        if let Ok(member) = std::env::var(MEMBER) {
            let [id, rank, size] = member.split(' ').collect::<Vec<_>>().try_into().unwrap();
            let (id, rank, size) =
                (id.parse().unwrap(), rank.parse().unwrap(), size.parse().unwrap());
            body(Communicator::join(&id, rank, size, config).unwrap());
            std::process::exit(0);
        }
        let (id, test) = (UniqueId::generate().unwrap(), std::thread::current());
        let start = |rank| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args([test.name().unwrap(), "--exact", "--nocapture", "--include-ignored"]);
            command
                .env(MEMBER, format!("{id} {rank} {size}"))
                .stdout(Stdio::piped())
                .spawn()
                .unwrap()
        };
        Self((0..size).map(start).collect())
    }

    /// Waits for every rank to print [`READY`].
    fn await_ready(&mut self) {
        for child in &mut self.0 {
            let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
            assert!(lines.any(|line| line.unwrap().ends_with(READY)));
        }
    }

    /// Checks that every rank but `victim` ran its body to the end.
    pub fn finish(&mut self, victim: Option<usize>) {
        for (rank, child) in self.0.iter_mut().enumerate().filter(|(rank, _)| Some(*rank) != victim)
        {
            assert!(child.wait().unwrap().success(), "rank {rank} failed");
            let output = std::io::read_to_string(child.stdout.take().unwrap()).unwrap();
            assert!(!output.contains("test result"), "rank {rank} did not find its test");
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = (child.kill(), child.wait());
        }
    }
}

/// Reduces without pause until a call fails.
fn reduce_until_failure(comm: &mut Communicator) -> gradwire::Error {
    let mut data = comm.alloc::<f32>(2_000_000).unwrap();
    comm.barrier().unwrap();
    println!("{READY}");
    std::iter::repeat_with(|| comm.all_reduce(&mut data, Reduction::Sum))
        .find_map(Result::err)
        .unwrap()
}

#[test]
fn every_collective_is_exact_between_processes() {
    for size in [2, 3, 5, 8] {
        let mut job = Job::start(size, &config(Algorithm::Auto), |mut comm| {
            for len in [0, 1, 211, 100_003] {
                check_all_reduce::<f32>(&mut comm, Memory::Shared, len);
                check_all_reduce::<gradwire::tensor::f16>(&mut comm, Memory::Mixed, len);
                check_the_rest::<i64>(&mut comm, Memory::Mixed, len);
            }
            back_to_back(&mut comm, 2000);
        });
        job.finish(None);
    }
}

#[test]
fn two_jobs_on_one_host_keep_apart() {
    let start = || {
        Job::start(2, &config(Algorithm::Auto), |mut comm| {
            let mut pids = [0; 2];
            comm.all_gather(&[std::process::id()], &mut pids, &[1, 1]).unwrap();
            println!("{pids:?} {READY}");
            back_to_back(&mut comm, 2000);
        })
    };
    for mut job in [start(), start()] {
        let expected = format!("{:?} {READY}", [job.0[0].id(), job.0[1].id()]);
        for child in &mut job.0 {
            let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
            assert!(lines.any(|line| line.unwrap().ends_with(&expected)));
        }
        job.finish(None);
    }
}

fn killed_in_mid_call(victim: usize, algorithm: Algorithm) {
    let mut job = Job::start(5, &config(algorithm), |mut comm| {
        let error = reduce_until_failure(&mut comm);
        assert_eq!(error.kind(), ErrorKind::Peer);
        assert_mentions(&error, &[&format!("rank {victim} (pid "), "died"]);
    });
    job.await_ready();
    // It is not reaped until the end, so it also stands for a rank with a careless parent.
    job.0[victim].kill().unwrap();
    let killed = Instant::now();
    job.finish(Some(victim));
    assert!(killed.elapsed() < Duration::from_secs(5));
}

#[test]
fn a_rank_killed_in_mid_call_is_named() {
    killed_in_mid_call(3, Algorithm::Ring);
}

#[test]
fn rank_0_killed_in_mid_call_is_named() {
    killed_in_mid_call(0, Algorithm::Tree);
}

#[test]
fn a_rank_stopped_in_mid_call_is_named_at_the_timeout() {
    let mut config = config(Algorithm::Ring);
    config.timeout = Duration::from_secs(3);
    let mut job = Job::start(4, &config, |mut comm| {
        assert_mentions(&reduce_until_failure(&mut comm), &["timed out", "for rank 2 to"]);
    });
    job.await_ready();
    kill_process(Pid::from_child(&job.0[2]), Signal::STOP).unwrap();
    job.finish(Some(2));
}
