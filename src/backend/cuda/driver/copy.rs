//! A stream's copies. Each checks that its two sides are of one length.

use std::ops::RangeBounds;

use cust::sys;

use super::pinned::Copies;
use super::status::Status;
use super::view::within;
use super::{Pinned, Stream, View, ViewMut, lock};
use crate::Result;
use crate::error::ensure;
use crate::tensor::Element;

impl Stream {
    /// Copies to the GPU, and waits for the stream. [`Self::upload_pinned`] does not wait.
    pub fn upload<T: Element>(&mut self, from: &[T], to: ViewMut<'_, T>) -> Result<()> {
        if has_work(from.len(), to.len())? {
            // SAFETY: `from` is borrowed until the copy has finished.
            unsafe { self.queue_upload(from.as_ptr(), &to) }?;
            self.synchronize()?;
        }
        Ok(())
    }

    /// Copies from the GPU, and waits for the stream. [`Self::download_pinned`] does not wait.
    pub fn download<T: Element>(&mut self, from: View<'_, T>, to: &mut [T]) -> Result<()> {
        self.inspect(from, to)?;
        self.device().check_alarms()
    }

    /// As [`Self::download`], for memory that means something even if work was cut short.
    pub(crate) fn inspect<T: Element>(&mut self, from: View<'_, T>, to: &mut [T]) -> Result<()> {
        if has_work(from.len(), to.len())? {
            // SAFETY: `to` is borrowed until the copy has finished.
            unsafe { self.queue_download(from, to.as_mut_ptr()) }?;
            self.await_end()?;
        }
        Ok(())
    }

    /// Queues a copy of the elements in `range` to the GPU.
    pub fn upload_pinned<T: Element>(
        &mut self,
        from: &Pinned<T>,
        range: impl RangeBounds<usize>,
        to: ViewMut<'_, T>,
    ) -> Result<()> {
        let range = within(range, from.len())?;
        if has_work(range.len(), to.len())? {
            self.stage(from, |stream, _| {
                // SAFETY: the range is within `from`, which is not changed or freed until the event
                // that follows this copy.
                unsafe { stream.queue_upload(from.at(range.start), &to) }
            })?;
        }
        Ok(())
    }

    /// Queues a copy from the GPU to the elements in `range`.
    pub fn download_pinned<T: Element>(
        &mut self,
        from: View<'_, T>,
        to: &mut Pinned<T>,
        range: impl RangeBounds<usize>,
    ) -> Result<()> {
        let range = within(range, to.len())?;
        if has_work(from.len(), range.len())? {
            self.stage(to, |stream, copies| {
                copies.writing = true;
                // SAFETY: the range is within `to`, which is not read, changed or freed until the
                // event that follows this copy.
                unsafe { stream.queue_download(from, to.at(range.start)) }
            })?;
        }
        Ok(())
    }

    /// Queues a copy within the GPU.
    pub fn copy<T: Element>(&mut self, from: View<'_, T>, to: ViewMut<'_, T>) -> Result<()> {
        if !has_work(from.len(), to.len())? {
            return Ok(());
        }
        let _scope = self.device().enter()?;
        self.will_read(from)?;
        self.will_write(&to)?;
        let (to, bytes) = (to.address(), from.bytes());
        // SAFETY: both views have this length, and their buffers know of the copy.
        unsafe { sys::cuMemcpyDtoDAsync_v2(to, from.address(), bytes, self.ready()?) }
            .to("copy within the GPU")
    }

    /// Queues a fill with zeros.
    pub fn zero<T: Element>(&mut self, view: ViewMut<'_, T>) -> Result<()> {
        if view.is_empty() {
            return Ok(());
        }
        let _scope = self.device().enter()?;
        self.will_write(&view)?;
        // SAFETY: the view has this length, and its buffer knows of the fill.
        unsafe { sys::cuMemsetD8Async(view.address(), 0, view.as_view().bytes(), self.ready()?) }
            .to("zero the GPU's memory")
    }

    /// Queues a copy between the earlier ones of `pinned` and its event.
    fn stage<T: Element>(
        &mut self,
        pinned: &Pinned<T>,
        copy: impl FnOnce(&Self, &mut Copies) -> Result<()>,
    ) -> Result<()> {
        self.device().check_owns("pinned memory", &pinned.device)?;
        let _scope = self.device().enter()?;
        let mut copies = lock(&pinned.copies);
        self.wait(&copies.done)?;
        copy(self, &mut copies)?;
        self.record(&mut copies.done).or_else(|error| self.synchronize().and(Err(error)))
    }

    /// # Safety
    ///
    /// `from` has as many elements as `to`, and stays unchanged until the copy has finished.
    unsafe fn queue_upload<T: Element>(&self, from: *const T, to: &ViewMut<'_, T>) -> Result<()> {
        let _scope = self.device().enter()?;
        self.will_write(to)?;
        let bytes = to.as_view().bytes();
        // SAFETY: the caller's promise, and the buffer knows of the copy.
        unsafe { sys::cuMemcpyHtoDAsync_v2(to.address(), from.cast(), bytes, self.ready()?) }
            .to("copy to the GPU")
    }

    /// # Safety
    ///
    /// `to` has as many elements as `from`, and stays untouched until the copy has finished.
    unsafe fn queue_download<T: Element>(&self, from: View<'_, T>, to: *mut T) -> Result<()> {
        let _scope = self.device().enter()?;
        self.will_read(from)?;
        // SAFETY: the caller's promise, and the buffer knows of the copy.
        unsafe { sys::cuMemcpyDtoHAsync_v2(to.cast(), from.address(), from.bytes(), self.ready()?) }
            .to("copy from the GPU")
    }
}

fn has_work(from: usize, to: usize) -> Result<bool> {
    ensure!(from == to, "cannot copy {from} elements into {to}; slice both sides to one length");
    Ok(from > 0)
}
