//! Runs plans on a Vulkan 1.3 device.
//!
//! The loader is opened at run time, so a machine without one just has no devices. All of a
//! plan's memory, pipelines and descriptors are made when it is loaded; a run replays command
//! buffers that were recorded once.
//!
//! This crate is internal to Whipcrack, and has no stable API.

mod buffer;
mod commands;
mod executor;
mod explain;
mod facts;
mod gpu;
mod heaps;
mod pace;
mod paths;
mod pipeline;
mod probe;
mod profiles;
mod program;
mod transfer;

use std::sync::Arc;

use ash::vk;
use facts::Facts;
use gpu::Gpu;
pub use paths::SWITCHES;
use probe::Adapter;
use profiles::PROFILES;
use rayon::prelude::*;
use whipcrack_core::backend::{
    Backend, Capabilities, Device, Error, Executor, Filled, Kind, REPLAY,
};
use whipcrack_core::plan::{Kernel, Memory, Plan, Step, SumOrder};
use whipcrack_lowering::{Lowering, by_pair};
use whipcrack_shaders::{Launch, Target, compile, disassemble};

/// Ways to ask less of a device than it offers.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Names from [`SWITCHES`], and [`REPLAY`]; others are ignored.
    pub disabled: Vec<String>,
    /// A lower limit for a workgroup's shared memory, of at least 32 KiB.
    pub shared_bytes: Option<usize>,
    /// One subgroup size for every kernel.
    pub subgroup: Option<usize>,
    /// The multiply-adds after which a submission is cut, in place of the device's own figure.
    pub submission_work: Option<usize>,
    /// For tests: the submissions after which the device acts as if it were lost.
    pub lost_after: Option<usize>,
    /// For tests: what each kernel passes through before it is compiled.
    pub rewrite: Option<fn(&Launch) -> Launch>,
}

impl Options {
    fn allow(&self, switch: &str) -> bool {
        self.disabled.iter().all(|name| name != switch)
    }

    fn budget(&self, target: &Target) -> usize {
        self.submission_work.unwrap_or(pace::budget(target))
    }
}

/// The devices that can run plans. Those that cannot are logged, with the reason.
pub fn devices() -> Vec<Device> {
    let adapters =
        Adapter::all().inspect_err(|error| tracing::debug!("{error}")).unwrap_or_default();
    usable(adapters.into_iter().map(|adapter| Ok(adapter?.facts)))
}

/// Each card once, under its index among all.
fn usable(all: impl Iterator<Item = Result<Facts, Error>>) -> Vec<Device> {
    let described = |(index, facts): (usize, Result<Facts, Error>)| {
        let device = facts.and_then(|facts| {
            Ok((
                paths::describe(index, &facts, &paths::choose(&facts, &Options::default())?),
                facts,
            ))
        });
        device.inspect_err(|why| tracing::warn!("Vulkan device {index}: {why}")).ok()
    };
    let all = Vec::from_iter(all.enumerate().filter_map(described));
    let is_best =
        |(_, facts): &&(Device, Facts)| all.iter().all(|(_, other)| !facts.gives_way_to(other));
    all.iter().filter(is_best).map(|(device, _)| device.clone()).collect()
}

/// The names of the classes of device that [`Vulkan::imagine`] knows.
pub fn profiles() -> Vec<&'static str> {
    PROFILES.iter().map(|profile| profile.name).collect()
}

/// An opened device, or just a profile to plan and compile for.
pub struct Vulkan {
    gpu: Option<Arc<Gpu>>,
    device: Device,
    target: Target,
    capabilities: Capabilities,
    options: Options,
}

impl Vulkan {
    /// Opens the device with this [`Device::index`].
    pub fn open(index: usize, options: &Options) -> Result<Self, Error> {
        let adapter = Adapter::numbered(index)?;
        let target = paths::choose(&adapter.facts, options)?;
        Self::on(index, adapter, target, options)
    }

    /// For tests: opens a device for another's kernels, which [`Options::rewrite`] must fit to it.
    pub fn emulating(index: usize, target: Target, options: &Options) -> Result<Self, Error> {
        Self::on(index, Adapter::numbered(index)?, target, options)
    }

    /// A backend for one of the [`profiles`], which can do everything that needs no driver.
    pub fn imagine(name: &str, options: &Options) -> Result<Self, Error> {
        let profile = PROFILES.iter().find(|profile| profile.name == name).ok_or_else(|| {
            Error::Unavailable(format!(
                "there is no profile `{name}`, only {}",
                profiles().join(", ")
            ))
        })?;
        let facts = (profile.facts)();
        Ok(Self::with(0, &facts, paths::choose(&facts, options)?, options))
    }

    fn on(
        index: usize,
        adapter: Adapter,
        target: Target,
        options: &Options,
    ) -> Result<Self, Error> {
        let backend = Self::with(index, &adapter.facts, target.clone(), options);
        Ok(Self { gpu: Some(Gpu::open(adapter, target, options)?), ..backend })
    }

    fn with(index: usize, facts: &Facts, target: Target, options: &Options) -> Self {
        let (device, capabilities) =
            (paths::describe(index, facts, &target), target.capabilities());
        Self { gpu: None, device, target, capabilities, options: options.clone() }
    }

    /// What its shaders are written for.
    pub fn target(&self) -> &Target {
        &self.target
    }

    fn launches(&self, plan: &Plan) -> Vec<Vec<Launch>> {
        program::all_launches(plan, &self.target, self.options.budget(&self.target))
    }

    /// The device, or for a profile one that takes the same kernels.
    fn compiler(&self) -> Result<Arc<Gpu>, Error> {
        if let Some(gpu) = &self.gpu {
            return Ok(gpu.clone());
        }
        let wanted = &self.target;
        let is_alike = |adapter: &Adapter| {
            let shape =
                |t: &Target| (t.subgroups, t.threads, t.shared_bytes, t.has_f16, t.matrices);
            paths::choose(&adapter.facts, &self.options)
                .is_ok_and(|own| shape(&own) == shape(wanted))
        };
        let adapter = Adapter::all()?.into_iter().flatten().find(is_alike).ok_or_else(|| {
            Error::Unavailable(format!(
                "that takes the driver of a device like {}",
                self.device.name
            ))
        })?;
        Gpu::open(adapter, wanted.clone(), &self.options)
    }
}

impl Backend for Vulkan {
    fn device(&self) -> &Device {
        &self.device
    }

    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn footprint(&self, plans: &[Arc<Plan>]) -> usize {
        let launches = plans.iter().flat_map(|plan| self.launches(plan));
        Memory::of(plans).on_device()
            + launches.flatten().map(|launch| launch.workspace).max().unwrap_or(0)
    }

    fn can_pin(&self) -> bool {
        self.device.kind != Kind::Integrated
    }

    fn matvec_order(&self, plan: &Plan, step: &Step) -> Option<SumOrder> {
        let step = &by_pair(step);
        let Kernel::Matmul(matmul) = &step.kernel else { return None };
        Some(Lowering { plan, step, device: self.target.device() }.matvec(matmul).order)
    }

    fn memory_in_use(&self) -> Option<usize> {
        self.gpu.as_ref().and_then(|gpu| gpu.adapter.memory_in_use())
    }

    fn emit(&self, plan: &Plan, language: &str) -> Option<Result<Vec<String>, Error>> {
        let launches = self.launches(plan);
        let launches = program::distinct(launches.iter().flatten()).into_par_iter();
        let wgsl = |launch: &Launch| launch.source.clone();
        let spirv = |launch: &Launch| Ok(disassemble(&compile(launch, &self.target)?));
        let explain = match language {
            "wgsl" => return Some(Ok(launches.map(wgsl).collect())),
            "spirv" => return Some(launches.map(spirv).collect()),
            "statistics" => explain::statistics,
            "assembly" => explain::assembly,
            _ => return None,
        };
        Some(self.compiler().and_then(|gpu| launches.map(|launch| explain(&gpu, launch)).collect()))
    }

    fn load(&self, plans: &[Arc<Plan>], filled: &Filled) -> Result<Box<dyn Executor>, Error> {
        let absent = || Error::Unavailable("a profile cannot run a model".into());
        let gpu = self.gpu.as_ref().ok_or_else(absent)?;
        let program = program::Program::load(gpu, plans, filled)?;
        Ok(Box::new(executor::Runner::new(gpu, program, self.options.allow(REPLAY))?))
    }
}

/// Turns a driver's status into the backend's error.
trait Checked<T> {
    fn checked(self) -> Result<T, Error>;
}

impl<T> Checked<T> for Result<T, vk::Result> {
    fn checked(self) -> Result<T, Error> {
        self.map_err(|status| match status {
            vk::Result::ERROR_DEVICE_LOST => Error::Lost,
            _ => Error::Driver(format!("{status} ({status:?})")),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_radeon_with_two_drivers_is_listed_through_radv() {
        let radv = (PROFILES.iter().find(|it| it.name == "rdna3").unwrap().facts)();
        let amdvlk = Facts { driver_id: vk::DriverId::AMD_OPEN_SOURCE, ..radv.clone() };
        let listed = |all: &[&Facts]| {
            let devices = usable(all.iter().map(|&facts| Ok(facts.clone())));
            Vec::from_iter(devices.iter().map(|device| device.index))
        };
        assert_eq!([listed(&[&amdvlk, &radv]), listed(&[&amdvlk])], [[1], [0]]);
    }
}
