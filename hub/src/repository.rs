//! One repository, on the Hub and in the caches.
//!
//! In the shared cache, `blobs/ETAG` holds a file's contents, `snapshots/COMMIT/NAME` links to them
//! once they are whole, and `refs/main` names the newest commit. Where there are no symbolic links,
//! the contents move to the snapshot.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::Write;
#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;
use std::path::{Component, Path, PathBuf};

use hf_hub::{Cache, CacheRepo, Repo};
use whipcrack_core::draft::Draft;
use whipcrack_core::gguf::Gguf;
use whipcrack_core::safetensors::{self, INDEX, SINGLE};
use whipcrack_models::convert::{self, FileType};

use super::client::{Client, Listing};
use super::local::{entries, files_under, relative_name};
use super::receipt::Receipt;
use super::{Error, Progress, Settings, choice};

/// The files besides `config.json` and the weights that a conversion reads, where they exist.
const DESCRIPTIONS: [&str; 6] = [
    "modules.json",
    "1_Pooling/config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "tokenizer.json",
];

const NEWEST: &str = "refs/main";

pub struct Repository<'a> {
    id: &'a str,
    client: Client<'a>,
    cache: CacheRepo,
    /// Its folders of downloads, of their locks and receipts, and of conversions.
    downloads: PathBuf,
    locks: PathBuf,
    receipts: PathBuf,
    conversions: PathBuf,
    symlinks: bool,
}

/// The files of one commit: all that the Hub has, or only those in the cache.
pub struct Revision {
    /// The name to download the files under.
    id: String,
    commit: String,
    pub files: Vec<String>,
}

impl<'a> Repository<'a> {
    pub fn new(settings: &'a Settings, id: &'a str) -> Self {
        let folder = Repo::model(id.into()).folder_name();
        Self {
            id,
            client: Client::new(settings),
            cache: Cache::new(settings.downloads.clone()).model(id.into()),
            downloads: settings.downloads.join(&folder),
            locks: settings.downloads.join(".locks").join(&folder),
            receipts: settings.receipts.join(&folder),
            conversions: settings.conversions.join(&folder),
            symlinks: settings.symlinks,
        }
    }

    /// The Hub's newest revision.
    pub fn latest(&self, patient: bool) -> Result<Revision, Error> {
        let Listing { id, sha, siblings } = self.client.list(self.id, patient)?;
        let inside =
            |name: &String| Path::new(name).components().all(|c| matches!(c, Component::Normal(_)));
        let files = siblings.into_iter().map(|file| file.rfilename).filter(inside).collect();
        Ok(Revision { id, commit: sha, files })
    }

    /// Records the newest revision, for use offline. Nothing is written if it is recorded already,
    /// so a read-only cache works.
    pub fn remember(&self, revision: &Revision) -> Result<(), Error> {
        if self.newest().as_ref() == Some(&revision.commit) {
            return Ok(());
        }
        let path = &self.downloads.join(NEWEST);
        make_folder_of(path)?;
        let mut file = Draft::new(path).map_err(Error::at(path))?;
        file.write_all(revision.commit.as_bytes())
            .and_then(|()| file.finish())
            .map_err(Error::at(path))
    }

    /// The revisions that either cache has files of, newest first.
    pub fn cached(&self) -> Vec<Revision> {
        let mut folders =
            [entries(&self.downloads.join("snapshots")), entries(&self.conversions)].concat();
        let newest = self.newest();
        folders.sort_by_cached_key(|folder| {
            let changed = folder.metadata().and_then(|metadata| metadata.modified()).ok();
            Reverse((newest.as_ref().is_some_and(|commit| folder.ends_with(commit)), changed))
        });
        let revision = |folder: &PathBuf| {
            let commit = folder.file_name()?.to_str()?;
            let snapshot = self.cache.pointer_path(commit);
            let name = |file: &PathBuf| relative_name(&snapshot, file);
            let files = files_under(&snapshot, usize::MAX).iter().filter_map(name).collect();
            Some(Revision { id: self.id.into(), commit: commit.into(), files })
        };
        folders.iter().filter_map(revision).collect()
    }

    /// The header of a revision's GGUF model, if that is still to be downloaded. Whatever goes wrong
    /// here, the download will meet too, and report.
    pub fn header(&self, revision: &Revision, quant: Option<&str>) -> Option<Gguf> {
        let parts = choice::gguf(self.id, &revision.files, quant).ok()??;
        let folder = self.cache.pointer_path(&revision.commit);
        if parts.iter().all(|name| folder.join(name).is_file()) {
            return None;
        }
        let header = |name: &str| self.client.header(&revision.id, &revision.commit, name);
        let mut whole = header(&parts[0])?;
        for (index, name) in parts.iter().enumerate().skip(1) {
            whole.append(header(name)?, index + 1 == parts.len()).ok()?;
        }
        Some(whole)
    }

    /// A revision's model as a GGUF file: one of its own, or else a conversion.
    pub fn model(
        &self,
        revision: &Revision,
        quant: Option<&str>,
        progress: &mut Progress,
    ) -> Result<PathBuf, Error> {
        if let Some(parts) = choice::gguf(self.id, &revision.files, quant)? {
            let paths = parts.iter().map(|name| self.file(revision, name, progress));
            return Ok(paths.collect::<Result<Vec<_>, _>>()?.swap_remove(0));
        }
        let kind = quant.map_or(Ok(FileType::Q8_0), str::parse);
        let has = |name: &str| revision.files.iter().any(|file| file == name);
        let folder = self.conversions.join(&revision.commit);
        let name = self.id.rsplit('/').next().unwrap_or(self.id);
        let path = |kind: &FileType| folder.join(format!("{name}-{kind}.gguf"));
        if let Some(model) = kind.iter().map(path).find(|model| model.is_file()) {
            return Ok(model);
        }
        if !has(SINGLE) && !has(INDEX) {
            return Err(Error::NoModel(self.id.into()));
        }
        let kind = kind?;
        let checkpoint = self.checkpoint(revision, progress)?;

        let _lock = lock(&folder.join("lock"))?;
        if !path(&kind).is_file() {
            let stage = format!("converting to {kind}");
            convert::convert(&checkpoint, &path(&kind), kind, &mut |done, total| {
                progress(&stage, done, total)
            })?;
        }
        Ok(path(&kind))
    }

    /// The folder of a revision's checkpoint. The weights come last, and only if the architecture
    /// is supported.
    fn checkpoint(&self, revision: &Revision, progress: &mut Progress) -> Result<PathBuf, Error> {
        let folder = self.cache.pointer_path(&revision.commit);
        let mut get = |name: &str| {
            let listed = revision.files.iter().any(|file| file == name);
            listed.then(|| self.file(revision, name, progress)).transpose()
        };
        get("config.json")?;
        convert::check_family(&folder)?;
        DESCRIPTIONS.into_iter().try_for_each(|name| get(name).map(drop))?;
        if get(SINGLE)?.is_none()
            && let Some(index) = get(INDEX)?
        {
            let shards = safetensors::shards(&index).map_err(convert::Error::from)?;
            for name in &shards {
                get(name)?.ok_or_else(|| Error::NoModel(self.id.into()))?;
            }
        }
        Ok(folder)
    }

    /// The folder of a revision's `diffusers` pipeline. Variants, such as `model.fp16.safetensors`,
    /// are passed over.
    pub fn pipeline(&self, revision: &Revision, progress: &mut Progress) -> Result<PathBuf, Error> {
        const INDEX: &str = "model_index.json";
        let is_z_image = |index: PathBuf| {
            fs::read_to_string(index).is_ok_and(|it| it.contains("\"ZImagePipeline\""))
        };
        if !(revision.files.iter().any(|name| name == INDEX)
            && is_z_image(self.file(revision, INDEX, progress)?))
        {
            return Err(convert::Error::Unsupported(format!(
                "{}, which is no Z-Image for diffusers",
                self.id
            ))
            .into());
        }
        for name in &revision.files {
            let Some(("transformer" | "text_encoder" | "tokenizer" | "vae", file)) =
                name.split_once('/')
            else {
                continue;
            };
            if let Some((_, "json" | "safetensors" | "safetensors.index.json")) =
                file.split_once('.')
            {
                self.file(revision, name, progress)?;
            }
        }
        Ok(self.cache.pointer_path(&revision.commit))
    }

    /// The path of one of a revision's files, which is downloaded unless the cache has it.
    pub fn file(
        &self,
        revision: &Revision,
        name: &str,
        progress: &mut Progress,
    ) -> Result<PathBuf, Error> {
        let link = self.cache.pointer_path(&revision.commit).join(name);
        if link.is_file() {
            return Ok(link);
        }
        let remote = self.client.describe(&revision.id, &revision.commit, name)?;
        let etag = &remote.etag;
        let _lock = lock(&self.locks.join(format!("{etag}.lock")))?;
        // Whoever held the lock may have brought it.
        if link.is_file() {
            return Ok(link);
        }
        make_folder_of(&link)?;
        let blob = self.downloads.join("blobs").join(etag);
        let receipt = Receipt::at(self.receipts.join(etag), &self.downloads);
        if receipt.holders().iter().any(|holder| fs::hard_link(holder, &link).is_ok()) {
            receipt.add_holder(&link);
            return Ok(link);
        }
        if !blob.is_file() {
            let partial = blob.with_added_extension("incomplete");
            let stage = format!("downloading {name}");
            make_folder_of(&blob)?;
            self.client
                .download(&remote, &partial, &mut |done, total| progress(&stage, done, total))?;
            fs::rename(&partial, &blob).map_err(Error::at(&blob))?;
            receipt.create();
        }
        let target = format!("{}blobs/{etag}", "../".repeat(1 + Path::new(name).iter().count()));
        if self.symlinks && symlink(target, &link).is_ok() {
            return Ok(link);
        }
        // Another client's snapshots may link to a blob that is not ours, so that one stays.
        if receipt.path.is_file() || fs::hard_link(&blob, &link).is_err() {
            fs::rename(&blob, &link).map_err(Error::at(&link))?;
            receipt.add_holder(&link);
        }
        Ok(link)
    }

    fn newest(&self) -> Option<String> {
        fs::read_to_string(self.downloads.join(NEWEST)).ok()
    }
}

/// Takes the lock file at `path`, waiting for other processes. Dropping the result releases it.
fn lock(path: &Path) -> Result<File, Error> {
    make_folder_of(path)?;
    File::create(path).and_then(|file| file.lock().map(|()| file)).map_err(Error::at(path))
}

fn make_folder_of(file: &Path) -> Result<(), Error> {
    file.parent().map_or(Ok(()), |folder| fs::create_dir_all(folder).map_err(Error::at(folder)))
}
