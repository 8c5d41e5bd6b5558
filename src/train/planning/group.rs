//! What kind of group this is. Groups of one kind share their figures.

use crate::Result;
use crate::backend::Description;
use crate::comm::{Communicator, Fabric, Reduction, Transport, gather};
use crate::nn::Exchange;
use crate::sys::host;
use crate::tensor::Element;
use crate::train::terms::checksum;
use crate::train::{Precision, default_threads};

/// Raise this whenever the figures come to mean something else.
const FIGURES_VERSION: u32 = 5;

/// It is the same on every rank, but for the words of `kind`.
pub(super) struct Group {
    /// Everything that the figures depend on, for a person to read.
    pub kind: String,
    pub fabric: Fabric,
    /// Whether every rank's kernels give the same bits.
    pub are_alike: bool,
    /// Whether some rank's threads leave no core for its loader.
    pub fills_cores: bool,
    /// Whether some host has more of those threads than cores.
    pub overfills_cores: bool,
}

impl Group {
    /// Every rank calls this, once its back end is connected.
    pub fn of<B: Exchange>(
        backend: &B,
        comm: &mut Communicator,
        threads: usize,
        precision: Precision,
    ) -> Result<Self> {
        let Description { kernels, gpu, .. } = backend.describe();
        let (transport, cores) = (comm.route().transport, default_threads(1));
        let (own, arithmetic) = match &gpu {
            Some(gpu) => (format!("{gpu}, {kernels}, {precision}"), format!("{gpu} {kernels}")),
            None => {
                let (processor, dtype) = (host::processor(), B::Float::DTYPE);
                // The AVX kernels round alike. The others round as their processor does.
                let family = match kernels.starts_with("avx") {
                    true if backend.multiplies_pairs() => format!("AVX-512 BF16 of {processor}"),
                    true => "avx".to_owned(),
                    false => std::env::consts::ARCH.to_owned(),
                };
                let kernels = format!("{kernels} ({:?}), {dtype}", backend.conv_method());
                (format!("{processor}, {cores} cores, {kernels}, {threads} threads"), family)
            }
        };
        let all = gather(comm, [checksum(&own), checksum(&arithmetic)])?;
        let mut devices: Vec<_> = all.iter().map(|it| it[0]).collect();
        devices.sort_unstable();
        let busy = comm.local_size() * if gpu.is_none() { threads } else { 1 };
        let mut crowding = [busy >= cores && gpu.is_none(), busy > cores].map(u32::from);
        comm.all_reduce(&mut crowding, Reduction::Max)?;
        let [fills_cores, overfills_cores] = crowding.map(|it| it == 1);

        let build = if cfg!(debug_assertions) { "debug" } else { "release" };
        let kind = format!(
            "gradwire {} ({build}, figures {FIGURES_VERSION}); {own}; {} ranks ({:08x}) on {} \
             hosts over {transport}",
            env!("CARGO_PKG_VERSION"),
            comm.size(),
            checksum(bytemuck::cast_slice::<u32, u8>(&devices)),
            comm.hosts(),
        );
        let fabric = match transport {
            Transport::Nccl | Transport::Mpi => Fabric::Network,
            _ if gpu.is_some() => Fabric::Gpus,
            _ => Fabric::Memory,
        };
        let are_alike = all.iter().all(|it| it[1] == all[0][1]);
        Ok(Self { kind, fabric, are_alike, fills_cores, overfills_cores })
    }
}
