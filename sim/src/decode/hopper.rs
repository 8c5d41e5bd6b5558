//! Barriers in shared memory, copies of boxes, and warpgroups' products.

use super::form::{Form, UNKNOWN};
use super::{Result, nothing};
use crate::hopper::{BoxCopy, Hopper, Product};
use crate::program::Operation;
use crate::ptx::{Operand, Space, Type};

const SHARED: Option<Space> = Some(Space::Shared);

pub(super) fn operation(hopper: Hopper) -> Result<Operation> {
    Ok(Operation::Hopper(Box::new(hopper)))
}

/// With no clusters, their shared memory is the block's own.
fn take_shared(form: &mut Form) -> Result<()> {
    let names = [("shared", ()), ("shared::cta", ()), ("shared::cluster", ())];
    form.choose(&names).ok_or_else(|| format!("{UNKNOWN} without `.shared`"))
}

pub(super) fn mbarrier(form: &mut Form) -> Result<Operation> {
    form.require(&["b64"])?;
    take_shared(form)?;
    operation(if form.take("init") {
        Hopper::InitBarrier { barrier: form.address(SHARED)?, arrivals: form.source::<u32>()? }
    } else if form.take("arrive") {
        if form.operands().front() != Some(&Operand::Name("_")) {
            return Err("the simulator gives no state of a barrier: wait by parity".into());
        }
        form.destination::<u32>()?;
        let barrier = form.address(SHARED)?;
        let bytes =
            if form.take("expect_tx") { form.source::<u32>()? } else { form.scope.literal(0) };
        Hopper::Arrive { barrier, bytes }
    } else {
        form.require(&["try_wait", "parity"])?;
        let (is_over, barrier) = (form.destination::<bool>()?, form.address(SHARED)?);
        let parity = form.source::<u32>()?;
        // How long it may sleep is only a hint.
        if !form.operands().is_empty() {
            form.source::<u32>()?;
        }
        Hopper::TestPhase { is_over, barrier, parity }
    })
}

pub(super) fn map_to_block(form: &mut Form) -> Result<Operation> {
    form.require(&["shared::cluster", "u32"])?;
    let (to, address) = (form.destination::<u32>()?, form.source::<u32>()?);
    operation(Hopper::MapToBlock { to, address, block: form.source::<u32>()? })
}

/// None for a fence of another kind.
pub(super) fn fence(form: &mut Form) -> Option<Result<Operation>> {
    if form.take("proxy") {
        form.take("shared::cta");
        Some(form.require(&["async"]).and_then(|()| operation(Hopper::ProxyFence)))
    } else {
        let init = form.take("mbarrier_init").then(|| form.require(&["release", "cluster"]))?;
        Some(init.and_then(|()| operation(Hopper::InitFence)))
    }
}

pub(super) fn prefetch(form: &mut Form) -> Result<Operation> {
    form.require(&["tensormap"])?;
    form.address(None).map(|_| nothing())
}

/// What follows `cp.async.bulk`.
pub(super) fn bulk_copy(form: &mut Form) -> Result<Operation> {
    if form.take("commit_group") {
        return operation(Hopper::CommitStores);
    } else if form.take("wait_group") {
        form.take("read");
        return operation(Hopper::WaitForStores(form.literal()? as u32));
    }
    form.require(&["tensor", "global"])?;
    take_shared(form)?;
    form.take("tile");
    let rank =
        form.take_with(|word| word.strip_suffix('d')?.parse::<usize>().ok()).ok_or(UNKNOWN)?;
    let copy = if form.take("bulk_group") {
        let (map, corner) = form.place_in_tensor()?;
        BoxCopy { map, corner, shared: form.address(SHARED)?, barrier: None }
    } else {
        form.require(&["mbarrier::complete_tx::bytes"])?;
        let (shared, (map, corner)) = (form.address(SHARED)?, form.place_in_tensor()?);
        BoxCopy { map, corner, shared, barrier: Some(form.address(SHARED)?) }
    };
    if form.take("L2::cache_hint") {
        form.source::<u64>()?;
    }
    if copy.corner.len() != rank {
        return Err(format!("it needs {rank} coordinates"));
    }
    operation(Hopper::CopyBox(copy))
}

pub(super) fn wgmma(form: &mut Form) -> Result<Operation> {
    form.require(&["sync", "aligned"])?;
    operation(if form.take("fence") {
        Hopper::ProductFence
    } else if form.take("commit_group") {
        Hopper::CommitProducts
    } else if form.take("wait_group") {
        Hopper::WaitForProducts(form.literal()? as u32)
    } else {
        Hopper::Product(product(form)?)
    })
}

fn product(form: &mut Form) -> Result<Product> {
    form.require(&["mma_async", "f32"])?;
    let shape = |word: &str| word.strip_prefix("m64n")?.strip_suffix("k16")?.parse::<usize>().ok();
    let (columns, element) = (form.take_with(shape).ok_or(UNKNOWN)?, form.take_type()?);
    if form.take_type()? != element || !matches!(element, Type::F16 | Type::Bf16) {
        return Err(UNKNOWN.into());
    }
    let sums = form.destinations()?;
    let (descriptors, adds) =
        ([form.source::<u64>()?, form.source::<u64>()?], form.source::<bool>()?);
    if [form.literal()?, form.literal()?] != [1, 1] {
        return Err("the simulator does not negate operands".into());
    }
    let transposed = [form.literal()? != 0, form.literal()? != 0];
    if 2 * sums.len() != columns || !columns.is_multiple_of(8) || columns > 256 {
        return Err("the registers do not match the shape".into());
    }
    Ok(Product { element, sums, descriptors, transposed, adds })
}

pub(super) fn set_registers(form: &mut Form) -> Result<Operation> {
    form.require(&["sync", "aligned", "u32"])?;
    let (grows, count) = (form.choose(&[("inc", true), ("dec", false)]), form.literal()?);
    if !(24..=256).contains(&count) || !count.is_multiple_of(8) {
        return Err("the count must be a multiple of 8 from 24 to 256".into());
    }
    operation(Hopper::SetRegisters { count: count as u32, grows: grows.ok_or(UNKNOWN)? })
}
