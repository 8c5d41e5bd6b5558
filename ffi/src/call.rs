//! Checked access to the caller's pointers, for the length of one call.

use std::cell::RefCell;
use std::ffi::{CStr, CString, OsStr, c_char};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use gradwire::Result;

use crate::handle::{self, State};
use crate::status::refusal;

/// Marks structs of the header's that start with their own size.
macro_rules! size_tagged {
    ($($name:ident),+) => {$(
        const _: () = assert!(std::mem::offset_of!($name, size) == 0);
        // SAFETY: its fields are numbers and pointers, and the first is its size.
        unsafe impl $crate::call::Tagged for $name {
            const NAME: &str = stringify!($name);
        }
    )+};
}

/// # Safety
///
/// It starts with a `usize`, and any bits are a value of it.
pub(crate) unsafe trait Tagged: Copy {
    const NAME: &str;
}

/// Proof that the pointers at hand came from a caller who keeps the header's rules. Its methods are
/// safe for those pointers alone.
pub(crate) struct Call {
    /// The bytes of each operand so far, and whether it is written.
    claims: RefCell<Vec<(&'static str, Range<usize>, bool)>>,
    lent: RefCell<Vec<CString>>,
}

impl Call {
    /// # Safety
    ///
    /// Every pointer that its methods get keeps the header's rules, until it is dropped.
    pub unsafe fn new() -> Self {
        Self { claims: RefCell::default(), lent: RefCell::default() }
    }

    /// A copy of a descriptor.
    pub fn read<T: Tagged>(&self, name: &str, from: *const T) -> Result<T> {
        check_tag(name, from)?;
        // SAFETY: its size says that all of it is there.
        Ok(unsafe { from.read() })
    }

    /// A struct to fill in. Take it before any work, so that a bad one changes nothing.
    pub fn reply<T: Tagged>(&self, name: &str, to: *mut T) -> Result<Out<T>> {
        check_tag(name, to).map(|()| Out(to))
    }

    /// A place for one result.
    pub fn out<T: Copy>(&self, name: &str, to: *mut T) -> Result<Out<T>> {
        extent(name, to, 1).map(|_| Out(to))
    }

    /// A copy of an array of numbers or of plain structs.
    pub fn list<T: Copy>(&self, name: &str, from: *const T, len: usize) -> Result<Vec<T>> {
        if extent(name, from, len)?.is_empty() {
            return Ok(Vec::new());
        }
        let mut copy = Vec::new();
        ensure!(
            copy.try_reserve_exact(len).is_ok(),
            "{name} has {len} elements, which is too many"
        );
        // SAFETY: the caller has `len` elements there.
        copy.extend_from_slice(unsafe { std::slice::from_raw_parts(from, len) });
        Ok(copy)
    }

    pub fn text(&self, name: &str, from: *const c_char) -> Result<String> {
        let bytes = self.path(name, from)?.into_os_string();
        bytes.into_string().map_err(|bytes| refusal(format!("{name} is not UTF-8: {bytes:?}")))
    }

    pub fn optional_text(&self, name: &str, from: *const c_char) -> Result<Option<String>> {
        (!from.is_null()).then(|| self.text(name, from)).transpose()
    }

    pub fn path(&self, name: &str, from: *const c_char) -> Result<PathBuf> {
        extent(name, from, 1)?;
        // SAFETY: the caller's strings end with a zero.
        Ok(OsStr::from_bytes(unsafe { CStr::from_ptr(from) }.to_bytes()).into())
    }

    /// A string that lasts until the handle's next call ends.
    pub fn lend(&self, text: &str) -> *const c_char {
        let mut lent = self.lent.borrow_mut();
        lent.push(c_string(text));
        lent[lent.len() - 1].as_ptr()
    }

    pub fn into_lent(self) -> Vec<CString> {
        self.lent.into_inner()
    }

    /// Runs `body` on another of the caller's handles.
    pub fn borrow<T: State>(
        &self,
        name: &str,
        other: *mut T,
        body: impl FnOnce(&mut T) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller's handles are null or live.
        unsafe { handle::borrow(name, other, body) }
    }

    /// Checks an operand in any memory, and that what is written overlaps no other.
    pub fn claim<T>(
        &self,
        name: &'static str,
        at: *const T,
        len: usize,
        writes: bool,
    ) -> Result<()> {
        let (bytes, mut claims) = (extent(name, at, len)?, self.claims.borrow_mut());
        let clash = claims.iter().find(|(_, other, is_written)| {
            (writes || *is_written) && bytes.start.max(other.start) < bytes.end.min(other.end)
        });
        if let Some((other, ..)) = clash {
            return Err(refusal(format!("{name} overlaps {other}; give a result its own memory")));
        }
        claims.push((name, bytes, writes));
        Ok(())
    }
}

/// A checked place of the caller's, for the call that made it.
pub(crate) struct Out<T>(*mut T);

impl<T: Copy> Out<T> {
    pub fn set(self, value: T) {
        // SAFETY: it is the caller's, aligned and not null.
        unsafe { self.0.write(value) }
    }
}

/// The addresses of an array. An empty one may be anywhere.
fn extent<T>(name: &str, start: *const T, len: usize) -> Result<Range<usize>> {
    if len == 0 {
        return Ok(0..0);
    }
    ensure!(!start.is_null(), "{name} is null");
    ensure!(start.is_aligned(), "{name} at {start:p} is not aligned to {} bytes", align_of::<T>());
    let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| isize::try_from(bytes).is_ok());
    let end = bytes.and_then(|bytes| start.addr().checked_add(bytes));
    let end =
        end.ok_or_else(|| refusal(format!("{name} has {len} elements, which is too many")))?;
    Ok(start.addr()..end)
}

fn check_tag<T: Tagged>(name: &str, at: *const T) -> Result<()> {
    extent(name, at, 1)?;
    // SAFETY: even a struct of another version starts with its size.
    let (size, ours) = (unsafe { at.cast::<usize>().read() }, size_of::<T>());
    ensure!(
        size == ours,
        "{name}.size is {size}, but this library's {0} has {ours} bytes; set it to sizeof({0}), and \
         use a library that is no older than the header",
        T::NAME
    );
    Ok(())
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

pub(crate) fn duration(name: &str, seconds: f64) -> Result<Duration> {
    Duration::try_from_secs_f64(seconds).map_err(|_| {
        refusal(format!("{name} is {seconds}; give a finite time that is not negative"))
    })
}
