//! What the trainer tells the caller while it runs.

use std::ffi::{c_char, c_void};
use std::sync::atomic::{AtomicBool, Ordering};

use gradwire::train::Event;
use gradwire::{Error, ErrorKind, Result};

use crate::call::c_string;

/// A `GW_EVENT_*`. Later versions may add kinds, which a caller should pass over.
pub type gw_event_kind = i32;
/// Something to know that does not stop the run, in `text`.
pub const GW_EVENT_WARNING: gw_event_kind = 0;
/// Work begins. `step` is the last one to come, `samples` are the data's, and `text` names the kernels.
pub const GW_EVENT_START: gw_event_kind = 1;
/// A training step ended: `step`, `samples`, `loss`, `lr` and `seconds`.
pub const GW_EVENT_STEP: gw_event_kind = 2;
/// The evaluation set was scored: `step`, `loss`, and `accuracy` if the targets are classes.
pub const GW_EVENT_EVALUATION: gw_event_kind = 3;
/// So many `samples` have been predicted so far.
pub const GW_EVENT_PREDICTED: gw_event_kind = 4;
/// A checkpoint is safe at the path in `text`: `step` and `seconds`.
pub const GW_EVENT_CHECKPOINT: gw_event_kind = 5;
/// The weights of the best evaluation so far are safe at the path in `text`: `step` and `seconds`.
pub const GW_EVENT_BEST: gw_event_kind = 6;

/// An observer's reply: go on.
pub const GW_CONTINUE: i32 = 0;
/// An observer's reply: all ranks end training after the same step, and write a checkpoint if they have a
/// folder for one. A prediction or a plan goes on.
pub const GW_STOP: i32 = 1;
/// An observer's reply, as is any other number: fail the run on all ranks.
#[allow(dead_code)]
pub const GW_FAIL: i32 = 2;

/// Its kind says which fields count. The others are 0, NaN or "".
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_event {
    /// `sizeof(gw_event)` in the library. A later one's may be larger.
    pub size: usize,
    /// Which.
    pub kind: gw_event_kind,
    /// Counted from 1.
    pub step: u64,
    /// Over all ranks.
    pub samples: usize,
    /// The mean over the batch or the set.
    pub loss: f64,
    /// From 0 to 1.
    pub accuracy: f64,
    /// The step's learning rate.
    pub lr: f64,
    /// What it took.
    pub seconds: f64,
    /// It lasts until the observer returns.
    pub text: *const c_char,
}

/// Hears of each event, on the thread of the call, and gives a reply. It must not throw or `longjmp`.
pub type gw_observer =
    Option<unsafe extern "C" fn(context: *mut c_void, event: *const gw_event) -> i32>;

/// An observer and its context.
#[derive(Clone, Copy, Default)]
pub(crate) struct Listener(pub gw_observer, pub *mut c_void);

// SAFETY: the header says that the observer runs on the thread of the call, whichever that is.
unsafe impl Send for Listener {}

impl Listener {
    pub fn tell(self, event: Event<'_>, stop: &AtomicBool) -> Result<()> {
        let (Some(observer), Some((event, text))) = (self.0, convert(event)) else { return Ok(()) };
        let text = c_string(&text);
        // SAFETY: the caller gave this function and its context together.
        match unsafe { observer(self.1, &gw_event { text: text.as_ptr(), ..event }) } {
            GW_CONTINUE => {}
            GW_STOP => stop.store(true, Ordering::Relaxed),
            reply => {
                let message = format!("the observer failed the run, with the reply {reply}");
                return Err(Error::new(ErrorKind::Runtime, message));
            }
        }
        Ok(())
    }
}

/// The event without its text, and the text.
fn convert(event: Event<'_>) -> Option<(gw_event, String)> {
    let of = |kind| gw_event {
        size: size_of::<gw_event>(),
        kind,
        step: 0,
        samples: 0,
        loss: f64::NAN,
        accuracy: f64::NAN,
        lr: f64::NAN,
        seconds: f64::NAN,
        text: std::ptr::null(),
    };
    let saved = |kind, it: gradwire::train::Saved<'_>| {
        let event = gw_event { step: it.step, seconds: it.time.as_secs_f64(), ..of(kind) };
        (event, it.path.display().to_string())
    };
    Some(match event {
        Event::Warning(text) => (of(GW_EVENT_WARNING), text.to_owned()),
        Event::Start(it) => (
            gw_event { step: it.steps, samples: it.samples, ..of(GW_EVENT_START) },
            it.kernels.clone(),
        ),
        Event::Step(it) => {
            let (step, samples, loss, lr) = (it.step, it.samples, it.loss, it.lr);
            let seconds = it.time.as_secs_f64();
            (gw_event { step, samples, loss, lr, seconds, ..of(GW_EVENT_STEP) }, String::new())
        }
        Event::Evaluation(it) => {
            let (step, loss, accuracy) = (it.step, it.loss, it.accuracy.unwrap_or(f64::NAN));
            (gw_event { step, loss, accuracy, ..of(GW_EVENT_EVALUATION) }, String::new())
        }
        Event::Predicted(samples) => {
            (gw_event { samples, ..of(GW_EVENT_PREDICTED) }, String::new())
        }
        Event::Checkpoint(it) => saved(GW_EVENT_CHECKPOINT, it),
        Event::Best(it) => saved(GW_EVENT_BEST, it),
        _ => return None,
    })
}
