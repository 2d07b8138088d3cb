//! The host memory of this process. Only Linux tells it apart from mapped files.

use std::fs;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// The bytes that the process holds now, mapped files aside.
pub fn memory() -> Option<usize> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let apart = bytes(&status, "RssAnon").zip(bytes(&status, "RssShmem"));
    apart.map(|(private, shared)| private + shared).or_else(|| {
        // Sandboxes give no such sums, but do list each mapping.
        let mappings = fs::read_to_string("/proc/self/smaps").ok()?;
        Some(mappings.lines().filter_map(|line| bytes(line, "Anonymous")).sum())
    })
}

fn bytes(text: &str, field: &str) -> Option<usize> {
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    Some(value.trim().strip_suffix(" kB")?.parse::<usize>().ok()? << 10)
}

/// Samples [`memory`], because the kernel's own high-water mark counts the mapped model.
pub struct MemoryWatch {
    alive: Sender<()>,
    thread: JoinHandle<Option<usize>>,
}

impl MemoryWatch {
    pub fn start() -> Self {
        let (alive, owner) = mpsc::channel();
        let thread = thread::spawn(move || {
            let mut peak = None;
            while owner.recv_timeout(Duration::from_millis(20)) == Err(RecvTimeoutError::Timeout) {
                peak = peak.max(memory());
            }
            peak
        });
        Self { alive, thread }
    }

    /// The peak.
    pub fn finish(self) -> Option<usize> {
        drop(self.alive);
        self.thread.join().ok()?
    }
}
