//! Models from the Hugging Face Hub, and those that are on this machine.
//!
//! Downloads go to the cache that other Hub clients use, in their layout and under their locks.
//! A repository without GGUF files has its safetensors converted, once for each revision.
//!
//! This crate is internal, and has no stable API. Programs use `whipcrack-engine`.

#![forbid(unsafe_code)]

mod choice;
mod client;
mod error;
mod local;
mod receipt;
mod repository;
mod settings;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::convert::Infallible;
use std::path::{Path, PathBuf};

use whipcrack_core::gguf::Gguf;

pub use self::choice::is_model;
pub use self::error::Error;
pub use self::local::{Local, in_folder};
use self::repository::{Repository, Revision};
use self::settings::Settings;

/// A callback that takes the current stage, its bytes done, and its total bytes.
pub type Progress<'a> = dyn FnMut(&str, u64, u64) + 'a;

/// The path of a GGUF file for `spec`, which is `OWNER/NAME` or `OWNER/NAME:QUANT`. All the
/// parts of a split model are fetched.
///
/// `QUANT` picks among a repository's GGUF files (by default Q4_K_M, Q4_K_XL, Q8_0 or the only one), or else
/// names the type to convert its safetensors to (by default Q8_0). When the Hub is out of reach,
/// the newest cached revision that has the model is used.
///
/// The Hub's usual variables apply: `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN`,
/// `HF_TOKEN_PATH`, `HF_HUB_OFFLINE`, `HF_HUB_ETAG_TIMEOUT` and `HF_HUB_DOWNLOAD_TIMEOUT`.
pub fn fetch(spec: &str, progress: &mut Progress) -> Result<PathBuf, Error> {
    let Ok(path) = fetch_with::<Infallible>(
        &Settings::new(|name| std::env::var_os(name))?,
        spec,
        None,
        progress,
    )?;
    Ok(path)
}

/// Is shown a GGUF model, with zeros for its weights, before it is downloaded. An error stops that.
pub type Gate<'a, E> = dyn FnMut(Gguf) -> Result<(), E> + 'a;

/// [`fetch`], unless `gate` objects.
pub fn fetch_if<E>(
    spec: &str,
    gate: &mut Gate<E>,
    progress: &mut Progress,
) -> Result<Result<PathBuf, E>, Error> {
    fetch_with(&Settings::new(|name| std::env::var_os(name))?, spec, Some(gate), progress)
}

/// The path of the vision projector that goes with the model of `spec`, if its repository has one.
pub fn fetch_projector(spec: &str, progress: &mut Progress) -> Result<Option<PathBuf>, Error> {
    projector_with(&Settings::new(|name| std::env::var_os(name))?, spec, progress)
}

/// The folder of a `diffusers` pipeline, with its networks and its tokenizer.
pub fn fetch_pipeline(id: &str, progress: &mut Progress) -> Result<PathBuf, Error> {
    pipeline_with(&Settings::new(|name| std::env::var_os(name))?, id, progress)
}

/// The vision projector in a model's folder, if there is one.
pub fn projector_beside(model: &Path) -> Option<PathBuf> {
    let entries = model.parent()?.read_dir().ok()?.flatten();
    let files = Vec::from_iter(entries.filter_map(|entry| entry.file_name().into_string().ok()));
    choice::projector(&files).map(|name| model.with_file_name(name))
}

/// The models on this machine.
pub fn local() -> Result<Vec<Local>, Error> {
    Ok(local::all(&Settings::new(|name| std::env::var_os(name))?))
}

fn fetch_with<E>(
    settings: &Settings,
    spec: &str,
    mut gate: Option<&mut Gate<E>>,
    progress: &mut Progress,
) -> Result<Result<PathBuf, E>, Error> {
    let (id, quant) = parse(spec)?;
    let repository = Repository::new(settings, id);
    let mut newest = |revision: Revision, progress: &mut Progress| {
        if let Some(gate) = &mut gate
            && let Some(Err(objection)) = repository.header(&revision, quant).map(gate)
        {
            return Ok(Err(objection));
        }
        let model = repository.model(&revision, quant, progress)?;
        repository.remember(&revision).map(|()| Ok(model))
    };
    // A download that has begun is there to be resumed, so its failure is reported.
    let began = Cell::new(false);
    let watched = &mut |stage: &str, done, total| {
        began.set(true);
        progress(stage, done, total);
    };
    let failure = match (!settings.offline).then(|| repository.latest(false)) {
        Some(Ok(revision)) => match newest(revision, watched) {
            Err(failure @ Error::Network { .. }) if !began.get() => failure,
            outcome => return outcome,
        },
        Some(Err(failure)) => failure,
        None => Error::Offline(spec.into()),
    };
    for revision in repository.cached() {
        match repository.model(&revision, quant, progress) {
            Ok(model) => return Ok(Ok(model)),
            Err(Error::NoMatch { .. } | Error::MissingPart { .. } | Error::NoModel(_)) => {}
            Err(error) => return Err(error),
        }
    }
    // Only what the cache lacks is worth waiting for.
    if failure.is_rate_limit() { newest(repository.latest(true)?, progress) } else { Err(failure) }
}

fn projector_with(
    settings: &Settings,
    spec: &str,
    progress: &mut Progress,
) -> Result<Option<PathBuf>, Error> {
    let repository = Repository::new(settings, parse(spec)?.0);
    let latest = (!settings.offline).then(|| repository.latest(false).ok()).flatten();
    let Some(revision) = latest.into_iter().chain(repository.cached()).next() else {
        return Ok(None);
    };
    choice::projector(&revision.files)
        .map(|name| repository.file(&revision, name, progress))
        .transpose()
}

fn pipeline_with(settings: &Settings, id: &str, progress: &mut Progress) -> Result<PathBuf, Error> {
    let (id, None) = parse(id)? else {
        return Err(whipcrack_models::convert::Error::Unsupported(
            "a pipeline as it is downloaded".into(),
        )
        .into());
    };
    let repository = Repository::new(settings, id);
    let cached = repository.cached().into_iter().next();
    let revision = match cached {
        Some(cached) if settings.offline => cached,
        None if settings.offline => return Err(Error::Offline(id.into())),
        _ => repository.latest(cached.is_none()).or_else(|error| cached.ok_or(error))?,
    };
    repository.pipeline(&revision, progress)
}

/// The repository and the `QUANT`.
fn parse(spec: &str) -> Result<(&str, Option<&str>), Error> {
    let (id, quant) = spec.split_once(':').map_or((spec, None), |(id, quant)| (id, Some(quant)));
    let is_valid = id.split('/').count() <= 2 && id.split('/').all(is_plain) && quant != Some("");
    if is_valid { Ok((id, quant)) } else { Err(Error::Spec(spec.into())) }
}

/// Whether a name is safe as one part of a path or of a URL.
fn is_plain(name: &str) -> bool {
    name.starts_with(|c| c != '.')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}
