//! Where NCCL is found, and what is said of a library that will not do.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use gradwire::comm::Transport;

use crate::{assert_mentions, case, forge, lines_of, route, script, set, stand_in};

const UNSET: &str = "GRADWIRE_NCCL=";
const WHEEL: &str = "lib/python3.12/site-packages/nvidia/nccl/lib";

/// Puts the stand-in under `folder`, with the CUDA version in its banner replaced.
fn install(folder: &Path, cuda: &str) -> PathBuf {
    let mut bytes = fs::read(stand_in()).unwrap();
    let banner = bytes.windows(7).position(|window| window == b"+cuda12").unwrap();
    bytes[banner + 5..banner + 7].copy_from_slice(cuda.as_bytes());
    fs::create_dir_all(folder).unwrap();
    let file = folder.join("libnccl.so.2");
    fs::write(&file, bytes).unwrap();
    file
}

/// A system's own NCCL comes before any wheel. This hides it behind a file that does not load.
fn hide_the_systems(folder: &Path) -> String {
    let hiding = folder.join("hiding");
    fs::create_dir_all(&hiding).unwrap();
    fs::write(hiding.join("libnccl.so.2"), "").unwrap();
    search_first(&hiding)
}

/// The loader's path, with the simulated driver in this folder too.
fn search_first(folder: &Path) -> String {
    std::os::unix::fs::symlink(&crate::LIBRARIES[0], folder.join("libcuda.so.1")).unwrap();
    set("LD_LIBRARY_PATH", folder)
}

fn takes(words: &[&str]) {
    let route = route(&[0, 1], Transport::Nccl).unwrap();
    assert_eq!(route.transport, Transport::Nccl);
    assert_mentions(&route.reason, words);
}

#[test]
fn the_variable_names_a_file_or_a_folder() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("named/lib");
    let file = || install(&folder, "12");
    let expect = || takes(&["NCCL 2.27.0", "named/lib/libnccl.so.2"]);
    case("file", || vec![set("GRADWIRE_NCCL", file())], expect);
    case("folder", || vec![set("GRADWIRE_NCCL", &folder)], expect);
    case("prefix", || vec![set("GRADWIRE_NCCL", folder.parent().unwrap())], expect);
}

#[test]
fn a_wrong_variable_is_an_error_and_starts_no_search() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path();
    let wrong: [(&str, &dyn Fn() -> PathBuf); 6] = [
        ("No such file", &|| folder.join("absent.so")),
        ("that folder has no libnccl.so.2", &|| folder.into()),
        ("does not load", &|| Path::new(env!("CARGO_MANIFEST_DIR")).join("Cargo.toml")),
        ("undefined symbol: ncclGetVersion", &|| crate::LIBRARIES[0].clone()),
        ("is older than 2.26.0", &|| forge(folder, 22501, "")),
        ("needs CUDA 99, and the driver has CUDA 13", &|| install(&folder.join("new"), "99")),
    ];
    for (words, path) in wrong {
        let settings = || {
            install(&folder.join(WHEEL), "12");
            let denied = set("GRADWIRE_SIM_PEER", "denied");
            vec![set("GRADWIRE_NCCL", path()), set("VIRTUAL_ENV", folder), denied]
        };
        case(words, settings, || {
            let refusal = route(&[0, 1], Transport::Auto).unwrap_err();
            assert_mentions(&refusal, &["GRADWIRE_NCCL is", words, "or unset it"]);
        });
    }
}

#[test]
fn without_nccl_auto_goes_on_and_a_request_is_refused() {
    let scratch = tempfile::tempdir().unwrap();
    let refused = |words: &str| {
        assert_mentions(&route(&[0, 1], Transport::Nccl).unwrap_err(), &[words]);
        let route = route(&[0, 1], Transport::Auto).unwrap();
        assert_eq!(route.transport, Transport::Shm);
        assert_mentions(&route.reason, &[words]);
    };
    let denied = || set("GRADWIRE_SIM_PEER", "denied");
    case("off", || vec![set("GRADWIRE_NCCL", "none"), denied()], || refused("is `none`"));
    let absent = || vec![UNSET.into(), hide_the_systems(scratch.path()), denied()];
    case("absent", absent, || refused("was not found; run `pip install nvidia-nccl-cu13`"));
}

#[test]
fn a_wheel_is_found_in_each_kind_of_environment() {
    let variables = [
        ("VIRTUAL_ENV", "home/.local"),
        ("CONDA_PREFIX", "home/.local"),
        ("PYTHONPATH", "home/.local/lib/python3.12/site-packages"),
        ("PATH", "home/.local/bin"),
        ("HOME", "home"),
    ];
    for (variable, value) in variables {
        let scratch = tempfile::tempdir().unwrap();
        let (folder, prefix) = (scratch.path(), scratch.path().join("home/.local"));
        let settings = || {
            install(&prefix.join(WHEEL), "13");
            fs::create_dir(prefix.join("bin")).unwrap();
            fs::write(prefix.join("bin/python3"), "").unwrap();
            vec![UNSET.into(), hide_the_systems(folder), set(variable, folder.join(value))]
        };
        case(variable, settings, || takes(&[WHEEL]));
    }
}

#[test]
fn the_search_takes_the_first_that_suits_the_driver() {
    for (cuda, expected) in [("13", "system/libnccl.so.2"), ("14", WHEEL)] {
        let scratch = tempfile::tempdir().unwrap();
        let (folder, system) = (scratch.path(), scratch.path().join("system"));
        let settings = || {
            install(&system, cuda);
            install(&folder.join(WHEEL), "12");
            vec![UNSET.into(), search_first(&system), set("VIRTUAL_ENV", folder)]
        };
        case(cuda, settings, || takes(&[expected]));
    }
}

/// The wheel that PyTorch brings, and its version.
fn real_wheel() -> Vec<PathBuf> {
    let python = lines_of(&mut script("setup")).remove(0).join("python");
    let source = "import importlib.metadata as m; wheel = m.distribution('nvidia-nccl-cu13')
print(wheel.locate_file('nvidia/nccl'), wheel.version, sep='\\n')";
    lines_of(Command::new(python).args(["-c", source]))
}

/// It loads, gives its version and an id, and then finds that the driver is not NVIDIA's.
#[test]
fn the_real_nccl_goes_as_far_as_it_can_without_a_gpu() {
    let refused = || {
        let library = format!("NCCL {} (", env::var("EXPECTED_VERSION").unwrap());
        let refusal = route(&[0, 1], Transport::Nccl).unwrap_err();
        assert_mentions(&refusal, &[&library, "failed with code 1, unhandled cuda error"]);
        assert_eq!(route(&[0, 1], Transport::Auto).unwrap().transport, Transport::Shm);
    };
    let scratch = tempfile::tempdir().unwrap();
    for way in ["named", "loaded already"] {
        let settings = || {
            let [wheel, version] = real_wheel().try_into().unwrap();
            let mut settings =
                vec![set("EXPECTED_VERSION", version), set("GRADWIRE_SIM_PEER", "denied")];
            if way == "named" {
                settings.push(set("GRADWIRE_NCCL", wheel));
            } else {
                // It wins over one that the loader would find, and that works.
                install(scratch.path(), "12");
                let loaded = set("LD_PRELOAD", wheel.join("lib/libnccl.so.2"));
                settings.extend([UNSET.into(), search_first(scratch.path()), loaded]);
            }
            settings
        };
        case(way, settings, refused);
    }
}
