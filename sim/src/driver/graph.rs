//! Capturing a stream's kernels and events into a graph, and launching that.
//!
//! A captured stream runs nothing. A call that breaks a rule of capture fails, and spoils the capture.

use std::thread::{self, ThreadId};

use super::module::Launched;
use super::report::Record;
use super::{Call, Code, Driver, Error, Handle, Result, stale};

/// Which threads may not allocate, free, or wait for the GPU during a capture.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// All of them.
    Global,
    /// The one that captures.
    ThreadLocal,
    /// None.
    Relaxed,
}

#[derive(Clone)]
pub enum Node {
    /// With its parameters as they were when it was captured.
    Kernel(Launched),
    Record(Handle),
}

pub struct Capture {
    mode: Mode,
    thread: ThreadId,
    /// None once it is spoilt.
    nodes: Option<Vec<Node>>,
}

pub struct Graph {
    pub gpu: usize,
    nodes: Vec<Node>,
    /// Whether it is a `CUgraphExec`, which is a copy that can be launched.
    is_instance: bool,
}

fn not_allowed(what: &str) -> Error {
    Error::Fault(Code::CaptureUnsupported, what.into())
}

fn spoilt() -> Error {
    Error::Refused(Code::CaptureInvalidated)
}

fn not_capturing() -> Error {
    Error::Fault(Code::IllegalState, "the stream is not being captured".into())
}

impl Driver {
    pub fn begin_capture(&mut self, stream: Handle, mode: Mode) -> Result<()> {
        let queue = self.queue(stream)?;
        if stream == self.gpus[queue.gpu].default_stream {
            return Err(not_allowed("the default stream cannot be captured"));
        } else if !queue.non_blocking {
            return Err(Error::unsupported("capturing a stream that the default stream waits for"));
        } else if self.captures.contains_key(&stream) {
            return Err(Error::Fault(Code::IllegalState, "the stream is being captured".into()));
        } else if !self.settings.capture {
            return Err(Error::Refused(Code::NotSupported));
        }
        let (thread, nodes) = (thread::current().id(), Some(Vec::new()));
        self.captures.insert(stream, Capture { mode, thread, nodes });
        Ok(())
    }

    pub fn capture(&mut self, stream: Handle, node: Node) -> Result<()> {
        let capture = self.captures.get_mut(&stream).ok_or_else(not_capturing)?;
        capture.nodes.as_mut().ok_or_else(spoilt)?.push(node);
        Ok(())
    }

    pub fn end_capture(&mut self, stream: Handle) -> Result<Handle> {
        let gpu = self.queue(stream)?.gpu;
        let Capture { mode, thread, nodes } =
            self.captures.remove(&stream).ok_or_else(not_capturing)?;
        if mode != Mode::Relaxed && thread != thread::current().id() {
            let message = "the capture was begun by another thread";
            return Err(Error::Fault(Code::CaptureWrongThread, message.into()));
        }
        Ok(self.add_graph(Graph { gpu, nodes: nodes.ok_or_else(spoilt)?, is_instance: false }))
    }

    /// Spoils a stream's capture, and says whether it has one.
    pub fn spoil(&mut self, stream: Handle) -> bool {
        self.captures.get_mut(&stream).map(|capture| capture.nodes = None).is_some()
    }

    /// For a call that needs a stream's work to run.
    pub fn refuse_if_capturing(&mut self, stream: Handle) -> Result<()> {
        if self.spoil(stream) { Err(not_allowed("the stream is being captured")) } else { Ok(()) }
    }

    /// For a call that a graph could not repeat, whatever stream it is about.
    pub fn refuse_beside_capture(&mut self) -> Result<()> {
        let forbids = |capture: &&mut Capture| match capture.mode {
            Mode::Global => true,
            Mode::ThreadLocal => capture.thread == thread::current().id(),
            Mode::Relaxed => false,
        };
        match self.captures.values_mut().filter(forbids).map(|it| it.nodes = None).count() {
            0 => Ok(()),
            _ => Err(not_allowed("the mode of a capture that is going on forbids this call")),
        }
    }

    pub fn instantiate(&mut self, graph: Handle) -> Result<Handle> {
        let Graph { gpu, ref nodes, .. } = *self.graph(graph, false)?;
        let graph = Graph { gpu, nodes: nodes.clone(), is_instance: true };
        let kernels = graph.kernels();
        self.report.write(&Record::Instantiate { kernels, events: graph.nodes.len() - kernels });
        Ok(self.add_graph(graph))
    }

    /// What has been launched still runs.
    pub fn destroy_graph(&mut self, graph: Handle, is_instance: bool) -> Result<()> {
        self.graph(graph, is_instance)?;
        self.graphs.remove(&graph);
        Ok(())
    }

    fn add_graph(&mut self, graph: Graph) -> Handle {
        let handle = self.new_handle();
        self.graphs.insert(handle, graph);
        handle
    }

    fn graph(&self, handle: Handle, is_instance: bool) -> Result<&Graph> {
        let graph = self.graphs.get(&handle).filter(|graph| graph.is_instance == is_instance);
        let graph = graph.ok_or_else(|| stale("graph of this kind", handle))?;
        self.usable(graph.gpu).map(|_| graph)
    }
}

impl Graph {
    fn kernels(&self) -> usize {
        self.nodes.iter().filter(|node| matches!(node, Node::Kernel(_))).count()
    }
}

impl Call {
    /// Queues each node in order. Their functions and events must still live.
    pub fn launch_graph(&mut self, graph: Handle, stream: Handle) -> Result<()> {
        let graph = self.graph(graph, true)?;
        let (stream, device) = (self.own_stream(graph.gpu, stream)?, self.gpus[graph.gpu].physical);
        let (kernels, nodes) = (graph.kernels(), graph.nodes.clone());
        self.refuse_if_capturing(stream)?;
        self.report.write(&Record::Graph { device, stream, kernels });
        nodes.into_iter().try_for_each(|node| match node {
            Node::Record(event) => self.record(event, stream),
            Node::Kernel(launched) => {
                self.function(launched.function)?;
                self.queue_kernel(stream, launched, true)
            }
        })
    }
}
