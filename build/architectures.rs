//! Which GPUs the kernels are compiled for.

use super::toolkit::Toolkit;
use super::{Result, variable};

const DEFAULT: [u32; 7] = [75, 80, 86, 89, 90, 100, 120];
/// The PTX versions of the kernels: Turing's lacks `cp.async`, tf32 and bf16. Each serves every
/// architecture up to the next, so nvcc's slow front end runs twice at most.
const PTX: [u32; 2] = [75, 80];

/// The architecture whose own instructions some files use. nvcc calls that target `90a`.
const HOPPER: u32 = 90;

pub struct Architectures {
    codes: Vec<u32>,
    /// Whether the files for sm_90a alone are built.
    hopper: bool,
}

/// What one file is compiled for.
pub struct Targets {
    /// Each version of PTX.
    pub ptx: Vec<u32>,
    /// nvcc's flags for those and for the machine codes.
    pub flags: Vec<String>,
}

impl Architectures {
    pub fn choose(toolkit: &Toolkit) -> Result<Self> {
        let mut known = toolkit.machine_codes()?;
        known.retain(|&code| code >= PTX[0]);
        known.sort_unstable();
        let Some(list) = variable("GRADWIRE_CUDA_ARCHS") else {
            let codes = DEFAULT.into_iter().filter(|code| known.contains(code)).collect();
            return Ok(Self { codes, hopper: true });
        };
        let refuse = |word: &str| {
            format!(
                "GRADWIRE_CUDA_ARCHS: cannot build for \"{word}\". Give a list such as 80,90, \
                 from those that this nvcc and gradwire both support: {known:?}"
            )
        };
        let (mut chosen, mut hopper) = (Vec::new(), false);
        for word in list.split([',', ';', ' ']).filter(|word| !word.is_empty()) {
            let name = word.trim_start_matches("sm_").replace('.', "");
            if name == format!("{HOPPER}a") {
                hopper = true;
            } else {
                let code = name.parse().ok().filter(|code| known.contains(code));
                chosen.push(code.ok_or_else(|| refuse(word))?);
            }
        }
        // Such a GPU needs the other kernels too, at least as PTX.
        if hopper && chosen.iter().all(|&code| code < PTX[1]) {
            chosen.push(HOPPER);
        }
        if chosen.is_empty() {
            return Err(refuse(&list).into());
        }
        chosen.sort_unstable();
        chosen.dedup();
        Ok(Self { hopper: hopper || chosen.contains(&HOPPER), codes: chosen })
    }

    pub fn machine_codes(&self) -> &[u32] {
        &self.codes
    }

    /// For the file of this name, unless it is left out. One that ends in `_hopper` is for sm_90a.
    pub fn targets(&self, stem: &str) -> Option<Targets> {
        let flag = |ptx: &str, codes: &str| {
            format!("--generate-code=arch=compute_{ptx},code=[{codes}compute_{ptx}]")
        };
        if stem.ends_with("_hopper") {
            let flags = vec![flag(&format!("{HOPPER}a"), &format!("sm_{HOPPER}a,"))];
            return self.hopper.then(|| Targets { ptx: vec![HOPPER], flags });
        }
        let ptx: Vec<_> =
            PTX.into_iter().filter(|&ptx| self.made_from(ptx).next().is_some()).collect();
        let codes = |ptx| self.made_from(ptx).map(|code| format!("sm_{code},")).collect::<String>();
        let flags = ptx.iter().map(|&ptx| flag(&ptx.to_string(), &codes(ptx))).collect();
        Some(Targets { ptx, flags })
    }

    fn made_from(&self, ptx: u32) -> impl Iterator<Item = u32> {
        let source = |code: u32| PTX.into_iter().rfind(|&ptx| ptx <= code);
        self.codes.iter().copied().filter(move |&code| source(code) == Some(ptx))
    }
}
