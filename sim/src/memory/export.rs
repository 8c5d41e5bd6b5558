//! Allocations that other processes open.
//!
//! An allocation moves into a file when it is first exported. Each importer maps that file, so the
//! bytes outlive the exporter, and holds a shared lock on it, which ends if the importer dies.

use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::{io, process};

use bytemuck::{Pod, Zeroable};

use super::region::{BYTES, LEDGER, MOVING};
use super::{Health, Memory, Pages, Region, file, lock, starts_nothing};
use crate::ledger::Ledger;
use crate::{Fault, FaultKind, Owner};

/// The name of an allocation, for any process on this host. It is 32 plain bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Export {
    process: u32,
    device: u32,
    /// The exporter's descriptors of the two files.
    bytes: i32,
    ledger: i32,
    len: u64,
    /// That of the bytes' file, since a descriptor's number is used again.
    inode: u64,
}

impl Export {
    /// The id of the process that exported it.
    pub fn process(&self) -> u32 {
        self.process
    }

    /// The ordinal of the device that it is on.
    pub fn device(&self) -> usize {
        self.device as usize
    }
}

impl Memory {
    /// Names its own allocation that starts at `address`. The first time, this waits until the
    /// blocks that are running in this process end or wait.
    pub fn export(&self, address: u64) -> Result<Export, Fault> {
        let region = self.own(address).ok_or_else(|| starts_nothing("allocation", address))?;
        self.name(&region).map_err(|error| {
            Fault::new(FaultKind::LaunchLimit, format!("the host cannot share memory: {error}"))
        })
    }

    /// Maps an exported allocation at a new address. Fails if it was freed or its owner has ended.
    pub fn import(&self, export: &Export, health: Health) -> io::Result<u64> {
        // While the bytes' descriptor is still the same file, so was the ledger's before it.
        let ledger = file::open(export.process, export.ledger, LEDGER)?;
        let bytes = file::open(export.process, export.bytes, BYTES)?;
        if bytes.metadata()?.ino() != export.inode {
            return Err(io::ErrorKind::NotFound.into());
        }
        let len = export.len as usize;
        let mut region = Region::of_device(Pages::of_file(&bytes, Region::footprint(len))?, len);
        region.ledger = Ledger::new(ledger, 0..len)?.into();
        bytes.lock_shared()?;
        region.file = bytes.into();
        Ok(lock(&self.space).add(region, Some(Owner::Gpu(export.device())), health))
    }

    /// Unmaps the import that starts at `address`.
    pub fn close(&self, address: u64) -> Result<(), Fault> {
        let closed = lock(&self.space).remove(address, |of| matches!(of, Some(Owner::Gpu(_))));
        let closed = closed.ok_or_else(|| starts_nothing("imported allocation", address))?;
        // Closing the file is not enough: a child that is being started may hold it too.
        let _ = closed.region.file.get().map(|file| file.unlock());
        Ok(())
    }

    /// Whether a live importer still has the allocation that starts at `address` open.
    pub fn is_imported(&self, address: u64) -> bool {
        let region = self.own(address);
        let file = region.as_ref().and_then(|region| region.file.get());
        file.is_some_and(|file| file.try_lock().map(|()| file.unlock()).is_err())
    }

    fn own(&self, address: u64) -> Option<Arc<Region>> {
        let mapping = lock(&self.space).mappings.get(&address)?.clone();
        mapping.owner.is_none().then_some(mapping.region)
    }

    fn name(&self, region: &Region) -> io::Result<Export> {
        let bytes = loop {
            if let Some(file) = region.file.get() {
                break file;
            }
            let _alone = MOVING.write();
            if region.file.get().is_none() {
                let file = file::create(BYTES)?;
                region.pages.move_into(&file)?;
                region.file.get_or_init(|| file);
            }
        };
        Ok(Export {
            process: process::id(),
            device: self.device.ordinal as u32,
            bytes: bytes.as_raw_fd(),
            ledger: region.share()?.file.as_raw_fd(),
            len: region.len as u64,
            inode: bytes.metadata()?.ino(),
        })
    }
}
