use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};
use std::process::{Command, Stdio};

use super::fixtures::Folder;
use super::*;
use crate::data::OutputFile;

fn save(path: &Path, text: &str) {
    OutputFile::check(path).unwrap();
    let mut file = OutputFile::create(path).unwrap();
    file.write_all(text.as_bytes()).unwrap();
    file.commit().unwrap();
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap()
}

#[test]
fn nothing_changes_until_commit() {
    let folder = Folder::new();
    let path = folder.put("out", "old");
    OutputFile::check(&path).unwrap();
    OutputFile::check(&folder.join("new")).unwrap();
    OutputFile::create(&path).unwrap().write_all(&vec![0; 1 << 20]).unwrap();
    assert_eq!((read(&path).as_str(), folder.names()), ("old", vec!["out".to_owned()]));
    save(&path, "new");
    assert_eq!((read(&path).as_str(), folder.names()), ("new", vec!["out".to_owned()]));
    save(&folder.join(&"n".repeat(255)), "the longest name");
}

#[test]
fn links_and_permissions_are_kept() {
    let folder = Folder::new();
    let (target, link) = (folder.join("runs/7"), folder.join("latest"));
    symlink("runs/7", &link).unwrap();
    refused(OutputFile::check(&link), &["runs does not exist"]);
    fs::create_dir(folder.join("runs")).unwrap();
    save(&link, "first");
    fs::set_permissions(&target, Permissions::from_mode(0o640)).unwrap();
    save(&link, "second");
    assert!(link.is_symlink());
    assert_eq!(read(&target), "second");
    assert_eq!(fs::metadata(&target).unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn paths_that_cannot_be_written_are_refused() {
    let folder = Folder::new();
    let locked = folder.put("locked", "old");
    fs::set_permissions(&locked, Permissions::from_mode(0o444)).unwrap();
    symlink("loop", folder.join("loop")).unwrap();
    fs::create_dir(folder.join("folder")).unwrap();
    let long = "n".repeat(300);
    for (name, part) in [
        ("absent/out", "create it"),
        ("folder", "is a folder"),
        ("new/", "names a folder"),
        ("new/.", "names a folder"),
        ("locked", "read-only"),
        ("locked/out", "is a file"),
        ("loop", "cannot write"),
        (&long, "cannot write"),
    ] {
        refused(OutputFile::check(&folder.join(name)), &[name, part]);
        refused(OutputFile::create(&folder.join(name)), &[name, part]);
    }
    refused(OutputFile::check(Path::new("")), &["empty"]);
    assert_eq!(folder.names(), ["folder", "locked", "loop"]);
}

#[test]
fn pipes_and_open_descriptors_are_written_in_place() {
    let folder = Folder::new();
    let pipe = folder.join("pipe");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    // With no reader and no writer yet, these would hang if they opened it.
    OutputFile::check(&pipe).unwrap();
    refused(crate::data::TensorFile::open(&pipe), &["pipe or a device"]);
    std::thread::scope(|scope| {
        scope.spawn(|| save(&pipe, "streamed"));
        assert_eq!(read(&pipe), "streamed");
    });
    assert!(fs::metadata(&pipe).unwrap().file_type().is_fifo());

    // As /dev/stdout is, when the shell redirects it to a file.
    let log = folder.put("log", "before, ");
    let redirected = File::options().append(true).open(&log).unwrap();
    symlink(format!("/dev/fd/{}", redirected.as_raw_fd()), folder.join("stdout")).unwrap();
    save(&folder.join("stdout"), "after");
    assert_eq!(read(&log), "before, after");
}

/// Set in a child process, which runs one test again as the writer of this path.
const WRITER: &str = "GRADWIRE_TEST_WRITER";

fn writer(test: &str, path: &Path, setup: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{setup} exec \"$0\" \"$@\"")]);
    command.arg(std::env::current_exe().unwrap());
    command.args(["--exact", &format!("data::tests::output::{test}"), "--nocapture"]);
    command.env(WRITER, path).stdin(Stdio::piped()).stdout(Stdio::piped());
    command
}

#[test]
fn sigkill_keeps_the_old_file() {
    if let Some(path) = std::env::var_os(WRITER) {
        let mut file = OutputFile::create(Path::new(&path)).unwrap();
        file.write_all(&vec![1; 1 << 20]).unwrap();
        println!("half written");
        std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
        return;
    }
    let folder = Folder::new();
    let path = folder.put("out", "old");
    let mut child = writer("sigkill_keeps_the_old_file", &path, "").spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let started = lines.any(|line| line.unwrap().contains("half written"));
    child.kill().unwrap();
    assert!(!child.wait().unwrap().success() && started);
    assert_eq!(read(&path), "old");
    if crate::sys::file::create_unnamed(folder.path()).is_some() {
        assert_eq!(folder.names(), ["out"]);
    }
}

/// A limit on file size fails a write part-way, as a full disk does, and needs no privilege.
#[test]
fn a_full_disk_keeps_the_old_file() {
    if let Some(path) = std::env::var_os(WRITER) {
        // The first fails as it is written, and the second only when it is flushed.
        for bytes in [1 << 20, 100_000] {
            let mut file = OutputFile::create(Path::new(&path)).unwrap();
            let _ = file.write_all(&vec![1; bytes]);
            let error = file.commit().unwrap_err();
            println!("{:?} {error}", error.kind());
        }
        return;
    }
    let folder = Folder::new();
    let path = folder.put("out", "old");
    let setup = "trap '' XFSZ; ulimit -f 64;";
    let output = writer("a_full_disk_keeps_the_old_file", &path, setup).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    let expected = format!("Runtime {}: cannot write", path.display());
    assert_eq!(printed.matches(&expected).count(), 2, "{printed}");
    assert_eq!((read(&path).as_str(), folder.names()), ("old", vec!["out".to_owned()]));
}
