//! Memory that processes share: exported allocations, and a file that they map on the host.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::{env, io, ptr};

use gradwire_sim::FaultKind::{Scope, Unordered};
use gradwire_sim::{Export, Health, HostMemory, Link, Owner};
use rustix::mm::{MapFlags, ProtFlags, mmap};

use crate::{Gpu, INBOX, THREADS, spin};

/// What a child does, as JSON: the bytes of an export or the path of a file, and a kernel's body.
const TASK: &str = "GRADWIRE_TEST_TASK";
type Task = (Option<[u8; 32]>, Option<String>, String);

/// Runs a test of this file again as a child, which [`serve`] then takes over.
struct Helper(Child);

impl Helper {
    fn start(task: &Task) -> Self {
        let test = std::thread::current().name().unwrap().to_owned();
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args(["--exact", "--nocapture", &test])
            .env(TASK, serde_json::to_string(task).unwrap());
        Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    /// The child's own inbox, once its kernel has ended.
    fn inbox(&mut self) -> Export {
        let mut lines = BufReader::new(self.0.stdout.as_mut().unwrap()).lines();
        let json = lines.find_map(|line| Some(line.unwrap().split_once("inbox ")?.1.to_owned()));
        bytemuck::pod_read_unaligned(&serde_json::from_str::<[u8; 32]>(&json.unwrap()).unwrap())
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// In a child, does its task and stays until it is killed or its parent ends.
fn serve() {
    let Ok(task) = env::var(TASK) else { return };
    let ((export, path, body), gpu): (Task, _) =
        (serde_json::from_str(&task).unwrap(), Gpu::new(1));
    let host = path.map(|path| map(&File::options().read(true).write(true).open(path).unwrap()));
    let import = |bytes| gpu.memory.import(&bytemuck::cast(bytes), Health::Sound).unwrap();
    let peer = export.map(import).or(host.as_ref().map(|host| gpu.memory.map_host(host)));
    gpu.run(&body, peer.unwrap()).unwrap();
    println!("inbox {:?}", bytemuck::bytes_of(&gpu.memory.export(gpu.inbox).unwrap()));
    io::stdin().read_to_end(&mut Vec::new()).unwrap();
    std::process::exit(0);
}

/// Maps a file for the rest of the process's life.
#[allow(unsafe_code)]
fn map(file: &File) -> HostMemory {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks a free address, and the mapping is never removed.
    unsafe {
        let start = mmap(ptr::null_mut(), INBOX, access, MapFlags::SHARED, file, 0).unwrap();
        HostMemory::new(start.cast(), INBOX).unwrap()
    }
}

/// Sends a word from each thread, and stays until the receiver has answered in the same memory.
fn sender() -> String {
    let answer = spin("relaxed.sys", "%peer+4", "1");
    let flag = "@%first st.release.sys.global.u32 [%peer], 1;";
    format!("st.global.u32 [%theirs], %t; st.global.u32 [%mine], 9; bar.sync 0; {flag} {answer}")
}

/// Checks that the words of [`sender`] can be loaded after an acquire, and not without one.
fn receive(gpu: &Gpu, shared: u64) -> Vec<Link> {
    let take = |load| spin(load, "%peer", "1") + "bar.sync 0; ld.global.u32 %r0, [%theirs];";
    assert_eq!(gpu.run(&take("relaxed.sys"), shared).unwrap_err().kind, Unordered);
    assert_eq!(gpu.run(&take("acquire.gpu"), shared).unwrap_err().kind, Scope);
    let links = gpu.run(&take("acquire.sys"), shared).unwrap().links;
    assert_eq!(gpu.words(shared), (0..THREADS).collect::<Vec<_>>());
    gpu.run("st.relaxed.sys.global.u32 [%peer+4], 1;", shared).unwrap();
    links
}

#[test]
fn processes_share_an_allocation_and_outlive_each_other() {
    serve();
    let gpu = Gpu::new(0);
    let export = bytemuck::cast(gpu.memory.export(gpu.inbox).unwrap());
    let mut child = Helper::start(&(Some(export), None, sender()));
    receive(&gpu, gpu.inbox);

    let theirs = child.inbox();
    assert_eq!((theirs.process(), theirs.device()), (child.0.id(), 1));
    let import = gpu.memory.import(&theirs, Health::Sound).unwrap();
    assert!(gpu.memory.is_imported(gpu.inbox));
    drop(child);
    assert!(!gpu.memory.is_imported(gpu.inbox));
    assert_eq!(gpu.words(import), [9; THREADS as usize]);
    gpu.run("st.global.u32 [%theirs], %t;", import).unwrap();
    assert!(gpu.memory.import(&theirs, Health::Sound).is_err());
}

#[test]
fn processes_that_map_one_file_are_checked_against_each_other() {
    serve();
    let (gpu, file) = (Gpu::new(0), tempfile::NamedTempFile::new().unwrap());
    file.as_file().set_len(INBOX as u64).unwrap();
    let path = file.path().to_str().unwrap().to_owned();
    let mut child = Helper::start(&(None, Some(path), sender()));
    let host = map(file.as_file());
    let shared = gpu.memory.map_host(&host);
    let links = receive(&gpu, shared);
    assert_eq!(links, [Link { gpu: Owner::Host, stored: 0, loaded: 256, flags: 4 }]);
    child.inbox();
    assert!(gpu.memory.unmap_host(shared) && !gpu.memory.unmap_host(gpu.inbox));
    assert!(gpu.memory.check(shared, 1).is_err());
}
