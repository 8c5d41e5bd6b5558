//! Training, predicting and planning a model file.

use std::ffi::{c_char, c_void};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use gradwire::Result;
use gradwire::comm::Communicator;
use gradwire::nn::Model;
use gradwire::plan::LayerPlan;
use gradwire::profile::Analysis;
use gradwire::train;

use crate::call::Call;
use crate::comm::gw_comm;
use crate::event::{Listener, gw_observer};
use crate::finding::{self, gw_analysis, gw_finding};
use crate::handle::{self, State};
use crate::options::Options;
use crate::planner::{forecast_of, gw_forecast, gw_layer_plan, tell_layer};
use crate::status::{gw_bool, gw_status, refusal};

/// A model and options, for what the command `gradwire` does. Each rank has its own.
#[derive(Default)]
pub struct gw_trainer {
    model: Option<Model>,
    options: Options,
    listener: Listener,
    plan: Vec<LayerPlan>,
    analysis: Option<Analysis>,
}

/// How a run of training went.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_summary {
    /// `sizeof(gw_summary)`, which the caller sets.
    pub size: usize,
    /// The updates made, those before a checkpoint included.
    pub steps: u64,
    /// Over all ranks.
    pub samples_per_second: f64,
    /// What peers took from the busiest rank.
    pub sent_bytes_per_step: u64,
    /// The most memory that any rank's process had resident.
    pub peak_resident_bytes: u64,
    /// The last evaluation's, or NaN.
    pub evaluation_loss: f64,
    /// The last evaluation's, or NaN.
    pub evaluation_accuracy: f64,
    /// Whether `GW_STOP` ended it before its time.
    pub is_stopped: gw_bool,
    /// The layers that have parameters, and so a `gw_layer_plan`.
    pub layers: usize,
    /// Whether one more rank would help, and why. It is "" if the run was too short to tell.
    pub verdict: *const c_char,
}

size_tagged!(gw_summary);

impl State for gw_trainer {
    const TAG: u64 = u64::from_le_bytes(*b"gw_train");
}

impl gw_trainer {
    fn model(&self) -> Result<Model> {
        let cure = "call gw_trainer_open_model or gw_trainer_parse_model first";
        self.model.clone().ok_or_else(|| refusal(format!("the trainer has no model; {cure}")))
    }
}

/// Runs `body` on the caller's group, or on a group of one for null.
fn in_group(
    call: &Call,
    comm: *mut gw_comm,
    body: impl FnOnce(&mut Communicator) -> Result<()>,
) -> Result<()> {
    match comm.is_null() {
        true => body(&mut Communicator::single()),
        false => call.borrow("comm", comm, |comm| comm.collective(body)),
    }
}

/// Makes a handle. It is never null.
#[unsafe(no_mangle)]
pub extern "C" fn gw_trainer_new() -> *mut gw_trainer {
    handle::new()
}

/// Frees a handle, or does nothing for null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_trainer_free(trainer: *mut gw_trainer) -> gw_status {
    // SAFETY: the header's rules.
    unsafe { handle::free(trainer) }
}

/// Why the handle's last call failed, or "" if it did not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_trainer_error(trainer: *const gw_trainer) -> *const c_char {
    // SAFETY: the header's rules.
    unsafe { handle::message(trainer) }
}

/// Takes the built-in model of this name, or else the model file at this path.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_trainer_open_model(
    trainer: *mut gw_trainer,
    name_or_path: *const c_char,
) -> gw_status {
    enter!(trainer, |trainer, call| {
        trainer.model = Some(Model::open(call.path("name_or_path", name_or_path)?)?);
        Ok(())
    })
}

/// Takes the text of a model file. Errors name `origin` as the file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_trainer_parse_model(
    trainer: *mut gw_trainer,
    text: *const c_char,
    origin: *const c_char,
) -> gw_status {
    enter!(trainer, |trainer, call| {
        trainer.model =
            Some(Model::parse(&call.text("text", text)?, &call.text("origin", origin)?)?);
        Ok(())
    })
}

/// Sets the option that the command's flag `name` sets, or clears it for a null `value`. Numbers are read
/// in no locale, and switches are "true" or "false". The device is "cpu" unless it is set.
///
/// - Files: data, eval, init, save, save-best, checkpoint, checkpoint-every, resume, plan, profile, out
/// - The run: steps, epochs, batch, accumulate, seed, no-shuffle, sync, threads, device, dtype
/// - The optimizer: optimizer, lr, betas, eps, momentum, weight-decay, schedule, warmup
/// - Only for a plan: ranks, link-bandwidth (bytes a second), link-latency (seconds), measure
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_trainer_set(
    trainer: *mut gw_trainer,
    name: *const c_char,
    value: *const c_char,
) -> gw_status {
    enter!(trainer, |trainer, call| {
        let value = (!value.is_null()).then(|| call.path("value", value)).transpose()?;
        trainer.options.set(&call.text("name", name)?, value.as_deref())
    })
}

/// Tells `observer` of later runs' events, with `context` as it is given. Null tells nobody.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_trainer_observe(
    trainer: *mut gw_trainer,
    observer: gw_observer,
    context: *mut c_void,
) -> gw_status {
    enter!(trainer, |trainer, _| {
        trainer.listener = Listener(observer, context);
        Ok(())
    })
}

/// Trains the model, and fills in `summary`. Every rank of `comm` calls it, and null is a group of one.
/// Rank 0 writes the files. A rank that fails, fails the group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_trainer_train(
    trainer: *mut gw_trainer,
    comm: *mut gw_comm,
    summary: *mut gw_summary,
) -> gw_status {
    enter!(trainer, |trainer, call| in_group(call, comm, |comm| {
        let (summary, model) = (call.reply("summary", summary)?, trainer.model()?);
        trainer.options.check_ranks(comm.size())?;
        let (mut options, stop) = (trainer.options.train.clone(), Arc::new(AtomicBool::new(false)));
        options.stop = Some(Arc::clone(&stop));
        (trainer.plan, trainer.analysis) = (Vec::new(), None);
        let it = train::train(&model, &options, comm, |event| trainer.listener.tell(event, &stop))?;
        summary.set(gw_summary {
            size: size_of::<gw_summary>(),
            steps: it.steps,
            samples_per_second: it.samples_per_second,
            sent_bytes_per_step: it.sent_bytes_per_step,
            peak_resident_bytes: it.peak_resident_bytes,
            evaluation_loss: it.evaluation.map_or(f64::NAN, |it| it.loss),
            evaluation_accuracy: it.evaluation.and_then(|it| it.accuracy).unwrap_or(f64::NAN),
            is_stopped: it.is_stopped.into(),
            layers: it.plan.len(),
            verdict: call.lend(it.another_rank.as_ref().map_or("", |it| &it.verdict)),
        });
        (trainer.plan, trainer.analysis) = (it.plan, Some(it.analysis));
        Ok(())
    }))
}

/// Runs the model with the weights `init` over `data`, writes the results to `out`, and sets the number of
/// `samples`. `comm` is as for training.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_trainer_predict(
    trainer: *mut gw_trainer,
    comm: *mut gw_comm,
    samples: *mut usize,
) -> gw_status {
    enter!(trainer, |trainer, call| in_group(call, comm, |comm| {
        let (samples, model) = (call.out("samples", samples)?, trainer.model()?);
        trainer.options.check_ranks(comm.size())?;
        let observe =
            |event: train::Event<'_>| trainer.listener.tell(event, &AtomicBool::new(false));
        samples.set(
            train::predict(&model, &trainer.options.for_prediction()?, comm, observe)?.samples,
        );
        Ok(())
    }))
}

/// Plans a run of the model on any number of ranks, and fills in `forecast`. The ranks of `comm` measure
/// the machine, unless its figures are cached. It writes the plan to `out`, if that is set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_trainer_plan(
    trainer: *mut gw_trainer,
    comm: *mut gw_comm,
    forecast: *mut gw_forecast,
) -> gw_status {
    enter!(trainer, |trainer, call| in_group(call, comm, |comm| {
        let (forecast, model) = (call.reply("forecast", forecast)?, trainer.model()?);
        let observe =
            |event: train::Event<'_>| trainer.listener.tell(event, &AtomicBool::new(false));
        let it = train::plan(&model, &trainer.options.for_plan(), comm, observe)?;
        trainer.plan = it.plan.layers().to_vec();
        forecast.set(forecast_of(&it.planned, &it.plain, trainer.plan.len()));
        Ok(())
    }))
}

/// Fills in one layer of the last plan or run of training, counted from 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_trainer_layer(
    trainer: *mut gw_trainer,
    index: usize,
    layer: *mut gw_layer_plan,
) -> gw_status {
    enter!(trainer, |trainer, call| tell_layer(call, &trainer.plan, index, layer))
}

/// Fills in where the time of the last run of training went.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_trainer_analysis(
    trainer: *mut gw_trainer,
    analysis: *mut gw_analysis,
) -> gw_status {
    enter!(trainer, |trainer, call| {
        let (to, last) = (call.reply("analysis", analysis)?, trainer.analysis.as_ref());
        to.set(finding::analysis_of(last.ok_or_else(|| refusal("no run has ended; train first"))?));
        Ok(())
    })
}

/// Fills in one finding of the last run of training, counted from 0, which is the largest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_trainer_finding(
    trainer: *mut gw_trainer,
    index: usize,
    finding: *mut gw_finding,
) -> gw_status {
    enter!(trainer, |trainer, call| {
        let findings = trainer.analysis.as_ref().map_or(&[][..], |it| &it.findings);
        finding::tell(call, findings, index, finding)
    })
}
