//! One kernel: its signature, its limits, and running it.

use std::sync::{Arc, OnceLock};

use crate::decode::decode;
use crate::program::Program;
use crate::ptx::{Declaration, integer};
use crate::{Conditions, Counters, Fault, FaultKind, Launch, Memory};

/// The most bytes of parameters that every supported driver and GPU accept.
const MOST_PARAMETER_BYTES: usize = 4096;

/// Where one parameter lies among the bytes that a launch is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parameter {
    /// Its first byte.
    pub offset: usize,
    /// How many bytes it has.
    pub size: usize,
}

/// A kernel of a [`Module`](crate::Module).
pub struct Kernel {
    name: String,
    parameters: Vec<Parameter>,
    /// From `__launch_bounds__`.
    most_threads: Option<u64>,
    required_block: Option<[u32; 3]>,
    source: Source,
    program: OnceLock<Result<Program, Fault>>,
}

/// What decoding a kernel needs.
pub(crate) struct Source {
    pub line: u32,
    pub body: String,
    /// Each parameter's name and offset.
    pub parameters: Vec<(String, usize)>,
    /// The variables of the module.
    pub variables: Arc<[Declaration]>,
}

impl Kernel {
    /// Makes a kernel from its header and its body, each with its first line.
    pub(crate) fn new(
        (header_line, header): (u32, &str),
        (line, body): (u32, &str),
        variables: Arc<[Declaration]>,
    ) -> Result<Self, Fault> {
        let invalid = |message| Fault::invalid_ptx(header_line, message);
        let (_, header) = header.split_once(".entry").unwrap_or_default();
        let (name, rest) = header.split_once('(').unwrap_or((header, ")"));
        let (list, directives) = rest.split_once(')').ok_or(invalid("`)` is missing".into()))?;
        let (mut parameters, mut names, mut end) = (Vec::new(), Vec::new(), 0usize);
        for text in list.split(',').filter(|text| !text.trim().is_empty()) {
            for declared in Declaration::parse(text).map_err(invalid)? {
                let offset = end.next_multiple_of(declared.alignment);
                end = offset + declared.bytes();
                parameters.push(Parameter { offset, size: declared.bytes() });
                names.push((declared.name, offset));
            }
        }
        let (mut most_threads, mut required_block) = (None, None);
        for directive in directives.split('.').skip(1) {
            let (word, numbers) = directive.split_once([' ', '\t']).unwrap_or((directive, ""));
            let mut shape = [1; 3];
            for (side, number) in shape.iter_mut().zip(numbers.split(',')) {
                *side = integer(number).map_err(invalid)? as u32;
            }
            match word {
                "maxntid" => {
                    most_threads = Some(Launch { block: shape, ..Launch::new(1, 1) }.threads())
                }
                "reqntid" => required_block = Some(shape),
                "minnctapersm" | "maxnreg" => {}
                _ => return Err(invalid(format!("unknown directive `.{word}`"))),
            }
        }
        let source = Source { line, body: body.to_owned(), parameters: names, variables };
        let name = name.trim().to_owned();
        Ok(Self {
            name,
            parameters,
            most_threads,
            required_block,
            source,
            program: OnceLock::new(),
        })
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The layout of its parameters.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// The bytes of all its parameters, with the padding between them.
    pub fn parameter_bytes(&self) -> usize {
        self.parameters.last().map_or(0, |last| last.offset + last.size)
    }

    /// The most threads that its launch bounds allow in a block, if it has any.
    pub fn most_threads(&self) -> Option<u64> {
        self.most_threads
    }

    /// The bytes of shared memory that it declares. This decodes it.
    pub fn static_shared(&self) -> Result<usize, Fault> {
        Ok(self.program()?.layout.static_shared)
    }

    /// Checks that every instruction is known and that the launch is within all limits.
    pub fn check(&self, launch: &Launch) -> Result<(), Fault> {
        launch.check().map_err(|fault| self.blame(fault))?;
        let (fixed, threads) = (self.static_shared()?, launch.threads());
        let shared = fixed.saturating_add(launch.dynamic_shared);
        let message = if let Some(most) = self.most_threads.filter(|&most| threads > most) {
            format!("a block has {threads} threads, but the kernel's bounds allow {most}")
        } else if let Some(block) = self.required_block.filter(|&block| block != launch.block) {
            format!("the block is {:?}, but the kernel requires {block:?}", launch.block)
        } else if fixed > Launch::DEFAULT_SHARED_LIMIT {
            format!("{fixed} bytes of static shared memory, over {}", Launch::DEFAULT_SHARED_LIMIT)
        } else if shared > launch.shared_limit {
            format!("{shared} bytes of shared memory, over {}", launch.shared_limit)
        } else if self.parameter_bytes() > MOST_PARAMETER_BYTES {
            format!("{} bytes of parameters, over {MOST_PARAMETER_BYTES}", self.parameter_bytes())
        } else {
            return Ok(());
        };
        Err(self.blame(Fault::new(FaultKind::LaunchLimit, message)))
    }

    /// Checks a launch, and runs it to its end or its first fault.
    ///
    /// `parameters` is laid out as [`parameters`](Self::parameters) says.
    pub fn run(
        &self,
        launch: &Launch,
        parameters: &[u8],
        memory: &Memory,
    ) -> Result<Counters, Fault> {
        self.run_under(launch, parameters, memory, &Conditions::default())
    }

    /// As [`run`](Self::run), under a driver's conditions.
    pub fn run_under(
        &self,
        launch: &Launch,
        parameters: &[u8],
        memory: &Memory,
        conditions: &Conditions,
    ) -> Result<Counters, Fault> {
        self.check(launch)?;
        let (given, wanted) = (parameters.len(), self.parameter_bytes());
        if given != wanted {
            let message = format!("{given} bytes of parameters, but the kernel takes {wanted}");
            return Err(self.blame(Fault::new(FaultKind::LaunchLimit, message)));
        }
        crate::run::run(self.program()?, launch, parameters, memory, conditions)
            .map_err(|f| self.blame(f))
    }

    fn program(&self) -> Result<&Program, Fault> {
        let decoded = self.program.get_or_init(|| decode(&self.source));
        decoded.as_ref().map_err(|fault| self.blame(fault.clone()))
    }

    fn blame(&self, fault: Fault) -> Fault {
        Fault { kernel: Some(self.name.clone()), ..fault }
    }
}
