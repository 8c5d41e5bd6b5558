//! `gradwire train`.

use gradwire::Result;
use gradwire::comm::{Communicator, Reduction};
use gradwire::train::{Event, Summary, train};

use crate::args::Train;
use crate::launch::{Failure, signals};
use crate::output::{self, Output};
use crate::report::Reporter;

pub fn run(args: &Train, output: Output) -> Result<(), Failure> {
    args.group.launch(|comm| {
        let (model, mut options) = (args.group.model(&args.model)?, args.options());
        options.save.iter().chain(&options.save_best).try_for_each(|it| output::check_apart(it))?;
        options.stop = args.saves().any().then(signals::stop_flag);
        let mut reporter = Reporter::new(output, comm, options.precision);
        reporter.generated = options.data.is_none();
        let (may_stall, mut is_unread) = (options.stop.is_some() && comm.rank() == 0, false);
        let summary = train(&model, &options, comm, |event| {
            if matches!(event, Event::Start(_)) {
                signals::note_training();
            }
            // mpirun stops reading before it signals, and a write that waits would cost the checkpoint.
            is_unread = is_unread || may_stall && !output::wait_for_room(signals::is_stopping);
            if is_unread {
                return Ok(());
            }
            // Ctrl-C also ends the reader of a pipe, which must not cost it either.
            reporter.event(event).or_else(|error| signals::is_stopping().then_some(()).ok_or(error))
        })?;
        if summary.is_stopped {
            // The run's last words matter more, and nobody may be reading.
            if !is_unread && may_stall && output::wait_for_room(signals::is_stopping) {
                let _ = reporter.stopped(&summary, &options);
            }
            stopped(comm, &summary)
        } else {
            reporter.trained(&summary, &options)
        }
    })
}

/// Every rank ends with the signal's status, though only one may have had the signal.
fn stopped(comm: &mut Communicator, summary: &Summary) -> Result<()> {
    let mut signal = [signals::first().unwrap_or(0)];
    comm.all_reduce(&mut signal, Reduction::Max)?;
    let mut failure = signals::failure(signal[0]);
    if let Some(path) = &summary.checkpoint {
        failure.message += &format!(
            "; step {} is saved in {}, and --resume continues from there",
            summary.steps,
            path.display()
        );
    }
    signals::note_stopped(failure);
    Ok(())
}
