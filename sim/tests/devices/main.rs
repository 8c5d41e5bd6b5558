//! Several devices that run at once and share memory, on kernels written by hand.

mod links;
mod ordering;
mod processes;
mod waiting;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Barrier, Once};
use std::thread;

use gradwire_sim::{Conditions, Counters, Fault, FaultKind, Health, Launch, Memory, Module};

/// The bytes of an inbox: flags, and from `DATA` on a word for each thread.
const INBOX: usize = 8192;
const DATA: u64 = 1024;
const THREADS: u32 = 64;

/// A kernel around a body, which finds these ready:
///
/// - `%own` and `%peer`, two inboxes, with `%mine` and `%theirs` at the thread's word of each;
/// - `%t`, the thread's number, `%b`, the block's, and `%first`, true in thread 0;
/// - free registers `%p0…`, `%r0…` and `%d0…` (64 bits).
fn ptx(body: &str) -> String {
    format!(
        ".version 8.0
        .target sm_80
        .address_size 64
        .visible .entry trial(.param .u64 own, .param .u64 peer)
        {{
            .reg .pred %p<4>, %first, %again; .reg .b32 %r<8>, %t, %b, %seen;
            .reg .b64 %d<4>, %own, %peer, %mine, %theirs;
            ld.param.u64 %own, [own]; ld.param.u64 %peer, [peer];
            mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x; setp.eq.u32 %first, %t, 0;
            mad.wide.u32 %mine, %t, 4, %own; add.u64 %mine, %mine, {DATA};
            mad.wide.u32 %theirs, %t, 4, %peer; add.u64 %theirs, %theirs, {DATA};
            {body}
            ret;
        }}"
    )
}

/// Thread 0 spins until the flag at an address reaches `value`, with a load such as `acquire.sys`.
fn spin(load: &str, address: &str, value: &str) -> String {
    let label: String = format!("{load}{address}{value}").matches(char::is_alphanumeric).collect();
    format!(
        "@!%first bra PAST_{label};
        SPIN_{label}: ld.{load}.global.u32 %seen, [{address}];
        setp.lt.u32 %again, %seen, {value}; @%again bra SPIN_{label};
        PAST_{label}:"
    )
}

/// A device with a zeroed inbox.
struct Gpu {
    memory: Memory,
    inbox: u64,
}

impl Gpu {
    fn new(ordinal: usize) -> Self {
        let memory = Memory::new(ordinal);
        let inbox = memory.allocate(INBOX);
        memory.fill(inbox, &[0], INBOX).unwrap();
        Self { memory, inbox }
    }

    /// Runs a body in one block, with the inbox at `peer` as its second.
    fn run(&self, body: &str, peer: u64) -> Result<Counters, Fault> {
        self.run_under(body, peer, 1, &Conditions::default())
    }

    fn run_under(
        &self,
        body: &str,
        peer: u64,
        blocks: u32,
        conditions: &Conditions,
    ) -> Result<Counters, Fault> {
        let kernel = Module::parse(&ptx(body))?.kernel("trial").unwrap();
        let (launch, parameters) = (Launch::new(blocks, THREADS), [self.inbox, peer]);
        kernel.run_under(&launch, bytemuck::cast_slice(&parameters), &self.memory, conditions)
    }

    /// The threads' words of the inbox at an address.
    fn words(&self, inbox: u64) -> Vec<u32> {
        let mut words = vec![0; THREADS as usize];
        self.memory.read(inbox + DATA, bytemuck::cast_slice_mut(&mut words)).unwrap();
        words
    }
}

/// Devices that all have peer access to each other.
fn peers<const N: usize>() -> [Gpu; N] {
    let gpus: [Gpu; N] = std::array::from_fn(Gpu::new);
    for (from, to) in (0..N * N).map(|pair| (pair / N, pair % N)).filter(|(from, to)| from != to) {
        assert!(gpus[from].memory.enable_peer(&gpus[to].memory, Health::Sound));
    }
    gpus
}

/// Runs a body on each device at once, with the next device as its peer, and gives the first fault.
///
/// Launches that do not overlap count as ordered, so each waits until all have begun.
fn together(gpus: &[Gpu], bodies: &[&str], delays: Option<u64>) -> Result<Vec<Counters>, Fault> {
    const GATE: u64 = DATA - 4;
    let (stop, begun) = (&AtomicBool::new(false), &Barrier::new(gpus.len()));
    let gate = spin("relaxed.sys", &format!("%own+{GATE}"), "1");
    let run = |index: usize| {
        let (gpu, once) = (&gpus[index], Once::new());
        let open = || {
            once.call_once(|| {
                begun.wait();
                gpu.memory.write(gpu.inbox + GATE, &[1]).unwrap();
            });
        };
        gpu.memory.write(gpu.inbox + GATE, &[0]).unwrap();
        let (stop_flag, on_wait) = (Some(stop), Some(&open as &dyn Fn()));
        let conditions = Conditions { delays, stop: stop_flag, on_wait, ..Conditions::default() };
        let body = format!("{gate} bar.sync 0; {}", bodies[index]);
        let outcome = gpu.run_under(&body, gpus[(index + 1) % gpus.len()].inbox, 1, &conditions);
        stop.fetch_or(outcome.is_err(), Relaxed);
        open();
        outcome
    };
    let mut outcomes: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..gpus.len()).map(|i| scope.spawn(move || run(i))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    outcomes.sort_by_key(|outcome| outcome.as_ref().is_err_and(|f| f.kind == FaultKind::Stopped));
    outcomes.into_iter().collect()
}
