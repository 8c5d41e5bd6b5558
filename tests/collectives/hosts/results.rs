//! What the collectives give across hosts, and what they send.

use gradwire::ErrorKind;
use gradwire::comm::{Algorithm, Communicator, Reduction, Transport};
use gradwire::tensor::{bf16, f16};

use super::{Hosts, TWO_EACH, as_rank, join, say};
use crate::results::{Memory, back_to_back, check_all_reduce, check_the_rest};
use crate::{assert_mentions, config, noise};

fn check_everything(comm: &mut Communicator, long: usize) {
    for len in [0, 1, 211, long] {
        check_all_reduce::<f32>(comm, Memory::Shared, len);
        check_all_reduce::<f16>(comm, Memory::Mixed, len);
        check_the_rest::<bf16>(comm, Memory::Ordinary, len);
        check_the_rest::<i64>(comm, Memory::Mixed, len / 2);
    }
    check_all_reduce::<u8>(comm, Memory::Ordinary, 3001);
    check_the_rest::<u8>(comm, Memory::Shared, 3001);
    check_rounding(comm);

    let mut second = comm.duplicate().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || back_to_back(&mut second, 100));
        back_to_back(comm, 100);
    });
}

fn check_rounding(comm: &mut Communicator) {
    let (rank, size) = (comm.rank(), comm.size());
    let halves = (0..2000).map(|index| if index % size == rank { 256.0 } else { 1.0 });
    let mut halves = Vec::from_iter(halves.map(bf16::from_f32));
    comm.all_reduce(&mut halves, Reduction::Sum).unwrap();
    assert_eq!(halves, [bf16::from_f32(255.0 + size as f32); 2000]);

    let mut least = Vec::from_iter((0..size).map(|it| if it == rank { f32::NAN } else { 0.0 }));
    comm.all_reduce(&mut least, Reduction::Min).unwrap();
    assert!(least.iter().all(|value| value.is_nan()));

    let mut sums = Vec::from_iter((0..5000).map(|index| match index % 2 {
        0 => [1e8, -1e8, 1.0][rank % 3],
        _ => 1.0 / noise(rank, index) as f32,
    }));
    comm.all_reduce(&mut sums, Reduction::Sum).unwrap();
    let mut first = sums.clone();
    comm.broadcast(&mut first, 0).unwrap();
    assert_eq!(bytemuck::cast_slice::<f32, u32>(&sums), bytemuck::cast_slice::<f32, u32>(&first));
}

fn say_place(comm: &Communicator) {
    let (rank, local, size, hosts) =
        (comm.rank(), comm.local_rank(), comm.local_size(), comm.hosts());
    say("place", format_args!("{rank}: {local}/{size} {hosts} {}", comm.route().transport));
}

#[test]
fn every_collective_is_exact_over_mpi() {
    as_rank(|| {
        let mut comm = join();
        comm.check_bulk().unwrap();
        say_place(&comm);
        // Over one chunk of a rank, and then over one round of all.
        check_everything(&mut comm, 270_001);
        check_all_reduce::<f64>(&mut comm, Memory::Ordinary, 700_001);
        // MPI outlives a group, and a program may exit without dropping one.
        drop(comm);
        let mut comm = join();
        back_to_back(&mut comm, 10);
        std::mem::forget(comm);
    });
    let hosts = Hosts::new();
    let mut job = hosts.mpirun("2,3 --map-by node");
    let places = ["0: 0/2 2 mpi", "1: 0/3 2 mpi", "2: 1/2 2 mpi", "3: 1/3 2 mpi", "4: 2/3 2 mpi"];
    assert_eq!(job.hear("place", 5), places);
    job.finish(5);
    hosts.assert_nothing_is_left();
}

#[test]
fn without_mpi_small_calls_are_exact_and_large_ones_are_refused() {
    as_rank(|| {
        let mut comm = join();
        say_place(&comm);
        check_everything(&mut comm, 20_011);
        check_all_reduce::<f16>(&mut comm, Memory::Ordinary, 1 << 19);
        comm.barrier().unwrap();
        let too_large = comm.all_reduce(&mut vec![0_u8; (1 << 20) + 1], Reduction::Sum);
        for error in [too_large, comm.check_bulk()].map(Result::unwrap_err) {
            assert_eq!(error.kind(), ErrorKind::Input);
            assert_mentions(&error, &["need MPI", "start them with mpirun"]);
        }
    });
    let places = ["alpha", "beta", "beta", "alpha", "gamma"];
    let hosts = Hosts::new();
    let mut job = hosts.torchrun(&places, "");
    let places = ["0: 0/2 3 shm", "1: 0/2 3 shm", "2: 1/2 3 shm", "3: 1/2 3 shm", "4: 0/1 3 shm"];
    assert_eq!(job.hear("place", 5), places);
    job.finish(5);
}

#[test]
fn hosts_with_one_name_are_told_apart() {
    as_rank(|| say_place(&join()));
    let hosts = Hosts::new();
    hosts.ask("on beta hostname alpha");
    let mut job = hosts.torchrun(&TWO_EACH, "");
    let places = ["0: 0/2 2 shm", "1: 1/2 2 shm", "2: 0/2 2 shm", "3: 1/2 2 shm"];
    assert_eq!(job.hear("place", 4), places);
    job.finish(4);
}

#[test]
fn a_buffer_crosses_once_each_way() {
    const BYTES: usize = 12 << 20;
    as_rank(|| {
        let mut comm = join();
        let mut data = comm.alloc::<f32>(BYTES / 4).unwrap();
        data.fill(1.0);
        comm.all_reduce(&mut data, Reduction::Sum).unwrap();
        assert!(data.iter().all(|&sum| sum == 5.0));
    });
    let hosts = Hosts::new();
    hosts.mpirun("3,2").finish(5);
    let counters = hosts.ask("bytes");
    let sent = Vec::from_iter(counters.split_whitespace().map(|it| it.parse::<usize>().unwrap()));
    // The rest is packet headers, and starting up.
    assert!(
        sent.len() == 2 && sent.iter().all(|it| (BYTES..BYTES * 11 / 10).contains(it)),
        "{sent:?}"
    );
}

#[test]
fn mpi_carries_one_hosts_data_only_when_asked() {
    as_rank(|| {
        let mut config = config(Algorithm::Auto);
        for transport in [Transport::Auto, Transport::Mpi] {
            config.transport = transport;
            let mut comm = Communicator::from_launcher(&config).unwrap().unwrap();
            comm.check_bulk().unwrap();
            say_place(&comm);
            check_all_reduce::<f32>(&mut comm, Memory::Shared, 300_007);
            check_the_rest::<f32>(&mut comm, Memory::Mixed, 211);
        }
    });
    let hosts = Hosts::new();
    let command = "on alpha mpirun --allow-run-as-root --oversubscribe --bind-to none -n 2";
    let mut job = hosts.start([command.into()]);
    let places = ["0: 0/2 1 mpi", "0: 0/2 1 shm", "1: 1/2 1 mpi", "1: 1/2 1 shm"];
    assert_eq!(job.hear("place", 4), places);
    job.finish(2);
}

#[test]
#[ignore = "slow"]
fn ten_thousand_reductions_over_mpi_are_exact() {
    as_rank(|| back_to_back(&mut join(), 10_000));
    Hosts::new().mpirun("2,1").finish(3);
}
