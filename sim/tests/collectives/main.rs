//! The checks between devices must bite on real code: gradwire's collectives pass them as they are
//! shipped, and fail once any part of their protocol is weakened.
//!
//! This needs nvcc under `CUDA_PATH`.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, fs, thread};

use gradwire_sim::FaultKind::{Scope, Stopped, Unordered};
use gradwire_sim::{Conditions, Fault, Health, Launch, Memory, Module};

const RANKS: usize = 4;
const ELEMENTS: usize = 16 << 10;
const ALL_REDUCES: [&str; 3] = ["all_reduce_ring", "all_reduce_tree", "all_reduce_one_shot"];
/// Ample for the parameters, the ledger, the signals, and an inbox's counters.
const SMALL: usize = 64 << 10;
const INBOX: usize = 16 << 20;

/// Compiles a copy of the kernels, with an edit to `link.cuh`.
fn compile(edit: impl Fn(String) -> String) -> String {
    let (here, folder) = (Path::new(env!("CARGO_MANIFEST_DIR")), tempfile::tempdir().unwrap());
    let (sources, output) = (folder.path().join("cuda"), folder.path().join("kernels.ptx"));
    let copy = Command::new("cp").arg("-R").arg(here.join("../cuda")).arg(&sources).status();
    assert!(copy.unwrap().success());
    let link = sources.join("comm/link.cuh");
    fs::write(&link, edit(fs::read_to_string(&link).unwrap())).unwrap();
    let toolkit = env::var("CUDA_PATH").expect("CUDA_PATH is set");
    let status = Command::new(Path::new(&toolkit).join("bin/nvcc"))
        .args(["-ptx", "-std=c++17", "-arch=compute_80", "-I"])
        .args([&sources, &here.join("tests/collectives/kernels.cu")])
        .arg("-o")
        .arg(&output)
        .status();
    assert!(status.expect("nvcc starts").success(), "nvcc failed");
    fs::read_to_string(output).unwrap()
}

fn replace(text: &str, from: &str, to: &str) -> String {
    assert!(text.contains(from), "`{from}` is gone, so this test must follow");
    text.replace(from, to)
}

fn element(rank: usize, index: usize) -> f32 {
    ((rank + 1) * index) as f32
}

/// One rank's call. Gives its array afterwards.
fn call(
    (module, name): (&Module, &str),
    (memory, rank): (&Memory, usize),
    inboxes: &[u64],
    conditions: &Conditions,
) -> Result<Vec<f32>, Fault> {
    let upload = |bytes: &[u8]| {
        let address = memory.allocate(bytes.len());
        memory.write(address, bytes).map(|()| address)
    };
    let mut array: Vec<_> = (0..ELEMENTS).map(|index| element(rank, index)).collect();
    let (data, table) =
        (upload(bytemuck::cast_slice(&array))?, upload(bytemuck::cast_slice(inboxes))?);
    let [out, ledger, signals] = [(); 3].map(|()| upload(&[0; SMALL]).unwrap());
    let (bytes, is_shared_out) = (4 * ELEMENTS as u64, u64::from(name == "all_reduce_ring"));
    let (slots, rank, size) = (SMALL as u64, rank as u64, RANKS as u64);
    let facts = [out, table, slots, ledger, signals, data, bytes, rank, size, is_shared_out];
    let (prepare, kernel) = (module.kernel("prepare").unwrap(), module.kernel(name).unwrap());
    prepare.run(&Launch::new(1, 1), bytemuck::cast_slice(&facts), memory)?;
    let mut parameters = vec![0; kernel.parameter_bytes()];
    memory.read(out, &mut parameters)?;
    kernel.run_under(&Launch::new(2, 64), &parameters, memory, conditions)?;
    memory.read(data, bytemuck::cast_slice_mut(&mut array))?;
    Ok(array)
}

/// Runs a collective on all ranks at once, and says whether every rank got the right array.
fn is_exact(ptx: &str, name: &str) -> Result<bool, Fault> {
    let (module, stop) = (&Module::parse(ptx)?, &AtomicBool::new(false));
    let memories: [Memory; RANKS] = std::array::from_fn(Memory::new);
    let inboxes = &memories.each_ref().map(|memory| memory.allocate(INBOX));
    for (rank, memory) in memories.iter().enumerate() {
        memory.fill(inboxes[rank], &[0], SMALL)?;
        (1..RANKS).for_each(|hops| {
            memory.enable_peer(&memories[(rank + hops) % RANKS], Health::Sound);
        });
    }
    let run = |rank: usize| {
        let conditions = Conditions { stop: Some(stop), delays: Some(1), ..Conditions::default() };
        let outcome = call((module, name), (&memories[rank], rank), inboxes, &conditions);
        outcome.inspect_err(|_| stop.store(true, Relaxed))
    };
    let mut outcomes = thread::scope(|scope| {
        let threads: [_; RANKS] = std::array::from_fn(|rank| scope.spawn(move || run(rank)));
        threads.map(|thread| thread.join().unwrap())
    });
    outcomes.sort_by_key(|outcome| outcome.as_ref().is_err_and(|fault| fault.kind == Stopped));
    let senders = if name == "broadcast" { 1 } else { RANKS };
    let sum = |index| (0..senders).map(|rank| element(rank, index)).sum();
    let expected: Vec<f32> = (0..ELEMENTS).map(sum).collect();
    outcomes.into_iter().try_fold(true, |all, array| Ok(all & (array? == expected)))
}

#[test]
#[ignore = "needs nvcc"]
fn a_weaker_scope_release_or_acquire_is_caught() {
    let ptx = compile(|link| link);
    for name in ALL_REDUCES.into_iter().chain(["broadcast"]) {
        assert!(is_exact(&ptx, name).unwrap_or_else(|fault| panic!("{fault}")), "{name}");
        for (from, to, kind) in [
            ("st.release.sys", "st.release.gpu", Scope),
            ("st.release.sys", "st.volatile", Scope),
            ("ld.acquire.sys", "ld.acquire.gpu", Scope),
            ("ld.relaxed.sys", "ld.relaxed.gpu", Scope),
            ("st.release.sys", "st.relaxed.sys", Unordered),
            ("ld.acquire.sys", "ld.relaxed.sys", Unordered),
        ] {
            let outcome = is_exact(&replace(&ptx, from, to), name).map_err(|fault| fault.kind);
            assert_eq!(outcome, Err(kind), "{name} with {to} for {from}");
        }
    }
}

#[test]
#[ignore = "needs nvcc"]
fn a_sender_that_does_not_wait_for_a_free_slot_is_caught() {
    let wait = "DEVICE bool await() {";
    let ptx = compile(|link| replace(&link, wait, &format!("{wait} if (sends()) return true;")));
    // A broadcast's root hears nothing else from its readers. It overwrites a slot that was read,
    // which is a fault, or one that was not, which loses a message.
    let outcome = is_exact(&ptx, "broadcast").map_err(|fault| fault.kind);
    assert!(matches!(outcome, Ok(false) | Err(Unordered)), "{outcome:?}");
}
