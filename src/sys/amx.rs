//! Leave to use Intel's AMX.

/// Whether this process may multiply `bf16`s with AMX. The first call asks Linux, which from then on
/// refuses signal stacks that are too small for those registers.
pub(crate) fn is_permitted() -> bool {
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    {
        static ANSWER: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
            const BF16_AND_TILES: u32 = 1 << 22 | 1 << 24;
            const REQUEST_STATE: libc::c_long = 0x1023;
            const TILE_DATA: libc::c_long = 18;
            let features = std::arch::x86_64::__cpuid_count(7, 0).edx;
            #[allow(unsafe_code)]
            // SAFETY: this request takes no pointer.
            let request =
                || unsafe { libc::syscall(libc::SYS_arch_prctl, REQUEST_STATE, TILE_DATA) };
            features & BF16_AND_TILES == BF16_AND_TILES && request() == 0
        });
        *ANSWER
    }
    #[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
    false
}
