//! Paths inside the commands that messages give, which must stay paths whatever they hold.

use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// One word of a POSIX shell.
pub(super) fn for_shell(path: &Path) -> String {
    format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"))
}

/// A string literal of Python, which spells a byte that is not UTF-8 as a lone surrogate.
pub(super) fn for_python(path: &Path) -> String {
    let mut literal = String::from('"');
    for chunk in path.as_os_str().as_bytes().utf8_chunks() {
        for character in chunk.valid().chars() {
            let _ = match character {
                '"' | '\\' => write!(literal, "\\{character}"),
                ' '..='~' => write!(literal, "{character}"),
                _ if character.is_alphanumeric() => write!(literal, "{character}"),
                _ => write!(literal, "\\U{:08x}", u32::from(character)),
            };
        }
        for byte in chunk.invalid() {
            let _ = write!(literal, "\\udc{byte:02x}");
        }
    }
    literal + "\""
}
