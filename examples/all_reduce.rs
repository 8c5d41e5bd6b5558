//! Sums a buffer across three processes: `cargo run --example all_reduce`.
//!
//! The first process is rank 0. It starts the others, and passes them the group's id.

use std::env;
use std::error::Error;
use std::process::Command;

use gradwire::comm::{Communicator, Config, Reduction, UniqueId};

const RANKS: usize = 3;
const LEN: usize = 1_000_000;

fn main() -> Result<(), Box<dyn Error>> {
    if let [_, id, rank] = &env::args().collect::<Vec<_>>()[..] {
        return sum(&id.parse()?, rank.parse()?);
    }
    let (id, program) = (UniqueId::generate()?, env::current_exe()?);
    let start =
        |rank: usize| Command::new(&program).args([id.to_string(), rank.to_string()]).spawn();
    let others = (1..RANKS).map(start).collect::<Result<Vec<_>, _>>()?;
    sum(&id, 0)?;
    for mut other in others {
        assert!(other.wait()?.success());
    }
    Ok(())
}

fn sum(id: &UniqueId, rank: usize) -> Result<(), Box<dyn Error>> {
    let mut comm = Communicator::join(id, rank, RANKS, &Config::default())?;
    // Any slice will do, but peers read this one in place.
    let mut values = comm.alloc::<f32>(LEN)?;
    for (index, value) in values.iter_mut().enumerate() {
        *value = (index * (rank + 1)) as f32;
    }
    comm.all_reduce(&mut values, Reduction::Sum)?;
    assert!(values.iter().enumerate().all(|(index, &sum)| sum == (index * (1 + 2 + 3)) as f32));
    println!("rank {rank} has the right sums, and sent {} bytes", comm.sent_bytes());
    Ok(())
}
