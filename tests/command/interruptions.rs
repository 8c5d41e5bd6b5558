//! Runs that keep checkpoints, and are signalled or killed.

use std::io::{BufRead, BufReader, Lines};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::{Value, json};

use super::checkpoints::name;
use super::{Place, column};

/// Everything that has a place or a state, and a layer large enough for a save to take a while.
const MODEL: &str = r#"
input = [1, 8, 8]
loss = "cross_entropy"
augment = [{ type = "random_crop", size = 8, padding = 1 }, { type = "random_horizontal_flip" }]
layer = [
  { type = "conv2d", out_channels = 4, kernel_size = 3, bias = false },
  { type = "batch_norm2d" },
  { type = "relu" },
  { type = "residual", body = [{ type = "conv2d", out_channels = 4, kernel_size = 1 }] },
  { type = "flatten" },
  { type = "linear", out_features = 500 },
  { type = "relu" },
  { type = "linear", out_features = 3 },
]
"#;
/// Seven steps an epoch.
const TRAIN: &str =
    "train --model model.toml --data images.safetensors --batch 5 --plan plan.json --threads 1";
const ENDLESS: &str = "--steps 1000000000 --checkpoint-every 1000000000 --checkpoint kept";

pub(super) fn place() -> Place {
    let place = Place::new();
    place.put("model.toml", MODEL);
    let plan = json!([{ "layer": "5", "sync": "shard" }, { "layer": "7", "sync": "dense" }]);
    place.put("plan.json", json!({ "plan": plan, "scatter_from": 0 }).to_string());
    let x: Vec<_> = (0..33 * 64).map(|at| (at as f32).sin()).collect();
    let y: Vec<_> = (0..33).map(|at| (at % 3) as f32).collect();
    place.put_tensors("images.safetensors", &[("x", &[33, 1, 8, 8], &x), ("y", &[33], &y)]);
    place
}

/// A run in a process group of its own, once it has started.
pub(super) struct Running {
    child: Child,
    start: Value,
    lines: Option<Lines<BufReader<ChildStdout>>>,
}

impl Running {
    pub fn start(place: &Place, flags: &str) -> Self {
        Self::of(place.command(&format!("{TRAIN} {flags}")))
    }

    pub fn of(mut command: Command) -> Self {
        command.arg("--json").stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0);
        let mut child = command.spawn().unwrap();
        let lines = Some(BufReader::new(child.stdout.take().unwrap()).lines());
        let mut run = Self { child, start: Value::Null, lines };
        run.start = run.next().unwrap();
        assert_eq!(run.start["event"], "start", "{}", run.start);
        run
    }

    fn next(&mut self) -> Option<Value> {
        serde_json::from_str(&self.lines.as_mut()?.next()?.unwrap()).ok()
    }

    pub fn wait_for_step(&mut self, step: u64) {
        while self.next().unwrap()["step"] != step {}
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn rank(&self, rank: usize) -> Pid {
        Pid::from_raw(self.start["pids"][rank].as_i64().unwrap() as i32).unwrap()
    }

    /// The exit status, and the events that had not been read.
    pub fn end(mut self) -> (Option<i32>, Vec<Value>) {
        let events = std::iter::from_fn(|| self.next()).collect();
        (self.child.wait().unwrap().code(), events)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // It has ended already, unless the test failed.
        let _ = (self.child.kill(), self.child.wait());
    }
}

const EVERY: u64 = 3;

/// Resumes and kills a run of `steps`, and counts the kills amid a checkpoint's writing. Returns
/// None if it got to its end first, as it can when this thread is kept from a core.
fn kill_and_resume(place: &Place, run: &str, steps: u64, kills: u64) -> Option<u64> {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let (mut amid_writes, mut start_up) = (0, Duration::ZERO);
    for kill in 0..kills {
        if kill % 3 == 1 {
            // One more, while the run starts or reads its checkpoint.
            let mut command = place.command(&format!("{TRAIN} {run}"));
            command.stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
            let mut child = command.spawn().unwrap();
            std::thread::sleep(start_up.mul_f64((random.next_u64() % 100) as f64 / 100.0));
            kill_process_group(Pid::from_child(&child), Signal::KILL).unwrap();
            child.wait().unwrap();
        }
        let began = Instant::now();
        let mut running = Running::start(place, run);
        // Capped, so that one slow start cannot let a later run finish.
        start_up = began.elapsed().min(Duration::from_millis(20));
        let resumed = running.start["resumed"].as_u64().unwrap_or(0);
        let step = resumed + 1 + random.next_u64() % 8;
        // A checkpoint is begun as its step is reported.
        let (step, delay) = match kill % 2 {
            0 => (step.next_multiple_of(EVERY), random.next_u64() % 1000),
            _ => (step, random.next_u64() % 5000),
        };
        if step >= steps {
            return None;
        }
        running.wait_for_step(step);
        std::thread::sleep(Duration::from_micros(delay));
        let sent = match kill % 3 {
            0 => kill_process_group(running.pid(), Signal::KILL),
            rank => kill_process(running.rank(rank as usize - 1), Signal::KILL),
        };
        let (status, events) = running.end();
        let last = column(&events, "step", "step").last().map_or(step, |&it| it as u64);
        if last == steps {
            return None;
        }
        sent.unwrap();
        assert_ne!(status, Some(0));
        amid_writes += u64::from(last.is_multiple_of(EVERY) && !place.path(&name(last)).exists());
    }
    Some(amid_writes)
}

fn killed_again_and_again(kills: u64) {
    let steps = 12 * kills + 60;
    let whole =
        format!("--ranks 2 --steps {steps} --schedule cosine --warmup 5 --eval images.safetensors");
    let run = format!(
        "{whole} --save parts --save-best parts-best --checkpoint kept --checkpoint-every {EVERY} --resume"
    );
    let attempt = |_| {
        let place = place();
        kill_and_resume(&place, &run, steps, kills).map(|amid_writes| (place, amid_writes))
    };
    let (place, amid_writes) = (0..5).find_map(attempt).expect("the run always ended first");
    let [out, warnings] = place.text(&format!("{TRAIN} {run}"));
    assert!(out.contains("resuming after") && !warnings.contains("damaged"), "{out}{warnings}");
    place.run(&format!("{TRAIN} {whole} --save whole --save-best whole-best"));
    assert!(place.get("parts") == place.get("whole"));
    assert!(place.get("parts-best") == place.get("whole-best"));
    assert_eq!(std::fs::read_dir(place.path("kept")).unwrap().count(), 3);
    assert!(kills < 20 || amid_writes > 0);
}

#[test]
fn a_run_that_is_killed_ends_with_the_same_bits() {
    killed_again_and_again(6);
}

#[test]
#[ignore = "slow"]
fn a_run_that_is_killed_twenty_times_ends_with_the_same_bits() {
    killed_again_and_again(20);
}

#[test]
fn a_signal_saves_the_step_that_the_run_has_reached() {
    type Send = fn(&Running, Signal) -> rustix::io::Result<()>;
    let launcher: Send = |run, signal| kill_process(run.pid(), signal);
    let group: Send = |run, signal| kill_process_group(run.pid(), signal);
    let one_rank: Send = |run, signal| kill_process(run.rank(1), signal);
    let (place, mut reached) = (place(), 0);
    for (ranks, send, signal, expected) in [
        (2, launcher, Signal::TERM, 143),
        (2, group, Signal::INT, 130),
        (2, one_rank, Signal::TERM, 143),
        (1, launcher, Signal::INT, 130),
    ] {
        let flags = format!("{ENDLESS} --resume --ranks {ranks} --save weights");
        let mut run = Running::start(&place, &flags);
        assert_eq!(run.start["resumed"].as_u64().unwrap_or(0), reached);
        run.wait_for_step(reached + 1);
        send(&run, signal).unwrap();
        let (status, events) = run.end();
        reached = column(&events, "step", "step").last().map_or(reached + 1, |&it| it as u64);
        assert_eq!(column(&events, "checkpoint", "step"), [reached as f64], "{events:?}");
        let message = events.last().unwrap()["message"].as_str().unwrap();
        assert!(
            status == Some(expected) && message.contains(&name(reached)),
            "{status:?}: {message}"
        );
        assert!(!place.path("weights").exists());

        if ranks == 2 {
            let finish = format!("{TRAIN} --ranks 2 --steps {reached}");
            place.run(&format!("{finish} --save whole"));
            place.run(&format!("{finish} --save parts --checkpoint kept --resume"));
            assert!(place.get("parts") == place.get("whole"));
        }
    }
}

#[test]
fn ctrl_c_saves_though_it_ends_the_reader_of_the_output() {
    let place = place();
    let mut run = Running::start(&place, ENDLESS);
    run.wait_for_step(1);
    kill_process(run.pid(), Signal::INT).unwrap();
    run.lines = None;
    assert_eq!(run.end().0, Some(130));
    assert_eq!(std::fs::read_dir(place.path("kept")).unwrap().count(), 1);
}

#[test]
fn with_a_rank_that_is_stuck_or_lost_nothing_is_saved() {
    let place = place();
    for is_lost in [false, true] {
        let mut run = Running::start(&place, &format!("{ENDLESS} --ranks 2"));
        run.wait_for_step(1);
        kill_process(run.rank(1), Signal::STOP).unwrap();
        kill_process(run.pid(), Signal::TERM).unwrap();
        // Several tries, since two signals that are read close together count as one.
        for _ in 0..20 {
            std::thread::sleep(Duration::from_millis(300));
            if run.child.try_wait().unwrap().is_none() && !is_lost {
                kill_process(run.pid(), Signal::TERM).unwrap();
            } else {
                break;
            }
        }
        if run.child.try_wait().unwrap().is_none() {
            kill_process(run.rank(1), Signal::KILL).unwrap();
        }
        let (status, events) = run.end();
        let message = events.last().unwrap()["message"].as_str().unwrap();
        let (expected, words) =
            if is_lost { (1, "rank 1") } else { (143, "interrupted by SIGTERM") };
        assert!(status == Some(expected) && message.contains(words), "{status:?}: {message}");
        assert_eq!(column(&events, "checkpoint", "step"), [0.0; 0]);
    }
}

#[test]
fn a_second_run_on_one_folder_is_refused() {
    let place = place();
    // Nobody reads it, so it soon waits, and takes no core.
    let _first = Running::start(&place, ENDLESS);
    place.fails(&format!("{TRAIN} {ENDLESS} --resume"), 2, &["kept: another run is using"]);
}
