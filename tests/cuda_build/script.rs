//! Runs the compiled build script on a package of its own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{fails, succeeds};

const ONE: &str = r#"#include "parts/outer.cuh"
extern "C" __global__ void one(int *out) { *out = VALUE; }"#;
const TWO: &str = r#"#if __CUDA_ARCH__ >= 800
extern "C" __global__ void two(int *out) { *out = 2; }
#endif"#;

struct Package(tempfile::TempDir);

impl Package {
    fn new() -> Self {
        let package = Self(tempfile::tempdir().unwrap());
        package.put("build/forwarders.c", include_str!("../../build/forwarders.c"));
        package.put("cuda/one.cu", ONE);
        package.put("cuda/two.cu", TWO);
        package.put("cuda/parts/outer.cuh", "#include \"inner.h\"");
        package.put("cuda/parts/inner.h", "#define VALUE 1");
        // Logs each call, and passes it on.
        let nvcc = std::env::var("NVCC").expect("these tests need scripts/with-cuda");
        package.put("spy", &format!("#!/bin/sh\necho \"$@\" >>calls\nexec '{nvcc}' \"$@\"\n"));
        // A copy by another process, since a file that this one has had open for writing may be busy.
        succeeds(Command::new("install").args(["spy", "nvcc"].map(|name| package.path(name))));
        package
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn put(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    fn script(&self, architectures: &str) -> Command {
        fs::create_dir_all(self.path("out")).unwrap();
        let mut command = Command::new(env!("GRADWIRE_BUILD_SCRIPT"));
        command.current_dir(self.0.path()).env_clear().env("PATH", std::env::var("PATH").unwrap());
        command.env("OUT_DIR", self.path("out")).env("NVCC", self.path("nvcc"));
        command.env("HOST", env!("GRADWIRE_TARGET")).env("TARGET", env!("GRADWIRE_TARGET"));
        command.env("GRADWIRE_CUDA_ARCHS", architectures);
        command
    }

    /// Runs the script, and returns the files of kernels that it compiled.
    fn compiled(&self, script: &mut Command) -> Vec<String> {
        self.put("calls", "");
        succeeds(script);
        let calls = fs::read_to_string(self.path("calls")).unwrap();
        let sources = calls.split_whitespace().filter_map(|word| word.strip_prefix("cuda/"));
        sources.map(str::to_owned).collect()
    }
}

#[test]
fn only_what_changed_is_compiled_again() {
    let package = Package::new();
    let table = || fs::read_to_string(package.path("out/images.rs")).unwrap();
    assert_eq!(package.compiled(&mut package.script("75,80")), ["one.cu", "two.cu"]);
    assert!(table().contains(r#"(75, &[]),(80, &["two"])"#), "{}", table());
    assert!(package.compiled(&mut package.script("8.0;sm_75")).is_empty());

    package.put("cuda/parts/inner.h", "#define VALUE 3");
    assert_eq!(package.compiled(&mut package.script("75,80")), ["one.cu"]);

    fs::remove_file(package.path("cuda/one.cu")).unwrap();
    let cached = || {
        let mut script = package.script("86");
        package.compiled(script.env("GRADWIRE_CUDA_CACHE", package.path("cache")))
    };
    assert_eq!(cached(), ["two.cu"]);
    fs::remove_dir_all(package.path("out/cache")).unwrap();
    assert!(cached().is_empty());
    assert!(!table().contains("\"one\"") && table().contains("&[86]"), "{}", table());
}

#[test]
fn by_default_a_fatbin_serves_every_architecture() {
    let package = Package::new();
    fs::remove_file(package.path("cuda/two.cu")).unwrap();
    succeeds(&mut package.script(""));
    let held = |flag: &str| -> Vec<u32> {
        let list =
            succeeds(Command::new("cuobjdump").arg(flag).arg(package.path("out/one.fatbin")));
        let number = |line: &str| line.rsplit_once("sm_")?.1.split_once('.')?.0.parse().ok();
        let mut numbers: Vec<_> = list.lines().filter_map(number).collect();
        numbers.sort_unstable();
        numbers
    };
    let known = succeeds(Command::new("nvcc").arg("--list-gpu-code"));
    let mut expected = vec![75, 80, 86, 89, 90, 100, 120];
    expected.retain(|code| known.contains(&format!("sm_{code}\n")));
    assert_eq!(held("--list-elf"), expected);
    assert_eq!(held("--list-ptx"), [75, 80]);
}

#[test]
fn a_file_for_hopper_is_built_for_sm_90a_alone_and_only_with_90() {
    let package = Package::new();
    fs::remove_file(package.path("cuda/one.cu")).unwrap();
    fs::rename(package.path("cuda/two.cu"), package.path("cuda/two_hopper.cu")).unwrap();
    let table = || fs::read_to_string(package.path("out/images.rs")).unwrap();
    assert!(package.compiled(&mut package.script("80,89")).is_empty());
    assert_eq!(package.compiled(&mut package.script("80,90a")), ["two_hopper.cu"]);
    assert!(table().contains(r#"&[(90, &["two"]),]"#) && table().contains("&[80];"), "{}", table());
    let fatbin = package.path("out/two_hopper.fatbin");
    let held = succeeds(Command::new("cuobjdump").arg("--list-elf").arg(fatbin));
    assert!(held.lines().count() == 1 && held.contains("sm_90a"), "{held}");
    for list in ["90", "90a"] {
        assert!(package.compiled(&mut package.script(list)).is_empty());
        assert!(table().contains("\"two\"") && table().contains("&[90];"), "{}", table());
    }
}

#[test]
fn mistakes_are_named_with_their_cure() {
    let package = Package::new();
    fails(&mut package.script("80,70"), &["GRADWIRE_CUDA_ARCHS", "\"70\"", "[75, 80,"]);
    fails(&mut package.script("ampere"), &["\"ampere\"", "such as 80,90"]);
    fails(package.script("80").env("NVCC", "/none/nvcc"), &["/none/nvcc", "scripts/with-cuda"]);

    let mut bare = package.script("80");
    bare.env_remove("NVCC").env("PATH", package.path("cuda"));
    if ["/usr/local/cuda", "/opt/cuda"].iter().any(|root| Path::new(root).join("bin/nvcc").exists())
    {
        // No variable can hide a toolkit there, so hide this one's as NVCC does.
        bare.env("NVCC", "nvcc");
    }
    fails(&mut bare, &["needs a CUDA toolkit", "CUDA_PATH", "scripts/with-cuda"]);

    package.put("cuda/one.cu", "\nnonsense");
    fails(&mut package.script("80"), &["cuda/one.cu(2): error"]);

    package.put("spy", "#!/bin/sh\necho 'Cuda compilation tools, release 11.8, V11.8.89'\n");
    succeeds(Command::new("install").args(["spy", "nvcc"].map(|name| package.path(name))));
    fails(&mut package.script("80"), &["CUDA 11.8, which is too old", "12.4 or later"]);
}
