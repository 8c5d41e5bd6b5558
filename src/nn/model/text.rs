//! Turns a model file into text, however an editor saved it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::Result;
use crate::error::ensure;

/// Room for thousands of layers. A larger file is something else, most likely weights.
pub(super) const MAX_BYTES: usize = 1 << 20;

const TOO_LARGE: &str = "it is past the limit of 1 MiB for a model file, which is TOML text that \
                         lists layers and holds no weights";

/// Reads UTF-8 or UTF-16. Other bytes become U+FFFD, which does no harm in a comment.
pub(super) fn read(path: &Path) -> io::Result<String> {
    if path.is_dir() {
        return Err(io::Error::other("it is a folder; give the path of a model file"));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_BYTES {
        return Err(io::Error::other(TOO_LARGE));
    }
    // Without a byte order mark, UTF-16 shows in the first character, which TOML keeps to ASCII.
    let unit = match bytes[..] {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => u16::from_be_bytes,
        _ => return Ok(String::from_utf8_lossy(&bytes).into_owned()),
    };
    let units: Vec<u16> = bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect();
    Ok(String::from_utf16_lossy(&units))
}

/// Drops a byte order mark and makes every line end in `\n`. Refuses what cannot be a model file.
pub(super) fn tidy(text: &str) -> Result<String> {
    ensure!(
        !text.contains('\0'),
        "it is a binary file, but a model file is UTF-8 text in TOML that lists layers and holds \
         no weights"
    );
    ensure!(text.len() <= MAX_BYTES, "{TOO_LARGE}");
    let text = text.trim_start_matches('\u{feff}');
    ensure!(
        !text.trim().is_empty(),
        "the model file is empty; `gradwire model fashion` prints one to start from"
    );
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
