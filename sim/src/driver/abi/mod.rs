//! The C functions of `libcuda.so.1`.
//!
//! Each trusts its pointers as far as `cuda.h` says that a driver may, and no further: null
//! pointers, stale handles and device addresses are all checked. Handles cross as integers.

// The names are CUDA's, and so is each function's contract.
#![allow(non_snake_case)]

mod device;
mod graph;
mod host;
mod memory;
mod module;
mod peer;
mod stream;
mod tensor_map;

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::panic::{self, AssertUnwindSafe};
use std::sync::OnceLock;
use std::time::Duration;
use std::{env, process, thread};

use super::report::{self, Report};
use super::work::IN_HOST_FUNCTION;
use super::{Call, Code, Driver, Error, Result, Settings, Shared};

/// A pointer through which a call gives a result.
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// The driver, and the process that started it. A forked child has none of its workers.
static DRIVER: OnceLock<std::result::Result<(&Shared, u32), Code>> = OnceLock::new();

thread_local! {
    /// The GPU whose context is current.
    static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Runs a call under the driver's lock, and reports its fault if it has one.
fn call(name: &'static str, body: impl FnOnce(&mut Call) -> Result<()>) -> Code {
    let Some(shared) = shared() else { return Code::NotInitialized };
    let result = panic::catch_unwind(AssertUnwindSafe(|| {
        if IN_HOST_FUNCTION.get() {
            return Err(Error::Fault(Code::NotPermitted, "a host function calls CUDA".into()));
        }
        let mut call = shared.enter(name);
        call.report.count(name);
        body(&mut call)
    }));
    let panicked = |_| Err(Error::Fault(Code::Unknown, "the simulator panicked".into()));
    match result.unwrap_or_else(panicked) {
        Ok(()) => Code::Success,
        Err(Error::Refused(code)) => code,
        Err(Error::Fault(code, message)) => {
            shared.enter(name).report.fault(&format!("{name}: {message}"));
            code
        }
    }
}

fn shared() -> Option<&'static Shared> {
    let &(shared, owner) = DRIVER.get()?.as_ref().ok()?;
    (owner == process::id()).then_some(shared)
}

/// The GPU of the thread's context, which must be usable.
fn current(driver: &Driver) -> Result<usize> {
    let missing = || Error::Fault(Code::InvalidContext, "this thread has no context".into());
    driver.usable(CURRENT.get().ok_or_else(missing)?)
}

/// Runs a call that needs a context.
fn in_context(name: &'static str, body: impl FnOnce(&mut Call, usize) -> Result<()>) -> Code {
    call(name, |driver| current(driver).and_then(|gpu| body(driver, gpu)))
}

fn give<T>(out: Out<'_, T>, value: T) -> Result<()> {
    out.ok_or_else(|| Error::invalid("the pointer for the result is null"))?.write(value);
    Ok(())
}

fn check_flags(flags: u32, known: u32) -> Result<()> {
    match flags & !known {
        0 => Ok(()),
        unknown => Err(Error::unsupported(format!("the flags {unknown:#x}"))),
    }
}

/// A fault in the settings is reported at once, as there is no driver yet to do it.
fn setting<T>(result: std::result::Result<T, String>) -> std::result::Result<T, Code> {
    result.map_err(|message| {
        report::announce(&message);
        Code::InvalidValue
    })
}

fn start() -> std::result::Result<(&'static Shared, u32), Code> {
    let settings = setting(Settings::from_env())?;
    let list = env::var_os("CUDA_VISIBLE_DEVICES");
    let visible = settings.visible(list.as_ref().map(|list| list.to_string_lossy()).as_deref())?;
    let report = setting(Report::from_env())?;
    // SAFETY: the handler never unwinds, and the C library runs it before it unloads this one.
    unsafe { libc::atexit(finish) };
    Ok((Shared::leak(Driver::new(settings, &visible, report)), process::id()))
}

extern "C" fn finish() {
    let Some(shared) = shared() else { return };
    // A thread that exits from a signal handler may hold the lock itself, and must not hang.
    for _ in 0..1000 {
        if let Some(mut call) = shared.try_enter("exit") {
            call.finish();
            return call.report.write_calls();
        }
        thread::sleep(Duration::from_millis(1));
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> Code {
    match DRIVER.get_or_init(start) {
        Ok(_) => call("cuInit", |_| check_flags(flags, 0)),
        Err(code) => *code,
    }
}

/// Like the next two, it works without `cuInit`.
#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<'_, u32>) -> Code {
    let given = setting(Settings::from_env()).ok().and_then(|settings| {
        let (major, minor) = settings.driver;
        give(version, 1000 * major + 10 * minor).ok()
    });
    given.map_or(Code::InvalidValue, |()| Code::Success)
}

fn give_text(out: Out<'_, *const c_char>, text: Option<&'static CStr>) -> Code {
    match (give(out, text.map_or(std::ptr::null(), CStr::as_ptr)), text) {
        (Ok(()), Some(_)) => Code::Success,
        _ => Code::InvalidValue,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: u32, name: Out<'_, *const c_char>) -> Code {
    give_text(name, Code::describe(code).map(|(name, _)| name))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: u32, text: Out<'_, *const c_char>) -> Code {
    give_text(text, Code::describe(code).map(|(_, text)| text))
}
