//! What is particular to NCCL: finding it, setting it up, its calls' shapes, and its end. Results
//! and faults on every transport are in `tests/gpu_collectives`.
//!
//! NCCL is loaded and set once for a process, so each case runs in a copy of this program, on
//! simulated GPUs, with its ranks as threads.

mod calls;
mod ending;
mod finding;
mod setting_up;
#[path = "../../src/comm/cuda/nccl/nccl_sys.rs"]
mod sys;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, thread};

use gradwire::comm::{Communicator, Config, Reduction, Route, Transport};
use gradwire::cuda::{Buffer, Device, Stream};
use gradwire::tensor::Element;

/// In the copy, it holds the name of the case to run.
const CASE: &str = "GRADWIRE_TEST_CASE";
const FINISHED: &str = "the case ran to its end";

fn script(name: &str) -> Command {
    Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts").join(name))
}

fn lines_of(command: &mut Command) -> Vec<PathBuf> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().map(PathBuf::from).collect()
}

/// The simulated driver, and the stand-in NCCL.
static LIBRARIES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    lines_of(script("simulate").args([
        "--nccl",
        "printenv",
        "GRADWIRE_SIM_LIBRARY",
        "GRADWIRE_NCCL",
    ]))
});

fn stand_in() -> &'static Path {
    &LIBRARIES[1]
}

/// A library of this version, whose functions do nothing unless the C in `own` defines them.
fn forge(folder: &Path, version: u32, own: &str) -> PathBuf {
    let mut text = format!("int ncclGetVersion(int *out) {{ *out = {version}; return 0; }}\n{own}");
    let bindings = include_str!("../../src/comm/cuda/nccl/nccl_sys.rs");
    for rest in bindings.split("pub unsafe fn nccl").skip(1) {
        let name = format!(" nccl{}(", rest.split('(').next().unwrap());
        if !text.contains(&name) {
            text += &format!("\nlong{name}) {{ return 0; }}");
        }
    }
    let (source, library) = (folder.join("forged.c"), folder.join("forged.so"));
    std::fs::write(&source, text).unwrap();
    lines_of(Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]));
    library
}

fn is_copy() -> bool {
    env::var_os(CASE).is_some()
}

/// Runs `body` in a copy of this program. `settings` gives arguments of `env`, which start from the
/// stand-in NCCL and no Python.
fn case(name: &str, settings: impl FnOnce() -> Vec<String>, body: impl FnOnce()) {
    if is_copy() {
        if env::var(CASE).unwrap() == name {
            body();
            println!("{FINISHED}");
        }
        return;
    }
    let mut command = script("simulate");
    command.env("GRADWIRE_SIM_LIBRARY", &LIBRARIES[0]).env("GRADWIRE_SIM_NCCL_LIBRARY", stand_in());
    command.args(["--gpus", "3", "--nccl", "timeout", "300", "env"]);
    for variable in ["PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "HOME", "NCCL_P2P_DISABLE"] {
        command.args(["-u", variable]);
    }
    // The real NCCL listens on a network interface.
    command.args(["PATH=", "NCCL_SOCKET_IFNAME=lo", &format!("{CASE}={name}")]).args(settings());
    command.arg(env::current_exe().unwrap()).arg(thread::current().name().unwrap());
    let output = command.args(["--exact", "--nocapture", "--include-ignored"]).output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && out.contains(FINISHED), "{name}: {out}{err}");
}

fn set(name: &str, value: impl AsRef<Path>) -> String {
    format!("{name}={}", value.as_ref().display())
}

fn config(transport: Transport) -> Config {
    let mut config = Config::default();
    config.transport = transport;
    config.timeout = Duration::from_secs(120);
    config
}

/// Runs `body` on a thread for each of these GPUs, and returns the results in order of rank.
fn on_gpus<R: Send>(
    gpus: &[usize],
    config: &Config,
    body: impl Fn(Communicator, Device) -> R + Sync,
) -> Vec<R> {
    let (group, body) = (Communicator::local_group(gpus.len(), config).unwrap(), &body);
    thread::scope(|scope| {
        let start = |(comm, &gpu)| scope.spawn(move || body(comm, Device::open(gpu).unwrap()));
        let threads: Vec<_> = group.into_iter().zip(gpus).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// The route that a group takes, which is the same on every rank and sums exactly, or its refusal.
fn route(gpus: &[usize], transport: Transport) -> Result<Route, String> {
    let routes = on_gpus(gpus, &config(transport), |mut comm, device| {
        comm.attach(&device).map_err(|error| error.to_string())?;
        let mut stream = device.stream().unwrap();
        let mut data = upload(&mut stream, &[comm.rank() as f32, 1.0]);
        comm.on(&mut stream).all_reduce(data.view_mut(), Reduction::Sum).unwrap();
        let size = comm.size() as f32;
        assert_eq!(download(&mut stream, &data), [size * (size - 1.0) / 2.0, size]);
        Ok(comm.route())
    });
    let kind =
        |route: &Result<Route, String>| route.as_ref().ok().map(|route| route.reason.clone());
    assert!(routes.iter().all(|route| kind(route) == kind(&routes[0])), "{routes:?}");
    routes.into_iter().next().unwrap()
}

fn upload<T: Element>(stream: &mut Stream, values: &[T]) -> Buffer<T> {
    let mut buffer = stream.device().zeros(values.len()).unwrap();
    stream.upload(values, buffer.view_mut()).unwrap();
    buffer
}

fn download<T: Element>(stream: &mut Stream, buffer: &Buffer<T>) -> Vec<T> {
    let mut values = vec![T::zeroed(); buffer.len()];
    stream.download(buffer.view(), &mut values).unwrap();
    values
}

#[track_caller]
fn assert_mentions(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in {text:?}");
    }
}
