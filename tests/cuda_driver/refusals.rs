//! Each thing that a machine can lack gives an error with the cure.

use std::path::Path;
use std::process::Command;

use gradwire::ErrorKind;
use gradwire::cuda::{Device, driver_version};

use crate::{assert_refused, in_child, open, pinned, simulated};

/// Runs `body` where the loader takes the file that `make` writes for NVIDIA's driver.
fn with_driver(make: impl FnOnce(&Path), body: impl FnOnce()) {
    let folder = tempfile::tempdir().unwrap();
    let start = |command: &mut Command| {
        make(&folder.path().join("libcuda.so.1"));
        command.env("LD_LIBRARY_PATH", folder.path());
    };
    in_child(start, body);
}

/// Compiles a driver whose `cuInit` fails with this code.
fn failing_driver(code: i32) -> impl FnOnce(&Path) {
    move |library| {
        let source = library.with_file_name("driver.c");
        let text = format!(
            "int cuInit(unsigned flags) {{ return {code}; }}
             int cuDriverGetVersion(int *version) {{ *version = 99000; return 0; }}"
        );
        std::fs::write(&source, text).unwrap();
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-o"]).args([library, &source]);
        assert!(compiler.status().unwrap().success());
    }
}

#[test]
fn no_driver() {
    // An empty file hides any real driver, and would stop a program that was linked to one.
    with_driver(
        |library| std::fs::write(library, "").unwrap(),
        || {
            let parts = ["no NVIDIA driver", "libcuda.so.1", "install"];
            assert_refused(Device::open(0), &parts);
            assert_refused(Device::count(), &parts);
            assert_refused(driver_version(), &parts);
        },
    );
}

#[test]
fn a_program_may_call_functions_that_cust_lacks() {
    #[link(name = "cuda")]
    unsafe extern "C" {
        fn cuStreamGetId(stream: *mut (), id: *mut u64) -> i32;
    }
    const NOT_SUPPORTED: i32 = 801;
    with_driver(failing_driver(0), || {
        // SAFETY: this driver lacks the function, so nothing looks at the arguments.
        assert_eq!(unsafe { cuStreamGetId(std::ptr::null_mut(), &mut 0) }, NOT_SUPPORTED);
    });
}

#[test]
fn a_code_that_cust_does_not_know_is_reported_as_it_is() {
    with_driver(failing_driver(46), || {
        // SAFETY: it takes no pointer.
        assert_eq!(unsafe { cust::sys::cuInit(0) } as i32, 999);
        let error = Device::open(0).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Runtime);
        assert_eq!(error.to_string(), "cannot start the NVIDIA driver: the driver gave error 46");
    });
}

#[test]
fn a_driver_that_was_updated_while_running() {
    with_driver(failing_driver(803), || {
        assert!(Device::open(0).unwrap_err().to_string().contains("reboot"));
    });
}

#[test]
fn an_old_driver() {
    simulated(&["--driver", "11.8"], || {
        assert_eq!(driver_version().unwrap(), (11, 8));
        assert_refused(Device::open(0), &["too old", "supports CUDA 11.8", "update the driver to"]);
    });
}

#[test]
fn no_gpu() {
    simulated(&["--gpus", "0"], || {
        assert_eq!(Device::count().unwrap(), 0);
        assert_refused(Device::open(0), &["finds no GPU", "nvidia-smi"]);
    });
}

#[test]
fn an_old_gpu() {
    simulated(&["--capability", "7.0"], || {
        assert_refused(Device::open(0), &["GPU 0", "capability 7.0 is not supported", "7.5"]);
    });
}

#[test]
fn a_wrong_device_number() {
    simulated(&["--gpus", "2"], || {
        assert_eq!((Device::count().unwrap(), Device::open(1).unwrap().ordinal()), (2, 1));
        assert_refused(Device::open(2), &["no GPU 2", "2 GPUs", "from 0 to 1"]);
        assert_refused(Device::open(1 << 32), &["no GPU 4294967296"]);
    });
}

#[test]
fn things_of_another_gpu() {
    simulated(&["--gpus", "2"], || {
        let ((ours, mut stream), theirs) = (open(), Device::open(1).unwrap());
        let (mut near, mut far) = (ours.zeros::<u32>(1).unwrap(), theirs.zeros::<u32>(1).unwrap());
        let parts = ["belongs to GPU 1", "used on GPU 0"];
        assert_refused(stream.zero(far.view_mut()), &parts);
        assert_refused(stream.copy(far.view(), near.view_mut()), &parts);
        assert_refused(stream.upload_pinned(&pinned(&theirs, &[1]), .., near.view_mut()), &parts);
        assert_refused(stream.record(&mut theirs.event().unwrap()), &parts);
    });
}

#[test]
fn running_out_of_memory() {
    simulated(&["--memory", "64M"], || {
        let (device, mut stream) = open();
        let mut first = device.zeros::<f32>(10_000_000).unwrap();
        let free = format!("{} of 67108864 bytes are free", device.memory().unwrap().free);
        assert_refused(device.zeros::<f32>(10_000_000), &["40000000 bytes are needed", &free]);
        // Dropping a buffer frees it at once, even with work queued on it.
        stream.zero(first.view_mut()).unwrap();
        drop(first);
        device.zeros::<f32>(10_000_000).unwrap();
    });
}
