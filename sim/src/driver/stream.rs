//! Streams and events, as the program names them.

use super::queue::{Mark, Nanoseconds, Queue, Work};
use super::{Code, Driver, Error, Handle, Result, stale};

/// The handles that stand for the default stream, and the one for a stream of the thread's own.
pub const DEFAULT_STREAMS: [Handle; 2] = [0, 1];
const PER_THREAD_STREAM: Handle = 2;

pub struct Event {
    pub gpu: usize,
    timed: bool,
    /// Where it was last recorded.
    mark: Option<Mark>,
}

impl Driver {
    pub fn create_stream(&mut self, gpu: usize, non_blocking: bool) -> Handle {
        let stream = self.new_handle();
        self.queues.insert(stream, Queue::new(gpu, stream, non_blocking));
        stream
    }

    /// The queue of a stream that the program created.
    pub fn queue(&self, stream: Handle) -> Result<&Queue> {
        if stream == PER_THREAD_STREAM {
            return Err(Error::unsupported("per-thread default streams"));
        }
        let queue = self.queues.get(&stream).filter(|queue| !queue.destroyed);
        let queue = queue.ok_or_else(|| stale("stream", stream))?;
        self.usable(queue.gpu)?;
        Ok(queue)
    }

    /// Resolves a stream that must belong to `gpu`.
    pub fn own_stream(&self, gpu: usize, stream: Handle) -> Result<Handle> {
        let is_default = DEFAULT_STREAMS.contains(&stream);
        let stream = if is_default { self.gpus[gpu].default_stream } else { stream };
        let owner = self.queue(stream)?.gpu;
        if owner != gpu {
            let message = format!("a stream of GPU {owner} is used for work of GPU {gpu}");
            return Err(Error::Fault(Code::InvalidHandle, message));
        }
        Ok(stream)
    }

    /// Destroys a stream. Its queued work still runs.
    pub fn destroy_stream(&mut self, stream: Handle) -> Result<()> {
        if self.queue(stream)?.is_idle() {
            self.queues.remove(&stream);
        }
        self.queues.entry(stream).and_modify(|queue| queue.destroyed = true);
        Ok(())
    }

    pub fn synchronize_stream(&mut self, stream: Handle) -> Result<()> {
        self.stream_ends(stream)?.into_iter().try_for_each(|end| self.wait(end))
    }

    pub fn query_stream(&mut self, stream: Handle) -> Result<()> {
        self.stream_ends(stream)?.into_iter().try_for_each(|end| self.query(end))
    }

    /// The points that make a stream idle. The default stream answers for the blocking ones too.
    fn stream_ends(&self, stream: Handle) -> Result<Vec<Mark>> {
        let queue = self.queue(stream)?;
        let mut ends = vec![queue.end];
        if stream == self.gpus[queue.gpu].default_stream {
            ends.extend(self.implicit_waits(stream));
        }
        Ok(ends)
    }

    pub fn create_event(&mut self, gpu: usize, timed: bool) -> Handle {
        let event = self.new_handle();
        self.events.insert(event, Event { gpu, timed, mark: None });
        event
    }

    fn event(&self, event: Handle) -> Result<&Event> {
        let found = self.events.get(&event).ok_or_else(|| stale("event", event))?;
        self.usable(found.gpu)?;
        Ok(found)
    }

    pub fn destroy_event(&mut self, event: Handle) -> Result<()> {
        self.event(event)?;
        self.events.remove(&event);
        Ok(())
    }

    pub fn record(&mut self, event: Handle, stream: Handle) -> Result<()> {
        let stream = self.own_stream(self.event(event)?.gpu, stream)?;
        let mark = self.enqueue(stream, Work::Nothing, 0, None)?;
        self.events.entry(event).and_modify(|event| event.mark = Some(mark));
        Ok(())
    }

    /// Orders a stream's later work behind the event's latest record, if it has one.
    pub fn wait_for_event(&mut self, stream: Handle, event: Handle) -> Result<()> {
        self.queue(stream)?;
        let mark = self.event(event)?.mark;
        self.enqueue(stream, Work::Nothing, 0, mark).map(drop)
    }

    pub fn synchronize_event(&mut self, event: Handle) -> Result<()> {
        self.event(event)?.mark.map_or(Ok(()), |mark| self.wait(mark))
    }

    pub fn query_event(&mut self, event: Handle) -> Result<()> {
        self.event(event)?.mark.map_or(Ok(()), |mark| self.query(mark))
    }

    /// The milliseconds from one event to another, both of which must have been reached.
    pub fn elapsed(&mut self, start: Handle, end: Handle) -> Result<f32> {
        let (start, end) = (self.event(start)?, self.event(end)?);
        let comparable = start.timed && end.timed && start.gpu == end.gpu;
        let (Some(start), Some(end), true) = (start.mark, end.mark, comparable) else {
            return Err(Error::Refused(Code::InvalidHandle));
        };
        self.query(end)?;
        self.query(start)?;
        let milliseconds = |time: Nanoseconds| time as f64 / 1e6;
        Ok((milliseconds(end.time) - milliseconds(start.time)) as f32)
    }
}
