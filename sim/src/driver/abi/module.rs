//! Modules, functions and launches.

use std::ffi::{CStr, c_char, c_void};
use std::slice;

use super::{Out, call, give, in_context};
use crate::driver::{Code, Error, Handle, Result, fatbin};
use crate::{Kernel, Launch};

const FUNCTION_MOST_DYNAMIC_SHARED: u32 = 8;
const FUNCTION_SHARED_CARVEOUT: u32 = 9;

/// # Safety
/// `text` is null or a C string, which outlives the result.
unsafe fn string<'a>(text: *const c_char) -> Result<&'a CStr> {
    if text.is_null() {
        return Err(Error::invalid("a pointer is null"));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { CStr::from_ptr(text) })
}

/// Finds where an image ends, which the API does not say.
///
/// # Safety
/// `image` is null, a C string, or a whole fatbin or cubin, which outlives the result.
unsafe fn measure<'a>(image: *const c_char) -> Result<&'a [u8]> {
    // SAFETY: the binary formats have a zero byte in their headers, but not in their magic numbers.
    let text = unsafe { string(image) }?.to_bytes();
    if !text.starts_with(&fatbin::MAGIC) {
        return Ok(text);
    }
    // SAFETY: it is a whole fatbin, whose header gives its size.
    Ok(unsafe { slice::from_raw_parts(image.cast(), fatbin::size(&*image.cast())) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: Out<'_, Handle>, image: *const c_char) -> Code {
    in_context("cuModuleLoadData", |driver, gpu| {
        // SAFETY: the caller gives an image.
        let image = unsafe { measure(image) }?;
        give(module, driver.load_module(gpu, image)?)
    })
}

/// The options steer the compilation of PTX, which does not happen here.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadDataEx(
    module: Out<'_, Handle>,
    image: *const c_char,
    _count: u32,
    _options: *const u32,
    _values: *const *mut c_void,
) -> Code {
    // SAFETY: the two calls have the same contract.
    unsafe { cuModuleLoadData(module, image) }
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> Code {
    in_context("cuModuleUnload", |driver, _| driver.unload_module(module))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    function: Out<'_, Handle>,
    module: Handle,
    name: *const c_char,
) -> Code {
    in_context("cuModuleGetFunction", |driver, _| {
        // SAFETY: the caller gives a C string.
        let name = unsafe { string(name) }?.to_string_lossy();
        give(function, driver.find_function(module, &name)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncGetAttribute(value: Out<'_, i32>, attribute: u32, function: Handle) -> Code {
    call("cuFuncGetAttribute", |driver| {
        give(value, driver.function_attribute(function, attribute)? as i32)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Handle, attribute: u32, value: i32) -> Code {
    call("cuFuncSetAttribute", |driver| match attribute {
        FUNCTION_MOST_DYNAMIC_SHARED => {
            driver.opt_in(function, usize::try_from(value).map_err(Error::invalid)?)
        }
        // It is only a hint.
        FUNCTION_SHARED_CARVEOUT => driver.function(function).map(drop),
        _ => Err(Error::unsupported(format!("setting function attribute {attribute}"))),
    })
}

/// Copies a launch's arguments, as the caller may change them once the call returns.
///
/// # Safety
/// `arguments` is null, or has a pointer for each parameter, which is null or leads to its bytes.
unsafe fn gather(kernel: &Kernel, arguments: *const *const u8) -> Result<Vec<u8>> {
    let mut bytes = vec![0; kernel.parameter_bytes()];
    for (index, parameter) in kernel.parameters().iter().enumerate() {
        // SAFETY: the caller's promise.
        let argument = (!arguments.is_null()).then(|| unsafe { *arguments.add(index) });
        let Some(argument) = argument.filter(|argument| !argument.is_null()) else {
            return Err(Error::invalid(format!("argument {index} of {} is null", kernel.name())));
        };
        let place = &mut bytes[parameter.offset..][..parameter.size];
        // SAFETY: the caller's promise.
        unsafe { argument.copy_to_nonoverlapping(place.as_mut_ptr(), place.len()) };
    }
    Ok(bytes)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    dynamic_shared: u32,
    stream: Handle,
    arguments: *const *const u8,
    extra: *const c_void,
) -> Code {
    in_context("cuLaunchKernel", |driver, gpu| {
        if !extra.is_null() {
            return Err(Error::unsupported("arguments in `extra`"));
        }
        // SAFETY: the caller gives the kernel's arguments.
        let parameters = unsafe { gather(&driver.function(function)?.kernel, arguments) }?;
        let launch = Launch {
            grid: [grid_x, grid_y, grid_z],
            block: [block_x, block_y, block_z],
            dynamic_shared: dynamic_shared as usize,
            ..Launch::new(1, 1)
        };
        driver.launch(gpu, function, launch, parameters, stream)
    })
}
