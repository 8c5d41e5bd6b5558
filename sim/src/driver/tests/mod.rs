//! Each rule of the driver, with a program that keeps it and one that breaks it.
//! `tests/simulator` covers the C functions and the scripts.

mod memory;
mod modules;
mod order;

use std::fmt::Debug;
use std::ops::{Deref, DerefMut};

use serde_json::Value;
use tempfile::TempDir;

use super::copy::Form;
use super::pinned::Span;
use super::{Code, Driver, Error, Handle, Report, Result, Settings};
use crate::Launch;

const NOT_READY: Result<()> = Err(Error::Refused(Code::NotReady));
/// A word that nothing has written.
const UNWRITTEN: u32 = u32::MAX;

/// `increment` sets `*to = *from + 1`.
const PTX: &str = "
.version 8.0
.target sm_75
.address_size 64
.visible .entry increment(.param .u64 to, .param .u64 from)
{
    .reg .b32 %r<3>;
    .reg .b64 %rd<3>;
    ld.param.u64 %rd1, [to];
    ld.param.u64 %rd2, [from];
    ld.global.u32 %r1, [%rd2];
    add.s32 %r2, %r1, 1;
    st.global.u32 [%rd1], %r2;
    ret;
}";

/// A driver whose contexts are retained, with short forms of the calls on GPU 0.
struct Machine {
    driver: Driver,
    folder: TempDir,
}

impl Deref for Machine {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        &self.driver
    }
}

impl DerefMut for Machine {
    fn deref_mut(&mut self) -> &mut Driver {
        &mut self.driver
    }
}

fn settings(given: &[(&str, &str)]) -> std::result::Result<Settings, String> {
    Settings::read(|name| given.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned()))
}

impl Machine {
    fn new(given: &[(&str, &str)]) -> Self {
        let folder = TempDir::new().unwrap();
        let report = Report::create(folder.path()).unwrap();
        let mut driver = Driver::new(settings(given).unwrap(), report);
        (0..driver.gpus.len()).for_each(|gpu| driver.retain(gpu));
        Self { driver, folder }
    }

    fn stream(&mut self) -> Handle {
        self.create_stream(0, true)
    }

    /// A word of device memory, whose value has landed.
    fn word(&mut self, value: u32) -> u64 {
        let address = self.allocate(0, 4).unwrap();
        self.gpus[0].memory.write(address, &value.to_le_bytes()).unwrap();
        address
    }

    /// A word of pinned memory.
    fn pinned_word(&mut self) -> Span {
        let address = self.allocate_pinned(0, 4).unwrap();
        Span::new(&self.pinned[&address], 0, 4).unwrap()
    }

    fn set(&mut self, stream: Handle, to: u64, value: u32) {
        self.fill(0, to, &value.to_le_bytes(), 1, Form::Async(stream)).unwrap();
    }

    /// Downloads a word to pageable memory, which waits for the stream.
    fn get(&mut self, stream: Handle, from: u64) -> u32 {
        let mut bytes = [7; 4];
        self.download(0, &mut bytes, from, Form::Async(stream)).unwrap();
        u32::from_le_bytes(bytes)
    }

    fn recorded(&mut self, stream: Handle) -> Handle {
        let event = self.create_event(0, true);
        self.record(event, stream).unwrap();
        event
    }

    fn kernel(&mut self) -> Handle {
        let module = self.load_module(0, PTX.as_bytes()).unwrap();
        self.find_function(module, "increment").unwrap()
    }

    fn increment(&mut self, stream: Handle, to: u64, from: u64) {
        let (function, parameters) = (self.kernel(), [to, from].map(u64::to_le_bytes).concat());
        self.launch(0, function, Launch::new(1, 1), parameters, stream).unwrap();
    }

    /// The lines of the report that are of one kind.
    fn reported(&self, event: &str) -> Vec<Value> {
        let path = self.folder.path().join(format!("{}-0.jsonl", std::process::id()));
        let text = std::fs::read_to_string(path).unwrap();
        let records = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        records.filter(|record| record["event"] == event).collect()
    }
}

#[track_caller]
fn assert_fault<T: Debug>(result: Result<T>, code: Code, words: &str) {
    match result {
        Err(Error::Fault(given, message)) if given == code && message.contains(words) => {}
        other => panic!("expected {code:?} with {words:?}, but got {other:?}"),
    }
}

#[test]
fn a_bad_setting_is_named() {
    let cases = [("GPUS", "-1"), ("CAPABILITY", "6.1"), ("MEMORY", "1G"), ("DRIVER", "580")];
    for (name, value) in cases.into_iter().chain([("MULTIPROCESSORS", "0"), ("LAUNCH_ONLY", "y")]) {
        let message = settings(&[(name, value)]).unwrap_err();
        assert!(message.starts_with(&format!("GRADWIRE_SIM_{name} is {value:?}")), "{message}");
    }
}

#[test]
fn a_report_never_replaces_another() {
    let machine = Machine::new(&[]);
    Report::create(machine.folder.path()).unwrap();
    assert_eq!(machine.folder.path().read_dir().unwrap().count(), 2);
}
