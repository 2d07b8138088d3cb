//! Results that are slow to compute, kept on disk under what they were computed from.
//!
//! An entry is a digest of its contents and then the contents, put in place by a rename. One that
//! is missing or damaged is computed again, and a folder that cannot be written only costs time.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use sha2::{Digest, Sha256};

use crate::draft::Draft;

/// A process may have died of Ctrl-C and not of its work, so after this long that is tried once more.
const SECOND_CHANCE: Duration = Duration::from_mins(10);

/// The folder in which the user's programs keep their caches, given the environment.
pub fn user_caches(variable: impl Fn(&str) -> Option<OsString>) -> Option<PathBuf> {
    let path = |name| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    path("XDG_CACHE_HOME")
        .or_else(|| path("LOCALAPPDATA").filter(|_| cfg!(windows)))
        .or_else(|| Some(env::home_dir()?.join(".cache")))
}

/// A folder of entries.
#[derive(Clone, Debug)]
pub struct Cache(Option<PathBuf>);

impl Cache {
    /// The folder of this name among the user's caches.
    pub fn named(name: &str) -> Self {
        let caches = user_caches(|name| env::var_os(name));
        Self(caches.map(|caches| caches.join("whipcrack").join(name)))
    }

    /// Any other folder.
    pub fn at(folder: &Path) -> Self {
        Self(Some(folder.into()))
    }

    /// The entry for `key`, which must hold everything that `compute` depends on.
    pub fn get_or_compute<E>(
        &self,
        key: &[&[u8]],
        compute: impl FnOnce() -> Result<Vec<u8>, E>,
    ) -> Result<Vec<u8>, E> {
        if let Some(contents) = self.get(key) {
            return Ok(contents);
        }
        compute().inspect(|contents| self.put(key, contents))
    }

    /// The entry for `key`, if there is a whole one.
    pub fn get(&self, key: &[&[u8]]) -> Option<Vec<u8>> {
        let entry = fs::read(self.path(key)?).ok()?;
        let (digest, contents) = entry.split_at_checked(Sha256::output_size())?;
        (*digest == *Sha256::digest(contents)).then(|| contents.to_vec())
    }

    /// Adds or replaces the entry for `key`, if it can.
    pub fn put(&self, key: &[&[u8]], contents: &[u8]) {
        if let Some(Err(error)) = self.path(key).map(|path| write(&path, contents)) {
            tracing::debug!("cannot write to the cache: {error}");
        }
    }

    /// Runs `work`, unless an earlier process died while it ran the work for `key`. A file marks the
    /// work as begun, and its lock tells a process that is still at it from one that is gone. Its
    /// length counts the deaths.
    pub fn unless_fatal<T>(&self, key: &[&[u8]], work: impl FnOnce() -> T) -> Option<T> {
        let open = |path: PathBuf| {
            fs::create_dir_all(path.parent()?).ok()?;
            let file = File::options().create(true).write(true).truncate(false).open(path).ok()?;
            file.try_lock().ok().map(|()| file)
        };
        let Some(mark) = self.path(key).and_then(|path| open(path.with_extension("begun"))) else {
            return Some(work());
        };
        let metadata = mark.metadata().ok();
        let deaths = metadata.as_ref().map_or(0, |it| it.len());
        let age = metadata.and_then(|it| it.modified().ok()?.elapsed().ok()).unwrap_or_default();
        if deaths > 1 || deaths == 1 && age < SECOND_CHANCE {
            return None;
        }
        _ = mark.set_len(deaths + 1);
        let result = work();
        _ = mark.set_len(0);
        Some(result)
    }

    fn path(&self, key: &[&[u8]]) -> Option<PathBuf> {
        let add = |all: Sha256, part: &&[u8]| all.chain_update(Sha256::digest(part));
        Some(self.0.as_ref()?.join(format!("{:x}", key.iter().fold(Sha256::new(), add).finalize())))
    }
}

fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    let mut file = Draft::new(path)?;
    file.write_all(&Sha256::digest(contents))?;
    file.write_all(contents)?;
    file.finish_unsynced()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fetch(cache: &Cache, key: &[&[u8]], fresh: &str) -> Vec<u8> {
        cache.get_or_compute(key, || Ok::<_, ()>(fresh.into())).unwrap()
    }

    #[test]
    fn an_entry_is_computed_once_for_each_key() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache(Some(folder.path().join("new")));
        assert_eq!(fetch(&cache, &[b"ab", b"c"], "first"), b"first");
        assert_eq!(fetch(&cache, &[b"ab", b"c"], "second"), b"first");
        assert_eq!(fetch(&cache, &[b"a", b"bc"], "third"), b"third");
    }

    #[test]
    fn a_damaged_entry_is_rebuilt() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache(Some(folder.path().into()));
        fetch(&cache, &[b"key"], "first");
        let path = cache.path(&[b"key"]).unwrap();
        let whole = fs::read(&path).unwrap();
        for len in [0, 31, whole.len() - 1] {
            fs::write(&path, &whole[..len]).unwrap();
            assert_eq!(fetch(&cache, &[b"key"], "again"), b"again");
            assert_eq!(cache.get(&[b"key"]).unwrap(), b"again");
        }
    }

    #[test]
    fn rival_writers_never_show_a_reader_less_than_a_whole_entry() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, entries) = (&Cache::at(folder.path()), &[vec![1; 50_000], vec![2; 30_000]]);
        std::thread::scope(|scope| {
            for entry in entries {
                scope.spawn(move || {
                    for _ in 0..50 {
                        write(&cache.path(&[]).unwrap(), entry).unwrap();
                        assert!(entries.contains(&cache.get(&[]).unwrap()));
                    }
                });
            }
        });
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }

    #[test]
    fn fatal_work_gets_one_more_chance_later() {
        let folder = tempfile::tempdir().unwrap();
        let cache = &Cache::at(folder.path());
        let is_tried =
            || std::panic::catch_unwind(|| cache.unless_fatal(&[], || panic!())).is_err();
        let later = || {
            let mark = cache.path(&[]).unwrap().with_extension("begun");
            let mark = File::options().write(true).open(mark).unwrap();
            mark.set_modified(std::time::SystemTime::now() - 2 * SECOND_CHANCE).unwrap();
            is_tried()
        };
        assert_eq!([is_tried(), is_tried(), later(), later()], [true, false, true, false]);
    }

    #[test]
    fn a_folder_that_cannot_be_written_is_skipped() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(fetch(&Cache(Some(file.path().join("below"))), &[], "value"), b"value");
    }
}
