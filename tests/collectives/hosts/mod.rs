//! Groups on the two hosts of `scripts/two-hosts`. Their ranks are copies of this program that run
//! only the calling test. All that listens or dials does so on those hosts.

mod faults;
mod rendezvous;
mod results;

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use gradwire::comm::{Algorithm, Communicator, Config, Launcher};

use crate::config;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/two-hosts");
const IS_RANK: &str = "GRADWIRE_TEST_RANK";
/// After this, a job has hung.
const PATIENCE: Duration = Duration::from_secs(120);

const TWO_EACH: [&str; 4] = ["alpha", "alpha", "beta", "beta"];

/// In a rank, runs `body` and exits. In the test itself, does nothing.
fn as_rank(body: impl FnOnce()) {
    if std::env::var_os(IS_RANK).is_some() {
        body();
        say("done", "");
        std::process::exit(0);
    }
}

/// Tells the test something, from a rank.
fn say(word: &str, text: impl std::fmt::Display) {
    println!("\n@{word} {text}");
}

fn own_rank() -> usize {
    Launcher::detect().unwrap().unwrap().rank()
}

fn within(seconds: u64) -> Config {
    let mut config = Config::default();
    config.timeout = Duration::from_secs(seconds);
    config
}

fn join() -> Communicator {
    Communicator::from_launcher(&config(Algorithm::Auto)).unwrap().unwrap()
}

/// Dropping it removes the hosts, and ends whatever runs on them.
struct Hosts {
    holder: Child,
    handle: String,
}

impl Hosts {
    fn new() -> Self {
        let mut command = Command::new(SCRIPT);
        command.arg("hold").stdin(Stdio::piped()).stdout(Stdio::piped());
        let (mut holder, mut handle) = (command.spawn().unwrap(), String::new());
        BufReader::new(holder.stdout.take().unwrap()).read_line(&mut handle).unwrap();
        assert!(!handle.is_empty(), "scripts/two-hosts failed");
        Self { holder, handle: handle.trim().into() }
    }

    fn command(&self, words: &str) -> Command {
        let mut command = Command::new(SCRIPT);
        // A third host shares beta's network, and has a name of its own.
        if words.starts_with("on gamma ") {
            command.args(["on", "beta", "unshare", "--uts", "sh", "-c"]);
            command.arg(r#"hostname "$0" && exec "$@""#);
        }
        command.args(words.replace("on gamma ", "gamma ").split_whitespace());
        command.env("GRADWIRE_TEST_HOSTS", &self.handle).env_remove("GRADWIRE_RENDEZVOUS");
        command
    }

    fn ask(&self, words: &str) -> String {
        let output = self.command(words).output().unwrap();
        assert!(output.status.success(), "{words}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// Starts the calling test after each of these commands of the script.
    fn start(&self, commands: impl IntoIterator<Item = String>) -> Job {
        let (test, (reader, writer)) = (std::thread::current(), std::io::pipe().unwrap());
        let start = |words: String| {
            let mut command = self.command(&words);
            command.arg(std::env::current_exe().unwrap()).env(IS_RANK, "1");
            command.args([test.name().unwrap(), "--exact", "--nocapture", "--include-ignored"]);
            command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).spawn().unwrap()
        };
        let (children, (sender, lines)) =
            (commands.into_iter().map(start).collect(), mpsc::channel());
        let mut output = BufReader::new(reader).lines().map_while(Result::ok);
        std::thread::spawn(move || output.try_for_each(|line| sender.send(line)));
        Job { children, lines, unread: Vec::new() }
    }

    /// Starts a rank on each of these hosts with torchrun's variables, and then `settings`.
    fn torchrun(&self, places: &[&str], settings: &str) -> Job {
        self.start(places.iter().enumerate().map(|(rank, host)| {
            let local = places.iter().filter(|other| *other == host).count();
            format!(
                "on {host} env RANK={rank} WORLD_SIZE={} LOCAL_WORLD_SIZE={local} \
                 MASTER_ADDR=alpha MASTER_PORT=29500 {settings}",
                places.len()
            )
        }))
    }

    fn mpirun(&self, arguments: &str) -> Job {
        self.start([format!("mpirun {arguments}")])
    }

    #[track_caller]
    fn assert_nothing_is_left(&self) {
        // A launcher's daemon may end a moment after the launcher.
        for _ in 0..50 {
            if self.ask("left").is_empty() {
                return;
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        assert_eq!(self.ask("left"), "");
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        // This closes its input first.
        let _ = self.holder.wait();
    }
}

struct Job {
    children: Vec<Child>,
    lines: Receiver<String>,
    unread: Vec<String>,
}

impl Job {
    /// Waits until ranks have said `word` this many times, and returns what they added, sorted.
    #[track_caller]
    fn hear(&mut self, word: &str, times: usize) -> Vec<String> {
        let prefix = format!("@{word} ");
        while self.unread.iter().filter(|line| line.starts_with(&prefix)).count() < times {
            match self.lines.recv_timeout(PATIENCE) {
                Ok(line) => self.unread.push(line),
                Err(error) => panic!("too few ranks said {word:?}: {error}: {:?}", self.unread),
            }
        }
        let heard = self.unread.extract_if(.., |line| line.starts_with(&prefix));
        let mut texts = Vec::from_iter(heard.map(|line| line[prefix.len()..].to_owned()));
        texts.sort();
        texts
    }

    /// Waits for every process, and returns whether all succeeded.
    #[track_caller]
    fn end(&mut self) -> bool {
        let start = std::time::Instant::now();
        while self.children.iter_mut().any(|child| child.try_wait().unwrap().is_none()) {
            assert!(start.elapsed() < PATIENCE, "the job did not end");
            std::thread::sleep(Duration::from_millis(10));
        }
        self.children.iter_mut().all(|child| child.wait().unwrap().success())
    }

    /// Checks that this many ranks ran their bodies to the end, and that all went well.
    #[track_caller]
    fn finish(&mut self, ranks: usize) {
        self.hear("done", ranks);
        assert!(self.end());
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for child in &mut self.children {
            let _ = (child.kill(), child.wait());
        }
    }
}
