//! A few probes, run when a GPU's kernel path is first used with a driver.

use std::sync::Arc;

use rayon::prelude::*;
use whipcrack_core::backend::{self, Backend, Device};
use whipcrack_core::cache::Cache;

use super::{SELF_TEST, fallbacks, open, open_split};
use crate::{Error, Options, probes};

const FATAL: &str =
    "an earlier start ended in it; delete the cache's folder self-test to try again";

/// Opens the options' backend on the first of its kernel paths that passes.
pub fn open_trusted(options: &Options) -> Result<Arc<dyn Backend>, Error> {
    if !options.split.is_empty() {
        return open_split(options, open_trusted);
    }
    let backend = open(options)?;
    if backend.device().uuid.is_none() || !options.enables(SELF_TEST) {
        return Ok(backend);
    }
    let mut options = options.clone();
    let plainer = fallbacks(backend.device()).map(|switch| {
        options.disabled.push(switch.into());
        open(&options)
    });
    first_sound(backend, plainer, &Cache::named("self-test"))
}

/// The first of some paths that passes, by a run or by what the cache remembers.
pub fn first_sound(
    mut backend: Arc<dyn Backend>,
    mut plainer: impl Iterator<Item = Result<Arc<dyn Backend>, Error>>,
    cache: &Cache,
) -> Result<Arc<dyn Backend>, Error> {
    let mut tried: Vec<String> = Vec::new();
    while let Some(fault) = fault(&backend, cache) {
        let device = backend.device().clone();
        tried.push(device.path.clone());
        let is_new = |next: &Result<Arc<dyn Backend>, Error>| {
            next.as_ref().map_or(true, |next| !tried.contains(&next.device().path))
        };
        backend = plainer.find(is_new).unwrap_or_else(|| {
            Err(Error::from(backend::Error::Unavailable(format!(
                "{device} fails its self-test ({fault}), and has no plainer path; try another \
                 driver, or --backend cpu"
            ))))
        })?;
        tracing::warn!("{device} fails its self-test ({fault}); trying {}", backend.device().path);
    }
    Ok(backend)
}

/// What is wrong with a path, if anything. A probe that gave no result may do better next time, so
/// that is not remembered.
fn fault(backend: &Arc<dyn Backend>, cache: &Cache) -> Option<String> {
    let Device { name, driver, path, .. } = backend.device();
    let probes = probes::essential();
    let names = String::from_iter(probes.iter().map(|probe| &*probe.name));
    let key = [env!("CARGO_PKG_VERSION"), name, driver, path, &names].map(str::as_bytes);
    let run = || {
        let failure = probes.par_iter().find_map_first(|probe| match probe.passes(&**backend) {
            Ok(passes) => (!passes).then(|| Ok(format!("{} is wrong", probe.name))),
            Err(error) => Some(Err(error.to_string())),
        });
        failure.unwrap_or(Ok(String::new())).map(String::into_bytes)
    };
    let wrong = cache.get_or_compute(&key, || {
        cache.unless_fatal(&key, run).unwrap_or_else(|| Err(FATAL.into()))
    });
    let fault = wrong.map_or_else(|why| why, |text| String::from_utf8_lossy(&text).into_owned());
    Some(fault).filter(|fault| !fault.is_empty())
}
