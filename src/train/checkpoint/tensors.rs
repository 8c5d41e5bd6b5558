//! Weights and state between the ranks and rank 0's file, a piece at a time. The file has them in
//! PyTorch's names and layouts, whatever the plan: every tensor, and then each moment of them.

use std::ops::Range;
use std::path::Path;

use super::file::{CHECKSUM_TENSOR, Writer};
use super::record::Record;
use crate::comm::Communicator;
use crate::data::TensorFile;
use crate::error::ensure;
use crate::nn::{Blueprint, Exchange, Piece, Rank, Tensor};
use crate::train::gather::{Joiner, concatenate};
use crate::train::step::Trainer;
use crate::{Error, Result};

/// The keys of PyTorch's optimizers for their state, by how many they have.
const MOMENTS: [&[&str]; 3] = [&[], &["momentum_buffer"], &["exp_avg", "exp_avg_sq"]];

/// Whether a checkpoint has this tensor beside those of the model.
pub(super) fn is_extra(name: &str) -> bool {
    let is_moment = |(_, key)| MOMENTS.iter().any(|keys| keys.contains(&key));
    name == CHECKSUM_TENSOR || name.rsplit_once('.').is_some_and(is_moment)
}

/// The f32 tensors of a file, in its order, each with the model's tensor that it belongs to.
fn listing(blueprint: &Blueprint, moments: usize) -> impl Iterator<Item = (String, &Tensor)> {
    let weights = blueprint.tensors.iter().map(|tensor| (tensor.name.clone(), tensor));
    let state = MOMENTS[moments]
        .iter()
        .flat_map(move |key| trained(blueprint).map(move |it| (moment_name(it, key), it)));
    weights.chain(state)
}

fn trained(blueprint: &Blueprint) -> impl Iterator<Item = &Tensor> {
    blueprint.tensors.iter().filter(|tensor| tensor.is_trained())
}

fn moment_name(tensor: &Tensor, key: &str) -> String {
    format!("{}.{key}", tensor.name)
}

/// Every rank calls this. The others keep pace with rank 0, so that a slow disk is no timeout.
pub(super) fn write<B: Exchange>(
    Rank { backend, comm, .. }: &mut Rank<'_, B>,
    Trainer { network, learner, .. }: &Trainer<'_, B>,
    path: &Path,
    metadata: (&Record, Option<&[String]>),
) -> Result<()> {
    let blueprint = network.blueprint;
    let counters = blueprint.counters.iter().map(String::as_str);
    let counters: Vec<_> = counters.zip(network.batches_tracked().iter().copied()).collect();
    let tensors = listing(blueprint, learner.moments()).map(|(name, it)| (name, &it.shape[..]));
    let create = || Writer::create(path, metadata, &counters, tensors);
    let (mut writer, mut joiner) =
        ((comm.rank() == 0).then(create).transpose()?, Joiner::default());
    let mut put = |comm: &mut Communicator, tensor: &Tensor, piece: &Piece, held: &[f32]| {
        let whole = joiner.join(comm, tensor, piece, held)?;
        writer.as_mut().map_or(Ok(()), |writer| writer.write(whole))
    };
    network.read_weights(backend, |tensor, piece, held| put(comm, tensor, piece, held))?;
    for moment in 0..learner.moments() {
        for tensor in trained(blueprint) {
            for piece in tensor.pieces() {
                let pool = |own: &[f32], all: &mut Vec<f32>| concatenate(comm, own, all);
                let held =
                    learner.read_moment(backend, blueprint, (tensor, &piece, moment), pool)?;
                put(comm, tensor, &piece, &held)?;
            }
        }
    }
    writer.map_or(Ok(()), Writer::finish)
}

/// Every rank calls this, and rank 0 has the `file`, so the others need no disk in common with it.
pub(super) fn read<B: Exchange>(
    Rank { backend, comm, .. }: &mut Rank<'_, B>,
    Trainer { network, learner, .. }: &mut Trainer<'_, B>,
    path: &Path,
    file: Option<&TensorFile>,
) -> Result<()> {
    let (blueprint, moments) = (network.blueprint, learner.moments());
    let (mut own, mut counts) = (Vec::new(), Vec::new());
    if let Some(file) = file {
        for (name, Tensor { shape, .. }) in listing(blueprint, moments) {
            ensure!(
                file.shape(&name) == Some(shape),
                "{}: it lacks a tensor {name:?} of shape {shape:?}; another program wrote it, so \
                 move it away",
                path.display()
            );
        }
        own = blueprint.counters.iter().map(|it| file.read_count(it)).collect::<Result<_>>()?;
    }
    concatenate(comm, &own, &mut counts)?;
    network.set_batches_tracked(&counts);

    let pieces = listing(blueprint, moments)
        .flat_map(|(name, tensor)| tensor.pieces().map(move |piece| (name.clone(), piece.all)));
    let mut feed = Feed { comm, file, pieces, current: Default::default(), values: Vec::new() };
    network.write_weights(backend, |tensor, first, out| feed.read(&tensor.name, first, out))?;
    for (moment, key) in MOMENTS[moments].iter().enumerate() {
        learner.write_moment(backend, blueprint, moment, |tensor, first, out| {
            feed.read(&moment_name(tensor, key), first, out)
        })?;
    }
    // A rank that holds nothing of the last pieces must still be there when they are sent.
    while feed.advance()? {}
    Ok(())
}

/// A file's pieces, which rank 0 sends to all. Each rank takes them all in order, as it comes to need
/// a later one.
struct Feed<'a, P> {
    comm: &'a mut Communicator,
    file: Option<&'a TensorFile>,
    pieces: P,
    current: (String, Range<usize>),
    values: Vec<f32>,
}

impl<P: Iterator<Item = (String, Range<usize>)>> Feed<'_, P> {
    /// Fills `out` from a tensor's element `first` on, which must all be in one piece.
    fn read(&mut self, name: &str, first: usize, out: &mut [f32]) -> Result<()> {
        while self.current.0 != name || !self.current.1.contains(&first) {
            if !self.advance()? {
                return Err(Error::runtime(format!("tensor {name:?} was loaded out of order")));
            }
        }
        out.copy_from_slice(&self.values[first - self.current.1.start..][..out.len()]);
        Ok(())
    }

    /// False once there is no further piece.
    fn advance(&mut self) -> Result<bool> {
        let Some((name, range)) = self.pieces.next() else { return Ok(false) };
        let mut own = Vec::new();
        if let Some(file) = self.file {
            own.resize(range.len(), 0.0);
            file.read_f32(&name, range.start, &mut own)?;
        }
        concatenate(self.comm, &own, &mut self.values)?;
        self.current = (name, range);
        Ok(true)
    }
}
