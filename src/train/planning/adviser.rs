//! What the planner has to say about a run that was measured.

use super::{StepShape, planner};
use crate::Result;
use crate::comm::Algorithm;
use crate::nn::Model;
use crate::plan::{Figures, Forecast, Plan, Planner, SyncMode};
use crate::profile::{Analysis, Cause};

/// Another rank helps if it adds this much of what each rank gives now.
const LEAST_GAIN: f64 = 0.25;
/// A link that would take this much of a step is worth a mention.
const NOTABLE_LINK: f64 = 0.1;

/// Whether one more rank, with cores or a GPU of its own, would help. This is a prediction: the
/// planner's, scaled to the times that the run measured.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AnotherRank {
    /// Whether it would add at least a quarter of what each rank gives now.
    pub helps: bool,
    /// Samples a second over this run's, if the batch grows by the new rank's share.
    pub speedup: f64,
    /// The same, if the batch stays as it is.
    pub speedup_at_same_batch: f64,
    /// All that in a sentence or two, with the reason.
    pub verdict: String,
}

/// What a run was planned from.
#[derive(Clone)]
pub(in crate::train) struct Adviser {
    pub(super) figures: Figures,
    /// Otherwise they are assumed.
    pub(super) is_measured: bool,
    pub(super) ranks: usize,
    pub(super) shape: StepShape,
    pub(super) sync: Option<SyncMode>,
    pub(super) algorithm: Algorithm,
}

impl Adviser {
    /// The plan that `--sync auto` makes.
    pub fn fastest(&self, model: &Model) -> Result<Plan> {
        planner(model, self.ranks, self.shape, None, self.algorithm)?.plan(&self.figures)
    }

    /// None if the run was too short to tell.
    pub fn another_rank(
        &self,
        model: &Model,
        plan: &Plan,
        analysis: &Analysis,
    ) -> Result<Option<AnotherRank>> {
        let (ranks, batch, times) = (self.ranks, self.shape.batch, analysis.times);
        let [step, data, link] =
            [analysis.step, times.data, times.communication].map(|time| time.as_secs_f64());
        // The planner times the busiest rank, and so counts the others' waiting as work.
        let work = (times.compute + times.update + times.waiting).as_secs_f64();
        if work <= 0.0 {
            return Ok(None);
        }
        let is_starved = analysis.findings.iter().any(|finding| finding.cause == Cause::Data);
        // A GPU's batches load beside its step, so one that waits for them goes at their pace.
        if is_starved && self.figures.overlaps {
            let verdict =
                "Another GPU on this host would not help: the same cores would load its data too.";
            let verdict = verdict.to_owned();
            return Ok(Some(AnotherRank {
                helps: false,
                speedup: 1.0,
                speedup_at_same_batch: 1.0,
                verdict,
            }));
        }

        let (now, mut figures) = (self.planner(model, ranks, batch)?, self.figures.clone());
        if !self.is_measured {
            figures =
                figures.with_kernels_slower(work / split(now.forecast(plan, &self.figures)?)[0]);
        }
        let [planned_work, planned_link] = split(now.forecast(plan, &figures)?);
        // A group's samples a second under its own plan, and the link's share of its step.
        let predict = |ranks: usize, batch: usize| -> Result<[f64; 2]> {
            let group = self.planner(model, ranks, batch)?;
            let [new_work, new_link] = split(group.forecast(&group.plan(&figures)?, &figures)?);
            // Only what the link took is known, so a plan that sends far more goes by the figures.
            let new_link = match new_link < 4.0 * planned_link {
                true => new_link * link / planned_link,
                false => new_link + (link - planned_link).max(0.0),
            };
            let loading = data * group.largest_share() as f64 / now.largest_share() as f64;
            let untimed = (step - work - link - data).max(0.0);
            let new_step = work * new_work / planned_work + new_link + loading + untimed;
            Ok([batch as f64 / new_step, new_link / new_step])
        };
        // A pinned plan's faults are no merit of a larger group, so both go by their own.
        let grown = batch.saturating_add(batch / ranks);
        let ([base, _], [rate, link]) = (predict(ranks, batch)?, predict(ranks + 1, grown)?);
        let (speedup, speedup_at_same_batch) = (rate / base, predict(ranks + 1, batch)?[0] / base);

        let helps = (speedup.max(speedup_at_same_batch) - 1.0) * ranks as f64 >= LEAST_GAIN;
        let (answer, more) = (if helps { "would help" } else { "would not help" }, ranks + 1);
        let mut verdict = format!("Another device {answer}: {more} ranks are predicted to give ");
        verdict += &match grown > batch {
            true => format!(
                "{speedup:.2}× these samples a second with --batch {grown}, and \
                 {speedup_at_same_batch:.2}× with this batch."
            ),
            false => format!("{speedup:.2}× these samples a second. Some have no sample already."),
        };
        if is_starved && helps {
            verdict += " Each would load its own share, on a core of its own.";
        } else if link >= NOTABLE_LINK {
            verdict += &format!(" The link would take {:.0}% of a step.", 100.0 * link);
        }
        if !self.is_measured {
            verdict += &format!(
                " That assumes a common link, which `gradwire plan --ranks {more}` measures."
            );
        }
        Ok(Some(AnotherRank { helps, speedup, speedup_at_same_batch, verdict }))
    }

    fn planner(&self, model: &Model, ranks: usize, batch: usize) -> Result<Planner> {
        planner(model, ranks, StepShape { batch, ..self.shape }, self.sync, self.algorithm)
    }
}

/// The seconds that are not the link's, and those that are.
fn split(Forecast { step, communication, .. }: Forecast) -> [f64; 2] {
    [step.saturating_sub(communication).as_secs_f64().max(1e-12), communication.as_secs_f64()]
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::ops::{Adam, Optimizer};
    use crate::profile::{Phase, RankStep, Recording, Span, analyze};

    /// Of ResNet-18, after a run whose steps had these seconds of data and of compute.
    fn advice(
        figures: Figures,
        [ranks, batch]: [usize; 2],
        [data, compute]: [f64; 2],
    ) -> AnotherRank {
        let shape = StepShape {
            batch,
            accumulate: 1,
            optimizer: Optimizer::adam(Adam::default()).unwrap(),
        };
        let adviser = Adviser {
            figures,
            is_measured: ranks > 1,
            ranks,
            shape,
            sync: None,
            algorithm: Algorithm::Auto,
        };
        let model = Model::open("resnet18").unwrap();
        let plan = adviser.fastest(&model).unwrap();
        let link = adviser
            .planner(&model, ranks, batch)
            .unwrap()
            .forecast(&plan, &adviser.figures)
            .unwrap()
            .communication;
        let [loaded, computed] = [data, data + compute].map(Duration::from_secs_f64);
        let spans = [
            Span::new(Phase::Data, Duration::ZERO..loaded),
            Span::new(Phase::Compute, loaded..computed),
            Span::new(Phase::Communication, computed..computed + link),
        ];
        let (mut recording, step) = (
            Recording::new(ranks).unwrap(),
            RankStep::new(Duration::ZERO..computed + link, &spans),
        );
        (1..=4).for_each(|number| {
            recording.add_step(number, None, &vec![step.clone(); ranks]).unwrap()
        });
        adviser.another_rank(&model, &plan, &analyze(&recording)).unwrap().unwrap()
    }

    fn device(link_bytes_per_second: f64) -> Figures {
        Figures::new(100e9, 20e9).unwrap().with_link_bandwidth(link_bytes_per_second).unwrap()
    }

    #[track_caller]
    fn assert_gives(advice: &AnotherRank, helps: bool, speedup: f64, words: &str) {
        let is_near = (advice.speedup / speedup - 1.0).abs() < 0.03;
        assert!(advice.helps == helps && is_near && advice.verdict.contains(words), "{advice:?}");
    }

    #[test]
    fn work_that_splits_gains_a_ranks_share() {
        let alone = advice(device(20e9), [1, 64], [0.0, 2.0]);
        assert_gives(&alone, true, 2.0, "with --batch 128");
        assert!(
            (1.9..2.0).contains(&alone.speedup_at_same_batch) && alone.verdict.contains("assumes")
        );
        assert_gives(&advice(device(20e9), [4, 256], [0.0, 2.0]), true, 1.25, "5 ranks");
    }

    #[test]
    fn the_measured_step_decides_what_a_link_costs() {
        // Two ranks each send the gradients' 44.7 MB, which takes a second here.
        assert_gives(&advice(device(44.7e6), [1, 64], [0.0, 9.0]), true, 1.8, "--batch 128");
        assert_gives(
            &advice(device(44.7e6), [1, 64], [0.0, 1.0]),
            false,
            1.0,
            "The link would take 50%",
        );
    }

    #[test]
    fn idle_ranks_need_no_company() {
        assert_gives(&advice(device(20e9), [3, 1], [0.0, 0.04]), false, 1.0, "no sample already");
    }

    #[test]
    fn loading_is_shared_out_on_cpus_but_not_beside_gpus() {
        assert_gives(&advice(device(20e9), [1, 64], [9.0, 1.0]), true, 2.0, "its own share");
        assert_gives(
            &advice(device(20e9).with_overlap(true), [1, 64], [9.0, 1.0]),
            false,
            1.0,
            "the same cores",
        );
    }
}
