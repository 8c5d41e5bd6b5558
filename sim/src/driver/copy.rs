//! Copies and memsets. Each returns as early as CUDA's rules on synchronisation let it.

use super::queue::Nanoseconds;
use super::report::Record;
use super::work::{Target, Work};
use super::{Call, Error, Handle, Result};

/// The time model: a fixed cost, and the bytes a nanosecond over PCIe and within a GPU.
const LATENCY: Nanoseconds = 2000;
const LINK_RATE: usize = 25;
const DEVICE_RATE: usize = 1000;

fn duration(bytes: usize, rate: usize) -> Nanoseconds {
    LATENCY + (bytes / rate) as Nanoseconds
}

/// Which form of a call the program used.
#[derive(Clone, Copy)]
pub enum Form {
    /// The one on the default stream, with no `Async` in its name.
    Plain,
    Async(Handle),
}

impl Call {
    pub fn upload(&mut self, gpu: usize, to: u64, from: &[u8], form: Form) -> Result<()> {
        let bytes = from.len();
        let Some(stream) = self.prepare(gpu, form, &[to], bytes)? else { return Ok(()) };
        let span = self.pinned_span(from)?;
        let pinned = span.is_some();
        self.report.write(&Record::Copy { direction: "upload", bytes, pinned, stream });
        let work = match span {
            Some(from) => Work::Upload { to, from },
            None => {
                match form {
                    Form::Plain => self.synchronize_default(stream)?,
                    Form::Async(_) => self.may_wait(gpu, Some(stream)),
                }
                // The call returns once the bytes are staged, and before they land.
                let staged = if self.settings.launch_only { Vec::new() } else { from.to_vec() };
                Work::Staged { to, staged }
            }
        };
        let mark = self.enqueue(stream, work, duration(bytes, LINK_RATE), None)?;
        if pinned && matches!(form, Form::Plain) { self.wait(gpu, &[mark]) } else { Ok(()) }
    }

    pub fn download(&mut self, gpu: usize, to: &mut [u8], from: u64, form: Form) -> Result<()> {
        let bytes = to.len();
        let Some(stream) = self.prepare(gpu, form, &[from], bytes)? else { return Ok(()) };
        let span = self.pinned_span(to)?;
        let (pinned, time) = (span.is_some(), duration(bytes, LINK_RATE));
        self.report.write(&Record::Copy { direction: "download", bytes, pinned, stream });
        if let (Some(to), Form::Async(_)) = (span, form) {
            return self.enqueue(stream, Work::Download { to, from }, time, None).map(drop);
        }
        let mark = self.enqueue(stream, Work::Nothing, time, None)?;
        self.wait(gpu, &[mark])?;
        let (memory, launch_only) = (self.gpus[gpu].memory.clone(), self.settings.launch_only);
        Ok(self.unlocked(|| Target { memory: &memory, launch_only }.read(from, to))?)
    }

    pub fn copy(&mut self, gpu: usize, to: u64, from: u64, bytes: usize, form: Form) -> Result<()> {
        let Some(stream) = self.prepare(gpu, form, &[to, from], bytes)? else { return Ok(()) };
        if to.abs_diff(from) < bytes as u64 {
            return Err(Error::invalid("the source and the destination of a copy overlap"));
        }
        self.report.write(&Record::Copy { direction: "device", bytes, pinned: false, stream });
        let work = Work::Copy { to, from, bytes };
        self.enqueue(stream, work, duration(2 * bytes, DEVICE_RATE), None).map(drop)
    }

    /// Sets `count` elements to `pattern`. Neither form waits.
    pub fn fill(
        &mut self,
        gpu: usize,
        to: u64,
        pattern: &[u8],
        count: usize,
        form: Form,
    ) -> Result<()> {
        let (size, bytes) = (pattern.len(), pattern.len().saturating_mul(count));
        let Some(stream) = self.prepare(gpu, form, &[to], bytes)? else { return Ok(()) };
        if !to.is_multiple_of(size as u64) {
            return Err(Error::invalid(format!("{to:#x} is not aligned to {size} bytes")));
        }
        let work = Work::Fill { to, pattern: pattern.to_vec(), count };
        self.enqueue(stream, work, duration(bytes, DEVICE_RATE), None).map(drop)
    }

    /// Checks a call's stream and device addresses, and gives the stream unless there are no bytes.
    fn prepare(
        &self,
        gpu: usize,
        form: Form,
        addresses: &[u64],
        bytes: usize,
    ) -> Result<Option<Handle>> {
        let stream =
            self.own_stream(gpu, if let Form::Async(stream) = form { stream } else { 0 })?;
        if bytes == 0 {
            return Ok(None);
        }
        addresses.iter().try_for_each(|&address| self.gpus[gpu].memory.check(address, bytes))?;
        Ok(Some(stream))
    }

    /// Waits for the default stream, and for the streams that it waits for.
    fn synchronize_default(&mut self, stream: Handle) -> Result<()> {
        let mark = self.enqueue(stream, Work::Nothing, 0, None)?;
        self.wait(mark.gpu, &[mark])
    }
}
