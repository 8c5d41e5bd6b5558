//! Living beside a program's own calls to the driver.

use std::ffi::c_void;
use std::ptr;

use gradwire::cuda::{Buffer, Stream};

use crate::{assert_refused, open, pinned, read};

type Handle = *mut c_void;

#[link(name = "cuda")]
unsafe extern "C" {
    fn cuCtxSetCurrent(context: Handle) -> i32;
    fn cuMemAlloc_v2(pointer: *mut u64, bytes: usize) -> i32;
    fn cuMemFree_v2(pointer: u64) -> i32;
    fn cuMemcpyDtoHAsync_v2(to: *mut u32, from: u64, bytes: usize, stream: Handle) -> i32;
    fn cuStreamCreate(stream: *mut Handle, flags: u32) -> i32;
    fn cuStreamSynchronize(stream: Handle) -> i32;
    fn cuStreamDestroy_v2(stream: Handle) -> i32;
}

#[test]
fn a_programs_own_memory_and_stream_are_used_and_left_to_it() {
    let (device, _) = open();
    let host = pinned(&device, &[1, 2, 3]);
    let (mut pointer, mut handle, mut values) = (0, ptr::null_mut(), [0; 3]);
    // SAFETY: the memory and the stream outlive their adoption, and the work that is queued.
    unsafe {
        assert_eq!(cuCtxSetCurrent(device.as_raw()), 0);
        assert_eq!(cuMemAlloc_v2(&mut pointer, 12), 0);
        assert_eq!(cuStreamCreate(&mut handle, 1), 0);
        {
            let mut buffer = Buffer::<u32>::from_raw(&device, pointer, 3).unwrap();
            let mut stream = Stream::from_raw(&device, handle).unwrap();
            assert_eq!((buffer.as_raw(), stream.as_raw()), (pointer, handle));
            stream.upload_pinned(&host, .., buffer.view_mut()).unwrap();
        }
        assert_eq!(cuMemcpyDtoHAsync_v2(values.as_mut_ptr(), pointer, 12, handle), 0);
        assert_eq!(cuStreamSynchronize(handle), 0);
        assert_eq!((cuStreamDestroy_v2(handle), cuMemFree_v2(pointer)), (0, 0));
        assert_eq!(cuCtxSetCurrent(ptr::null_mut()), 0);
    }
    assert_eq!(values, [1, 2, 3]);
}

#[test]
fn the_default_stream_can_be_adopted() {
    let (device, mut ours) = open();
    let (host, mut buffer) = (pinned(&device, &[6]), device.zeros(1).unwrap());
    // SAFETY: the default stream lives as long as the context.
    let mut default = unsafe { Stream::from_raw(&device, ptr::null_mut()) }.unwrap();
    default.upload_pinned(&host, .., buffer.view_mut()).unwrap();
    assert_eq!(read(&mut ours, &buffer), [6]);
}

#[test]
fn pointers_that_cannot_be_right_are_refused() {
    let (device, _) = open();
    // SAFETY: each is refused, and so never used.
    let adopt = |pointer, len| unsafe { Buffer::<u32>::from_raw(&device, pointer, len) };
    assert_refused(adopt(0, 1), &["null"]);
    assert_refused(adopt(0x1002, 1), &["0x1002 is not aligned"]);
    assert_refused(adopt(0x1000, usize::MAX / 4), &["do not fit"]);
}
