//! Choosing an instruction set at run time, and running a kernel in it.

use std::fmt;
use std::str::FromStr;

#[cfg(target_arch = "x86_64")]
use super::vector::{Avx2, Avx512};
use super::vector::{Portable, Vector};
use crate::tensor::{DType, Float};
use crate::{Error, Result};

/// A family of CPU kernels, from the narrowest to the widest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum InstructionSet {
    /// For any processor: four lanes of SSE2 or NEON where it has them.
    Portable,
    /// AVX2 with FMA.
    Avx2,
    /// AVX-512F, and for `bf16` products AVX-512 BF16 and AMX where the processor has them.
    Avx512,
}

impl InstructionSet {
    /// The widest set that this processor has.
    pub fn native() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            return if is_x86_feature_detected!("avx512f") { Self::Avx512 } else { Self::Avx2 };
        }
        Self::Portable
    }

    /// The cap that the user set in `GRADWIRE_CPU`, if any.
    pub(super) fn from_environment() -> Result<Option<Self>> {
        let name = std::env::var_os("GRADWIRE_CPU").filter(|name| !name.is_empty());
        let parsed = name.map(|name| name.to_string_lossy().parse::<Self>());
        parsed.transpose().map_err(|error| error.at("GRADWIRE_CPU"))
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
        })
    }
}

impl FromStr for InstructionSet {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let mut sets = [Self::Portable, Self::Avx2, Self::Avx512].into_iter();
        sets.find(|set| name.trim().eq_ignore_ascii_case(&set.to_string())).ok_or_else(|| {
            Error::input(format!("unknown instruction set {name:?}; use avx512, avx2 or portable"))
        })
    }
}

/// A loop that is written once over [`Vector`]. Implementations are `#[inline(always)]`, as is all
/// that they call, so that they are compiled inside the functions at the foot of this file.
pub trait Kernel {
    type Output;

    /// # Safety
    ///
    /// The processor has `V`'s instruction set, and the kernel's own conditions hold.
    unsafe fn run<V: Vector>(self) -> Self::Output;
}

/// An instruction set that this processor is known to have.
#[derive(Clone, Copy, Debug)]
pub struct Isa {
    set: InstructionSet,
    /// Whether it multiplies pairs of `bf16`s, with AVX-512 BF16.
    pairs: bool,
    /// Whether it may multiply matrices of them with AMX, if the processor and the system allow.
    amx: bool,
    /// Runs the set's tile shapes over plain vectors, so that any processor can test them.
    #[cfg(test)]
    emulated: bool,
}

impl Isa {
    pub fn at_most(cap: InstructionSet) -> Self {
        let set = cap.min(InstructionSet::native());
        Self {
            set,
            pairs: set == InstructionSet::Avx512 && has_avx512_bf16(),
            amx: true,
            #[cfg(test)]
            emulated: false,
        }
    }

    #[cfg(test)]
    pub fn emulating(set: InstructionSet) -> Self {
        Self { set, pairs: false, amx: false, emulated: true }
    }

    #[cfg(test)]
    pub fn emulating_pairs() -> Self {
        Self { pairs: true, ..Self::emulating(InstructionSet::Avx512) }
    }

    pub fn with_amx(self, amx: bool) -> Self {
        Self { amx, ..self }
    }

    #[inline(always)]
    pub fn is_emulated(self) -> bool {
        #[cfg(test)]
        return self.emulated;
        #[cfg(not(test))]
        false
    }

    pub fn set(self) -> InstructionSet {
        self.set
    }

    /// Whether products of `T`s take two steps of depth in each lane.
    #[inline(always)]
    pub fn pairs<T: Float>(self) -> bool {
        T::DTYPE == DType::Bf16 && self.pairs
    }

    /// Whether products of `T`s run on AMX.
    #[inline(always)]
    pub fn amx<T: Float>(self) -> bool {
        self.pairs::<T>() && self.amx && (self.is_emulated() || crate::sys::amx::is_permitted())
    }

    /// # Safety
    ///
    /// The kernel's own conditions hold.
    #[inline(always)]
    pub unsafe fn run<K: Kernel>(self, kernel: K) -> K::Output {
        // SAFETY: `at_most` chose no set that the processor lacks, and plain vectors need none.
        unsafe {
            match self.set {
                #[cfg(test)]
                InstructionSet::Avx512 if self.emulated => {
                    run_plain::<super::vector::Plain<16, 4>, K>(kernel)
                }
                #[cfg(test)]
                InstructionSet::Avx2 if self.emulated => {
                    run_plain::<super::vector::Plain<8, 2>, K>(kernel)
                }
                #[cfg(target_arch = "x86_64")]
                InstructionSet::Avx512 => run_avx512(kernel),
                #[cfg(target_arch = "x86_64")]
                InstructionSet::Avx2 => run_avx2(kernel),
                _ => run_plain::<Portable, K>(kernel),
            }
        }
    }

    /// Runs a kernel that uses pairs.
    ///
    /// # Safety
    ///
    /// This set [has them](Self::pairs), and the kernel's own conditions hold.
    #[inline(always)]
    pub unsafe fn run_paired<K: Kernel>(self, kernel: K) -> K::Output {
        #[cfg(test)]
        if self.emulated {
            // SAFETY: plain vectors need no instruction set.
            return unsafe { run_plain::<super::vector::Plain<16, 4>, K>(kernel) };
        }
        // SAFETY: as the caller promises.
        unsafe { run_avx512_bf16(kernel) }
    }

    /// # Safety
    ///
    /// As for [`Self::run_paired`] with `PAIRS`, and otherwise as for [`Self::run`].
    #[inline(always)]
    pub unsafe fn run_either<const PAIRS: bool, K: Kernel>(self, kernel: K) -> K::Output {
        // SAFETY: as the caller promises.
        unsafe { if const { PAIRS } { self.run_paired(kernel) } else { self.run(kernel) } }
    }

    /// Compiles an ordinary loop for this set. The closure must be `#[inline(always)]`.
    #[inline(always)]
    pub fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        struct Body<F>(F);

        impl<R, F: FnOnce() -> R> Kernel for Body<F> {
            type Output = R;

            #[inline(always)]
            unsafe fn run<V: Vector>(self) -> R {
                self.0()
            }
        }

        // SAFETY: a safe closure has no conditions.
        unsafe { self.run(Body(body)) }
    }

    /// The lanes of a vector, and the columns of a tile of C.
    pub fn widths(self) -> (usize, usize) {
        struct Widths;

        impl Kernel for Widths {
            type Output = (usize, usize);

            unsafe fn run<V: Vector>(self) -> Self::Output {
                (V::LANES, V::LANES * V::TILE_VECTORS)
            }
        }

        // SAFETY: this kernel only reads constants.
        unsafe { self.run(Widths) }
    }
}

fn has_avx512_bf16() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("avx512bw");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512bf16,avx512bw,avx512f,avx2,fma")]
unsafe fn run_avx512_bf16<K: Kernel>(kernel: K) -> K::Output {
    // SAFETY: passed on to the caller.
    unsafe { kernel.run::<Avx512>() }
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn run_avx512_bf16<K: Kernel>(_: K) -> K::Output {
    unreachable!("only x86-64 has pairs")
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx2,fma")]
unsafe fn run_avx512<K: Kernel>(kernel: K) -> K::Output {
    // SAFETY: passed on to the caller.
    unsafe { kernel.run::<Avx512>() }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
unsafe fn run_avx2<K: Kernel>(kernel: K) -> K::Output {
    // SAFETY: passed on to the caller.
    unsafe { kernel.run::<Avx2>() }
}

#[inline(never)]
unsafe fn run_plain<V: Vector, K: Kernel>(kernel: K) -> K::Output {
    // SAFETY: passed on to the caller.
    unsafe { kernel.run::<V>() }
}
