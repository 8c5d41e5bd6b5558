//! Measuring a group's figures on its real kernels and collectives, with all ranks running.

mod chores;
mod conv;
mod flows;
mod linear;
mod link;
mod watch;

use std::time::Instant;

use serde::{Deserialize, Serialize};

use self::chores::Chores;
use self::flows::Flows;
use self::watch::Watch;
use super::group::Group;
use crate::Result;
use crate::backend::Stream::Compute;
use crate::comm::{Communicator, Reduction};
use crate::nn::Exchange;
use crate::ops::Activation;
use crate::plan::figures::{ConvTimes, LinearTimes};
use crate::plan::link::Link;
use crate::plan::{Curve, Figures};
use crate::sys::usage;
use crate::train::memory::free_per_rank;

/// What a probe may hold: a few times a processor's last cache, or a GPU's.
const MOST_HOST_BYTES: u64 = 128 << 20;
const MOST_GPU_BYTES: u64 = 1 << 30;
/// The elements of each array in a pass.
const PASS_LENS: [usize; 6] = [1 << 12, 1 << 14, 1 << 16, 1 << 18, 1 << 20, 1 << 22];
const PASS_SECONDS: f64 = 0.05;
/// The share of the time that a rank may wait for a core on a machine that counts as idle.
const MOST_QUEUED: f64 = 0.1;

/// Everything that is kept of a measurement.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Measured {
    #[serde(with = "StoredFigures")]
    pub figures: Figures,
    pub chores: Chores,
    /// Whether other programs kept a rank from a core that it could have had to itself.
    pub was_busy: bool,
    /// Whether this run measured them, and did not find them in the cache.
    #[serde(skip)]
    pub is_fresh: bool,
}

/// [`Figures`] is public, so deriving these there would make the cache's layout public too.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Figures")]
struct StoredFigures {
    overlaps: bool,
    are_alike: bool,
    float_bytes: usize,
    call: f64,
    linear: Vec<LinearTimes>,
    convs: Vec<ConvTimes>,
    depthwise: ConvTimes,
    has_winograd: bool,
    pass: Curve,
    link: Link,
}

/// The memory that a probe may take on each rank.
#[derive(Clone, Copy)]
struct Room {
    bytes: usize,
}

/// Every rank calls this, and all get the same.
pub(super) fn measure<B: Exchange>(
    backend: &mut B,
    comm: &mut Communicator,
    group: &Group,
) -> Result<Measured> {
    let room = Room::find(backend, comm)?;
    let (start, queued) = (Instant::now(), usage::time_queued());
    let watch = &mut Watch::new(backend, comm)?;
    let call = linear::call(watch)?;
    // A model's whole time may rest on one of these short probes, so they run twice, far apart.
    let convs = conv::plain(watch, room, call)?;
    let figures = Figures {
        call,
        depthwise: conv::depthwise(watch, room, call)?,
        has_winograd: conv::has_winograd(watch),
        linear: linear::measure(watch, room, call)?,
        pass: passes(watch, room, call)?,
        link: link::measure(watch, room, group.fabric)?,
        convs: conv::faster(convs, conv::plain(watch, room, call)?),
        ..assumed::<B>(group)?
    };
    let queued = usage::time_queued().saturating_sub(queued).div_duration_f64(start.elapsed());
    let was_busy = watch.slowest(queued)? > MOST_QUEUED && !group.overfills_cores;
    let chores = Chores::measure(watch, group.fills_cores, call)?;
    Ok(Measured { figures, chores, was_busy, is_fresh: true })
}

/// Figures with the right traits and a common core's speeds, for a plan whose choices are made.
/// They give its bytes and its memory, and put its leaner ones in order.
pub(super) fn assumed<B: Exchange>(group: &Group) -> Result<Figures> {
    Ok(Figures {
        overlaps: B::LEAD > 0,
        are_alike: group.are_alike,
        float_bytes: size_of::<B::Float>(),
        link: link::assumed(group.fabric),
        ..Figures::new(100e9, 20e9)?
    })
}

fn passes<B: Exchange>(watch: &mut Watch<'_, B>, room: Room, call: f64) -> Result<Curve> {
    let mut flows = None;
    let rungs = watch.climb(PASS_SECONDS, room.fitting(&PASS_LENS, 4), |watch, len| {
        let Flows { x, y, dy, dx, .. } = Flows::reserve(&mut flows, watch, [len; 2])?;
        watch.start()?;
        watch.lap(Compute, |it, _| {
            it.activation_forward(Activation::Relu, B::view(x, 0..len), B::view_mut(y, 0..len))?;
            it.activation_forward(Activation::Relu, B::view(dy, 0..len), B::view_mut(dx, 0..len))
        })
    })?;
    let each = |len: f64, seconds: f64| [len, net(seconds / 2.0, call) / len];
    Ok(rungs.iter().map(|rung| each(rung.size as f64, rung.laps[0])).collect())
}

/// A lap's seconds beyond a part that is counted elsewhere. Noise may not take them to nothing.
fn net(seconds: f64, fixed: f64) -> f64 {
    (seconds - fixed).max(seconds / 10.0).max(1e-9)
}

impl Room {
    /// Half of what is free at most, since the probes have activations and a workspace too.
    fn find<B: Exchange>(backend: &B, comm: &mut Communicator) -> Result<Self> {
        let mut bytes = [match backend.own_memory()? {
            // Ranks may share a GPU.
            Some(free) => (free / 2 / comm.local_size() as u64).min(MOST_GPU_BYTES),
            None => {
                // A rank also maps the gradients of its host's others.
                let mapped = 1 + comm.local_size() as u64 / 4;
                (free_per_rank(comm, 0)? / 2 / mapped).min(MOST_HOST_BYTES)
            }
        }];
        comm.all_reduce(&mut bytes, Reduction::Min)?;
        Ok(Self { bytes: bytes[0] as usize })
    }

    /// The first two of the rising `sizes`, and any more that fit at `each` elements for a unit.
    fn fitting(self, sizes: &[usize], each: usize) -> &[usize] {
        let fitting = sizes.partition_point(|size| size * each * size_of::<f32>() <= self.bytes);
        &sizes[..fitting.max(2)]
    }
}
