//! The analysis, on made-up spans and with no clock.

mod findings;
mod output;
mod periods;
mod times;

use std::time::Duration;

use super::{Analysis, Label, Layer, Phase, RankStep, Recording, Span, analyze};

fn ms(milliseconds: f64) -> Duration {
    Duration::from_secs_f64(milliseconds / 1e3)
}

/// One step of some ranks, built from its start.
#[derive(Clone)]
struct Step {
    clocks: Vec<f64>,
    spans: Vec<Vec<Span>>,
    samples: Vec<usize>,
    save: f64,
}

impl Step {
    /// Each rank takes its own milliseconds.
    fn work(&mut self, phase: Phase, times: &[f64]) -> &mut Self {
        for ((clock, spans), time) in self.clocks.iter_mut().zip(&mut self.spans).zip(times) {
            spans.push(Span::new(phase, ms(*clock)..ms(*clock + time)));
            *clock += time;
        }
        self
    }

    fn idle(&mut self, times: &[f64]) -> &mut Self {
        self.clocks.iter_mut().zip(times).for_each(|(clock, time)| *clock += time);
        self
    }

    /// It takes `time` once the last rank has come.
    fn collective(&mut self, label: Option<Label>, bytes: u64, time: f64) -> &mut Self {
        let end = self.clocks.iter().copied().fold(0.0, f64::max) + time;
        for (clock, spans) in self.clocks.iter_mut().zip(&mut self.spans) {
            let span = Span::new(Phase::Communication, ms(*clock)..ms(end)).sending(bytes);
            spans.push(label.into_iter().fold(span, Span::of));
            *clock = end;
        }
        self
    }

    fn meet(&mut self) -> &mut Self {
        self.collective(None, 0, 0.0)
    }
}

struct Run {
    recording: Recording,
    now: f64,
}

impl Run {
    fn new(ranks: usize) -> Self {
        Self { recording: Recording::new(ranks).unwrap(), now: 0.0 }
    }

    fn layer(&mut self, name: &str) -> Option<Label> {
        Some(self.recording.add_layer(Layer::new(name)))
    }

    /// `build` gets each step's number, from 1.
    fn steps(&mut self, count: u64, mut build: impl FnMut(u64, &mut Step)) -> Analysis {
        let ranks = self.recording.ranks();
        for number in (1..=count).map(|it| it + self.recording.steps).collect::<Vec<_>>() {
            let (clocks, spans) = (vec![self.now; ranks], vec![Vec::new(); ranks]);
            let mut step = Step { clocks, spans, samples: vec![8; ranks], save: 0.0 };
            build(number, &mut step);
            let ends = step.clocks.clone();
            if step.save > 0.0 {
                step.work(Phase::Save, &vec![step.save; ranks]);
            }
            let each = |rank: usize| {
                RankStep::new(ms(self.now)..ms(ends[rank]), &step.spans[rank])
                    .with_samples(step.samples[rank])
            };
            let steps: Vec<_> = (0..ranks).map(each).collect();
            self.recording.add_step(number, Some(1.0 / number as f64), &steps).unwrap();
            self.now = step.clocks[0];
        }
        analyze(&self.recording)
    }
}

/// One rank that only computes, for these seconds.
fn of_times(seconds: &[f64]) -> Analysis {
    let compute = |number, step: &mut Step| {
        _ = step.work(Phase::Compute, &[1e3 * seconds[number as usize - 1]])
    };
    Run::new(1).steps(seconds.len() as u64, compute)
}

fn kinds(analysis: &Analysis) -> Vec<&'static str> {
    analysis.findings.iter().map(|finding| finding.cause.kind()).collect()
}

#[track_caller]
fn assert_near(found: f64, expected: f64) {
    assert!((found - expected).abs() < 1e-4 * expected.max(1e-2), "{found} is not {expected}");
}

/// Seeded numbers between 0 and 1.
fn uniform(seed: u64) -> impl FnMut() -> f64 {
    use proptest::prelude::Rng;
    use proptest::test_runner::{RngAlgorithm, TestRng};
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, bytemuck::bytes_of(&[seed; 4]));
    move || ((random.next_u64() >> 11) as f64 + 0.5) / (1u64 << 53) as f64
}
