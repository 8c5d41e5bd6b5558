//! Plan files: every choice that decides a run's bits, as JSON.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::data::OutputFile;
use crate::error::ensure;
use crate::plan::{Buckets, Layer, Plan, SyncMode};
use crate::train::options::while_running;
use crate::{Error, Result};

const FORMAT: u64 = 1;
/// More than the plan of the largest model file takes.
const MOST_BYTES: u64 = 16 << 20;
const CURE: &str = "make one for this model with `gradwire plan --out FILE`";

/// Only `plan` is required.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Contents {
    format: Option<u64>,
    ranks: Option<usize>,
    batch: Option<usize>,
    plan: Vec<Entry>,
    scatter_from: Option<usize>,
    #[serde(default)]
    algorithms: Vec<Band>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    layer: String,
    sync: String,
    /// Unnamed layers have the same names in many models, so this tells those apart.
    parameters: Option<usize>,
    /// What `gradwire plan --json` adds, so that its list can be pasted.
    #[serde(default, skip_serializing, rename = "bytes")]
    _bytes: Option<f64>,
    #[serde(default, skip_serializing, rename = "ms")]
    _ms: Option<f64>,
}

/// The algorithm for buckets of at least `from` elements.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Band {
    from: usize,
    algorithm: String,
}

/// A file's choices, checked against a model.
pub(super) struct Pinned {
    /// One for each of the layers, those without parameters too.
    pub modes: Vec<SyncMode>,
    pub buckets: Buckets,
    /// The ranks and the batch that it was made for, if it says.
    pub made_for: [Option<usize>; 2],
}

pub(super) fn write(
    path: &Path,
    plan: &Plan,
    layers: &[Layer],
    made_for: [usize; 2],
) -> Result<()> {
    let text = text(plan, layers, made_for)?;
    let mut file = OutputFile::create(path)?;
    writeln!(file, "{text}").map_err(while_running)?;
    file.commit()
}

pub(super) fn text(plan: &Plan, layers: &[Layer], made_for: [usize; 2]) -> Result<String> {
    let parameters = layers.iter().map(Layer::parameters).filter(|&count| count > 0);
    let entries = plan.layers().iter().zip(parameters).map(|(it, count)| Entry {
        layer: it.layer.clone(),
        sync: it.sync.to_string(),
        parameters: Some(count),
        _bytes: None,
        _ms: None,
    });
    let bands = plan.buckets.algorithms.iter();
    let contents = Contents {
        format: Some(FORMAT),
        ranks: Some(made_for[0]),
        batch: Some(made_for[1]),
        plan: entries.collect(),
        scatter_from: plan.buckets.scatter_from,
        algorithms: bands
            .map(|(from, it)| Band { from: *from, algorithm: it.to_string() })
            .collect(),
    };
    serde_json::to_string_pretty(&contents).map_err(while_running)
}

pub(super) fn read(path: &Path, layers: &[Layer]) -> Result<Pinned> {
    let read = || {
        // Each rank reads it for itself, and a pipe with no writer would never open.
        let is_special = path.metadata().is_ok_and(|file| !file.is_file());
        ensure!(!is_special, "a plan must be a plain file; {CURE}");
        let mut bytes = Vec::new();
        let outcome =
            File::open(path).and_then(|it| it.take(MOST_BYTES + 1).read_to_end(&mut bytes));
        outcome.map_err(|error| Error::input(format!("cannot read the plan: {error}")))?;
        ensure!(
            bytes.len() as u64 <= MOST_BYTES,
            "it is past the limit of {} MiB for a plan; {CURE}",
            MOST_BYTES >> 20
        );
        parse(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes), layers)
    };
    read().map_err(|error| error.at(path.display()))
}

pub(super) fn parse(bytes: &[u8], layers: &[Layer]) -> Result<Pinned> {
    #[derive(Deserialize)]
    struct Version {
        format: Option<u64>,
    }
    let damaged = |error| Error::input(format!("it is not a plan: {error}; {CURE}"));
    ensure!(
        bytes.trim_ascii_start().starts_with(b"{"),
        "it is not a plan, which is a JSON object in UTF-8; {CURE}"
    );
    // First, since another format may have other keys.
    let format =
        serde_json::from_slice::<Version>(bytes).map_err(damaged)?.format.unwrap_or(FORMAT);
    ensure!(format == FORMAT, "it has format {format}, but this version reads {FORMAT}; {CURE}");
    let Contents { ranks, batch, plan, scatter_from, algorithms, .. } =
        serde_json::from_slice(bytes).map_err(damaged)?;

    ensure!(
        algorithms.is_sorted_by(|band, next| band.from < next.from),
        "its algorithms must be in rising order of \"from\""
    );
    let algorithms = algorithms.iter().map(|band| Ok((band.from, band.algorithm.parse()?)));
    let buckets = Buckets { scatter_from, algorithms: algorithms.collect::<Result<_>>()? };
    Ok(Pinned { modes: modes(&plan, layers)?, buckets, made_for: [ranks, batch] })
}

/// Entries may be in any order, and a layer that can only be dense needs none.
fn modes(entries: &[Entry], layers: &[Layer]) -> Result<Vec<SyncMode>> {
    let trained = layers.iter().enumerate().filter(|(_, layer)| layer.parameters() > 0);
    let places: HashMap<_, _> =
        trained.map(|(index, layer)| (layer.name.as_str(), index)).collect();
    let mut modes = vec![None; layers.len()];
    for Entry { layer: name, sync, parameters, .. } in entries {
        let another = |why| Error::input(format!("it is a plan for another model: {why}; {CURE}"));
        let Some(&index) = places.get(name.as_str()) else {
            return Err(another(format!("this one has no layer {name:?} with parameters")));
        };
        let count = layers[index].parameters();
        if let Some(planned) = parameters.filter(|&planned| planned != count) {
            return Err(another(format!(
                "its layer {name:?} has {planned} parameters, not {count}"
            )));
        }
        let mode: SyncMode =
            sync.parse().map_err(|error: Error| error.at(format!("layer {name:?}")))?;
        ensure!(
            mode == SyncMode::Dense || layers[index].is_linear(),
            "layer {name:?} cannot be {mode}, which only a linear layer can; make it dense"
        );
        ensure!(modes[index].replace(mode).is_none(), "layer {name:?} is in it twice; keep one");
    }
    let mode = |(mode, layer): (Option<_>, &Layer)| {
        ensure!(
            mode.is_some() || !layer.is_linear(),
            "it has no entry for the linear layer {:?}; add one, or {CURE}",
            layer.name
        );
        Ok(mode.unwrap_or(SyncMode::Dense))
    };
    modes.into_iter().zip(layers).map(mode).collect()
}
