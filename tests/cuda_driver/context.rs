//! A program's own choice of context survives our calls.

use std::ptr;

use cust::sys::{CUcontext, CUresult, cuCtxGetCurrent, cuCtxSetCurrent};
use gradwire::cuda::Device;

use crate::{open, read, simulated};

fn current() -> CUcontext {
    let mut context = ptr::null_mut();
    // SAFETY: it only writes `context`.
    assert_eq!(unsafe { cuCtxGetCurrent(&mut context) }, CUresult::CUDA_SUCCESS);
    context
}

#[test]
fn the_current_context_is_left_as_it_was() {
    simulated(&["--gpus", "2"], || {
        let theirs = Device::open(1).unwrap();
        for context in [ptr::null_mut(), theirs.as_raw().cast()] {
            // SAFETY: it is null, or lives as long as `theirs`.
            assert_eq!(unsafe { cuCtxSetCurrent(context) }, CUresult::CUDA_SUCCESS);
            {
                let (device, mut stream) = open();
                let buffer = device.zeros(2).unwrap();
                assert_eq!(read(&mut stream, &buffer), [0, 0]);
                assert_eq!(current(), context);
            }
            assert_eq!(current(), context);
        }
    });
}
