//! Prediction: ranks share each batch, and rank 0 writes the results in order.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use super::classes::Reading;
use super::gather::concatenate;
use super::memory::{Need, free_per_rank};
use super::options::{check_output, one_pass, while_running};
use super::run::start;
use super::terms::Terms;
use super::weights::WeightsFile;
use super::{Event, Observer, PredictOptions, Prediction};
use crate::Result;
use crate::data::{self, Dataset, Loader, OutputFile, TensorWriter};
use crate::nn::{Blueprint, Capacity, Exchange, Mode, Model, Network, Rank};
use crate::sys::usage;
use crate::tensor::Float;

pub(super) fn run<B: Exchange>(
    rank: &mut Rank<'_, B>,
    model: &Model,
    options: &PredictOptions,
    observe: &mut Observer<'_>,
) -> Result<Prediction> {
    let PredictOptions { init, data, out, .. } = options;
    let blueprint = &Blueprint::whole(model, rank.seat());
    let batch = options.batch_for(model)?;
    check_output(rank.comm, out, &[Some(init), Some(data), Some(Path::new(&model.origin))])?;
    let weights = WeightsFile::open(init, model, blueprint)?;
    let loading = super::threads::loading(rank, model, options.threads)?;
    let data = data::open_prediction(data, model.input, free_per_rank(rank.comm, 0)?, &loading)?;
    Terms::of_data(&data, None).agree(rank.comm)?;
    data.warnings().iter().try_for_each(|warning| observe(Event::Warning(warning)))?;

    let schedule = one_pass(data.len(), batch, rank.comm);
    let (capacity, width) = (schedule.largest_share(data.len()), blueprint.output_len);
    let results =
        ((B::LEAD + 2) * capacity + batch.min(data.len())) as u64 * size_of::<f32>() as u64;
    let staging_bytes =
        Loader::bytes(&data, &schedule).saturating_add(results.saturating_mul(width as u64));
    let room = Capacity::of_shares(capacity, rank.comm.size());
    let addresses = usage::address_space_bytes();
    Need { model, optimizer: None, capacity: room, staging_bytes, addresses }
        .check(rank, blueprint)?;
    let mut loader = Loader::start(data.clone(), schedule)?;
    let mut network = Network::new(rank, blueprint, room, None)?;
    let mut outlet = rank.backend.outlet(capacity * width)?;
    weights.load(rank, &mut network)?;
    let sink = (rank.comm.rank() == 0).then(|| Sink::create(out, model, &data, &weights));
    let mut sink = sink.transpose()?;
    observe(Event::Start(&start(rank, model, &data, &schedule)?))?;

    let (began, mut done, mut not_finite) = (Instant::now(), 0, None);
    let (mut own, mut all) = (Vec::new(), Vec::new());
    // A batch's results are written while the device works on the next.
    let lead = B::LEAD as u64;
    for turn in 0..schedule.steps + lead {
        if turn < schedule.steps {
            let batch = loader.next()?;
            network.set_input(&mut rank.backend, batch.part.clone(), &batch.x)?;
            network.forward(rank, Mode::Evaluation)?;
            rank.backend.request(&mut outlet, network.output())?;
        }
        if turn < lead {
            continue;
        }
        own.clear();
        own.extend(B::receive(&mut outlet)?.iter().map(|value| value.to_f32()));
        concatenate(rank.comm, &own, &mut all)?;
        if let Some(sink) = &mut sink {
            sink.write(&data, done, &all, width)?;
        }
        let odd = all.iter().position(|value: &f32| !value.is_finite());
        not_finite = not_finite.or(odd.map(|at| done + at / width));
        done += all.len() / width;
        observe(Event::Predicted(done))?;
    }
    let samples_per_second = done as f64 / began.elapsed().as_secs_f64();
    sink.map_or(Ok(()), Sink::finish)?;
    rank.comm.barrier()?;
    if let Some(name) = not_finite.map(|sample| data.sample_name(sample)) {
        observe(Event::Warning(&format!("the result for sample {name}, at least, is not finite")))?;
    }
    Ok(Prediction { samples: done, samples_per_second })
}

enum Sink {
    Tensor(TensorWriter),
    Csv { writer: Box<csv::Writer<OutputFile>>, reading: Reading, names: Vec<String> },
}

impl Sink {
    fn create(path: &Path, model: &Model, data: &Dataset, weights: &WeightsFile) -> Result<Self> {
        if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("csv")) {
            let tensor = ("output".to_owned(), [vec![data.len()], model.output().dims()].concat());
            return TensorWriter::create(path, &[tensor], &BTreeMap::new()).map(Self::Tensor);
        }
        let mut writer = Box::new(csv::Writer::from_writer(OutputFile::create(path)?));
        writer.write_record(["file", "class", "score"]).map_err(while_running)?;
        let names = weights.class_names().unwrap_or_default();
        Ok(Self::Csv { writer, reading: Reading::of(model), names })
    }

    /// Adds the results of the samples from `first` on.
    fn write(&mut self, data: &Dataset, first: usize, results: &[f32], width: usize) -> Result<()> {
        match self {
            Self::Tensor(writer) => writer.write(results).map_err(while_running),
            Self::Csv { writer, reading, names } => {
                (first..).zip(results.chunks(width)).try_for_each(|(sample, outputs)| {
                    let (class, score) = reading.classify(outputs);
                    let name = names.get(class).cloned().unwrap_or_else(|| class.to_string());
                    let record = [data.sample_name(sample), name, (score as f32).to_string()];
                    writer.write_record(record).map_err(while_running)
                })
            }
        }
    }

    fn finish(self) -> Result<()> {
        match self {
            Self::Tensor(writer) => writer.finish(),
            Self::Csv { writer, .. } => writer.into_inner().map_err(while_running)?.commit(),
        }
        .map_err(while_running)
    }
}
