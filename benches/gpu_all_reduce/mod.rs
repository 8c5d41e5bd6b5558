//! An f32 sum between the host's GPUs, with a thread for each, by algorithm and size.

use std::thread;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, Throughput};
use gradwire::Result;
use gradwire::comm::{Algorithm, Communicator, Config, Reduction};
use gradwire::cuda::Device;

/// As many as gradwire's own kernels join.
const MOST_GPUS: usize = 8;

/// One rank's time for `calls` sums, after one that brings the GPUs into step.
fn time(comm: &mut Communicator, len: usize, calls: u64) -> Result<Duration> {
    let device = Device::open(comm.rank())?;
    comm.attach(&device)?;
    let (mut stream, mut data) = (device.stream()?, device.zeros::<f32>(len)?);
    let (mut start, mut end) = (device.event()?, device.event()?);
    comm.on(&mut stream).all_reduce(data.view_mut(), Reduction::Sum)?;
    stream.record(&mut start)?;
    for _ in 0..calls {
        comm.on(&mut stream).all_reduce(data.view_mut(), Reduction::Sum)?;
    }
    stream.record(&mut end)?;
    end.elapsed(&start)
}

/// The slowest rank's time.
fn time_all(ranks: &mut [Communicator], len: usize, calls: u64) -> Duration {
    thread::scope(|scope| {
        let run =
            |comm: &mut Communicator| time(comm, len, calls).inspect_err(|why| comm.abort(why));
        let threads: Vec<_> = ranks.iter_mut().map(|comm| scope.spawn(move || run(comm))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap().unwrap()).max().unwrap()
    })
}

/// `shrink` divides the sizes.
pub fn all_reduce(criterion: &mut Criterion, shrink: usize) {
    let gpus = Device::count().unwrap().min(MOST_GPUS);
    if gpus < 2 {
        return eprintln!("all_reduce is not timed: it needs two GPUs");
    }
    let mut ranks = Communicator::local_group(gpus, &Config::default()).unwrap();
    for algorithm in [Algorithm::Auto, Algorithm::Ring, Algorithm::Tree, Algorithm::OneShot] {
        ranks.iter_mut().for_each(|comm| comm.set_algorithm(algorithm));
        let mut group = criterion.benchmark_group(format!("all_reduce/{gpus}_gpus/{algorithm}"));
        for bytes in [4 << 10, 1 << 20, 64 << 20] {
            let len = (bytes / size_of::<f32>()).div_ceil(shrink * shrink);
            group.throughput(Throughput::Bytes(bytes as u64));
            group.bench_function(BenchmarkId::from_parameter(bytes), |bencher| {
                bencher.iter_custom(|calls| time_all(&mut ranks, len, calls));
            });
        }
    }
}
