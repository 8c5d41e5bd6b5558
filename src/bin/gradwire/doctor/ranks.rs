//! The group's links, in the host's memory and between GPUs, and what is said of them.

use gradwire::comm::{Communicator, Route};
use gradwire::{Error, Result};
use serde_json::{Value, json};

use super::calls::Host;
use super::links::{self, Findings};
use super::{Doctor, FAILURES_SHOWN, Visit};
use crate::output::printable;

/// A kind of device, and its findings or why it has none.
pub type Links = (&'static str, Result<Findings>);

/// Every rank calls this.
pub fn check(args: &Doctor, comm: &mut Communicator) -> Result<Vec<Links>> {
    if comm.size() == 1 {
        return Ok(Vec::new());
    }
    let on_gpus = on_gpus(args, comm)?;
    let on_host = match comm.check_bulk() {
        Ok(()) => Ok(links::check(comm, &mut Host, args.full)?),
        Err(why) if matches!(on_gpus, Some(Ok(_))) => Err(why),
        Err(why) => return Err(why),
    };
    Ok([("cpu", on_host)].into_iter().chain(on_gpus.map(|found| ("cuda", found))).collect())
}

#[cfg(feature = "cuda")]
fn on_gpus(args: &Doctor, comm: &mut Communicator) -> Result<Option<Result<Findings>>> {
    if crate::trial::lacks_gpus(&args.group, comm)? {
        let why = "there are more ranks than GPUs; use fewer, or set GRADWIRE_SHARE_GPU=1";
        let has_any = gradwire::cuda::Device::count().is_ok_and(|count| count > 0);
        return Ok(has_any.then(|| Err(Error::new(gradwire::ErrorKind::Input, why))));
    }
    // A lane of its own lets go of the GPUs here, since the other ranks end long before rank 0.
    let mut lane = comm.duplicate()?;
    let Some(device) = args.group.gpu(&mut lane)? else { return Ok(None) };
    let found = device.stream().and_then(|mut it| links::check(&mut lane, &mut it, args.full));
    let found = found.inspect_err(|error| lane.abort(error))?;
    let faults = lane.peer_faults().iter().map(|it| (it.from, it.to, it.reason.clone()));
    Ok(Some(Ok(Findings { peer_faults: faults.collect(), ..found })))
}

#[cfg(not(feature = "cuda"))]
fn on_gpus(_: &Doctor, _: &mut Communicator) -> Result<Option<Result<Findings>>> {
    Ok(None)
}

impl Visit<'_> {
    pub(super) fn links(&mut self, ranks: usize, (device, found): Links) -> Result<()> {
        let found = match found {
            Ok(found) => found,
            Err(why) => return self.pass_over(&format!("{device} links"), &why),
        };
        let Findings { route: Route { transport, reason, .. }, links, peer_faults, .. } = &found;
        let mut text = format!("{device}: {links} links over {transport}: {reason}");
        text.extend(peer_faults.iter().take(FAILURES_SHOWN).map(|(from, to, why)| {
            format!("\n  no peer memory from rank {from} to rank {to}: {why}")
        }));
        if peer_faults.len() > FAILURES_SHOWN {
            text += "\n  and more, which --json lists";
        }
        let bad = found.bad_links.iter().map(|(from, to)| json!({ "from": from, "to": to }));
        let faults = peer_faults.iter();
        let faults = faults.map(|(from, to, why)| json!({ "from": from, "to": to, "reason": why }));
        let line = json!({
            "event": "links", "device": device, "links": links, "bad": Value::from_iter(bad),
            "transport": transport.to_string(), "transport_reason": reason,
            "peer_faults": Value::from_iter(faults),
        });
        self.output.either(&line, &printable(&text))?;
        let name = format!("{ranks} {}ranks", if device == "cuda" { "GPU " } else { "" });
        self.tell(&name, "f32", found.cases, &found.failures, 0.0)
    }

    pub(super) fn pass_over(&mut self, device: &str, why: &Error) -> Result<()> {
        self.unchecked.push(device.to_owned());
        let line = json!({ "event": "unusable", "device": device, "message": why.to_string() });
        self.output.either(&line, &printable(&format!("{device}: not checked: {why}")))
    }
}
