//! Refusing a run that cannot fit, before any of it is allocated.

use crate::comm::Reduction;
use crate::nn::{Blueprint, Exchange, Model, Network, Rank};
use crate::ops::Optimizer;
use crate::sys::usage;
use crate::{Error, Result};

/// What one rank will allocate.
pub(super) struct Need<'a> {
    pub model: &'a Model,
    pub blueprint: &'a Blueprint,
    /// None in prediction.
    pub optimizer: Option<Optimizer>,
    /// The most samples that a rank holds at once.
    pub capacity: usize,
    /// The loaders' buffers and the like.
    pub staging_bytes: u64,
}

/// The addresses that stacks, allocators' arenas and rounding take beside the buffers themselves.
const ADDRESS_SLACK: u64 = 192 << 20;

/// The bytes that each rank may still allocate, if it also maps `peers_bytes` of its peers'. Every
/// rank calls this, and gets the same answer.
pub(super) fn free_per_rank<B: Exchange>(rank: &mut Rank<'_, B>, peers_bytes: u64) -> Result<u64> {
    // Measure only when no rank is still in the middle of loading something.
    rank.comm.barrier()?;
    let share = rank.backend.free_memory().map(|bytes| bytes / rank.comm.size() as u64);
    let taken = peers_bytes.saturating_add(ADDRESS_SLACK);
    let addresses = usage::address_space_bytes().map(|bytes| bytes.saturating_sub(taken));
    let mut free = [share.into_iter().chain(addresses).min().unwrap_or(u64::MAX)];
    rank.comm.all_reduce(&mut free, Reduction::Min)?;
    Ok(free[0])
}

impl Need<'_> {
    pub fn check<B: Exchange>(&self, rank: &mut Rank<'_, B>) -> Result<()> {
        let Self { model, blueprint, optimizer, capacity, staging_bytes } = *self;
        let bytes = |elements: usize| elements as f64 * size_of::<f32>() as f64;
        // A weight, and in training its gradient and the optimizer's state.
        let copies = optimizer.map_or(1, |optimizer| 2 + optimizer.state_len(1)) as f64;
        let weights: f64 = blueprint.buckets.iter().map(|&len| bytes(len)).sum();
        let (tensors, ranks) = (copies * weights, rank.comm.size());
        // Training adds each sample's targets and gradients, and maps the peers' buckets.
        let (flows, peers) = match optimizer {
            Some(_) => (
                bytes(blueprint.output_len + 1) + 2.0 * bytes(blueprint.widest_gradient()),
                (ranks - 1) as f64 * weights,
            ),
            None => (0.0, 0.0),
        };
        let lens = (0..=blueprint.stages.len()).map(|index| bytes(blueprint.activation_len(index)));
        let activations = capacity as f64 * (lens.sum::<f64>() + flows) + staging_bytes as f64;
        let workspace = Network::workspace_bytes(&rank.backend, blueprint, capacity)
            .map_err(|error| error.at(&model.origin))?;

        let (total, free) =
            (tensors + activations + workspace as f64, free_per_rank(rank, peers as u64)? as f64);
        if total <= free {
            return Ok(());
        }
        let cause = if tensors >= activations || tensors > free {
            let layer = model.layers.iter().max_by_key(|layer| layer.parameters());
            let (name, count) = layer.map_or(("", 0), |layer| (&layer.name, layer.parameters()));
            let fewer_ranks = if ranks > 1 { ", or use fewer ranks" } else { "" };
            let size = size(copies * bytes(count as usize));
            format!(
                "layer {name:?} has {count} parameters, which take {size}; make it smaller{fewer_ranks}"
            )
        } else {
            let cure = match (capacity, optimizer) {
                (1, _) => "make the input or the layers smaller",
                (_, Some(_)) => "lower --batch, or raise --accumulate",
                (_, None) => "lower --batch",
            };
            format!(
                "the activations of {capacity} samples at once take {}; {cure}",
                size(activations)
            )
        };
        let each = if ranks > 1 { format!(" on each of {ranks} ranks") } else { String::new() };
        Err(Error::input(format!(
            "{}: this run needs {} of memory{each}, but only {} is free: {cause}",
            model.origin,
            size(total),
            size(free)
        )))
    }
}

fn size(bytes: f64) -> String {
    let mib = bytes / f64::from(1 << 20);
    if mib < 1024.0 { format!("{mib:.0} MiB") } else { format!("{:.1} GiB", mib / 1024.0) }
}
