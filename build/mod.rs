//! Turns each `cuda/*.cu` into a fatbin, and lists them in `$OUT_DIR/images.rs` for the library.

mod architectures;
mod forwarders;
mod jobs;
mod kernels;
mod toolkit;

use std::path::PathBuf;
use std::{env, fs};

use architectures::Architectures;
use kernels::{Compiler, Image};
use toolkit::Toolkit;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub fn build() -> Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo did not set OUT_DIR")?);
    // For tests/cuda_build, which runs this program on kernels of its own.
    println!("cargo::rustc-env=GRADWIRE_BUILD_SCRIPT={}", env::current_exe()?.display());
    println!("cargo::rustc-env=GRADWIRE_TARGET={}", env::var("TARGET")?);
    // docs.rs has no toolkit, and links nothing.
    if variable("DOCS_RS").is_some() {
        return Ok(fs::write(out.join("images.rs"), table((0, 0), &[], &[]))?);
    }
    let toolkit = Toolkit::find()?;
    let architectures = Architectures::choose(&toolkit)?;
    forwarders::build(&toolkit, &out)?;

    let compiler = Compiler::new(&toolkit, &architectures, &out)?;
    let images = jobs::map(kernels::sources()?, |source| compiler.compile(source))?;
    let mut images: Vec<_> = images.into_iter().flatten().collect();
    images.sort_by(|a, b| a.fatbin.cmp(&b.fatbin));
    let table = table(toolkit.version, architectures.machine_codes(), &images);
    Ok(fs::write(out.join("images.rs"), table)?)
}

/// The value of an environment variable that the build depends on. An empty one counts as unset.
fn variable(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The Rust source that `src/backend/cuda/driver/images.rs` includes.
fn table(toolkit: (u32, u32), machine_codes: &[u32], images: &[Image]) -> String {
    let entries = images.iter().map(|Image { fatbin, kernels }| {
        let kernels = kernels.iter().map(|(ptx, names)| format!("({ptx}, &{names:?}),"));
        let kernels: String = kernels.collect();
        format!("    Image {{ fatbin: embed!({fatbin:?}), kernels: &[{kernels}] }},\n")
    });
    format!(
        "const TOOLKIT: (u32, u32) = {toolkit:?};\n\
         const MACHINE_CODES: &[u32] = &{machine_codes:?};\n\
         static IMAGES: &[Image] = &[\n{}];\n",
        entries.collect::<String>()
    )
}
