//! The C functions of `libcuda.so.1`.
//!
//! Each trusts its pointers as far as `cuda.h` says that a driver may, and no further: null
//! pointers, stale handles and device addresses are all checked. Handles cross as integers.

// The names are CUDA's, and so is each function's contract.
#![allow(non_snake_case)]

mod device;
mod memory;
mod module;
mod stream;

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, OnceLock, PoisonError, TryLockError};

use super::report::{self, Report};
use super::{Code, Driver, Error, Result, Settings};

/// A pointer through which a call gives a result.
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

static DRIVER: OnceLock<std::result::Result<Mutex<Driver>, Code>> = OnceLock::new();

thread_local! {
    /// The GPU whose context is current.
    static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Runs a call under the driver's lock, and reports its fault if it has one.
fn call(name: &'static str, body: impl FnOnce(&mut Driver) -> Result<()>) -> Code {
    let Some(Ok(driver)) = DRIVER.get() else { return Code::NotInitialized };
    let mut driver = driver.lock().unwrap_or_else(PoisonError::into_inner);
    driver.call = name;
    let result = panic::catch_unwind(AssertUnwindSafe(|| body(&mut driver)))
        .unwrap_or_else(|_| Err(Error::Fault(Code::Unknown, "the simulator panicked".into())));
    match result {
        Ok(()) => Code::Success,
        Err(Error::Refused(code)) => code,
        Err(Error::Fault(code, message)) => {
            driver.report.fault(&format!("{name}: {message}"));
            code
        }
    }
}

/// The GPU of the thread's context, which must be usable.
fn current(driver: &Driver) -> Result<usize> {
    let missing = || Error::Fault(Code::InvalidContext, "this thread has no context".into());
    driver.usable(CURRENT.get().ok_or_else(missing)?)
}

/// Runs a call that needs a context.
fn in_context(name: &'static str, body: impl FnOnce(&mut Driver, usize) -> Result<()>) -> Code {
    call(name, |driver| body(driver, current(driver)?))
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

fn start() -> std::result::Result<Mutex<Driver>, Code> {
    let settings = setting(Settings::from_env())?;
    if settings.gpus == 0 {
        return Err(Code::NoDevice);
    }
    let report = setting(Report::from_env())?;
    // SAFETY: the handler never unwinds, and the C library runs it before it unloads this one.
    unsafe { libc::atexit(finish) };
    Ok(Mutex::new(Driver::new(settings, report)))
}

extern "C" fn finish() {
    let Some(Ok(driver)) = DRIVER.get() else { return };
    // A process that exits while another thread is inside a call must not hang.
    if !matches!(driver.try_lock(), Err(TryLockError::WouldBlock)) {
        call("exit", |driver| {
            driver.finish();
            Ok(())
        });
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
