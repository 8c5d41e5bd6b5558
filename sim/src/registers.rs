//! A warp's registers. Each is a row of 32 lanes, so that one instruction is one vector loop.

use std::array::from_fn;
use std::sync::Mutex;

use crate::memory::lock;

pub(crate) const LANES: usize = 32;

/// A set of a warp's lanes, one bit each.
pub(crate) type Mask = u32;
pub(crate) const ALL: Mask = !0;

/// Each lane's bit. Looking it up vectorises where a shift by the lane would not.
const BIT: [Mask; LANES] = {
    let (mut bits, mut lane) = ([0; LANES], 0);
    while lane < LANES {
        bits[lane] = 1 << lane;
        lane += 1;
    }
    bits
};

/// The lanes of a mask, in order.
#[inline]
pub(crate) fn lanes(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| first(mask));
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// The lowest lane of a mask that is not empty.
#[inline]
pub(crate) fn first(mask: Mask) -> usize {
    mask.trailing_zeros() as usize % LANES
}

/// An array with a value for each lane.
#[inline(always)]
pub(crate) fn each<T: Copy + Default>(value: impl Fn(usize) -> T) -> [T; LANES] {
    let mut values = [T::default(); LANES];
    for (lane, slot) in values.iter_mut().enumerate() {
        *slot = value(lane);
    }
    values
}

/// A register. Literals and special registers such as `%tid.x` are registers too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Register {
    pub row: u32,
    /// Whether it has 64 bits, with the upper halves in the next row.
    pub wide: bool,
}

/// What a lane of a register can hold.
pub(crate) trait Value: Copy + Default + 'static {
    const WIDE: bool = size_of::<Self>() == 8;
    fn from_halves(low: u32, high: u32) -> Self;
    fn bits(self) -> u64;
}

macro_rules! values {
    ($($type:ty: |$bits:ident| $from:expr, |$value:ident| $to:expr;)*) => {$(
        impl Value for $type {
            #[inline(always)]
            fn from_halves(low: u32, high: u32) -> Self {
                let $bits = u64::from(low) | u64::from(high) << 32;
                $from
            }

            #[inline(always)]
            fn bits(self) -> u64 {
                let $value = self;
                $to
            }
        }
    )*};
}

values! {
    bool: |bits| bits != 0, |value| value.into();
    u16: |bits| bits as u16, |value| value.into();
    u32: |bits| bits as u32, |value| value.into();
    u64: |bits| bits, |value| value;
    i16: |bits| bits as i16, |value| value as u64;
    i32: |bits| bits as i32, |value| value as u64;
    i64: |bits| bits as i64, |value| value as u64;
    f32: |bits| f32::from_bits(bits as u32), |value| value.to_bits().into();
    f64: |bits| f64::from_bits(bits), |value| value.to_bits();
}

#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub(crate) struct Row([u32; LANES]);

/// Register files are large, and faulting their pages in would cost more than a small launch.
static SPARE: Mutex<Vec<Vec<Row>>> = Mutex::new(Vec::new());

pub(crate) struct Registers(Vec<Row>);

impl Drop for Registers {
    fn drop(&mut self) {
        lock(&SPARE).push(std::mem::take(&mut self.0));
    }
}

impl Registers {
    /// At least `rows` registers. What they hold at first is arbitrary, as on a GPU.
    pub fn with_rows(rows: usize) -> Self {
        let mut spare = lock(&SPARE).pop().unwrap_or_default();
        spare.resize(rows.max(spare.len()), Row::default());
        Self(spare)
    }

    #[inline(always)]
    pub fn row(&self, register: Register) -> &[u32; LANES] {
        &self.0[register.row as usize].0
    }

    #[inline(always)]
    pub fn get<T: Value>(&self, register: Register) -> [T; LANES] {
        let low = self.row(register);
        if T::WIDE {
            let high = &self.0[register.row as usize + 1].0;
            each(|lane| T::from_halves(low[lane], high[lane]))
        } else {
            each(|lane| T::from_halves(low[lane], 0))
        }
    }

    #[inline(always)]
    pub fn set<T: Value>(&mut self, register: Register, mask: Mask, values: [T; LANES]) {
        self.set_row(register.row, mask, each(|lane| values[lane].bits() as u32));
        if T::WIDE {
            self.set_row(register.row + 1, mask, each(|lane| (values[lane].bits() >> 32) as u32));
        }
    }

    /// The bits of a register of either width.
    #[inline]
    pub fn bits(&self, register: Register) -> [u64; LANES] {
        if register.wide { self.get(register) } else { self.row(register).map(u64::from) }
    }

    /// Sets a register of either width to as many of the bits as it holds.
    #[inline]
    pub fn set_bits(&mut self, register: Register, mask: Mask, bits: [u64; LANES]) {
        if register.wide {
            self.set(register, mask, bits);
        } else {
            self.set(register, mask, from_fn(|lane| bits[lane] as u32));
        }
    }

    /// The lanes in which a predicate is true.
    #[inline]
    pub fn mask(&self, predicate: Register) -> Mask {
        let row = self.row(predicate);
        (0..LANES).fold(0, |mask, lane| mask | if row[lane] != 0 { BIT[lane] } else { 0 })
    }

    #[inline(always)]
    fn set_row(&mut self, row: u32, mask: Mask, values: [u32; LANES]) {
        let row = &mut self.0[row as usize].0;
        if mask == ALL {
            *row = values;
        } else {
            blend(row, mask, &values);
        }
    }
}

#[inline(never)]
fn blend(row: &mut [u32; LANES], mask: Mask, values: &[u32; LANES]) {
    for lane in 0..LANES {
        let keep = if mask & BIT[lane] == 0 { !0 } else { 0 };
        row[lane] = row[lane] & keep | values[lane] & !keep;
    }
}

/// Widens an integer of some type to 64 bits, without a branch.
#[derive(Clone, Copy)]
pub(crate) struct Extension {
    bits: u64,
    sign: u64,
}

impl Extension {
    pub fn of(from: crate::ptx::Type) -> Self {
        let bits = u64::MAX >> (64 - 8 * from.bytes());
        Self { bits, sign: if from.is_signed() { bits / 2 + 1 } else { 0 } }
    }

    #[inline(always)]
    pub fn apply(self, value: u64) -> u64 {
        (value & self.bits ^ self.sign).wrapping_sub(self.sign)
    }
}
