//! Where a run's time goes, and what to change about it.
//!
//! A [`Recording`] takes each step's [`Span`]s from every rank, in bounded memory. [`analyze`] is a
//! pure function of it: nothing here reads a clock, so any training loop can feed it. The trainer
//! does so for every run.
//!
//! ```
//! use std::time::Duration;
//!
//! use gradwire::profile::{Cause, Layer, Phase, RankStep, Recording, Span, analyze};
//!
//! let mut recording = Recording::new(2)?;
//! let head = recording.add_layer(Layer::new("head"));
//! for step in 1..=10 {
//!     // Rank 0 computes for 40 ms and rank 1 for 90, and then they sum a gradient.
//!     let at = |ms| Duration::from_millis(100 * step + ms);
//!     let spans = [40, 90].map(|done| {
//!         let sum = Span::new(Phase::Communication, at(done)..at(92));
//!         [Span::new(Phase::Compute, at(0)..at(done)), sum.of(head).sending(4 << 20)]
//!     });
//!     let ranks = spans.each_ref().map(|spans| RankStep::new(at(0)..at(92), spans));
//!     recording.add_step(step, None, &ranks)?;
//! }
//! let analysis = analyze(&recording);
//! assert_eq!(analysis.times.communication, Duration::from_millis(2));
//! assert!(matches!(analysis.findings[0].cause, Cause::Straggler { rank: Some(1), .. }));
//! # Ok::<(), gradwire::Error>(())
//! ```

mod analysis;
mod digest;
mod findings;
mod history;
mod labels;
mod recording;
mod report;
mod span;
#[cfg(test)]
mod tests;
mod timeline;
mod totals;
mod trace;
mod words;

pub use analysis::{Analysis, LayerTimes, PhaseTimes, analyze};
pub(crate) use digest::{Cost, Digest, Transfer, digest};
pub use findings::{Audience, Cause, Finding};
pub use labels::{Label, Layer};
pub(crate) use recording::FIRST_STEPS;
pub use recording::Recording;
pub use report::Report;
pub use span::{Phase, RankStep, Span};
pub(crate) use timeline::{Labels, Timeline};
pub(crate) use trace::Slice;
