//! Streams and events.

use super::device::context_handle;
use super::{Out, call, check_flags, current, give, in_context};
use crate::driver::stream::DEFAULT_STREAMS;
use crate::driver::{Call, Code, Error, Handle, Result};

const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_BLOCKING_SYNC: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;
const EVENT_RECORD_EXTERNAL: u32 = 1;

/// Runs a call on a stream. Only the default stream needs a current context.
pub(super) fn on_stream(
    name: &'static str,
    stream: Handle,
    body: impl FnOnce(&mut Call, Handle) -> Result<()>,
) -> Code {
    call(name, |driver| {
        let is_default = DEFAULT_STREAMS.contains(&stream);
        let stream = if is_default { driver.own_stream(current(driver)?, stream)? } else { stream };
        body(driver, stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<'_, Handle>, flags: u32) -> Code {
    in_context("cuStreamCreate", |driver, gpu| {
        check_flags(flags, STREAM_NON_BLOCKING)?;
        give(stream, driver.create_stream(gpu, flags == STREAM_NON_BLOCKING))
    })
}

/// A priority is a hint, which promises no order.
#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(stream: Out<'_, Handle>, flags: u32, _: i32) -> Code {
    cuStreamCreate(stream, flags)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Code {
    call("cuStreamDestroy", |driver| driver.destroy_stream(stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCtx(stream: Handle, context: Out<'_, Handle>) -> Code {
    on_stream("cuStreamGetCtx", stream, |driver, stream| {
        give(context, context_handle(Some(driver.queue(stream)?.gpu)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> Code {
    on_stream("cuStreamSynchronize", stream, Call::synchronize_stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: Handle) -> Code {
    on_stream("cuStreamQuery", stream, Call::query_stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) -> Code {
    on_stream("cuStreamWaitEvent", stream, |driver, stream| {
        check_flags(flags, 0)?;
        driver.wait_for_event(stream, event)
    })
}

/// The program's pointer crosses threads as an integer.
#[unsafe(no_mangle)]
extern "C" fn cuLaunchHostFunc(
    stream: Handle,
    function: Option<extern "C" fn(usize)>,
    data: usize,
) -> Code {
    on_stream("cuLaunchHostFunc", stream, |driver, stream| {
        let function = function.ok_or_else(|| Error::invalid("the function is null"))?;
        driver.call_in_order(stream, move || function(data))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<'_, Handle>, flags: u32) -> Code {
    in_context("cuEventCreate", |driver, gpu| {
        check_flags(flags, EVENT_BLOCKING_SYNC | EVENT_DISABLE_TIMING)?;
        give(event, driver.create_event(gpu, flags & EVENT_DISABLE_TIMING == 0))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> Code {
    call("cuEventDestroy", |driver| driver.destroy_event(event))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Code {
    on_stream("cuEventRecord", stream, |driver, stream| driver.record(event, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecordWithFlags(event: Handle, stream: Handle, flags: u32) -> Code {
    on_stream("cuEventRecordWithFlags", stream, |driver, stream| {
        check_flags(flags, EVENT_RECORD_EXTERNAL)?;
        if flags == 0 {
            driver.record(event, stream)
        } else {
            driver.record_in_graph(event, stream)
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle) -> Code {
    call("cuEventSynchronize", |driver| driver.synchronize_event(event))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> Code {
    call("cuEventQuery", |driver| driver.query_event(event))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: Out<'_, f32>, start: Handle, end: Handle) -> Code {
    call("cuEventElapsedTime", |driver| give(milliseconds, driver.elapsed(start, end)?))
}

/// The name that CUDA 13's header gives it.
#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime_v2(
    milliseconds: Out<'_, f32>,
    start: Handle,
    end: Handle,
) -> Code {
    cuEventElapsedTime(milliseconds, start, end)
}
