//! `scripts/check-machine-code` can fail. That it passes the shipped kernels is a step of CI.

use std::process::Command;

use crate::{fails, succeeds};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/check-machine-code");
const FAULTY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda_build/faulty.cu");

#[test]
fn each_fault_is_found() {
    let folder = tempfile::tempdir().unwrap();
    let fatbin = folder.path().join("faulty.fatbin");
    succeeds(Command::new("nvcc").args(["--fatbin", "-arch=sm_80", FAULTY, "-o"]).arg(&fatbin));
    let faults = [
        "sm_80: gemm_bf16_kk has no HMMA",
        "sm_80: conv_dgrad_tf32_wide has no LDGSTS",
        "sm_80: greedy uses",
        "no pipelined conv_wgrad kernel for bf16",
    ];
    let text = fails(Command::new(SCRIPT).arg(&fatbin), &faults);
    assert!(!text.contains("gemm_f16_kk") && !text.contains("gemm kernel for f16"), "{text}");
}

#[test]
fn a_binary_without_kernels_does_not_pass() {
    fails(Command::new(SCRIPT).arg(env!("GRADWIRE_BUILD_SCRIPT")), &["cannot read"]);
}
