//! The C functions of `libnccl.so.2`. Each trusts its pointers as far as `nccl.h` lets it.

#![allow(non_snake_case, non_upper_case_globals)]

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;
use std::sync::Once;

use crate::call::{Call, Kind};
use crate::communicator::{self, Communicator};
use crate::error::{self, Result, invalid};
use crate::sys::{self, cudaStream_t, ncclComm_t, ncclConfig_t, ncclUniqueId};
use crate::sys::{ncclDataType_t, ncclRedOp_t, ncclResult_t};
use crate::{end, group, id, variable_is};

/// 2.27.0, which has no all-to-all.
const VERSION: c_int = 22700;
/// Every NCCL holds such a text, which tells what CUDA it was built with.
#[unsafe(no_mangle)]
static ncclStandInBanner: [u8; 29] = *b"NCCL version 2.27.0+cuda12.0\0";
/// The first version whose configuration has `blocking`.
const FIRST_NON_BLOCKING: u32 = 21400;

/// Exports each function, and checks its type against the one that bindgen read in `nccl.h`.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $result:ty $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            let _ = |header: &sys::Nccl| [header.$name, $name];
            end::inside(|| $body)
        }
    )*};
}

fn code(result: Result<()>) -> ncclResult_t {
    result.err().unwrap_or(sys::ncclSuccess)
}

/// # Safety
///
/// `to` is null, or may be written.
unsafe fn give<T>(to: *mut T, value: T) -> Result<()> {
    if to.is_null() {
        return Err(invalid("the pointer for the result is null"));
    }
    // SAFETY: the caller's promise.
    unsafe { to.write(value) };
    Ok(())
}

/// # Safety
///
/// `config` is null, or has as many bytes as its `size` says.
unsafe fn is_blocking(config: *const ncclConfig_t) -> Result<bool> {
    // SAFETY: the caller's promise, and no field is read until `size` shows that it is there.
    let asked = config.is_null()
        || unsafe {
            let whole = (*config).size >= offset_of!(ncclConfig_t, cgaClusterSize);
            if !whole || (*config).magic != sys::NCCL_API_MAGIC {
                return Err(invalid("the configuration did not start as NCCL_CONFIG_INITIALIZER"));
            }
            (*config).version < FIRST_NON_BLOCKING || (*config).blocking != 0
        };
    Ok(variable_is("NCCL_COMM_BLOCKING", "1") || asked && !variable_is("NCCL_COMM_BLOCKING", "0"))
}

fn watch_exit() {
    extern "C" fn at_exit() {
        end::at_exit();
    }
    static ONCE: Once = Once::new();
    // SAFETY: the C library runs the handler before it unloads this one.
    ONCE.call_once(|| _ = unsafe { libc::atexit(at_exit) });
}

fn call(
    kind: Kind,
    (input, output): (*const c_void, *mut c_void),
    (count, datatype): (usize, ncclDataType_t),
    (comm, stream): (ncclComm_t, cudaStream_t),
) -> ncclResult_t {
    let (input, output, stream) = (input as u64, output as u64, stream as usize);
    code(group::call(comm as usize, Call { kind, input, output, count, datatype, stream }))
}

export! {
    fn ncclGetVersion(version: *mut c_int) -> ncclResult_t {
        // SAFETY: as `nccl.h` says.
        code(unsafe { give(version, VERSION) })
    }

    fn ncclGetUniqueId(unique: *mut ncclUniqueId) -> ncclResult_t {
        // SAFETY: as `nccl.h` says.
        code(unsafe { give(unique, id::generate()) })
    }

    fn ncclGetErrorString(result: ncclResult_t) -> *const c_char {
        error::meaning(result).as_ptr()
    }

    fn ncclGetLastError(_comm: ncclComm_t) -> *const c_char {
        error::last().as_ptr()
    }

    fn ncclCommInitRankConfig(
        handle: *mut ncclComm_t,
        size: c_int,
        unique: ncclUniqueId,
        rank: c_int,
        config: *mut ncclConfig_t,
    ) -> ncclResult_t {
        let init = || {
            if !(0..size).contains(&rank) {
                return Err(invalid(&format!("there is no rank {rank} of {size}")));
            }
            // SAFETY: as `nccl.h` says.
            let (name, blocking) = (id::name(&unique)?, unsafe { is_blocking(config) }?);
            let comm = Communicator::create(name, rank as usize, size as usize, blocking)?;
            watch_exit();
            // SAFETY: as `nccl.h` says.
            unsafe { give(handle, comm.handle as ncclComm_t) }?;
            comm.answer()
        };
        code(init())
    }

    fn ncclCommGetAsyncError(comm: ncclComm_t, state: *mut ncclResult_t) -> ncclResult_t {
        let polled = communicator::find(comm as usize).map(|comm| code(comm.poll()));
        // SAFETY: as `nccl.h` says.
        code(polled.and_then(|polled| unsafe { give(state, polled) }))
    }

    fn ncclCommFinalize(comm: ncclComm_t) -> ncclResult_t {
        code(communicator::find(comm as usize).and_then(|comm| end::finalize(&comm)))
    }

    fn ncclCommDestroy(comm: ncclComm_t) -> ncclResult_t {
        code(communicator::find(comm as usize).and_then(|comm| end::destroy(&comm)))
    }

    fn ncclCommAbort(comm: ncclComm_t) -> ncclResult_t {
        code(if comm.is_null() { Ok(()) } else { group::abort(comm as usize) })
    }

    fn ncclGroupStart() -> ncclResult_t {
        group::start();
        sys::ncclSuccess
    }

    fn ncclGroupEnd() -> ncclResult_t {
        code(group::end())
    }

    fn ncclAllReduce(
        input: *const c_void,
        output: *mut c_void,
        count: usize,
        datatype: ncclDataType_t,
        op: ncclRedOp_t,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t {
        call(Kind::AllReduce { op }, (input, output), (count, datatype), (comm, stream))
    }

    fn ncclReduceScatter(
        input: *const c_void,
        output: *mut c_void,
        count: usize,
        datatype: ncclDataType_t,
        op: ncclRedOp_t,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t {
        call(Kind::ReduceScatter { op }, (input, output), (count, datatype), (comm, stream))
    }

    fn ncclReduce(
        input: *const c_void,
        output: *mut c_void,
        count: usize,
        datatype: ncclDataType_t,
        op: ncclRedOp_t,
        root: c_int,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t {
        let kind = Kind::Reduce { op, root: root as usize };
        call(kind, (input, output), (count, datatype), (comm, stream))
    }

    fn ncclAllGather(
        input: *const c_void,
        output: *mut c_void,
        count: usize,
        datatype: ncclDataType_t,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t {
        call(Kind::AllGather, (input, output), (count, datatype), (comm, stream))
    }

    fn ncclBroadcast(
        input: *const c_void,
        output: *mut c_void,
        count: usize,
        datatype: ncclDataType_t,
        root: c_int,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t {
        let kind = Kind::Broadcast { root: root as usize };
        call(kind, (input, output), (count, datatype), (comm, stream))
    }

    fn ncclSend(
        input: *const c_void,
        count: usize,
        datatype: ncclDataType_t,
        peer: c_int,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t {
        let kind = Kind::Send { peer: peer as usize };
        call(kind, (input, std::ptr::null_mut()), (count, datatype), (comm, stream))
    }

    fn ncclRecv(
        output: *mut c_void,
        count: usize,
        datatype: ncclDataType_t,
        peer: c_int,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t {
        let kind = Kind::Recv { peer: peer as usize };
        call(kind, (std::ptr::null(), output), (count, datatype), (comm, stream))
    }
}
