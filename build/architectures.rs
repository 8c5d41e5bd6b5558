//! Which GPUs the kernels are compiled for.

use super::toolkit::Toolkit;
use super::{Result, variable};

const DEFAULT: [u32; 7] = [75, 80, 86, 89, 90, 100, 120];
/// The PTX versions of the kernels: Turing's lacks `cp.async`, tf32 and bf16. Each serves every
/// architecture up to the next, so nvcc's slow front end runs twice at most.
const PTX: [u32; 2] = [75, 80];

pub struct Architectures(Vec<u32>);

impl Architectures {
    pub fn choose(toolkit: &Toolkit) -> Result<Self> {
        let mut known = toolkit.machine_codes()?;
        known.retain(|&code| code >= PTX[0]);
        known.sort_unstable();
        let Some(list) = variable("GRADWIRE_CUDA_ARCHS") else {
            return Ok(Self(DEFAULT.into_iter().filter(|code| known.contains(code)).collect()));
        };
        let refuse = |word: &str| {
            format!(
                "GRADWIRE_CUDA_ARCHS: cannot build for \"{word}\". Give a list such as 80,90, \
                 from those that this nvcc and gradwire both support: {known:?}"
            )
        };
        let mut chosen = Vec::new();
        for word in list.split([',', ';', ' ']).filter(|word| !word.is_empty()) {
            let code = word.trim_start_matches("sm_").replace('.', "").parse().ok();
            chosen.push(code.filter(|code| known.contains(code)).ok_or_else(|| refuse(word))?);
        }
        if chosen.is_empty() {
            return Err(refuse(&list).into());
        }
        chosen.sort_unstable();
        chosen.dedup();
        Ok(Self(chosen))
    }

    pub fn machine_codes(&self) -> &[u32] {
        &self.0
    }

    /// The PTX versions that the machine codes come from.
    pub fn ptx(&self) -> Vec<u32> {
        PTX.into_iter().filter(|&ptx| self.made_from(ptx).next().is_some()).collect()
    }

    /// nvcc's flags for all of the machine codes and their PTX.
    pub fn flags(&self) -> impl Iterator<Item = String> {
        self.ptx().into_iter().map(|ptx| {
            let codes: String = self.made_from(ptx).map(|code| format!("sm_{code},")).collect();
            format!("--generate-code=arch=compute_{ptx},code=[{codes}compute_{ptx}]")
        })
    }

    fn made_from(&self, ptx: u32) -> impl Iterator<Item = u32> {
        let source = |code: u32| PTX.into_iter().rfind(|&ptx| ptx <= code);
        self.0.iter().copied().filter(move |&code| source(code) == Some(ptx))
    }
}
