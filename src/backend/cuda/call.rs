//! One operation in progress: its operands' addresses, its scratch memory and its launches.

use std::io::{Cursor, Write};
use std::{fmt, str};

use super::driver::{Launch, Params};
use super::params::BLOCK_THREADS;
use super::tensor::{Format, Tensor, check_sizes};
use super::{Stream, Tiles, View, ViewMut};
use crate::error::ensure;
use crate::tensor::Float;
use crate::{Error, Result};

/// Scratch tensors start on a cache line.
const SCRATCH_ALIGNMENT: usize = 128;

/// The bytes of workspace that a scratch tensor takes, wherever the workspace starts.
pub fn scratch_bytes(format: Format, len: usize) -> usize {
    if len == 0 { 0 } else { len * format.bytes() + SCRATCH_ALIGNMENT }
}

/// While it lives, the stream does nothing but launch kernels, so its tensors stay good.
pub struct Call<'g> {
    pub stream: &'g mut Stream,
    /// What products round their operands to.
    pub precision: Format,
    /// Whether the GEMM for compute capability 9.0 is on.
    pub hopper: bool,
    pub tiles: Tiles,
    /// Room for the parts of one split sum at a time.
    pub partials: Tensor,
    pub partials_len: usize,
    /// What is left of the workspace.
    pub scratch: Scratch,
}

#[derive(Clone, Copy)]
pub struct Scratch {
    next: u64,
    end: u64,
}

impl Scratch {
    pub fn take(&mut self, format: Format, len: usize) -> Result<Tensor> {
        if len == 0 {
            return Ok(Tensor { address: 0, format });
        }
        let address = self.next.next_multiple_of(SCRATCH_ALIGNMENT as u64);
        self.next = address + (len * format.bytes()) as u64;
        ensure!(self.next <= self.end, "an operation took more workspace than it asked for");
        Ok(Tensor { address, format })
    }
}

impl<'g> Call<'g> {
    pub fn new(
        stream: &'g mut Stream,
        (precision, hopper, tiles): (Format, bool, Tiles),
        partials: ViewMut<'g, f32>,
        workspace: ViewMut<'g, u8>,
    ) -> Result<Self> {
        let next = stream.output(&workspace)?;
        Ok(Self {
            precision,
            hopper,
            tiles,
            partials: Tensor { address: stream.output(&partials)?, format: Format::F32 },
            partials_len: partials.len(),
            scratch: Scratch { next, end: next + workspace.len() as u64 },
            stream,
        })
    }

    pub fn input<T: Float>(&mut self, view: View<'_, T>) -> Result<Tensor> {
        Ok(Tensor { address: self.stream.input(view)?, format: Format::of::<T>() })
    }

    pub fn output<T: Float>(&mut self, view: &ViewMut<'_, T>) -> Result<Tensor> {
        Ok(Tensor { address: self.stream.output(view)?, format: Format::of::<T>() })
    }

    pub fn multiprocessors(&self) -> usize {
        self.stream.device().multiprocessors()
    }

    /// Queues blocks of [`BLOCK_THREADS`].
    ///
    /// # Safety
    ///
    /// `P` is the kernel's parameter. Its addresses are this call's, and hold all that its sizes
    /// say; those that the kernel writes are outputs or scratch.
    pub unsafe fn launch<P: Params>(
        &mut self,
        name: &str,
        blocks: usize,
        params: &P,
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.launch_as(format_args!("{name}"), blocks, BLOCK_THREADS, params) }
    }

    /// # Safety
    ///
    /// As for [`Self::launch`].
    pub unsafe fn launch_as<P: Params>(
        &mut self,
        name: fmt::Arguments<'_>,
        blocks: usize,
        threads: u32,
        params: &P,
    ) -> Result<()> {
        // The name is spelt on the stack, since a step allocates nothing.
        let mut spelling = Cursor::new([0; 64]);
        let spelt = spelling.write_fmt(name).ok().and_then(|()| {
            str::from_utf8(&spelling.get_ref()[..spelling.position() as usize]).ok()
        });
        let name = spelt.ok_or_else(|| Error::runtime(format!("no kernel is named {name}")))?;
        check_sizes(name, &[("the number of blocks", blocks)])?;
        // SAFETY: the caller's promise, and this call has done nothing but launch.
        unsafe { self.stream.launch(name, Launch { blocks: blocks as u32, threads }, params) }
    }
}
