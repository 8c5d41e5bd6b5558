//! Instructions that threads execute together: barriers, shuffles, votes and matrix operations.

use super::form::{Form, UNKNOWN};
use super::{Result, hopper};
use crate::hopper::Hopper;
use crate::program::{Collective, CollectiveKind, Mma, Operation, Shuffle, ShuffleMode};
use crate::ptx::{Space, Type};
use crate::registers::{Register, each};

fn collective(members: Option<Register>, kind: CollectiveKind) -> Result<Operation> {
    Ok(Operation::Collective(Box::new(Collective { members, kind })))
}

pub(super) fn barrier(form: &mut Form) -> Result<Operation> {
    let waits = form.choose(&[("sync", true), ("arrive", false)]).ok_or(UNKNOWN)?;
    if waits && form.take("warp") {
        return collective(Some(form.source::<u32>()?), CollectiveKind::Barrier);
    }
    form.take("cta");
    form.take("aligned");
    if !waits || form.operands().len() == 2 {
        let (name, threads) = (form.source::<u32>()?, form.source::<u32>()?);
        return hopper::operation(Hopper::NamedBarrier { name, threads, waits });
    }
    // Every thread must come to the same instruction, so the barrier's number does not matter.
    form.literal()?;
    Ok(Operation::Barrier)
}

pub(super) fn shuffle(form: &mut Form) -> Result<Operation> {
    use ShuffleMode::*;
    form.require(&["sync", "b32"])?;
    let modes = [("up", Up), ("down", Down), ("bfly", Butterfly), ("idx", Index)];
    let (mode, results) = (form.choose(&modes).ok_or(UNKNOWN)?, form.destinations()?);
    let shuffle = Shuffle {
        mode,
        to: results[0],
        in_range: results.get(1).copied(),
        value: form.source::<u32>()?,
        lane: form.source::<u32>()?,
        bounds: form.source::<u32>()?,
    };
    collective(Some(form.source::<u32>()?), CollectiveKind::Shuffle(shuffle))
}

pub(super) fn vote(form: &mut Form) -> Result<Operation> {
    type Tally = fn(u32, u32) -> u32;
    let tallies: [(&str, Tally); 4] = [
        ("ballot", |ayes, _| ayes),
        ("any", |ayes, _| u32::from(ayes != 0)),
        ("all", |ayes, voters| u32::from(ayes == voters)),
        ("uni", |ayes, voters| u32::from(ayes == 0 || ayes == voters)),
    ];
    form.require(&["sync"])?;
    form.take_type()?;
    let tally = form.choose(&tallies).ok_or(UNKNOWN)?;
    let (result, predicate) = (form.destination::<u32>()?, form.source::<bool>()?);
    let members = form.source::<u32>()?;
    let vote = CollectiveKind::Vote(Box::new(move |registers, mask| {
        let (ayes, voters) = (registers.mask(predicate) & mask, *registers.row(members));
        registers.set(result, mask, each(|lane| tally(ayes & voters[lane], mask & voters[lane])));
    }));
    collective(Some(members), vote)
}

pub(super) fn load_matrices(form: &mut Form) -> Result<Operation> {
    form.require(&["sync", "aligned", "m8n8", "b16"])?;
    let count = form.choose(&[("x1", 1), ("x2", 2), ("x4", 4)]).ok_or(UNKNOWN)?;
    let (space, transpose) = (form.take_with(Space::parse), form.take("trans"));
    let (to, address) = (form.destinations()?, form.address(space)?);
    if to.len() != count || space.is_some_and(|space| space != Space::Shared) {
        return Err("it needs shared memory, and a register for each matrix".into());
    }
    collective(None, CollectiveKind::LoadMatrices { to, space, address, transpose })
}

pub(super) fn store_matrices(form: &mut Form) -> Result<Operation> {
    form.require(&["sync", "aligned", "m8n8", "b16"])?;
    let count = form.choose(&[("x1", 1), ("x2", 2), ("x4", 4)]).ok_or(UNKNOWN)?;
    let space = form.take_with(Space::parse);
    let (address, from) = (form.address(space)?, form.sources()?);
    if from.len() != count || space != Some(Space::Shared) {
        return Err("it needs shared memory, and a register for each matrix".into());
    }
    collective(None, CollectiveKind::StoreMatrices { from, address })
}

pub(super) fn elect(form: &mut Form) -> Result<Operation> {
    form.require(&["sync"])?;
    let results = form.destinations()?.try_into().map_err(|_| "it has two results")?;
    collective(Some(form.source::<u32>()?), CollectiveKind::Elect(results))
}

pub(super) fn mma(form: &mut Form) -> Result<Operation> {
    form.require(&["sync", "aligned", "row", "col"])?;
    let depth = form.choose(&[("m16n8k4", 4), ("m16n8k8", 8), ("m16n8k16", 16)]).ok_or(UNKNOWN)?;
    let types = [form.take_type()?, form.take_type()?, form.take_type()?, form.take_type()?];
    let element = types[1];
    if types != [Type::F32, element, element, Type::F32]
        || !matches!(element, Type::F16 | Type::Bf16 | Type::Tf32)
    {
        return Err(UNKNOWN.into());
    }
    let (d, a, b, c) = (form.destinations()?, form.sources()?, form.sources()?, form.sources()?);
    let fits = 16 * b.len() == depth * element.bytes() && a.len() == 2 * b.len();
    match (d.try_into(), c.try_into()) {
        (Ok(d), Ok(c)) if fits => {
            collective(None, CollectiveKind::Mma(Mma { element, d, a, b, c }))
        }
        _ => Err("the registers do not match the shape".into()),
    }
}
