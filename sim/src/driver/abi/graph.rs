//! Captures and graphs.

use super::stream::on_stream;
use super::{Out, call, check_flags, give, in_context};
use crate::driver::graph::Mode;
use crate::driver::{Code, Error, Handle};

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Code {
    on_stream("cuStreamBeginCapture", stream, |driver, stream| {
        let known = [Mode::Global, Mode::ThreadLocal, Mode::Relaxed].get(mode as usize);
        let mode = known.ok_or_else(|| Error::invalid(format!("{mode} is no mode of capture")))?;
        driver.begin_capture(stream, *mode)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, graph: Out<'_, Handle>) -> Code {
    on_stream("cuStreamEndCapture", stream, |driver, stream| {
        let ended = driver.end_capture(stream);
        give(graph, *ended.as_ref().unwrap_or(&0))?;
        ended.map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(
    made: Out<'_, Handle>,
    graph: Handle,
    flags: u64,
) -> Code {
    in_context("cuGraphInstantiate", |driver, _| {
        check_flags(flags.try_into().unwrap_or(u32::MAX), 0)?;
        give(made, driver.instantiate(graph)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(graph: Handle, stream: Handle) -> Code {
    in_context("cuGraphLaunch", |driver, _| driver.launch_graph(graph, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> Code {
    call("cuGraphDestroy", |driver| driver.destroy_graph(graph, false))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(graph: Handle) -> Code {
    call("cuGraphExecDestroy", |driver| driver.destroy_graph(graph, true))
}
