//! Refusing a run that cannot fit, before any of it is allocated.

use crate::comm::{Communicator, Reduction};
use crate::nn::{Blueprint, Exchange, Model, Network, Rank};
use crate::ops::Optimizer;
use crate::sys::usage;
use crate::{Cpu, Error, Result};

/// What one rank will allocate.
pub(super) struct Need<'a> {
    pub model: &'a Model,
    pub blueprint: &'a Blueprint,
    /// None in prediction.
    pub optimizer: Option<Optimizer>,
    /// The most samples that a rank holds at once.
    pub capacity: usize,
    /// The loaders' buffers and the like, which are on the host.
    pub staging_bytes: u64,
}

/// The addresses that stacks, allocators' arenas and rounding take beside the buffers themselves.
const ADDRESS_SLACK: u64 = 192 << 20;

/// The bytes of the host's memory that each rank may still allocate, if it also maps `peers_bytes`
/// of its peers'. Every rank calls this, and gets the same answer.
pub(super) fn free_per_rank(comm: &mut Communicator, peers_bytes: u64) -> Result<u64> {
    // Measure only when no rank is still in the middle of loading something.
    comm.barrier()?;
    let share = Cpu::free_memory().map(|bytes| bytes / comm.local_size() as u64);
    let taken = peers_bytes.saturating_add(ADDRESS_SLACK);
    let addresses = usage::address_space_bytes().map(|bytes| bytes.saturating_sub(taken));
    least(comm, share.into_iter().chain(addresses).min().unwrap_or(u64::MAX))
}

fn least(comm: &mut Communicator, bytes: u64) -> Result<u64> {
    let mut bytes = [bytes];
    comm.all_reduce(&mut bytes, Reduction::Min)?;
    Ok(bytes[0])
}

/// The bytes that are asked of one memory, and those that it has.
#[derive(Clone, Copy)]
struct Demand {
    on_gpu: bool,
    tensors: f64,
    activations: f64,
    workspace: f64,
    free: f64,
}

impl Need<'_> {
    pub fn check<B: Exchange>(&self, rank: &mut Rank<'_, B>) -> Result<()> {
        let Self { model, blueprint, optimizer, capacity, staging_bytes } = *self;
        let weights: f64 = blueprint.buckets.iter().map(|&len| bytes::<f32>(len)).sum();
        let (tensors, ranks) = (self.copies() * weights, rank.comm.local_size());
        // Training adds each sample's targets and gradients, and maps the buckets of its host's peers.
        let (targets, flows, peers) = match optimizer {
            Some(_) => (
                bytes::<f32>(blueprint.output_len + 1),
                2.0 * bytes::<B::Float>(blueprint.widest_gradient()),
                (ranks - 1) as f64 * weights,
            ),
            None => (0.0, 0.0, 0.0),
        };
        let lens = (0..=blueprint.stages.len()).map(|index| blueprint.activation_len(index));
        let results: f64 = lens.map(bytes::<B::Float>).sum();
        let activations = capacity as f64 * (results + targets + flows);
        let workspace = Network::workspace_bytes(&rank.backend, blueprint, capacity)
            .map_err(|error| error.at(&model.origin))? as f64;

        let staging = staging_bytes as f64;
        let Some(own) = rank.backend.own_memory()? else {
            let free = free_per_rank(rank.comm, peers as u64)? as f64;
            let activations = activations + staging;
            return self
                .fit(ranks, Demand { on_gpu: false, tensors, activations, workspace, free });
        };
        let inlets = capacity as f64 * (bytes::<f32>(blueprint.input_len) + targets);
        let (activations, free) = (activations + inlets, least(rank.comm, own)? as f64);
        self.fit(ranks, Demand { on_gpu: true, tensors, activations, workspace, free })?;
        let activations = staging + (B::LEAD + 1) as f64 * inlets;
        let free = free_per_rank(rank.comm, 0)? as f64;
        self.fit(ranks, Demand { on_gpu: false, tensors: 0.0, activations, workspace: 0.0, free })
    }

    /// A weight, and in training its gradient and the optimizer's state.
    fn copies(&self) -> f64 {
        self.optimizer.map_or(1, |optimizer| 2 + optimizer.state_len(1)) as f64
    }

    fn fit(&self, ranks: usize, demand: Demand) -> Result<()> {
        let Self { model, optimizer, capacity, .. } = *self;
        let Demand { on_gpu, tensors, activations, workspace, free } = demand;
        let total = tensors + activations + workspace;
        if total <= free {
            return Ok(());
        }
        let cause = if tensors >= activations || tensors > free {
            let layer = model.layers.iter().max_by_key(|layer| layer.parameters());
            let (name, count) = layer.map_or(("", 0), |layer| (&layer.name, layer.parameters()));
            let other_cure = match (on_gpu, ranks) {
                (true, _) => ", or use --device cpu",
                (false, 1) => "",
                (false, _) => ", or use fewer ranks",
            };
            let size = size(self.copies() * bytes::<f32>(count as usize));
            format!(
                "layer {name:?} has {count} parameters, which take {size}; make it smaller{other_cure}"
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
        let memory = if on_gpu { "GPU memory" } else { "memory" };
        let each = if ranks > 1 { format!(" on each of {ranks} ranks") } else { String::new() };
        Err(Error::input(format!(
            "{}: this run needs {} ({total:.0} bytes) of {memory}{each}, but only {} ({free:.0} \
             bytes) is free: {cause}",
            model.origin,
            size(total),
            size(free)
        )))
    }
}

fn bytes<T>(elements: usize) -> f64 {
    elements as f64 * size_of::<T>() as f64
}

fn size(bytes: f64) -> String {
    let mib = bytes / f64::from(1 << 20);
    if mib < 1024.0 { format!("{mib:.0} MiB") } else { format!("{:.1} GiB", mib / 1024.0) }
}
