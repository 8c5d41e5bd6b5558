//! The kernels' calls. Each reads its descriptor, and runs in the type of its first operand.

/// Calls a back end's `$name` with `$m` as its memory and `$T` as the type of `$first`. The processor
/// has `$twin` for bf16 where `$name` is not generic.
macro_rules! launch {
    ($device:expr, $call:expr, $first:ident,
     |$m:ident, $T:ident| $name:ident $(| $twin:ident)? ($($argument:expr),* $(,)?)) => {{
        let dtype = $crate::operand::dtype_of(stringify!($first), $first.dtype)?;
        match $device.backend()? {
            $crate::device::Backend::Cpu(cpu) => {
                let $m = $crate::memory::OnHost($call);
                on_cpu!(cpu, dtype, |$T| $name $(| $twin)? ($($argument),*))
            }
            #[cfg(feature = "cuda")]
            $crate::device::Backend::Gpu(gpu) => {
                let $m = $crate::memory::OnGpu::new($call, gpu.kernels.device());
                with_type!(dtype, floats, |$T| gpu.kernels.$name($($argument),*))
            }
        }
    }};
}

macro_rules! on_cpu {
    ($cpu:ident, $dtype:expr, |$T:ident| $name:ident | $twin:ident $arguments:tt) => {
        match $dtype {
            gradwire::tensor::DType::Bf16 => {
                type $T = gradwire::tensor::bf16;
                $cpu.$twin $arguments
            }
            gradwire::tensor::DType::F32 => {
                type $T = f32;
                $cpu.$name $arguments
            }
            other => Err($crate::status::refusal(format!(
                "this call takes f32 or bf16 on the processor, but was given {other}"
            ))),
        }
    };
    ($cpu:ident, $dtype:expr, |$T:ident| $name:ident $arguments:tt) => {
        on_cpu!($cpu, $dtype, |$T| $name | $name $arguments)
    };
}

/// Writes the bytes of workspace that the back end's `$name` asks for `$op` in `$dtype`.
macro_rules! workspace {
    ($device:expr, $call:expr, $name:ident($op:expr), $dtype:expr, $bytes:expr) => {{
        let (op, bytes) = ($op, $call.out("bytes", $bytes)?);
        let (dtype, backend) = ($crate::operand::dtype_of("the type", $dtype)?, $device.backend()?);
        bytes.set(with_type!(dtype, floats, |T| Ok(match backend {
            $crate::device::Backend::Cpu(cpu) => cpu.$name(&op).saturating_mul(size_of::<f32>()),
            #[cfg(feature = "cuda")]
            $crate::device::Backend::Gpu(gpu) => gpu.kernels.$name::<T>(&op),
        }))?);
        Ok(())
    }};
}

// In the order of the header.
mod activation;

mod gemm;

pub(crate) mod conv;

pub(crate) mod optimizer;

mod linear;

mod loss;

pub(crate) mod batch_norm;

mod pool;

mod rearrange;
