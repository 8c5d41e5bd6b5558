//! Compiling one file of kernels, unless a cache already holds the result for the same inputs.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::architectures::{Architectures, Targets};
use super::toolkit::{Toolkit, run};
use super::{Result, variable};

const FOLDER: &str = "cuda";
/// Denormal f32 count as zero, as they do on the CPU.
const FLAGS: [&str; 4] = ["--fatbin", "-std=c++17", "-ftz=true", "-Xfatbin=-compress-all"];
/// What nvcc itself reads from the environment.
const VARIABLES: [&str; 3] = ["NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN"];

/// A compiled file.
pub struct Image {
    pub fatbin: PathBuf,
    /// The kernels' names in each version of PTX.
    pub kernels: Vec<(u32, Vec<String>)>,
}

pub struct Compiler<'a> {
    toolkit: &'a Toolkit,
    architectures: &'a Architectures,
    out: &'a Path,
    /// `GRADWIRE_CUDA_CACHE`, which other builds may be using too.
    shared_cache: Option<PathBuf>,
    /// The hash of all that decides a fatbin, but for its sources and targets.
    settings: DefaultHasher,
}

pub fn sources() -> Result<Vec<PathBuf>> {
    println!("cargo::rerun-if-changed={FOLDER}");
    let mut sources = entries(Path::new(FOLDER))?;
    sources.retain(|path| path.extension().is_some_and(|extension| extension == "cu"));
    Ok(sources)
}

impl<'a> Compiler<'a> {
    pub fn new(
        toolkit: &'a Toolkit,
        architectures: &'a Architectures,
        out: &'a Path,
    ) -> Result<Self> {
        let shared_cache = variable("GRADWIRE_CUDA_CACHE").map(PathBuf::from);
        if let Some(cache) = shared_cache.as_deref().filter(|cache| cache.is_relative()) {
            let cache = cache.display();
            return Err(format!("GRADWIRE_CUDA_CACHE must be an absolute path, not {cache}").into());
        }
        let settings = DefaultHasher::new();
        let mut compiler = Self { toolkit, architectures, out, shared_cache, settings };
        let command = compiler.command();
        let flags: Vec<_> = command.get_args().collect();
        (&toolkit.identity, flags, VARIABLES.map(variable)).hash(&mut compiler.settings);
        Ok(compiler)
    }

    /// None for a file that no chosen architecture can run.
    pub fn compile(&self, source: &Path) -> Result<Option<Image>> {
        let stem = source.file_stem().unwrap_or_default().to_string_lossy();
        let image = self.architectures.targets(&stem).map(|it| self.image(source, &stem, &it));
        image.transpose().map_err(|error| format!("{}: {error}", source.display()).into())
    }

    fn command(&self) -> Command {
        let mut command = self.toolkit.command();
        command.args(FLAGS).arg(format!("-I{FOLDER}"));
        command
    }

    fn image(&self, source: &Path, stem: &str, targets: &Targets) -> Result<Image> {
        let shelf = self.shared_cache.clone().unwrap_or(self.out.join("cache")).join(stem);
        fs::create_dir_all(&shelf)
            .map_err(|error| format!("cannot create {}: {error}", shelf.display()))?;
        let mut hasher = self.settings.clone();
        targets.flags.hash(&mut hasher);
        hash_with_includes(source, &mut hasher, &mut BTreeSet::new())?;
        let entry = shelf.join(format!("{:016x}", hasher.finish()));

        if !entry.is_dir() {
            if self.shared_cache.is_none() {
                fs::remove_dir_all(&shelf)?;
                fs::create_dir(&shelf)?;
            }
            // Another build may be making the same entry: wait for it, and use its work.
            let lock = File::create(entry.with_extension("lock"))?;
            lock.lock()?;
            if !entry.is_dir() {
                self.fill(&entry, source, stem, targets)?;
            }
        }

        // The library embeds a copy, so that the cache can be deleted at any time.
        let fatbin = self.out.join(format!("{stem}.fatbin"));
        fs::copy(entry.join("fatbin"), &fatbin)?;
        let mut kernels = Vec::new();
        for &ptx in &targets.ptx {
            let text = fs::read_to_string(entry.join(format!("{ptx}.ptx")))?;
            kernels.push((ptx, kernel_names(&text)));
        }
        Ok(Image { fatbin, kernels })
    }

    /// Makes the folder `entry`, whole or not at all, with the fatbin and each PTX.
    fn fill(&self, entry: &Path, source: &Path, stem: &str, targets: &Targets) -> Result<()> {
        let partial = entry.with_extension("partial");
        let steps = partial.join("steps");
        fs::create_dir_all(&steps)?;
        let mut command = self.command();
        command.args(&targets.flags).args(["--keep", "--keep-dir"]).arg(&steps);
        run(command.arg("-o").arg(partial.join("fatbin")).arg(source))?;
        let versions = &targets.ptx;
        for ptx in versions {
            // nvcc names the version only where there are several.
            let version =
                if versions.len() > 1 { format!(".compute_{ptx}") } else { String::new() };
            let kept = steps.join(format!("{stem}{version}.ptx"));
            fs::rename(kept, partial.join(format!("{ptx}.ptx")))?;
        }
        fs::remove_dir_all(steps)?;
        Ok(fs::rename(partial, entry)?)
    }
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let unreadable = |error| format!("cannot read {}: {error}", folder.display());
    let paths = fs::read_dir(folder).map_err(unreadable)?.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

/// Hashes a file and each of ours that it may include. The toolkit's own are in the settings.
fn hash_with_includes(
    file: &Path,
    hasher: &mut DefaultHasher,
    seen: &mut BTreeSet<PathBuf>,
) -> Result<()> {
    if !seen.insert(file.canonicalize()?) {
        return Ok(());
    }
    let text = fs::read_to_string(file)?;
    text.hash(hasher);
    let folders = [file.parent().unwrap_or(Path::new("")), Path::new(FOLDER)];
    for line in text.lines() {
        let directive = line.trim_start().strip_prefix('#').map(str::trim_start);
        let name = directive.and_then(|directive| directive.strip_prefix("include"));
        let Some(name) = name.and_then(|name| name.split(['"', '<', '>']).nth(1)) else { continue };
        for header in folders.map(|folder| folder.join(name)) {
            if header.is_file() {
                hash_with_includes(&header, hasher, seen)?;
            }
        }
    }
    Ok(())
}

fn kernel_names(ptx: &str) -> Vec<String> {
    let entries = ptx.lines().filter_map(|line| line.strip_prefix(".visible .entry "));
    entries.filter_map(|entry| entry.split('(').next()).map(str::to_owned).collect()
}
