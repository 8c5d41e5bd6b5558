//! Trying the GEMM for compute capability 9.0, which is off unless it is asked for.
//!
//! A kernel that faults ends its process's use of the GPU, and one that hangs can be stopped only by
//! ending that process. So the cases run last, in a child that tells of each as it ends.

use std::io::{self, BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, thread};

use gradwire::doctor::Subject;
use gradwire::train::{Device, Precision};
use gradwire::{Cpu, Error, ErrorKind, Result, cuda};
use serde_json::{Value, json};

use super::{Doctor, Visit, is_wanted};
use crate::output::{Output, printable};

/// How `--only` names these cases, before their type.
const PREFIX: &str = "hopper/";
/// How long a case may take, unless `--timeout` says. The largest needs seconds, for its reference.
const PATIENCE: Duration = Duration::from_secs(120);

/// What the child has told.
#[derive(Default)]
struct Tried {
    cases: usize,
    failures: Vec<String>,
    worst: f64,
    /// Why it could not start, such as a build without the kernel.
    refusal: Option<String>,
}

/// What `--only` asks of these cases, and whether it names them alone.
fn start(args: &Doctor) -> (&str, bool) {
    let only = args.only.as_deref().unwrap_or_default();
    match only.strip_prefix(PREFIX) {
        Some(rest) => (rest, true),
        None if only == "hopper" => ("", true),
        None => (only, false),
    }
}

/// The child's whole work. It ends if its standard input closes, so it cannot outlive its parent.
pub(super) fn serve(args: &Doctor, ordinal: usize, threads: usize, output: Output) -> Result<()> {
    thread::spawn(|| {
        let _ = io::stdin().read_to_end(&mut Vec::new());
        signal_hook::low_level::exit(1)
    });
    let device = cuda::Device::open(ordinal)?;
    let dtypes: &[&str] = match args.group.dtype {
        Precision::F32 => &["f16", "bf16"],
        Precision::Bf16 => &["bf16"],
        _ => &[],
    };
    for dtype in dtypes {
        let mut subject = match Subject::hopper(&device, dtype, Cpu::new(threads)?) {
            Ok(subject) => subject,
            Err(why) if why.kind() == ErrorKind::Input => {
                return output.line(&json!({ "refusal": why.to_string() }).to_string());
            }
            Err(why) => return Err(why),
        };
        for case in subject.cases().iter().filter(|it| is_wanted(args, start(args).0, dtype, it)) {
            output.line(&json!({ "begun": format!("{dtype}/{}", case.name()) }).to_string())?;
            let line = match subject.check(case) {
                Ok(share) => json!({ "share": share }),
                Err(why) => json!({ "failure": format!("{dtype}/{why}") }),
            };
            output.line(&line.to_string())?;
        }
    }
    Ok(())
}

impl Visit<'_> {
    /// A failure counts only if the kernel is turned on here, or `--only` names it. Where it is
    /// turned off, only that tries it.
    pub(super) fn try_hopper(&mut self, ordinal: usize) -> Result<()> {
        let is_named = start(self.args).1;
        let is_set_to = |value| env::var("GRADWIRE_HOPPER").is_ok_and(|it| it.trim() == value);
        if !is_named && is_set_to("0") {
            return Ok(());
        }
        let counts = is_named || is_set_to("1");
        let device = Device::Cuda(ordinal).to_string();
        let patience = self.args.group.timeout.unwrap_or(PATIENCE);
        let tried = self.spawn(ordinal).and_then(|child| follow(child, patience));
        let Tried { cases, failures, worst, refusal } = tried.unwrap_or_else(|error| Tried {
            refusal: Some(format!("cannot run a process for it: {error}")),
            ..Tried::default()
        });
        if let Some(why) = refusal {
            let why = Error::new(ErrorKind::Input, why);
            return if counts {
                Err(why)
            } else {
                self.pass_over(&format!("{device} hopper"), &why)
            };
        } else if cases == 0 && failures.is_empty() {
            return Ok(());
        }
        self.cases += cases;
        if counts {
            self.failed += failures.len();
        } else {
            self.hopper_failed |= !failures.is_empty();
        }
        let mut text = super::verdict(&format!("{device} hopper"), cases, &failures, worst);
        text += match (failures.is_empty(), counts) {
            (true, false) => "\n  GRADWIRE_HOPPER=1 turns this GEMM on",
            (true, true) => "",
            (false, _) => "\n  leave GRADWIRE_HOPPER unset, and nothing uses this GEMM",
        };
        let line = json!({
            "event": "hopper", "device": device, "cases": cases, "failures": failures,
            "worst_share_of_bound": worst,
        });
        self.output.either(&line, &printable(&text))
    }

    fn spawn(&self, ordinal: usize) -> io::Result<Child> {
        let mut command = Command::new(env::current_exe()?);
        command.arg("doctor").args(self.args.full.then_some("--full"));
        command.args(self.args.only.iter().map(|only| format!("--only={only}")));
        command.arg(format!("--dtype={}", self.args.group.dtype));
        command.args([format!("--threads={}", self.threads), format!("--try-hopper={ordinal}")]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()
    }
}

/// Gathers the child's lines, and kills it if one is too long in coming.
fn follow(mut child: Child, patience: Duration) -> io::Result<Tried> {
    let (sender, lines) = mpsc::channel();
    // Waiting for a child would close its input.
    let (_input, told) = (child.stdin.take(), child.stdout.take().expect("it is piped"));
    thread::Builder::new().spawn(move || {
        BufReader::new(told).lines().map_while(io::Result::ok).try_for_each(|it| sender.send(it))
    })?;
    let (mut tried, mut last) = (Tried::default(), "starting".to_owned());
    let ending = loop {
        let line: Value = match lines.recv_timeout(patience) {
            Ok(line) => serde_json::from_str(&line).unwrap_or_default(),
            Err(RecvTimeoutError::Disconnected) => {
                let status = child.wait()?;
                break (!status.success()).then(|| format!("its process ended with {status}"));
            }
            Err(RecvTimeoutError::Timeout) => {
                child.kill().and_then(|()| child.wait())?;
                break Some(format!("it had not ended after {patience:?}, and was stopped"));
            }
        };
        let text = |key: &str| line[key].as_str().map(str::to_owned);
        if let Some(name) = text("begun") {
            (last, tried.cases) = (name, tried.cases + 1);
        }
        tried.failures.extend(text("failure"));
        tried.refusal = tried.refusal.or(text("refusal"));
        tried.worst = tried.worst.max(line["share"].as_f64().unwrap_or_default());
    };
    tried.failures.extend(ending.map(|ending| format!("{last}: {ending}")));
    tried.cases = tried.cases.max(tried.failures.len());
    Ok(tried)
}
