//! Large private allocations.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use memmap2::MmapMut;

use crate::{Error, Result};

/// A zeroed, page-aligned array, in huge pages where the system has them: page faults and TLB
/// misses are costly, in virtual machines above all.
pub(crate) struct Pages<T> {
    map: MmapMut,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Pages<T> {
    pub fn zeroed(len: usize) -> Result<Self> {
        const HUGE_PAGE: usize = 2 << 20;
        let bytes = len.saturating_mul(size_of::<T>()).max(1);
        // Linux aligns a mapping to huge pages only if its length is a multiple of them.
        let unit = if bytes >= HUGE_PAGE / 4 { HUGE_PAGE } else { 1 };
        let map = MmapMut::map_anon(bytes.checked_next_multiple_of(unit).unwrap_or(bytes))
            .map_err(|error| Error::runtime(format!("cannot allocate {bytes} bytes: {error}")))?;
        // Advice only: small pages work too.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self { map, len, element: PhantomData })
    }
}

impl<T: Pod> Deref for Pages<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.map[..self.len * size_of::<T>()])
    }
}

impl<T: Pod> DerefMut for Pages<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.map[..self.len * size_of::<T>()])
    }
}
