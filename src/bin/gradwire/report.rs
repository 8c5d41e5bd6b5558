//! Showing a run to its user: progress on standard error, and results on standard output.

use std::io::IsTerminal;
use std::path::Path;
use std::time::{Duration, Instant};

use gradwire::Result;
use gradwire::comm::{Communicator, Route};
use gradwire::train::{
    Evaluation, Event, Precision, Prediction, Saved, Start, Step, Summary, TrainOptions,
};
use indicatif::{
    DecimalBytes, HumanCount, HumanDuration, ProgressBar, ProgressDrawTarget, ProgressStyle,
};
use serde_json::{Value, json};

use crate::output::{Output, note, printable};
use crate::{findings, plan};

/// How often progress is written when standard error is a file or a pipe, which cannot hold a bar.
const LOG_EVERY: Duration = Duration::from_secs(5);
/// The weight of the newest step in the loss and the speed that progress shows.
const SMOOTHING: f64 = 0.2;
/// The class names that fit a line or two.
const CLASSES_SHOWN: usize = 12;

/// Rank 0 reports, and the others' reporters do nothing.
pub struct Reporter {
    output: Option<Output>,
    precision: Precision,
    /// Whether the samples are the generated task's.
    pub generated: bool,
    bar: ProgressBar,
    start: Option<Start>,
    logged: Option<Instant>,
    /// The smoothed loss, samples and seconds of a step.
    recent: [f64; 3],
    /// The steps of this process, which a resumed run's are fewer than.
    taken: u64,
}

impl Reporter {
    pub fn new(output: Output, comm: &Communicator, precision: Precision) -> Self {
        let style = ProgressStyle::with_template("{bar:20} {pos}/{len}  {wide_msg}")
            .expect("a fixed template");
        let output = (comm.rank() == 0).then_some(output);
        let bar = ProgressBar::hidden().with_style(style);
        Self {
            output,
            precision,
            generated: false,
            bar,
            start: None,
            logged: None,
            recent: [0.0; 3],
            taken: 0,
        }
    }

    pub fn event(&mut self, event: Event<'_>) -> Result<()> {
        let Some(output) = self.output else { return Ok(()) };
        match event {
            Event::Warning(warning) => {
                self.bar.suspend(|| note(&format!("warning: {}", printable(warning))))
            }
            Event::Start(start) => self.begin(output, start)?,
            Event::Step(step) => self.step(output, step)?,
            Event::Evaluation(evaluation) => {
                let mut line = json!({ "event": "eval", "step": evaluation.step });
                add_scores(&mut line, evaluation);
                let text = format!("step {}: {}", evaluation.step, scores(evaluation));
                self.bar.suspend(|| output.either(&line, &text))?;
            }
            Event::Checkpoint(saved) => self.saved(output, "checkpoint", saved)?,
            Event::Best(saved) => self.saved(output, "best", saved)?,
            Event::Predicted(done) => {
                let (total, seconds) = (
                    self.start.as_ref().map_or(0, |it| it.samples),
                    self.bar.elapsed().as_secs_f64(),
                );
                let rate = done as f64 / seconds;
                let message =
                    || format!("{rate:.1} samples/s  {}", left((total - done) as f64 / rate));
                self.progress("sample", [done as u64, total as u64], message);
            }
            _ => {}
        }
        Ok(())
    }

    fn begin(&mut self, output: Output, start: &Start) -> Result<()> {
        let Start { pids, parameters, device, kernels, gpu, samples, classes, .. } = start;
        let Route { transport, reason, .. } = &start.route;
        let mut line = json!({
            "event": "start", "pids": pids, "parameters": parameters, "device": device,
            "kernels": kernels, "dtype": self.precision.to_string(), "samples": samples,
            "steps": start.steps, "hosts": start.hosts, "transport": transport.to_string(),
            "transport_reason": reason,
        });
        let mut kernels = kernels.clone();
        if let Some(gpu) = gpu {
            line["gpu"] = gpu.as_str().into();
            kernels = format!("{}, {kernels}, {}", printable(gpu), self.precision);
        }
        let mut text = format!(
            "{}, {}, {} on {device} ({kernels})",
            count(*parameters, "parameter"),
            count(*samples as u64, if self.generated { "generated sample" } else { "sample" }),
            count(pids.len() as u64, "rank")
        );
        if pids.len() > 1 {
            text += &format!("\ntransport {transport}: {}", printable(reason));
        }
        if !start.plan.is_empty() {
            line["plan"] = plan::entries(&start.plan);
            text += &format!("\n{}", plan::brief(&start.plan));
        }
        if !classes.is_empty() {
            let more = if classes.len() > CLASSES_SHOWN { ", ..." } else { "" };
            let names = printable(&classes[..classes.len().min(CLASSES_SHOWN)].join(", "));
            text += &format!("\nclasses: {names}{more}");
        }
        if let Some(step) = start.resumed {
            line["resumed"] = step.into();
            text += &format!("\nresuming after step {step} of {}", start.steps);
        }
        output.either(&line, &text)?;
        // JSON on the same terminal is itself the progress, and a bar would tear its lines.
        if !(output.json && std::io::stdout().is_terminal()) {
            self.bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        self.bar.reset_elapsed();
        self.start = Some(start.clone());
        Ok(())
    }

    fn saved(
        &self,
        output: Output,
        kind: &str,
        Saved { step, path, time, .. }: Saved<'_>,
    ) -> Result<()> {
        let (path, ms) = (path.display().to_string(), milliseconds(time));
        let line = json!({ "event": kind, "step": step, "path": path, "ms": ms });
        let why = if kind == "best" { ", the best so far" } else { "" };
        let text = format!("step {step}: saved {}{why}", printable(&path));
        self.bar.suspend(|| output.either(&line, &text))
    }

    fn step(
        &mut self,
        output: Output,
        Step { step, loss, samples, time, lr, .. }: Step,
    ) -> Result<()> {
        if output.json {
            let ms = milliseconds(time);
            let line = json!({ "event": "step", "step": step, "loss": loss, "ms": ms, "lr": lr });
            output.line(&line.to_string())?;
        }
        // The first step is slow, so the second starts afresh.
        self.taken += 1;
        let weight = if self.taken <= 2 { 1.0 } else { SMOOTHING };
        for (recent, new) in self.recent.iter_mut().zip([loss, samples as f64, time.as_secs_f64()])
        {
            *recent += weight * (new - *recent);
        }
        let ([loss, samples, seconds], steps) =
            (self.recent, self.start.as_ref().map_or(0, |it| it.steps));
        let (rate, remaining) = (samples / seconds, (steps - step) as f64 * seconds);
        self.progress("step", [step, steps], || {
            format!("loss {loss:.4}  {rate:.1} samples/s  {}", left(remaining))
        });
        Ok(())
    }

    fn progress(&mut self, unit: &str, [done, total]: [u64; 2], message: impl FnOnce() -> String) {
        if !self.bar.is_hidden() {
            self.bar.update(|state| {
                state.set_len(total);
                state.set_pos(done);
            });
            self.bar.set_message(message());
        } else if done == total || self.logged.is_none_or(|at| at.elapsed() >= LOG_EVERY) {
            note(&format!("{unit} {done}/{total}  {}", message()));
            self.logged = Some(Instant::now());
        }
    }

    pub fn trained(self, summary: &Summary, options: &TrainOptions) -> Result<()> {
        let Some(output) = self.output else { return Ok(()) };
        self.bar.finish_and_clear();
        let Summary { steps, samples_per_second: rate, sent_bytes_per_step: sent, times, .. } =
            *summary;
        let peak_mib = summary.peak_resident_bytes.div_ceil(1 << 20);
        let plan =
            summary.plan.iter().map(|it| json!({ "layer": it.layer, "sync": it.sync.to_string() }));
        let mut line = json!({
            "event": "summary", "steps": steps, "samples_per_s": rate, "sent_bytes_per_step": sent,
            "peak_rss_mib": peak_mib, "plan": Value::from_iter(plan), "time_ms": findings::by_phase(times),
        });
        findings::add_fields(&mut line, summary);
        if let Some(evaluation) = summary.evaluation {
            add_scores(&mut line["eval"], evaluation);
        }

        let mut text =
            vec![format!("{}, with at most {peak_mib} MiB in a rank", count(steps, "step"))];
        if self.taken > 0 {
            let part = |(phase, time)| format!("{phase} {:.2}", milliseconds(time));
            let parts = Vec::from_iter(times.by_phase().map(part)).join(", ");
            text.push(format!(
                "loss {:.4} over the last steps, at {rate:.1} samples/s",
                self.recent[0]
            ));
            text.push(format!("ms a step: {parts}"));
        }
        text.extend(
            (sent > 0).then(|| format!("each rank sends up to {} a step", DecimalBytes(sent))),
        );
        let shown = |path: &Path| printable(&path.display().to_string());
        if let (Some(best), Some(path)) = (summary.best, &options.save_best) {
            line["best"]["step"] = best.step.into();
            add_scores(&mut line["best"], best);
            text.push(format!("{} has step {}: {}", shown(path), best.step, scores(best)));
        }
        text.extend(options.save.as_deref().map(|path| format!("saved {}", shown(path))));
        text.extend(findings::lines(summary, options));
        output.either(&line, &text.join("\n"))
    }

    /// A run that a signal stops has no summary, but it has its findings.
    pub fn stopped(self, summary: &Summary, options: &TrainOptions) -> Result<()> {
        let Some(output) = self.output.filter(|_| summary.analysis.steps > 0) else {
            return Ok(());
        };
        self.bar.finish_and_clear();
        let mut line = json!({ "event": "findings", "findings": findings::entries(summary) });
        line["step"] = summary.steps.into();
        output.either(&line, &findings::lines(summary, options).join("\n"))
    }

    pub fn predicted(self, prediction: &Prediction, path: &Path) -> Result<()> {
        let Some(output) = self.output else { return Ok(()) };
        self.bar.finish_and_clear();
        let Prediction { samples, samples_per_second: rate, .. } = *prediction;
        let path = printable(&path.display().to_string());
        output.either(
            &json!({ "event": "summary", "samples": samples, "samples_per_s": rate }),
            &format!("wrote {} to {path}, at {rate:.1} samples/s", count(samples as u64, "result")),
        )
    }
}

fn add_scores(object: &mut Value, evaluation: Evaluation) {
    object["loss"] = evaluation.loss.into();
    if let Some(accuracy) = evaluation.accuracy {
        object["accuracy"] = accuracy.into();
    }
}

fn scores(Evaluation { loss, accuracy, .. }: Evaluation) -> String {
    let accuracy = accuracy.map(|accuracy| format!(", accuracy {:.2}%", 100.0 * accuracy));
    format!("evaluation loss {loss:.4}{}", accuracy.unwrap_or_default())
}

pub fn count(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(number), if number == 1 { "" } else { "s" })
}

fn left(seconds: f64) -> String {
    const CENTURY: f64 = 3.2e9;
    format!("{:#} left", HumanDuration(Duration::from_secs_f64(seconds.min(CENTURY))))
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e6
}
