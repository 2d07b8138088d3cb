//! Runs plans on a Vulkan 1.3 device.
//!
//! The loader is opened at run time, so a machine without one just has no devices. All of a
//! plan's memory, pipelines and descriptors are made when it is loaded; a run replays a command
//! buffer that was recorded once.

mod buffer;
mod commands;
mod executor;
mod gpu;
mod pipeline;
mod probe;
mod program;
mod transfer;

use std::sync::Arc;

use ash::vk;
use whipcrack_core::backend::{Backend, Capabilities, Device, Error, Executor, Filled, REPLAY};
use whipcrack_core::plan::{Memory, Plan};

use gpu::{Gpu, Instance};
use probe::Adapter;

/// Kernel paths that can be switched off, with what each is.
pub const SWITCHES: &[(&str, &str)] = &[
    ("cooperative-matrix", "multiply prompts on the device's matrix units"),
    ("integer-dot", "use the packed integer dot product instruction"),
];

/// Ways to ask less of a device than it offers.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Names from [`SWITCHES`], and [`REPLAY`]; others are ignored.
    pub disabled: Vec<String>,
    /// A lower limit for a workgroup's shared memory, of at least 32 KiB.
    pub shared_bytes: Option<usize>,
}

/// The devices that can run plans. Those that cannot are logged, with the reason.
pub fn devices() -> Vec<Device> {
    let adapters =
        Instance::new().and_then(|instance| Adapter::all(&instance, &Options::default()));
    let adapters = adapters.inspect_err(|error| tracing::debug!("{error}")).unwrap_or_default();
    let usable = adapters
        .into_iter()
        .filter_map(|adapter| adapter.inspect_err(|why| tracing::warn!("{why}")).ok());
    usable.map(|adapter| adapter.device).collect()
}

/// An opened device.
pub struct Vulkan {
    gpu: Arc<Gpu>,
    capabilities: Capabilities,
    replays: bool,
}

impl Vulkan {
    /// Opens the device with this [`Device::index`].
    pub fn open(index: usize, options: &Options) -> Result<Self, Error> {
        let instance = Instance::new()?;
        let adapter =
            Adapter::all(&instance, options)?.into_iter().nth(index).ok_or_else(|| {
                Error::Unavailable(format!(
                    "there is no Vulkan device {index}; `whip devices` lists them"
                ))
            })??;
        let capabilities = adapter.target.capabilities();
        let replays = !options.disabled.iter().any(|name| name == REPLAY);
        Ok(Self { gpu: Gpu::open(instance, adapter)?, capabilities, replays })
    }
}

impl Backend for Vulkan {
    fn device(&self) -> &Device {
        &self.gpu.adapter.device
    }

    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn footprint(&self, plans: &[Arc<Plan>]) -> usize {
        let workspaces = plans
            .iter()
            .flat_map(|plan| program::all_launches(plan, &self.gpu.adapter.target))
            .flatten();
        Memory::of(plans).bytes(|_| true)
            + workspaces.map(|launch| launch.workspace).max().unwrap_or(0)
    }

    fn memory_in_use(&self) -> Option<usize> {
        self.gpu.adapter.memory_in_use(&self.gpu.instance)
    }

    fn emit(&self, plan: &Plan, language: &str) -> Option<Result<Vec<String>, Error>> {
        let launches = program::all_launches(plan, &self.gpu.adapter.target);
        (language == "wgsl")
            .then(|| Ok(launches.into_iter().flatten().map(|launch| launch.source).collect()))
    }

    fn load(&self, plans: &[Arc<Plan>]) -> Result<Box<dyn Executor>, Error> {
        self.load_watched(plans, &|_| ())
    }

    fn load_watched(
        &self,
        plans: &[Arc<Plan>],
        filled: &Filled,
    ) -> Result<Box<dyn Executor>, Error> {
        let program = program::Program::load(&self.gpu, plans, filled)?;
        Ok(Box::new(executor::Runner::new(&self.gpu, program, self.replays)?))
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
