//! Making a context current for the length of a call.

use std::ptr;

use cust::sys::{CUcontext, cuCtxGetCurrent, cuCtxSetCurrent};

use super::status::Status;
use crate::Result;

/// Puts the thread's earlier context back when it is dropped.
#[must_use]
pub(crate) struct Scope(Option<CUcontext>);

impl Scope {
    /// Changes nothing yet: for a call that makes a context current by itself.
    pub fn save() -> Result<Self> {
        let mut current = ptr::null_mut();
        // SAFETY: this only writes `current`.
        unsafe { cuCtxGetCurrent(&mut current) }.to("read the current CUDA context")?;
        Ok(Self(Some(current)))
    }

    pub fn enter(context: &cust::context::Context) -> Result<Self> {
        let mut scope = Self::save()?;
        if scope.0.take_if(|current| *current == context.as_raw()).is_none() {
            cust::context::CurrentContext::set_current(context).to("use the GPU")?;
        }
        Ok(scope)
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        if let Some(earlier) = self.0 {
            // SAFETY: it was current a moment ago. Null means that none was.
            unsafe { cuCtxSetCurrent(earlier) };
        }
    }
}
