//! The driver's lock, which a call gives up for as long as it blocks.

use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Duration;

use super::Driver;

/// What the program's threads and the workers share.
pub struct Shared {
    driver: Mutex<Driver>,
    /// An operation has ended.
    pub progress: Condvar,
    /// An operation can start.
    pub work: Condvar,
}

impl Shared {
    /// It lasts as long as the process, as its workers do.
    pub fn leak(driver: Driver) -> &'static Self {
        let (progress, work) = (Condvar::new(), Condvar::new());
        Box::leak(Box::new(Self { driver: Mutex::new(driver), progress, work }))
    }

    pub fn enter(&'static self, name: &'static str) -> Call {
        Call { shared: self, name, guard: Some(self.lock()) }
    }

    pub fn try_enter(&'static self, name: &'static str) -> Option<Call> {
        let guard = match self.driver.try_lock() {
            Ok(guard) => guard,
            Err(TryLockError::Poisoned(error)) => error.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        Some(Call { shared: self, name, guard: Some(guard) })
    }

    fn lock(&self) -> MutexGuard<'_, Driver> {
        self.driver.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A thread's hold on the driver. The methods that may block are this type's, and not
/// [`Driver`]'s: across one of them, other threads may change anything.
pub struct Call {
    pub shared: &'static Shared,
    /// The API call in progress, for the report.
    pub name: &'static str,
    guard: Option<MutexGuard<'static, Driver>>,
}

impl Call {
    pub fn unlocked<T>(&mut self, body: impl FnOnce() -> T) -> T {
        self.guard = None;
        let result = body();
        self.guard = Some(self.shared.lock());
        result
    }

    /// Sleeps until a signal, or for no reason.
    pub fn sleep(&mut self, signal: &Condvar) {
        let guard = self.guard.take().expect("it holds the lock");
        self.guard = Some(signal.wait(guard).unwrap_or_else(PoisonError::into_inner));
    }

    pub fn sleep_at_most(&mut self, signal: &Condvar, most: Duration) {
        let guard = self.guard.take().expect("it holds the lock");
        let woken = signal.wait_timeout(guard, most);
        self.guard = Some(woken.unwrap_or_else(PoisonError::into_inner).0);
    }
}

impl Deref for Call {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        self.guard.as_ref().expect("it holds the lock")
    }
}

impl DerefMut for Call {
    fn deref_mut(&mut self) -> &mut Driver {
        self.guard.as_mut().expect("it holds the lock")
    }
}
