//! Which GPU a rank takes.
//!
//! A host's ranks take the visible GPUs in turn. A launcher may show each rank only its own, all
//! under the number 0, so it is their UUIDs that tell whether two ranks have the same one.

use super::{Device, gpu};
use crate::comm::{Communicator, gather};
use crate::sys::library::has_nvidia_driver;
use crate::train::{Event, Observer};
use crate::{Error, Result};

/// At 1, ranks may take turns on a GPU, which shows that they are right and not how fast they are.
const SHARE_VARIABLE: &str = "GRADWIRE_SHARE_GPU";

/// The GPU that a rank would take, before it is opened.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Claim {
    uuid: [u8; 16],
    number: u64,
    first: u64,
    /// The GPUs that the rank sees from `first` on. With none, it claims nothing.
    usable: u64,
    may_share: u64,
}

/// This rank's GPU, or none for the CPU. Every rank calls this.
pub(super) fn open(
    device: Device,
    comm: &mut Communicator,
    observe: &mut Observer<'_>,
) -> Result<Option<gpu::Device>> {
    match device {
        Device::Cpu => Ok(None),
        Device::Cuda(first) => {
            let claim = Claim::new(first, comm.local_rank()).map_err(with_way_out)?;
            check_apart(comm, claim)?;
            gpu::open(claim.number as usize).map(Some).map_err(with_way_out)
        }
        Device::Auto => open_if_all_can(comm, observe),
    }
}

/// Replicas stay alike only if every rank runs on the same kind of device.
fn open_if_all_can(
    comm: &mut Communicator,
    observe: &mut Observer<'_>,
) -> Result<Option<gpu::Device>> {
    let claim =
        if has_nvidia_driver() { Claim::new(0, comm.local_rank()) } else { Ok(Claim::default()) };
    check_apart(comm, claim.clone().unwrap_or_default())?;
    let opened = claim
        .and_then(|claim| (claim.usable > 0).then(|| gpu::open(claim.number as usize)).transpose());
    let has_gpu = gather(comm, u8::from(matches!(opened, Ok(Some(_)))))?;
    let Some(lacking) = has_gpu.iter().position(|&has| has == 0) else { return opened };
    let why = match opened {
        Err(error) => format!("though there is an NVIDIA driver: {error}"),
        Ok(_) if has_gpu.contains(&1) => {
            format!("since rank {lacking} has no GPU that it can use; --device cuda tells why")
        }
        Ok(_) => return Ok(None),
    };
    observe(Event::Warning(&format!("running on the CPU, {why}"))).map(|()| None)
}

impl Claim {
    fn new(first: usize, local_rank: usize) -> Result<Self> {
        let usable = gpu::count()?.saturating_sub(first);
        // A wrong number for the first is left to the opening to explain.
        let number = first + local_rank % usable.max(1);
        let uuid = if usable > 0 { gpu::uuid(number)? } else { 0 };
        let may_share = std::env::var_os(SHARE_VARIABLE).is_some_and(|value| value == "1");
        Ok(Self {
            uuid: uuid.to_le_bytes(),
            number: number as u64,
            first: first as u64,
            usable: usable as u64,
            may_share: may_share.into(),
        })
    }

    fn clashes_with(&self, other: &Self) -> bool {
        let both_claim = self.usable > 0 && other.usable > 0;
        both_claim && self.uuid == other.uuid && self.may_share & other.may_share == 0
    }
}

/// Refuses two ranks on one GPU, with the same error on every rank.
fn check_apart(comm: &mut Communicator, own: Claim) -> Result<()> {
    let claims = gather(comm, own)?;
    let mut pairs = (0..claims.len()).flat_map(|later| (0..later).map(move |rank| (rank, later)));
    let Some((rank, later)) = pairs.find(|&(a, b)| claims[a].clashes_with(&claims[b])) else {
        return Ok(());
    };
    let Claim { first, usable, .. } = claims[later];
    let ranks = (0..comm.size()).filter(|&it| comm.host_of(it) == comm.host_of(later)).count();
    let cause = if ranks as u64 > usable {
        format!(
            "their host's {ranks} ranks need a GPU each, but see {usable} from cuda:{first} on; \
             start no more there, as with --ranks {usable}"
        )
    } else {
        "give them the same --device and CUDA_VISIBLE_DEVICES, or show each only its own".to_owned()
    };
    Err(with_way_out(Error::input(format!("ranks {rank} and {later} would share a GPU: {cause}"))))
}

/// Adds the cure that every failure to get a GPU has.
fn with_way_out(error: Error) -> Error {
    let message = error.to_string();
    let cure = if message.ends_with("the CPU") { " with" } else { "; or use" };
    Error::new(error.kind(), format!("{message}{cure} --device cpu"))
}
