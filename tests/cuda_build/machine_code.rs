//! `scripts/check-machine-code` can fail. That it passes the shipped kernels is a step of CI.

use std::process::Command;

use crate::{fails, succeeds};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/check-machine-code");
const FAULTY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda_build/faulty.cu");

#[test]
fn each_fault_is_found() {
    let folder = tempfile::tempdir().unwrap();
    let fatbin = folder.path().join("faulty.fatbin");
    let compile = |target| {
        succeeds(Command::new("nvcc").args(["--fatbin", target, FAULTY, "-o"]).arg(&fatbin));
    };
    compile("-arch=sm_80");
    let faults = [
        "sm_80: gemm_bf16_kk has no HMMA",
        "sm_80: conv_dgrad_tf32_wide has no LDGSTS",
        "sm_80: greedy uses",
        "no pipelined conv_wgrad kernel for bf16",
        "no machine code for sm_90a",
    ];
    let text = fails(Command::new(SCRIPT).arg("--hopper").arg(&fatbin), &faults);
    assert!(!text.contains("gemm_f16_kk") && !text.contains("gemm kernel for f16"), "{text}");

    // A kernel for sm_80 has nothing that one for sm_90a must have.
    compile("-gencode=arch=compute_90a,code=sm_90a");
    let faults = ["has no HGMMA", "has no UTMALDG", "starts with", "waits for each product"];
    let faults = faults.map(|fault| format!("sm_90a: gemm_f16_kk {fault}"));
    fails(Command::new(SCRIPT).arg(&fatbin), &faults.each_ref().map(String::as_str));
}

#[test]
fn a_binary_without_kernels_does_not_pass() {
    fails(Command::new(SCRIPT).arg(env!("GRADWIRE_BUILD_SCRIPT")), &["cannot read"]);
}
