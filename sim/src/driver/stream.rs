//! Streams and events, as the program names them.

use super::graph::Node;
use super::queue::{Mark, Nanoseconds, Queue};
use super::work::Work;
use super::{Call, Code, Driver, Error, Handle, Result, stale};

/// The handles that stand for the default stream, and the one for a stream of the thread's own.
pub const DEFAULT_STREAMS: [Handle; 2] = [0, 1];
const PER_THREAD_STREAM: Handle = 2;

/// The time model: what a host function costs.
const HOST_FUNCTION_TIME: Nanoseconds = 10_000;

pub struct Event {
    pub gpu: usize,
    timed: bool,
    /// Where it was last recorded.
    mark: Option<Mark>,
    /// Whether that was in a capture, where it stands for no point of any stream.
    is_captured: bool,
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
        self.refuse_if_capturing(stream)?;
        if self.queue(stream)?.is_idle() {
            self.queues.remove(&stream);
        }
        self.queues.entry(stream).and_modify(|queue| queue.destroyed = true);
        Ok(())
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
        self.events.insert(event, Event { gpu, timed, mark: None, is_captured: false });
        event
    }

    pub fn event(&self, event: Handle) -> Result<&Event> {
        let found = self.events.get(&event).ok_or_else(|| stale("event", event))?;
        self.usable(found.gpu)?;
        Ok(found)
    }

    /// Where an event was last recorded.
    fn mark(&self, event: Handle) -> Result<Option<Mark>> {
        let Event { mark, is_captured, .. } = *self.event(event)?;
        if is_captured {
            let message = "the event was recorded in a capture, without CU_EVENT_RECORD_EXTERNAL";
            return Err(Error::Fault(Code::CapturedEvent, message.into()));
        }
        Ok(mark)
    }

    pub fn destroy_event(&mut self, event: Handle) -> Result<()> {
        self.event(event)?;
        self.events.remove(&event);
        Ok(())
    }
}

impl Call {
    pub fn synchronize_stream(&mut self, stream: Handle) -> Result<()> {
        self.refuse_if_capturing(stream)?;
        self.refuse_beside_capture()?;
        let ends = self.stream_ends(stream)?;
        self.wait(ends[0].gpu, &ends)
    }

    pub fn query_stream(&mut self, stream: Handle) -> Result<()> {
        self.refuse_if_capturing(stream)?;
        self.refuse_beside_capture()?;
        self.query(&self.stream_ends(stream)?)
    }

    /// Queues a function of the program's, which holds up its stream until it returns.
    pub fn call_in_order(
        &mut self,
        stream: Handle,
        function: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        self.queue(stream)?;
        self.enqueue(stream, Work::Host(Box::new(function)), HOST_FUNCTION_TIME, None).map(drop)
    }

    pub fn record(&mut self, event: Handle, stream: Handle) -> Result<()> {
        let stream = self.own_stream(self.event(event)?.gpu, stream)?;
        let is_captured = self.captures.contains_key(&stream);
        let mark =
            (!is_captured).then(|| self.enqueue(stream, Work::Nothing, 0, None)).transpose()?;
        self.events.entry(event).and_modify(|it| (it.mark, it.is_captured) = (mark, is_captured));
        Ok(())
    }

    /// Has each launch of the graph that is being captured record the event.
    pub fn record_in_graph(&mut self, event: Handle, stream: Handle) -> Result<()> {
        let stream = self.own_stream(self.event(event)?.gpu, stream)?;
        self.capture(stream, Node::Record(event))
    }

    /// Orders a stream's later work behind the event's latest record, if it has one.
    pub fn wait_for_event(&mut self, stream: Handle, event: Handle) -> Result<()> {
        self.queue(stream)?;
        if self.event(event)?.is_captured {
            return Err(Error::unsupported("captures that span several streams"));
        }
        let mark = self.mark(event)?;
        if self.spoil(stream) {
            let message = "a capture waits for an event from outside it";
            return Err(Error::Fault(Code::CaptureIsolation, message.into()));
        }
        self.enqueue(stream, Work::Nothing, 0, mark).map(drop)
    }

    pub fn synchronize_event(&mut self, event: Handle) -> Result<()> {
        self.refuse_beside_capture()?;
        self.mark(event)?.map_or(Ok(()), |mark| self.wait(mark.gpu, &[mark]))
    }

    pub fn query_event(&mut self, event: Handle) -> Result<()> {
        self.refuse_beside_capture()?;
        let mark = self.mark(event)?;
        self.query(mark.as_slice())
    }

    /// The milliseconds from one event to another, both of which must have been reached.
    pub fn elapsed(&mut self, start: Handle, end: Handle) -> Result<f32> {
        self.mark(start).and(self.mark(end))?;
        let (start, end) = (self.event(start)?, self.event(end)?);
        let comparable = start.timed && end.timed && start.gpu == end.gpu;
        let (Some(start), Some(end), true) = (start.mark, end.mark, comparable) else {
            return Err(Error::Refused(Code::InvalidHandle));
        };
        self.query(&[end, start])?;
        let milliseconds = |time: Nanoseconds| time as f64 / 1e6;
        Ok((milliseconds(end.time) - milliseconds(start.time)) as f32)
    }
}
