//! What all handles share: a tag, a lock, the last error, and the fence that no panic crosses.

use std::any::Any;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, TryLockError};

use gradwire::{Error, ErrorKind, Result};

use crate::call::{Call, c_string};
use crate::status::{self, *};

/// Runs `|state, call| …` on a handle of the caller's, and gives its status.
macro_rules! enter {
    ($handle:expr, $body:expr) => {{
        let body = $crate::handle::body_for($handle, $body);
        // SAFETY: the caller of an exported function keeps the header's rules.
        unsafe { $crate::handle::run($handle, body) }
    }};
}

/// An opaque type of the header's, which is the state of a handle.
pub(crate) trait State: Default + Send {
    /// Tells this type's handles from others'.
    const TAG: u64;

    /// A fault has left it unusable, which whoever waits for it must learn.
    fn break_off(&mut self, _error: &Error) {}
}

/// What a pointer to a [`State`] really points at.
#[repr(C)]
struct Handle<T> {
    tag: u64,
    slot: Mutex<Slot<T>>,
}

#[derive(Default)]
struct Slot<T> {
    state: T,
    message: CString,
    /// The strings that the last call gave out.
    lent: Vec<CString>,
    is_broken: bool,
}

/// Gives a closure its types, outside the `unsafe` block that runs it.
pub(crate) fn body_for<T, F: FnOnce(&mut T, &Call) -> Result<()>>(_: *mut T, body: F) -> F {
    body
}

pub(crate) fn new<T: State>() -> *mut T {
    Box::into_raw(Box::new(Handle::<T> { tag: T::TAG, slot: Mutex::default() })).cast()
}

/// # Safety
///
/// `handle` is null, or a handle of any type that stays until the guard is dropped.
unsafe fn lock<'h, T: State>(handle: *const T) -> Result<MutexGuard<'h, Slot<T>>, gw_status> {
    let handle = handle.cast::<Handle<T>>();
    // SAFETY: every type of handle starts with its tag.
    if handle.is_null() || !handle.is_aligned() || unsafe { *handle.cast::<u64>() } != T::TAG {
        return Err(GW_ERROR_HANDLE);
    }
    // SAFETY: only a `Handle<T>` has this tag.
    match unsafe { &(*handle).slot }.try_lock() {
        Ok(slot) => Ok(slot),
        Err(TryLockError::Poisoned(slot)) => Ok(slot.into_inner()),
        Err(TryLockError::WouldBlock) => Err(GW_ERROR_BUSY),
    }
}

/// # Safety
///
/// The handle, and every pointer that `body` gives its [`Call`], keep the header's rules.
pub(crate) unsafe fn run<T: State>(
    handle: *mut T,
    body: impl FnOnce(&mut T, &Call) -> Result<()>,
) -> gw_status {
    // SAFETY: the caller's.
    let (mut slot, call) = match unsafe { lock(handle) } {
        // SAFETY: the caller's.
        Ok(slot) => (slot, unsafe { Call::new() }),
        Err(status) => return status,
    };
    if slot.is_broken {
        return GW_ERROR_INTERNAL;
    }
    let (status, message) = match catch_unwind(AssertUnwindSafe(|| body(&mut slot.state, &call))) {
        Ok(Ok(())) => (GW_OK, String::new()),
        Ok(Err(error)) => (status::of_error(&error), error.to_string()),
        Err(panic) => {
            let error = fault(&*panic);
            slot.is_broken = true;
            let _ = catch_unwind(AssertUnwindSafe(|| slot.state.break_off(&error)));
            (GW_ERROR_INTERNAL, error.to_string())
        }
    };
    // Only now, since the last call's strings may have been this one's arguments.
    slot.lent = call.into_lent();
    if status != GW_OK || !slot.message.is_empty() {
        slot.message = c_string(&message);
    }
    status
}

/// Lends a second handle, the argument `name`, to a call on another.
///
/// # Safety
///
/// As for [`lock`].
pub(crate) unsafe fn borrow<T: State>(
    name: &str,
    handle: *mut T,
    body: impl FnOnce(&mut T) -> Result<()>,
) -> Result<()> {
    // SAFETY: the caller's.
    let mut slot = unsafe { lock(handle) }.map_err(|status| match status {
        GW_ERROR_BUSY => refusal(format!("another call is using {name}; give each thread its own")),
        _ => refusal(format!("{name} is null, or another type of handle")),
    })?;
    ensure!(!slot.is_broken, "{name} has met a fault in gradwire; free it, and make another");
    catch_unwind(AssertUnwindSafe(|| body(&mut slot.state))).unwrap_or_else(|panic| {
        let error = fault(&*panic);
        (slot.is_broken, slot.message) = (true, c_string(&error.to_string()));
        slot.state.break_off(&error);
        std::panic::resume_unwind(panic)
    })
}

fn fault(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no reason is known");
    Error::new(ErrorKind::Runtime, format!("a fault in gradwire: {text}; please report it"))
}

/// # Safety
///
/// As for [`lock`].
pub(crate) unsafe fn message<T: State>(handle: *const T) -> *const c_char {
    // SAFETY: the caller's.
    unsafe { lock(handle) }.map_or_else(|status| gw_status_text(status), |it| it.message.as_ptr())
}

/// # Safety
///
/// As for [`lock`], and no call on the handle starts later.
pub(crate) unsafe fn free<T: State>(handle: *mut T) -> gw_status {
    // SAFETY: the caller's.
    match unsafe { lock(handle) } {
        Ok(slot) => drop(slot),
        Err(status) => return if handle.is_null() { GW_OK } else { status },
    }
    // SAFETY: `new` made it, and no call is using it.
    let handle = unsafe { Box::from_raw(handle.cast::<Handle<T>>()) };
    catch_unwind(AssertUnwindSafe(|| drop(handle))).map_or(GW_ERROR_INTERNAL, |()| GW_OK)
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[derive(Default)]
    struct Probe(Option<String>);

    impl State for Probe {
        const TAG: u64 = 1;

        fn break_off(&mut self, error: &Error) {
            self.0 = Some(error.to_string());
        }
    }

    #[test]
    fn a_panic_becomes_a_status_and_breaks_both_handles_of_its_call() {
        let (first, second) = (new::<Probe>(), new::<Probe>());
        // SAFETY: both handles are live until they are freed at the end.
        unsafe {
            let status = run(first, |_, _| borrow("second", second, |_| panic!("index {}", 7)));
            assert_eq!(status, GW_ERROR_INTERNAL);
            for handle in [first, second] {
                assert_eq!(run(handle, |_, _| Ok(())), GW_ERROR_INTERNAL);
                let text = CStr::from_ptr(message(handle)).to_str().unwrap();
                assert_eq!(text, "a fault in gradwire: index 7; please report it");
                assert_eq!(lock(handle).unwrap().state.0.as_deref(), Some(text));
                assert_eq!(free(handle), GW_OK);
            }
        }
    }

    #[test]
    fn a_handle_in_use_is_neither_entered_nor_freed() {
        let handle = new::<Probe>();
        // SAFETY: the handle is live until it is freed at the end.
        unsafe {
            let mut inner = [GW_OK; 2];
            let status = run(handle, |_, _| {
                inner = [run(handle, |_, _| Ok(())), free(handle)];
                Ok(())
            });
            assert_eq!((status, inner), (GW_OK, [GW_ERROR_BUSY; 2]));
            assert_eq!(free(handle), GW_OK);
        }
    }
}
