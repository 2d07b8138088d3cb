//! Tests that can be skipped, the `whip` program, and model files.

use std::io::Write;
use std::process::Command;

use libtest_mimic::{Completion, Trial};
use tempfile::NamedTempFile;
use whipcrack_engine::conform::tiny_model;
use whipcrack_engine::{Device, devices};

/// Why a test cannot run here. A test fails by panicking.
#[derive(Clone)]
pub struct Skipped(pub String);

pub type Outcome = Result<(), Skipped>;

pub fn trial(name: impl Into<String>, test: impl FnOnce() -> Outcome + Send + 'static) -> Trial {
    Trial::ignorable_test(name, || {
        Ok(match test() {
            Ok(()) => Completion::Completed,
            Err(Skipped(why)) => Completion::ignored_with(format!("SKIPPED: {why}")),
        })
    })
}

/// A test that needs nothing from the machine.
pub fn always(name: impl Into<String>, test: impl FnOnce() + Send + 'static) -> Trial {
    trial(name, || {
        test();
        Ok(())
    })
}

/// A backend's devices, of which there is at least one.
pub fn devices_of(backend: &str) -> Result<Vec<Device>, Skipped> {
    let found = Vec::from_iter(devices().into_iter().filter(|device| device.backend == backend));
    if found.is_empty() { Err(Skipped(format!("there is no {backend} device"))) } else { Ok(found) }
}

pub fn file_of(bytes: impl AsRef<[u8]>) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes.as_ref()).unwrap();
    file
}

/// The vocabulary of [`tiny_file`].
pub const VOCABULARY: usize = 300;

pub fn tiny_file(architecture: &str) -> NamedTempFile {
    file_of(tiny_model(architecture, VOCABULARY))
}

/// `whip` with these words as its first arguments.
pub fn whip(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_whip"));
    command.args(words.split_whitespace());
    command
}

/// What a program left behind.
#[derive(Debug)]
pub struct Finished {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub trait Run {
    fn finish(&mut self) -> Finished;

    fn succeed(&mut self) -> Finished {
        let finished = self.finish();
        assert_eq!(finished.status, Some(0), "{}{}", finished.stdout, finished.stderr);
        finished
    }
}

impl Run for Command {
    fn finish(&mut self) -> Finished {
        let output = self.output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Finished { status: output.status.code(), stdout, stderr }
    }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}
