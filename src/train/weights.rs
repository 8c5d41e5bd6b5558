//! Weights files: safetensors in PyTorch's names and layouts.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::checkpoint;
use super::gather::Joiner;
use super::options::while_running;
use super::terms::Terms;
use crate::comm::gather;
use crate::data::{TensorFile, TensorWriter};
use crate::error::ensure;
use crate::nn::{Blueprint, Exchange, Learner, Model, Network, Piece, Rank, Role, Tensor};
use crate::{Error, Result};

/// The metadata that holds the class names, by number, as a JSON list.
const CLASSES_KEY: &str = "classes";

/// A file that has exactly a model's tensors. It may lack batch norm's counts, as old files do.
pub(super) struct WeightsFile {
    path: PathBuf,
    file: TensorFile,
}

/// The names that a file of weights gives its classes.
pub(super) fn class_names(file: &TensorFile) -> Option<Vec<String>> {
    serde_json::from_str(file.metadata(CLASSES_KEY)?).ok()
}

impl WeightsFile {
    pub fn open(path: &Path, model: &Model, blueprint: &Blueprint) -> Result<Self> {
        let names = blueprint.tensors.iter().map(|it| &it.name).chain(&blueprint.counters);
        let wanted: BTreeSet<&str> = names.map(String::as_str).collect();
        let is_extra = checkpoint::extras_of(path)?;
        let mut file = TensorFile::open(path)?;
        file.unwrap_names(|name| wanted.contains(name));

        let mut faults = Vec::new();
        let missing = blueprint.tensors.iter().map(|it| it.name.as_str());
        faults.extend(listing("it lacks", missing.filter(|name| file.shape(name).is_none())));
        faults.extend(listing(
            "the model has no",
            file.names().filter(|name| !wanted.contains(name) && !is_extra(name)),
        ));
        faults.extend(blueprint.tensors.iter().find_map(|Tensor { name, shape, .. }| {
            let saved = file.shape(name).filter(|saved| saved != shape)?;
            Some(format!("its {name:?} is {saved:?}, but the model's is {shape:?}"))
        }));
        ensure!(
            faults.is_empty(),
            "{}: these are not weights of {}: {}; give the --model that they were saved from",
            path.display(),
            model.origin,
            faults.join(", and ")
        );
        Ok(Self { path: path.to_owned(), file })
    }

    pub fn class_names(&self) -> Option<Vec<String>> {
        class_names(&self.file)
    }

    /// Every rank calls this, and must find the same weights in its own file.
    pub fn load<B: Exchange>(
        &self,
        rank: &mut Rank<'_, B>,
        network: &mut Network<'_, B>,
    ) -> Result<()> {
        let checksum = self.checksum(&network.blueprint.tensors)?;
        let count =
            |name: &String| self.file.shape(name).map_or(Ok(0), |_| self.file.read_count(name));
        let counts = network.blueprint.counters.iter().map(count).collect::<Result<Vec<_>>>()?;
        network.set_batches_tracked(&counts);
        let mut terms = Terms::default();
        terms.add("the checksum of the --init weights", format_args!("{checksum:08x}"));
        terms.agree(rank.comm)?;
        network.write_weights(&mut rank.backend, |tensor, first, values| {
            self.file.read_f32(&tensor.name, first, values)
        })
    }

    /// Of the whole tensors, though a rank may hold only slices. It refuses any that is not finite.
    fn checksum(&self, tensors: &[Tensor]) -> Result<u32> {
        let (mut checksum, mut values) = (flate2::Crc::new(), Vec::new());
        for tensor in tensors {
            for Piece { all, .. } in tensor.pieces() {
                values.resize(all.len(), 0.0);
                self.file.read_f32(&tensor.name, all.start, &mut values)?;
                checksum.update(bytemuck::cast_slice(&values));
                ensure!(
                    all_finite(&values),
                    "{}: tensor {:?} holds a value that is not a finite f32; use weights from \
                     before their run diverged",
                    self.path.display(),
                    tensor.name
                );
                ensure!(
                    tensor.role != Role::RunningVariance || values.iter().all(|&it| it >= 0.0),
                    "{}: tensor {:?} holds a variance below 0; save the weights again",
                    self.path.display(),
                    tensor.name
                );
            }
        }
        Ok(checksum.sum())
    }
}

/// `lead` and the first few names, if there are any.
fn listing<'a>(lead: &str, mut names: impl Iterator<Item = &'a str>) -> Option<String> {
    let first: Vec<String> = names.by_ref().take(2).map(|name| format!("{name:?}")).collect();
    match (first.len(), names.count()) {
        (0, _) => None,
        (_, 0) => Some(format!("{lead} {}", first.join(" or "))),
        (_, more) => Some(format!("{lead} {} or {more} more", first.join(", "))),
    }
}

/// Makes sure, on every rank, that weights and state are finite and that all replicas are the same.
pub(super) fn check_replicas<B: Exchange>(
    rank: &mut Rank<'_, B>,
    network: &Network<'_, B>,
    learner: &Learner<B>,
) -> Result<()> {
    let check = |what: &str, tensor: &Tensor, values: &[f32]| match all_finite(values) {
        true => Ok(()),
        false => Err(Error::runtime(format!(
            "{what} {:?} is not finite after the last step, so nothing was saved; lower --lr, or \
             scale the data",
            tensor.name
        ))),
    };
    let mut checksum = flate2::Crc::new();
    network.read_weights(&mut rank.backend, |tensor, _, values| {
        if tensor.is_whole() {
            checksum.update(bytemuck::cast_slice(values));
        }
        check("tensor", tensor, values)
    })?;
    learner.read_state(&mut rank.backend, network.blueprint, |tensor, values| {
        check("the optimizer's state for", tensor, values)
    })?;

    let checksums = gather(rank.comm, checksum.sum())?;
    match checksums.iter().position(|&other| other != checksums[0]) {
        None => Ok(()),
        Some(other) => Err(Error::runtime(format!(
            "rank {other}'s weights differ from rank 0's, so nothing was saved; check each \
             device and link with `gradwire doctor`"
        ))),
    }
}

/// Rank 0 writes. The others keep pace piece by piece, so that a slow disk is no timeout, and send
/// their slices of each.
pub(super) fn save<B: Exchange>(
    Rank { backend, comm, .. }: &mut Rank<'_, B>,
    network: &Network<'_, B>,
    path: &Path,
    class_names: Option<&[String]>,
) -> Result<()> {
    let tensors = network.blueprint.tensors.iter().map(|it| (it.name.clone(), it.shape.clone()));
    // Hugging Face's loaders look for `format`.
    let mut metadata = BTreeMap::from([("format".to_owned(), "pt".to_owned())]);
    if let Some(names) = class_names {
        metadata.insert(CLASSES_KEY.to_owned(), serde_json::Value::from(names).to_string());
    }
    let counters = network.blueprint.counters.iter().map(String::as_str);
    let counts: Vec<_> = counters.zip(network.batches_tracked().iter().copied()).collect();
    let create =
        || TensorWriter::create_with_counts(path, &counts, &tensors.collect::<Vec<_>>(), &metadata);
    let mut writer = (comm.rank() == 0).then(create).transpose().map_err(while_running)?;
    let mut joiner = Joiner::default();
    network.read_weights(backend, |tensor, piece, held| {
        let whole = joiner.join(comm, tensor, piece, held)?;
        writer.as_mut().map_or(Ok(()), |writer| writer.write(whole))
    })?;
    writer.map_or(Ok(()), TensorWriter::finish)?;
    comm.barrier()
}

/// With no early exit, so that it vectorises.
fn all_finite(values: &[f32]) -> bool {
    values.iter().fold(true, |finite, value| finite & value.is_finite())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Cpu;
    use crate::backend::cpu::Processor;
    use crate::comm::{Communicator, Config};
    use crate::nn::Capacity;
    use crate::ops::{Optimizer, Sgd};

    #[test]
    fn replicas_that_drifted_apart_are_refused() {
        let model = Model::open("fashion").unwrap();
        let check = |mut comm: Communicator| {
            let weight = if comm.rank() == 2 { 1.0_f32.next_up() } else { 1.0 };
            let mut rank = Rank::new(Processor::<f32>::new(Cpu::new(1)?), &mut comm)?;
            let blueprint = Blueprint::whole(&model, rank.seat());
            let mut network = Network::new(&mut rank, &blueprint, Capacity::of_shares(1, 3), None)?;
            network.write_weights(&mut rank.backend, |_, _, values| {
                values[0] = weight;
                Ok(())
            })?;
            let learner = Learner::new(&mut rank, &blueprint, Optimizer::sgd(Sgd::default())?, 1)?;
            check_replicas(&mut rank, &network, &learner)
        };
        std::thread::scope(|scope| {
            for comm in Communicator::local_group(3, &Config::default()).unwrap() {
                scope.spawn(|| {
                    let message = check(comm).unwrap_err().to_string();
                    assert!(message.contains("rank 2's weights differ"), "{message}");
                });
            }
        });
    }
}
