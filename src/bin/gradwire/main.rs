//! The `gradwire` command.

mod args;
mod bench;
mod doctor;
mod findings;
mod launch;
mod output;
mod plan;
mod report;
mod train;
mod trial;

use std::process::ExitCode;

use clap::Parser;
use gradwire::nn::Model;
use gradwire::train::predict;

use args::{Cli, Command};
use launch::{Failure, Saves};
use output::Output;
use report::Reporter;

fn main() -> ExitCode {
    let output = Output::from_arguments();
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        Err(mistake) => return output.usage(&mistake),
    };
    let saves = if let Command::Train(args) = &command { args.saves() } else { Saves::default() };
    let handled = launch::handle_signals(saves, move |failure| output.failure(failure));
    match handled.and_then(|()| run(command, output)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            output.failure(&failure);
            ExitCode::from(failure.status)
        }
    }
}

fn run(command: Command, output: Output) -> Result<(), Failure> {
    match command {
        Command::Train(args) => train::run(&args, output),
        Command::Predict(args) => args.group.launch(|comm| {
            let (model, options) = (args.group.model(&args.model)?, args.options());
            output::check_apart(&options.out)?;
            let mut reporter = Reporter::new(output, comm, options.precision);
            let prediction = predict(&model, &options, comm, |event| reporter.event(event))?;
            reporter.predicted(&prediction, &options.out)
        }),
        Command::Plan(args) => plan::run(&args, output),
        Command::Model { name } => Ok(output.line(Model::builtin_source(&name)?.trim_end())?),
        Command::Bench(args) => bench::run(&args, output),
        Command::Doctor(args) => doctor::run(&args, output),
    }
}
