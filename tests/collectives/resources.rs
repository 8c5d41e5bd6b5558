//! What a group takes from the system, and gives back.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use gradwire::comm::{Algorithm, Reduction};

use crate::{ALGORITHMS, config, on_threads};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[allow(unsafe_code)]
// SAFETY: it passes every request on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_call_allocates_nothing() {
    for algorithm in ALGORITHMS {
        on_threads(3, &config(algorithm), |mut comm| {
            let (mut shared, mut ordinary) =
                (comm.alloc::<f32>(150_000).unwrap(), vec![0.0; 150_000]);
            let (counts, before) = ([50_000; 3], ALLOCATIONS.get());
            comm.all_reduce(&mut shared, Reduction::Sum).unwrap();
            comm.all_reduce(&mut ordinary, Reduction::Average).unwrap();
            comm.reduce_scatter(&shared, &mut ordinary[..50_000], &counts, Reduction::Max).unwrap();
            comm.all_gather(&ordinary[..50_000], &mut shared, &counts).unwrap();
            comm.all_to_all(&shared, &mut ordinary, &counts, &counts).unwrap();
            comm.broadcast(&mut shared, 1).unwrap();
            comm.barrier().unwrap();
            assert_eq!(ALLOCATIONS.get(), before);
        });
    }
}

#[test]
fn buffers_are_zeroed_aligned_and_outlive_their_group() {
    for size in [1, 3] {
        let buffers = on_threads(size, &config(Algorithm::Auto), |mut comm| {
            comm.alloc::<u32>(70_000).unwrap().fill(9);
            let mut buffer = comm.alloc::<u32>(70_000 >> comm.rank()).unwrap();
            assert!(buffer.iter().all(|&value| value == 0));
            assert_eq!(buffer.as_ptr().addr() % 64, 0);
            buffer.fill(comm.rank() as u32 + 1);
            buffer
        });
        // Each is dropped before the next is checked.
        for (rank, buffer) in buffers.into_iter().enumerate() {
            assert!(*buffer == vec![rank as u32 + 1; 70_000 >> rank]);
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
fn memory_is_outside_dev_shm_and_is_given_back() {
    use std::fs;
    use std::os::unix::fs::MetadataExt;

    fn mappings(name: &str) -> usize {
        fs::read_to_string("/proc/self/maps").unwrap().matches(name).count()
    }
    fn files(name: &str) -> Vec<std::path::PathBuf> {
        let links = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
        links
            .filter(|link| fs::read_link(link).is_ok_and(|to| to.to_string_lossy().contains(name)))
            .collect()
    }
    const MEMFD: &str = "/memfd:gradwire";
    let used_mib = || (fs::metadata(&files(MEMFD)[0]).unwrap().blocks() * 512) >> 20;

    let mut job = crate::processes::Job::start(2, &config(Algorithm::Auto), |mut comm| {
        // Together they are larger than a container's /dev/shm.
        let mut large = comm.alloc::<u8>(48 << 20).unwrap();
        let small: Vec<_> = (0..300).map(|_| comm.alloc::<u8>(1).unwrap()).collect();
        large.fill(2);
        comm.all_reduce(&mut large, Reduction::Sum).unwrap();
        assert!(large.iter().all(|&sum| sum == 4));
        assert_eq!((files(MEMFD).len(), files("/dev/shm").len(), mappings("/dev/shm")), (1, 0, 0));
        assert!(used_mib() >= 96);
        comm.barrier().unwrap();

        for _ in 0..30 {
            comm.duplicate().unwrap().all_reduce(&mut vec![0_u8; 2 << 20], Reduction::Sum).unwrap();
        }
        drop((large, small));
        comm.barrier().unwrap();
        assert!(used_mib() < 24);
        comm.alloc::<u8>(1).unwrap();
        assert!(mappings(MEMFD) <= 3);
        drop(comm);
        assert_eq!((files(MEMFD).len(), mappings(MEMFD)), (0, 0));
    });
    job.finish(None);
}
