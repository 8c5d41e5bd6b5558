//! `gradwire doctor`: what this machine has, and whether every kernel and link is right on it.

mod calls;
#[cfg(feature = "cuda")]
mod gpus;
#[cfg(feature = "cuda")]
mod hopper;
mod links;
mod ranks;

use clap::Args;
use gradwire::doctor::{Case, Subject};
use gradwire::train::{Device, Precision, default_threads};
use gradwire::{Cpu, Error, ErrorKind, InstructionSet, Result};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use crate::args::Group;
use crate::launch::Failure;
use crate::output::{Output, printable};

/// One fault fails many cases, and a GPU that has faulted fails all the later ones. JSON has all.
const FAILURES_SHOWN: usize = 5;

#[derive(Args)]
#[command(after_help = "It checks the CPU and each GPU, or what --device names. Each is checked \
in every type that it has, unless --dtype is tf32 or bf16. With several ranks, it also checks each \
link between them, and each collective. On an H100 or H200 it then tries the GEMM that \
GRADWIRE_HOPPER=1 turns on, in a process of its own.")]
pub struct Doctor {
    /// Add the cases that have the sizes of real models, and send more over the links
    #[arg(long)]
    full: bool,
    /// Run only the cases whose names start so, with or without a type: conv, bf16/gemm, f32/ or hopper
    #[arg(long, value_name = "START")]
    only: Option<String>,
    /// Be the process that tries the Hopper GEMM on this GPU
    #[cfg(feature = "cuda")]
    #[arg(long, hide = true, value_name = "GPU")]
    try_hopper: Option<usize>,
    #[command(flatten)]
    group: Group,
}

pub fn run(args: &Doctor, output: Output) -> Result<(), Failure> {
    let threads = args.group.threads.unwrap_or(default_threads(1));
    #[cfg(feature = "cuda")]
    if let Some(ordinal) = args.try_hopper {
        return Ok(hopper::serve(args, ordinal, threads, output)?);
    }
    args.group.launch(|comm| {
        let links = ranks::check(args, comm)?;
        if comm.rank() > 0 {
            return Ok(());
        }
        let mut visit = Visit {
            args,
            output,
            threads,
            cases: 0,
            failed: 0,
            unchecked: Vec::new(),
            missed_gpu: false,
            #[cfg(feature = "cuda")]
            hoppers: Vec::new(),
            hopper_failed: false,
        };
        let subjects = visit.list(comm.local_size())?;
        links.into_iter().try_for_each(|links| visit.links(comm.size(), links))?;
        let of_links = visit.cases;
        for (device, subject) in subjects {
            visit.check(device, subject)?;
        }
        #[cfg(feature = "cuda")]
        for ordinal in std::mem::take(&mut visit.hoppers) {
            visit.try_hopper(ordinal)?;
        }
        visit.conclude(of_links)
    })
}

struct Visit<'a> {
    args: &'a Doctor,
    output: Output,
    threads: usize,
    cases: usize,
    failed: usize,
    /// The devices that could not be used.
    unchecked: Vec<String>,
    /// Whether one of those is there, and so should have worked.
    missed_gpu: bool,
    /// The GPUs that can run the Hopper GEMM.
    #[cfg(feature = "cuda")]
    hoppers: Vec<usize>,
    /// Whether that failed while it was off, which does not count.
    hopper_failed: bool,
}

fn is_wanted(args: &Doctor, start: &str, dtype: &str, case: &Case) -> bool {
    (args.full || !case.is_large())
        && (case.name().starts_with(start) || format!("{dtype}/{}", case.name()).starts_with(start))
}

fn verdict(subject: &str, cases: usize, failures: &[String], worst: f64) -> String {
    let mut text = match failures.len() {
        0 => format!(
            "{subject}: {cases} of {cases} right; the largest error is {:.0}% of its bound",
            worst * 100.0
        ),
        failed => format!("{subject}: {failed} of {cases} FAILED"),
    };
    text.extend(failures.iter().take(FAILURES_SHOWN).map(|failure| format!("\n  {failure}")));
    if failures.len() > FAILURES_SHOWN {
        text += "\n  and more, which --json lists";
    }
    text
}

impl Visit<'_> {
    /// Prints what the machine has, and returns what is to be checked.
    fn list(&mut self, local_ranks: usize) -> Result<Vec<(Device, Subject)>> {
        let (group, cpu) = (&self.args.group, Cpu::new(self.threads)?);
        let (version, threads) = (env!("CARGO_PKG_VERSION"), self.threads);
        let [kernels, widest] =
            [cpu.instruction_set(), InstructionSet::native()].map(|set| set.to_string());
        let with = crate::output::bf16_instructions(&cpu);
        self.output.either(
            &json!({
                "event": "start", "version": version, "cuda": cfg!(feature = "cuda"),
                "kernels": kernels, "widest_kernels": widest, "threads": threads,
                "avx512_bf16": cpu.uses_avx512_bf16(), "amx": cpu.uses_amx(),
            }),
            &format!(
                "gradwire {version}\ncpu: {kernels} kernels{with} (the processor has {widest}), \
                 threads: {threads}"
            ),
        )?;

        let mut subjects = match group.device {
            Device::Cpu => Vec::new(),
            _ => self.gpus(local_ranks)?,
        };
        if !matches!(group.device, Device::Cuda(_)) {
            if group.dtype != Precision::Tf32 {
                subjects.insert(0, (Device::Cpu, Subject::cpu_bf16(Cpu::new(threads)?)?));
            }
            if group.dtype != Precision::Bf16 {
                subjects.insert(0, (Device::Cpu, Subject::cpu(cpu)?));
            }
        }
        Ok(subjects)
    }

    /// The library's refusal tells how to build it with CUDA.
    #[cfg(not(feature = "cuda"))]
    fn gpus(&mut self, _: usize) -> Result<Vec<(Device, Subject)>> {
        if let Err(why) = Device::Cuda(0).resolve(&mut gradwire::comm::Communicator::single()) {
            self.unusable("cuda", why)?;
        }
        Ok(Vec::new())
    }

    /// Something that cannot be used ends the command only if it was asked for.
    fn unusable(&mut self, device: &str, why: Error) -> Result<()> {
        if matches!(self.args.group.device, Device::Cuda(_)) {
            return Err(why);
        }
        self.pass_over(device, &why)
    }

    fn check(&mut self, device: Device, mut subject: Subject) -> Result<()> {
        let dtype = subject.arithmetic().to_owned();
        let start = self.args.only.as_deref().unwrap_or_default();
        let mut cases = subject.cases();
        cases.retain(|case| is_wanted(self.args, start, &dtype, case));
        if cases.is_empty() {
            return Ok(());
        }

        let style = ProgressStyle::with_template("{bar:20} {pos}/{len}  {wide_msg}");
        let bar = ProgressBar::new(cases.len() as u64).with_style(style.expect("a fixed template"));
        let (mut failures, mut worst) = (Vec::new(), 0.0_f64);
        for case in &cases {
            bar.set_message(format!("{device} {dtype}/{}", case.name()));
            match subject.check(case) {
                Ok(share) => worst = worst.max(share),
                Err(error) => failures.push(error.to_string()),
            }
            bar.inc(1);
        }
        bar.finish_and_clear();
        self.tell(&device.to_string(), &dtype, cases.len(), &failures, worst)
    }

    fn tell(
        &mut self,
        device: &str,
        dtype: &str,
        cases: usize,
        failures: &[String],
        worst: f64,
    ) -> Result<()> {
        self.cases += cases;
        self.failed += failures.len();
        let text = verdict(&format!("{device} {dtype}"), cases, failures, worst);
        let line = json!({
            "event": "check", "device": device, "dtype": dtype, "cases": cases,
            "failures": failures, "worst_share_of_bound": worst,
        });
        self.output.either(&line, &printable(&text))
    }

    fn conclude(&self, of_links: usize) -> Result<()> {
        let Self { cases, failed, .. } = *self;
        if failed > 0 {
            let message = format!(
                "{failed} of {cases} cases failed, so results on this machine cannot be trusted; \
                 use a device that passed, and report this output"
            );
            return Err(Error::new(ErrorKind::Runtime, message));
        }
        let unchecked = self.unchecked.join(", ");
        if self.missed_gpu {
            let message = format!(
                "{unchecked} could not be checked, for the reason given above; cure that, or use \
                 --device to name what is to be checked"
            );
            return Err(Error::new(ErrorKind::Runtime, message));
        }
        if cases == of_links {
            let start = self.args.only.as_deref().unwrap_or_default();
            let cure = match start.starts_with("hopper") {
                true => "those need f16 or bf16, on a GPU of compute capability 9.0",
                false => "try gemm, conv, linear, activation, loss or update",
            };
            let message = format!("no case here starts with {start:?}; {cure}");
            return Err(Error::new(ErrorKind::Input, message));
        }
        let line = json!({ "event": "summary", "cases": cases, "unchecked": self.unchecked });
        let but = if self.hopper_failed { ", but for the Hopper GEMM's, which is off" } else { "" };
        match unchecked.as_str() {
            "" => self.output.either(&line, &format!("Every case passed{but}.")),
            _ => {
                let text = format!("Every case passed{but}. Not checked: {unchecked}.");
                self.output.either(&line, &text)
            }
        }
    }
}
