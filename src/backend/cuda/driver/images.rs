//! The compiled kernels that this build holds, and which drivers and GPUs can run them.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr;

use cust::module::Module;
use cust::sys::{self, CUfunc_st, CUfunction_attribute, CUstream};

use super::status::Status;
use super::{Handle, Launch};
use crate::backend::cuda::params::HOPPER_SHARED_BYTES;
use crate::error::ensure;
use crate::{Error, Result};

/// One file of kernels.
struct Image {
    fatbin: &'static [u8],
    /// The kernels' names in each version of PTX, and in the machine code that is made from it.
    kernels: &'static [(u32, &'static [&'static str])],
}

/// Embeds a fatbin in the section where cuobjdump and profilers look for it.
#[allow(unused_macros, reason = "a build for documentation embeds nothing")]
macro_rules! embed {
    ($path:literal) => {{
        #[repr(C, align(8))]
        struct Aligned([u8; include_bytes!($path).len()]);
        #[unsafe(link_section = ".nv_fatbin")]
        static FATBIN: Aligned = Aligned(*include_bytes!($path));
        &FATBIN.0
    }};
}

// Defines TOOLKIT, MACHINE_CODES and IMAGES.
include!(concat!(env!("OUT_DIR"), "/images.rs"));

/// The version of PTX of the kernels for sm_90a, which no other GPU can load.
const HOPPER_PTX: u32 = 90;

/// The version of PTX that serves an architecture, as in build/architectures.rs.
fn ptx_for(architecture: u32) -> Option<u32> {
    [80, 75].into_iter().find(|&ptx| ptx <= architecture)
}

/// Refuses a driver of an older major version than the toolkit that made the kernels.
pub(super) fn check_driver(version: (u32, u32)) -> Result<()> {
    check_driver_against(version, TOOLKIT)
}

fn check_driver_against(
    (major, minor): (u32, u32),
    (built, built_minor): (u32, u32),
) -> Result<()> {
    let release = match built {
        12 => "525 or later",
        13 => "580 or later",
        _ => "the newest release",
    };
    let or_rebuild = match major {
        ..12 => "",
        12 => ", or build again with CUDA 12, which `scripts/with-cuda --oldest` supplies",
        _ => ", or build again with a toolkit of the driver's version",
    };
    ensure!(
        major >= built,
        "the NVIDIA driver is too old: it supports CUDA {major}.{minor}, and gradwire was built \
         with CUDA {built}.{built_minor}; update the driver to {release}{or_rebuild}"
    );
    Ok(())
}

/// The version of PTX for a GPU of this compute capability, if this build has it.
pub(super) fn choose_ptx(capability: (u32, u32)) -> Result<u32> {
    choose_ptx_among(capability, MACHINE_CODES)
}

fn choose_ptx_among((major, minor): (u32, u32), built: &[u32]) -> Result<u32> {
    let architecture = major * 10 + minor;
    let ptx = ptx_for(architecture).ok_or_else(|| {
        Error::input(format!(
            "compute capability {major}.{minor} is not supported; use a GPU of 7.5 (Turing) or \
             later, or the CPU"
        ))
    })?;
    ensure!(
        built.iter().any(|&code| ptx_for(code) == Some(ptx)),
        "this build has no kernels for compute capability {major}.{minor}, only for \
         {built:?}; build again without GRADWIRE_CUDA_ARCHS, or with {architecture} in it"
    );
    Ok(ptx)
}

/// A loaded kernel.
#[derive(Clone, Copy)]
pub(super) struct Function {
    pub name: &'static str,
    handle: Handle<CUfunc_st>,
    /// The shared memory that each block gets beyond what the kernel declares.
    shared_bytes: u32,
}

impl Function {
    /// # Safety
    ///
    /// `stream` is a live stream of the kernel's context, which is current. `params` points to its
    /// one parameter, and what it touches is as [`super::Stream::launch`] demands.
    pub unsafe fn launch(
        &self,
        stream: CUstream,
        size: Launch,
        params: *const c_void,
    ) -> Result<()> {
        let (Self { name, handle, shared_bytes: shared }, Launch { blocks, threads }) =
            (*self, size);
        let mut list = [params.cast_mut()];
        let (list, extra) = (list.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the caller's promise. The driver copies the parameter before it returns.
        unsafe {
            sys::cuLaunchKernel(handle.0, blocks, 1, 1, threads, 1, 1, shared, stream, list, extra)
        }
        .to(format_args!("launch kernel {name}"))
    }
}

/// Kernels, loaded into a context, which must be current when this is made and dropped.
#[derive(Default)]
pub(super) struct Kernels {
    functions: HashMap<&'static str, Function>,
    modules: Vec<Module>,
}

impl Kernels {
    /// Looks up each function now. The driver would else load it at its first launch, which waits
    /// for running kernels.
    pub fn load(ptx: u32) -> Result<Self> {
        let mut kernels = Self::default();
        for image in IMAGES {
            let found = image.kernels.iter().find(|(version, _)| *version == ptx);
            let Some((_, names @ [_, ..])) = found else { continue };
            let module = Module::from_fatbin(image.fatbin, &[]).to("load the kernels")?;
            for name in *names {
                let function = module.get_function(name).to(format_args!("load kernel {name}"))?;
                let handle = Handle(function.to_raw());
                kernels.functions.insert(name, Function { name, handle, shared_bytes: 0 });
            }
            kernels.modules.push(module);
        }
        Ok(kernels)
    }

    /// The kernels for sm_90a, each with leave to take nearly all of a multiprocessor's shared memory.
    pub fn load_hopper() -> Result<Self> {
        let mut kernels = Self::load(HOPPER_PTX)?;
        ensure!(
            !kernels.functions.is_empty(),
            "this build lacks the Hopper GEMM; build again without GRADWIRE_CUDA_ARCHS, or with 90 \
             in it"
        );
        let most = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        for function in kernels.functions.values_mut() {
            function.shared_bytes = HOPPER_SHARED_BYTES;
            // SAFETY: the function's module is loaded.
            unsafe { sys::cuFuncSetAttribute(function.handle.0, most, HOPPER_SHARED_BYTES as i32) }
                .to(format_args!("give kernel {} its shared memory", function.name))?;
        }
        Ok(kernels)
    }

    pub fn get(&self, name: &str) -> Option<Function> {
        self.functions.get(name).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_driver_needs_the_toolkits_major_version() {
        check_driver_against((12, 0), (12, 8)).unwrap();
        check_driver_against((13, 0), (12, 4)).unwrap();
        let message = check_driver_against((12, 8), (13, 0)).unwrap_err().to_string();
        assert!(message.contains("580 or later") && message.contains("with-cuda --oldest"));
        let message = check_driver_against((11, 8), (12, 4)).unwrap_err().to_string();
        assert!(message.ends_with("525 or later"));
    }

    #[test]
    fn a_gpu_needs_its_own_version_of_ptx() {
        assert_eq!(choose_ptx_among((7, 5), &[75, 80]).unwrap(), 75);
        assert_eq!(choose_ptx_among((12, 1), &[75, 80]).unwrap(), 80);
        for (capability, built, cure) in [((7, 5), 80, "with 75 in it"), ((8, 6), 75, "with 86")] {
            let message = choose_ptx_among(capability, &[built]).unwrap_err().to_string();
            assert!(message.contains("GRADWIRE_CUDA_ARCHS") && message.contains(cure), "{message}");
        }
    }
}
