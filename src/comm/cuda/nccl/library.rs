//! Finding NCCL at run time, and checking that it will do.

use std::error::Error as _;
use std::ffi::{CStr, OsStr, c_void};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fmt, mem};

use libloading::os::unix::{Library as Handle, RTLD_LAZY, RTLD_LOCAL};

use super::nccl_sys::{Nccl, ncclSuccess};
use super::wheels;

const VARIABLE: &str = "GRADWIRE_NCCL";
pub(super) const FILE: &str = "libnccl.so.2";
/// Before 2.22, NCCL cannot abort several communicators together. Before 2.26, a non-blocking one
/// points into the memory of the thread that last called it, which may have ended.
const OLDEST: Version = Version(22600);
/// The banner is among a library's first constants, ahead of hundreds of megabytes of kernels.
const BANNER_REACH: u64 = 16 << 20;

/// An NCCL that is loaded. The one that [`find`] gives stays so.
pub(super) struct Library {
    pub functions: Nccl,
    pub version: Version,
    pub path: PathBuf,
}

/// As `ncclGetVersion` gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version(pub u32);

/// Why there is no NCCL.
#[derive(Debug)]
pub(super) enum Absence {
    /// Another transport may stand in.
    Unavailable(String),
    /// The user named one that will not do.
    Misnamed(String),
}

/// The process's NCCL, for a driver of this major CUDA version. A failure is not remembered.
pub(super) fn find(driver: u32) -> Result<&'static Library, Absence> {
    static FOUND: OnceLock<Library> = OnceLock::new();
    if let Some(library) = FOUND.get() {
        return Ok(library);
    }
    let library = match env::var_os(VARIABLE).filter(|name| !name.is_empty()) {
        Some(name) if name == "none" => Err(Absence::Unavailable(format!("{VARIABLE} is `none`"))),
        Some(name) => named(name.as_ref(), driver).map_err(|why| {
            Absence::Misnamed(format!(
                "{VARIABLE} is {name:?}, but {why}; set it to {FILE} or its folder, or unset it"
            ))
        }),
        None => search(driver).map_err(Absence::Unavailable),
    }?;
    Ok(FOUND.get_or_init(|| library))
}

fn named(name: &Path, driver: u32) -> Result<Library, String> {
    // Given a bare name, the loader would search.
    let path = std::path::absolute(name).map_err(|error| error.to_string())?;
    if !path.is_dir() {
        return Library::load(&path, driver);
    }
    let files = ["", "lib", "lib64"].map(|folder| path.join(folder).join(FILE));
    let file = files.iter().find(|file| file.exists());
    Library::load(file.ok_or_else(|| format!("that folder has no {FILE}"))?, driver)
}

fn search(driver: u32) -> Result<Library, String> {
    // For a bare name the loader gives the library that is already in the process, such as
    // PyTorch's, and otherwise the system's.
    let system =
        open(FILE.as_ref()).ok().map(|handle| Library::bind(handle, FILE.as_ref(), driver));
    let wheels = wheels::libraries().into_iter().map(|path| Library::load(&path, driver));
    let mut unfit = Vec::new();
    for candidate in system.into_iter().chain(wheels) {
        match candidate {
            Ok(library) => return Ok(library),
            Err(why) => unfit.push(why),
        }
    }
    let why = if unfit.is_empty() { format!("{FILE} was not found") } else { unfit.join("; ") };
    Err(format!("{why}; run `pip install nvidia-nccl-cu{driver}`, or name one in {VARIABLE}"))
}

fn open(path: &Path) -> Result<Handle, libloading::Error> {
    // SAFETY: this is the user's NCCL, whose initialisers are made to run at any time.
    unsafe { Handle::open(Some(path), RTLD_LAZY | RTLD_LOCAL) }
}

/// The loader's own words, which name the file.
fn explain(error: &libloading::Error) -> String {
    error.source().map_or_else(|| error.to_string(), ToString::to_string)
}

impl Library {
    pub fn load(path: &Path, driver: u32) -> Result<Self, String> {
        let handle =
            open(path).map_err(|error| format!("it does not load ({})", explain(&error)))?;
        Self::bind(handle, path, driver)
    }

    fn bind(handle: Handle, name: &Path, driver: u32) -> Result<Self, String> {
        // SAFETY: a function of one of NCCL's names has its type in `nccl.h`, in every NCCL 2.
        let functions = unsafe { Nccl::from_library(handle) }.map_err(|error| {
            format!("{} is not NCCL {OLDEST} or later ({})", name.display(), explain(&error))
        })?;
        let path = file_of(functions.ncclGetVersion as *const c_void).unwrap_or(name.into());
        let mut code = 0;
        // SAFETY: this only writes `code`.
        let answered = unsafe { functions.ncclGetVersion(&mut code) } == ncclSuccess;
        let library = Self { functions, version: Version(code.unsigned_abs()), path };
        if !answered || library.version < OLDEST {
            return Err(format!("{library} is older than {OLDEST}"));
        }
        match built_with(&library.path) {
            Some(cuda) if cuda > driver => {
                Err(format!("{library} needs CUDA {cuda}, and the driver has CUDA {driver}"))
            }
            _ => Ok(library),
        }
    }
}

fn file_of(function: *const c_void) -> Option<PathBuf> {
    // SAFETY: `Dl_info` is four pointers. The name lives as long as its library, and is copied.
    unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        (libc::dladdr(function, &mut info) != 0 && !info.dli_fname.is_null())
            .then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

/// The major CUDA version in the library's banner, such as `NCCL version 2.28.9+cuda13.0`. No
/// function tells it, and an NCCL that is too new for the driver fails only once ranks have met.
fn built_with(path: &Path) -> Option<u32> {
    const MARK: &[u8] = b"+cuda";
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(BANNER_REACH).read_to_end(&mut bytes).ok()?;
    bytes.windows(MARK.len() + "13.".len()).find_map(|window| {
        str::from_utf8(window.strip_prefix(MARK)?.strip_suffix(b".")?).ok()?.parse().ok()
    })
}

impl fmt::Display for Library {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "NCCL {} ({})", self.version, self.path.display())
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Up to 2.8, the minor version had one digit.
        let major = if self.0 < 10_000 { 1000 } else { 10_000 };
        write!(formatter, "{}.{}.{}", self.0 / major, self.0 % major / 100, self.0 % 100)
    }
}
