//! With the feature `cuda`, compiles the kernels in `cuda/` and the link to NVIDIA's driver.

#[cfg(feature = "cuda")]
#[path = "build/mod.rs"]
mod cuda;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "cuda")]
    if let Err(message) = cuda::build() {
        eprintln!("error: {message}");
        std::process::exit(1);
    }
}
