//! Keeping track of queued work costs no memory as a run goes on.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use crate::{open, pinned, read};

thread_local! {
    static MADE: Cell<usize> = const { Cell::new(0) };
    static FREED: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        MADE.set(MADE.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        FREED.set(FREED.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_pipelined_step_allocates_nothing() {
    let (device, mut compute) = open();
    let (mut upload, mut ready) = (device.stream().unwrap(), device.event().unwrap());
    let mut slots = [(); 2].map(|()| (pinned(&device, &[0]), device.zeros::<u32>(1).unwrap()));
    let mut results = [(); 2].map(|()| pinned(&device, &[0]));
    let mut after_warm_up = 0;
    for step in 0..200 {
        if step == 4 {
            after_warm_up = MADE.get();
        }
        let (host, slot) = &mut slots[step % 2];
        host.as_mut_slice().unwrap()[0] = step as u32 + 1;
        upload.upload_pinned(host, .., slot.view_mut()).unwrap();
        upload.record(&mut ready).unwrap();
        compute.wait(&ready).unwrap();
        compute.download_pinned(slot.view(), &mut results[step % 2], ..).unwrap();
        assert_eq!(results[(step + 1) % 2].as_slice().unwrap(), [step as u32]);
    }
    assert_eq!(MADE.get(), after_warm_up);
}

#[test]
fn a_buffer_forgets_the_streams_that_are_gone() {
    let (device, _) = open();
    let buffer = device.zeros::<u32>(1).unwrap();
    let live_after = |streams: usize| {
        (0..streams).for_each(|_| assert_eq!(read(&mut device.stream().unwrap(), &buffer), [0]));
        MADE.get().wrapping_sub(FREED.get())
    };
    assert_eq!(live_after(2), live_after(50));
}
