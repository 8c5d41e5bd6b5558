//! Timing what a step does beside its layers: loading a batch, and finding the loss.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::flows::{Flows, VALUE};
use super::net;
use super::watch::{Watch, median};
use crate::Result;
use crate::backend::Labels;
use crate::backend::Stream::Compute;
use crate::data::{self, Loader, Schedule, Task};
use crate::nn::{Exchange, Model};
use crate::ops::{Loss, Objective};
use crate::tensor::Shape;

/// The samples and the elements of each, in a batch that is long enough to time.
const BATCH: [usize; 2] = [16, 1024];
const BATCHES: u64 = 9;
const LOSS_SECONDS: f64 = 0.01;
/// The batches of one number whose handing over is timed, and the work between them.
const HANDOVERS: u64 = 40;
const WORK: Duration = Duration::from_micros(30);
/// The fastest of these runs counts. After one that takes longer than this, there is no time for more.
const HANDOVER_RUNS: u64 = 4;
const HANDOVER_SECONDS: f64 = 0.02;
/// The short reads of a file that are timed, and the bytes of each.
const READS: [usize; 2] = [200, 1024];
/// Reporting a step wakes its reader, which then has a turn on a core. Each is about a handover.
const REPORT_HANDOVERS: f64 = 2.0;

/// Seconds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(in crate::train::planning) struct Chores {
    /// To take a batch from the loader's thread.
    handover: f64,
    /// To generate an element: of a row of features, of an image, and of a target.
    generating: [f64; 3],
    /// For a short read of a file that is in memory.
    reading: f64,
    /// The samples of the generated task.
    samples: usize,
    /// Whether the loader has to take its time from the cores that compute.
    shares_cores: bool,
    /// For an element of the output: of cross-entropy, and of the other losses.
    loss: [f64; 2],
}

impl Chores {
    pub(super) fn measure<B: Exchange>(
        watch: &mut Watch<'_, B>,
        shares_cores: bool,
        call: f64,
    ) -> Result<Self> {
        let [rows, width] = BATCH;
        let image = Shape::Image { channels: 1, height: width.isqrt(), width: width.isqrt() };
        let mut generating = [0.0; 3];
        let kinds = [(Shape::Features(width), 1), (image, 1), (Shape::Features(1), width)];
        for (seconds, (input, outputs)) in generating.iter_mut().zip(kinds) {
            let (mut loader, _) = loader(input, outputs, rows, BATCHES)?;
            // A loader that has run ahead gives several batches at once, so only the whole counts.
            let start = Instant::now();
            (0..BATCHES).try_for_each(|_| loader.next().map(drop))?;
            let elements = BATCHES as f64 * (rows * width) as f64;
            *seconds = watch.slowest(start.elapsed().as_secs_f64())? / elements;
        }

        let (handover, samples) = handover(watch)?;
        let reading = watch.slowest(reading().unwrap_or(0.0))?;
        Ok(Self {
            handover,
            generating,
            reading,
            samples,
            shares_cores,
            loss: losses(watch, call)?,
        })
    }

    /// The seconds of a step in which a rank takes `rows` of `batch` samples in `parts`, given the
    /// seconds of its layers, and those of a `copy` of so many elements.
    pub fn step(
        &self,
        model: &Model,
        [batch, rows, parts]: [usize; 3],
        layers: f64,
        copy: impl Fn(f64) -> f64,
    ) -> Result<f64> {
        let by_class = model.training_loss()? == Loss::CrossEntropy;
        let [rows, parts] = [rows, parts].map(|count| count as f64);
        let (inputs, outputs) =
            (rows * model.input.len() as f64, rows * model.output().len() as f64);
        let targets = if by_class { 0.0 } else { outputs };
        let copying = parts * (copy(inputs / parts) + copy(targets / parts));
        let input = self.generating[usize::from(matches!(model.input, Shape::Image { .. }))];
        // A larger batch than the generated task has must come from a file.
        let loading = match batch <= self.samples {
            true => inputs * input + targets * self.generating[2],
            false => rows * self.reading * if by_class { 1.0 } else { 2.0 } + 2.0 * copying,
        };
        let loss = outputs * self.loss[usize::from(!by_class)];
        let own = layers + copying + loss + (parts + REPORT_HANDOVERS) * self.handover;
        Ok(if self.shares_cores { own + loading } else { own.max(loading) })
    }
}

/// This program's own file is one that every host has.
fn reading() -> Option<f64> {
    let file = File::open(std::env::current_exe().ok()?).ok()?;
    let (stride, mut bytes) = (file.metadata().ok()?.len() / READS[0] as u64, [0; READS[1]]);
    let timed = |read: usize| {
        let start = Instant::now();
        file.read_at(&mut bytes, read as u64 * stride).ok().map(|_| start.elapsed().as_secs_f64())
    };
    (0..READS[0]).map(timed).collect::<Option<_>>().map(median)
}

/// What taking a batch adds to a step that all ranks end together, and the generated task's samples.
fn handover<B: Exchange>(watch: &mut Watch<'_, B>) -> Result<(f64, usize)> {
    let (mut loader, samples) = loader(Shape::Features(1), 1, 1, HANDOVERS * HANDOVER_RUNS)?;
    let mut least = f64::INFINITY;
    for _ in 0..HANDOVER_RUNS {
        let start = Instant::now();
        for _ in 0..HANDOVERS {
            loader.next()?;
            let working = Instant::now();
            while working.elapsed() < WORK {
                std::hint::spin_loop();
            }
            watch.comm.barrier()?;
        }
        let seconds = watch.slowest(start.elapsed().as_secs_f64())?;
        least = least.min(seconds / HANDOVERS as f64 - WORK.as_secs_f64());
        if seconds > HANDOVER_SECONDS {
            break;
        }
    }
    Ok((least, samples))
}

/// For the generated task, with the number of its samples.
fn loader(input: Shape, outputs: usize, batch: usize, steps: u64) -> Result<(Loader, usize)> {
    let (loss, last_layer) = (Loss::Mse, String::new());
    let (memory, loading) = (u64::MAX, data::Loading::default());
    let task = Task { input, outputs, loss, last_layer, classes: None, seed: 0, memory, loading };
    let (data, _) = data::open_training(None, None, &task)?;
    let schedule = Schedule { batch, accumulate: 1, rank: 0, ranks: 1, shuffle: None, steps };
    let samples = data.len();
    Ok((Loader::start(data, schedule)?, samples))
}

fn losses<B: Exchange>(watch: &mut Watch<'_, B>, call: f64) -> Result<[f64; 2]> {
    let [most, width] = BATCH;
    let (classes, values) = (watch.filled(most, 0u32)?, watch.filled(most * width, VALUE)?);
    let (mut tally, mut flows) = (watch.backend.alloc(2)?, None);
    let Flows { x, dx, .. } = Flows::reserve(&mut flows, watch, [most * width, 0])?;
    let rungs = watch.climb(LOSS_SECONDS, &[1, 2, most], |watch, rows| {
        let len = rows * width;
        let by_class = (Loss::CrossEntropy, Labels::Classes(B::view(&classes, 0..rows)));
        watch.start()?;
        for (loss, labels) in [by_class, (Loss::Mse, Labels::Values(B::view(&values, 0..len)))] {
            let (op, tally) = (Objective::new(loss, rows, width)?, B::view_mut(&mut tally, 0..2));
            let (outputs, gradient) = (B::view(x, 0..len), Some(B::view_mut(dx, 0..len)));
            watch.lap(Compute, |it, _| it.loss(&op, outputs, labels, gradient, tally))?;
        }
        Ok(())
    })?;
    let last = &rungs[rungs.len() - 1];
    Ok([0, 1].map(|lap| net(last.laps[lap], call) / (last.size * width) as f64))
}
