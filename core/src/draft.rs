//! Files that take their names only when they are whole.
//!
//! A draft is a `.partial` file in its destination's folder, locked for as long as its writer
//! lives. So one that nobody holds is the remains of a kill, and the next draft there removes it.

use std::fs::{self, DirEntry, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

const PREFIX: &str = "whipcrack-";
const SUFFIX: &str = ".partial";

/// A file that is being written. Dropping it leaves its destination as it was.
#[derive(Debug)]
pub struct Draft {
    file: NamedTempFile,
    destination: PathBuf,
}

impl Draft {
    /// Starts what will become the file at `path`, or the one that `path` links to.
    pub fn new(path: &Path) -> io::Result<Self> {
        if path.exists() && !path.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let destination = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let folder = &destination.parent().ok_or(io::ErrorKind::InvalidInput)?.canonicalize()?;
        for entry in fs::read_dir(folder).into_iter().flatten().flatten().filter(is_abandoned) {
            _ = fs::remove_file(entry.path());
        }
        let mut names = tempfile::Builder::new();
        // Unlike a temporary file, this gets the permissions that any new file would.
        let file = names.prefix(PREFIX).suffix(SUFFIX).make_in(folder, |at| File::create_new(at));
        // The error would name the draft, of which the user knows nothing.
        let file = file.map_err(|error| error.kind())?;
        // Where there are no locks, no draft counts as abandoned either.
        _ = file.as_file().lock();
        Ok(Self { file, destination })
    }

    /// Puts the file in place, once the disk holds all of it.
    pub fn finish(self) -> io::Result<()> {
        self.file.as_file().sync_all()?;
        self.finish_unsynced()
    }

    /// The same for contents whose reader can tell if a loss of power has damaged them.
    pub(crate) fn finish_unsynced(self) -> io::Result<()> {
        match self.file.persist(&self.destination) {
            Err(refusal) if cfg!(windows) && self.destination.is_file() => {
                displace(refusal.file, &self.destination)
            }
            outcome => Ok(outcome.map(drop)?),
        }
    }
}

/// Windows refuses to replace a file that a program has open or mapped, but lets it move aside.
/// There it passes for an abandoned draft, so a later one removes it if this cannot.
fn displace(file: NamedTempFile, destination: &Path) -> io::Result<()> {
    let aside = file.path().with_extension(format!("old{SUFFIX}"));
    fs::rename(destination, &aside)
        .map_err(|error| io::Error::new(error.kind(), "another program is using it"))?;
    file.persist(destination).inspect_err(|_| _ = fs::rename(&aside, destination))?;
    _ = fs::remove_file(aside);
    Ok(())
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.as_file_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.as_file_mut().flush()
    }
}

/// An empty draft may be one that its writer is about to lock.
fn is_abandoned(entry: &DirEntry) -> bool {
    entry
        .file_name()
        .to_str()
        .is_some_and(|name| name.starts_with(PREFIX) && name.ends_with(SUFFIX))
        && entry.metadata().is_ok_and(|file| file.is_file() && file.len() > 0)
        && File::open(entry.path()).is_ok_and(|file| file.try_lock_shared().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft(path: &Path, text: &str) -> Draft {
        let mut draft = Draft::new(path).unwrap();
        draft.write_all(text.as_bytes()).unwrap();
        draft
    }

    #[test]
    fn only_a_finished_draft_replaces_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("file");
        fs::write(path, "old").unwrap();
        let (dropped, finished) = (draft(path, "dropped"), draft(path, "new"));
        drop(dropped);
        assert_eq!(fs::read_to_string(path).unwrap(), "old");
        finished.finish().unwrap();
        assert_eq!(fs::read_to_string(path).unwrap(), "new");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
        assert!(Draft::new(folder.path()).is_err());
    }

    #[test]
    fn a_mapped_file_is_displaced_and_its_reader_keeps_the_old_contents() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("file");
        fs::write(path, "old").unwrap();
        let mapped = crate::file::map(path).unwrap();
        displace(draft(path, "new").file, path).unwrap();
        assert_eq!([&mapped[..], &fs::read(path).unwrap()], [b"old", b"new"]);
    }

    #[test]
    fn only_the_drafts_of_dead_writers_are_removed() {
        let folder = tempfile::tempdir().unwrap();
        let [living, dead, foreign] = ["a", "b", "c.partial"].map(|name| folder.path().join(name));
        fs::write(&foreign, "another program's").unwrap();
        let living = draft(&living, "living");
        let (_, remains) = draft(&dead, "dead").file.keep().unwrap();
        assert!(remains.exists());
        draft(&dead, "again").finish().unwrap();
        assert!(!remains.exists() && foreign.exists());
        living.finish().unwrap();
    }
}
