//! The floating-point mode in which kernels run.
//!
//! Adam's moments and saturated gradients decay into denormal numbers, which many processors handle
//! a hundred times more slowly. So kernels treat them as 0, and then restore the caller's mode.

/// Runs `work` rounding to nearest, with denormals flushed to zero.
///
/// The compiler assumes the default mode, so `work` is an opaque call: no arithmetic can be moved
/// across the two changes.
pub fn flushing_denormals(work: &dyn Fn()) {
    struct Restore(register::Bits);

    impl Drop for Restore {
        fn drop(&mut self) {
            register::write(self.0);
        }
    }

    let _restore = Restore(register::read());
    register::write(register::FLUSHING);
    std::hint::black_box(work)();
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub type Bits = u32;
    /// MXCSR with flush-to-zero, every exception masked, and denormals-are-zero.
    pub const FLUSHING: Bits = 0x8000 | 0x1f80 | 0x40;

    pub fn read() -> Bits {
        let mut bits = 0;
        // SAFETY: this writes four bytes to `bits`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack)) };
        bits
    }

    pub fn write(bits: Bits) {
        // SAFETY: `bits` is `FLUSHING` or came from `read`, so it sets no reserved bit.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub type Bits = u64;
    /// FPCR with only flush-to-zero set.
    pub const FLUSHING: Bits = 1 << 24;

    pub fn read() -> Bits {
        let bits;
        // SAFETY: any program may read FPCR.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nostack)) };
        bits
    }

    pub fn write(bits: Bits) {
        // SAFETY: `bits` is `FLUSHING` or came from `read`, so it sets no reserved bit.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack)) };
    }
}

/// Other processors keep their denormals.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub type Bits = u8;
    pub const FLUSHING: Bits = 0;

    pub fn read() -> Bits {
        0
    }

    pub fn write(_: Bits) {}
}
