//! NumPy's zip archives of arrays. An array that is stored plainly, in C order, stays in its file.

use std::fs::File;
use std::io::{self, BufReader};
use std::sync::Arc;

use zip::{CompressionMethod, ZipArchive};

use super::array::{Array, Storage, byte_len, unpack};
use super::budget::{Budget, MAX_DEFLATE_RATIO};
use super::input::{Format, InputFile, damaged};
use super::npy::{Header, unpack_fortran};
use super::torch::Container;
use crate::error::ensure;
use crate::{Error, Result};

pub(super) struct Npz<'a> {
    file: &'a Arc<InputFile>,
    archive: ZipArchive<BufReader<&'a File>>,
    names: Vec<String>,
}

impl<'a> Npz<'a> {
    pub fn open(file: &'a Arc<InputFile>) -> Result<Self> {
        let archive = ZipArchive::new(file.stream()).map_err(damaged)?;
        let members: Vec<_> = archive.file_names_raw().map(String::from_utf8_lossy).collect();
        if members.iter().any(|member| member.ends_with("/data.pkl")) {
            return Err(Format::Torch(Container::Zip).not_data(&file.path));
        }
        let names: Vec<_> = members
            .iter()
            .filter_map(|name| name.strip_suffix(".npy"))
            .map(str::to_owned)
            .collect();
        ensure!(
            !names.is_empty() || members.is_empty(),
            "this zip archive holds no NumPy arrays; unpack it, and give the folder"
        );
        Ok(Self { file, archive, names })
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    pub fn array(&mut self, name: &str, budget: &mut Budget) -> Result<Array> {
        let mut member = self.archive.by_name(&format!("{name}.npy")).map_err(|error| {
            Error::input(format!(
                "cannot unpack it ({error}); save it again with numpy.savez or savez_compressed"
            ))
        })?;
        let stored = member.compression() == CompressionMethod::Stored;
        let start = member.data_start().ok_or_else(|| damaged("an array has no data"))?;
        let (packed, size) = (member.compressed_size(), member.size());
        let most = if stored { packed } else { packed.saturating_mul(MAX_DEFLATE_RATIO) };
        if start.saturating_add(packed) > self.file.len || size > most {
            return Err(damaged(format!("it claims {size} bytes, more than the file can hold")));
        }

        let header = Header::read(&mut member)?;
        let bytes = byte_len(&header.shape, header.encoding.scalar)?;
        if header.len + bytes != size {
            let claimed = header.len + bytes;
            return Err(damaged(format!("its header claims {claimed} bytes, and it holds {size}")));
        }

        let storage = if header.fortran_order {
            let cure =
                "save numpy.ascontiguousarray of it with numpy.savez, which is read in place";
            budget.spend(bytes, "putting it in C order", cure)?;
            Storage::Memory(Arc::new(unpack_fortran(member, &header, bytes)?))
        } else if stored {
            // Reading it through once compares its checksum, as NumPy does.
            io::copy(&mut member, &mut io::sink()).map_err(damaged)?;
            Storage::File { file: Arc::clone(self.file), offset: start + header.len }
        } else {
            budget.spend(
                bytes,
                "unpacking it",
                "save it with numpy.savez, which is read in place",
            )?;
            Storage::Memory(Arc::new(unpack(member, bytes)?))
        };
        Ok(Array { shape: header.shape, encoding: header.encoding, storage })
    }
}
