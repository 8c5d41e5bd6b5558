//! Ranks that are real processes: copies of this program that run only the calling test.
//!
//! A test may run several jobs. Each copy knows its own by its description, and skips the others.

use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;
use std::{env, thread};

use gradwire::comm::{Communicator, Config, Transport, UniqueId};
use gradwire::cuda::{Device, Stream};

const JOB: &str = "GRADWIRE_TEST_JOB";
const MEMBER: &str = "GRADWIRE_TEST_MEMBER";

/// A way for GPUs to talk, which `auto` must find on the machine that it describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Peer,
    Pinned,
    Nccl,
    Copies,
}

impl Way {
    pub const ALL: [Self; 4] = [Self::Peer, Self::Pinned, Self::Nccl, Self::Copies];

    fn flags(self) -> &'static [&'static str] {
        match self {
            Self::Peer => &[],
            Self::Pinned => &["--peer", "denied"],
            Self::Nccl => &["--peer", "denied", "--nccl"],
            Self::Copies => &["--peer", "denied", "--register", "denied"],
        }
    }

    fn check(self, comm: &Communicator) {
        let (transport, what) = match self {
            Self::Peer => (Transport::Peer, "kernels over peer memory"),
            Self::Pinned => (Transport::Shm, "kernels over pinned host memory"),
            Self::Nccl => (Transport::Nccl, "NCCL"),
            Self::Copies => (Transport::Shm, "copies through the host"),
        };
        let route = comm.route();
        assert_eq!(
            (route.transport, route.is_fallback),
            (transport, self != Self::Peer),
            "{route:?}"
        );
        crate::assert_mentions(&route.reason, &[what]);
    }
}

/// One rank, whose GPU is attached.
pub struct Rank {
    pub comm: Communicator,
    pub device: Device,
    pub stream: Stream,
}

impl Rank {
    pub fn attach(mut comm: Communicator) -> Self {
        let device = Device::open(comm.rank() % Device::count().unwrap()).unwrap();
        comm.attach(&device).unwrap();
        Self { comm, stream: device.stream().unwrap(), device }
    }
}

#[derive(Clone, Debug)]
pub struct Job {
    ranks: usize,
    pub config: Config,
    /// For `scripts/simulate`. None uses this process's driver.
    flags: Option<Vec<&'static str>>,
    way: Option<Way>,
    /// Words in the fault that the simulator must report, if it must.
    pub fault: Option<&'static str>,
}

impl Job {
    /// On simulated GPUs with two blocks for each collective, so that few bytes take many rounds.
    pub fn simulated(ranks: usize, flags: &[&'static str]) -> Self {
        let flags = Some([&["--multiprocessors", "16"], flags].concat());
        Self { flags, ..Self::on_this_driver(ranks) }
    }

    pub fn over(way: Way, ranks: usize, flags: &[&'static str]) -> Self {
        Self { way: Some(way), ..Self::simulated(ranks, &[way.flags(), flags].concat()) }
    }

    pub fn on_this_driver(ranks: usize) -> Self {
        let mut config = Config::default();
        config.timeout = Duration::from_secs(120);
        Self { ranks, config, flags: None, way: None, fault: None }
    }

    pub fn asking_for(mut self, transport: Transport) -> Self {
        self.config.transport = transport;
        self
    }

    /// Runs `body` on every rank.
    pub fn run(&self, body: impl FnOnce(&mut Rank)) {
        self.supervise(body, |ranks| ranks.finish(None));
    }

    /// Runs `body` on every rank, and `parent` in the process that started them.
    pub fn supervise(&self, body: impl FnOnce(&mut Rank), parent: impl FnOnce(&mut Ranks)) {
        let attached = |comm| {
            let mut rank = Rank::attach(comm);
            self.way.inspect(|way| way.check(&rank.comm));
            body(&mut rank);
        };
        self.start(attached, parent);
    }

    /// As [`Self::run`], with no GPU attached yet.
    pub fn run_bare(&self, body: impl FnOnce(Communicator)) {
        self.start(body, |ranks| ranks.finish(None));
    }

    /// Runs `body` on a thread for each rank, all in one process.
    pub fn run_on_threads(&self, body: impl Fn(Communicator) + Sync) {
        self.in_simulator(|| {
            let group = Communicator::local_group(self.ranks, &self.config).unwrap();
            thread::scope(|scope| {
                group.into_iter().for_each(|comm| drop(scope.spawn(|| body(comm))))
            });
        });
    }

    fn start(&self, body: impl FnOnce(Communicator), parent: impl FnOnce(&mut Ranks)) {
        self.in_simulator(|| {
            let Ok(member) = env::var(MEMBER) else {
                let id = UniqueId::generate().unwrap();
                let start = |rank| {
                    let mut command = Command::new(env::current_exe().unwrap());
                    self.only_this_job(&mut command).env(MEMBER, format!("{id} {rank}"));
                    command.env("GRADWIRE_SIM_GPUS", self.ranks.to_string()).spawn().unwrap()
                };
                return parent(&mut Ranks((0..self.ranks).map(start).collect()));
            };
            let (id, rank) = member.split_once(' ').unwrap();
            let (id, rank) = (id.parse().unwrap(), rank.parse().unwrap());
            body(Communicator::join(&id, rank, self.ranks, &self.config).unwrap());
        });
    }

    fn in_simulator(&self, body: impl FnOnce()) {
        match (env::var(JOB), &self.flags) {
            (Ok(job), _) if job != format!("{self:?}") => {}
            (Ok(_), _) => {
                body();
                std::process::exit(DONE);
            }
            (Err(_), None) => body(),
            (Err(_), Some(flags)) => {
                let reports = tempfile::tempdir().unwrap();
                let mut command =
                    Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts/simulate"));
                command.args(["--gpus", &self.ranks.to_string()]).args(flags);
                command.arg("--report").arg(reports.path());
                command.args([
                    "sh",
                    "-c",
                    &format!("\"$@\"; test $? = {DONE} && echo {FINISHED}"),
                    "sh",
                ]);
                let output = self.only_this_job(command.arg(env::current_exe().unwrap())).output();
                let output = output.unwrap();
                let errors = String::from_utf8_lossy(&output.stderr);
                let finished = String::from_utf8_lossy(&output.stdout).contains(FINISHED);
                let as_expected = match self.fault {
                    Some(words) => errors.contains(words),
                    None => output.status.success(),
                };
                assert!(finished && as_expected, "{self:?} failed:\n{errors}");
            }
        }
    }

    fn only_this_job<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
        command.args(["--include-ignored", "--quiet"]).env(JOB, format!("{self:?}"))
    }
}

/// The status of a copy that found its job and ran it. One that found none would give 0.
const DONE: i32 = 42;
const FINISHED: &str = "all ranks have finished";

/// The processes of one group, which are killed if the test fails.
pub struct Ranks(pub Vec<Child>);

impl Ranks {
    /// Checks that every rank but `victim` ran its body to the end.
    pub fn finish(&mut self, victim: Option<usize>) {
        for (rank, child) in self.0.iter_mut().enumerate().filter(|(rank, _)| Some(*rank) != victim)
        {
            assert_eq!(child.wait().unwrap().code(), Some(DONE), "rank {rank} failed");
        }
    }

    /// The folder of the simulator's reports.
    pub fn reports(&self) -> PathBuf {
        env::var_os("GRADWIRE_SIM_REPORT").unwrap().into()
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = (child.kill(), child.wait());
        }
    }
}
