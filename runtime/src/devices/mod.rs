//! Finding and opening backends. Nothing else in the runtime names one.

mod agreement;
mod balance;
mod self_test;
pub mod shared;
mod split;
mod switches;

use std::slice;
use std::sync::Arc;

pub(crate) use whipcrack_backend_cpu::read_bandwidth;
use whipcrack_backend_cpu::{Cpu, Reference};
use whipcrack_core::backend::{self, Backend, Device, Kind};

pub use self::agreement::{differing_sums, host_agrees};
pub use self::self_test::{first_sound, open_trusted};
pub use self::split::Split;
pub use self::switches::*;
use crate::{BackendChoice, Error, Options};

type Opened = Result<Arc<dyn Backend>, backend::Error>;

/// A way to reach GPUs.
struct Api {
    name: &'static str,
    choice: BackendChoice,
    devices: fn() -> Vec<Device>,
    switches: &'static [(&'static str, &'static str)],
    /// Opens a device by its index; if asked, with the least shared memory that any device has.
    open: fn(usize, &Options, bool) -> Opened,
}

/// Those that are built in. A GPU that several can reach goes to the first.
static APIS: &[Api] = &[
    #[cfg(feature = "cuda")]
    {
        use whipcrack_backend_cuda::{self as cuda, Cuda};
        Api {
            name: "cuda",
            choice: BackendChoice::Cuda,
            devices: cuda::devices,
            switches: cuda::SWITCHES,
            open: |index, options, _| {
                let (disabled, arch) = (options.disabled.clone(), options.cuda_arch);
                Ok(Arc::new(Cuda::open(index, &cuda::Options { disabled, arch })?))
            },
        }
    },
    #[cfg(feature = "vulkan")]
    {
        use whipcrack_backend_vulkan::{self as vulkan, Vulkan};
        Api {
            name: "vulkan",
            choice: BackendChoice::Vulkan,
            devices: vulkan::devices,
            switches: vulkan::SWITCHES,
            open: |index, options, least_shared| {
                let own = vulkan::Options {
                    disabled: options.disabled.clone(),
                    shared_bytes: least_shared.then_some(32 << 10),
                    subgroup: options.subgroup_size,
                    ..Default::default()
                };
                Ok(Arc::new(match &options.profile {
                    Some(name) => Vulkan::imagine(name, &own)?,
                    None => Vulkan::open(index, &own)?,
                }))
            },
        }
    },
];

/// Every device that can run a model: each backend's GPUs, then the processor.
pub fn devices() -> Vec<Device> {
    gpus(None).into_iter().chain([Cpu::new(None).device().clone()]).collect()
}

/// The names that [`Options::profile`] takes.
pub fn profiles() -> Vec<&'static str> {
    #[cfg(feature = "vulkan")]
    return whipcrack_backend_vulkan::profiles();
    #[cfg(not(feature = "vulkan"))]
    Vec::new()
}

/// Opens the options' backend with no self-test.
pub fn open(options: &Options) -> Result<Arc<dyn Backend>, Error> {
    options.disabled.iter().try_for_each(|name| check_switch(name))?;
    if !options.split.is_empty() {
        return open_split(options, open);
    }
    let asked = match options.backend {
        BackendChoice::Auto | BackendChoice::Vulkan if options.profile.is_some() => {
            return Ok((api("vulkan")?.open)(0, options, false)?);
        }
        _ if options.profile.is_some() => {
            return Err(Error::Invalid(
                "a profile is of a Vulkan device; leave out --backend".into(),
            ));
        }
        BackendChoice::Reference => return Ok(Arc::new(Reference::new())),
        BackendChoice::Cpu => return Ok(Arc::new(Cpu::new(options.threads))),
        BackendChoice::Auto if options.cuda_arch.is_some() => Some("cuda"),
        choice => api_name(choice),
    };
    let gpus = gpus(asked);
    let best = best(&gpus, asked.is_some() || options.device.is_some());
    match best.map(|gpu| gpu.backend).or(asked) {
        // Where there is no device, opening the first says why.
        Some(name) => {
            let index = options.device.or(best.map(|gpu| gpu.index)).unwrap_or(0);
            Ok((api(name)?.open)(index, options, false)?)
        }
        None if options.device.is_some() => {
            Err(Error::Invalid("there is no GPU for --device to name".into()))
        }
        None => Ok(Arc::new(Cpu::new(options.threads))),
    }
}

/// Opens each GPU of the options' split that has a share.
fn open_split(
    options: &Options,
    open: fn(&Options) -> Result<Arc<dyn Backend>, Error>,
) -> Result<Arc<dyn Backend>, Error> {
    let shares: Option<Vec<f32>> = options.split.iter().map(|part| part.share).collect();
    let is_usable = |shares: &Vec<f32>| {
        shares.iter().all(|share| (0.0..f32::INFINITY).contains(share))
            && shares.iter().any(|&it| it > 0.0)
    };
    if !shares.as_ref().is_none_or(is_usable) {
        return Err(Error::Invalid(
            "the devices' shares (-ts) must be zero or more, and not all zero".into(),
        ));
    }
    let mut parts = Vec::new();
    for part in options.split.iter().filter(|part| shares.is_none() || part.share != Some(0.0)) {
        let (backend, device) = (part.backend, Some(part.device));
        let backend = open(&Options { backend, device, split: Vec::new(), ..options.clone() })?;
        let memory = backend.device().memory.map_or(1.0, |bytes| bytes as f64);
        parts.push((backend, part.share.filter(|_| shares.is_some()).map_or(memory, f64::from)));
    }
    Ok(if parts.len() == 1 {
        parts.remove(0).0
    } else {
        Arc::new(Split::new(parts, &options.disabled))
    })
}

/// The CPU and each backend that has a GPU; or, where none has, the reference and the CPU.
pub fn present() -> Vec<BackendChoice> {
    let apis = APIS.iter().filter(|api| !(api.devices)().is_empty());
    match Vec::from_iter(apis.map(|api| api.choice)) {
        gpus if gpus.is_empty() => vec![BackendChoice::Reference, BackendChoice::Cpu],
        gpus => [vec![BackendChoice::Cpu], gpus].concat(),
    }
}

/// Every kernel path of some backends, or else of the options' own, for conformance.
pub fn paths(options: &Options, choices: &[BackendChoice]) -> Result<Vec<Arc<dyn Backend>>, Error> {
    let mut paths: Vec<Arc<dyn Backend>> = Vec::new();
    for &backend in if choices.is_empty() { slice::from_ref(&options.backend) } else { choices } {
        add_paths(&Options { backend, ..options.clone() }, &mut |path| {
            if paths.iter().all(|known| known.device().to_string() != path.device().to_string()) {
                paths.push(path);
            }
        })?;
    }
    Ok(paths)
}

fn add_paths(options: &Options, add: &mut dyn FnMut(Arc<dyn Backend>)) -> Result<(), Error> {
    for part in &options.split {
        let (backend, device) = (part.backend, Some(part.device));
        add_paths(&Options { backend, device, split: Vec::new(), ..options.clone() }, add)?;
    }
    if !options.split.is_empty() {
        return Ok(());
    }
    let first = open(options)?;
    if first.device().uuid.is_none() {
        // A GPU that is only planned for says why it cannot run: once, and not in every case.
        first.load(&[], &|_| {})?;
    }
    let gpus = match options.backend {
        BackendChoice::Auto if options.device.is_none() => gpus(None),
        _ => Vec::from_iter(first.device().uuid.map(|_| first.device().clone())),
    };
    add(first);
    for gpu in gpus {
        let (api, mut options) = (api(gpu.backend)?, options.clone());
        add((api.open)(gpu.index, &options, false)?);
        for (name, _) in api.switches {
            options.disabled.push(name.to_string());
            add((api.open)(gpu.index, &options, true)?);
        }
    }
    if matches!(options.backend, BackendChoice::Auto | BackendChoice::Cpu) {
        add(Arc::new(Cpu::new(options.threads)));
        add(Arc::new(Cpu::portable(options.threads)));
    }
    Ok(())
}

fn api_name(choice: BackendChoice) -> Option<&'static str> {
    match choice {
        BackendChoice::Cuda => Some("cuda"),
        BackendChoice::Vulkan => Some("vulkan"),
        BackendChoice::Auto | BackendChoice::Cpu | BackendChoice::Reference => None,
    }
}

fn api(name: &str) -> Result<&'static Api, Error> {
    let missing = || {
        Error::Invalid(format!("this build lacks that backend; build it with `--features {name}`"))
    };
    APIS.iter().find(|api| api.name == name).ok_or_else(missing)
}

/// The GPUs of one backend, or of all.
fn gpus(name: Option<&str>) -> Vec<Device> {
    let apis = APIS.iter().filter(|api| name.is_none_or(|name| name == api.name));
    apis.flat_map(|api| (api.devices)()).collect()
}

/// Cards come before integrated GPUs, whatever their memory; then the largest, then the first.
/// Backends count one card's memory differently, so only the first view of each is considered.
fn best(devices: &[Device], allow_software: bool) -> Option<&Device> {
    let is_first = |&(place, device): &(usize, &Device)| {
        devices[..place]
            .iter()
            .all(|other| other.uuid != device.uuid || other.backend == device.backend)
    };
    let distinct = devices.iter().enumerate().filter(is_first).map(|(_, device)| device);
    let allowed = distinct.filter(|device| allow_software || device.kind != Kind::Software);
    allowed.rev().max_by_key(|device| (device.kind, device.memory))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(devices: &[(Kind, usize)]) -> Vec<Device> {
        let device = |(index, &(kind, gib)): (usize, &(Kind, usize))| Device {
            index,
            kind,
            uuid: Some([index as u8; 16]),
            memory: Some(gib << 30),
            ..Reference::new().device().clone()
        };
        devices.iter().enumerate().map(device).collect()
    }

    fn picked(devices: &[Device], allow_software: bool) -> Option<usize> {
        best(devices, allow_software).map(|device| device.index)
    }

    #[test]
    fn a_card_beats_a_larger_integrated_gpu_in_any_order() {
        let mut devices = [(Kind::Discrete, 12), (Kind::Integrated, 32), (Kind::Software, 64)];
        for place in 0..3 {
            assert_eq!(picked(&listed(&devices), true), Some(place));
            devices.rotate_right(1);
        }
    }

    #[test]
    fn a_software_device_is_taken_only_when_asked_for() {
        let devices = listed(&[(Kind::Software, 64)]);
        assert_eq!((picked(&devices, false), picked(&devices, true)), (None, Some(0)));
    }

    #[test]
    fn two_views_of_one_card_are_one_device() {
        let mut devices = listed(&[(Kind::Discrete, 11), (Kind::Discrete, 12)]);
        devices[1].backend = "another";
        assert_eq!(picked(&devices, false), Some(1));
        devices[1].uuid = devices[0].uuid;
        assert_eq!(picked(&devices, false), Some(0));
    }
}
