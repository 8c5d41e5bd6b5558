//! The safe layer over NVIDIA's driver.
//!
//! The simulator runs queued work as late as order allows, so a missing wait gives a wrong result.

#![allow(unsafe_code, reason = "these tests also call the driver themselves")]

mod context;
mod overlap;
mod refusals;

/// These need a GPU, or `scripts/simulate`. The others bring their own driver.
mod gpu {
    mod adoption;
    mod copies;
    mod ordering;
    mod steady_state;
}

use std::fmt::Debug;
use std::process::Command;

use gradwire::cuda::{Buffer, Device, Pinned, Stream};
use gradwire::{ErrorKind, Result};

/// Marks a copy of this program that a test has started.
const CHILD: &str = "GRADWIRE_TEST_CHILD";

fn open() -> (Device, Stream) {
    let device = Device::open(0).expect("these tests need a GPU, or scripts/simulate");
    let stream = device.stream().unwrap();
    (device, stream)
}

fn pinned(device: &Device, values: &[u32]) -> Pinned<u32> {
    let mut pinned = device.pinned(values.len()).unwrap();
    pinned.as_mut_slice().unwrap().copy_from_slice(values);
    pinned
}

/// A buffer to which an upload is queued, and the memory that it comes from.
fn uploading(stream: &mut Stream, values: &[u32]) -> (Buffer<u32>, Pinned<u32>) {
    let host = pinned(stream.device(), values);
    let mut buffer = stream.device().zeros(values.len()).unwrap();
    stream.upload_pinned(&host, .., buffer.view_mut()).unwrap();
    (buffer, host)
}

fn read(stream: &mut Stream, buffer: &Buffer<u32>) -> Vec<u32> {
    let mut values = vec![u32::MAX; buffer.len()];
    stream.download(buffer.view(), &mut values).unwrap();
    values
}

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T>, parts: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Input, "{error}");
    for part in parts {
        assert!(error.to_string().contains(part), "\"{error}\" lacks \"{part}\"");
    }
}

/// Runs the calling test again in a process of its own, which `start` begins, and there runs `body`.
fn in_child(start: impl FnOnce(&mut Command), body: impl FnOnce()) {
    if std::env::var_os(CHILD).is_some() {
        return body();
    }
    let mut command = Command::new("env");
    start(&mut command);
    let test = std::thread::current().name().unwrap().to_owned();
    command.arg(std::env::current_exe().unwrap()).args(["--exact", &test]).env(CHILD, "1");
    let output = command.output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success() && out.contains("1 passed"), "{out}{errors}");
}

/// Runs `body` on a simulator with these flags, whatever driver this process has.
fn simulated(flags: &[&str], body: impl FnOnce()) {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/simulate");
    in_child(|command| _ = command.arg(script).args(flags), body);
}
