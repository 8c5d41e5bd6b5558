//! Standard output, as text or as JSON Lines, and the last words of a command that fails.

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;

use gradwire::{Cpu, Error, ErrorKind, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, fstat, stat};
use serde_json::{Value, json};

use crate::launch::{Failure, outside_rank};

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Read by hand, so that a mistake in the other flags is reported in JSON too.
    pub fn from_arguments() -> Self {
        Self { json: std::env::args_os().any(|argument| argument == "--json") }
    }

    /// Writes one line at once, and flushes it.
    pub fn line(self, text: &str) -> Result<()> {
        let mut stdout = io::stdout().lock();
        stdout.write_all(format!("{text}\n").as_bytes()).and_then(|()| stdout.flush()).map_err(
            |error| {
                Error::new(ErrorKind::Runtime, format!("cannot write to standard output: {error}"))
            },
        )
    }

    /// Writes a result in the form that was asked for.
    pub fn either(self, json: &Value, text: &str) -> Result<()> {
        if self.json { self.line(&json.to_string()) } else { self.line(text) }
    }

    pub fn failure(self, failure: &Failure) {
        // A progress bar may have been left on the terminal's last line.
        let clear = if io::stderr().is_terminal() { "\r\x1b[K" } else { "" };
        note(&format!("{clear}error: {}", printable(&failure.message)));
        self.error_event(&failure.message);
    }

    /// Shows help, the version, or a mistake in the flags.
    pub fn usage(self, mistake: &clap::Error) -> ExitCode {
        // If even this cannot be written, the status still tells.
        let _ = mistake.print();
        if !mistake.use_stderr() {
            return ExitCode::SUCCESS;
        }
        let text = mistake.to_string();
        let paragraph = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        self.error_event(&paragraph.split_whitespace().collect::<Vec<_>>().join(" "));
        ExitCode::from(2)
    }

    /// Under a launcher every rank says why it ends, but standard output is rank 0's alone.
    fn error_event(self, message: &str) {
        if self.json && outside_rank().unwrap_or(0) == 0 {
            // The failure may be that standard output is closed.
            let _ = self.line(&json!({ "event": "error", "message": message }).to_string());
        }
    }
}

/// Refuses to write a file to where reports go too. A terminal or `/dev/null` has nothing to spoil.
pub fn check_apart(path: &Path) -> Result<()> {
    let Ok(file) = stat(path) else { return Ok(()) };
    let mut streams = [fstat(io::stdout()), fstat(io::stderr())].into_iter().flatten();
    if FileType::from_raw_mode(file.st_mode) == FileType::CharacterDevice
        || !streams.any(|stream| (stream.st_dev, stream.st_ino) == (file.st_dev, file.st_ino))
    {
        return Ok(());
    }
    let message = format!(
        "{}: this command's reports go there too, and would spoil it; choose another file",
        path.display()
    );
    Err(Error::new(ErrorKind::Input, message))
}

/// Waits until standard output takes more, and is false if `gives_up` held during a wait in vain.
pub fn wait_for_room(gives_up: impl Fn() -> bool) -> bool {
    /// Long enough for a reader that is only slow, and well within a launcher's second of grace.
    const WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
    let stdout = io::stdout();
    loop {
        let is_last_wait = gives_up();
        match poll(&mut [PollFd::new(&stdout, PollFlags::OUT)], Some(&WAIT)) {
            Ok(0) if is_last_wait => return false,
            Ok(0) | Err(rustix::io::Errno::INTR) => {}
            // Any other fault is for the write to tell.
            _ => return true,
        }
    }
}

/// Writes a line to standard error. A run does not stop because nobody reads that.
pub fn note(text: &str) {
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// What follows the name of a processor's kernels, if it has instructions for `bf16`.
pub fn bf16_instructions(cpu: &Cpu<'_>) -> &'static str {
    match (cpu.uses_avx512_bf16(), cpu.uses_amx()) {
        (false, _) => "",
        (true, false) => " with AVX-512 BF16",
        (true, true) => " with AVX-512 BF16 and AMX",
    }
}

/// Names from users' files stay text: their control characters do not reach the terminal.
pub fn printable(text: &str) -> String {
    let escape = |c: char| {
        if c.is_control() && c != '\n' { c.escape_default().to_string() } else { c.to_string() }
    };
    text.chars().map(escape).collect()
}
