//! Moves, and conversions between types and between state spaces.

use half::{bf16, f16};

use super::Result;
use super::form::{Form, UNKNOWN};
use crate::program::{Compute, window};
use crate::ptx::{Operand, Space, Type};
use crate::registers::{Extension, LANES, each};
use crate::rounding::{Modes, Rounding, odd_single};

/// A 16-bit floating-point format.
#[derive(Clone, Copy)]
pub(super) enum Half {
    F16,
    Bf16,
}

impl Half {
    pub fn of(of: Type) -> Option<Self> {
        match of {
            Type::F16 | Type::F16x2 => Some(Self::F16),
            Type::Bf16 | Type::Bf16x2 => Some(Self::Bf16),
            _ => None,
        }
    }

    #[inline]
    pub fn widen(self, bits: u16) -> f32 {
        match self {
            Self::F16 => f16::from_bits(bits).to_f32_const(),
            Self::Bf16 => bf16::from_bits(bits).to_f32(),
        }
    }

    /// Rounds to nearest.
    #[inline]
    pub fn narrow(self, value: f32) -> u16 {
        match self {
            _ if value.is_nan() => 0x7fff,
            Self::F16 => f16::from_f32_const(value).to_bits(),
            Self::Bf16 => bf16::from_f32(value).to_bits(),
        }
    }
}

/// `mov`, which also packs a list of registers into one, and unpacks it.
pub(super) fn mov(form: &mut Form) -> Result<Compute> {
    let of = form.take_type()?;
    let list = form.operands().iter().position(|operand| matches!(operand, Operand::List(_)));
    let field = |parts: usize| {
        let width = 8 * of.bytes() / parts;
        (width, u64::MAX.unbounded_shr(64 - width as u32))
    };
    match (list, of) {
        (None, Type::Pred) => form.unary(|a: bool| a),
        (None, _) if of.bytes() == 8 => form.unary(|a: u64| a),
        (None, _) => form.unary(|a: u32| a),
        (Some(0), _) => {
            let (parts, whole) = (form.destinations()?, form.source::<u32>()?);
            let (width, ones) = field(parts.len());
            Ok(Box::new(move |registers, mask| {
                let whole = registers.bits(whole);
                for (index, &part) in parts.iter().enumerate() {
                    let bits = each(|lane| whole[lane] >> (index * width) & ones);
                    registers.set_bits(part, mask, bits);
                }
            }))
        }
        (Some(_), _) => {
            let (whole, parts) = (form.destination::<u32>()?, form.sources()?);
            let (width, ones) = field(parts.len());
            Ok(Box::new(move |registers, mask| {
                let bits = parts.iter().enumerate().fold([0; LANES], |bits, (index, &part)| {
                    let part = registers.bits(part);
                    each(|lane| bits[lane] | (part[lane] & ones) << (index * width))
                });
                registers.set_bits(whole, mask, bits);
            }))
        }
    }
}

/// `cvta`, to or from a generic address.
pub(super) fn address(form: &mut Form) -> Result<Compute> {
    form.require(&["u64"])?;
    let start = window(form.take_with(Space::parse).ok_or(UNKNOWN)?);
    let shift = if form.take("to") { start.wrapping_neg() } else { start };
    form.unary(move |address: u64| address.wrapping_add(shift))
}

/// `cvt`
pub(super) fn convert(form: &mut Form) -> Result<Compute> {
    let (to, from) = (form.take_type()?, form.take_type()?);
    match (to, from, Half::of(to), Half::of(from)) {
        _ if to.is_integer() && from.is_integer() => {
            let (from, to) = (Extension::of(from), Extension::of(to));
            on_bits(form, move |bits| to.apply(from.apply(bits)))
        }
        (Type::Tf32, Type::F32, ..) => {
            form.require(&["rna"])?;
            // Half a unit is added to the magnitude, so ties go away from zero.
            form.unary(
                |a: f32| if a.is_nan() { 0x7fff_e000 } else { (a.to_bits() + 0x1000) & !0x1fff },
            )
        }
        (_, Type::F32, Some(half), _) => {
            form.require(&["rn"])?;
            let modes = Modes::new(form.take("ftz"), false);
            let narrow = move |a| u32::from(half.narrow(modes.input(a)));
            match to.bytes() {
                2 => form.unary(narrow),
                _ => form.binary(move |high, low| narrow(high) << 16 | narrow(low)),
            }
        }
        (Type::F32, Type::F16 | Type::Bf16, _, Some(half)) => {
            let modes = form.take_modes();
            form.unary(move |a| modes.output(half.widen(a)))
        }
        _ => through_double(form, to, from),
    }
}

/// Any other conversion, by way of an f64 and the part of the value that it cannot hold.
fn through_double(form: &mut Form, to: Type, from: Type) -> Result<Compute> {
    use Rounding::*;
    let whole = form.choose(&[("rni", Nearest), ("rzi", Zero), ("rmi", Down), ("rpi", Up)]);
    let (rounding, flush, saturate) = (form.take_rounding(), form.take("ftz"), form.take("sat"));
    let (modes, extension) = (Modes::new(flush, false), Extension::of(from));
    let plain = |of| !matches!(of, Type::Pred | Type::Tf32 | Type::F16x2 | Type::Bf16x2);
    if !plain(to) || !plain(from) || (rounding != Nearest && to != Type::F32) {
        return Err(UNKNOWN.into());
    }
    let read = move |bits: u64| match (from, Half::of(from)) {
        (Type::F32, _) => (modes.input(f32::from_bits(bits as u32)).into(), 0.0),
        (Type::F64, _) => (f64::from_bits(bits), 0.0),
        (_, Some(half)) => (half.widen(bits as u16).into(), 0.0),
        _ => {
            let bits = extension.apply(bits);
            let exact = if from.is_signed() { i128::from(bits as i64) } else { i128::from(bits) };
            (exact as f64, (exact - exact as f64 as i128) as f64)
        }
    };
    on_bits(form, move |bits| {
        let (value, error) = read(bits);
        let value = whole.map_or(value, |whole| whole.integer(value));
        if to.is_integer() {
            return clamp(value, to, from);
        }
        let value = if !saturate {
            value
        } else if value > 0.0 {
            value.min(1.0)
        } else {
            0.0
        };
        match (to, Half::of(to)) {
            (Type::F64, _) => value.to_bits(),
            (_, Some(half)) => half.narrow(odd_single(value)).into(),
            _ => modes.output(rounding.single(value, error)).to_bits().into(),
        }
    })
}

/// The integer nearest to a whole number. A NaN gives 0, or the top bit if 64 bits are involved.
fn clamp(value: f64, to: Type, from: Type) -> u64 {
    let bits = 8 * to.bytes();
    if value.is_nan() && (from == Type::F64 || bits == 64) {
        return Extension::of(to).apply(1 << (bits - 1));
    }
    let least = if to.is_signed() { -1i128 << (bits - 1) } else { 0 };
    (value as i128).clamp(least, least + (1 << bits) - 1) as u64
}

/// Applies a function to registers of any width, which may be wider than the types converted.
fn on_bits(
    form: &mut Form,
    function: impl Fn(u64) -> u64 + Send + Sync + 'static,
) -> Result<Compute> {
    let (result, a) = (form.destination::<u32>()?, form.source::<u32>()?);
    Ok(Box::new(move |registers, mask| {
        let a = registers.bits(a);
        registers.set_bits(result, mask, each(|lane| function(a[lane])));
    }))
}
