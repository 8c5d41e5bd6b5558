//! The machine to simulate, as `scripts/simulate` describes it in `GRADWIRE_SIM_*`.

use std::ops::RangeInclusive;

use super::visible::digest;

/// A major and a minor number.
pub type Version = (u32, u32);

/// What differs between compute capabilities.
#[derive(Clone, Copy, Debug)]
pub struct Architecture {
    /// Such as 86, for 8.6.
    pub number: u32,
    /// The most shared memory that a block can opt in to, in KiB.
    pub most_shared_kib: usize,
    pub threads_per_multiprocessor: usize,
    /// Those of a common GPU of this kind.
    pub multiprocessors: usize,
}

impl Architecture {
    fn of((major, minor): Version) -> Option<Self> {
        let (most_shared_kib, threads_per_multiprocessor, multiprocessors) = match (major, minor) {
            // Too old for gradwire, which must say so.
            (7, 0) => (96, 2048, 80),
            (7, 5) => (64, 1024, 40),
            (8, 0) => (163, 2048, 108),
            (8, 6) => (99, 1536, 82),
            (8, 9) => (99, 1536, 128),
            (9, 0) => (227, 2048, 132),
            (10, 0) => (227, 2048, 148),
            (12, 0) => (99, 1536, 170),
            _ => return None,
        };
        let number = 10 * major + minor;
        Some(Self { number, most_shared_kib, threads_per_multiprocessor, multiprocessors })
    }

    /// The threads that a GPU holds at once.
    pub fn resident_threads(self) -> usize {
        self.multiprocessors * self.threads_per_multiprocessor
    }
}

/// Access from one GPU to another's memory.
#[derive(Clone, Copy, Debug)]
pub enum Peer {
    On,
    Denied,
    /// It is offered, but stores vanish and loads give junk.
    Broken,
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// Stands for the name of the host.
    pub host: u64,
    /// Those of the host, visible or not.
    pub gpus: usize,
    pub architecture: Architecture,
    /// The bytes of each GPU.
    pub memory: usize,
    /// The CUDA version that the driver supports.
    pub driver: Version,
    /// Launches are checked but not run, and device memory holds no data.
    pub launch_only: bool,
    pub peer: Peer,
    /// Whether the program may pin memory of its own.
    pub register: bool,
    /// Whether a stream may be captured.
    pub capture: bool,
    /// Kernels whose names start so fault, as one that works only in the simulator might.
    pub failing: Option<String>,
    /// Kernels whose names start so never end.
    pub hanging: Option<String>,
    /// The seed of the pauses round a kernel's flags.
    pub delays: Option<u64>,
    /// Each GPU runs its work one at a time, in the order that it was queued.
    pub serial: bool,
}

impl Settings {
    pub fn from_env() -> Result<Self, String> {
        let variable = |name: &str| std::env::var_os(format!("GRADWIRE_SIM_{name}"));
        Self::read(|name| variable(name).map(|value| value.to_string_lossy().into_owned()))
    }

    /// Reads settings by their names, which lack the prefix.
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let invalid = |name: &str, wanted: &str| {
            let given = variable(name).unwrap_or_default();
            format!("GRADWIRE_SIM_{name} is {given:?}, but must be {wanted}")
        };
        let number = |name: &str, default: usize, range: RangeInclusive<usize>| {
            let wanted = format!("a number from {} to {}", range.start(), range.end());
            let number = variable(name).map_or(Some(default), |text| text.parse().ok());
            number.filter(|number| range.contains(number)).ok_or_else(|| invalid(name, &wanted))
        };
        let version = |name: &str, default: Version| {
            variable(name).map_or(Some(default), |text| {
                let (major, minor) = text.split_once('.')?;
                Some((major.parse::<u8>().ok()?.into(), minor.parse::<u8>().ok()?.into()))
            })
        };
        let mut architecture = version("CAPABILITY", (8, 0))
            .and_then(Architecture::of)
            .ok_or_else(|| invalid("CAPABILITY", "7.0, 7.5, 8.0, 8.6, 8.9, 9.0, 10.0 or 12.0"))?;
        architecture.multiprocessors =
            number("MULTIPROCESSORS", architecture.multiprocessors, 1..=1024)?;
        let peer = match variable("PEER").as_deref() {
            None | Some("on") => Peer::On,
            Some("denied") => Peer::Denied,
            Some("broken") => Peer::Broken,
            Some(_) => return Err(invalid("PEER", "on, denied or broken")),
        };
        let allowed = |name: &str| match variable(name).as_deref() {
            None | Some("on") => Ok(true),
            Some("denied") => Ok(false),
            Some(_) => Err(invalid(name, "on or denied")),
        };
        let delays = variable("DELAYS").map(|seed| seed.parse()).transpose();
        Ok(Self {
            host: digest(std::fs::read("/proc/sys/kernel/hostname").ok()),
            gpus: number("GPUS", 1, 0..=64)?,
            architecture,
            memory: number("MEMORY", 16 << 30, 0..=1 << 40)?,
            driver: version("DRIVER", (13, 0))
                .ok_or_else(|| invalid("DRIVER", "a CUDA version, such as 12.4"))?,
            launch_only: number("LAUNCH_ONLY", 0, 0..=1)? == 1,
            peer,
            register: allowed("REGISTER")?,
            capture: allowed("CAPTURE")?,
            failing: variable("FAILING"),
            hanging: variable("HANGING"),
            delays: delays.map_err(|_| invalid("DELAYS", "a seed, such as 7"))?,
            serial: number("SERIAL", 0, 0..=1)? == 1,
        })
    }
}
