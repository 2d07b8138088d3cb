//! The record that we downloaded a blob, which lets us remove it again.
//!
//! A receipt is named after its blob. Where there are no symbolic links the blob is gone, and each
//! line names a snapshot's file that holds its contents. Without a receipt a model still runs, so
//! failures to write one are ignored.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use super::local::relative_name;

pub struct Receipt<'a> {
    pub path: PathBuf,
    /// The folder of downloads that its lines start from.
    repository: &'a Path,
}

impl<'a> Receipt<'a> {
    pub fn at(path: PathBuf, repository: &'a Path) -> Self {
        Self { path, repository }
    }

    pub fn create(&self) {
        _ = self.path.parent().map(fs::create_dir_all);
        _ = File::create(&self.path);
    }

    /// Does nothing unless the receipt exists.
    pub fn add_holder(&self, file: &Path) {
        if let Some(name) = relative_name(self.repository, file) {
            _ = File::options()
                .append(true)
                .open(&self.path)
                .and_then(|mut it| writeln!(it, "{name}"));
        }
    }

    /// The files that still hold the contents.
    pub fn holders(&self) -> Vec<PathBuf> {
        let names = fs::read_to_string(&self.path).unwrap_or_default();
        names.lines().map(|name| self.repository.join(name)).filter(|file| file.is_file()).collect()
    }
}
