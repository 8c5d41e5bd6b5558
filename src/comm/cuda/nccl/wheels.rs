//! Where pip puts NVIDIA's NCCL wheels. No Python is run to ask.

use std::path::{Path, PathBuf};
use std::{env, fs};

use super::library::FILE;

/// The wheels' libraries, nearest first: on `PYTHONPATH`, in the active environment, beside each
/// Python on `PATH`, and among the user's and the system's packages.
pub(super) fn libraries() -> Vec<PathBuf> {
    let list = |name| {
        let value = env::var_os(name).unwrap_or_default();
        // An empty or relative entry would load code from wherever the program happens to run.
        env::split_paths(&value).filter(|path| path.is_absolute()).collect::<Vec<_>>()
    };
    let pythons = list("PATH").into_iter().filter(|folder| folder.join("python3").exists());
    let prefixes = (list("VIRTUAL_ENV").into_iter().chain(list("CONDA_PREFIX")))
        .chain(pythons.filter_map(|folder| folder.parent().map(Path::to_owned)))
        .chain(list("HOME").into_iter().map(|home| home.join(".local")))
        .chain(["/usr/local".into()]);

    let mut found = Vec::new();
    for packages in list("PYTHONPATH").into_iter().chain(prefixes.flat_map(package_folders)) {
        let library = packages.join("nvidia/nccl/lib").join(FILE);
        if library.is_file() && !found.contains(&library) {
            found.push(library);
        }
    }
    found
}

fn package_folders(prefix: PathBuf) -> Vec<PathBuf> {
    let entries = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
    let mut pythons: Vec<_> = entries
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python3"))
        .map(|entry| entry.path())
        .collect();
    // Every rank must come upon the same one first.
    pythons.sort();
    let names = ["site-packages", "dist-packages"];
    pythons.iter().flat_map(|python| names.map(|name| python.join(name))).collect()
}
