//! Floating-point rounding in the modes that the host does not offer, and its modifiers.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rounding {
    Nearest,
    Zero,
    Down,
    Up,
}

impl Rounding {
    /// Rounds to a whole number.
    pub fn integer(self, value: f64) -> f64 {
        match self {
            Self::Nearest => value.round_ties_even(),
            Self::Zero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }

    /// Rounds `value + error` to f32, where `error` is too small to change `value` as an f64.
    pub fn single(self, value: f64, error: f64) -> f32 {
        let value = if error == 0.0 || !value.is_finite() { value } else { odd(value, error) };
        let nearest = value as f32;
        let (above, below) = (f64::from(nearest) > value, f64::from(nearest) < value);
        match self {
            Self::Down if above => nearest.next_down(),
            Self::Zero if above && value > 0.0 => nearest.next_down(),
            Self::Up if below => nearest.next_up(),
            Self::Zero if below && value < 0.0 => nearest.next_up(),
            _ => nearest,
        }
    }

    /// `a·b + c`, rounded once.
    pub fn multiply_add(self, a: f32, b: f32, c: f32) -> f32 {
        // The product is exact in f64, and Knuth's two-sum recovers what the addition loses.
        let (product, c) = (f64::from(a) * f64::from(b), f64::from(c));
        let sum = if self == Self::Down { -(-product - c) } else { product + c };
        let part = sum - product;
        self.single(sum, (product - (sum - part)) + (c - part))
    }
}

/// Of `value` and its neighbour on the side of `error`, the one whose last bit is set. It rounds
/// to any narrower type as the exact sum would.
fn odd(value: f64, error: f64) -> f64 {
    match (value.to_bits() & 1, error > 0.0) {
        (1, _) => value,
        (_, true) => value.next_up(),
        (_, false) => value.next_down(),
    }
}

/// An f32 that rounds to a 16-bit type as `value` would.
pub(crate) fn odd_single(value: f64) -> f32 {
    let truncated = Rounding::Zero.single(value, 0.0);
    f32::from_bits(truncated.to_bits() | u32::from(f64::from(truncated) != value))
}

/// The `.ftz` and `.sat` modifiers of an f32 instruction.
#[derive(Clone, Copy)]
pub(crate) struct Modes {
    /// Magnitudes whose bits are below this become zero.
    least: i32,
    saturate: bool,
}

impl Modes {
    /// The only NaN that a GPU's f32 arithmetic makes.
    const NAN: f32 = f32::from_bits(0x7fff_ffff);

    pub fn new(flush: bool, saturate: bool) -> Self {
        Self { least: if flush { f32::MIN_POSITIVE.to_bits() as i32 } else { 0 }, saturate }
    }

    #[inline(always)]
    pub fn input(self, value: f32) -> f32 {
        let bits = value.to_bits() as i32;
        let kept = if bits & i32::MAX < self.least { i32::MIN } else { !0 };
        f32::from_bits((bits & kept) as u32)
    }

    #[inline(always)]
    pub fn output(self, value: f32) -> f32 {
        let value = self.input(value);
        if self.saturate {
            if value > 0.0 { value.min(1.0) } else { 0.0 }
        } else if value.is_nan() {
            Self::NAN
        } else {
            value
        }
    }
}
