//! Floating-point arithmetic. An `.approx` instruction gives the exact result, which is within
//! the error that it is allowed.

use std::ops::{Add, Div, Mul, Neg, Sub};

use super::Result;
use super::convert::Half;
use super::form::{Form, UNKNOWN};
use crate::products;
use crate::program::Compute;
use crate::ptx::Type;
use crate::rounding::{Modes, Rounding, odd_single};

pub(super) fn arithmetic(form: &mut Form, of: Type) -> Result<Compute> {
    match of {
        Type::F32 => single(form),
        Type::F64 => double(form),
        _ => half(form, Half::of(of).ok_or(UNKNOWN)?),
    }
}

fn single(form: &mut Form) -> Result<Compute> {
    let (rounding, modes) = (form.take_rounding(), form.take_modes());
    if rounding != Rounding::Nearest {
        return directed(form, rounding, modes);
    }
    macro_rules! apply {
        ($arity:ident($($input:ident),*), $function:expr) => {
            form.$arity(move |$($input),*| modes.output($function($(modes.input($input)),*)))
        };
    }
    let through_double = |function: fn(f64) -> f64| move |a: f32| function(a.into()) as f32;
    let name = form.name;
    match name {
        "add" => apply!(binary(a, b), f32::add),
        "sub" => apply!(binary(a, b), f32::sub),
        "mul" => apply!(binary(a, b), f32::mul),
        "fma" | "mad" => {
            let d = form.destination::<f32>()?;
            let operands = [d, form.source::<f32>()?, form.source::<f32>()?, form.source::<f32>()?];
            Ok(Box::new(move |registers, mask| {
                products::multiply_add(registers, mask, &operands, modes);
            }))
        }
        // This one multiplies by a reciprocal, which is flushed to zero if the divisor is huge.
        "div" if form.take("approx") => {
            apply!(binary(a, b), |a: f32, b: f32| a * Modes::new(true, false).input(b.recip()))
        }
        "div" => {
            form.take("full");
            apply!(binary(a, b), f32::div)
        }
        "neg" => apply!(unary(a), f32::neg),
        "abs" => apply!(unary(a), f32::abs),
        "copysign" => form.binary(|sign: f32, size: f32| size.copysign(sign)),
        "min" | "max" => {
            let pick = extreme(form);
            apply!(binary(a, b), |a: f32, b: f32| pick(a.into(), b.into()) as f32)
        }
        _ => {
            form.take("approx");
            let function = through_double(match name {
                "rcp" => f64::recip,
                "sqrt" => f64::sqrt,
                "rsqrt" => |a| a.sqrt().recip(),
                "ex2" => f64::exp2,
                "lg2" => f64::log2,
                "sin" => f64::sin,
                "cos" => f64::cos,
                "tanh" => f64::tanh,
                _ => return Err(UNKNOWN.into()),
            });
            apply!(unary(a), function)
        }
    }
}

/// f32 arithmetic that rounds in one direction, as the maths library's `expf` and `log1pf` do.
fn directed(form: &mut Form, rounding: Rounding, modes: Modes) -> Result<Compute> {
    let fused = move |a, b, c| {
        modes.output(rounding.multiply_add(modes.input(a), modes.input(b), modes.input(c)))
    };
    // The zero that leaves the sign of any other zero as it is.
    let zero = if rounding == Rounding::Down { 0.0 } else { -0.0 };
    match form.name {
        "add" => form.binary(move |a, b| fused(a, 1.0, b)),
        "sub" => form.binary(move |a, b| fused(b, -1.0, a)),
        "mul" => form.binary(move |a, b| fused(a, b, zero)),
        "fma" | "mad" => form.ternary(fused),
        _ => Err(UNKNOWN.into()),
    }
}

fn double(form: &mut Form) -> Result<Compute> {
    /// The bits that the coarse reciprocals read and write.
    fn upper_half(value: f64) -> f64 {
        f64::from_bits(value.to_bits() >> 32 << 32)
    }
    form.take("rn");
    let name = form.name;
    match name {
        "add" => form.binary(<f64 as Add>::add),
        "sub" => form.binary(<f64 as Sub>::sub),
        "mul" => form.binary(<f64 as Mul>::mul),
        "div" => form.binary(<f64 as Div>::div),
        "fma" | "mad" => form.ternary(f64::mul_add),
        "neg" => form.unary(f64::neg),
        "abs" => form.unary(f64::abs),
        "copysign" => form.binary(|sign: f64, size: f64| size.copysign(sign)),
        "min" | "max" => {
            let pick = extreme(form);
            form.binary(pick)
        }
        "sqrt" => form.unary(f64::sqrt),
        "rcp" if form.take("approx") => {
            form.require(&["ftz"])?;
            form.unary(|a| upper_half(upper_half(a).recip()))
        }
        "rcp" => form.unary(f64::recip),
        "rsqrt" if form.take("approx") => match form.take("ftz") {
            true => form.unary(|a| upper_half(upper_half(a).sqrt().recip())),
            false => form.unary(|a: f64| a.sqrt().recip()),
        },
        _ => Err(UNKNOWN.into()),
    }
}

/// Arithmetic on one or two 16-bit floats. Both halves are computed either way.
fn half(form: &mut Form, half: Half) -> Result<Compute> {
    form.take("rn");
    let both = move |inputs: [u32; 3], function: &dyn Fn([f64; 3]) -> f64| {
        let [low, high] = [0, 16].map(|shift| {
            let result = function(inputs.map(|bits| half.widen((bits >> shift) as u16).into()));
            u32::from(half.narrow(odd_single(result)))
        });
        high << 16 | low
    };
    match form.name {
        "add" => form.binary(move |a, b| both([a, b, 0], &|[a, b, _]| a + b)),
        "sub" => form.binary(move |a, b| both([a, b, 0], &|[a, b, _]| a - b)),
        "mul" => form.binary(move |a, b| both([a, b, 0], &|[a, b, _]| a * b)),
        "fma" => form.ternary(move |a, b, c| both([a, b, c], &|[a, b, c]| a * b + c)),
        "neg" => form.unary(|a: u32| a ^ 0x8000_8000),
        "abs" => form.unary(|a: u32| a & 0x7fff_7fff),
        "min" | "max" => {
            let pick = extreme(form);
            form.binary(move |a, b| both([a, b, 0], &|[a, b, _]| pick(a, b)))
        }
        _ => Err(UNKNOWN.into()),
    }
}

/// `min` or `max`: −0 is below +0, and a NaN is passed over unless `.NaN` says otherwise.
fn extreme(form: &mut Form) -> impl Fn(f64, f64) -> f64 + Copy + use<> {
    let (least, keep_nan) = (form.name == "min", form.take("NaN"));
    move |a, b| {
        let take_a = match (a.is_nan(), b.is_nan()) {
            (false, false) => a.total_cmp(&b).is_lt() == least,
            (a_is_nan, _) => a_is_nan == keep_nan,
        };
        if take_a { a } else { b }
    }
}
