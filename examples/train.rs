//! Trains a model from Rust, on two ranks that are threads of this process.

use gradwire::Result;
use gradwire::comm::{Communicator, Config};
use gradwire::nn::Model;
use gradwire::train::{Event, TrainOptions, train};

fn main() -> Result<()> {
    let model = Model::open("fashion")?;
    // With no `options.data`, the model learns a generated task.
    let mut options = TrainOptions::default();
    options.settings.steps = Some(30);

    let run = |mut comm: Communicator| -> Result<()> {
        let (rank, mut losses) = (comm.rank(), Vec::new());
        let summary = train(&model, &options, &mut comm, |event| {
            if let Event::Step(step) = event {
                losses.push(step.loss);
            }
            Ok(())
        })?;
        let (first, last, rate) = (losses[0], losses[29], summary.samples_per_second);
        println!("rank {rank}: loss {first:.3} to {last:.3}, at {rate:.0} samples/s");
        assert!(last < first / 2.0);
        Ok(())
    };

    let group = Communicator::local_group(2, &Config::default())?;
    std::thread::scope(|scope| {
        let ranks: Vec<_> = group.into_iter().map(|comm| scope.spawn(|| run(comm))).collect();
        ranks.into_iter().try_for_each(|rank| rank.join().expect("a rank panicked"))
    })
}
