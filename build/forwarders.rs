//! Stands in for `libcuda` at link time, with functions that load the driver when first called.
//!
//! cust links `-lcuda`, which would stop the program from starting without a driver. These
//! definitions take its place. They cover all of `cuda.h`, and not only what cust calls, since the
//! program's own calls to the driver are bound to them too.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use super::Result;
use super::toolkit::{Toolkit, run};

const SHARED_PART: &str = "build/forwarders.c";
const LIBRARY: &str = "gradwire_forwarders";

pub fn build(toolkit: &Toolkit, out: &Path) -> Result<()> {
    println!("cargo::rerun-if-changed={SHARED_PART}");
    // nvcc knows where its cuda.h is, however the toolkit was packaged.
    let header = run(toolkit.command().args(["-E", "-Xcompiler=-P", SHARED_PART]))?;
    let mut source = header.clone();
    for (name, parameters) in header.split(';').filter_map(prototype) {
        define(&mut source, name, parameters)?;
    }

    let file = out.join("forwarders.i");
    let archive = out.join(format!("lib{LIBRARY}.a"));
    // `-lcuda` must find something. A copy serves even a program that links none of gradwire.
    let stand_in = out.join("libcuda.a");
    if !stand_in.is_file() || fs::read_to_string(&file).ok().as_ref() != Some(&source) {
        let _ = fs::remove_file(&stand_in);
        fs::write(&file, source)?;
        let mut build = cc::Build::new();
        build.file(file).opt_level(1).debug(false).warnings(false).cargo_metadata(false);
        build.flag("-fno-inline").try_compile(LIBRARY)?;
        fs::copy(archive, stand_in)?;
    }
    println!("cargo::rustc-link-search=native={}", out.display());
    // cust comes after this crate on the linker's command line, so nothing has asked for these yet.
    println!("cargo::rustc-link-lib=static:+whole-archive={LIBRARY}");
    Ok(())
}

/// The name and parameters in `CUresult cuName(parameters)`.
fn prototype(statement: &str) -> Option<(&str, &str)> {
    let (name, rest) = statement.trim().strip_prefix("CUresult ")?.split_once('(')?;
    Some((name.trim(), rest.strip_suffix(')')?)).filter(|(name, _)| name.starts_with("cu"))
}

fn define(source: &mut String, name: &str, parameters: &str) -> std::fmt::Result {
    let last_words = parameters.split(',').filter_map(|parameter| {
        parameter.trim().rsplit(|c: char| c == '*' || c.is_whitespace()).next()
    });
    let arguments: Vec<_> = last_words.filter(|&word| word != "void").collect();
    writeln!(
        source,
        "__attribute__((weak, visibility(\"hidden\"))) CUresult {name}({parameters}) {{\n    \
             static void *slot_;\n    \
             __typeof__({name}) *real_ = find(&slot_, \"{name}\");\n    \
             return known(real_ ? real_({}) : absent());\n\
         }}",
        arguments.join(", ")
    )
}
