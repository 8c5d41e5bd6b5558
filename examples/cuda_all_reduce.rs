//! Sums a buffer across GPUs, with a thread for each.
//!
//! `cargo run --features cuda --example cuda_all_reduce`

use gradwire::Result;
use gradwire::comm::{Communicator, Config, Reduction};
use gradwire::cuda::Device;

const LEN: usize = 100_000;

fn main() -> Result<()> {
    // Ranks that are processes call `Communicator::from_launcher` or `join` instead.
    let group = Communicator::local_group(Device::count()?.max(1), &Config::default())?;
    std::thread::scope(|scope| {
        let run = |mut comm: Communicator| {
            // Without the abort, the others would learn only that this rank has left.
            scope.spawn(move || sum(&mut comm).inspect_err(|error| comm.abort(error)))
        };
        let ranks: Vec<_> = group.into_iter().map(run).collect();
        ranks.into_iter().try_for_each(|rank| rank.join().expect("a rank panicked"))
    })
}

fn sum(comm: &mut Communicator) -> Result<()> {
    let (rank, ranks) = (comm.rank(), comm.size());
    let device = Device::open(comm.local_rank())?;
    // This probes the links, and picks what will carry the data.
    comm.attach(&device)?;

    let mut values: Vec<_> = (0..LEN).map(|index| (index * (rank + 1)) as f32).collect();
    let (mut stream, mut buffer) = (device.stream()?, device.zeros(LEN)?);
    stream.upload(&values, buffer.view_mut())?;
    // The call only queues work, and the download waits for it.
    comm.on(&mut stream).all_reduce(buffer.view_mut(), Reduction::Sum)?;
    stream.download(buffer.view(), &mut values)?;

    let factor = ranks * (ranks + 1) / 2;
    assert!(values.iter().enumerate().all(|(index, &sum)| sum == (index * factor) as f32));
    let (route, sent) = (comm.route(), comm.sent_bytes());
    println!("rank {rank} has the right sums, and sent {sent} bytes over {}", route.transport);
    Ok(())
}
