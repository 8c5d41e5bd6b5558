//! Runs a job on a back end, and decides whether the result is right.

use super::TileSize;
use super::job::{Call, Expected, Job, Tensor, is_narrow, stored};
use super::linear_update::with_last_dx_rows;
use super::memory::{Block, Room};
use crate::{Error, ErrorKind, Result};

/// A back end, seen from the host.
pub(super) trait Machine {
    /// For the calls that follow.
    fn fix_tiles(&mut self, _size: Option<TileSize>) {}

    /// Makes a call on copies of the whole allocations, and brings those of its outputs back.
    fn run(
        &mut self,
        call: &Call,
        inputs: &[Block],
        outputs: &mut [Block],
        room: Room,
    ) -> Result<()>;

    /// As [`Cpu::set_winograd`](crate::Cpu::set_winograd), for a back end that has the method.
    fn allow_winograd(&mut self, _allowed: bool) {}
}

/// What is done with a case's jobs.
#[derive(Clone, Copy, Debug)]
pub enum Trial {
    /// Runs on aligned tensors.
    Aligned,
    /// Runs with each tensor in turn one element off alignment, and then with all of them half a
    /// 16-byte access off. A launcher that overlooks any one address fails.
    Unaligned,
    /// Takes an element from each tensor in turn, and expects a refusal.
    Short,
    /// Runs a fused update as each of several ranks might, and requires the same parameters.
    Replicas,
}

impl Trial {
    /// The largest error, as a share of its bound.
    pub(super) fn run(self, machine: &mut dyn Machine, job: &Job) -> Result<f64> {
        let tensors = job.inputs.iter().chain(&job.outputs).enumerate();
        let mut tensors = tensors.filter(|(_, tensor)| !tensor.values.is_empty());
        let result = match self {
            Self::Aligned => twice(machine, job, |_| 0),
            Self::Unaligned => twice(machine, job, |_| 8).and_then(|first| {
                tensors.try_fold(first, |worst, (odd, tensor)| {
                    let offset = |index| if index == odd { tensor.dtype.size() } else { 0 };
                    let share = once(machine, job, offset, Room::Guarded).map(|(_, share)| share);
                    let place = format!("with {} unaligned", tensor.name);
                    Ok(worst.max(share.map_err(|error| error.at(place))?))
                })
            }),
            Self::Replicas => replicas(machine, job),
            Self::Short => tensors.try_for_each(|(at, _)| refused(machine, job, at)).map(|()| 0.0),
        };
        result.map_err(|error| error.at(job.call.name()))
    }
}

/// The inputs and outputs, each at `offset(index)` bytes.
fn place(job: &Job, offset: impl Fn(usize) -> usize, room: Room) -> (Vec<Block>, Vec<Block>) {
    let tensors = job.inputs.iter().chain(&job.outputs).enumerate();
    let mut inputs: Vec<_> =
        tensors.map(|(index, tensor)| Block::new(tensor, offset(index), room)).collect();
    let outputs = inputs.split_off(job.inputs.len());
    (inputs, outputs)
}

/// Runs in each kind of room, and requires the same bits.
fn twice(machine: &mut dyn Machine, job: &Job, offset: fn(usize) -> usize) -> Result<f64> {
    let (first, share) = once(machine, job, offset, Room::Guarded)?;
    let (second, _) = once(machine, job, offset, Room::Tight)?;
    same_bits(&job.outputs, [&first, &second], "between runs").map(|()| share)
}

/// Neither alignment nor the rows of `dx` may change a bit of any other output.
fn replicas(machine: &mut dyn Machine, job: &Job) -> Result<f64> {
    let (first, share) = once(machine, job, |_| 0, Room::Guarded)?;
    let parameters = &job.outputs[..job.outputs.len() - 1];
    for (odd, tensor) in job.inputs.iter().chain(&job.outputs).enumerate() {
        let offset = |index| if index == odd { tensor.dtype.size() } else { 0 };
        let (other, _) = once(machine, job, offset, Room::Guarded)?;
        same_bits(parameters, [&first, &other], &format!("with {} unaligned", tensor.name))?;
    }
    for rows in [0, 1] {
        let (other, _) = once(machine, &with_last_dx_rows(job, rows), |_| 0, Room::Tight)?;
        same_bits(parameters, [&first, &other], "with other rows of dx")?;
    }
    Ok(share)
}

fn same_bits(tensors: &[Tensor], [first, second]: [&[Block]; 2], when: &str) -> Result<()> {
    let mut pairs = tensors.iter().zip(first.iter().zip(second));
    match pairs.find(|(_, (first, second))| first.get::<u8>() != second.get::<u8>()) {
        Some((tensor, _)) => Err(Error::runtime(format!("{} differs {when}", tensor.name))),
        None => Ok(()),
    }
}

fn once(
    machine: &mut dyn Machine,
    job: &Job,
    offset: impl Fn(usize) -> usize,
    room: Room,
) -> Result<(Vec<Block>, f64)> {
    let (inputs, mut outputs) = place(job, offset, room);
    machine.run(&job.call, &inputs, &mut outputs, room)?;
    let mut worst = 0.0_f64;
    for ((tensor, block), expected) in job.outputs.iter().zip(&outputs).zip(&job.expected) {
        if let Some(index) = block.broken_sentinel() {
            let (name, len) = (tensor.name, tensor.values.len());
            return Err(Error::runtime(format!(
                "wrote {name}[{index}], outside its {len} elements"
            )));
        }
        worst = worst.max(compare(tensor, &block.values(), expected)?);
    }
    Ok((outputs, worst))
}

/// A value is right if rounding something within its bound could give it. So a 16-bit result gets
/// no tolerance of its own: unless it is near a tie, just one value passes.
fn compare(tensor: &Tensor, actual: &[f32], expected: &Expected) -> Result<f64> {
    let Tensor { name, dtype, .. } = *tensor;
    let is_right = |at: usize| {
        let (actual, value, bound) = (actual[at], expected.values[at], expected.bounds[at]);
        actual == stored(dtype, value)
            || (actual.is_nan() && value.is_nan())
            || (stored(dtype, value - bound)..=stored(dtype, value + bound)).contains(&actual)
    };
    let mut wrong = (0..actual.len()).filter(|&at| !is_right(at));
    if let Some(at) = wrong.next() {
        return Err(Error::runtime(format!(
            "{name}[{at}] is {:?}, not {:?} ± {:.1e}; {} of its {} elements are wrong",
            actual[at],
            expected.values[at],
            expected.bounds[at],
            1 + wrong.count(),
            actual.len()
        )));
    }
    let share = |at: usize| f64::from((actual[at] - expected.values[at]) / expected.bounds[at]);
    let shares = (0..actual.len()).map(share).filter(|share| share.is_finite());
    Ok(if is_narrow(dtype) { 0.0 } else { shares.map(f64::abs).fold(0.0, f64::max) })
}

/// The call must be refused when tensor number `short` lacks an element.
fn refused(machine: &mut dyn Machine, job: &Job, short: usize) -> Result<()> {
    let mut job = job.clone();
    let mut name = "";
    if let Some(tensor) = job.inputs.iter_mut().chain(&mut job.outputs).nth(short) {
        tensor.values.pop();
        name = tensor.name;
    }
    let (inputs, mut outputs) = place(&job, |_| 0, Room::Guarded);
    let before = outputs.clone();
    let fault = match machine.run(&job.call, &inputs, &mut outputs, Room::Guarded) {
        Err(error) if error.kind() != ErrorKind::Input => return Err(error),
        Err(_) if outputs == before => return Ok(()),
        Err(_) => "was refused only after an output had changed",
        Ok(()) => "was not refused",
    };
    Err(Error::runtime(format!("{name} with an element too few {fault}")))
}
