//! What the simulator tells the outside: faults always, and a JSON Lines report on request.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use serde::Serialize;

use super::Handle;
use crate::{Counters, Link, Site, Totals};

/// A line of the report. `docs/simulator.md` describes the fields.
#[derive(Serialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub enum Record<'a> {
    Module {
        kernels: BTreeMap<u32, Vec<String>>,
    },
    Allocate {
        memory: &'a str,
        bytes: usize,
    },
    Copy {
        direction: &'a str,
        bytes: usize,
        pinned: bool,
        stream: Handle,
    },
    Launch {
        kernel: &'a str,
        ptx: u32,
        device: usize,
        stream: Handle,
        grid: [u32; 3],
        block: [u32; 3],
        in_graph: bool,
    },
    Instantiate {
        kernels: usize,
        events: usize,
    },
    Graph {
        device: usize,
        stream: Handle,
        kernels: usize,
    },
    Run {
        kernel: &'a str,
        ptx: u32,
        device: usize,
        totals: Totals,
        links: &'a [Link],
        main_loop: Option<Box<MainLoop<'a>>>,
    },
    Wait {
        call: &'a str,
        device: usize,
        stream: Option<Handle>,
        ran: usize,
        left: usize,
    },
    Calls {
        counts: &'a BTreeMap<&'static str, u64>,
    },
    Fault {
        message: &'a str,
    },
}

#[derive(Serialize)]
pub struct MainLoop<'a> {
    most_trips: u64,
    totals: Totals,
    /// Its instructions that met bank conflicts, or loaded more sectors than their bytes need.
    wasteful: Vec<&'a Site>,
}

impl<'a> MainLoop<'a> {
    pub fn of(counters: &'a Counters) -> Option<Box<Self>> {
        let index = counters.main_loop()?;
        let wastes = |totals: Totals| totals.bank_conflicts() + totals.global_loads.excess() > 0;
        let sites = counters.sites.iter().filter(|site| site.loops.contains(&index));
        Some(Box::new(Self {
            most_trips: counters.loops[index].most_trips,
            totals: counters.loops[index].totals,
            wasteful: sites.filter(|site| wastes(site.totals)).collect(),
        }))
    }
}

#[derive(Default)]
pub struct Report {
    file: Option<File>,
    /// How often the program has called each function.
    calls: BTreeMap<&'static str, u64>,
}

impl Report {
    pub fn from_env() -> Result<Self, String> {
        let Some(folder) = std::env::var_os("GRADWIRE_SIM_REPORT") else {
            return Ok(Self::default());
        };
        Self::create(Path::new(&folder))
            .map_err(|error| format!("cannot write a report in {}: {error}", folder.display()))
    }

    /// Starts a new file in `folder`, which may hold those of other processes and earlier runs.
    pub fn create(folder: &Path) -> io::Result<Self> {
        std::fs::create_dir_all(folder)?;
        let mut serial = 0;
        loop {
            match File::create_new(folder.join(format!("{}-{serial}.jsonl", std::process::id()))) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => serial += 1,
                result => return Ok(Self { file: Some(result?), ..Self::default() }),
            }
        }
    }

    pub fn is_on(&self) -> bool {
        self.file.is_some()
    }

    /// Adds a line in one write, so that a process that is killed leaves whole lines.
    pub fn write(&mut self, record: &Record<'_>) {
        let Some(file) = &mut self.file else { return };
        let line = serde_json::to_string(record).map_err(io::Error::from);
        if let Err(error) = line.and_then(|line| file.write_all((line + "\n").as_bytes())) {
            self.file = None;
            announce(&format!("cannot write the report: {error}"));
        }
    }

    pub fn count(&mut self, call: &'static str) {
        if self.is_on() {
            *self.calls.entry(call).or_default() += 1;
        }
    }

    pub fn write_calls(&mut self) {
        let counts = std::mem::take(&mut self.calls);
        self.write(&Record::Calls { counts: &counts });
    }

    pub fn fault(&mut self, message: &str) {
        self.write(&Record::Fault { message });
        announce(message);
    }
}

/// Prints a fault, and adds it to the file from which `scripts/simulate` learns of it.
pub fn announce(message: &str) {
    // The program may have closed its standard error, which must not hide the fault.
    let _ = io::stderr().write_all(format!("simulator: {message}\n").as_bytes());
    // The simulator's own tests make faults on purpose.
    if let Some(path) = std::env::var_os("GRADWIRE_SIM_FAULTS").filter(|_| !cfg!(test)) {
        let line = message.replace('\n', " ") + "\n";
        let file = File::options().append(true).open(path);
        if file.and_then(|mut file| file.write_all(line.as_bytes())).is_err() {
            // Nothing else would make the run fail.
            std::process::abort();
        }
    }
}
