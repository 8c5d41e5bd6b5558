//! Which toolkit `scripts/with-cuda` takes, among stand-ins that fetch nothing.

use std::fs;
use std::process::Command;

use crate::succeeds;

/// The nvcc that is chosen, from the root of an empty checkout.
fn chosen(system_release: &str, driver: &str, flags: &[&str]) -> String {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().canonicalize().unwrap();
    let fake = |name: &str, body: &str| {
        fs::write(root.join("text"), format!("#!/bin/sh\n{body}\n")).unwrap();
        succeeds(Command::new("install").current_dir(&root).args(["-D", "text", name]));
    };
    fake("system/bin/nvcc", &format!("echo 'release {system_release}, V0'"));
    fake("fakes/nvidia-smi", &format!("echo '{driver}'"));
    fake("fakes/micromamba", "install -D /dev/null target/cuda/oldest/bin/nvcc");
    fake(
        "target/cuda/pip/bin/pip",
        "install -D /dev/null target/cuda/toolkit/nvidia/cu13/bin/nvcc",
    );
    fs::create_dir(root.join("scripts")).unwrap();
    fs::write(root.join("scripts/with-cuda"), include_str!("../../scripts/with-cuda")).unwrap();

    let path = format!("{}/fakes:{}", root.display(), std::env::var("PATH").unwrap());
    let mut script = Command::new("bash");
    script.current_dir(&root).env("PATH", path).env("CUDA_PATH", root.join("system"));
    script.env_remove("NVCC").arg("scripts/with-cuda").args(flags).args(["printenv", "NVCC"]);
    let text = succeeds(&mut script);
    text.lines().next().unwrap().replace(&format!("{}/", root.display()), "")
}

#[test]
fn the_toolkit_suits_the_driver() {
    const SYSTEM: &str = "system/bin/nvcc";
    const WHEELS: &str = "target/cuda/toolkit/nvidia/cu13/bin/nvcc";
    const OLDEST: &str = "target/cuda/oldest/bin/nvcc";
    for (system, driver, expected) in [
        ("13.0", "580.65.06", SYSTEM),
        ("13.0", "NVIDIA-SMI has failed", SYSTEM),
        ("12.10", "550.54.15", SYSTEM),
        ("13.0", "575.57.08", OLDEST),
        ("11.8", "550.54.15", OLDEST),
        ("12.2", "580.65.06", WHEELS),
    ] {
        assert_eq!(chosen(system, driver, &[]), expected, "CUDA {system}, driver {driver}");
    }
    assert_eq!(chosen("13.0", "580.65.06", &["--oldest"]), OLDEST);
}
