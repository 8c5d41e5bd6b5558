//! The sizes of the processor's caches. `cpuid` traps to the hypervisor in a virtual machine, so each
//! is asked once.

/// One core's level-2 cache, if the processor says.
pub(crate) fn level_2_bytes() -> Option<usize> {
    #[cfg(target_arch = "x86_64")]
    {
        static KIB: std::sync::LazyLock<u32> =
            std::sync::LazyLock::new(|| std::arch::x86_64::__cpuid(0x8000_0006).ecx >> 16);
        (*KIB > 0).then_some((*KIB as usize) << 10)
    }
    #[cfg(not(target_arch = "x86_64"))]
    None
}

/// The level-3 cache that a core can use, by a leaf that only AMD's processors have.
pub(crate) fn amd_level_3_bytes() -> Option<usize> {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{__cpuid, __cpuid_count};
        const CACHES: u32 = 0x8000_001d;
        static BYTES: std::sync::LazyLock<Option<usize>> = std::sync::LazyLock::new(|| {
            let cache = (__cpuid(0x8000_0000).eax >= CACHES).then(|| __cpuid_count(CACHES, 3))?;
            let [ways, line, sets] = [cache.ebx >> 22, cache.ebx & 0xfff, cache.ecx]
                .map(|less_one| less_one as usize + 1);
            ((cache.eax >> 5) & 7 == 3).then_some(ways * line * sets)
        });
        *BYTES
    }
    #[cfg(not(target_arch = "x86_64"))]
    None
}
