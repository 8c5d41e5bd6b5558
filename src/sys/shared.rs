//! Memory that processes share: a file with no name, mappings of it, and locks that show who is
//! alive.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use memmap2::{MmapOptions, MmapRaw};

/// A multiple of every system's page size. Mappings start at multiples of it.
pub(crate) const GRANULE: usize = 64 << 10;

/// A sparse file in memory, which vanishes with its last descriptor and mapping.
pub(crate) struct SharedFile {
    file: Arc<File>,
    siblings: Arc<Siblings>,
}

/// All that this process holds of one file. Closing any descriptor of a file drops every lock
/// that the process has on it, so the descriptors are closed together.
struct Siblings {
    device_and_inode: (u64, u64),
    files: Mutex<Vec<Arc<File>>>,
    marks: Mutex<Vec<usize>>,
}

static OPEN: Mutex<Vec<Weak<Siblings>>> = Mutex::new(Vec::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl SharedFile {
    #[cfg(target_os = "linux")]
    pub fn create() -> io::Result<Self> {
        Self::adopt(rustix::fs::memfd_create("gradwire", rustix::fs::MemfdFlags::CLOEXEC)?.into())
    }

    /// POSIX's own shared memory cannot grow on every system, so this is an unlinked file.
    #[cfg(not(target_os = "linux"))]
    pub fn create() -> io::Result<Self> {
        use std::os::unix::fs::OpenOptionsExt;
        let name = format!("gradwire-{:032x}", super::socket::random_name()?);
        let path = std::env::temp_dir().join(name);
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
        std::fs::remove_file(path)?;
        Self::adopt(file)
    }

    /// Takes over a file that another rank created.
    pub fn adopt(file: File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let device_and_inode = (metadata.dev(), metadata.ino());
        let mut open = lock(&OPEN);
        open.retain(|siblings| siblings.strong_count() > 0);
        let known = (open.iter().filter_map(Weak::upgrade))
            .find(|siblings| siblings.device_and_inode == device_and_inode);
        let siblings = known.unwrap_or_else(|| {
            let (files, marks) = Default::default();
            let siblings = Arc::new(Siblings { device_and_inode, files, marks });
            open.push(Arc::downgrade(&siblings));
            siblings
        });
        let file = Arc::new(file);
        lock(&siblings.files).push(Arc::clone(&file));
        Ok(Self { file, siblings })
    }

    /// Another handle in this process, which takes no descriptor.
    pub fn share(&self) -> Self {
        Self { file: Arc::clone(&self.file), siblings: Arc::clone(&self.siblings) }
    }

    /// Makes the file at least `len` bytes long by zeroing its last byte. Unlike truncation,
    /// this cannot undo a larger growth that races with it.
    pub fn grow(&self, len: u64) -> io::Result<()> {
        // Past this limit a write raises SIGXFSZ, which would end the process with no message.
        let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
        if limit.is_some_and(|limit| len > limit) {
            return Err(io::Error::other("it passes the limit on file size; raise `ulimit -f`"));
        }
        self.file.write_all_at(&[0], len - 1)
    }

    pub fn map(&self, offset: u64, len: usize) -> io::Result<Mapping> {
        if offset.saturating_add(len as u64) > self.file.metadata()?.len() {
            return Err(io::Error::other("the shared file is too short"));
        }
        MmapOptions::new().offset(offset).len(len).map_raw(&*self.file).map(Mapping)
    }

    /// Sets a mark that lasts until this process ends or drops its last handle. It is a record
    /// lock, which a forked child does not inherit and which needs no process id.
    pub fn mark(&self, index: usize) -> io::Result<()> {
        lock(&self.siblings.marks).push(index);
        self.record_lock(libc::F_SETLK, index).map(drop)
    }

    /// Whether a living process has set the mark. In doubt, it has.
    pub fn is_marked(&self, index: usize) -> bool {
        lock(&self.siblings.marks).contains(&index)
            || !matches!(self.record_lock(libc::F_GETLK, index),
                Ok(holder) if holder.l_type == libc::F_UNLCK as libc::c_short)
    }

    fn record_lock(&self, command: libc::c_int, byte: usize) -> io::Result<libc::flock> {
        // SAFETY: `flock` holds only integers.
        let mut request: libc::flock = unsafe { std::mem::zeroed() };
        request.l_type = libc::F_WRLCK as _;
        request.l_whence = libc::SEEK_SET as _;
        request.l_start = byte as _;
        request.l_len = 1;
        // SAFETY: the descriptor is open, and both commands take a pointer to one `flock`.
        match unsafe { libc::fcntl(self.file.as_raw_fd(), command, &raw mut request) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(request),
        }
    }
}

impl AsFd for SharedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// A writable view of part of a [`SharedFile`]. It holds no descriptor.
pub(crate) struct Mapping(MmapRaw);

impl Mapping {
    pub fn base(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Faults the pages in with one call, which is far cheaper than one fault each.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub fn populate(&self, bytes: Range<usize>) {
        // Advice only: on an older kernel the pages come when they are touched.
        #[cfg(target_os = "linux")]
        let _ = self.0.advise_range(memmap2::Advice::PopulateWrite, bytes.start, bytes.len());
    }

    /// Gives the pages back to the system, for every process. Without Linux's call for that, they
    /// go when the file does.
    ///
    /// # Safety
    /// The bytes turn to zero, so no reference to them may be in use. The range must lie in the
    /// mapping, and start and end at multiples of [`GRANULE`].
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub unsafe fn discard(&self, bytes: Range<usize>) {
        #[cfg(target_os = "linux")]
        // SAFETY: the caller's promise. On failure the pages last as long as the file.
        let _ = unsafe {
            self.0.unchecked_advise_range(
                memmap2::UncheckedAdvice::Remove,
                bytes.start,
                bytes.len(),
            )
        };
    }
}
