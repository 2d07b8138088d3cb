//! Tests that can be skipped, and that run programs. The C interface's tests share this file.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use libtest_mimic::{Completion, Trial};
use whipcrack_engine::hub;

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

pub const REAL_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// The file of [`REAL_MODEL`].
pub static FETCHED: LazyLock<Result<PathBuf, Skipped>> = LazyLock::new(|| fetched(REAL_MODEL));

/// Only a Hub that is out of reach is a reason to skip.
pub fn fetched(repository: &str) -> Result<PathBuf, Skipped> {
    use hub::Error::{Network, Offline, Refused};
    hub::fetch(repository, &mut |_, _, _| {}).map_err(|error| match error {
        Network { .. } | Offline(_) | Refused { .. } => Skipped(error.to_string()),
        error => panic!("{error}"),
    })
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

    /// It must end with an error that has these words.
    #[track_caller]
    #[allow(dead_code, reason = "only one of the two suites uses it")]
    fn fail(&mut self, words: &str) {
        let finished = self.finish();
        assert_eq!(finished.status, Some(1), "{words}: {}", finished.stderr);
        assert_has(&finished.stderr, words);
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
