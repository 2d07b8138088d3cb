//! Programs that run beside a test.

use std::fs;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use super::Run;

/// Only a hang takes this long.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// A child that does not outlive its test.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}

pub fn signal(child: &Child, name: &str) {
    Command::new("sh").args(["-c", &format!("kill -{name} {}", child.id())]).succeed();
}

/// One of the kernel's counts of a child's memory, in KiB.
pub fn memory(child: &Child, field: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
    let count = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    count.unwrap().trim_end_matches("kB").trim().parse().unwrap()
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}
