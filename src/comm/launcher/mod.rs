//! What torchrun, mpirun and srun tell the processes that they start.

mod slurm;

use std::net::IpAddr;

use super::MAX_RANKS;
use super::hosts::VARIABLE;
use super::id::digest;
use crate::error::ensure;
use crate::{Error, Result};

/// The launcher that started this process, as its environment variables describe it.
///
/// [`Communicator::from_launcher`](super::Communicator::from_launcher) joins its group.
#[derive(Clone, Debug)]
pub struct Launcher {
    name: &'static str,
    rank: usize,
    size: usize,
    /// The same for all the ranks of this job, and for no other job that runs now.
    pub(super) job: u128,
    /// Whether the launcher says that all ranks are on this host.
    pub(super) one_host: bool,
    /// Rank 0's host, if the launcher names it.
    pub(super) first_host: Option<String>,
    /// Whether MPI can start, with these ranks as its own.
    pub(super) starts_mpi: bool,
}

impl Launcher {
    /// Reads the environment, and waits for nobody. Gives `None` if no launcher started this
    /// process, and an error if one's variables make no sense.
    pub fn detect() -> Result<Option<Self>> {
        Variables(&|name| std::env::var(name).ok()).launcher()
    }

    /// `torchrun`, `mpirun` or `srun`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks on all hosts together.
    pub fn size(&self) -> usize {
        self.size
    }
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    /// Launchers nest, and the innermost counts: srun often starts torchrun, or mpirun's daemons.
    fn launcher(&self) -> Result<Option<Launcher>> {
        let has = |name| self.text(name).is_some();
        // Some schedulers and scripts set torchrun's variables without it.
        let like_torchrun = has("RANK") && has("WORLD_SIZE");
        if like_torchrun && has("TORCHELASTIC_RUN_ID") {
            self.torchrun().map(Some)
        } else if has("OMPI_COMM_WORLD_SIZE") {
            self.mpirun().map(Some)
        } else if like_torchrun {
            self.torchrun().map(Some)
        } else if has("SLURM_STEP_NUM_TASKS") && !self.is_typed_at_srun() {
            // Not SLURM_NTASKS, which a batch script that runs one process has too.
            self.srun().map(Some)
        } else {
            Ok(None)
        }
    }

    /// Whether this process came from the shell of `srun --pty bash`, whose other tasks only idle.
    fn is_typed_at_srun(&self) -> bool {
        self.text("SLURM_PTY_PORT").is_some()
            && self.text("SLURM_TASK_PID") != Some(std::process::id().to_string())
    }

    fn torchrun(&self) -> Result<Launcher> {
        // Not MASTER_ADDR, which each host may spell in its own way.
        // Without torchrun itself nothing holds the port, so a scheduler's jobs may have the same.
        let is_torchrun = self.text("TORCHELASTIC_RUN_ID").is_some();
        let job = ["MASTER_PORT", if is_torchrun { "TORCHELASTIC_RUN_ID" } else { "SLURM_JOB_ID" }];
        let launcher = self.basics("torchrun", "RANK", "WORLD_SIZE", &job)?;
        let first_host = self.text("MASTER_ADDR");
        let one_host = match self.number("LOCAL_WORLD_SIZE")? {
            Some(local) => local >= launcher.size,
            // The guess below is wrong where only rank 0 calls itself localhost.
            None if self.text(VARIABLE).is_some() => false,
            None => first_host.as_deref().is_some_and(|host| {
                host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
            }),
        };
        Ok(Launcher { one_host, first_host, ..launcher })
    }

    fn mpirun(&self) -> Result<Launcher> {
        // Open MPI 4's job ids have only 16 bits that vary, but the last of these is random.
        let job =
            ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"];
        let launcher =
            self.basics("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", &job)?;
        let local = self.number("OMPI_COMM_WORLD_LOCAL_SIZE")?;
        Ok(Launcher {
            one_host: local.is_none_or(|local| local >= launcher.size),
            first_host: self.text("MASTER_ADDR"),
            starts_mpi: self.text("PMIX_RANK").is_some(),
            ..launcher
        })
    }

    fn srun(&self) -> Result<Launcher> {
        let job = ["SLURM_JOB_ID", "SLURM_STEP_ID"];
        let launcher = self.basics("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", &job)?;
        let parse = |list: String| {
            slurm::first_host(&list).ok_or_else(|| {
                Error::input(format!(
                    "SLURM_STEP_NODELIST is {list:?}, which is not a list of hosts like node[1-4]"
                ))
            })
        };
        let (first_host, more) = self.text("SLURM_STEP_NODELIST").map(parse).transpose()?.unzip();
        let nodes = self.number("SLURM_STEP_NUM_NODES")?.unwrap_or(1);
        Ok(Launcher {
            one_host: !more.unwrap_or(nodes > 1),
            first_host,
            starts_mpi: self.text("PMIX_RANK").is_some(),
            ..launcher
        })
    }

    /// What every launcher gives, from the variables with these names.
    fn basics(
        &self,
        name: &'static str,
        rank_variable: &str,
        size_variable: &str,
        job: &[&str],
    ) -> Result<Launcher> {
        let (Some(rank), Some(size)) = (self.number(rank_variable)?, self.number(size_variable)?)
        else {
            return Err(Error::input(format!(
                "{size_variable} is set, as under {name}, but {rank_variable} is not: set both or \
                 neither"
            )));
        };
        ensure!(
            (1..=MAX_RANKS).contains(&size),
            "{size_variable} is {size}, but a group has 1 to {MAX_RANKS} ranks"
        );
        ensure!(
            rank < size,
            "{rank_variable} is {rank}, but {size_variable} is {size}: ranks count from 0"
        );
        let job =
            Vec::from_iter(job.iter().map(|variable| self.text(variable).unwrap_or_default()));
        let job = digest(format_args!("{name} {}", job.join(" ")));
        Ok(Launcher { name, rank, size, job, one_host: true, first_host: None, starts_mpi: false })
    }

    fn text(&self, name: &str) -> Option<String> {
        self.0(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    fn number(&self, name: &str) -> Result<Option<usize>> {
        let parse = |text: String| {
            text.parse().map_err(|_| {
                Error::input(format!("{name} is {text:?}: set it to a whole number, or unset it"))
            })
        };
        self.text(name).map(parse).transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TORCHRUN: &str = "RANK=3 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=1 \
                            TORCHELASTIC_RUN_ID=none";
    const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 \
                          OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=7";
    const SRUN: &str = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=6 SLURM_STEP_NODELIST=n[08-09] \
                        SLURM_JOB_ID=9 SLURM_STEP_ID=0";

    /// The first setting of a name counts.
    fn detect(settings: &[&str]) -> Result<Option<Launcher>> {
        let find = |name: &str| {
            let mut settings = settings.iter().flat_map(|some| some.split_whitespace());
            settings.find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        Variables(&find).launcher()
    }

    fn found(settings: &[&str]) -> Launcher {
        detect(settings).unwrap().unwrap()
    }

    #[test]
    fn the_innermost_launcher_counts() {
        for (settings, expected) in [
            (&[SRUN, MPIRUN, TORCHRUN][..], ("torchrun", 3, 4, false, Some("a"))),
            (&[SRUN, MPIRUN, "RANK=0 WORLD_SIZE=9"], ("mpirun", 1, 2, true, None)),
            (&[SRUN, "WORLD_SIZE=9"], ("srun", 5, 6, false, Some("n08"))),
            (&["SLURM_STEP_NODELIST=n1", SRUN], ("srun", 5, 6, true, Some("n1"))),
            (&["RANK=0 WORLD_SIZE=2 MASTER_ADDR=::1"], ("torchrun", 0, 2, true, Some("::1"))),
            (
                &["RANK=0 WORLD_SIZE=2 MASTER_ADDR=::1 GRADWIRE_RENDEZVOUS=a"],
                ("torchrun", 0, 2, false, Some("::1")),
            ),
        ] {
            let it = found(settings);
            assert_eq!(
                (it.name, it.rank, it.size, it.one_host, it.first_host.as_deref()),
                expected
            );
        }
    }

    #[test]
    fn a_batch_script_is_no_launcher() {
        assert!(detect(&["SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=9"]).unwrap().is_none());
    }

    #[test]
    fn an_interactive_shell_is_no_launcher() {
        let task = |pid: u32| format!("SLURM_PTY_PORT=4000 SLURM_TASK_PID={pid}");
        assert!(detect(&[&task(std::process::id() + 1), SRUN]).unwrap().is_none());
        assert_eq!(found(&[&task(std::process::id()), SRUN]).size, 6);
    }

    #[test]
    fn ranks_share_a_job_and_jobs_differ() {
        for (base, same, other) in [
            (TORCHRUN, "RANK=0 MASTER_ADDR=localhost", "MASTER_PORT=2"),
            (TORCHRUN, "LOCAL_WORLD_SIZE=1", "TORCHELASTIC_RUN_ID=x"),
            ("RANK=0 WORLD_SIZE=2 MASTER_PORT=1 SLURM_JOB_ID=9", "RANK=1", "SLURM_JOB_ID=10"),
            (MPIRUN, "OMPI_COMM_WORLD_RANK=0", "PMIX_NAMESPACE=8"),
            (SRUN, "SLURM_PROCID=0", "SLURM_STEP_ID=1"),
        ] {
            assert_eq!(found(&[same, base]).job, found(&[base]).job);
            assert_ne!(found(&[other, base]).job, found(&[base]).job);
        }
    }

    #[test]
    fn a_senseless_variable_is_named() {
        for (settings, words) in [
            (["RANK=-1", TORCHRUN], "RANK is \"-1\""),
            (["RANK=4", TORCHRUN], "RANK is 4, but WORLD_SIZE is 4"),
            (["WORLD_SIZE=300", TORCHRUN], "WORLD_SIZE is 300"),
            (["SLURM_PROCID=", SRUN], "SLURM_PROCID is not"),
            (["SLURM_STEP_NODELIST=n[1", SRUN], "SLURM_STEP_NODELIST is \"n[1\""),
        ] {
            let error = detect(&settings).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}
