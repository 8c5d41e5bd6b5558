//! The build script, the choice of a toolkit and the check of machine code. Run these under
//! `scripts/with-cuda --tools`.

mod machine_code;
mod script;
mod with_cuda;

use std::process::{Command, Output};

/// Runs a command, and returns whether it succeeded and all that it printed.
fn run(command: &mut Command) -> (bool, String) {
    let Output { status, stdout, stderr } =
        command.output().expect("these tests need `scripts/with-cuda --tools`");
    (status.success(), String::from_utf8([stdout, stderr].concat()).unwrap())
}

#[track_caller]
fn succeeds(command: &mut Command) -> String {
    let (succeeded, text) = run(command);
    assert!(succeeded, "{text}");
    text
}

#[track_caller]
fn fails(command: &mut Command, parts: &[&str]) -> String {
    let (succeeded, text) = run(command);
    assert!(!succeeded, "{text}");
    for part in parts {
        assert!(text.contains(part), "\"{part}\" is not in:\n{text}");
    }
    text
}
