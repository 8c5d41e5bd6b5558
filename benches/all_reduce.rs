//! An f32 sum between two threads, by algorithm, memory and size.
#![allow(missing_docs, reason = "criterion's macros make public functions")]

use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use gradwire::comm::{Algorithm, Communicator, Config, Reduction};

/// Times `calls` sums on each rank, and returns rank 0's time.
fn time(ranks: &mut [Communicator], buffers: [&mut [f32]; 2], calls: u64) -> Duration {
    let run = |comm: &mut Communicator, data: &mut [f32]| {
        comm.barrier().unwrap();
        let start = Instant::now();
        (0..calls).for_each(|_| comm.all_reduce(data, Reduction::Sum).unwrap());
        start.elapsed()
    };
    let ((first, second), [own, other]) = (ranks.split_at_mut(1), buffers);
    std::thread::scope(|scope| {
        scope.spawn(|| run(&mut second[0], other));
        run(&mut first[0], own)
    })
}

fn all_reduce(criterion: &mut Criterion) {
    for algorithm in [Algorithm::Auto, Algorithm::Ring, Algorithm::Tree, Algorithm::OneShot] {
        let mut config = Config::default();
        config.algorithm = algorithm;
        let mut ranks = Communicator::local_group(2, &config).unwrap();
        let mut group = criterion.benchmark_group(format!("all_reduce/{algorithm}"));
        group.sample_size(10);
        group.warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));
        for bytes in [4 << 10, 1 << 20, 64 << 20] {
            let len = bytes / size_of::<f32>();
            let (first, second) = ranks.split_at_mut(1);
            let mut shared = std::thread::scope(|scope| {
                let other = scope.spawn(|| second[0].alloc::<f32>(len).unwrap());
                [first[0].alloc(len).unwrap(), other.join().unwrap()]
            });
            let mut ordinary = [vec![0.0; len], vec![0.0; len]];
            group.throughput(Throughput::Bytes(bytes as u64));
            group.bench_function(BenchmarkId::new("shared", bytes), |bencher| {
                bencher.iter_custom(|calls| {
                    time(&mut ranks, shared.each_mut().map(|it| &mut it[..]), calls)
                });
            });
            group.bench_function(BenchmarkId::new("ordinary", bytes), |bencher| {
                bencher.iter_custom(|calls| {
                    time(&mut ranks, ordinary.each_mut().map(|it| &mut it[..]), calls)
                });
            });
        }
    }
}

criterion_group!(benches, all_reduce);
criterion_main!(benches);
