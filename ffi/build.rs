//! Gives the shared library its soname. The ABI only grows, so the number stays.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libgradwire.so.0");
}
