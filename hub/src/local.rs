//! The models on this machine: in the Hub's cache, among our conversions, and where llama.cpp,
//! Ollama and LM Studio keep theirs.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use whipcrack_core::gguf::parts;

use super::receipt::Receipt;
use super::{Error, Settings, choice};

/// A search goes no deeper than this below a folder, which also ends any cycle of links.
const DEPTH: usize = 4;
const OLLAMA_WEIGHTS: &str = "application/vnd.ollama.image.model";

/// A GGUF model that is on this machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Local {
    /// No other in its list has this name.
    pub name: String,
    /// Its file, or the first of its parts.
    pub path: PathBuf,
    /// Of all its parts.
    pub bytes: u64,
    /// Who put it there, or whose cache it is in.
    pub origin: &'static str,
    /// The files to remove with it. There are none unless we downloaded or converted it.
    pub own_files: Vec<PathBuf>,
}

impl Local {
    fn new(name: String, path: PathBuf, origin: &'static str) -> Self {
        let sizes = parts_of(&path).into_iter().filter_map(|part| part.metadata().ok());
        Self { name, bytes: sizes.map(|it| it.len()).sum(), path, origin, own_files: Vec::new() }
    }

    /// Takes as its own the files of a kind that we downloaded from a repository.
    fn adopt(&mut self, settings: &Settings, repository: &Path, is_kind: fn(&str) -> bool) {
        let files = links(settings, repository).into_iter().filter(|file| is_kind(&name_of(file)));
        self.own_files.extend(files.filter_map(|file| own(settings, repository, &file)).flatten());
        self.own_files.sort();
        self.own_files.dedup();
    }

    /// Removes its [own files](Self::own_files).
    pub fn remove(&self) -> Result<(), Error> {
        self.own_files.iter().try_for_each(|file| fs::remove_file(file).map_err(Error::at(file)))
    }
}

pub(super) fn all(settings: &Settings) -> Vec<Local> {
    let mut models = [converted(settings), downloaded(settings)].concat();
    models.extend(settings.ollama.iter().flat_map(|folder| of_ollama(folder)));
    models.extend(named_by_file(&settings.llama_cpp, "llama.cpp"));
    models.extend(settings.lm_studio.iter().flat_map(|folder| named_by_file(folder, "LM Studio")));
    distinct(models)
}

/// The models in a folder and below it, named after their files.
pub fn in_folder(folder: &Path) -> Vec<Local> {
    distinct(named_by_file(folder, "folder"))
}

/// In order of name. A file counts once, and of two files with one name the later gets a number.
fn distinct(mut models: Vec<Local>) -> Vec<Local> {
    let (mut files, mut names) = (HashSet::new(), HashSet::new());
    models.retain(|model| {
        let is_new = model.path.canonicalize().is_ok_and(|file| files.insert(file));
        // Its own files include its hard links.
        files.extend(model.own_files.iter().filter_map(|file| file.canonicalize().ok()));
        is_new
    });
    for Local { name, .. } in &mut models {
        let numbered = (2..).map(|n| format!("{name}~{n}"));
        let free = [name.clone()].into_iter().chain(numbered).find(|it| names.insert(it.clone()));
        *name = free.unwrap_or_default();
    }
    models.sort_by_cached_key(|model| model.name.to_lowercase());
    models
}

fn named_by_file(folder: &Path, origin: &'static str) -> Vec<Local> {
    let local = |path: PathBuf| Local::new(choice::stem(&name_of(&path)).into(), path, origin);
    models_under(folder).into_iter().map(local).collect()
}

/// Each is named as `-hf` takes it.
fn in_repositories(cache: &Path, revisions: &str, origin: &'static str) -> Vec<(PathBuf, Local)> {
    let mut models = Vec::new();
    for repository in entries(cache) {
        let folder = name_of(&repository);
        let Some(id) = folder.strip_prefix("models--").map(|id| id.replace("--", "/")) else {
            continue;
        };
        let mut paths = models_under(&repository.join(revisions));
        let changed = |path: &PathBuf| path.symlink_metadata().and_then(|it| it.modified()).ok();
        paths.sort_by_cached_key(|path| std::cmp::Reverse(changed(path)));
        for path in paths {
            let name = format!("{id}:{}", choice::label(&name_of(&path)));
            models.push((PathBuf::from(&folder), Local::new(name, path, origin)));
        }
    }
    models
}

/// The last model of a repository takes with it the projectors that we downloaded for it.
fn downloaded(settings: &Settings) -> Vec<Local> {
    let with_files = |(repository, mut model): (PathBuf, Local)| {
        let files = parts_of(&model.path).into_iter().map(|part| own(settings, &repository, &part));
        if let Some(files) = files.collect::<Option<Vec<_>>>() {
            (model.own_files, model.origin) = (files.concat(), "downloaded");
            let models = models_under(&settings.downloads.join(&repository).join("snapshots"));
            if models.iter().all(|path| model.own_files.contains(path)) {
                model.adopt(settings, &repository, choice::is_projector);
            }
        }
        model
    };
    let models = in_repositories(&settings.downloads, "snapshots", "Hub cache");
    models.into_iter().map(with_files).collect()
}

/// The last conversion of a repository takes with it the checkpoint that we downloaded for it.
fn converted(settings: &Settings) -> Vec<Local> {
    let with_files = |(repository, mut model): (PathBuf, Local)| {
        model.own_files.push(model.path.clone());
        if models_under(&settings.conversions.join(&repository)).len() == 1 {
            model.adopt(settings, &repository, |name| name.ends_with(".safetensors"));
        }
        model
    };
    in_repositories(&settings.conversions, "", "converted").into_iter().map(with_files).collect()
}

/// If we downloaded a snapshot's file: its contents, every link to them, and its receipt.
fn own(settings: &Settings, repository: &Path, file: &Path) -> Option<Vec<PathBuf>> {
    let receipts = settings.receipts.join(repository);
    if !file.is_symlink() {
        let downloads = settings.downloads.join(repository);
        return entries(&receipts).into_iter().find_map(|path| {
            let receipt = Receipt::at(path, &downloads);
            let holders = receipt.holders();
            holders.iter().any(|it| it == file).then(|| [holders, vec![receipt.path]].concat())
        });
    }
    let blob = file.canonicalize().ok()?;
    let receipt = receipts.join(blob.file_name()?);
    receipt.is_file().then(|| {
        let mut files = links(settings, repository);
        files.retain(|link| link.canonicalize().is_ok_and(|it| it == blob));
        files.into_iter().chain([blob, receipt]).collect()
    })
}

fn links(settings: &Settings, repository: &Path) -> Vec<PathBuf> {
    files_under(&settings.downloads.join(repository).join("snapshots"), DEPTH)
}

#[derive(Deserialize)]
struct Manifest {
    layers: Vec<Layer>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
}

/// A manifest is at `manifests/HOST/NAMESPACE/MODEL/TAG`, and names its weights in `blobs`.
fn of_ollama(folder: &Path) -> Vec<Local> {
    let manifests = folder.join("manifests");
    let local = |file: PathBuf| {
        let Manifest { layers } = serde_json::from_slice(&fs::read(&file).ok()?).ok()?;
        let Layer { digest, .. } = layers.into_iter().find(|it| it.media_type == OLLAMA_WEIGHTS)?;
        let blob = Some(digest.replace(':', "-")).filter(|blob| super::is_plain(blob))?;
        let name = relative_name(&manifests, &file)?;
        let name = name.rsplit_once('/').map(|(model, tag)| format!("{model}:{tag}"))?;
        let name = name.trim_start_matches("registry.ollama.ai/").trim_start_matches("library/");
        Some(Local::new(name.into(), folder.join("blobs").join(blob), "Ollama"))
    };
    files_under(&manifests, DEPTH).into_iter().filter_map(local).collect()
}

/// The GGUF models below a folder, each by its first part.
fn models_under(folder: &Path) -> Vec<PathBuf> {
    let is_first = |file: &PathBuf| choice::is_model(&name_of(file)) && parts_of(file)[0] == *file;
    files_under(folder, DEPTH).into_iter().filter(is_first).collect()
}

fn parts_of(path: &Path) -> Vec<PathBuf> {
    parts(&name_of(path)).iter().map(|part| path.with_file_name(part)).collect()
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

/// The way from a folder to a file below it, with `/` on every system.
pub(super) fn relative_name(folder: &Path, file: &Path) -> Option<String> {
    let words = file.strip_prefix(folder).ok()?.iter().map(|word| word.to_str());
    Some(words.collect::<Option<Vec<_>>>()?.join("/"))
}

/// What a folder holds, in order, or nothing if it cannot be read.
pub(super) fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths =
        Vec::from_iter(fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path()));
    paths.sort();
    paths
}

/// The files up to `depth` levels under `path`, without dangling links.
pub(super) fn files_under(path: &Path, depth: usize) -> Vec<PathBuf> {
    match depth {
        _ if path.is_file() => vec![path.into()],
        0 => Vec::new(),
        _ => entries(path).iter().flat_map(|entry| files_under(entry, depth - 1)).collect(),
    }
}
