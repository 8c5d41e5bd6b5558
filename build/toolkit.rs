//! Finding and running nvcc.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Result, variable};

/// The oldest release that the kernels are checked with.
const OLDEST: (u32, u32) = (12, 4);
const ROOT_VARIABLES: [&str; 4] = ["CUDA_PATH", "CUDA_HOME", "CUDA_ROOT", "CUDA_TOOLKIT_ROOT_DIR"];
const USUAL_ROOTS: [&str; 2] = ["/usr/local/cuda", "/opt/cuda"];
const CURE: &str = "Install CUDA 12.4 or later and set CUDA_PATH to it; or, in a checkout, put \
    `scripts/with-cuda` before the command, which fetches a toolkit without root; or leave out \
    `--features cuda`.";

pub struct Toolkit {
    nvcc: PathBuf,
    tool: cc::Tool,
    pub version: (u32, u32),
    /// All that `nvcc --version` prints, which names the exact build.
    pub identity: String,
}

impl Toolkit {
    pub fn find() -> Result<Self> {
        let nvcc = find_nvcc()?;
        // An upgrade in place must rebuild the kernels.
        println!("cargo::rerun-if-changed={}", nvcc.display());
        let identity = run(Command::new(&nvcc).arg("--version"))?;
        let version = release(&identity)
            .ok_or_else(|| format!("{} does not answer as nvcc does. {CURE}", nvcc.display()))?;
        if version < OLDEST {
            let (nvcc, (major, minor)) = (nvcc.display(), version);
            return Err(format!("{nvcc} is CUDA {major}.{minor}, which is too old. {CURE}").into());
        }
        let tool = configure(&nvcc)?;
        Ok(Self { nvcc, tool, version, identity })
    }

    /// nvcc, set up for the target's C++ compiler.
    pub fn command(&self) -> Command {
        self.tool.to_command()
    }

    /// The architectures that this nvcc makes machine code for.
    pub fn machine_codes(&self) -> Result<Vec<u32>> {
        let list = run(Command::new(&self.nvcc).arg("--list-gpu-code"))?;
        Ok(list.lines().filter_map(|line| line.trim().strip_prefix("sm_")?.parse().ok()).collect())
    }
}

/// Runs a command, and returns what it printed. Its warnings become cargo's.
pub fn run(command: &mut Command) -> Result<String> {
    // Never print the command itself: cc puts the whole environment in it.
    let program = Path::new(command.get_program()).display().to_string();
    let output = command.output().map_err(|error| format!("cannot run {program}: {error}"))?;
    let remarks = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() {
        return Err(format!("{program} failed ({}):\n{}", output.status, remarks.trim_end()).into());
    }
    for line in remarks.lines().filter(|line| !line.is_empty()) {
        println!("cargo::warning={line}");
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn find_nvcc() -> Result<PathBuf> {
    // PATH is not watched, since an editor's and a shell's differ, and each would rebuild.
    let path = env::var_os("PATH").unwrap_or_default();
    let on_path = |name: &str| env::split_paths(&path).map(|dir| dir.join(name)).collect();
    let candidates: Vec<PathBuf> = match variable("NVCC") {
        Some(named) if named.contains('/') => vec![named.into()],
        Some(named) => on_path(&named),
        None => {
            let in_root = |root: &str| Path::new(root).join("bin/nvcc");
            let named = ROOT_VARIABLES.into_iter().filter_map(variable).map(|root| in_root(&root));
            named.chain(on_path("nvcc")).chain(USUAL_ROOTS.map(in_root)).collect()
        }
    };
    let Some(nvcc) = candidates.into_iter().find(|candidate| candidate.is_file()) else {
        let places = match variable("NVCC") {
            Some(named) => format!("NVCC is {named}, which does not exist"),
            None => format!(
                "no nvcc is in {}, PATH, {}",
                ROOT_VARIABLES.join(", "),
                USUAL_ROOTS.join(" or ")
            ),
        };
        return Err(format!("the feature `cuda` needs a CUDA toolkit, but {places}. {CURE}").into());
    };
    // Through a link, nvcc cannot find its headers. A link to ccache must keep its name, though.
    Ok(nvcc.canonicalize().ok().filter(|real| real.ends_with("nvcc")).unwrap_or(nvcc))
}

fn configure(nvcc: &Path) -> Result<cc::Tool> {
    let mut build = cc::Build::new();
    // In a dev profile cc would add -G, which turns off optimisation of device code.
    build
        .cuda(true)
        .cudart("none")
        .debug(false)
        .opt_level(3)
        .warnings(false)
        .inherit_rustflags(false);
    // SAFETY: the build script has started no thread yet. cc wraps the host compiler's flags for
    // nvcc only when it finds nvcc itself, which it does by this variable.
    #[allow(unsafe_code)]
    unsafe {
        env::set_var("NVCC", nvcc);
    }
    Ok(build.try_get_compiler()?)
}

/// Reads "… release 13.0, V13.0.88 …".
fn release(identity: &str) -> Option<(u32, u32)> {
    let (major, minor) = identity.split_once("release ")?.1.split_once(',')?.0.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}
