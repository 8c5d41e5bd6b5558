//! Failures while running.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::{Place, column};

#[test]
fn a_loss_that_is_not_finite_stops_the_run_and_overwrites_nothing() {
    let place = Place::new();
    place.put("w.safetensors", "the old weights");
    place.put_data("nan.safetensors", f32::NAN, &[0.0, 1.0]);
    place.put_data("large.safetensors", 1e4, &[0.0, 1.0, 1.0, 0.0]);
    for ranks in [1, 3] {
        let train = format!("train --model small.toml --save w.safetensors --ranks {ranks}");
        let events = place.fails(
            &format!("{train} --data nan.safetensors"),
            1,
            &["step 1", "not finite", "nan.safetensors: sample 0"],
        );
        assert_eq!(column(&events, "step", "loss"), [0.0; 0]);
        let diverge = "--data large.safetensors --optimizer sgd --lr 1e30";
        place.fails(
            &format!("{train} {diverge} --steps 9"),
            1,
            &["the loss at step 2", "lower --lr"],
        );
        place.fails(
            &format!("{train} {diverge} --steps 1 --eval data.safetensors"),
            1,
            &["evaluation loss"],
        );
        // The last update overflows, so no loss shows it.
        let overflow = "--data large.safetensors --steps 1 --optimizer sgd --lr 1e38";
        place.fails(&format!("{train} {overflow}"), 1, &["is not finite after the last step"]);
    }
    assert_eq!(place.get("w.safetensors"), b"the old weights");
}

/// A run that would never end, once it has taken a step.
struct Endless {
    child: Child,
    ranks: Vec<Pid>,
    last_line: Option<std::thread::JoinHandle<String>>,
}

impl Endless {
    fn start(place: &Place, flags: &str) -> Self {
        let arguments =
            format!("train --model fashion --steps 1000000000 --json --save w.safetensors {flags}");
        let mut child =
            place.command(&arguments).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let start: Value = serde_json::from_str(&lines.next().unwrap()).unwrap();
        let pid = |pid: &Value| Pid::from_raw(pid.as_i64().unwrap() as i32).unwrap();
        let ranks = start["pids"].as_array().unwrap().iter().map(pid).collect();
        assert!(lines.next().unwrap().contains("\"step\""));
        Self {
            child,
            ranks,
            last_line: Some(std::thread::spawn(|| lines.last().unwrap_or_default())),
        }
    }

    /// The exit status and the last line, once every process has gone: they all hold the pipe.
    fn end_within(mut self, limit: Duration) -> (Option<i32>, String) {
        let (start, reader) = (Instant::now(), self.last_line.take().unwrap());
        while !reader.is_finished() {
            if start.elapsed() > limit {
                self.ranks.iter().for_each(|&rank| _ = kill_process(rank, Signal::KILL));
                panic!("a process was still there after {limit:?}");
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        (self.child.wait().unwrap().code(), reader.join().unwrap())
    }
}

impl Drop for Endless {
    fn drop(&mut self) {
        // It has ended already, unless the test failed.
        let _ = (self.child.kill(), self.child.wait());
    }
}

const PROMISED: Duration = Duration::from_secs(5);

#[test]
fn a_dead_rank_ends_the_others_and_is_named() {
    let place = Place::new();
    for victim in 0..3 {
        let run = Endless::start(&place, "--ranks 3");
        kill_process(run.ranks[victim], Signal::KILL).unwrap();
        let (status, last) = run.end_within(PROMISED);
        assert_eq!(status, Some(1));
        assert!(last.contains("\"error\"") && last.contains(&format!("rank {victim} ")), "{last}");
    }
    assert!(!place.path("w.safetensors").exists());
}

#[test]
fn a_stopped_rank_is_named_at_the_timeout() {
    let place = Place::new();
    let run = Endless::start(&place, "--ranks 2 --timeout 3");
    kill_process(run.ranks[1], Signal::STOP).unwrap();
    let (status, last) = run.end_within(Duration::from_secs(3) + PROMISED);
    assert!(status == Some(1) && last.contains("rank 1"), "{last}");
}

#[test]
fn time_for_which_the_whole_job_is_suspended_is_no_timeout() {
    let place = Place::new();
    let run = Endless::start(&place, "--ranks 2 --timeout 3");
    // Rank 0 is stopped while it waits for rank 1.
    for (rank, signal, pause) in [
        (1, Signal::STOP, 200),
        (0, Signal::STOP, 3500),
        (0, Signal::CONT, 200),
        (1, Signal::CONT, 200),
    ] {
        kill_process(run.ranks[rank], signal).unwrap();
        std::thread::sleep(Duration::from_millis(pause));
    }
    kill_process(Pid::from_child(&run.child), Signal::TERM).unwrap();
    assert_eq!(run.end_within(PROMISED).0, Some(143));
}

#[test]
fn killing_the_parent_leaves_no_process_behind() {
    let place = Place::new();
    let mut run = Endless::start(&place, "--ranks 3");
    run.child.kill().unwrap();
    assert_eq!(run.end_within(PROMISED).0, None);
}

#[test]
fn signals_end_the_run_with_their_status() {
    let place = Place::new();
    for (signal, expected) in [(Signal::INT, 130), (Signal::TERM, 143)] {
        for ranks in ["--ranks 1", "--ranks 2"] {
            let run = Endless::start(&place, ranks);
            kill_process(Pid::from_child(&run.child), signal).unwrap();
            let (status, last) = run.end_within(PROMISED);
            assert!(status == Some(expected) && last.contains("interrupted"), "{status:?}: {last}");
        }
    }
}

#[test]
fn a_reader_that_goes_away_ends_the_run_without_a_panic() {
    let place = Place::new();
    let mut command = place.command("train --model small.toml --steps 1000000000 --json --ranks 2");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    drop(child.stdout.take());
    let output = child.wait_with_output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && stderr.contains("standard output"), "{stderr}");
}
