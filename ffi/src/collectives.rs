//! The collectives, on host or GPU memory.

use gradwire::Result;
use gradwire::comm::{Communicator, Reduction};

use crate::call::Call;
use crate::comm::gw_comm;
use crate::device::{Backend, gw_device};
use crate::memory::{Memory, OnHost};
use crate::operand::{dtype_of, gw_input, gw_output};
use crate::status::{gw_status, unknown};

/// A `GW_REDUCE_*`. A GPU has only sums and averages of floating-point types.
pub type gw_reduction = i32;
/// The sum. Integers wrap.
pub const GW_REDUCE_SUM: gw_reduction = 0;
/// The sum over the number of ranks. Integers are refused.
pub const GW_REDUCE_AVERAGE: gw_reduction = 1;
/// The least value, or NaN if any is NaN.
pub const GW_REDUCE_MIN: gw_reduction = 2;
/// The greatest value, or NaN if any is NaN.
pub const GW_REDUCE_MAX: gw_reduction = 3;
/// The product. Integers wrap.
pub const GW_REDUCE_PRODUCT: gw_reduction = 4;

fn read(reduction: gw_reduction) -> Result<Reduction> {
    match reduction {
        GW_REDUCE_SUM => Ok(Reduction::Sum),
        GW_REDUCE_AVERAGE => Ok(Reduction::Average),
        GW_REDUCE_MIN => Ok(Reduction::Min),
        GW_REDUCE_MAX => Ok(Reduction::Max),
        GW_REDUCE_PRODUCT => Ok(Reduction::Product),
        other => Err(unknown("reduction", other, "GW_REDUCE_*")),
    }
}

/// A count for each rank, or with null an equal share of `len` for each.
fn shares(
    (call, comm): (&Call, &Communicator),
    name: &str,
    counts: *const usize,
    len: usize,
) -> Result<Vec<usize>> {
    let ranks = comm.size();
    if !counts.is_null() {
        return call.list(name, counts, ranks);
    }
    ensure!(
        len.is_multiple_of(ranks),
        "{ranks} ranks cannot share {len} elements equally; give {name}"
    );
    Ok(vec![len / ranks; ranks])
}

/// Calls the collective `$name` in the memory `$m` of `$device`, with `$T` as the type of `$first`.
macro_rules! exchange {
    ($comm:ident, $call:ident, $device:ident, $first:ident,
     |$m:ident, $T:ident| $name:ident $arguments:tt) => {{
        let dtype = dtype_of(stringify!($first), $first.dtype)?;
        let on_host = |comm: &mut Communicator| {
            let $m = OnHost($call);
            with_type!(dtype, all, |$T| comm.$name $arguments)
        };
        if $device.is_null() {
            return on_host($comm);
        }
        $call.borrow("device", $device, |device| match device.backend()? {
            Backend::Cpu(_) => on_host($comm),
            #[cfg(feature = "cuda")]
            Backend::Gpu(gpu) => {
                let $m = crate::memory::OnGpu::new($call, gpu.kernels.device());
                $comm.attach(gpu.kernels.device())?;
                let mut queue = $comm.on(gpu.kernels.stream());
                with_type!(dtype, all, |$T| queue.$name $arguments)
            }
        })
    }};
}

/// Replaces `data` with its reduction over all ranks, which has the same bits on each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_all_reduce(
    comm: *mut gw_comm,
    device: *mut gw_device,
    data: gw_output,
    reduction: gw_reduction,
) -> gw_status {
    enter!(comm, |comm, call| comm.collective(|comm| {
        let reduction = read(reduction)?;
        exchange!(comm, call, device, data, |m, T| all_reduce(
            m.output::<T>("data", data)?,
            reduction
        ))
    }))
}

/// Reduces `input` over all ranks, and gives each its share: rank 0 gets the first `counts[0]` elements,
/// rank 1 the next `counts[1]`, and so on. Null `counts` are equal shares.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_reduce_scatter(
    comm: *mut gw_comm,
    device: *mut gw_device,
    input: gw_input,
    output: gw_output,
    counts: *const usize,
    reduction: gw_reduction,
) -> gw_status {
    enter!(comm, |comm, call| comm.collective(|comm| {
        let (counts, reduction) =
            (shares((call, comm), "counts", counts, input.len)?, read(reduction)?);
        exchange!(comm, call, device, input, |m, T| reduce_scatter(
            m.input::<T>("input", input)?,
            m.output::<T>("output", output)?,
            &counts,
            reduction,
        ))
    }))
}

/// Lays every rank's `input` end to end in `output`. `counts` has their lengths, or is null if they are
/// equal.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_all_gather(
    comm: *mut gw_comm,
    device: *mut gw_device,
    input: gw_input,
    output: gw_output,
    counts: *const usize,
) -> gw_status {
    enter!(comm, |comm, call| comm.collective(|comm| {
        let counts = shares((call, comm), "counts", counts, output.len)?;
        exchange!(comm, call, device, input, |m, T| all_gather(
            m.input::<T>("input", input)?,
            m.output::<T>("output", output)?,
            &counts,
        ))
    }))
}

/// Sends each rank `r` the next `send_counts[r]` elements of `input`, and fills `output` with
/// `receive_counts[r]` elements from each. Null counts are equal shares.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_all_to_all(
    comm: *mut gw_comm,
    device: *mut gw_device,
    input: gw_input,
    output: gw_output,
    send_counts: *const usize,
    receive_counts: *const usize,
) -> gw_status {
    enter!(comm, |comm, call| comm.collective(|comm| {
        let sent = shares((call, comm), "send_counts", send_counts, input.len)?;
        let received = shares((call, comm), "receive_counts", receive_counts, output.len)?;
        exchange!(comm, call, device, input, |m, T| all_to_all(
            m.input::<T>("input", input)?,
            m.output::<T>("output", output)?,
            &sent,
            &received,
        ))
    }))
}

/// Replaces every rank's `data` with that of rank `root`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_broadcast(
    comm: *mut gw_comm,
    device: *mut gw_device,
    data: gw_output,
    root: usize,
) -> gw_status {
    enter!(comm, |comm, call| comm.collective(|comm| {
        exchange!(comm, call, device, data, |m, T| broadcast(m.output::<T>("data", data)?, root))
    }))
}

/// Returns once every rank has called it. It does not wait for a GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_barrier(comm: *mut gw_comm) -> gw_status {
    enter!(comm, |comm, _| comm.collective(Communicator::barrier))
}
