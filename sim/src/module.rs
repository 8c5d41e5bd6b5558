//! A PTX module. Loading one finds its kernels; each is decoded when it is first launched.

use std::sync::Arc;

use crate::ptx::{Declaration, Item, Scanner};
use crate::{Fault, Kernel};

/// The kernels of one PTX file.
pub struct Module {
    version: (u32, u32),
    target: u32,
    kernels: Vec<Arc<Kernel>>,
}

impl Module {
    /// Reads the outline of a PTX file, which may end in NUL bytes.
    pub fn parse(ptx: &str) -> Result<Self, Fault> {
        let mut scanner = Scanner::new(ptx.trim_end_matches('\0'), 1);
        let (mut version, mut target) = (None, None);
        let (mut variables, mut entries) = (Vec::new(), Vec::new());
        while let Some((line, item)) = scanner.item()? {
            let Item::Text(text) = item else {
                return Err(Fault::invalid_ptx(line, "expected a directive"));
            };
            let has = |directive| text.split([' ', '\t', '\n', '(']).any(|word| word == directive);
            if let Some(number) = text.strip_prefix(".version") {
                let parts = number.trim().split_once('.');
                version = parts.and_then(|(a, b)| Some((a.parse().ok()?, b.parse().ok()?)));
            } else if let Some(names) = text.strip_prefix(".target") {
                let mut numbers = names.split(|c: char| !c.is_ascii_digit());
                target = numbers.find_map(|digits| digits.parse().ok());
            } else if has(".entry") {
                let missing = || Fault::invalid_ptx(line, "this kernel has no body");
                entries.push(((line, text), scanner.body()?.ok_or_else(missing)?));
            } else if has(".func") || has(".section") {
                // A kernel that calls a function is refused when it is decoded.
                scanner.body()?;
            } else if !(has(".address_size") || has(".file") || has(".pragma")) {
                let declared = Declaration::parse(text);
                variables.extend(declared.map_err(|message| Fault::invalid_ptx(line, message))?);
            }
        }
        let (Some(version), Some(target)) = (version, target) else {
            return Err(Fault::invalid_ptx(1, "`.version` or `.target` is missing"));
        };
        let variables: Arc<[Declaration]> = variables.into();
        let kernels = entries
            .into_iter()
            .map(|(header, body)| Kernel::new(header, body, variables.clone()).map(Arc::new))
            .collect::<Result<_, _>>()?;
        Ok(Self { version, target, kernels })
    }

    /// The version of the PTX language, such as `(9, 0)`.
    pub fn version(&self) -> (u32, u32) {
        self.version
    }

    /// The architecture that it was compiled for, such as 80.
    pub fn target(&self) -> u32 {
        self.target
    }

    /// Its kernels, in the order of the file.
    pub fn kernels(&self) -> &[Arc<Kernel>] {
        &self.kernels
    }

    /// The kernel of that name.
    pub fn kernel(&self, name: &str) -> Option<Arc<Kernel>> {
        self.kernels.iter().find(|kernel| kernel.name() == name).cloned()
    }
}
