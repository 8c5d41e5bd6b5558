//! Finding a plan that fits in memory, or refusing the run, before any of it is allocated.

use super::planning::Plans;
use super::{Event, Observer};
use crate::comm::{Communicator, Reduction};
use crate::nn::model::LayerKind;
use crate::nn::{
    Blueprint, Capacity, Exchange, FactorLens, Model, Network, NormLens, Rank, Seat, Stage, Tensor,
};
use crate::ops::Optimizer;
use crate::plan::Plan;
use crate::sys::usage;
use crate::{Cpu, Error, Result};

/// What one rank will allocate, under any plan.
pub(super) struct Need<'a> {
    pub model: &'a Model,
    /// None in prediction.
    pub optimizer: Option<Optimizer>,
    pub capacity: Capacity,
    /// The loaders' buffers and the like, which are on the host.
    pub staging_bytes: u64,
    /// From [`usage::address_space_bytes`], before any measuring. That leaves behind a thread's
    /// arena, which the loader then reuses and [`ADDRESS_SLACK`] has counted.
    pub addresses: Option<u64>,
}

/// The addresses that stacks, allocators' arenas and rounding take beside the buffers themselves.
const ADDRESS_SLACK: u64 = 192 << 20;

/// The bytes of the host's memory that each rank may still allocate, if it also maps `peers_bytes`
/// of its peers'. Every rank calls this, and gets the same answer.
pub(super) fn free_per_rank(comm: &mut Communicator, peers_bytes: u64) -> Result<u64> {
    free_within(comm, usage::address_space_bytes(), peers_bytes)
}

fn free_within(comm: &mut Communicator, addresses: Option<u64>, peers_bytes: u64) -> Result<u64> {
    // Measure only when no rank is still in the middle of loading something.
    comm.barrier()?;
    let share = Cpu::free_memory().map(|bytes| bytes / comm.local_size() as u64);
    let taken = peers_bytes.saturating_add(ADDRESS_SLACK);
    let addresses = addresses.map(|bytes| bytes.saturating_sub(taken));
    least(comm, share.into_iter().chain(addresses).min().unwrap_or(u64::MAX))
}

fn least(comm: &mut Communicator, bytes: u64) -> Result<u64> {
    let mut bytes = [bytes];
    comm.all_reduce(&mut bytes, Reduction::Min)?;
    Ok(bytes[0])
}

fn most(comm: &mut Communicator, bytes: u64) -> Result<f64> {
    least(comm, !bytes).map(|least| !least as f64)
}

/// The bytes that are asked of one memory, and those that it has. They are the same on every rank.
#[derive(Clone, Copy)]
struct Demand {
    on_gpu: bool,
    tensors: f64,
    activations: f64,
    workspace: f64,
    free: f64,
}

impl Demand {
    fn total(self) -> f64 {
        self.tensors + self.activations + self.workspace
    }

    fn fits(self) -> bool {
        self.total() <= self.free
    }
}

impl Need<'_> {
    /// Every rank calls this, with rank 0's blueprint: in training, the leanest.
    pub fn check<B: Exchange>(&self, rank: &mut Rank<'_, B>, blueprint: &Blueprint) -> Result<()> {
        match self.demand(rank, blueprint)? {
            demand if demand.fits() => Ok(()),
            demand => Err(self.hopeless(rank.comm, blueprint, demand)),
        }
    }

    /// The plan that was asked for, or if that was left to the planner, the fastest that fits. Every
    /// rank calls this.
    pub fn choose<B: Exchange>(
        &self,
        rank: &mut Rank<'_, B>,
        Plans { asked, is_forced, leaner, .. }: Plans,
        observe: &mut Observer<'_>,
    ) -> Result<Plan> {
        let seat = Seat { rank: 0, ..rank.seat() };
        let wanted = Blueprint::new(self.model, seat, &asked);
        let needed = self.demand(rank, &wanted)?;
        if needed.fits() {
            return Ok(asked);
        }
        let mut nearest = None;
        for plan in leaner {
            let blueprint = Blueprint::new(self.model, seat, &plan);
            let demand = self.demand(rank, &blueprint)?;
            if !demand.fits() {
                nearest = Some((blueprint, demand));
                continue;
            }
            let change = self.change::<B>([&asked, &plan], [&wanted, &blueprint]);
            if is_forced {
                let (flag, total) = (flag_for(self.model, &asked, &plan), size(demand.total()));
                let cause = format!("{change}; use --sync {flag}, which fits in {total}");
                return Err(self.refusal(rank.comm, needed, &cause));
            }
            observe(Event::Warning(&format!(
                "the fastest plan needs {}, but only {} is free, so this run takes a leaner one: \
                 {change}; to repeat its results exactly, pin a plan with --plan",
                size(needed.total()),
                size(needed.free)
            )))?;
            return Ok(plan);
        }
        let (blueprint, demand) =
            nearest.filter(|(_, it)| it.total() < needed.total()).unwrap_or((wanted, needed));
        Err(self.hopeless(rank.comm, &blueprint, demand))
    }

    /// What is asked of the device's memory, unless only the host's is short.
    fn demand<B: Exchange>(&self, rank: &mut Rank<'_, B>, blueprint: &Blueprint) -> Result<Demand> {
        let Self { model, optimizer, capacity, staging_bytes, addresses } = *self;
        let over_buckets =
            |len: &dyn Fn(_) -> usize| blueprint.buckets.iter().map(len).map(bytes::<f32>).sum();
        let (weights, factors): (f64, _) =
            (over_buckets(&|it| it.len), FactorLens::new(blueprint, capacity));
        // Training adds gradients and state, and each sample's targets and gradients.
        let (gradients, state, targets, flows) = match optimizer {
            Some(optimizer) => (
                over_buckets(&|it| it.gradient_len())
                    + bytes::<f32>(blueprint.share_len(capacity.ranks)),
                over_buckets(&|it| it.state_len(optimizer.state_len(1))),
                bytes::<f32>(blueprint.output_len + 1),
                blueprint.flows.lens.iter().copied().map(bytes::<B::Float>).sum(),
            ),
            None => (0.0, 0.0, 0.0, 0.0),
        };
        let (tensors, samples) = (weights + gradients + state, capacity.share as f64);
        let lens = &blueprint.rooms(optimizer.is_some()).lens;
        let results: f64 = lens.iter().copied().map(bytes::<B::Float>).sum();
        let stores = factors.bytes::<B::Float>() + NormLens::new(blueprint, capacity.ranks).bytes();
        let activations = samples * (results + targets + flows) + stores;
        let workspace = Network::workspace_bytes(&rank.backend, blueprint, capacity, optimizer)
            .map_err(|error| error.at(&model.origin))?;
        let workspace = most(rank.comm, workspace as u64)?;
        let staging = most(rank.comm, staging_bytes)?;

        let Some(own) = rank.backend.own_memory()? else {
            // A rank maps what the peers of its host share.
            let shared = gradients + factors.shared_bytes::<B::Float>();
            let peers = (rank.comm.local_size() - 1) as f64 * shared;
            let (free, activations) =
                (free_within(rank.comm, addresses, peers as u64)? as f64, activations + staging);
            return Ok(Demand { on_gpu: false, tensors, activations, workspace, free });
        };
        let inlets = samples * (bytes::<f32>(blueprint.input_len) + targets);
        let (activations, free) = (activations + inlets, least(rank.comm, own)? as f64);
        let gpu = Demand { on_gpu: true, tensors, activations, workspace, free };
        let activations = staging + (B::LEAD + 1) as f64 * inlets;
        let free = free_within(rank.comm, addresses, 0)? as f64;
        let host = Demand { on_gpu: false, tensors: 0.0, activations, workspace: 0.0, free };
        Ok(if gpu.fits() && !host.fits() { host } else { gpu })
    }

    /// Tells of the layer that gains most by going from one plan to the other.
    fn change<B: Exchange>(&self, plans: [&Plan; 2], blueprints: [&Blueprint; 2]) -> String {
        let [before, after] = blueprints.map(|blueprint| self.by_layer::<B>(blueprint));
        let saving = |&layer: &usize| (before[layer] - after[layer]) as i64;
        let layer = (0..before.len()).max_by_key(saving).unwrap_or_default();
        let [old, new] = plans.map(|plan| &plan.layers()[layer]);
        let how = match old.sync == new.sync {
            true => "with its state shared out among the ranks".to_owned(),
            false => format!("as {}", new.sync),
        };
        let [before, after] = [before[layer], after[layer]].map(size);
        format!("layer {:?} takes {before} as {}, and {after} {how}", old.layer, old.sync)
    }

    /// The bytes that each layer with parameters takes, with the factors that it keeps.
    fn by_layer<B: Exchange>(&self, blueprint: &Blueprint) -> Vec<f64> {
        let factors = FactorLens::new(blueprint, self.capacity);
        let stages = blueprint.stages.iter().enumerate().filter(|(_, it)| it.slot.is_some());
        let layer = |(index, stage)| {
            self.tensor_bytes(blueprint, stage) + factors.kept_bytes::<B::Float>(index)
        };
        stages.map(layer).collect()
    }

    /// A rank's part of a layer's parameters, and in training of their gradients and state.
    fn tensor_bytes(&self, blueprint: &Blueprint, stage: &Stage) -> f64 {
        let (Some(slot), Some([weights, biases])) = (&stage.slot, stage.op.held()) else {
            return 0.0;
        };
        let bucket = &blueprint.buckets[slot.bucket];
        let added = |it: Optimizer| bucket.gradient_len() + bucket.state_len(it.state_len(1));
        let copies = 1.0 + self.optimizer.map_or(0, added) as f64 / bucket.len as f64;
        copies * bytes::<f32>(weights + biases)
    }

    /// The refusal when no plan fits, with the figures of the one that comes nearest.
    fn hopeless(&self, comm: &Communicator, nearest: &Blueprint, demand: Demand) -> Error {
        let lead = if self.optimizer.is_some() { "even in the leanest plan, " } else { "" };
        let cause = self.cause(comm, nearest, demand);
        self.refusal(comm, demand, &format!("{lead}{cause}"))
    }

    /// What takes the most, and the cure.
    fn cause(
        &self,
        comm: &Communicator,
        blueprint: &Blueprint,
        Demand { on_gpu, tensors, activations, free, .. }: Demand,
    ) -> String {
        let stages = blueprint.stages.iter().map(|it| (it, self.tensor_bytes(blueprint, it)));
        let largest = stages.max_by(|a, b| a.1.total_cmp(&b.1));
        if let Some((stage, taken)) = largest.filter(|_| tensors >= activations || tensors > free) {
            let whole = stage.tensors(0);
            let count: usize = whole.iter().filter(|it| it.is_trained()).map(Tensor::len).sum();
            let can_shard =
                self.optimizer.is_some() && whole.first().is_some_and(Tensor::is_matrix);
            let other_cure = match (on_gpu, can_shard) {
                (true, true) => ", shard it over more GPUs, or use --device cpu",
                (true, false) => ", or use --device cpu",
                (false, true) => ", or shard it over more hosts",
                (false, false) if comm.local_size() > 1 => ", or use fewer ranks",
                (false, false) => "",
            };
            return format!(
                "layer {:?} has {count} parameters, which take {}; make it smaller{other_cure}",
                stage.name,
                size(taken)
            );
        }
        let samples = self.capacity.share;
        let cure = match (samples, self.optimizer) {
            (1, _) => "make the input or the layers smaller",
            (_, Some(_)) if self.model.batch_norms().next().is_some() => {
                "lower --batch, or raise --accumulate, though batch norm then spans fewer samples"
            }
            (_, Some(_)) => "lower --batch, or raise --accumulate",
            (_, None) => "lower --batch",
        };
        format!("the activations of {samples} samples at once take {}; {cure}", size(activations))
    }

    fn refusal(&self, comm: &Communicator, demand: Demand, cause: &str) -> Error {
        let (total, free, ranks) = (demand.total(), demand.free, comm.local_size());
        let memory = if demand.on_gpu { "GPU memory" } else { "memory" };
        let each = if ranks > 1 { format!(" on each of {ranks} ranks") } else { String::new() };
        Error::input(format!(
            "{}: this run needs {} ({total:.0} bytes) of {memory}{each}, but only {} ({free:.0} \
             bytes) is free: {cause}",
            self.model.origin,
            size(total),
            size(free)
        ))
    }
}

/// The `--sync` that gives `plan` in place of `asked`. `auto` finds any, since it takes the fastest
/// that fits.
fn flag_for(model: &Model, asked: &Plan, plan: &Plan) -> String {
    let trained = model.all_layers().filter(|layer| layer.parameters() > 0);
    let linear =
        trained.zip(plan.layers()).filter(|it| matches!(it.0.kind, LayerKind::Linear { .. }));
    let mut modes = linear.map(|(_, planned)| planned.sync);
    let only = modes.next().filter(|&first| modes.all(|mode| mode == first));
    only.filter(|_| plan.buckets == asked.buckets)
        .map_or("auto".to_owned(), |mode| mode.to_string())
}

fn bytes<T>(elements: usize) -> f64 {
    elements as f64 * size_of::<T>() as f64
}

fn size(bytes: f64) -> String {
    let mib = bytes / f64::from(1 << 20);
    if mib < 1024.0 { format!("{mib:.0} MiB") } else { format!("{:.1} GiB", mib / 1024.0) }
}
