//! Each GPU kernel in each type, timed with events. Throughput counts floating-point operations for
//! products, and bytes for the rest, and for the fused update. Each type and operation is a group, such
//! as `bf16/conv_dgrad`.
#![allow(missing_docs, reason = "criterion's macros make public functions")]

mod gpu_all_reduce;
mod shapes;

use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use gradwire::Result;
use gradwire::cuda::{Buffer, Device, Gpu, Targets, Update};
use gradwire::ops::{
    Activation, Adam, BatchNorm, Conv2d, Factors, Gemm, Gradients, Linear, LinearUpdate, Loss,
    Normalized, Objective, Optimizer, Parameters, Saved, Sgd, Trainable,
};
use gradwire::tensor::{Float, bf16, f16};

/// Rows, inputs and outputs: wide and tall at few rows, and then on to where the cores bound it.
const UPDATES: [[usize; 3]; 5] =
    [[2, 131_072, 1024], [8, 1024, 65_536], [32, 4096, 4096], [256, 4096, 4096], [4096; 3]];

/// The benches of one type.
struct Bench<'a> {
    criterion: &'a mut Criterion,
    /// The type's name.
    kind: &'a str,
    gpu: Gpu,
    /// Divides the sizes under `cargo test`, which only shows that each bench runs.
    shrink: usize,
}

impl Bench<'_> {
    /// Values between 0 and 1.
    fn values<T: Float>(&mut self, len: usize) -> Buffer<T> {
        let value = |index| T::from_f32((index * 7919 % 1009) as f32 / 1009.0);
        let mut buffer = self.gpu.device().zeros(len).unwrap();
        let values: Vec<_> = (0..len).map(value).collect();
        self.gpu.stream().upload(&values, buffer.view_mut()).unwrap();
        buffer
    }

    fn time(&mut self, name: &str, work: Throughput, mut call: impl FnMut(&mut Gpu) -> Result<()>) {
        let gpu = &mut self.gpu;
        let [mut start, mut end] = [(); 2].map(|()| gpu.device().event().unwrap());
        let (operation, case) = name.split_once('/').unwrap_or((name, "whole"));
        let mut group = self.criterion.benchmark_group(format!("{}/{operation}", self.kind));
        group.throughput(work).bench_function(case, |bencher| {
            bencher.iter_custom(|runs| {
                gpu.stream().record(&mut start).unwrap();
                (0..runs).try_for_each(|_| call(gpu)).unwrap();
                gpu.stream().record(&mut end).unwrap();
                end.elapsed(&start).unwrap()
            });
        });
    }

    fn gemm<T: Float>(&mut self) {
        for shape in [[1024; 3], [4096; 3], [1000, 999, 1001], [1, 1024, 32768], [8, 1024, 32768]] {
            let [m, n, k] = shape.map(|size: usize| size.div_ceil(self.shrink));
            let op = Gemm::builder(m, n, k).transpose_b(true).build().unwrap();
            let [a, b, mut c] = [m * k, n * k, m * n].map(|len| self.values::<T>(len));
            let name = format!("gemm/{}x{}x{}", shape[0], shape[1], shape[2]);
            self.time(&name, flops(m * n * k), |gpu| {
                gpu.gemm(&op, a.view(), b.view(), c.view_mut())
            });
        }
    }

    /// On 8 images.
    fn conv<T: Float>(&mut self) {
        for [ins, side, outs, stride, groups] in shapes::CONVS {
            let layer = format!("{ins}x{side}x{side}_to_{outs}_stride_{stride}_groups_{groups}");
            let [batch, ins, side, outs, groups] =
                [8, ins, side, outs, groups].map(|size: usize| size.div_ceil(self.shrink));
            let op = Conv2d::builder([batch, ins, side, side], outs, [3, 3]).padding([1, 1]);
            let op = op.stride([stride; 2]).groups(groups).build().unwrap();
            let [x, mut dx] = [op.input_len(); 2].map(|len| self.values::<T>(len));
            let [dy, mut y] = [op.output_len(); 2].map(|len| self.values::<T>(len));
            let [weight, mut dw] = [op.weight_len(); 2].map(|len| self.values::<f32>(len));
            let work = || Throughput::Elements(op.flops() as u64);
            self.time(&format!("conv_forward/{layer}"), work(), |gpu| {
                gpu.conv2d_forward(&op, x.view(), Parameters::from(weight.view()), y.view_mut())
            });
            self.time(&format!("conv_dgrad/{layer}"), work(), |gpu| {
                gpu.conv2d_input_gradient(&op, dy.view(), weight.view(), dx.view_mut())
            });
            self.time(&format!("conv_wgrad/{layer}"), work(), |gpu| {
                gpu.conv2d_weight_gradient(&op, x.view(), dy.view(), Gradients::from(dw.view_mut()))
            });
        }
    }

    fn linear<T: Float>(&mut self) {
        for shape in [[2, 131_072, 1024], [64, 1568, 128], [256, 1024, 1024]] {
            let layer = format!("{}x{}_to_{}", shape[0], shape[1], shape[2]);
            let [batch, ins, outs] = shape.map(|size: usize| size.div_ceil(self.shrink));
            let op = Linear::new(batch, ins, outs).unwrap();
            let op = op.with_activation(Activation::LeakyRelu(0.2));
            let [x, mut dx] = [batch * ins; 2].map(|len| self.values::<T>(len));
            let [dy, mut y] = [batch * outs; 2].map(|len| self.values::<T>(len));
            let [weight, mut dw, bias, mut db] =
                [outs * ins, outs * ins, outs, outs].map(|len| self.values::<f32>(len));
            let parameters = Parameters::from(weight.view()).with_bias(bias.view());
            self.time(&format!("linear_forward/{layer}"), flops(batch * ins * outs), |gpu| {
                gpu.linear_forward(&op, x.view(), parameters, y.view_mut())
            });
            self.time(&format!("linear_backward/{layer}"), flops(2 * batch * ins * outs), |gpu| {
                let saved = Saved::from((x.view(), parameters, y.view()));
                let gradients = Gradients::from(dw.view_mut()).with_bias(db.view_mut());
                gpu.linear_backward(&op, saved, dy.view(), Some(dx.view_mut()), Some(gradients))
            });
        }
    }

    /// With Adam and `dx`. Its throughput counts only the reading and writing of W and its state.
    fn linear_update<T: Float>(&mut self) {
        let (adam, pace) = (Optimizer::adam(Adam::default()).unwrap(), self.pace());
        for shape in UPDATES {
            let name = format!("linear_update/{}x{}_to_{}", shape[0], shape[1], shape[2]);
            let [rows, ins, outs] = shape.map(|size| size.div_ceil(self.shrink));
            let op = LinearUpdate::new(rows, ins, outs, adam).unwrap();
            let [x, mut dx, dz] = [ins, ins, outs].map(|width| self.values::<T>(rows * width));
            let [mut weight, mut state, mut bias, mut bias_state] =
                [outs * ins, 2 * outs * ins, outs, 2 * outs].map(|len| self.values::<f32>(len));
            let bytes = Throughput::Bytes(2 * 4 * (weight.len() + state.len()) as u64);
            self.time(&name, bytes, |gpu| {
                let layer = Trainable::new(weight.view_mut(), state.view_mut());
                let layer = layer.with_bias(bias.view_mut(), bias_state.view_mut());
                let factors = Factors::new(x.view(), dz.view());
                gpu.linear_update(&op, pace.view(), factors, layer, Some(dx.view_mut()))
            });
        }
    }

    /// The first step, at a rate that leaves the weights much as they are.
    fn pace(&mut self) -> Buffer<f64> {
        let mut pace = self.gpu.device().zeros(2).unwrap();
        self.gpu.stream().upload(&[1.0, 1e-9], pace.view_mut()).unwrap();
        pace
    }

    /// The driver's own copy, which shows what the memory can do.
    fn copy(&mut self) {
        let [from, mut to] = [self.side().pow(2); 2].map(|len| self.values::<f32>(len));
        let bytes = Throughput::Bytes(2 * 4 * from.len() as u64);
        self.time("copy/256_MiB", bytes, |gpu| gpu.stream().copy(from.view(), to.view_mut()));
    }

    /// The rows of a square tensor that no cache holds.
    fn side(&self) -> usize {
        8192 / self.shrink
    }

    fn pointwise<T: Float>(&mut self) {
        let (side, len) = (self.side(), self.side().pow(2));
        let bytes = |each: usize| Throughput::Bytes((each * len) as u64);
        let (x, mut y, wide) = (self.values::<T>(len), self.values(len), self.values::<f32>(len));
        for (name, op) in [("relu", Activation::Relu), ("sigmoid", Activation::Sigmoid)] {
            self.time(&format!("activation/{name}"), bytes(2 * size_of::<T>()), |gpu| {
                gpu.activation_forward(op, x.view(), y.view_mut())
            });
        }
        self.time("add_to", bytes(3 * size_of::<T>()), |gpu| gpu.add_to(x.view(), y.view_mut()));
        self.time("convert", bytes(4 + size_of::<T>()), |gpu| {
            gpu.convert(wide.view(), y.view_mut())
        });
        self.time("transpose", bytes(2 * size_of::<T>()), |gpu| {
            gpu.transpose([side; 2], x.view(), y.view_mut())
        });

        let classes = self.gpu.device().zeros(side).unwrap();
        let mut tally = self.gpu.device().zeros(2).unwrap();
        for (name, loss, targets, target_bytes) in [
            ("bce_with_logits", Loss::BceWithLogits, Targets::Values(wide.view()), 4),
            ("bce", Loss::Bce, Targets::Values(wide.view()), 4),
            ("mse", Loss::Mse, Targets::Values(wide.view()), 4),
            ("cross_entropy", Loss::CrossEntropy, Targets::Classes(classes.view()), 0),
        ] {
            let op = Objective::new(loss, side, side).unwrap();
            self.time(&format!("loss/{name}"), bytes(2 * size_of::<T>() + target_bytes), |gpu| {
                gpu.loss(&op, x.view(), targets, Some(y.view_mut()), tally.view_mut())
            });
        }
    }

    /// With ReLU, and with the add before it too. Throughput counts the activations that each call
    /// must read and write, which the level-2 cache holds for the smaller shapes.
    fn batch_norm<T: Float>(&mut self) {
        for [batch, channels, side] in shapes::NORMS {
            let layer = format!("{batch}x{channels}x{side}x{side}");
            let [pixels, channels] =
                [batch * side * side, channels].map(|size| size.div_ceil(self.shrink));
            let op = BatchNorm::new(pixels, channels).unwrap();
            let op = op.with_activation(Activation::Relu).unwrap();
            let [x, dy, addend, mut y, mut dx, mut d_addend] =
                [pixels * channels; 6].map(|len| self.values::<T>(len));
            let [weight, bias, mut dw, mut db] = [channels; 4].map(|len| self.values::<f32>(len));
            let [mut running, mut sums, mut statistics] =
                [2 * channels, 2 * channels, op.statistics_len()]
                    .map(|len| self.values::<f32>(len));
            let bytes =
                |tensors: usize| Throughput::Bytes((tensors * x.len() * size_of::<T>()) as u64);
            self.time(&format!("batch_norm_statistics/{layer}"), bytes(1), |gpu| {
                let running = Some(running.view_mut());
                gpu.batch_norm_local_statistics(&op, x.view(), running, statistics.view_mut())
            });
            let parameters = Parameters::from(weight.view()).with_bias(bias.view());
            let input = Normalized::from((x.view(), parameters, statistics.view()));
            for (adds, ending) in [(false, "relu"), (true, "add_relu")] {
                let (op, more) = (op.with_addend(adds), usize::from(adds));
                let name = |pass| format!("batch_norm_{pass}/{layer}_{ending}");
                self.time(&name("forward"), bytes(2 + more), |gpu| {
                    gpu.batch_norm_forward(&op, input, adds.then(|| addend.view()), y.view_mut())
                });
                let input = input.with_output(y.view());
                self.time(&name("sums"), bytes(2 + more), |gpu| {
                    let gradients = Gradients::from(dw.view_mut()).with_bias(db.view_mut());
                    gpu.batch_norm_sums(&op, input, dy.view(), sums.view_mut(), Some(gradients))
                });
                self.time(&name("backward"), bytes(3 + 2 * more), |gpu| {
                    let (dx, d_addend) = (Some(dx.view_mut()), adds.then(|| d_addend.view_mut()));
                    gpu.batch_norm_backward(&op, input, dy.view(), sums.view(), dx, d_addend)
                });
            }
        }
    }

    fn pools<T: Float>(&mut self) {
        for (name, op, reads_x) in shapes::pools(self.shrink) {
            let [x, mut dx] = [op.input_len(); 2].map(|len| self.values::<T>(len));
            let [dy, mut y] = [op.output_len(); 2].map(|len| self.values::<T>(len));
            let bytes = |inputs: usize| {
                Throughput::Bytes(((inputs * x.len() + dy.len()) * size_of::<T>()) as u64)
            };
            self.time(&format!("pool_forward/{name}"), bytes(1), |gpu| {
                gpu.pool2d_forward(&op, x.view(), y.view_mut())
            });
            self.time(&format!("pool_backward/{name}"), bytes(1 + usize::from(reads_x)), |gpu| {
                gpu.pool2d_backward(&op, x.view(), dy.view(), dx.view_mut())
            });
        }
    }

    fn optimizers(&mut self) {
        let len = self.side().pow(2);
        let [mut weights, gradients] = [len; 2].map(|len| self.values::<f32>(len));
        let pace = self.pace();
        let (adam, sgd) = (Optimizer::adam(Adam::default()), Optimizer::sgd(Sgd::default()));
        for (name, op) in [("adam", adam.unwrap()), ("sgd", sgd.unwrap())] {
            let mut state = self.values::<f32>(op.state_len(len));
            let bytes = Throughput::Bytes(4 * (3 * len + 2 * state.len()) as u64);
            self.time(&format!("optimizer/{name}"), bytes, |gpu| {
                let update = Update::new(weights.view_mut(), gradients.view(), state.view_mut());
                gpu.update(&op, pace.view(), [update])
            });
        }
    }
}

fn flops(products: usize) -> Throughput {
    Throughput::Elements(2 * products as u64)
}

fn shrink() -> usize {
    if std::env::args().any(|argument| argument == "--bench") { 1 } else { 64 }
}

fn in_type<T: Float>(criterion: &mut Criterion, device: &Device, name: &str) {
    let mut gpu = Gpu::new(device).unwrap();
    let is_hopper = name.ends_with("_hopper");
    let set = gpu.set_tf32(name == "tf32").and_then(|()| gpu.set_hopper(is_hopper));
    if let Err(why) = set.and_then(|()| gpu.supports::<T>()) {
        return eprintln!("{name} is not timed: {why}");
    }
    let mut bench = Bench { criterion, kind: name, gpu, shrink: shrink() };
    bench.gemm::<T>();
    bench.linear::<T>();
    if is_hopper {
        return;
    }
    bench.conv::<T>();
    bench.linear_update::<T>();
    if name != "tf32" {
        bench.pointwise::<T>();
    }
    // These move the same bytes in both 16-bit types, so one of them stands for the other.
    if name == "f32" || name == "bf16" {
        bench.batch_norm::<T>();
        bench.pools::<T>();
    }
    if name == "f32" {
        bench.optimizers();
        bench.copy();
    }
}

fn kernels(criterion: &mut Criterion) {
    let device = Device::open(0).unwrap_or_else(|error| panic!("{error}"));
    in_type::<f32>(criterion, &device, "f32");
    in_type::<f32>(criterion, &device, "tf32");
    in_type::<f16>(criterion, &device, "f16");
    in_type::<bf16>(criterion, &device, "bf16");
    gpu_all_reduce::all_reduce(criterion, shrink());
    // Last, since a fault would end this process's use of the GPU.
    in_type::<f16>(criterion, &device, "f16_hopper");
    in_type::<bf16>(criterion, &device, "bf16_hopper");
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(500));
    targets = kernels
}
criterion_main!(benches);
