//! Loads, stores, fences and asynchronous copies.

use super::form::{Form, UNKNOWN};
use super::{Result, hopper, nothing};
use crate::program::{Access, AsyncCopy, Coherence, Operation, Scoped, SourceBytes};
use crate::ptx::Space;

pub(super) const NO_ATOMICS: &str = "atomics are refused, as peer and host memory may lack them";

/// Takes a scope, and says whether it is the system's.
fn take_scope(form: &mut Form) -> Result<bool> {
    let scopes = [("cta", false), ("gpu", false), ("sys", true)];
    form.choose(&scopes).ok_or_else(|| "its scope is missing or unknown".into())
}

fn take_coherence(form: &mut Form) -> Result<Coherence> {
    let ordering = if form.name == "ld" { "acquire" } else { "release" };
    if let Some(orders) = form.choose(&[("relaxed", false), (ordering, true)]) {
        return Ok(Coherence::Flag(Scoped { orders, system: take_scope(form)? }));
    }
    let unscoped = [("nc", Coherence::ReadOnly), ("volatile", Coherence::Volatile)];
    Ok(form.choose(&unscoped).unwrap_or(Coherence::Ordered))
}

/// Modifiers that say only how an access uses the caches, which the simulator does not have.
fn skip_cache_hints(form: &mut Form) {
    let is_hint = |word: &str| {
        matches!(word, "ca" | "cg" | "cs" | "lu" | "cv" | "wb" | "wt" | "weak")
            || matches!(word, "L2::64B" | "L2::128B" | "L2::256B")
            || word.starts_with("L1::")
    };
    while form.take_with(|word| is_hint(word).then_some(())).is_some() {}
}

pub(super) fn load_or_store(form: &mut Form) -> Result<Operation> {
    skip_cache_hints(form);
    let (space, element) = (form.take_with(Space::parse), form.take_type()?);
    let coherence = take_coherence(form)?;
    let count = form.choose(&[("v2", 2), ("v4", 4)]).unwrap_or(1);
    let access = if form.name == "ld" {
        Access {
            space,
            element,
            coherence,
            registers: form.destinations()?,
            address: form.address(space)?,
        }
    } else {
        Access {
            space,
            element,
            coherence,
            address: form.address(space)?,
            registers: form.sources()?,
        }
    };
    let too_narrow = element.bytes() == 8 && access.registers.iter().any(|register| !register.wide);
    if access.registers.len() != count || access.bytes() > 16 || too_narrow {
        return Err("the registers do not match the type".into());
    }
    if matches!(coherence, Coherence::Flag(_)) && (count > 1 || access.bytes() < 4) {
        return Err("a flag must be one word of 4 or 8 bytes".into());
    }
    Ok(if form.name == "ld" { Operation::Load } else { Operation::Store }(Box::new(access)))
}

/// A fence of a narrower scope orders nothing between devices, and barriers order the rest.
pub(super) fn fence(form: &mut Form) -> Result<Operation> {
    if let Some(fence) = hopper::fence(form) {
        return fence;
    } else if form.name == "fence" {
        form.choose(&[("sc", ()), ("acq_rel", ())]);
    } else if form.take("gl") {
        return Ok(nothing());
    }
    Ok(if take_scope(form)? { Operation::SystemFence } else { nothing() })
}

pub(super) fn async_copy(form: &mut Form) -> Result<Operation> {
    form.require(&["async"])?;
    if form.take("bulk") {
        return hopper::bulk_copy(form);
    } else if form.take("commit_group") {
        return Ok(Operation::CommitCopies);
    } else if form.take("wait_group") {
        return Ok(Operation::WaitForCopies(Some(form.literal()? as u32)));
    } else if form.take("wait_all") {
        return Ok(Operation::WaitForCopies(None));
    }
    let sizes: &[u64] = form.choose(&[("ca", &[4, 8, 16][..]), ("cg", &[16])]).ok_or(UNKNOWN)?;
    skip_cache_hints(form);
    let spaces = [form.take_with(Space::parse), form.take_with(Space::parse)];
    if spaces != [Some(Space::Shared), Some(Space::Global)] {
        return Err(UNKNOWN.into());
    }
    let (to, from, bytes) = (form.address(spaces[0])?, form.address(spaces[1])?, form.literal()?);
    if !sizes.contains(&bytes) {
        return Err(format!("it can copy only {sizes:?} bytes"));
    }
    let source_bytes = match form.operands().front() {
        None => SourceBytes::Count(form.scope.literal(bytes)),
        Some(last) if form.scope.is_predicate(last) => SourceBytes::NoneIf(form.source::<bool>()?),
        Some(_) => SourceBytes::Count(form.source::<u32>()?),
    };
    Ok(Operation::AsyncCopy(Box::new(AsyncCopy { to, from, bytes: bytes as usize, source_bytes })))
}
