//! Each CPU kernel on one thread. Throughput counts floating-point operations for products, and
//! elements for the rest.
#![allow(missing_docs, reason = "criterion's macros make public functions")]

mod shapes;

use std::time::Duration;

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, Throughput, criterion_group, criterion_main};
use gradwire::ops::{
    Activation, Adam, BatchNorm, Conv2d, Factors, Gemm, Gradients, Linear, LinearUpdate, Loss,
    Normalized, Objective, Optimizer, Parameters, Saved, Sgd, Targets, Trainable,
};
use gradwire::tensor::bf16;
use gradwire::{Cpu, Result};

/// Values between 0 and 1.
fn values(len: usize) -> Vec<f32> {
    (0..len).map(|index| (index * 7919 % 1009) as f32 / 1009.0).collect()
}

fn time<T>(
    group: &mut BenchmarkGroup<'_, WallTime>,
    name: &str,
    work: usize,
    mut call: impl FnMut(&mut Cpu<'_>) -> Result<T>,
) {
    let mut cpu = Cpu::new(1).unwrap();
    group.throughput(Throughput::Elements(work as u64));
    group.bench_function(name, |bencher| bencher.iter(|| call(&mut cpu).unwrap()));
}

fn gemm(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("gemm");
    for [m, n, k] in [[512; 3], [2048; 3], [1000, 999, 1001], [1, 1024, 32768], [4, 1024, 32768]] {
        let op = Gemm::builder(m, n, k).transpose_b(true).build().unwrap();
        let [a, b, mut c] = [m * k, n * k, m * n].map(values);
        time(&mut group, &format!("{m}x{n}x{k}"), 2 * m * n * k, |cpu| {
            cpu.gemm(&op, &a, &b, &mut c)
        });
        let [a, b, mut c] = [a, b, c].map(|it| Vec::from_iter(it.into_iter().map(bf16::from_f32)));
        time(&mut group, &format!("bf16/{m}x{n}x{k}"), 2 * m * n * k, |cpu| {
            cpu.gemm_bf16(&op, &a, &b, &mut c)
        });
    }
}

fn conv(criterion: &mut Criterion) {
    for [ins, side, outs, stride, groups] in shapes::CONVS {
        let op = Conv2d::builder([1, ins, side, side], outs, [3, 3]).padding([1, 1]);
        let op = op.stride([stride; 2]).groups(groups).build().unwrap();
        let [x, weight, dy] = [op.input_len(), op.weight_len(), op.output_len()].map(values);
        let (mut dx, mut dw, mut y) = (x.clone(), weight.clone(), dy.clone());
        let name = format!("{ins}x{side}x{side}_to_{outs}_stride_{stride}_groups_{groups}");
        let flops = op.flops() as usize;
        time(&mut criterion.benchmark_group("conv_forward"), &name, flops, |cpu| {
            cpu.conv2d_forward(&op, &x, Parameters::new(&weight), &mut y)
        });
        time(&mut criterion.benchmark_group("conv_dgrad"), &name, flops, |cpu| {
            cpu.conv2d_input_gradient(&op, &dy, &weight, &mut dx)
        });
        time(&mut criterion.benchmark_group("conv_wgrad"), &name, flops, |cpu| {
            cpu.conv2d_weight_gradient(&op, &x, &dy, Gradients::new(&mut dw))
        });
    }
}

fn linear(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("linear_leaky_relu");
    for [batch, ins, outs] in [[1, 131_072, 1024], [64, 1568, 128], [256, 1024, 1024]] {
        let op = Linear::new(batch, ins, outs).unwrap().with_activation(Activation::LeakyRelu(0.2));
        let [x, weight, bias, dy] = [batch * ins, outs * ins, outs, batch * outs].map(values);
        let (mut dx, mut dw, mut db, mut y) = (x.clone(), weight.clone(), bias.clone(), dy.clone());
        let (parameters, flops) =
            (Parameters::new(&weight).with_bias(&bias), 2 * batch * ins * outs);
        let name = |pass| format!("{pass}/{batch}x{ins}_to_{outs}");
        time(&mut group, &name("forward"), flops, |cpu| {
            cpu.linear_forward(&op, &x, parameters, &mut y)
        });
        time(&mut group, &name("backward"), 2 * flops, |cpu| {
            let gradients = Gradients::new(&mut dw).with_bias(&mut db);
            cpu.linear_backward(
                &op,
                Saved::new(&x, parameters, &y),
                &dy,
                Some(&mut dx),
                Some(gradients),
            )
        });
    }
}

/// The fused call beside the two that it replaces, and beside merely rewriting its three arrays.
fn linear_update(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("linear_update");
    let adam = Optimizer::adam(Adam::default()).unwrap();
    for [ins, outs] in [[32_768, 1024], [1024, 1024]] {
        let len = outs * ins;
        let [mut weight, mut dw, mut state] = [len, len, adam.state_len(len)].map(values);
        time(&mut group, &format!("rewrite/{ins}_to_{outs}"), len, |_| {
            let (m, v) = state.split_at_mut(len);
            for (weight, (m, v)) in weight.iter_mut().zip(m.iter_mut().zip(v)) {
                (*weight, *m, *v) = (*weight + 1e-9, *m + 1e-9, *v + 1e-9);
            }
            Ok(())
        });
        for rows in [1, 8, 64] {
            let [x, mut dx, dz] = [rows * ins, rows * ins, rows * outs].map(values);
            let name = |way| format!("{way}/{rows}x{ins}_to_{outs}");
            let op = LinearUpdate::new(rows, ins, outs, adam).unwrap();
            time(&mut group, &name("fused"), len, |cpu| {
                let layer = Trainable::new(&mut weight[..], &mut state);
                cpu.linear_update(&op, 1, 1e-9, Factors::new(&x, &dz), layer, Some(&mut dx))
            });
            let op = Linear::new(rows, ins, outs).unwrap();
            time(&mut group, &name("apart"), len, |cpu| {
                let saved = Saved::new(&x[..], Parameters::new(&weight), &dz);
                cpu.linear_backward(&op, saved, &dz, Some(&mut dx), Some(Gradients::new(&mut dw)))?;
                cpu.update(&adam, 1, 1e-9, &mut weight, &dw, &mut state)
            });
        }
    }
}

/// Divides the batch under `cargo test`, which only shows that each bench runs.
fn shrink() -> usize {
    if std::env::args().any(|argument| argument == "--bench") { 1 } else { 32 }
}

/// Each way, with ReLU, and with the add before it too.
fn batch_norm(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("batch_norm");
    for [batch, channels, side] in shapes::NORMS {
        let op = BatchNorm::new(batch.div_ceil(shrink()) * side * side, channels).unwrap();
        let op = op.with_activation(Activation::Relu).unwrap();
        let len = batch.div_ceil(shrink()) * side * side * channels;
        let [x, dy, addend, mut y, mut dx, mut d_addend] = [len; 6].map(values);
        let [weight, bias, mut dw, mut db] = [channels; 4].map(values);
        let [mut running, mut sums, mut statistics] =
            [2 * channels, 2 * channels, op.statistics_len()].map(values);
        let parameters = Parameters::new(&weight).with_bias(&bias);
        for (adds, ending) in [(false, "relu"), (true, "add_relu")] {
            let op = op.with_addend(adds);
            let name = |way| format!("{way}/{batch}x{channels}x{side}x{side}_{ending}");
            time(&mut group, &name("forward"), len, |cpu| {
                cpu.batch_norm_local_statistics(&op, &x, Some(&mut running), &mut statistics)?;
                let input = Normalized::new(&x, parameters, &statistics);
                cpu.batch_norm_forward(&op, input, adds.then_some(&addend[..]), &mut y)
            });
            let input = Normalized::new(&x, parameters, &statistics).with_output(&y);
            time(&mut group, &name("backward"), len, |cpu| {
                let gradients = Gradients::new(&mut dw).with_bias(&mut db);
                cpu.batch_norm_sums(&op, input, &dy, &mut sums, Some(gradients))?;
                let d_addend = adds.then_some(&mut d_addend[..]);
                cpu.batch_norm_backward(&op, input, &dy, &sums, Some(&mut dx), d_addend)
            });
        }
    }
}

fn pool(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("pool");
    for (name, op, _) in shapes::pools(shrink()) {
        let [x, mut dx, dy, mut y] =
            [op.input_len(), op.input_len(), op.output_len(), op.output_len()].map(values);
        time(&mut group, &format!("forward/{name}"), x.len(), |cpu| {
            cpu.pool2d_forward(&op, &x, &mut y)
        });
        time(&mut group, &format!("backward/{name}"), x.len(), |cpu| {
            cpu.pool2d_backward(&op, &x, &dy, &mut dx)
        });
    }
}

const LEN: usize = 1 << 20;

fn activation(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("activation");
    let [x, mut y] = [LEN; 2].map(values);
    for (name, op) in [("relu", Activation::Relu), ("sigmoid", Activation::Sigmoid)] {
        time(&mut group, name, LEN, |cpu| cpu.activation_forward(op, &x, &mut y));
    }
}

fn loss(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("loss");
    let [outputs, targets, mut gradient] = [LEN; 3].map(values);
    let classes: Vec<u32> = (0..1024).collect();
    for (name, loss, targets) in [
        ("bce_with_logits", Loss::BceWithLogits, Targets::Values(&targets)),
        ("bce", Loss::Bce, Targets::Values(&targets)),
        ("mse", Loss::Mse, Targets::Values(&targets)),
        ("cross_entropy", Loss::CrossEntropy, Targets::Classes(&classes)),
    ] {
        let op = Objective::new(loss, classes.len(), LEN / classes.len()).unwrap();
        time(&mut group, name, LEN, |cpu| cpu.loss(&op, &outputs, targets, Some(&mut gradient)));
    }
}

fn optimizer(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("optimizer");
    let (adam, sgd) =
        (Optimizer::adam(Adam::default()).unwrap(), Optimizer::sgd(Sgd::default()).unwrap());
    let [mut weights, gradients] = [LEN; 2].map(values);
    for (name, op) in [("adam", adam), ("sgd", sgd)] {
        let mut state = vec![0.0; op.state_len(LEN)];
        time(&mut group, name, LEN, |cpu| {
            cpu.update(&op, 1, 1e-9, &mut weights, &gradients, &mut state)
        });
    }
    // With no gradient, moments that start just above the least normal number decay past it.
    let (zeros, mut state) = (vec![0.0; LEN], vec![2e-38; 2 * LEN]);
    time(&mut group, "adam_vanishing_moments", LEN, |cpu| {
        cpu.update(&adam, 1, 1e-9, &mut weights, &zeros, &mut state)
    });
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1));
    targets = gemm, conv, linear, linear_update, batch_norm, pool, activation, loss, optimizer
}
criterion_main!(benches);
