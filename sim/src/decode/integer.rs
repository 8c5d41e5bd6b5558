//! Integer arithmetic, logic and bit fields.

use super::Result;
use super::form::{Form, UNKNOWN};
use crate::program::Compute;
use crate::ptx::{Operand, Type};

pub(super) fn arithmetic(form: &mut Form, of: Type) -> Result<Compute> {
    match (form.name, of) {
        ("and", Type::Pred) => form.binary(|a: bool, b: bool| a & b),
        ("or", Type::Pred) => form.binary(|a: bool, b: bool| a | b),
        ("xor", Type::Pred) => form.binary(|a: bool, b: bool| a ^ b),
        ("not", Type::Pred) => form.unary(|a: bool| !a),
        ("prmt", Type::U32) => form.ternary(permute),
        ("lop3", Type::U32) => form.quaternary(look_up),
        // The place of the highest bit that is set, or the shift that would take it to the top.
        ("bfind", Type::U32) => {
            let flip = if form.take("shiftamt") { 31 } else { 0 };
            form.unary(move |a: u32| a.checked_ilog2().map_or(!0, |place| place ^ flip))
        }
        ("shf", Type::U32) => funnel_shift(form),
        ("mul" | "mad", _) if form.take("wide") => widening(form, of),
        (_, Type::U16) => unsigned_16(form),
        (_, Type::U32) => unsigned_32(form),
        (_, Type::U64) => unsigned_64(form),
        (_, Type::S16) => signed_16(form),
        (_, Type::S32) => signed_32(form),
        (_, Type::S64) => signed_64(form),
        _ => Err(UNKNOWN.into()),
    }
}

/// Defines the decoder for an integer type, given the type of twice its width.
macro_rules! decoders {
    ($($name:ident: $type:ty, $double:ty;)*) => {$(
        fn $name(form: &mut Form) -> Result<Compute> {
            type T = $type;
            let high = |a: T, b: T| ((<$double>::from(a) * <$double>::from(b)) >> T::BITS) as T;
            // Shifting by the width or more leaves only zeros, or copies of the sign.
            let (left, right) = (T::unbounded_shl, T::unbounded_shr);
            let ones = move |count: u32| !left(!0, count);
            // A shift by a literal is the same in all lanes, which lets it vectorise.
            let literal_shift = matches!(form.operands().get(2), Some(Operand::Bits(_)));
            let name = form.name;
            match name {
                "add" => form.binary(T::wrapping_add),
                "sub" => form.binary(T::wrapping_sub),
                "mul" if form.take("lo") => form.binary(T::wrapping_mul),
                "mul" if form.take("hi") => form.binary(high),
                "mad" if form.take("lo") => {
                    form.ternary(|a: T, b: T, c: T| a.wrapping_mul(b).wrapping_add(c))
                }
                "mad" if form.take("hi") => form.ternary(move |a, b, c| high(a, b).wrapping_add(c)),
                // Dividing by zero gives an unspecified value, and no trap.
                "div" => form.binary(|a: T, b: T| if b == 0 { !0 } else { a.wrapping_div(b) }),
                "rem" => form.binary(|a: T, b: T| if b == 0 { !0 } else { a.wrapping_rem(b) }),
                "neg" => form.unary(T::wrapping_neg),
                "abs" => form.unary(|a: T| a.abs_diff(0) as T),
                "min" => form.binary(T::min),
                "max" => form.binary(T::max),
                "and" => form.binary(|a: T, b: T| a & b),
                "or" => form.binary(|a: T, b: T| a | b),
                "xor" => form.binary(|a: T, b: T| a ^ b),
                "not" => form.unary(|a: T| !a),
                "shl" | "shr" if literal_shift => {
                    let count = form.last_literal()? as u32;
                    match form.name {
                        "shl" => form.unary(move |a| left(a, count)),
                        _ => form.unary(move |a| right(a, count)),
                    }
                }
                "shl" => form.binary(left),
                "shr" => form.binary(right),
                "popc" => form.unary(T::count_ones),
                "clz" => form.unary(T::leading_zeros),
                "brev" => form.unary(T::reverse_bits),
                "bfe" => form.ternary(move |a: T, start: u32, len: u32| {
                    let (start, len) = (start & 0xff, (len & 0xff).min(T::BITS));
                    right(left(right(a, start), T::BITS - len), T::BITS - len)
                }),
                "bfi" => form.quaternary(move |field: T, into: T, start: u32, len: u32| {
                    let place = left(ones(len & 0xff), start & 0xff);
                    into & !place | left(field, start & 0xff) & place
                }),
                _ => Err(UNKNOWN.into()),
            }
        }
    )*};
}

decoders! {
    unsigned_16: u16, u32;
    unsigned_32: u32, u64;
    unsigned_64: u64, u128;
    signed_16: i16, i32;
    signed_32: i32, i64;
    signed_64: i64, i128;
}

/// `mul.wide` and `mad.wide`.
fn widening(form: &mut Form, of: Type) -> Result<Compute> {
    macro_rules! widen {
        ($narrow:ty => $wide:ty) => {{
            let product = |a: $narrow, b: $narrow| <$wide>::from(a) * <$wide>::from(b);
            match form.name {
                "mul" => form.binary(product),
                _ => form.ternary(move |a, b, c| product(a, b).wrapping_add(c)),
            }
        }};
    }
    match of {
        Type::U16 => widen!(u16 => u32),
        Type::U32 => widen!(u32 => u64),
        Type::S16 => widen!(i16 => i32),
        Type::S32 => widen!(i32 => i64),
        _ => Err(UNKNOWN.into()),
    }
}

fn funnel_shift(form: &mut Form) -> Result<Compute> {
    let left = form.choose(&[("l", true), ("r", false)]).ok_or(UNKNOWN)?;
    let clamp = form.choose(&[("clamp", true), ("wrap", false)]).ok_or(UNKNOWN)?;
    form.ternary(move |low: u32, high: u32, count: u32| {
        let count = if clamp { count.min(32) } else { count % 32 };
        let both = u64::from(high) << 32 | u64::from(low);
        (both >> if left { 32 - count } else { count }) as u32
    })
}

/// Each nibble of `selector` picks one of eight bytes or, with its top bit, that byte's sign.
fn permute(low: u32, high: u32, selector: u32) -> u32 {
    let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
    u32::from_le_bytes([0, 4, 8, 12].map(|shift| {
        let byte = bytes[(selector >> shift & 7) as usize];
        if selector >> shift & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
    }))
}

/// Any function of three bits, given as a truth table.
fn look_up(a: u32, b: u32, c: u32, table: u32) -> u32 {
    (0..8).filter(|row| table >> row & 1 == 1).fold(0, |result, row| {
        let term = |value: u32, bit: u32| if row & bit == 0 { !value } else { value };
        result | term(a, 4) & term(b, 2) & term(c, 1)
    })
}
