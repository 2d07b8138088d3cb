//! Finding and opening backends. Nothing else in the engine names one.

use std::sync::Arc;

pub use whipcrack_backend_cpu::read_bandwidth;
use whipcrack_backend_cpu::{Cpu, Reference};
use whipcrack_core::backend::{Backend, Device, Kind};

use crate::{BackendChoice, Error, Options};

/// The switch for queueing the next token's step before this one's result is read.
pub(crate) const RUN_AHEAD: &str = "run-ahead";

/// Every device that can run a model: the GPUs, then the processor.
pub fn devices() -> Vec<Device> {
    vulkan::devices().into_iter().chain([Cpu::new(None).device().clone()]).collect()
}

/// The names that [`Options::disabled`] takes, each with what it stands for.
pub fn switches() -> Vec<(&'static str, &'static str)> {
    let passes = whipcrack_planner::PASSES.iter().map(|pass| (pass.name, pass.about));
    let own = (RUN_AHEAD, "queue the next token's step before this one's result is read");
    passes.chain(vulkan::SWITCHES.iter().copied()).chain([own]).collect()
}

pub(crate) fn open(options: &Options) -> Result<Arc<dyn Backend>, Error> {
    let known: Vec<&str> = switches().into_iter().map(|(name, _)| name).collect();
    if let Some(name) = options.disabled.iter().find(|name| !known.contains(&name.as_str())) {
        return Err(Error::Invalid(format!(
            "cannot disable `{name}`; the names are {}",
            known.join(", ")
        )));
    }
    let cpu = || Arc::new(Cpu::new(options.threads));
    match options.backend {
        BackendChoice::Reference => Ok(Arc::new(Reference::new())),
        BackendChoice::Cpu => Ok(cpu()),
        BackendChoice::Cuda => Err(Error::Invalid("this build has no CUDA backend".into())),
        BackendChoice::Auto | BackendChoice::Vulkan => match (gpu(options), options.backend) {
            (None, BackendChoice::Auto) => Ok(cpu()),
            // Opening the first device says why there is none.
            (index, _) => vulkan::open(index.unwrap_or(0), &options.disabled, None),
        },
    }
}

/// Every backend and kernel path that the options allow, for conformance.
pub(crate) fn paths(options: &Options) -> Result<Vec<Arc<dyn Backend>>, Error> {
    let mut paths: Vec<Arc<dyn Backend>> = Vec::new();
    let mut add = |path: Arc<dyn Backend>| {
        if paths.iter().all(|known| known.device().to_string() != path.device().to_string()) {
            paths.push(path);
        }
    };
    add(open(options)?);
    let gpus = match options.backend {
        BackendChoice::Auto if options.device.is_none() => {
            vulkan::devices().iter().map(|gpu| gpu.index).collect()
        }
        BackendChoice::Auto | BackendChoice::Vulkan => Vec::from_iter(gpu(options)),
        _ => Vec::new(),
    };
    for index in gpus {
        let mut disabled = options.disabled.clone();
        add(vulkan::open(index, &disabled, None)?);
        // The lesser paths also get the least shared memory that any device has.
        for (name, _) in vulkan::SWITCHES {
            disabled.push(name.to_string());
            add(vulkan::open(index, &disabled, Some(32 << 10))?);
        }
    }
    if matches!(options.backend, BackendChoice::Auto | BackendChoice::Cpu) {
        add(Arc::new(Cpu::new(options.threads)));
        add(Arc::new(Cpu::portable(options.threads)));
    }
    Ok(paths)
}

/// The index of the Vulkan device that the options ask for.
fn gpu(options: &Options) -> Option<usize> {
    options.device.or_else(|| best(&vulkan::devices(), options.backend == BackendChoice::Vulkan))
}

/// Cards come before integrated GPUs, whatever their memory; then the largest, then the first.
fn best(devices: &[Device], allow_software: bool) -> Option<usize> {
    let allowed = devices.iter().filter(|device| allow_software || device.kind != Kind::Software);
    allowed.rev().max_by_key(|device| (device.kind, device.memory)).map(|device| device.index)
}

#[cfg(feature = "vulkan")]
mod vulkan {
    use whipcrack_backend_vulkan::{Options, Vulkan};
    pub use whipcrack_backend_vulkan::{SWITCHES, devices};

    use super::{Arc, Backend, Error};

    pub fn open(
        index: usize,
        disabled: &[String],
        shared_bytes: Option<usize>,
    ) -> Result<Arc<dyn Backend>, Error> {
        Ok(Arc::new(Vulkan::open(index, &Options { disabled: disabled.to_vec(), shared_bytes })?))
    }
}

#[cfg(not(feature = "vulkan"))]
mod vulkan {
    use super::{Arc, Backend, Device, Error};

    pub const SWITCHES: &[(&str, &str)] = &[];

    pub fn devices() -> Vec<Device> {
        Vec::new()
    }

    pub fn open(_: usize, _: &[String], _: Option<usize>) -> Result<Arc<dyn Backend>, Error> {
        Err(Error::Invalid(
            "this build has no Vulkan backend; build it with the feature `vulkan`".into(),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(devices: &[(Kind, usize)]) -> Vec<Device> {
        let device = |(index, &(kind, gib)): (usize, &(Kind, usize))| Device {
            index,
            kind,
            memory: Some(gib << 30),
            ..Reference::new().device().clone()
        };
        devices.iter().enumerate().map(device).collect()
    }

    #[test]
    fn a_card_beats_a_larger_integrated_gpu_in_any_order() {
        let mut devices = [(Kind::Discrete, 12), (Kind::Integrated, 32), (Kind::Software, 64)];
        for place in 0..3 {
            assert_eq!(best(&listed(&devices), true), Some(place));
            devices.rotate_right(1);
        }
    }

    #[test]
    fn a_software_device_is_taken_only_when_asked_for() {
        let devices = listed(&[(Kind::Software, 64)]);
        assert_eq!((best(&devices, false), best(&devices, true)), (None, Some(0)));
    }
}
