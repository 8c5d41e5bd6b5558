//! Comparisons, and choosing by their results.

use super::Result;
use super::convert::Half;
use super::form::{Form, UNKNOWN};
use crate::program::Compute;
use crate::ptx::Type;
use crate::registers::{Register, Value, each};

/// The outcomes of a comparison for which it is true: less, equal, greater and unordered.
type Outcomes = [bool; 4];

fn outcomes(name: &str) -> Option<Outcomes> {
    let (ordered, unordered) = match name {
        "nan" => return Some([false, false, false, true]),
        "num" => return Some([true, true, true, false]),
        _ => name.strip_suffix('u').map_or((name, false), |ordered| (ordered, true)),
    };
    Some(match ordered {
        "eq" => [false, true, false, unordered],
        "ne" => [true, false, true, unordered],
        "lt" | "lo" => [true, false, false, unordered],
        "le" | "ls" => [true, true, false, unordered],
        "gt" | "hi" => [false, false, true, unordered],
        "ge" | "hs" => [false, true, true, unordered],
        _ => return None,
    })
}

/// `setp p, a, b`, or `setp.and p, a, b, c` and the like.
pub(super) fn set_predicate(form: &mut Form) -> Result<Compute> {
    type Logic = fn(bool, bool) -> bool;
    let logic = [("and", (|a, b| a & b) as Logic), ("or", |a, b| a | b), ("xor", |a, b| a ^ b)];
    let result = form.destination::<bool>()?;
    let Some(combine) = form.choose(&logic) else { return comparison(form, result) };
    let interim = form.scope.temporary();
    let (compare, other) = (comparison(form, interim)?, form.source::<bool>()?);
    Ok(Box::new(move |registers, mask| {
        compare(registers, mask);
        let (a, b) = (registers.get(interim), registers.get(other));
        registers.set(result, mask, each(|lane| combine(a[lane], b[lane])));
    }))
}

fn comparison(form: &mut Form, result: Register) -> Result<Compute> {
    match form.take_type()? {
        Type::U16 => compare(form, result, |a: u16| a),
        Type::U32 => compare(form, result, |a: u32| a),
        Type::U64 => compare(form, result, |a: u64| a),
        Type::S16 => compare(form, result, |a: i16| a),
        Type::S32 => compare(form, result, |a: i32| a),
        Type::S64 => compare(form, result, |a: i64| a),
        Type::F64 => compare(form, result, |a: f64| a),
        Type::F32 => {
            let modes = form.take_modes();
            compare(form, result, move |a| modes.input(a))
        }
        Type::F16 => compare(form, result, |a| Half::F16.widen(a)),
        Type::Bf16 => compare(form, result, |a| Half::Bf16.widen(a)),
        _ => Err(UNKNOWN.into()),
    }
}

fn compare<T: Value, Key: PartialOrd>(
    form: &mut Form,
    result: Register,
    key: impl Fn(T) -> Key + Send + Sync + 'static,
) -> Result<Compute> {
    let [less, equal, greater, unordered] = form.take_with(outcomes).ok_or(UNKNOWN)?;
    let (a, b) = (form.source::<T>()?, form.source::<T>()?);
    Ok(Box::new(move |registers, mask| {
        let (a, b) = (registers.get(a), registers.get(b));
        let truth = each(|lane| {
            let (a, b) = (key(a[lane]), key(b[lane]));
            let (lt, eq, gt) = (a < b, a == b, a > b);
            u32::from(lt & less | eq & equal | gt & greater | !(lt | eq | gt) & unordered)
        });
        registers.set(result, mask, truth);
    }))
}

/// `selp`
pub(super) fn select(form: &mut Form) -> Result<Compute> {
    match form.take_type()?.bytes() {
        8 => form.ternary(|a: u64, b: u64, first: u32| if first != 0 { a } else { b }),
        _ => form.ternary(|a: u32, b: u32, first: u32| if first != 0 { a } else { b }),
    }
}
