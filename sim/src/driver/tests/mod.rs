//! Each rule of the driver, with a program that keeps it and one that breaks it.
//! `tests/simulator` covers the C functions and the scripts.

mod graphs;
mod memory;
mod modules;
mod order;
mod overlap;
mod peers;

use std::fmt::Debug;
use std::ops::{Deref, DerefMut};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

use super::copy::Form;
use super::host::Mapping;
use super::pinned::Span;
use super::{Call, Code, Driver, Error, Handle, Report, Result, Settings, Shared};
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

/// `spin` waits until `*flag` is not 0.
const SPIN: &str = "
.version 8.0
.target sm_75
.address_size 64
.visible .entry spin(.param .u64 flag)
{
    .reg .pred %p<2>;
    .reg .b32 %r<2>;
    .reg .b64 %rd<2>;
    ld.param.u64 %rd1, [flag];
AGAIN:
    ld.relaxed.sys.global.u32 %r1, [%rd1];
    setp.eq.s32 %p1, %r1, 0;
    @%p1 bra AGAIN;
    ret;
}";

/// A word of host memory that every GPU can watch.
struct Flag {
    address: u64,
    span: Span,
}

impl Flag {
    fn raise(&mut self) {
        self.span.bytes()[0] = 1;
    }
}

/// A driver whose contexts are retained, with short forms of the calls on GPU 0. It holds the
/// driver's lock, so workers get on only while it blocks or pauses.
struct Machine {
    driver: Call,
    /// Loaded ahead, as loading waits for the GPU.
    functions: Vec<[Handle; 2]>,
    folder: TempDir,
}

impl Deref for Machine {
    type Target = Call;

    fn deref(&self) -> &Call {
        &self.driver
    }
}

impl DerefMut for Machine {
    fn deref_mut(&mut self) -> &mut Call {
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
        let settings = settings(given).unwrap();
        let visible = settings.visible(None).unwrap();
        let driver = Shared::leak(Driver::new(settings, &visible, report)).enter("test");
        let mut machine = Self { driver, functions: vec![[0; 2]; visible.len()], folder };
        (0..visible.len()).for_each(|gpu| machine.open(gpu));
        machine
    }

    /// Retains a context, and loads the kernels unless the GPU or the driver is too old for them.
    fn open(&mut self, gpu: usize) {
        self.retain(gpu);
        self.functions[gpu] = [(PTX, "increment"), (SPIN, "spin")].map(|(text, name)| {
            let module = self.load_module(gpu, text.as_bytes());
            module.map_or(0, |module| self.find_function(module, name).unwrap())
        });
    }

    /// Lets the workers get on, for long enough that they would do what they must not.
    fn pause(&mut self) {
        self.unlocked(|| thread::sleep(Duration::from_millis(50)));
    }

    #[track_caller]
    fn until(&mut self, mut holds: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !holds(self) {
            assert!(start.elapsed() < Duration::from_secs(60), "it never came about");
            self.unlocked(|| thread::sleep(Duration::from_millis(1)));
        }
    }

    fn stream(&mut self) -> Handle {
        self.create_stream(0, true)
    }

    /// A word of device memory, whose value has landed.
    fn word(&mut self, value: u32) -> u64 {
        self.word_on(0, value)
    }

    fn word_on(&mut self, gpu: usize, value: u32) -> u64 {
        let address = self.allocate(gpu, 4).unwrap();
        self.gpus[gpu].memory.write(address, &value.to_le_bytes()).unwrap();
        address
    }

    /// A word of pinned memory.
    fn pinned_word(&mut self) -> Span {
        let address = self.allocate_pinned(0, 4, Mapping::None).unwrap();
        Span::new(&self.pinned[&address], 0, 4).unwrap()
    }

    fn flag(&mut self) -> Flag {
        let address = self.allocate_pinned(0, 4, Mapping::EveryGpu).unwrap();
        let mut span = Span::new(&self.pinned[&address], 0, 4).unwrap();
        span.bytes().fill(0);
        Flag { address: address as u64, span }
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
        self.launch_one(0, stream, self.functions[0][0], &[to, from]);
    }

    fn increment_on(&mut self, gpu: usize, to: u64, from: u64) {
        self.launch_one(gpu, 0, self.functions[gpu][0], &[to, from]);
    }

    fn spin(&mut self, gpu: usize, stream: Handle, flag: u64) {
        self.launch_one(gpu, stream, self.functions[gpu][1], &[flag]);
    }

    fn launch_one(&mut self, gpu: usize, stream: Handle, function: Handle, addresses: &[u64]) {
        let parameters = bytemuck::cast_slice(addresses).to_vec();
        self.launch(gpu, function, Launch::new(1, 1), parameters, stream).unwrap();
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
    let more = [("MULTIPROCESSORS", "0"), ("LAUNCH_ONLY", "y"), ("PEER", "off"), ("SERIAL", "2")];
    let yet_more = [("DELAYS", "-1"), ("REGISTER", "1"), ("CAPTURE", "0")];
    for (name, value) in cases.into_iter().chain(more).chain(yet_more) {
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
