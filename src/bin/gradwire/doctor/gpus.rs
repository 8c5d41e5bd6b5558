//! The NVIDIA driver and its GPUs.

use gradwire::doctor::Subject;
use gradwire::train::{Device, Precision};
use gradwire::{Cpu, ErrorKind, Result, cuda};
use indicatif::BinaryBytes;
use serde_json::json;

use super::Visit;
use crate::output::printable;

impl Visit<'_> {
    /// Lists the driver and the GPUs that are asked for, and returns each in each of its types.
    pub(super) fn gpus(&mut self, local_ranks: usize) -> Result<Vec<(Device, Subject)>> {
        let version = cuda::driver_version();
        let has_driver = version.is_ok();
        let ((major, minor), count) = match version.and_then(|it| Ok((it, cuda::Device::count()?)))
        {
            Ok(found) => found,
            Err(why) => {
                self.missed_gpu = has_driver;
                return self.unusable("cuda", why).map(|()| Vec::new());
            }
        };
        self.output.either(
            &json!({ "event": "driver", "cuda": format!("{major}.{minor}"), "gpus": count }),
            &format!("driver: CUDA {major}.{minor}, GPUs: {count}"),
        )?;

        let group = &self.args.group;
        let (first, wanted) = match group.device {
            // Ranks may share a GPU, or each see only its own.
            Device::Cuda(first) => (first, local_ranks.min(count.saturating_sub(first)).max(1)),
            _ => (0, count),
        };
        let mut subjects = Vec::new();
        for ordinal in (0..wanted).map(|rank| first.saturating_add(rank)) {
            match cuda::Device::open(ordinal) {
                Ok(gpu) => {
                    subjects.extend(self.gpu(&gpu)?);
                    self.hoppers.extend((gpu.capability() == (9, 0)).then_some(ordinal));
                }
                Err(why) => {
                    self.missed_gpu = true;
                    self.unusable(&Device::Cuda(ordinal).to_string(), why)?;
                }
            }
        }
        Ok(subjects)
    }

    fn gpu(&self, gpu: &cuda::Device) -> Result<Vec<(Device, Subject)>> {
        let (device, asked) = (Device::Cuda(gpu.ordinal()), self.args.group.dtype);
        let (mut subjects, mut dtypes) = (Vec::new(), Vec::new());
        for dtype in ["f32", "tf32", "f16", "bf16"] {
            let is_named = dtype == asked.to_string();
            let is_required = is_named
                || self.args.only.iter().any(|start| start.split('/').next() == Some(dtype));
            match Subject::gpu(gpu, dtype, Cpu::new(self.threads)?) {
                Ok(subject) => {
                    dtypes.push(dtype);
                    subjects
                        .extend((is_named || asked == Precision::F32).then_some((device, subject)));
                }
                Err(lacking) if lacking.kind() == ErrorKind::Input && !is_required => {}
                Err(error) => return Err(error),
            }
        }

        let ((major, minor), memory) = (gpu.capability(), gpu.memory()?);
        self.output.either(
            &json!({
                "event": "gpu", "device": device.to_string(), "name": gpu.name(),
                "capability": format!("{major}.{minor}"), "multiprocessors": gpu.multiprocessors(),
                "free_bytes": memory.free, "total_bytes": memory.total, "dtypes": dtypes,
            }),
            &format!(
                "{device}: {}, sm_{major}{minor}, {} multiprocessors, {} free of {}; {}",
                printable(gpu.name()),
                gpu.multiprocessors(),
                BinaryBytes(memory.free),
                BinaryBytes(memory.total),
                dtypes.join(", ")
            ),
        )?;
        Ok(subjects)
    }
}
