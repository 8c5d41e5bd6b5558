//! Loading modules as a driver would choose among their code, and launching their kernels.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use super::graph::Node;
use super::queue::Nanoseconds;
use super::report::{MainLoop, Record};
use super::settings::Version;
use super::work::Work;
use super::{Call, Code, Driver, Error, Handle, Result, fatbin, stale};
use crate::{Conditions, Counters, Fault, FaultKind, Kernel, Launch, Memory, Module};

/// The time model: a fixed cost, and one for each wave of blocks that fills the GPU.
const LAUNCH_TIME: Nanoseconds = 3000;
const WAVE_TIME: Nanoseconds = 2000;

pub struct Loaded {
    pub gpu: usize,
    module: Module,
    /// The functions that the program has asked for.
    functions: BTreeMap<String, Handle>,
}

pub struct Function {
    pub module: Handle,
    pub kernel: Arc<Kernel>,
    /// The shared memory, static and dynamic together, that a block may have.
    shared_limit: usize,
}

/// A launch that waits in a stream.
#[derive(Clone)]
pub struct Launched {
    pub function: Handle,
    kernel: Arc<Kernel>,
    /// The architecture of its PTX.
    ptx: u32,
    launch: Launch,
    parameters: Vec<u8>,
    fate: Fate,
}

/// What the settings have in store for a kernel.
#[derive(Clone, Copy)]
enum Fate {
    Runs,
    Fails,
    Hangs,
}

impl Launched {
    pub fn run(
        &self,
        memory: &Memory,
        conditions: &Conditions<'_>,
    ) -> std::result::Result<Counters, Fault> {
        let kind = match self.fate {
            Fate::Runs => {
                return self.kernel.run_under(&self.launch, &self.parameters, memory, conditions);
            }
            Fate::Fails => FaultKind::Trap,
            Fate::Hangs => {
                while !conditions.stop.is_some_and(|stop| stop.load(Relaxed)) {
                    conditions.on_wait.inspect(|on_wait| on_wait());
                    thread::sleep(Duration::from_millis(20));
                }
                FaultKind::Stopped
            }
        };
        let kernel = Some(self.kernel.name().to_owned());
        Err(Fault { kernel, ..Fault::new(kind, "the simulator was asked to break this kernel") })
    }

    pub fn record<'a>(&'a self, device: usize, counters: &'a Counters) -> Record<'a> {
        Record::Run {
            kernel: self.kernel.name(),
            ptx: self.ptx,
            device,
            totals: counters.totals,
            links: &counters.links,
            main_loop: MainLoop::of(counters),
        }
    }
}

/// The CUDA version that introduced a version of PTX.
fn toolkit((major, minor): Version) -> Version {
    // CUDA 12.6 kept the PTX of 12.5.
    (major + 4, if major == 8 && minor > 5 { minor + 1 } else { minor })
}

impl Driver {
    fn load(&mut self, gpu: usize, image: &[u8]) -> Result<Handle> {
        let (module, has_machine_code) = if image.starts_with(&fatbin::MAGIC) {
            self.choose(&fatbin::entries(image)?)?
        } else if image.starts_with(b"\x7fELF") {
            return Err(Error::unsupported("cubins: give it PTX, or a fatbin that holds PTX"));
        } else {
            (Module::parse(&String::from_utf8_lossy(image))?, false)
        };
        if module.target() > self.settings.architecture.number {
            return Err(Error::Refused(Code::NoBinaryForGpu));
        }
        // Machine code loads on any driver of its toolkit's major version. PTX needs the minor too.
        let (major, minor) = toolkit(module.version());
        if self.settings.driver < (major, if has_machine_code { 0 } else { minor }) {
            return Err(Error::Refused(Code::UnsupportedPtx));
        }
        let handle = self.new_handle();
        self.modules.insert(handle, Loaded { gpu, module, functions: BTreeMap::new() });
        Ok(handle)
    }

    /// Takes the newest PTX that suits the GPU, and says whether machine code suits it too.
    fn choose(&mut self, entries: &[fatbin::Entry<'_>]) -> Result<(Module, bool)> {
        let gpu = self.settings.architecture.number;
        let has_machine_code = entries.iter().any(|entry| !entry.is_ptx() && entry.runs_on(gpu));
        let all_ptx = || entries.iter().filter(|entry| entry.is_ptx());
        let newest = all_ptx().filter(|entry| entry.runs_on(gpu)).max_by_key(|e| e.architecture);
        let newest = match newest {
            Some(entry) => entry,
            None if has_machine_code => {
                return Err(Error::unsupported(format!("machine code: add PTX for sm_{gpu}")));
            }
            None => return Err(Error::Refused(Code::NoBinaryForGpu)),
        };
        if self.report.is_on() {
            let mut kernels = BTreeMap::new();
            for entry in all_ptx() {
                let module = Module::parse(&entry.text()?)?;
                let names = module.kernels().iter().map(|kernel| kernel.name().to_owned());
                kernels.insert(entry.architecture, names.collect());
            }
            self.report.write(&Record::Module { kernels });
        }
        Ok((Module::parse(&newest.text()?)?, has_machine_code))
    }

    fn module(&self, module: Handle) -> Result<&Loaded> {
        let loaded = self.modules.get(&module).ok_or_else(|| stale("module", module))?;
        self.usable(loaded.gpu)?;
        Ok(loaded)
    }

    pub fn function(&self, function: Handle) -> Result<&Function> {
        self.functions.get(&function).ok_or_else(|| stale("function", function))
    }

    /// An attribute, by its number in `CUfunction_attribute`.
    pub fn function_attribute(&self, function: Handle, attribute: u32) -> Result<usize> {
        let Function { module, kernel, shared_limit } = self.function(function)?;
        Ok(match attribute {
            0 => kernel.most_threads().unwrap_or(1024) as usize,
            1 => kernel.static_shared()?,
            5 => self.module(*module)?.module.target() as usize,
            6 => self.settings.architecture.number as usize,
            8 => shared_limit.saturating_sub(kernel.static_shared()?),
            _ => return Err(Error::unsupported(format!("function attribute {attribute}"))),
        })
    }

    /// Sets how much dynamic shared memory a function's blocks may have.
    pub fn opt_in(&mut self, function: Handle, dynamic_shared: usize) -> Result<()> {
        let limit = self.function(function)?.kernel.static_shared()?.saturating_add(dynamic_shared);
        let most = self.settings.architecture.most_shared_kib * 1024;
        if limit > most {
            return Err(Error::invalid(format!("{limit} bytes of shared memory, over {most}")));
        }
        self.functions.entry(function).and_modify(|function| function.shared_limit = limit);
        Ok(())
    }
}

/// As with lazy loading, code comes and goes only once the GPU's started work is done.
impl Call {
    /// Loads a fatbin or the text of PTX.
    pub fn load_module(&mut self, gpu: usize, image: &[u8]) -> Result<Handle> {
        self.settle(gpu)?;
        self.load(gpu, image)
    }

    pub fn unload_module(&mut self, module: Handle) -> Result<()> {
        let gpu = self.module(module)?.gpu;
        self.settle(gpu)?;
        self.may_wait(gpu, None);
        self.modules.remove(&module);
        self.functions.retain(|_, function| function.module != module);
        Ok(())
    }

    pub fn find_function(&mut self, module: Handle, name: &str) -> Result<Handle> {
        let loaded = self.module(module)?;
        if !loaded.functions.contains_key(name) {
            self.settle(loaded.gpu)?;
        }
        let loaded = self.module(module)?;
        if let Some(&handle) = loaded.functions.get(name) {
            return Ok(handle);
        }
        let kernel = loaded.module.kernel(name).ok_or(Error::Refused(Code::NotFound))?;
        let (handle, shared_limit) = (self.new_handle(), Launch::DEFAULT_SHARED_LIMIT);
        self.functions.insert(handle, Function { module, kernel, shared_limit });
        self.modules.entry(module).and_modify(|loaded| {
            loaded.functions.insert(name.to_owned(), handle);
        });
        Ok(handle)
    }

    /// Checks a launch against all limits, and queues it.
    pub fn launch(
        &mut self,
        gpu: usize,
        function: Handle,
        launch: Launch,
        parameters: Vec<u8>,
        stream: Handle,
    ) -> Result<()> {
        let stream = self.own_stream(gpu, stream)?;
        let Function { module, ref kernel, shared_limit } = *self.function(function)?;
        let (kernel, loaded) = (kernel.clone(), self.module(module)?);
        if loaded.gpu != gpu {
            let (name, owner) = (kernel.name(), loaded.gpu);
            let message = format!("{name} was loaded on GPU {owner}, but is launched on GPU {gpu}");
            return Err(Error::Fault(Code::InvalidHandle, message));
        }
        let (ptx, launch) = (loaded.module.target(), Launch { shared_limit, ..launch });
        kernel.check(&launch)?;
        let named = |start: &Option<String>| start.iter().any(|it| kernel.name().starts_with(it));
        let fate = match (named(&self.settings.failing), named(&self.settings.hanging)) {
            (true, _) => Fate::Fails,
            (_, true) => Fate::Hangs,
            _ => Fate::Runs,
        };
        let launched = Launched { function, kernel, ptx, launch, parameters, fate };
        if self.captures.contains_key(&stream) {
            return self.capture(stream, Node::Kernel(launched));
        }
        self.queue_kernel(stream, launched, false)
    }

    pub fn queue_kernel(
        &mut self,
        stream: Handle,
        launched: Launched,
        in_graph: bool,
    ) -> Result<()> {
        let Launched { ref kernel, ptx, launch: Launch { grid, block, .. }, .. } = launched;
        let (kernel, device) = (kernel.name(), self.gpus[self.queue(stream)?.gpu].physical);
        self.report.write(&Record::Launch { kernel, ptx, device, stream, grid, block, in_graph });
        let duration = self.duration(&launched.launch);
        self.enqueue(stream, Work::Kernel(launched), duration, None).map(drop)
    }

    fn duration(&self, launch: &Launch) -> Nanoseconds {
        let resident = self.settings.architecture.resident_threads();
        let sides = launch.grid.into_iter().map(u64::from);
        let waves = sides.fold(launch.threads(), u64::saturating_mul).div_ceil(resident as u64);
        LAUNCH_TIME + WAVE_TIME * waves.min(u32::MAX.into())
    }
}
