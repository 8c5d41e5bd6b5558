//! Collectives on GPUs' memory.
//!
//! The hosts agree on each call, and an [`engine`] then queues it on the caller's stream. A
//! [`watchdog`] ends whatever waits on the GPU for a rank that is lost.

mod calls;
mod choose;
mod engine;
mod inboxes;
mod kernels;
mod nccl;
mod plan;
mod probe;
mod relay;
mod roster;
mod watchdog;

use std::panic::AssertUnwindSafe;

pub use calls::OnStream;
pub use probe::PeerFault;

use self::engine::Engine;
use self::watchdog::Watchdog;
use super::{Communicator, Route};
use crate::Result;
use crate::cuda::{Device, Stream};
use crate::error::ensure;

/// A communicator's GPU, if it has one. A panic in a call leaves it with none.
#[derive(Default)]
pub(super) struct Attachment(AssertUnwindSafe<Option<Box<Lane>>>);

struct Lane {
    device: Device,
    route: Route,
    peer_faults: Vec<PeerFault>,
    sent_bytes: u64,
    /// Whether any two ranks are threads of one process.
    has_threads: bool,
    /// A lone rank has none. Dropping it waits for its work, which only the watchdog can cut short,
    /// so it comes before that.
    engine: Option<Box<dyn Engine>>,
    watchdog: Option<Watchdog>,
}

impl Attachment {
    pub fn route(&self) -> Option<&Route> {
        self.lane().map(|lane| &lane.route)
    }

    pub fn sent_bytes(&self) -> u64 {
        self.lane().map_or(0, |lane| lane.sent_bytes)
    }

    /// Notes that the caller knows that the group has failed.
    pub fn note_told(&self) {
        self.lane().and_then(|lane| lane.watchdog.as_ref()).inspect(|it| it.note_told());
    }

    fn lane(&self) -> Option<&Lane> {
        self.0.0.as_deref()
    }
}

impl Communicator {
    /// Gives this rank its GPU, for the calls of [`Self::on`]. This is a collective. It tries the
    /// links with real bytes and chooses the transport, which [`Self::route`] then tells.
    ///
    /// Attaching the same GPU again does nothing.
    pub fn attach(&mut self, device: &Device) -> Result<()> {
        if let Some(lane) = self.gpu.lane() {
            return self.check(|| {
                let (old, new) = (lane.device.ordinal(), device.ordinal());
                ensure!(
                    old == new,
                    "cannot attach GPU {new}: this communicator has GPU {old}; make another group"
                );
                Ok(())
            });
        }
        self.check(|| Ok(()))?;
        let lane = self.open_lane(device).inspect_err(|error| self.abort(error))?;
        self.gpu.0.0 = Some(Box::new(lane));
        Ok(())
    }

    /// The collectives on the attached GPU's memory, to be queued on `stream`.
    ///
    /// ```no_run
    /// use gradwire::comm::{Communicator, Config, Reduction};
    /// use gradwire::cuda::Device;
    ///
    /// let joined = Communicator::from_launcher(&Config::default())?;
    /// let mut comm = joined.unwrap_or_else(Communicator::single);
    /// let device = Device::open(comm.local_rank())?;
    /// comm.attach(&device)?;
    /// let (mut stream, mut gradients) = (device.stream()?, device.zeros::<f32>(1 << 20)?);
    /// comm.on(&mut stream).all_reduce(gradients.view_mut(), Reduction::Average)?;
    /// stream.synchronize()?;
    /// # Ok::<(), gradwire::Error>(())
    /// ```
    pub fn on<'a>(&'a mut self, stream: &'a mut Stream) -> OnStream<'a> {
        OnStream { comm: self, stream }
    }

    /// The links between the GPUs of a host on which [`Self::attach`] found no working peer memory.
    /// Every rank has the same list.
    pub fn peer_faults(&self) -> &[PeerFault] {
        self.gpu.lane().map_or(&[], |lane| &lane.peer_faults)
    }

    pub(super) fn attached_like(mut self, other: &Self) -> Result<Self> {
        other.gpu.lane().map_or(Ok(()), |lane| self.attach(&lane.device))?;
        Ok(self)
    }

    fn open_lane(&mut self, device: &Device) -> Result<Lane> {
        let choose::Choice { engine, route, peer_faults, has_threads } =
            choose::choose(self, device)?;
        let work = engine.as_ref().and_then(|engine| engine.watched());
        let watchdog = work.map(|work| Watchdog::start(work, self, device)).transpose()?;
        let device = device.clone();
        Ok(Lane { device, route, peer_faults, sent_bytes: 0, has_threads, engine, watchdog })
    }
}
