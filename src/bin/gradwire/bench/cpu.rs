//! Kernels on the CPU, timed by the host's clock.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use gradwire::comm::Communicator;
use gradwire::ops::{Conv2d, Gemm, Gradients, Parameters};
use gradwire::tensor::{Float, bf16};
use gradwire::train::Precision;
use gradwire::{Cpu, Result};
use serde_json::{Value, json};

use super::timing::{Effort, by_the_clock};
use super::{Work, require, value};
use crate::args::Group;
use crate::output::bf16_instructions;

type Host = Cpu<'static>;
type Forward<T> = fn(&mut Host, &Conv2d, &[T], Parameters<&[f32]>, &mut [T]) -> Result<()>;
type InputGradient<T> = fn(&mut Host, &Conv2d, &[T], &[f32], &mut [T]) -> Result<()>;
type WeightGradient<T> = fn(&mut Host, &Conv2d, &[T], &[T], Gradients<&mut [f32]>) -> Result<()>;
type Multiply<T> = fn(&mut Host, &Gemm, &[T], &[T], &mut [T]) -> Result<()>;

/// The public calls for one type of activations.
struct Calls<T> {
    gemm: Multiply<T>,
    forward: Forward<T>,
    input_gradient: InputGradient<T>,
    weight_gradient: WeightGradient<T>,
}

const F32: Calls<f32> = Calls {
    gemm: Cpu::gemm,
    forward: Cpu::conv2d_forward,
    input_gradient: Cpu::conv2d_input_gradient,
    weight_gradient: Cpu::conv2d_weight_gradient,
};

const BF16: Calls<bf16> = Calls {
    gemm: Cpu::gemm_bf16,
    forward: Cpu::conv2d_forward_bf16,
    input_gradient: Cpu::conv2d_input_gradient_bf16,
    weight_gradient: Cpu::conv2d_weight_gradient_bf16,
};

pub fn run(comm: &mut Communicator, group: &Group, work: &Work) -> Result<(Value, String)> {
    let threads = group.threads(comm)?;
    let cpu = &mut Cpu::new(threads)?;
    let (ms, dtype, pairs) = match group.dtype {
        Precision::Bf16 => (BF16.time(comm, cpu, work)?, "bf16", cpu.uses_avx512_bf16()),
        _ => (F32.time(comm, cpu, work)?, "f32", false),
    };
    let kernels = cpu.instruction_set().to_string();
    let details = json!({
        "device": "cpu", "kernels": kernels, "threads": threads, "dtype": dtype,
        "avx512_bf16": pairs, "amx": pairs && cpu.uses_amx(),
    });
    let how = if pairs { bf16_instructions(cpu) } else { "" };
    Ok(work.summary(ms, details, &format!("{kernels}, {dtype}{how}, threads: {threads}")))
}

impl<T: Float> Calls<T> {
    fn time(&self, comm: &mut Communicator, cpu: &mut Host, work: &Work) -> Result<f64> {
        match work {
            Work::Gemm(op, [m, n, k]) => {
                check_memory(comm, ((m * k + n * k + m * n) * size_of::<T>()) as f64)?;
                let [a, b, mut c] = [m * k, n * k, m * n].map(Tensor::<T>::new);
                median_ms(comm, || (self.gemm)(cpu, op, &a, &b, &mut c))
            }
            Work::Conv { ops, skipped } => self.conv(comm, cpu, ops, *skipped),
        }
    }

    fn conv(
        &self,
        comm: &mut Communicator,
        cpu: &mut Host,
        ops: &[Conv2d],
        skipped: usize,
    ) -> Result<f64> {
        let flows = |op: &Conv2d| [op.input_len(), op.output_len()];
        let parameters = |op: &Conv2d| [op.weight_len(), op.weight_shape()[0]];
        let bytes = |[a, b]: [usize; 2], size: usize| (2 * (a + b) * size) as f64;
        let layer = |op| bytes(flows(op), size_of::<T>()) + bytes(parameters(op), size_of::<f32>());
        check_memory(comm, ops.iter().map(layer).sum())?;
        let tensors =
            |op| (flows(op).map(Tensor::<T>::new), parameters(op).map(Tensor::<f32>::new));
        let mut layers: Vec<_> = ops.iter().map(|op| (op, tensors(op), tensors(op))).collect();

        median_ms(comm, || {
            for (index, (op, ([x, dy], [weight, bias]), ([dx, y], [dw, db]))) in
                layers.iter_mut().enumerate()
            {
                (self.forward)(cpu, op, x, Parameters::new(weight).with_bias(bias), y)?;
                (self.weight_gradient)(cpu, op, x, dy, Gradients::new(dw).with_bias(db))?;
                if index >= skipped {
                    (self.input_gradient)(cpu, op, dy, weight, dx)?;
                }
            }
            Ok(())
        })
    }
}

fn median_ms(comm: &mut Communicator, mut job: impl FnMut() -> Result<()>) -> Result<f64> {
    Effort::FULL.median_ms(comm, |_, runs| by_the_clock(runs, &mut job))
}

fn check_memory(comm: &mut Communicator, bytes: f64) -> Result<()> {
    let gib = |bytes: f64| bytes / f64::from(1 << 30);
    let needed = gib(bytes * comm.local_size() as f64);
    let free = Cpu::free_memory().map_or(f64::INFINITY, |bytes| gib(bytes as f64));
    let message = format!(
        "this needs {needed:.1} GiB of memory, but only {free:.1} GiB is free; use smaller sizes"
    );
    require(needed <= free, &message)?;
    // No rank allocates until all have looked.
    comm.barrier()
}

/// Varied values on the heap, from the start of a cache line, as any tensor library keeps them.
struct Tensor<T> {
    lines: Vec<Line>,
    len: usize,
    elements: PhantomData<T>,
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

impl<T: Float> Tensor<T> {
    fn new(len: usize) -> Self {
        let lines = vec![Line([0; 64]); (len * size_of::<T>()).div_ceil(size_of::<Line>())];
        let mut tensor = Self { lines, len, elements: PhantomData };
        tensor.iter_mut().enumerate().for_each(|(index, it)| *it = T::from_f32(value(index)));
        tensor
    }
}

impl<T: Float> Deref for Tensor<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &bytemuck::cast_slice(&self.lines)[..self.len]
    }
}

impl<T: Float> DerefMut for Tensor<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.len]
    }
}
